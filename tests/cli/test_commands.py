import csv
import json
import re
import shlex
import subprocess
import sys

import pytest
from builtin_tasks import HARD_TASKS, SIXTEEN
from fake_endpoint import Answer
from samples import CHECKOUT, LEAKY_CUDA, REAL_RUN, TRAINING_RUN, kernel, reply_with, stand_in_kernel, write_kernel
from staged_runs import refused, staged

from kernelkiln import open_run
from kernelkiln.evaluator.gpu.known_gpus import known_gpu
from kernelkiln.runs.storage.reader import open_leaderboard
from kernelkiln.runs.views import run_summary


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_run_ends_with_what_it_found_and_what_to_do(command, endpoint, leaky_file):
    endpoint.script(reply_with(kernel()))
    done = command("run", leaky_file, "--out", "r", "--model", "m", "--base-url", endpoint.url, "--attempts", 1)
    assert done.status == 0
    assert "leaky: no winner yet (1 needs_gpu)" in done.out and "1 kernel waits for a GPU" in done.out
    assert "Compiled for NVIDIA H100 with no error: 1 reply." in done.out
    assert "Emulated on the CPU, at small shapes: 1 reply.\nNothing was timed.\n" in done.out
    (attempt,) = json.loads(command("show", "r", "--json").out)["attempts"]
    assert attempt.items() >= {"id": 1, "task": "leaky", "origin": "model", "parent": None}.items()
    assert attempt["status"] == "needs_gpu"


def test_the_demos_summary_is_short_and_claims_only_what_was_done(command, monkeypatch, tmp_path):
    monkeypatch.chdir(CHECKOUT)
    done = command("run", "huber", "--out", tmp_path / "r", "--model", "recorded", "--attempts", 2)
    assert [(attempt.origin, attempt.status, attempt.emulated) for attempt in open_run(tmp_path / "r").attempts] == [
        ("seed", "needs_gpu", True),
        ("model", "needs_gpu", False),
        ("model", "needs_gpu", True),
    ]
    assert "Compiled for NVIDIA H100 with no error: 2 replies and 1 seed kernel." in done.out
    assert "Emulated on the CPU, at small shapes: 1 reply and 1 seed kernel." in done.out
    assert "Nothing was timed. The results of 1 kernel are unchecked." in done.out
    assert len(done.out.splitlines()) <= 10 and "needs_gpu" not in done.err
    resume, example = re.findall(r": kernelkiln (.*)", done.out)
    assert (resume, example) == (f"run --out {tmp_path / 'r'}", "show runs/sixteen")
    assert "Tasks with a winner: 16 of 16" in command(*example.split()).out


def test_a_summary_without_a_gpu_hides_no_failure_and_counts_no_other_build(tmp_path, monkeypatch):
    monkeypatch.setattr(run_summary, "EXAMPLE_RUN", tmp_path / "absent")
    with staged(tmp_path, None) as builder:
        builder.attempt("t", refused("compile_error", environment=None))
        for build in ({"built_for": (9, 0)}, {"built_for": (8, 0)}, {"built_for": (9, 0), "code": "killed"}):
            builder.attempt("t", refused("needs_gpu", environment=None, **build))
    text = run_summary.closing_text(open_leaderboard(tmp_path), known_gpu("H100"))
    assert "1 compile_error" in text and "with no error: 1 reply." in text
    assert text.endswith(f"kernelkiln show {tmp_path}")


def test_run_passes_on_the_options_given_and_leaves_the_rest_to_a_run_toml(command, tmp_path, leaky_file):
    (tmp_path / "run.toml").write_text('tasks = ["leaky.py"]\nbatch = true\ncold = true\nhints = ["From the file."]')
    assert "From the file." in command("run", "run.toml", "--dry-run").out
    options = ["--attempts", 0, "--no-stream", "--no-confirm", "--hint", "From the command."]
    assert command("run", "run.toml", "--out", "r", *options).status == 0
    settings = open_run(tmp_path / "r").settings
    assert (settings.batch, settings.cold, settings.stream, settings.attempts) == (True, True, False, 0)
    assert "From the command." in str(settings.hints)


def test_a_failed_endpoint_is_status_3(command, endpoint, leaky_file):
    endpoint.script(Answer({"error": "no"}, 401))
    done = command("run", leaky_file, "--out", "r", "--model", "m", "--base-url", endpoint.url)
    assert (done.status, done.out) == (3, "")
    assert "Check OPENAI_API_KEY" in done.err and "The run is saved" in done.err


