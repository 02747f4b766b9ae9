import pytest
from fake_endpoint import Answer
from hypothesis import given
from hypothesis import strategies as st
from samples import kernel, reply_with
from scripted_pool import FLOOR_US, RemotePool, outcome, replies, write_tasks

from kernelkiln import InputError, SetupError
from kernelkiln.pipeline.search.similar import similarity
from kernelkiln.prompts.render import count_tokens
from kernelkiln.records import Kernel, TaskFacts
from kernelkiln.records.fingerprint import fingerprint
from kernelkiln.runs.storage.reader import open_leaderboard
from kernelkiln.runs.views.run_summary import findings
from kernelkiln.runs.views.text_report import run_text

PROPOSE = ("propose", None)


def moves(run):
    return [(attempt.intent, attempt.parent) for attempt in run.attempts if attempt.origin == "model"]


def size(request):
    return count_tokens(*(message["content"] for message in request["messages"]))


def test_the_model_starts_with_its_own_designs_and_parallel_prompts_differ(search, endpoint):
    endpoint.script(*replies(60, 70))
    assert moves(search(seeds=[outcome(50)], attempts=2, width=2)) == [PROPOSE] * 2
    assert endpoint.user_message(0) != endpoint.user_message(1)


def test_a_design_gets_two_repairs_and_a_failed_seed_or_empty_reply_none(search, endpoint):
    endpoint.script("No code.", *replies(*["incorrect"] * 4))
    run = search(seeds=[outcome("crashed")], attempts=5)
    assert moves(run) == [PROPOSE, PROPOSE, ("repair", 3), ("repair", 4), PROPOSE]


def test_speed_ups_go_on_while_they_succeed(search, endpoint):
    endpoint.script(*replies(200, 90, 80, 70, 60, 50))
    assert moves(search(seeds=[outcome(100)])) == [PROPOSE, *(("speed_up", parent) for parent in (1, 3, 4, 5, 6))]


def test_fresh_ideas_go_on_while_they_succeed(search, endpoint):
    endpoint.script(*replies(90, 70, 50, 30))
    assert moves(search(attempts=4)) == [PROPOSE] * 4


def test_a_stalled_leader_gives_another_approach_and_fresh_ideas_their_turns(search, endpoint):
    endpoint.script(*replies(50, 60, *[500] * 6))
    later = moves(search(attempts=8))[2:]
    assert later[0] == ("speed_up", 1)
    assert ("speed_up", 2) in later and PROPOSE in later


def test_two_kernels_that_win_different_shapes_are_merged_once(search, endpoint):
    endpoint.script(*replies((50, 90, 90), (120, 20, 90), *[500] * 6))
    run = search(attempts=8)
    (merge,) = [attempt for attempt in run.attempts if attempt.intent == "merge"]
    assert (merge.parent, merge.other_parent) == (1, 2)
    assert all(run.attempt(number).kernel.files["kernel.cu"] in merge.prompt.user for number in (1, 2))


def test_the_chain_follows_its_last_reply_however_bad(search, endpoint):
    endpoint.script(*replies(50, 300, "incorrect", 400, 500))
    run = search(policy="chain", attempts=5, patience=1, width=3)
    assert moves(run) == [PROPOSE, ("speed_up", 1), ("speed_up", 2), ("repair", 3), ("speed_up", 4)]


def test_best_of_n_asks_the_same_every_time(search, endpoint):
    endpoint.script(*replies(FLOOR_US, "incorrect", 40))
    run = search(seeds=[outcome(50)], policy="best-of-n", attempts=3, concurrency=1)
    assert moves(run) == [PROPOSE] * 3 and run.task("relu").winner.id == 2
    assert endpoint.requests[0] == endpoint.requests[2]


def test_the_same_code_is_judged_once(search, endpoint):
    first = outcome(50)
    again = Kernel(files={name: f"\n{text}\n" for name, text in first.files.items()})
    endpoint.script(reply_with(first), reply_with(again), *replies(90))
    run = search(attempts=3)
    assert search.pool.kinds.count("evaluate") == 2
    assert (run.attempt(2).same_as, run.attempt(2).status) == (1, "passed")
    assert [attempt.id for attempt in run.task("relu").ranking] == [1, 3]
    assert "the same code as an earlier attempt" in endpoint.user_message(2) and "copy of 1" in run_text(
        open_leaderboard(run.folder)
    )


