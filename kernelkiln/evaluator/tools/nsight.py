"""The worker that runs Nsight Compute around a replay, and reads its table."""

import contextlib
import csv
import math
import re
import subprocess
from pathlib import Path

from kernelkiln.evaluator.tools.nsight_counters import METRICS, OTHER_NAMES, Counters
from kernelkiln.evaluator.tools.replay.job import MARKER, ReplayJob, watch
from kernelkiln.records import Record

NSIGHT = "ncu"
SECONDS = 90
# Each is replayed several times, with the GPU's memory saved and restored.
MAX_LAUNCHES = 40
OPTIONS = (
    *("--clock-control", "none", "--config-file", "no", "--profile-from-start", "no", "--apply-rules", "no"),
    *("--target-processes", "application-only", "--launch-count", str(MAX_LAUNCHES), "--kernel-name-base", "mangled"),
    *("--csv", "--page", "raw", "--print-units", "base", "--metrics", ",".join(METRICS)),
)
# Where a version has this option, its default pins the tensor cores' boost.
BOOST_OPTION = ("--pipeline-boost-state", "dynamic")
MAX_PROBLEM_CHARACTERS = 300


class NsightReading(Record):
    works: bool
    """Whether it read counters before the kernel's code loaded."""
    shapes: tuple[tuple[Counters, ...], ...]
    problem: str


def read_table(output: str) -> list[list[Counters]]:
    """The launches after each marker."""
    lines = output.splitlines()
    start = next((number for number, line in enumerate(lines) if line.startswith('"ID",')), len(lines))
    groups: list[list[Counters]] = []
    with contextlib.suppress(csv.Error):
        for row in csv.DictReader(lines[start:]):
            if not (name := row.get("Kernel Name")):
                continue  # the row of units
            if name.startswith(MARKER):
                groups.append([])
            elif groups:
                read = ((OTHER_NAMES.get(metric, metric), _number(row.get(metric))) for metric in METRICS)
                values = {metric: number for metric, number in read if number is not None}
                groups[-1].append(Counters(kernel=name, values=values))
    return groups


def _number(text: str | None) -> float | None:
    with contextlib.suppress(ValueError):
        if math.isfinite(number := float((text or "").replace(",", ""))):
            return number
    return None


class NsightWorker:
    def run(self, program: str, job: ReplayJob) -> NsightReading:
        variables = {"HOME": str(Path.cwd()), "LC_ALL": "C"}  # it writes to its home, and formats numbers by locale
        usage = subprocess.run([program, "--help"], capture_output=True, text=True, errors="replace").stdout
        names = "|".join(re.escape(symbol) for symbol in (MARKER, *job.symbols))
        only = ("--kernel-name", f"regex:^({names})$")
        watched = watch([program, *OPTIONS, *BOOST_OPTION * (BOOST_OPTION[0] in usage), *only], job, SECONDS, variables)
        groups = read_table(watched.output)
        errors = [line.removeprefix("==ERROR==").strip() for line in watched.output.splitlines() if "==ERROR==" in line]
        problem = f"It ran past {SECONDS} s." if watched.timed_out else " ".join(errors) or "It gave no counters."
        return NsightReading(
            works=bool(groups) or (watched.started and watched.timed_out),
            shapes=tuple(map(tuple, groups[1:])),
            problem=problem[:MAX_PROBLEM_CHARACTERS],
        )
