"""The worker that runs one of compute-sanitizer's tools around a replay, and reads its report."""

import contextlib
import os
import re
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path

from kernelkiln.evaluator.building.extensions import Built
from kernelkiln.records import Kernel, Record, Shape, Task

JOB_FILE, STARTED_FILE, FINISHED_FILE, OUTPUT_FILE = "job.json", "started", "finished", "output.txt"
PREFIX = "========="
COMMON_OPTIONS = (
    *("--demangle", "no", "--show-backtrace", "device", "--print-limit", "200"),
    *("--launch-timeout", "120", "--target-processes", "application-only"),
)
TOOL_OPTIONS = {
    # Without padding, an overrun can land in the next allocation.
    "memcheck": ("--padding", "1024", "--report-api-errors", "no"),
    "racecheck": (),
    "initcheck": (),
    "synccheck": (),
}
MAX_OUTPUT_BYTES = 2**20
MAX_FINDING_LINES = 8


class Job(Record):
    task: Task
    shapes: tuple[Shape, ...]
    kernel: Kernel
    symbols: tuple[str, ...]
    extensions: dict[str, Built]
    triton_cache: Path


class Outcome(Record):
    started: bool
    shapes_finished: int
    finding: str | None
    last_words: str
    """Why it stopped early."""


def first_finding(output: str, symbols: Collection[str]) -> str | None:
    """The first report that has a place in one of these kernels. Libraries' kernels are not the candidate's fault."""
    lines = [line.removeprefix(PREFIX).strip() for line in output.splitlines() if line.startswith(PREFIX)]
    for report in "\n".join(line for line in lines if line != "COMPUTE-SANITIZER").split("\n\n"):
        places = set(re.findall(r"(\S+)\+0x[0-9a-f]+", report))
        if places and (not symbols or places & set(symbols)):
            return re.sub(r" in \S*/", " in ", "\n".join(report.strip().splitlines()[:MAX_FINDING_LINES]))
    return None


class Tool:
    def run(self, program: str, tool: str, job: Job, seconds: float) -> Outcome:
        Path(JOB_FILE).write_text(job.model_dump_json(), encoding="utf-8")
        # initcheck must see every kernel's writes. The others are spared the libraries' kernels.
        is_filtered = tool != "initcheck"
        only = [part for symbol in job.symbols for part in ("--kernel-name", f"kne={symbol}")] if is_filtered else []
        replay = (sys.executable, "-m", "kernelkiln.evaluator.sanitizing.replay")
        timed_out = False
        with Path(OUTPUT_FILE).open("w+b") as output:
            try:
                subprocess.run(
                    [program, "--tool", tool, *COMMON_OPTIONS, *TOOL_OPTIONS[tool], *only, *replay],
                    stdout=output,
                    stderr=output,
                    timeout=seconds,
                    # torch's cache would hide an overrun inside one of its own blocks.
                    env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
                )
            except subprocess.TimeoutExpired:
                timed_out = True
            text = os.pread(output.fileno(), MAX_OUTPUT_BYTES, 0).decode(errors="replace")
        finished = 0
        with contextlib.suppress(OSError):
            finished = Path(FINISHED_FILE).stat().st_size
        errors = [line.removeprefix(PREFIX).strip() for line in text.splitlines() if "Error" in line]
        return Outcome(
            started=Path(STARTED_FILE).exists(),
            shapes_finished=finished,
            finding=first_finding(text, () if is_filtered else job.symbols),
            last_words=f"it ran past {seconds:g} s" if timed_out else next(iter(errors), "it stopped")[:200],
        )