@pytest.mark.parametrize(
    ("name", "first", "second", "same"),
    [
        ("kernel.cu", "int a; // it's one\n\n  int b; /* two\n */\n", "int a;\nint b;", True),
        ("kernel.cu", 'asm("a // b");', 'asm("a // c");', False),
        ("kernel.cu", 'asm(R"x(a" // b)x");', 'asm(R"x(a" // c)x");', False),
        ("kernel.cu", "char a = '\"'; int b; // c", "char a = '\"'; int b; // d", True),
        ("kernel.cu", "#define A 1\nB", "#define A 1 B", False),
        ("kernel.cu", "// a \\\nint b;", "// a\nint b;", False),
        ("kernel.cu", "a/**/b", "ab", False),
        ("model.py", "a = 1  # it's one\n\n", "a = 1", True),
        ("model.py", 'a = "# b"', 'a = "# c"', False),
        ("model.py", "a = '''\n# b'''", "a = '''\n# c'''", False),
        ("model.py", "if a:\n    b\n    c", "if a:\n    b\nc", False),
    ],
)
def test_what_counts_as_the_same_code(name, first, second, same):
    assert (fingerprint(Kernel(files={name: first})) == fingerprint(Kernel(files={name: second}))) == same


@given(st.data(), st.text(st.characters(exclude_characters="\n\\", exclude_categories=["Cs"])))
def test_no_comment_makes_another_kernel(data, words):
    files = kernel().files
    name, mark = data.draw(st.sampled_from([("kernel.cu", " //"), ("model.py", " #")]))
    lines = files[name].split("\n")
    lines[data.draw(st.integers(0, len(lines) - 1))] += mark + words
    assert fingerprint(Kernel(files=files | {name: "\n".join(lines)})) == fingerprint(kernel())


def test_a_leader_is_tuned_and_profiled_before_the_next_prompt(search, endpoint):
    endpoint.script(*replies(40, 300, tunable=True))
    run = search(seeds=[outcome(30, tunable=True)], attempts=2)
    assert [(a.origin, a.parent) for a in run.attempts] == [("seed", None), ("tuned", 1), ("model", None), ("model", 2)]
    assert search.pool.kinds.count("tune") == 1, "the others are too far behind"
    assert "- Nsight Compute: It is bound by a script." in endpoint.user_message(1)
    assert "TUNED = Tuned(" in endpoint.user_message(1) and "tuning chose threads=256" in endpoint.user_message(0)
    assert "[tuned from attempt 1: seed kernel]" in findings(open_leaderboard(run.folder))[0]
    assert search() == run and not search.pool.kinds


def test_tuning_and_profiling_can_be_turned_off(search):
    search(seeds=[outcome(30, tunable=True)], attempts=0, tune=0, profile=False)
    assert search.pool.kinds == ["prepare", "evaluate", "confirm", "sanitize"]


def test_a_winner_is_sanitized_on_the_first_machine_that_can(search):
    for has_sanitizer, state in ((False, "unavailable"), (True, "passed")):
        run = search(seeds=[outcome(30)], attempts=0, pool=RemotePool(has_sanitizer=has_sanitizer))
        assert run.task("relu").winner.sanitizer.state == state


def test_tasks_that_stop_early_give_their_attempts_to_one_with_room(search, endpoint, tmp_path):
    times = {"done": iter([FLOOR_US]), "flat": iter([50] * 9), "gains": (500 * 0.9**n for n in range(99))}
    endpoint.improvise = lambda request: replies(next(times[request["messages"][1]["content"].split()[3]]))[0]
    run = search(write_tasks(tmp_path / "t", done="x.relu()", flat="x.exp()", gains="x.sin()"), attempts=6, patience=2)
    assert [(len(part.attempts), part.stopped) for part in run.tasks.values()] == [
        (1, "it is at the hardware's limit"),
        (3, "no gain in 2 replies"),
        (14, None),
    ]
    assert "Stopped: no gain in 2 replies." in findings(open_leaderboard(run.folder))[1]
    assert search([]) == run


