import re

import pytest
from scripted_pool import RemotePool, outcome, real, replies, write_tasks

import kernelkiln
from kernelkiln import InputError
from kernelkiln.pipeline.dry_run import preview
from kernelkiln.pipeline.run_config import read_run_config


@pytest.fixture
def request_for(tmp_path):
    write_tasks(tmp_path / "level1", **{"10_b": "x.exp()", "2_a": "x.relu()", "__init__": "x"})
    write_tasks(tmp_path / "level2/deep", **{"2_a": "x.sin()"})
    (tmp_path / "level1/__init__.py").write_text("")
    (tmp_path / "level1/README.md").write_text("Tasks.")

    def request_for(text, **options):
        (tmp_path / "run.toml").write_text(text)
        return read_run_config([tmp_path / "run.toml"], [], options, tmp_path / "run")

    return request_for


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("level1/*", ["2_a", "10_b"]),
        ("level1/[0-9]_*.py", ["2_a"]),
        ("level*", ["level1_2_a", "10_b", "deep_2_a"]),
        ("level?/**/*.py", ["level1_2_a", "10_b", "deep_2_a"]),
        ("soft*", ["softmax", "softmax_backward", "softmax_topk", "softmax_wide"]),
    ],
)
def test_a_glob_starts_at_the_file_and_takes_only_tasks(request_for, pattern, names):
    found = request_for(f'tasks = "{pattern}"')
    assert (list(found.tasks), found.unreadable) == (names, {})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('tasks = ["level3/*"]', r"level3/\* matches no task"),
        ("[budget]\ntoken = 5", "unknown key budget.token. Did you mean tokens"),
        ("[budget]\nhours = -1", "budget.hours: Input should be greater than 0"),
        ("[budget]\nwidth = 2", "goes at the top of the file"),
        ("attempts = true", "attempts: it needs a number"),
        ("max_minutes = 5", "an option of the command"),
        ("money = 5", r"goes under \[budget\]"),
        ("[[models]]\nshare = 1", "models.1.name: Field required"),
        ('[[models]]\nname = "a"\napi_key = "sk-1"', "A key goes in an environment variable"),
        ('[[models]]\nname = "a"\nkey_variable = "sk-1"', "key_variable"),
        ('model = "a"\nmodels = ["b"]', "either model or"),
        ('models = ["b", "b"]', "the same name"),
        ("extra_body = {stream = true}", "cannot set stream"),
        ('api = "completions"', "'chat' or 'responses'"),
        ("reply_minutes = inf", "reply_minutes: Input should be less than"),
        ('base_url = " "', "base_url: it must be a URL"),
        ('[[models]]\nname = "a"\nbase_url = ""', "models.1.base_url: it must be a URL"),
        ('command = "a | b"', "no shell runs it"),
        ('command = "a \'b"', "command: No closing quotation"),
        ('command = "a\xa0b"', "non-breaking space"),
        ("command = []", "it needs a program"),
        ('command = "a"\nbase_url = "http://127.0.0.1:1"', "either base_url or command"),
        ('command = "a"\n[[models]]\nname = "b"\ncommand = "b"', "No model would use the command"),
        ('destination = {kind = "unknown"}', "kept by the run itself"),
        ("prices = {input = 1}", "prices.output: Field required"),
        ("max_tokens = 9\ncontext_tokens = 9", "leaves no room"),
        ('policy = "greedy"', "'tree', 'chain' or 'best_of_n'"),
        ('templates = "nowhere"', "no folder of templates"),
        ('learn_from = "nowhere"', "no run at nowhere"),
    ],
)
def test_a_mistake_is_named(request_for, text, words):
    with pytest.raises(InputError, match=words) as error:
        request_for(text if "tasks" in text else f'tasks = ["softmax"]\n{text}')
    assert "sk-1" not in str(error.value)


def test_naming_one_of_the_models_keeps_its_options(request_for):
    text = 'tasks = "softmax"\nmax_tokens = 7\n[[models]]\nname = "a"\n[[models]]\nname = "b"\ntemperature = 0.5'
    for name, temperature in (("b", 0.5), ("c", None)):
        (model,) = request_for(text, model=name).settings.resolved_models
        assert (model.name, model.temperature, model.max_tokens) == (name, temperature, 7)


def test_a_dry_run_shows_the_prompt_that_is_then_sent_and_writes_nothing(request_for, machine, endpoint, tmp_path):
    text = f"""tasks = "level1/*"\nmodel = "m"\nbase_url = "{endpoint.url}"\nattempts = 10\nhints = "Be brief."
        prices = {{input = 0, output = 10}}\nbudget = {{money = 0.4}}"""
    shown = preview(request_for(text))
    assert "2 tasks, and up to 20 requests." in shown and "Cost: about 0.80" in shown
    assert "The budget of money would end it after about 10 requests." in shown
    assert "No request would go out" in preview(request_for(text, max_tokens=50000))
    assert not endpoint.requests and not (tmp_path / "run").exists()
    prompt = kernelkiln.run(tmp_path / "run.toml", tmp_path / "run", batch=True).task("2_a").attempts[0].prompt
    assert f"{prompt.system}\n\n{prompt.user}" in shown and "Be brief." in shown
    assert "Cost: unknown, with no prices for other." in preview(request_for(text, model="other", budget={}))


def test_a_key_that_leaves_the_file_leaves_the_run_and_an_option_stays(search, request_for, tmp_path):
    request_for('tasks = "level1"\nattempts = 0\nmax_tokens = 9\ncold = true\nhints = {"2*" = "Mine."}')
    assert search(tmp_path / "run.toml", width=3, hints="All.").settings.hints == {"2*": "Mine.", "*": "All."}
    assert search([]).settings.max_tokens == 9
    settings = request_for('tasks = "level1"').settings
    assert (settings.max_tokens, settings.attempts, settings.width, settings.cold) == (None, 6, 3, True)


def test_a_run_with_globs_resumes_where_its_files_are_absent(search, request_for, tmp_path):
    request_for('tasks = "level1/*.py"')
    before = search(tmp_path / "run.toml", attempts=0)
    (tmp_path / "level1").rename(tmp_path / "gone")
    assert search(tmp_path / "run.toml") == before


def test_resuming_says_what_changed_and_keeps_unlike_times_apart(search, endpoint):
    endpoint.script(*replies(50))
    first = search(seeds=[outcome(60)], attempts=1)
    other = real().baselines.environment.model_copy(update={"torch": "9"})
    second = search(model="n", temperature=0.5, pool=RemotePool(environment=other))
    assert search.notes[0] == "Settings changed: temperature from unset to 0.5, model from m to n."
    assert re.match(r"Changed since the run was measured: torch from 2\S+ to 9\.", search.notes[1])
    assert {attempt.verdict.environment for attempt in second.attempts} == {other}
    assert search().attempts == first.attempts and first.attempt(2).model == "m"
