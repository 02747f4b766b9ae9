from collections import Counter

import pytest
from fake_endpoint import Answer, FakeEndpoint, completion
from scripted_pool import replies, write_tasks

from kernelkiln import InputError, SetupError
from kernelkiln.prompts.render import BYTES_PER_TOKEN
from kernelkiln.runs.storage.reader import open_leaderboard
from kernelkiln.runs.storage.store import write_run
from kernelkiln.runs.views.run_summary import findings, next_steps

PRICES = {"input": 100, "output": 1000}
# With fixed_prompt and max_tokens = 1000, a request is reserved at the 3,000 tokens that it then takes.
USAGE = {"prompt_tokens": 2000, "completion_tokens": 1000}


@pytest.fixture
def tasks(endpoint, tmp_path):
    endpoint.improvise = lambda _: Answer(completion(replies(500)[0]) | {"usage": USAGE})
    return write_tasks(tmp_path / "tasks", **{name: f"x.{name}()" for name in ("relu", "exp", "sin", "cos")})


@pytest.fixture
def fixed_prompt(tmp_path):
    """Templates whose prompt is estimated at the 2,000 tokens that the endpoint reports, however ours change."""
    (folder := tmp_path / "templates").mkdir()
    for name in ("system.md.j2", "task.md.j2"):
        (folder / name).write_text("x" * 1000 * BYTES_PER_TOKEN)
    return folder


@pytest.mark.parametrize(("kind", "each"), [("attempts", 1), ("tokens", 3000), ("money", 1.2)])
def test_a_budget_counts_requests_in_flight_is_shared_evenly_and_can_be_raised(
    search, endpoint, tasks, fixed_prompt, kind, each
):
    options = {"width": 4, "attempts": 50, "max_tokens": 1000, "prices": PRICES, "templates": fixed_prompt}
    for count in (4, 4, 8):
        run = search(
            tasks, budget={kind: int((count + 0.7) * each) if kind != "money" else (count + 0.7) * each}, **options
        )
        assert len(endpoint.requests) == count
        assert [len(part.attempts) for part in run.tasks.values()] == [count / 4] * 4
    assert all(part.winner and part.out_of_budget and "budget" in part.stopped for part in run.tasks.values())
    assert "raise the [budget]" in next_steps(open_leaderboard(run.folder))[0]
    assert "Spent: 8 replies; 16,000 tokens in and 8,000 out; cost 9.60." in findings(open_leaderboard(run.folder))


def test_open_requests_of_a_batch_count(search, tasks):
    for _ in range(2):
        assert len(search(tasks, batch=True, width=3, budget={"attempts": 5}).attempts) == 5


def test_a_request_left_open_is_not_sent_past_a_lower_budget(search, endpoint, tasks):
    search(tasks, batch=True)
    assert Counter(a.status for a in search(tasks, budget={"attempts": 1}).attempts) == {"passed": 1, "needs_reply": 3}


def test_a_batch_keeps_its_budget_when_tasks_are_named_one_by_one(search, tasks):
    for file in sorted(tasks.iterdir()):
        run = search(file, batch=True, width=3, budget={"attempts": 4})
    assert len(run.attempts) == 4
    search([], batch=True, budget={"attempts": 3})
    assert "stays in the batch, though the budget of 3 attempts is used" in search.notes[-1]


def test_open_requests_have_the_budget_before_new_ones(search, tasks):
    search(tasks, batch=True, budget={"attempts": 4})
    assert [attempt.status for attempt in search(tasks, width=2).attempts] == ["passed"] * 4


def test_what_is_unknown_stays_unknown_and_still_counts(search, endpoint, fixed_prompt):
    endpoint.improvise = lambda _: Answer(completion(replies(500)[0]) | {"usage": None})
    run = search(attempts=50, max_tokens=100, budget={"tokens": 8000}, templates=fixed_prompt)
    assert 2 <= run.spending.replies <= 4
    assert str(run.spending).endswith("tokens unknown; cost unknown")
    with pytest.raises(InputError, match="needs prices for m"):
        search(budget={"money": 5})


def test_prices_given_later_hold_for_earlier_replies_and_not_for_another_model(search, tasks):
    assert search(tasks, attempts=1).spending.money is None
    assert search(tasks, prices=PRICES).spending.money == pytest.approx(4.8)
    assert search(tasks, attempts=2).spending.money == pytest.approx(9.6)
    spending = search(tasks, attempts=3, model="other").spending
    assert (spending.money, spending.without_cost) == (pytest.approx(9.6), 4)


@pytest.mark.parametrize("used", [3300, 3700])
def test_hours_count_over_all_commands(search, endpoint, tasks, tmp_path, used):
    search(tasks, attempts=0)
    with write_run(tmp_path / "run") as store:
        assert store.seconds > 0
        store.set_seconds(used)
    run = search(tasks, attempts=1, budget={"hours": 1})
    assert not endpoint.requests and run.task("exp").stopped == "the budget of 1 hours is used"
    assert run.task("exp").out_of_budget
    assert len((run := search(tasks, budget={})).attempts) == 4 and not run.task("exp").out_of_budget


def test_models_are_mixed_by_share_and_each_key_goes_only_to_its_own(search, endpoint, tasks, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-for-the-first")
    monkeypatch.setenv("SECOND_KEY", "sk-for-the-second")
    with FakeEndpoint().serving() as second:
        second.improvise = lambda _: f"sk-for-the-second\n{replies(500)[0]}"
        models = [
            {"name": "a", "share": 2},
            {"name": "b", "base_url": second.url, "key_variable": "SECOND_KEY", "temperature": 0},
            {"name": "c", "base_url": second.url},
        ]
        run = search(tasks, model=None, models=models, attempts=4, temperature=1)
    assert all(Counter(a.model for a in part.attempts) == {"a": 2, "b": 1, "c": 1} for part in run.tasks.values())
    assert {(r["model"], r["temperature"]) for r in endpoint.requests + second.requests} == {
        ("a", 1),
        ("b", 0),
        ("c", 1),
    }
    assert (set(endpoint.keys), set(second.keys)) == ({"sk-for-the-first"}, {"sk-for-the-second", "none"})
    assert b"127.0.0.1" not in (run.folder / "run.sqlite").read_bytes()
    assert all("sk-for" not in attempt.reply.text for attempt in run.attempts if attempt.model == "b")
    with pytest.raises(SetupError, match="does not keep the address or the command of"):
        search([], model=None, attempts=8)
    assert {(r["model"], r["temperature"]) for r in endpoint.requests} == {("a", 1)}


def test_a_model_can_be_kept_for_repairs(search, endpoint):
    endpoint.script(*replies("incorrect", 50, 60))
    run = search(model=None, models=[{"name": "fixer", "intents": ["repair"], "share": 9}, "strong"], attempts=3)
    assert [attempt.model for attempt in run.attempts] == ["strong", "fixer", "strong"]