def test_eval_gives_verdicts_in_order_and_a_status_for_the_worst(command, tmp_path, leaky_file):
    write_kernel(tmp_path / "idle", kernel("print('noise')\nreturn x.relu()"))
    write_kernel(tmp_path / "fine", kernel())
    (tmp_path / "broken.py").write_text("x = (")
    (tmp_path / "pairs.tsv").write_text("leaky.py\tidle\nbroken.py\tfine\nleaky.py\tfine\n")
    done = command("eval", "--list", "pairs.tsv", "--json")
    assert [line["status"] for line in json_lines(done.out)] == ["rejected", "bad_task", "needs_gpu"]
    assert done.status == 1
    assert [command("eval", task, "fine").status for task in ("leaky.py", "broken.py")] == [0, 2]


def test_eval_of_a_kernel_that_passes(command, machine, on_stand_in, tmp_path, leaky_file):
    machine(on_stand_in)
    done = command("eval", leaky_file, write_kernel(tmp_path / "k", stand_in_kernel()), "--json")
    (line,) = json_lines(done.out)
    assert (done.status, line["status"]) == (0, "passed")
    assert line["time_us"] > 0 and line["speedup"] > 0


def test_tasks(command, tmp_path, leaky_file):
    listed = json_lines(command("tasks", "--json").out)
    names = sorted([*SIXTEEN, *HARD_TASKS])
    assert [(task["name"], task["error"]) for task in listed] == [(name, None) for name in names]
    (tmp_path / "broken.py").write_text("x = (")
    done = command("tasks", ".")
    assert done.status == 2
    assert "broken: cannot be used" in done.out and "x: float32[64, 129]" in done.out


def test_tasks_gives_costs_and_says_what_is_too_large(command, leaky_file):
    leaky_file.write_text(leaky_file.read_text().replace("rows = 64", "rows = 2**26"))
    large, absent = json_lines(command("tasks", leaky_file, "absent", "--json").out)
    assert (large["shapes"][0]["bytes"], large["shapes"][0]["flops"]) == (2**29 * 129, 2**26 * 129)
    assert "--scale 0.125" in large["too_large"] and "neither a file nor" in absent["error"]
    smaller = command("tasks", leaky_file, "--scale", 0.125, "--dtype", "float16").out
    assert "x: float16[8388608, 129]" in smaller and "too large" not in smaller


def test_tasks_can_run_each_reference(command, leaky_file):
    leaky_file.write_text(leaky_file.read_text().replace("(x, 0.1)", "(x * 0, 0.1)"))
    assert command("tasks", leaky_file).status == 0
    assert "same output whatever its inputs" in command("tasks", leaky_file, "--check").out


def test_the_template_is_a_task_with_or_without_its_comments(command, tmp_path):
    assert command("tasks", "--new", "my täsk").status == 0
    assert command("tasks", "my täsk", "--check").status == 0
    toml = tmp_path / "my täsk/task.toml"
    toml.write_text(edited := re.sub(r"(?m)^# (?=\[|\w+ = )", "", toml.read_text()))
    assert "bfloat16" in command("tasks", "my täsk", "--check").out
    assert command("tasks", "--new", "my täsk").status == 2 and toml.read_text() == edited


def test_show_a_task_an_attempt_and_a_page(command, tmp_path):
    task = command("show", REAL_RUN, "huber").out
    assert "softmax" not in task and "Lineage" in task and "The winner, attempt 11, by shape" in task
    assert command("show", REAL_RUN, 10, "--diff").out.startswith(
        "--- attempt-5/kernel.cu\n+++ attempt-10/kernel.cu\n@@"
    )
    shown = command("show", REAL_RUN, 10).out
    for message in (
        "speed_up of attempt 5",
        "imported from a batch file",
        "==== kernel.cu",
        "==== prompt",
        "==== reply",
    ):
        assert message in shown
    assert json.loads(command("show", REAL_RUN, 10, "--json").out)["files"].keys() == {"kernel.cu", "model.py"}
    assert command("show", REAL_RUN, "--csv").out.startswith("id,task,origin,parent,")
    assert command("show", REAL_RUN, "--html", "page.html").status == 0
    assert 'id="attempt-21"' in (tmp_path / "page.html").read_text()


