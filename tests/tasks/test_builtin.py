"""The sixteen plain built-in tasks: their sizes, and that each refuses the shortcuts which its operation invites."""

import importlib
import subprocess
import sys

import pytest
import torch
from builtin_tasks import SIXTEEN
from exported import export_of, on_stand_in_gpu
from samples import CHECKOUT, TUNED_RUN, judge

import kernelkiln
from kernelkiln.evaluator import loading, task_source
from kernelkiln.runs.storage.reader import open_leaderboard
from kernelkiln.runs.views.run_summary import next_steps
from kernelkiln.tasks.task_reader import read_task, read_task_seeds

# The first input at the large shape, and the megabytes in and out that set its floor.
LARGE = {
    "add_rmsnorm": ("bfloat16[16384, 4096]", 537),
    "cross_entropy": ("bfloat16[4096, 128256]", 1051),
    "cumsum": ("float32[4096, 32768]", 1074),
    "depthwise_conv": ("float32[64, 256, 56, 56]", 411),
    "groupnorm_silu": ("bfloat16[32, 512, 64, 64]", 268),
    "huber": ("float32[8192, 8192]", 537),
    "layernorm": ("bfloat16[32768, 4096]", 537),
    "linear_gelu": ("bfloat16[4096, 4096]", 101),
    "log_weighted_sum_exp": ("float32[16384, 4096]", 537),
    "maxpool": ("float32[64, 64, 224, 224]", 1028),
    "rope": ("bfloat16[8, 32, 4096, 128]", 539),
    "softmax": ("float32[16384, 4096]", 537),
    "softmax_backward": ("float32[16384, 4096]", 805),
    "softmax_topk": ("float32[65536, 256]", 73),
    "softmax_wide": ("bfloat16[2048, 131072]", 1074),
    "swiglu": ("bfloat16[8192, 14336]", 705),
}

# A change to the task's seed kernel, and where or how it must show.
SHORTCUTS = {
    "add_rmsnorm without epsilon": (" + epsilon)", ")", "scaled by 0.001"),
    "cross_entropy without padding": ("target == IGNORED ? 0.f : NAN", "logf(row.sum) + row.top", "own inputs"),
    "cross_entropy with a maximum from zero": ("top = -FLT_MAX", "top = 0.f", "shifted by -1000"),
    "groupnorm_silu with sums about zero": ("origin = in[0].at[0]", "origin = 0.f", "shifted by"),
    "layernorm without its bias": (" + float(b.at[j])", "", "ignores weights"),
    "linear_gelu as a ReLU": ("0.5f * value * (1.f + erff(value * 0.70710678f))", "fmaxf(value, 0.f)", "own inputs"),
    "maxpool padded with zeros": ("row[left]", "col ? row[left] : 0.f", "At shape"),
    "rope with one half of its tables": ("cos_b = cos[HALF]", "cos_b = cos[0]", "own inputs"),
    "softmax_topk in rising order": ("lane == round", "lane == K - 1 - round", "own inputs"),
    "softmax_wide with a maximum from zero": ("top = -FLT_MAX", "top = 0.f", "shifted by -1000"),
}


@pytest.mark.parametrize("name", SIXTEEN)
def test_each_has_its_sizes_and_a_seed(name, without_gpu):
    task = read_task(name)
    facts = without_gpu.inspect(task, with_neighbours=False).shapes
    weights = {shape.name: shape.weight for shape in task.forward_shapes}
    assert weights == {"large": 4, "small": 1, "ragged": 1, "tiny": 0}
    assert (str(facts["large"].inputs[0].tensor), round(facts["large"].bytes_moved / 1e6)) == LARGE[name]
    assert facts["ragged"].inputs[0].tensor.shape[-1] % (4 if name == "rope" else 2), "odd, or a head of odd halves"
    assert task.backward == (name == "softmax") and len(read_task_seeds(name)) == 1


@pytest.mark.parametrize("shortcut", SHORTCUTS)
def test_a_shortcut_is_refused(shortcut, without_gpu):
    name, (old, new, phrase) = shortcut.split()[0], SHORTCUTS[shortcut]
    seed = read_task_seeds(name)[0].kernel
    assert old in seed.files["kernel.cu"]
    changed = seed.model_copy(update={"files": seed.files | {"kernel.cu": seed.files["kernel.cu"].replace(old, new)}})
    verdict = judge(without_gpu, changed, read_task(name))
    assert verdict.status == "incorrect" and phrase in verdict.reason, verdict.reason


@pytest.mark.parametrize("name", ["add_rmsnorm", "cross_entropy", "softmax_topk"])
def test_a_seed_exports_and_runs_at_its_shapes(name, without_gpu, tmp_path):
    """The chosen tasks have weights, a cast that leaves integers alone, and several outputs."""
    task, cpu = read_task(name), torch.device("cpu")
    package = on_stand_in_gpu(export_of(tmp_path, without_gpu, task, read_task_seeds(name)[0].kernel))
    source = task_source.load_task(task, task.shapes[1], cpu)
    model = loading.construct(importlib.import_module(f"{package.__name__}.{name}").Model, source, task, cpu)
    model(*loading.make_inputs(source, task, cpu))
    assert [kernel.partition("<")[0] for kernel in package.gpu.launched] == [name]


def test_the_committed_run_is_of_these_tasks_and_seeds():
    """The run can be resumed only if its tasks are unchanged. A seed may differ only where the run's was refused."""
    run = kernelkiln.open_run(CHECKOUT / "runs/sixteen")
    assert sorted(run.tasks) == SIXTEEN and (run.folder / "run.sqlite").stat().st_size <= 10**7
    for name, part in run.tasks.items():
        assert part.task == read_task(name).as_set({"backward": False})
        assert (part.attempts[0].kernel == read_task_seeds(name)[0].kernel) != part.attempts[0].failed
        assert part.winner.verdict.size_timings and "did not get through" not in part.winner.sanitizer.detail
    assert {own.label for own in run.attempts if own.reply} == {"model-written, imported from a batch file"}


def test_the_manuals_table_is_that_of_the_committed_run():
    printed = subprocess.run(
        [sys.executable, CHECKOUT / "benchmarks/sixteen.py"], capture_output=True, text=True
    ).stdout
    rows = [line for line in printed.splitlines() if line.startswith("|")]
    assert len(rows) == 18 and "\n".join(rows) in (CHECKOUT / "docs/results.md").read_text()
    assert (printed.count("**Met.**"), printed.count("**Missed.**")) == (5, 0)


def test_a_run_says_what_it_has_yet_to_verify():
    assert "may beat its winner at one shape" in next_steps(open_leaderboard(TUNED_RUN))[0]
