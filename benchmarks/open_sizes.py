"""Calls exported operations at other batch sizes, beside eager PyTorch: open_sizes.py EXPORT [EARLIER_EXPORT]

Each is a folder that `kernelkiln export` wrote. A batch is the first size with a range. Every call's result is checked
by the judge's tolerance. With an earlier export of the same tasks, their main shapes' device times are compared too.
"""

import importlib
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch

from kernelkiln.evaluator.timing.timer import CuptiTimer
from kernelkiln.runs.views.terminal import table

ONE_ROW = "one row"
BATCHES = {
    ONE_ROW: lambda _: 1,
    "a third": lambda n: n // 3,
    "half + 1": lambda n: n // 2 + 1,
    "twice": lambda n: 2 * n,
}
# A round has few enough calls that the driver's queue never makes the host wait.
WALL_CALLS, WALL_ROUNDS, WALL_SECONDS = 50, 25, 0.25
DEVICE_SAMPLES = 60


def load(folder: Path) -> Any:
    sys.path.insert(0, str(folder))
    importlib.import_module(f"{folder.name}._kiln.selftest")
    return importlib.import_module(folder.name)


def wall_ratio(example: Any, inputs: list[Any]) -> float:
    """Gives the export's wall time over the reference's: the median of rounds in which they take turns."""
    ratios, deadline = list[float](), time.monotonic() + WALL_SECONDS
    while len(ratios) < WALL_ROUNDS and (len(ratios) < 3 or time.monotonic() < deadline):
        seconds = []
        for model in (example.model, example.reference):
            model(*inputs)
            torch.cuda.synchronize()
            began = time.perf_counter()
            for _ in range(WALL_CALLS):
                model(*inputs)
            torch.cuda.synchronize()
            seconds.append(time.perf_counter() - began)
        ratios.append(seconds[0] / seconds[1])
    return statistics.median(ratios)


def measure(package: Any, example: Any) -> tuple[bool, float]:
    """Checks a first call and a replayed one. Gives whether the kernel ran, and the ratio of wall times."""
    selftest = package._kiln.selftest
    for call in (selftest._plain_call, selftest._after_many_calls):
        selftest._ExampleReference(example, selftest._forward, call(example)).check(call.__name__)
    inputs = example.inputs()
    (decision,) = package.explain(example.model, *inputs).decisions
    return decision.ran == "kernel", wall_ratio(example, inputs)


def device_ratio(timer: CuptiTimer, example: Any, earlier: Any) -> float:
    inputs, models = example.inputs(), (example.model, earlier.model)
    for model in models:
        model(*inputs)
    timer.start()
    for model in models * DEVICE_SAMPLES:
        timer.time(lambda model=model: model(*inputs))
    times = [sample.time_us for sample in timer.finish(())]
    return statistics.median(times[::2]) / statistics.median(times[1::2])


def at_main_shape(package: Any, name: str, **sizes: int) -> Any:
    module = getattr(package, name)
    main = module.verified.SPEC.cases[0]
    return package._kiln.examples.BuiltCase(module.Model, main, {**main.sizes, **sizes})


def main(folder: Path, earlier_folder: Path | None = None) -> None:
    package, rows = load(folder), dict[str, dict[str, str]]()
    found: dict[tuple[str, str], tuple[bool, float]] = {}
    for name in package.OPERATIONS:
        module = getattr(package, name)
        cases = module.verified.SPEC.cases
        batch = next(size for case in cases for size in case.ranges)
        for label, size_for in BATCHES.items():
            found[name, label] = measure(
                package, at_main_shape(package, name, **{batch: size_for(cases[0].sizes[batch])})
            )
        for case in (case for case in cases if not case.ranges):
            found[name, case.name] = measure(package, package._kiln.examples.BuiltCase(module.Model, case, case.sizes))
        cells = {key[1]: f"{ratio:.2f}" + "*" * (not ran) for key, (ran, ratio) in found.items() if key[0] == name}
        rows[name] = {"task": name, **cells}
        print(*rows[name].values(), file=sys.stderr)
        torch.cuda.empty_cache()
    if earlier_folder:  # last, since tracing the GPU slows every later launch
        earlier, timer = load(earlier_folder), CuptiTimer()
        earlier.set_strict()
        for name, row in rows.items():
            ratio = device_ratio(timer, at_main_shape(package, name), at_main_shape(earlier, name))
            row["against earlier"] = f"{ratio - 1:+.1%}"
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}. Wall time over eager's; * where PyTorch ran.")
    print(table(list(rows.values()), fold=False))
    others = [ran for (_, label), (ran, _) in found.items() if label in BATCHES and label != ONE_ROW]
    worst = max(found, key=lambda key: found[key][1])
    mean = statistics.geometric_mean(ratio for (_, label), (_, ratio) in found.items() if label == ONE_ROW)
    print(
        f"All {len(found)} calls were right. Beyond one row, the kernel ran at {sum(others)} of {len(others)} batches."
    )
    print(f"The worst ratio is {found[worst][1]:.2f}, for {', '.join(worst)}. The mean at one row is {mean:.2f}.")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    with torch.no_grad():
        main(*(Path(argument).resolve() for argument in sys.argv[1:]))