def test_show_against_another_run(command):
    assert "A against B: 3 same." in command("show", REAL_RUN, "--against", REAL_RUN).out
    (match,) = json.loads(command("show", REAL_RUN, "softmax", "--against", TRAINING_RUN, "--json").out)["tasks"]
    assert (match["outcome"], match["why"], match["speedup"]) == ("unclear", "the tasks differ in shapes", None)
    rows = list(csv.DictReader(command("show", REAL_RUN, "--against", TRAINING_RUN, "--csv").out.splitlines()))
    assert [(row["task"], row["a_id"], row["b_id"]) for row in rows[::2]] == [
        ("huber", "11", ""),
        ("softmax", "14", "8"),
    ]


def test_the_command_that_an_attempt_gives_judges_it_again_on_the_runs_own_task(command, tmp_path, leaky_file):
    write_kernel(tmp_path / "wrong", kernel(cuda=LEAKY_CUDA.replace("0.1f", "0.2f")))
    options = ["--seed", "wrong", "--attempts", 0, "--batch", "--timeout", 45, "--scale", 0.5]
    assert command("run", leaky_file, "--out", "my run", *options).status == 0
    leaky_file.unlink()
    shown = json.loads(command("show", "my run", 1, "--json").out)
    assert shown["command"] == "kernelkiln eval 'my run' 1 --timeout 45"
    again = command(*shlex.split(shown["command"])[1:], "--json")
    assert (again.status, json.loads(again.out)["status"], shown["status"]) == (1, "incorrect", "incorrect")
    assert json.loads(again.out)["scale"] == shown["verdict"]["scale"]


def test_export(command, tmp_path):
    assert "from fast.softmax import Model" in command("export", REAL_RUN, "softmax", "--out", "fast").out
    assert "NVIDIA H200" in (tmp_path / "fast/README.md").read_text()


def test_doctor_checks_each_part(command, endpoint, monkeypatch):
    done = command("doctor", "--base-url", endpoint.url, "--model", "scripted")
    for message in ("driver:", "GPU:", "ok      NVRTC:", "C compiler:", "Tile:", "profiler:", "ok      endpoint:"):
        assert message in done.out
    monkeypatch.setattr("kernelkiln.evaluator.doctor.checks.check_machine", list)
    done = command("doctor", "--base-url", endpoint.url, "--model", "scriptd")
    assert done.status == 3 and "Did you mean scripted?" in done.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["show", "nowhere"], "no run at nowhere"),
        (["show", REAL_RUN, "hubr"], "Did you mean huber?"),
        (["show", REAL_RUN, "99"], "no attempt 99"),
        (["show", REAL_RUN, "--json", "--csv"], "Give one of"),
        (["show", REAL_RUN, "--html", "nowhere/page.html"], "Cannot write"),
        (["show", REAL_RUN, "9" * 30], "no attempt 999"),
        (["show", REAL_RUN, "0"], "no attempt 0"),
        (["show", REAL_RUN, "--html", CHECKOUT / "tests/data"], "Cannot write"),
        (["show", REAL_RUN, "--diff"], "needs an attempt"),
        (["show", REAL_RUN, 1, "--diff"], "has no parent"),
        (["show", REAL_RUN, "--port", 8000], "needs --serve"),
        (["show", REAL_RUN, "--against", "nowhere"], "no run at nowhere"),
        (["show", REAL_RUN, 3, "--against", REAL_RUN], "not one attempt"),
        (["show", REAL_RUN, "huber", "--against", TRAINING_RUN], "has no task huber"),
        (["show", REAL_RUN, "--against", REAL_RUN, "--serve"], "--against prints"),
        (["eval", REAL_RUN, 99], "no attempt 99"),
        (["eval", REAL_RUN, "hubr"], "Did you mean huber?"),
        (["eval", "huber"], "Give either"),
        (["eval", "huber", "nowhere"], "no kernel at nowhere"),
        (["eval", "--list", "nowhere.tsv"], "No such file"),
        (["run", "huber"], "--out"),
        (["run", "huber", "--out", "/dev/null/run", "--batch"], "Cannot keep a run"),
        (["export", REAL_RUN, "nothing", "--out", "x"], "no task nothing"),
        (["tasks", "nowhere"], "neither a file nor a built-in task"),
    ],
)
def test_bad_usage_is_one_message_and_status_2(command, arguments, message):
    done = command(*arguments)
    assert (done.status, done.out) == (2, "")
    assert message in done.err


@pytest.mark.parametrize("arguments", [["--help"], ["show", REAL_RUN], ["show", REAL_RUN, "--html", "page.html"]])
def test_help_and_show_load_neither_torch_nor_the_sdk(arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "kernelkiln", *arguments], capture_output=True, text=True, check=True
    )
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in loaded and not loaded & {"torch", "httpx2"}
