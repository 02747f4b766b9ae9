"""Times a run's winners beside Liger's kernels, at each task's main shape: against_liger.py [RUN]

Needs a GPU and `pip install --no-deps liger-kernel`. Both sides run in this process, on the same inputs, interleaved.
"""

import functools
import importlib.metadata
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from liger_kernel.transformers import functional as liger
from plain_process import GPU, SAMPLES, as_judged, device_us
from sixteen import RUN, holder
from torch.profiler import ProfilerActivity, profile

import kernelkiln
from kernelkiln.evaluator.loading import construct, make_inputs
from kernelkiln.evaluator.task_source import load_task
from kernelkiln.evaluator.timing.timer import CuptiTimer
from kernelkiln.runs.views.terminal import table

TURNS = 3
# Each takes the reference module, for its weights, and then the task's inputs.
LIGER_CALLS = {
    "softmax": lambda _, x: liger.liger_softmax(x),
    "layernorm": lambda model, x: liger.liger_layer_norm(x, model.norm.weight, model.norm.bias, model.norm.eps),
    "swiglu": lambda _, gate, up: liger.liger_swiglu(gate, up),
    "cross_entropy": lambda _, *inputs: liger.liger_cross_entropy(*inputs, reduction="none", loss_dtype=torch.float32),
}


def longest_kernel_us(call: Callable[[], object]) -> float:
    """Liger's cross entropy waits for the host several times before its kernel, and device time counts those gaps."""
    with profile(activities=[ProfilerActivity.CUDA]) as traced:
        for _ in range(SAMPLES):
            call()
        torch.cuda.synchronize()
    return max(event.device_time for event in traced.key_averages())


def main(folder: str | Path) -> None:
    run, timer, rows = kernelkiln.open_run(folder), CuptiTimer(), []
    for name, liger_call in LIGER_CALLS.items():
        part = run.tasks[name]
        if not (attempt := holder(part)):
            sys.exit(f"{name} has no winner in {folder}.")
        module = load_task(part.task, part.task.main_shape, GPU)
        reference, inputs = construct(module.Model, module, part.task, GPU), make_inputs(module, part.task, GPU)
        ours = functools.partial(as_judged(attempt, part.task, module), *inputs)
        theirs = functools.partial(liger_call, reference, *inputs)
        for call in (ours, theirs):
            torch.testing.assert_close(call(), reference(*inputs), rtol=0.02, atol=1e-5)
        turns = [(device_us(timer, ours), device_us(timer, theirs)) for _ in range(TURNS)]
        our_us, their_us = map(statistics.median, zip(*turns, strict=True))
        rows.append({"task": name, "attempt": str(attempt.id), "winner": f"{our_us:.2f}", "Liger": f"{their_us:.2f}"})
        rows[-1] |= {
            "speedup": f"{their_us / our_us:.3f}x",
            "Liger's longest kernel": f"{longest_kernel_us(theirs):.2f}",
        }
    version = importlib.metadata.version("liger-kernel")
    print(f"Device time in µs, on {torch.cuda.get_device_name()}, with Liger {version}.\n{table(rows)}")


if __name__ == "__main__":
    if len(sys.argv) > 2:
        sys.exit(__doc__)
    with torch.no_grad():
        main(sys.argv[1] if sys.argv[1:] else RUN)
