"""Times a run's exported winners in one plain process, beside the run's own figures: exported_winners.py RUN

The judge times across two processes on shared memory. A gap between the device times would mean that
this distorts them, or that the export is not the kernel that won. Use the run's model of GPU.
"""

import functools
import importlib
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

import kernelkiln
from kernelkiln.evaluator.timing.stopwatch import Stopwatch, TracingStopwatch
from kernelkiln.runs import standing
from kernelkiln.runs.terminal import table

SAMPLES = 45
FIRST_CALL = """
import time, torch
torch.zeros(1, device="cuda").item()
began = time.perf_counter()
import winners.{0} as own
imported = time.perf_counter()
with torch.device("cuda"):
    inputs, init = own.reference.get_inputs(), own.reference.get_init_inputs()
torch.cuda.synchronize()
ready = time.perf_counter()
own.Model(*init).cuda()(*inputs)
torch.cuda.synchronize()
print(f"{0}: {{imported - began:.2f}} s to import, and {{time.perf_counter() - ready:.2f}} s for the first call")
"""


def device_us(stopwatch: Stopwatch, call: Callable[[], object]) -> float:
    call()
    stopwatch.start()
    for _ in range(SAMPLES):
        stopwatch.time(call)
    return statistics.median(sample.time_us for sample in stopwatch.finish(()))


def main(folder: str, scratch: Path) -> None:
    run = kernelkiln.open_run(folder)
    exported = kernelkiln.export(run, scratch / "winners", test=False, allow_slower=True)
    sys.path.insert(0, str(exported.folder))
    package, benchmark, examples = (
        importlib.import_module(f"winners{name}") for name in ("", "._kiln.benchmark", "._kiln.examples")
    )
    package.set_strict()
    calls, rows = [], []
    for name, module_name in exported.modules.items():
        part, model = run.tasks[name], importlib.import_module(module_name).Model
        shipped = standing.by_shape(part.winner, list(filter(standing.is_verified, part.ranking)))
        in_run = {own.shape: own for at, found in enumerate(shipped) for own in found.verdict.results[at : at + 1]}
        for case in (case for case in model._kiln.spec.cases if case.name in in_run):
            # The host's times come first, since CUPTI slows launches even after it has stopped.
            for suffix, own, eager in benchmark.passes(examples.Example(model, case, case.sizes)):
                rows.append({"task": name, "shape": case.name + suffix})
                rows[-1] |= {"host": f"{benchmark.host_us(own):.1f}", "host, eager": f"{benchmark.host_us(eager):.1f}"}
                calls.append((own, torch.is_grad_enabled(), in_run[case.name + suffix].timing.median_us))
    x = torch.ones(128, 512, device="cuda")
    one_op = benchmark.host_us(functools.partial(torch.add, x, x))
    stopwatch = TracingStopwatch()
    for row, (own, with_gradients, run_us) in zip(rows, calls, strict=True):
        with torch.set_grad_enabled(with_gradients):
            here_us = device_us(stopwatch, own)
        row |= {"device, run": f"{run_us:.2f}", "device, here": f"{here_us:.2f}", "gap": f"{here_us / run_us - 1:+.1%}"}
    print(f"In µs. Run: {run.environment}. Here: {torch.cuda.get_device_name()}.\n{table(rows)}")
    print(f"One eager torch.add takes the host {one_op:.1f} µs.", flush=True)
    cold = {**os.environ, "KERNELKILN_CACHE": str(scratch / "empty")}
    for module_name in exported.modules.values():
        script = FIRST_CALL.format(module_name.partition(".")[2])
        subprocess.run([sys.executable, "-B", "-c", script], cwd=exported.folder, env=cold, check=True)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(scratch))
