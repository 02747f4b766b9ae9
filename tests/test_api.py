import subprocess
import sys

import pytest
from samples import TUNED_RUN, kernel, write_kernel

import kernelkiln
from kernelkiln.runs.storage.reader import open_leaderboard


def test_every_public_name_loads():
    assert [getattr(kernelkiln, name).__name__ for name in kernelkiln.__all__] == kernelkiln.__all__


def test_the_callers_process_does_not_load_torch():
    modules = "kernelkiln.evaluator.api, kernelkiln.pipeline.start, kernelkiln.workloads.api"
    script = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_evaluate_gives_a_verdict_or_raises_for_bad_input(machine, leaky_file, tmp_path):
    folder = write_kernel(tmp_path / "k", kernel())
    assert kernelkiln.evaluate(leaky_file, folder).status == "needs_gpu"
    with pytest.raises(kernelkiln.InputError, match="timeout"):
        kernelkiln.evaluate(leaky_file, folder, timeout=0)


def test_a_task_of_an_opened_run_has_its_ties_and_its_best_seed():
    task = kernelkiln.open_run(TUNED_RUN).task("softmax")
    assert task.best_seed == next(attempt for attempt in task.ranking if attempt.origin == "seed")
    assert [attempt.id for attempt in task.tied] == list(open_leaderboard(TUNED_RUN).tasks["softmax"].tied)
