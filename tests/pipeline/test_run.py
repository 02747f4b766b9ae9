import contextlib
import shutil

import pytest
from cpu_hardware import OtherCpuHardware
from fake_endpoint import Answer
from samples import (
    LAUNCH,
    LEAKY,
    LEAKY_CUDA,
    LEAKY_SOURCE,
    kernel,
    passed,
    reply_with,
    run_with_seeds,
    stand_in_kernel,
    write_kernel,
)

import kernelkiln
from kernelkiln import InputError, SetupError
from kernelkiln.evaluator import Evaluator
from kernelkiln.runs.storage.store import write_run

GOOD = reply_with(kernel())
WRONG = reply_with(kernel(cuda=LEAKY_CUDA.replace("0.1f", "0.2f")))
BROKEN = reply_with(kernel(cuda=LEAKY_CUDA.replace("0.1f", "slope")))


@pytest.fixture
def run(machine, endpoint, leaky_file, tmp_path):
    def run(tasks=leaky_file, out=tmp_path / "run", **options):
        return kernelkiln.run(tasks, out, **{"model": "m", "base_url": endpoint.url} | options)

    return run


def lineage(result):
    return [(attempt.intent, attempt.parent, attempt.status) for attempt in result.attempts]


def test_without_a_gpu_the_loop_repairs_what_does_not_build(run, endpoint):
    endpoint.script("No code here.", BROKEN, f"Only the kernel changes.\n```cuda\n{LEAKY_CUDA}```")
    result = run(attempts=3)
    assert lineage(result) == [
        ("propose", None, "no_code"),
        ("propose", None, "compile_error"),
        ("repair", 2, "needs_gpu"),
    ]
    assert "no_code: The reply held no fenced block" in endpoint.user_message(1)
    assert 'kernel.cu(3): error: identifier "slope" is undefined' in endpoint.user_message(2)
    assert result.attempt(3).kernel == kernel()
    assert result.tasks["leaky"].winner is None


def test_without_a_gpu_the_loop_repairs_a_wrong_result(run, endpoint):
    endpoint.script(WRONG, GOOD)
    result = run(attempts=2)
    assert lineage(result) == [("propose", None, "incorrect"), ("repair", 1, "needs_gpu")]
    assert "Emulated on the CPU. At shape default, on inputs with random signs" in endpoint.user_message(1)
    assert result.attempt(2).emulated and not result.tasks["leaky"].ranking


def test_advice_goes_to_the_model_once(run, endpoint, leaky_file):
    leaky_file.write_text(LEAKY_SOURCE.replace("rows = 64", "rows = 2**20"))
    endpoint.script(WRONG, WRONG, GOOD)
    moves = [("propose", None), ("repair", 1), ("propose", None)]
    assert lineage(run(attempts=3, fixed_sizes=True)) == [(*move, "needs_gpu") for move in moves]
    assert "what may be a fault" in endpoint.user_message(1) and "does not declare" in endpoint.user_message(1)
    assert "doubtful: At shape default with rows=" in endpoint.user_message(2)


def test_a_gpus_verdict_replaces_an_emulated_refusal(run, machine, on_stand_in, tmp_path):
    body = f"y = torch.empty_like(x)\n{LAUNCH}\nreturn x.maximum(0.1 * x)"  # the stand-in runs no CUDA
    seed = write_kernel(tmp_path / "mine", kernel(body, LEAKY_CUDA.replace("i < count", "i <= count")))
    assert lineage(run(attempts=0, seeds=seed)) == [(None, None, "incorrect")]
    machine(on_stand_in)
    (attempt,) = run(attempts=0).attempts
    assert (attempt.status, attempt.emulated) == ("passed", False)


def test_a_task_that_cannot_be_read_does_not_stop_the_others(run, leaky_file, tmp_path):
    (broken := tmp_path / "broken.py").write_text("def get_inputs(:")
    for tasks in (tmp_path, []):
        parts = run(tasks, attempts=0).tasks
        assert "broken.py, line 1" in parts["broken"].error and parts["leaky"].facts
    broken.write_text(LEAKY_SOURCE)
    leaky_file.write_text("def get_inputs(:")
    parts = run(tmp_path, attempts=0).tasks
    assert parts["broken"].facts and parts["leaky"].facts, "one is mended, and the other keeps what it had"


