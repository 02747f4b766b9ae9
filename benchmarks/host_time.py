"""Times the host's share of exported calls, beside eager PyTorch's: host_time.py EXPORT SHAPE...

EXPORT is a folder that `kernelkiln export` wrote. Each operation is timed at those of the named shapes that it has, as
a `Model` beside the task's own. A softmax is also timed beside a bare `torch.softmax`.
"""

import functools
import importlib
import statistics
import sys
from pathlib import Path

import torch

from kernelkiln.runs.views.terminal import table


def main(folder: Path, shapes: list[str]) -> None:
    sys.path.insert(0, str(folder))
    package, benchmark, examples = (
        importlib.import_module(folder.name + name) for name in ("", "._kiln.benchmark", "._kiln.examples")
    )
    package.set_strict()
    times: dict[str, list[float]] = {}
    against_bare: dict[str, list[float]] = {}
    for name in package.OPERATIONS:
        module = getattr(package, name)
        for case in (case for case in module.verified.SPEC.cases if case.name in shapes):
            for suffix, own, eager in benchmark.passes(examples.BuiltCase(module.Model, case, case.sizes)):
                times[label := f"{name}, {case.name}{suffix}"] = benchmark.host_us(own, eager)
                if name == "softmax" and not suffix:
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


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve(), sys.argv[2:])
