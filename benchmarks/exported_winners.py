"""Times a run's exported winners in one plain process, beside the run's own figures: exported_winners.py RUN

The judge times across two processes on shared memory. The last column is the same kernel in this process without
the export around it, which tells the harness's effect from the export's. Use the run's model of GPU.
"""

import functools
import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from plain_process import GPU, as_judged, device_us

import kernelkiln
from kernelkiln.evaluator.task_source import load_task
from kernelkiln.evaluator.timing.timer import CuptiTimer
from kernelkiln.records import Shape
from kernelkiln.runs import ranking
from kernelkiln.runs.views.terminal import table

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
        shipped = ranking.shipped(part.winner, part.ranking)
        in_run = {found.verdict.results[at].shape: (found, found.shapes_us[at]) for at, found in enumerate(shipped)}
        for case in (case for case in model._kiln.spec.cases if case.name in in_run):
            for suffix, own, _ in benchmark.passes(examples.BuiltCase(model, case, case.sizes)):
                rows.append({"task": name, "shape": case.name + suffix})
                attempt, run_us = in_run[case.name + suffix]
                bare = None
                if not suffix and attempt.kernel.form == "native":
                    module = load_task(part.task, Shape(name="", sizes=case.sizes), GPU)
                    bare = functools.partial(as_judged(attempt, part.task, module), *own.args)
                calls.append((own, bare, run_us))
    timer = CuptiTimer()
    for row, (own, bare, run_us) in zip(rows, calls, strict=True):
        with torch.no_grad():
            here_us = device_us(timer, own)
            row |= {"run": f"{run_us:.2f}", "export": f"{here_us:.2f}", "gap": f"{here_us / run_us - 1:+.1%}"}
            row["not exported"] = f"{device_us(timer, bare):.2f}" if bare else ""
    print(f"In µs. Run: {run.environment}. Here: {torch.cuda.get_device_name()}.\n{table(rows)}", flush=True)
    cold = {**os.environ, "KERNELKILN_CACHE": str(scratch / "empty")}
    for module_name in exported.modules.values():
        script = FIRST_CALL.format(module_name.partition(".")[2])
        subprocess.run([sys.executable, "-B", "-c", script], cwd=exported.folder, env=cold, check=True)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(scratch))