def test_a_run_keeps_its_dtype_and_scale(run, endpoint):
    endpoint.script("No code.", "No code.")
    run(attempts=1, dtype="bf16", scale=0.5)
    assert "default with rows=32" in endpoint.user_message(0) and "x: bfloat16[32, 129]" in endpoint.user_message(0)
    assert run(attempts=2).tasks["leaky"].task.shapes[0].sizes == {"rows": 32}
    for change, value in {"dtype": "float16", "scale": 1}.items():
        with pytest.raises(InputError, match=f"has changed since this run began, in its {change}"):
            run([], **{change: value})


def test_a_task_that_is_too_large_can_be_scaled_alone(run, machine, on_stand_in, leaky_file, tmp_path):
    machine(on_stand_in)
    (huge := tmp_path / "huge.py").write_text(LEAKY_SOURCE.replace("rows = 64", "rows = 2**25"))
    assert "too large" in run([leaky_file, huge], attempts=0).tasks["huge"].error
    run(huge, scale=2**-20)
    for tasks in ([leaky_file, huge], []):
        assert [(part.error, part.task.scale) for part in run(tasks).tasks.values()] == [(None, None), (None, 2**-20)]


def test_with_a_gpu_it_goes_seeds_first_then_proposes_repairs_and_speeds_up(
    run, endpoint, machine, on_stand_in, tmp_path
):
    machine(on_stand_in)
    seed = write_kernel(tmp_path / "mine", stand_in_kernel())
    endpoint.script(reply_with(stand_in_kernel("return x.clone()")), *[reply_with(stand_in_kernel())] * 2)
    result = run(attempts=3, seeds=[seed])
    *first, (intent, parent, status) = lineage(result)
    assert first == [(None, None, "passed"), ("propose", None, "incorrect"), ("repair", 2, "passed")]
    assert (intent, status) == ("speed_up", "passed")
    assert parent in (1, 3)
    assert 'the seed kernel "mine" => scores' in endpoint.user_message(0)
    assert "on inputs with random signs: The output is a copy of the input" in endpoint.user_message(1)
    assert result.tasks["leaky"].winner.id == 1, "the others only tie with the seed"


def test_repeating_the_command_repeats_no_work(run, endpoint, tmp_path):
    endpoint.script(GOOD, GOOD)
    seeds = [write_kernel(tmp_path / "mine", kernel())]
    assert run(attempts=1, seeds=seeds) == run(attempts=1, seeds=seeds)
    assert len(endpoint.requests) == 1
    assert len(run(attempts=2).attempts) == 3


def test_a_failed_endpoint_leaves_its_request_for_the_next_command(run, endpoint, tmp_path):
    endpoint.script(BROKEN, Answer({"error": "bad key"}, 401), GOOD)
    with pytest.raises(SetupError, match="401"):
        run(attempts=2)
    assert [status for *_, status in lineage(kernelkiln.open_run(tmp_path / "run"))] == ["compile_error", "needs_reply"]
    assert run().attempt(2).status == "needs_gpu"
    assert endpoint.requests[1] == endpoint.requests[2]


def test_a_reply_is_stored_before_it_is_used(run, endpoint, monkeypatch):
    endpoint.script(GOOD)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("kernelkiln.pipeline.scheduling.outcomes.read_idea", lambda _: 1 / 0)
        run(attempts=1)
    assert run().attempt(1).status == "needs_gpu"
    assert len(endpoint.requests) == 1


def test_the_file_alone_resumes_on_another_machine(run, endpoint, machine, on_stand_in, without_gpu, leaky_file):
    endpoint.script(reply_with(stand_in_kernel()), *[reply_with(stand_in_kernel("return x.maximum(0.1 * x)"))] * 2)
    here = run(attempts=1).folder
    there = here.with_name("there")
    there.mkdir()
    shutil.copy(here / "run.sqlite", there)
    leaky_file.unlink()
    machine(on_stand_in)
    assert run(out=there).attempt(1).status == "passed"

    machine(without_gpu)
    back = run([], there, attempts=3)
    assert lineage(back)[1:] == [("propose", None, "needs_gpu")], "it waits for the verdict before it asks again"
    assert "stand-in" in endpoint.user_message(1)


