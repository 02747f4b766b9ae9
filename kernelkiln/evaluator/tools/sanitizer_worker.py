"""The worker that runs one of compute-sanitizer's tools around a replay, and reads its report."""

import re
from collections.abc import Collection

from kernelkiln.evaluator.tools.replay.job import ReplayJob, watch
from kernelkiln.records import Record, SanitizerTool

PREFIX = "========="
COMMON_OPTIONS = (
    *("--demangle", "no", "--show-backtrace", "device", "--print-limit", "200"),
    *("--launch-timeout", "120", "--target-processes", "application-only"),
)
TOOL_OPTIONS: dict[SanitizerTool, tuple[str, ...]] = {
    # Without padding, an overrun can land in the next allocation.
    "memcheck": ("--padding", "1024", "--report-api-errors", "no"),
    "racecheck": (),
    "initcheck": (),
    "synccheck": (),
}
MAX_FINDING_LINES = 8


class SanitizerOutcome(Record):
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


class SanitizerWorker:
    def run(self, program: str, tool: SanitizerTool, job: ReplayJob, seconds: float) -> SanitizerOutcome:
        # initcheck must see every kernel's writes. The others are spared the libraries' kernels.
        is_filtered = tool != "initcheck"
        only = [part for symbol in job.symbols for part in ("--kernel-name", f"kne={symbol}")] if is_filtered else []
        command = [program, "--tool", tool, *COMMON_OPTIONS, *TOOL_OPTIONS[tool], *only]
        # torch's cache would hide an overrun inside one of its own blocks.
        watched = watch(command, job, seconds, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})
        errors = [line.removeprefix(PREFIX).strip() for line in watched.output.splitlines() if "Error" in line]
        return SanitizerOutcome(
            started=watched.started,
            shapes_finished=watched.shapes_finished,
            finding=first_finding(watched.output, () if is_filtered else job.symbols),
            last_words=f"it ran past {seconds:g} s" if watched.timed_out else next(iter(errors), "it stopped")[:200],
        )
