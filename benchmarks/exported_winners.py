"""Times a run's exported winners in one plain process, beside the run's own figures: exported_winners.py RUN

The judge times across two processes on shared memory. A gap between the columns would mean that
this distorts the times, or that the export is not the kernel that won. Use the run's model of GPU.
"""

import functools
import importlib
import statistics
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import torch

import kernelkiln
from kernelkiln.evaluator.loading import construct, load_task, make_inputs
from kernelkiln.evaluator.timing.stopwatch import Stopwatch, TracingStopwatch
from kernelkiln.runs.terminal import table

GPU = torch.device("cuda")
SAMPLES = 45


def device_us(stopwatch: Stopwatch, call: Callable[[], object]) -> float:
    call()
    stopwatch.start()
    for _ in range(SAMPLES):
        stopwatch.time(call)
    return statistics.median(sample.time_us for sample in stopwatch.finish(()))


def main(folder: str, scratch: Path) -> None:
    run = kernelkiln.open_run(folder)
    exported = kernelkiln.export(run, scratch / "winners")
    sys.path.insert(0, str(exported.folder))
    warnings.filterwarnings("error", ".*runs the PyTorch reference")
    stopwatch, rows = TracingStopwatch(), []
    for name, module_name in exported.modules.items():
        part = run.tasks[name]
        assert part.winner and part.winner.verdict
        for shape, result in zip(part.task.timed_shapes, part.winner.verdict.results, strict=True):
            task = load_task(part.task, shape, GPU)
            inputs = make_inputs(task, GPU)
            winner, eager = (
                device_us(stopwatch, functools.partial(construct(model, task, part.task, GPU), *inputs))
                for model in (importlib.import_module(module_name).Model, task.Model)
            )
            times = {
                "winner, run": result.timing.median_us,
                "winner, here": winner,
                "eager, run": result.baselines_us["eager"],
                "eager, here": eager,
            }
            rows.append({"task": name, "shape": shape.name, **{head: f"{us:.2f}" for head, us in times.items()}})
    print(f"Device time in µs. Run: {run.environment}. Here: {torch.cuda.get_device_name()}.\n{table(rows)}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        main(sys.argv[1], Path(scratch))