def test_times_from_another_gpu_are_kept_apart(run, machine, on_stand_in, tmp_path):
    machine(on_stand_in)
    first = run(attempts=0, seeds=write_kernel(tmp_path / "mine", stand_in_kernel()))
    with Evaluator(hardware=OtherCpuHardware) as other:
        machine(other)
        second = run()
    assert second.attempt(1).verdict.environment == second.tasks["leaky"].baselines.environment != first.environment
    machine(on_stand_in)
    back = run()
    assert (back.attempts, back.environment) == (first.attempts, first.environment)
    assert back.task("leaky").baselines == first.task("leaky").baselines


def test_max_minutes_stops_with_a_request_in_flight(run, endpoint):
    endpoint.script(Answer("", held=True), GOOD)
    notes = []
    assert run(attempts=1, max_minutes=0.05, progress=notes.append).attempt(1).status == "needs_reply"
    assert notes[-1].startswith("Stopped at the limit")
    assert run().attempt(1).status == "needs_gpu"


@pytest.mark.slow
def test_max_minutes_stops_a_kernel_without_blaming_it(leaky_file, tmp_path):
    slow = write_kernel(tmp_path / "slow", kernel("time.sleep(600)"))
    result = kernelkiln.run(leaky_file, tmp_path / "run", attempts=0, seeds=slow, timeout=500, max_minutes=0.2)
    assert result.attempt(1).status == "needs_build"


def test_a_program_hears_of_a_kernel_that_waits_for_a_gpu(run, endpoint):
    endpoint.script(GOOD)
    notes = []
    run(attempts=1, progress=notes.append)
    assert "attempt 1: needs_gpu: It builds for NVIDIA H100. Emulated on the CPU" in "\n".join(notes)


def test_a_bad_task_costs_no_request_and_can_be_fixed(run, endpoint, leaky_file):
    leaky_file.write_text(LEAKY_SOURCE.replace("0.1", "slope"))
    assert "NameError" in run(attempts=1).tasks["leaky"].error
    assert not endpoint.requests
    leaky_file.write_text(LEAKY_SOURCE)
    endpoint.script(GOOD)
    assert run().attempt(1).status == "needs_gpu"


def test_a_task_that_changed_under_its_attempts_is_refused(run, endpoint, leaky_file):
    endpoint.script(GOOD)
    before = run(attempts=1)
    leaky_file.write_text(LEAKY_SOURCE.replace("0.1", "0.2"))
    with pytest.raises(InputError, match="has changed since this run began"):
        run()
    assert kernelkiln.open_run(before.folder) == before


def test_a_second_writer_is_refused_and_a_reader_is_not(run, tmp_path):
    with write_run(tmp_path / "run"):
        with pytest.raises(InputError, match="Another process"):
            run()
        assert kernelkiln.open_run(tmp_path / "run").attempts == []


def test_neither_key_nor_address_reaches_the_run(run, endpoint, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret-value")
    endpoint.script(f"Your key is sk-secret-value.\n{GOOD}")
    stored = (run(attempts=1).folder / "run.sqlite").read_bytes()
    assert b"sk-secret-value" not in stored and b"127.0.0.1" not in stored


def test_run_toml_gives_defaults_that_arguments_override(machine, endpoint, leaky_file, tmp_path):
    file = tmp_path / "run.toml"
    file.write_text(f'tasks = ["leaky.py"]\nmodel = "m"\nbase_url = "{endpoint.url}"\nattempts = 5\ntemperature = 0.5')
    endpoint.script(GOOD)
    assert len(kernelkiln.run(file, tmp_path / "run", attempts=1).attempts) == 1
    assert endpoint.requests[0]["temperature"] == 0.5


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tasks": "SofMax"}, "Did you mean softmax"),
        ({"tasks": []}, "Name at least one task"),
        ({"attempts": -1}, "attempts: Input should be greater than or equal to 0"),
        ({"gpu": "Z80"}, "Choose from A100"),
        ({"max_minutes": 0}, "must be above 0"),
        ({"model": None}, "Say where replies come from"),
        ({"model": "recorded"}, "no recorded replies for leaky"),
        ({"tasks": ["huber", "softmax"], "seeds": ["k"]}, "needs a single task"),
    ],
)
def test_bad_usage_creates_nothing(run, tmp_path, options, words):
    with pytest.raises(InputError, match=words):
        run(**options)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_without_nvrtc_it_still_generates_and_the_kernels_wait(endpoint, leaky_file, tmp_path, monkeypatch):
    (tmp_path / "site/cuda").mkdir(parents=True)
    (tmp_path / "site/cuda/__init__.py").touch()  # hides NVIDIA's packages, which a Mac does not get
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    endpoint.script(GOOD, GOOD)
    notes = []
    result = kernelkiln.run(
        leaky_file, tmp_path / "run", model="m", base_url=endpoint.url, attempts=2, progress=notes.append
    )
    assert [(attempt.status, attempt.kernel) for attempt in result.attempts] == [("needs_build", kernel())] * 2
    assert "NVRTC, the CUDA compiler library, is missing" in notes[0]