@pytest.mark.parametrize(("precision", "asked"), [("float32", 3), ("tf32", 1)])
def test_cublas_without_tensor_cores_is_not_the_hardwares_limit(search, endpoint, precision, asked):
    class WithMatmuls(RemotePool):
        def prepare(self, job):
            found = super().prepare(job)
            facts = found.facts.shapes["default"].model_copy(update={"flops": 10**11, "precision": precision})
            baselines = found.baselines.model_copy(update={"tflop_per_s": {precision: 50.0}})
            return found.model_copy(update={"facts": TaskFacts(shapes={"default": facts}), "baselines": baselines})

    endpoint.script(*replies(*[FLOOR_US] * 3))
    assert len(search(attempts=3, pool=WithMatmuls()).attempts) == asked


def test_patience_0_never_stops_early(search, endpoint):
    endpoint.script(*replies(*[FLOOR_US] * 3))
    assert len(search(attempts=3, patience=0).attempts) == 3


def test_similar_tasks_are_shown_their_best_kernels_unless_the_run_is_cold(search, endpoint, tmp_path):
    tasks = write_tasks(tmp_path / "t", a="x.softmax(1)", b="x.softmax(0).relu()", c="x.cumsum(1)")
    search(tasks / "a.py", seeds=[outcome(30, mark="_first")], attempts=0)
    endpoint.improvise = lambda _: replies(500)[0]

    def shown(task, **options):
        search(tasks / task, attempts=1, **options)
        return "k_first" in endpoint.requests[-1]["messages"][1]["content"]

    assert not shown("c.py") and shown("b.py")
    assert shown("b.py", out="later", learn_from=tmp_path / "run") and not shown("b.py", out="alone")
    search(tasks / "a.py", out="cold", seeds=[outcome(30, mark="_first")], attempts=0, cold=True)
    assert not shown("b.py", out="cold")


def test_similarity_goes_by_operations_not_by_names():
    def task(layer, body):
        return (
            f"class Model:\n def __init__(s):\n  super().__init__()\n  s.{layer}\n def forward(s, x):\n  return {body}"
        )

    assert similarity(task("conv1 = nn.Conv2d(1)", "s.conv1(x).relu()"), task("p = 1", "F.relu(F.conv3d(x))")) == 1
    assert similarity(task("p = 1", "x @ x"), task("p = 1", "torch.bmm(x, x)")) == 1
    assert similarity(task("p = 1", "x.view(1).exp()"), task("p = 1", "x.view(1).sin()")) == 0


def test_a_cold_run_judges_its_seeds_and_shows_none(search, endpoint):
    endpoint.script(*replies(*[60] * 4))
    run = search(seeds=[outcome(FLOOR_US, mark="_secret", tunable=True)], attempts=4, cold=True)
    assert not any(word in str(endpoint.requests) for word in ("_secret", "seed", "Attempt 1", "tuning chose"))
    assert len(endpoint.requests) == 4 and run.task("relu").winner.parent == 1


def test_a_run_cannot_turn_cold(search, endpoint):
    endpoint.script(*replies(60))
    search(attempts=1)
    with pytest.raises(InputError, match="cannot be cold"):
        search(cold=True)


def test_prompts_fit_the_stated_context(search, endpoint):
    long = Kernel(files=outcome(20).files | {"model.py": "class ModelNew: pass\n" + "pass\n" * 2000})
    endpoint.script(*replies(*[500] * 16))
    run = search(seeds=[long], attempts=16, patience=0, context_tokens=3600, max_tokens=1000)
    assert max(map(size, endpoint.requests)) <= 2600 and len(endpoint.requests) == 16
    assert all(attempt.parent != 1 for attempt in run.attempts)


