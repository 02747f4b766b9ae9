import json
import re

import pytest
from exported import won
from samples import LEAKY, LEAKY_SOURCE, stand_in_kernel, write_kernel
from staged_runs import staged

from kernelkiln import open_run
from kernelkiln.records import Shape
from kernelkiln.runs.storage.store import write_run

TWO_SHAPES = LEAKY.model_copy(update={"shapes": (Shape(name="main"), Shape(name="narrow", sizes={"cols": 5}))})


@pytest.fixture
def run(tmp_path, machine, on_stand_in):
    """Against 10 µs: a winner at 4x with a specialist, a winner at 2x that is in truth wrong, and a task with none."""
    machine(on_stand_in)
    with staged(tmp_path / "run") as builder:
        builder.store.put_task(TWO_SHAPES)
        builder.store.put_task(LEAKY.model_copy(update={"name": "false"}))
        builder.attempt("leaky", won(TWO_SHAPES, 2.5, 2.5), kernel=stand_in_kernel())
        builder.attempt("leaky", won(TWO_SHAPES, 25, 1), kernel=stand_in_kernel("return torch.maximum(x, 0.1 * x)"))
        builder.attempt("leaky", won(TWO_SHAPES, 30, 30), kernel=stand_in_kernel("return x"))
        builder.attempt("false", won(LEAKY, 5), kernel=stand_in_kernel("return x.clone()"))
        builder.attempt("open", kernel=None, reply=None)
    return tmp_path / "run"


def test_winners_and_specialists_are_judged_afresh_and_the_run_is_left_alone(command, run):
    before = (run / "run.sqlite").read_bytes()
    done = command("eval", run, "--json")
    lines = list(map(json.loads, done.out.splitlines()))
    assert [(own["task"], own["kernel"], own["role"], own["status"]) for own in lines] == [
        ("leaky", "1", "winner", "passed"),
        ("leaky", "2", "specialist at narrow", "passed"),
        ("false", "4", "winner", "incorrect"),
    ]
    assert [own["speedup_in_run"] for own in lines] == pytest.approx([4, 2, 2])
    assert lines[0]["environment"]["gpu"]["name"] == "stand-in" and lines[0]["time_us"] > 100
    assert done.status == 1 and (run / "run.sqlite").read_bytes() == before


def test_a_refusal_can_be_recorded_against_an_older_judges_winner(command, run):
    with write_run(run) as store:
        store.set_environment(older := store.environment.model_copy(update={"judge": 2}))
        for task, number in ((TWO_SHAPES, 1), (LEAKY, 4)):
            store.add_verdict(number, won(task, environment=older))
    assert command("eval", run, "--record", "--rtol", 0.1).status == 2
    assert command("eval", run, "--record").status == 1
    stored = open_run(run)
    assert (stored.task("leaky").winner.id, stored.task("false").winner) == (1, None)
    assert "is a copy of the input" in stored.attempt(4).reason


def test_the_mean_counts_every_task_and_no_refused_speedup(command, run):
    out = command("eval", run).out
    here = float(re.search(r"leaky +1 +winner +4.00x +([\d.]+)x", out)[1])
    assert re.search(r"false +4 +winner +2.00x +incorrect", out) and re.search(r"open +no winner", out)
    assert "a geometric mean of 2.00x over 3 tasks, on NVIDIA H100" in out and "refused counts as 1x" in out
    assert float(re.search(r"Here: ([\d.]+)x, on stand-in", out)[1]) == pytest.approx(here ** (1 / 3), abs=0.02)


def test_without_a_gpu_no_figure_is_new(command, run, machine, without_gpu):
    machine(without_gpu)
    out = command("eval", run, "false", "--rtol", 0.1).out
    assert "Nothing was timed here." in out and "Here:" not in out and "leaky, attempt" not in out
    assert "tolerance changed here" in out


def test_a_task_without_a_winner_says_so(command, run):
    done = command("eval", run, "open")
    assert (done.status, done.out) == (2, "") and "no winner for open yet" in done.err


def test_a_folder_of_the_same_name_is_a_kernel_only_beside_a_task(command, run, tmp_path):
    write_kernel(tmp_path / "false", stand_in_kernel())
    assert command("eval", run, "false").status == 1
    (run / "task.py").write_text(LEAKY_SOURCE)
    assert command("eval", run, "false").status == 0
    assert command("eval", run, "#4").status == 1