def test_seeds_survive_a_stop_before_any_work(run, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("kernelkiln.pipeline.start.LocalPool", lambda *_: 1 / 0)
        run("softmax", attempts=0)
    assert [(attempt.origin, attempt.status) for attempt in run("softmax").attempts] == [("seed", "needs_gpu")]


def test_a_run_that_has_used_a_gpu_builds_for_that_one(run, without_gpu, monkeypatch, tmp_path):
    targets = []

    def evaluator(target, *_, **__):
        targets.append(target.name)
        return contextlib.nullcontext(without_gpu)

    monkeypatch.setattr("kernelkiln.evaluator.service.local_pool.Evaluator", evaluator)
    run(out=tmp_path / "new", attempts=0, gpu="A100")
    run([], run_with_seeds(tmp_path / "met", without_gpu, LEAKY, passed(1)), attempts=0, gpu="A100")
    assert targets == ["NVIDIA A100", "NVIDIA H100"]


def test_a_winner_is_measured_again_and_one_that_fails_then_gives_way(run, machine, on_stand_in, tmp_path):
    machine(on_stand_in)
    right = "return torch.where(x > 0, x, 0.1 * x)"
    # Wrong only in a process that has met no signed inputs, as the one that measures it again.
    tricky = f"""if not x.is_cuda and x.min() < 0:
    open('seen', 'w').close()
self.calls += 1
{right} + (self.calls > 3 and not os.path.exists('seen'))"""
    bodies = {"slow": f"time.sleep(0.004)\n{right}", "tricky": tricky}
    seeds = [write_kernel(tmp_path / name, stand_in_kernel(body)) for name, body in bodies.items()]
    part = run(attempts=0, seeds=seeds).task("leaky")
    assert [attempt.status for attempt in part.attempts] == ["passed", "incorrect"]
    assert part.winner.id == 1 and part.winner.verdict.confirmed_in
    assert "not sanitized" in part.winner.verdict.marks and "not installed" in part.winner.verdict.sanitizer.detail


def test_a_task_that_ignores_its_inputs_costs_no_request(run, endpoint, leaky_file):
    leaky_file.write_text(LEAKY_SOURCE.replace("(x, 0.1)", "(x * 0)"))
    assert "same output whatever" in run().task("leaky").error
    assert not endpoint.requests


def test_a_seed_in_another_form_is_shown_and_lends_no_file(run, endpoint, machine, on_stand_in, tmp_path):
    machine(on_stand_in)
    seed = tmp_path / "mine.py"
    seed.write_text(
        "from torch.utils.cpp_extension import load_inline\n"
        'built = load_inline("f", "at::Tensor f(at::Tensor x) { return at::leaky_relu(x, 0.1); }", functions="f")\n'
        "class ModelNew(Model):\n    def forward(self, x):\n        return built.f(x)\n"
    )
    endpoint.script("No code.", f"```cuda\n{LEAKY_CUDA}```")
    result = run(attempts=2, seeds=seed)
    assert lineage(result) == [(None, None, "passed"), ("propose", None, "no_code"), ("speed_up", 1, "no_code")]
    assert "load_inline" in endpoint.user_message(1) and "Write both" in endpoint.user_message(1)
