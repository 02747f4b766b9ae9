"""Baselines run as the task's own source would set torch up, whatever the shell or an earlier task has set."""

import pytest
from samples import task_of

from kernelkiln.evaluator.workers.client import worker_environment
from kernelkiln.records import Tf32

MATMULS = "x @ x.T, torch.conv1d(x, x[None, :, :3])"


def task_with(line, tf32=None, in_constructor=False):
    task = task_of(MATMULS, constructor=line if in_constructor else "pass")
    return task.model_copy(update={"source": task.source + line * (not in_constructor), "tf32": tf32})


@pytest.mark.parametrize("in_constructor", [False, True])
@pytest.mark.parametrize(
    ("line", "setting", "expected"),
    [
        ("pass", None, Tf32(False, True)),
        ("torch.backends.fp32_precision = 'tf32'", None, Tf32(True, True)),
        ("torch.backends.fp32_precision = 'tf32'", False, Tf32(False, False)),
        ("torch.backends.cudnn.fp32_precision = 'tf32'", False, Tf32(False, False)),
        ("torch.backends.cudnn.conv.fp32_precision = 'ieee'", None, Tf32(False, False)),
        ("torch.set_float32_matmul_precision('high')", None, Tf32(True, True)),
        ("torch.backends.cudnn.allow_tf32 = False", True, Tf32(True, True)),
    ],
)
def test_either_api_is_read_and_the_tasks_setting_replaces_it(without_gpu, line, setting, expected, in_constructor):
    facts = without_gpu.inspect(task_with(line, setting, in_constructor), with_neighbours=False).shapes["default"]
    assert (facts.tf32, facts.precision) == (expected, "tf32" if any(expected) else "float32")


def test_one_tasks_setting_does_not_reach_the_next_in_a_worker(on_stand_in):
    def asserting(line, allowed):
        """The old API's getter raises where the two disagree, as it would in torch.compile."""
        flag = f"x.is_cuda or x.dtype == torch.float64 or torch.backends.cuda.matmul.allow_tf32 == {allowed}"
        task = task_of(f"x * 2 if {flag} else 1 / 0")
        return task.model_copy(update={"source": task.source + line})

    for task in (asserting("torch.backends.fp32_precision = 'tf32'", True), asserting("", False)):
        baselines = on_stand_in.baselines(task, on_stand_in.inspect(task))
        assert set(baselines.shapes["default"].timings) == {"eager", "compile", "tuned"}


def test_workers_get_no_variable_that_changes_times_or_results(monkeypatch):
    dropped = [
        *("CUDA_LAUNCH_BLOCKING", "NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "TORCHDYNAMO_DISABLE"),
        *("TORCH_COMPILE_DISABLE", "TORCHINDUCTOR_MAX_AUTOTUNE", "TRITON_INTERPRET", "PYTORCH_NO_CUDA_MEMORY_CACHING"),
    ]
    kept = ["CUDA_HOME", "CUDA_VISIBLE_DEVICES", "TRITON_PTXAS_PATH", "TORCHINDUCTOR_CACHE_DIR", "PYTORCH_ALLOC_CONF"]
    for name in dropped + kept:
        monkeypatch.setenv(name, "1")
    assert [name for name in dropped + kept if name in worker_environment()] == kept


@pytest.mark.gpu
def test_baselines_use_tf32_where_the_new_api_asks_for_it(on_gpu):
    def floor_precisions(line):
        task = task_of("x @ x", "torch.randn(4096, 4096)")
        task = task.model_copy(update={"source": task.source + line})
        baselines = on_gpu.baselines(task, on_gpu.inspect(task))
        assert not [note for note in baselines.notes if "missing" in note]
        return list(baselines.tflop_per_s)

    assert [floor_precisions("torch.backends.fp32_precision = 'tf32'"), floor_precisions("")] == [["tf32"], ["float32"]]
