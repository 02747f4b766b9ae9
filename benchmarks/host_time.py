"""Times the host's share of exported calls, beside eager PyTorch's: host_time.py EXPORT SHAPE...

EXPORT is a folder that `kernelkiln export` wrote. Each operation is timed at those of the named shapes that it has, as
a `Model` beside the task's own. A softmax is also timed beside a bare `torch.softmax`, and gives the ratios that
exporter/speed_table.py assumes.
"""

import functools
import importlib
import statistics
import sys
from pathlib import Path
from typing import Any

import torch

from kernelkiln.runs.views.terminal import table

COPIED_SHAPE = (16384, 4096)


def assumed_ratios(benchmark: Any, model: Any, x: torch.Tensor) -> str:
    """Measures what autograd and a copy add to a call, in calls, and how much gaps between rows slow a copy."""
    leaf, gapped = x.detach().requires_grad_(), torch.cat([x, x], -1)[..., : x.shape[-1]]
    with torch.enable_grad():
        plain, recorded, copy = benchmark.host_us(lambda: model(x), lambda: model(leaf), gapped.contiguous)
    rows, cols = COPIED_SHAPE
    dense, wide = (torch.randn(rows, width, device=x.device) for width in (cols, 2 * cols))
    slowdown = benchmark.device_us(wide[:, :cols].contiguous) / benchmark.device_us(dense.clone)
    return (
        f"Autograd adds {recorded / plain - 1:.1f} calls of host time, and a copy {copy / plain:.1f}. "
        f"A copy of rows with gaps takes {slowdown:.1f}x a dense one's device time."
    )


def main(folder: Path, shapes: list[str]) -> None:
    sys.path.insert(0, str(folder))
    package, benchmark, examples = (
        importlib.import_module(folder.name + name) for name in ("", "._kiln.benchmark", "._kiln.examples")
    )
    package.set_strict()
    times: dict[str, list[float]] = {}
    against_bare: dict[str, list[float]] = {}
    softmax_call = None
    for name in package.OPERATIONS:
        module = getattr(package, name)
        for case in (case for case in module.verified.SPEC.cases if case.name in shapes):
            for suffix, own, eager in benchmark.passes(examples.BuiltCase(module.Model, case, case.sizes)):
                times[label := f"{name}, {case.name}{suffix}"] = benchmark.host_us(own, eager)
                if name == "softmax" and not suffix:
                    softmax_call = own
                    function = functools.partial(module.softmax, *own.args)
                    *ours, bare = benchmark.host_us(own, function, functools.partial(torch.softmax, *own.args, 1))
                    against_bare |= {f"{label}, Model": [ours[0], bare], f"{label}, function": [ours[1], bare]}
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}. Medians of host time, in µs.")
    for baseline, found in (("eager", times), ("torch.softmax", against_bare)):
        rows = [
            {"call": label, "export": f"{own:.1f}", baseline: f"{theirs:.1f}", "ratio": f"{own / theirs:.2f}x"}
            for label, (own, theirs) in found.items()
        ]
        if rows:
            print(table(rows))
    print(f"Over eager, the geometric mean is {statistics.geometric_mean(a / b for a, b in times.values()):.2f}x.")
    if softmax_call:  # last, since tracing the GPU slows every later launch
        print(assumed_ratios(benchmark, softmax_call.func, *softmax_call.args))


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve(), sys.argv[2:])