def test_a_repair_that_does_not_fit_its_model_gives_way_to_other_moves(search, endpoint):
    long = Kernel(files=outcome("incorrect").files | {"model.py": "class ModelNew: pass\n" + "pass\n" * 9000})
    endpoint.script(*replies(50), reply_with(long), *replies(*[500] * 4))
    strong = {"name": "strong", "intents": ["propose", "speed_up", "merge"]}
    run = search(model=None, models=[strong, {"name": "small", "intents": ["repair"], "context_tokens": 8000}])
    assert {attempt.model for attempt in run.attempts} == {"strong"}
    assert moves(run)[2] == ("speed_up", 1)


@pytest.mark.parametrize(
    ("text", "words"), [("{{ other_parent.cod }}", "cannot give a merge prompt"), ("", "is empty"), (" \n", "is empty")]
)
def test_a_fault_in_any_template_costs_no_request(search, endpoint, tmp_path, text, words):
    (tmp_path / "merge.md.j2").write_text(text)
    with pytest.raises(InputError, match=words):
        search(templates=tmp_path)
    assert not endpoint.requests


def test_spare_attempts_are_given_only_once(search, endpoint, tmp_path):
    tasks = write_tasks(tmp_path / "t", a="x.relu()", b="x.exp()", c="x.sin()")
    endpoint.script(*replies(FLOOR_US))
    endpoint.improvise = lambda _: replies("incorrect")[0]
    for names in ("a", "ab", "ac"):
        run = search([tasks / f"{name}.py" for name in names], attempts=4)
    assert [len(part.attempts) for part in run.tasks.values()] == [1, 7, 4]


def test_a_full_context_shrinks_the_prompt_and_later_ones(search, endpoint):
    too_long = Answer({"error": {"code": "context_length_exceeded"}}, 400)
    endpoint.improvise = lambda request: too_long if size(request) > 2700 else replies(500)[0]
    run = search(seeds=[outcome(20)], attempts=12, patience=0)
    assert [attempt.status for attempt in run.attempts] == ["passed"] * 13
    assert 12 < len(endpoint.requests) < 16
    assert all(size({"messages": [{"content": a.prompt.system + a.prompt.user}]}) <= 2700 for a in run.attempts[1:])


def test_a_task_that_no_context_holds_does_not_stop_the_others(search, endpoint, tmp_path):
    tasks = write_tasks(tmp_path / "t", huge="x" + ".relu()" * 90 + f"  # {'long ' * 3000}", small="x.exp()")
    too_long = Answer({"error": "maximum context length is 9"}, 400)
    endpoint.improvise = lambda request: too_long if size(request) > 5000 else replies(500)[0]
    with pytest.raises(SetupError, match="maximum context length is 9"):
        search(tasks, attempts=2)
    endpoint.improvise = lambda _: replies(500)[0]
    before = len(endpoint.requests)
    assert sum("# Techniques" not in request["messages"][-1]["content"] for request in endpoint.requests) >= 1
    assert len(search(tasks).attempts) == 4 and (before, len(endpoint.requests)) == (4, 6)


def test_confirming_can_be_left_for_the_next_command(search, endpoint):
    endpoint.script(*replies(500, 400))
    statuses = []
    run = search(attempts=2, confirm=False, watch=statuses.append)
    assert [attempt.status for attempt in run.attempts] == ["passed"] * 2
    assert "Aims at 500. => scores" in run.attempts[1].prompt.user
    assert run.task("relu").winner is None and not {"confirm", "sanitize"} & set(search.pool.kinds)
    assert statuses[-1].tasks[0].waits_for == "the next command"
    assert search().task("relu").winner.id == 2 and search.pool.kinds == ["confirm", "sanitize"]


def test_a_kernel_that_leads_at_one_shape_is_verified_beside_the_winner(search):
    run = search(seeds=[outcome(30, 30, 30), outcome(90, 10, 30), outcome(90, 20, 30)], attempts=0, profile=False)
    assert [(bool(own.confirmed_in), bool(own.sanitizer)) for own in run.attempts] == [(True, True)] * 2 + [
        (False, False)
    ]
    assert run.task("relu").winner.id == 1 and any("best at some shape" in note for note in search.notes)
    assert search() == run and not search.pool.kinds
