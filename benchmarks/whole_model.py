"""Times a workload with a run's export applied, beside PyTorch alone: whole_model.py WORKLOAD.py RUN

RUN is the folder that `kernelkiln optimize WORKLOAD.py` made. Each variant is a new process that cannot import
kernelkiln, and the baselines are plain calls of `model.compile`. They compile together, and then take turns. It ends
with status 1 unless the 95% interval of the speedup over the fastest baseline lies above 1.
"""

import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import kernelkiln
from kernelkiln.records import PairedTimes
from kernelkiln.runs.views.terminal import table

ROUNDS, PACKAGE = 41, "fast_model"
GRAPHS = {"triton.cudagraphs": True}
BASELINES: dict[str, dict[str, Any] | None] = {
    "as it is": None,
    "compile": {"options": GRAPHS},
    "compile, static sizes": {"options": GRAPHS, "dynamic": False},
    "tuned": {"options": GRAPHS | {"coordinate_descent_tuning": True}},
    "max-autotune": {"mode": "max-autotune"},
}


class TimedProcess:
    """Talks to whole_model_process.py, which answers each line with the microseconds of one run."""

    def __init__(self, workload: Path, variant: object, export: Path) -> None:
        script = Path(__file__).with_name("whole_model_process.py")
        command = [sys.executable, str(script), str(workload), json.dumps(variant), str(export)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)

    def ask(self) -> float:
        assert self.process.stdin and self.process.stdout
        print(file=self.process.stdin)
        return float(self.process.stdout.readline() or sys.exit("A variant failed, with the error above."))


def main(workload: Path, run: Path) -> int:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
        export = kernelkiln.export(kernelkiln.open_run(run), Path(folder, PACKAGE), test=False).folder
        variants = {name: TimedProcess(workload, own, export) for name, own in (BASELINES | {"apply": PACKAGE}).items()}
        for variant in variants.values():
            running.callback(variant.process.kill)
        for variant in variants.values():
            variant.ask()  # waits until it is warm
        times: dict[str, list[float]] = {name: [] for name in variants}
        for number in range(ROUNDS):
            for name in [*variants][:: -1 if number % 2 else 1]:
                times[name].append(variants[name].ask())
    pairs = {name: PairedTimes(before_us=tuple(own), after_us=tuple(times["apply"])) for name, own in times.items()}
    rows = [
        {
            "variant": name,
            "ms": f"{statistics.median(pair.before_us) / 1e3:.2f}",
            "apply's speedup": f"{pair.speedup:.3f}",
            "95% interval": f"{pair.interval.low:.3f} to {pair.interval.high:.3f}",
        }
        for name, pair in pairs.items()
    ]
    print(table(rows))
    return int(min(pairs[name].interval.low for name in BASELINES) <= 1)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    sys.exit(main(*map(Path, sys.argv[1:])))
