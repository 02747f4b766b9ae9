"""Runs compute-sanitizer's four tools side by side on a replay of a kernel, and reads their reports."""

import re
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import cast

from kernelkiln.evaluator.faults import Fault
from kernelkiln.evaluator.judge import Judge
from kernelkiln.evaluator.tools.replay.job import ReplayJob, run_under_tool, start_tool_worker
from kernelkiln.evaluator.workers.client import ForkServer
from kernelkiln.evaluator.workers.untrusted import UntrustedWorker
from kernelkiln.records import (
    CUDA_FILE,
    Case,
    Kernel,
    Record,
    Sanitized,
    SanitizerTool,
    Shape,
    Task,
    TaskFacts,
    Verdict,
)

PREFIX = "========="
# The limit leaves room for initcheck's reports on the copies that tell it of writes, one for each copy.
COMMON_OPTIONS = (
    *("--demangle", "no", "--show-backtrace", "device", "--print-limit", "2000"),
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
SANITIZER_FINDING = "compute-sanitizer's {} found a fault"
SANITIZER = "compute-sanitizer"
# The time limits of each tool. Shapes go from small to large. Those that it did not finish get a longer try, since the
# host may have been busy, and the verdict names any that are left then.
TOOL_SECONDS, RETRY_SECONDS = 60, 120
# The ranges are sanitized at their smallest sample and this many with odd sizes. Each is at most this fraction of the
# largest named shape, or this small, so that together they take less time than that shape.
RANGE_SAMPLES, SAMPLE_DIVISOR, MIN_SAMPLE_BYTES = 12, 8, 2**24
# A shape of more FLOPs than the first is left to memcheck. The slower tools take a sample of the ranges with up to the
# second, at which a persistent grid still has more tiles than blocks.
MAX_FLOPS, MAX_STAND_IN_FLOPS, FASTEST_TOOL = 2e11, 5e10, "memcheck"
USES_MBARRIERS = re.compile(r"mbarrier|\b(Barrier|Pipeline)\b|cuda::barrier")
OWN_ARRIVALS = (
    "\nracecheck credits an mbarrier's arrival only to the thread that makes it, even after __syncwarp(). "
    "Have every thread that loads or stores the buffer arrive itself."
)
MISSING = Sanitized(state="unavailable", detail="compute-sanitizer is not installed, so races were not looked for.")


class SanitizerOutcome(Record):
    started: bool
    shapes_finished: int
    finding: str | None
    why_stopped: str


def first_finding(output: str, symbols: Collection[str]) -> str | None:
    """Returns the first report that lies in one of `symbols`, since a fault in a library is not the kernel's."""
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
        job = job.model_copy(update={"under_initcheck": tool == "initcheck"})
        run = run_under_tool(command, job, seconds, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})
        errors = [line.removeprefix(PREFIX).strip() for line in run.output.splitlines() if "Error" in line]
        return SanitizerOutcome(
            started=run.started,
            shapes_finished=run.shapes_finished,
            finding=first_finding(run.output, () if is_filtered else job.symbols),
            why_stopped=f"it ran past {seconds:g} s" if run.timed_out else next(iter(errors), "it stopped")[:200],
        )


def sanitize(server: ForkServer, judge: Judge, kernel: Kernel, verdict: Verdict) -> Sanitized:
    """Sanitizes a kernel that passed. Raises Fault for a finding."""
    if not (program := judge.session.referee.find_tool(name=SANITIZER)):
        return MISSING
    groups = cases_to_sanitize(judge.task, judge.facts, verdict)
    required, extra = ([case for case in cases if kernel.works_at(case.shape)] for cases in groups)
    required, too_long = with_stand_ins(judge.task, judge.facts, required)
    shapes = [[case.shape for case in cases] for cases in (required, extra)]
    outcomes, extras = run_tools(server, program, judge.replay_job(kernel, required + extra), shapes, too_long)
    try:
        return conclude([case.name for case in required], outcomes, [case.name for case in extra], extras, too_long)
    except Fault as fault:
        has_mbarriers = USES_MBARRIERS.search(kernel.files.get(CUDA_FILE, ""))
        raise fault.but(
            reason=fault.reason + OWN_ARRIVALS * bool(fault.code == "racecheck" and has_mbarriers)
        ) from None


def cases_to_sanitize(task: Task, facts: TaskFacts, verdict: Verdict) -> tuple[list[Case], list[Case]]:
    """Returns the required shapes, smallest first; and for a task of one shape, a small probe that it passed."""

    def by_size(cases: Sequence[Case]) -> list[Case]:
        return sorted(cases, key=lambda case: case.facts.bytes_moved)

    declared = facts.declared(task)
    most_bytes = max(MIN_SAMPLE_BYTES, max(case.facts.bytes_moved for case in declared) // SAMPLE_DIVISOR)
    sampled = by_size([case for case in facts.in_range if not case.shape.backward])
    small = [case for case in sampled if case.facts.bytes_moved <= most_bytes]
    ragged = [case for case in small if any(cast(int, case.shape.sizes[name]) % 2 for name in task.ranges)] or small
    spread = (ragged[-1 - place * len(ragged) // RANGE_SAMPLES] for place in range(RANGE_SAMPLES if ragged else 0))
    chosen = [case.shape.sizes for case in (*sampled[:1], *spread)]
    required = by_size([*declared, *(case for case in facts.in_range if case.shape.sizes in chosen)])
    right = {probe.shape for probe in verdict.probes if probe.outcome == "right"}
    handled = by_size([case for case in facts.neighbours if case.name in right])
    return required, handled[:1] if sum(not case.shape.backward for case in required) == 1 else []


def with_stand_ins(task: Task, facts: TaskFacts, cases: Sequence[Case]) -> tuple[list[Case], list[str]]:
    """Adds a smaller sample for each shape with too many FLOPs. Those shapes go last, and their names are returned."""

    def fixed_part(shape: Shape) -> object:
        compiled = [shape.sizes.get(name) for name, allowed in task.ranges.items() if allowed.compile_time]
        return task.unranged_sizes(shape), compiled, shape.backward

    small = [case for case in facts.in_range if case.facts.flops <= MAX_STAND_IN_FLOPS]
    kept, last = list[Case](), list[Case]()
    for case in cases:
        alike = [other for other in small if fixed_part(other.shape) == fixed_part(case.shape)]
        if case.facts.flops > MAX_FLOPS and alike:
            last.append(case)
            case = max(alike, key=lambda other: other.facts.flops)
        kept += [] if case in kept else [case]
    return kept + last, [case.name for case in last]


def run_tools(
    server: ForkServer, program: str, job: ReplayJob, groups: Sequence[Sequence[Shape]], too_long: Collection[str] = ()
) -> list[dict[SanitizerTool, SanitizerOutcome]]:
    def run_once(tool: SanitizerTool, shapes: Sequence[Shape], seconds: float) -> SanitizerOutcome:
        with start_tool_worker(server, SanitizerWorker, job.task) as worker:
            own = job.model_copy(update={"shapes": tuple(shapes)})
            return UntrustedWorker(worker, 2 * seconds).api.run(program, tool, own, seconds)

    def run(tool: SanitizerTool, shapes: Sequence[Shape]) -> SanitizerOutcome:
        if too_long and tool != FASTEST_TOOL:
            shapes = [shape for shape in shapes if shape.name not in too_long]
        first = run_once(tool, shapes, TOOL_SECONDS)
        if first.finding or not (left := shapes[first.shapes_finished :]):
            return first
        second = run_once(tool, left, RETRY_SECONDS)
        finished = first.shapes_finished + second.shapes_finished
        return second.model_copy(update={"started": first.started or second.started, "shapes_finished": finished})

    threads = ThreadPoolExecutor(len(TOOL_OPTIONS) * len(groups))
    started = [{tool: threads.submit(run, tool, shapes) for tool in TOOL_OPTIONS if shapes} for shapes in groups]
    threads.shutdown(wait=False)  # otherwise Ctrl-C would wait for the tools
    return [{tool: future.result() for tool, future in group.items()} for group in started]


def conclude(
    required: Sequence[str],
    outcomes: Mapping[SanitizerTool, SanitizerOutcome],
    extra: Sequence[str],
    extras: Mapping[SanitizerTool, SanitizerOutcome],
    too_long: Collection[str] = (),
) -> Sanitized:
    """Sums up the tools. Raises Fault for a finding; at an undeclared shape, only if that tool finished no other."""
    remarks = [f"Only {FASTEST_TOOL} was run at {'; '.join(too_long)}, for its many FLOPs."] if too_long else []
    covered = True
    for tool, outcome in outcomes.items():
        other = extras.get(tool)
        if outcome.finding:
            raise Fault("rejected", f"{SANITIZER_FINDING.format(tool)}:\n{outcome.finding}", tool)
        if other and other.finding:
            if not outcome.shapes_finished:
                raise Fault("rejected", f"{SANITIZER_FINDING.format(tool)} at shape {extra[0]}:\n{other.finding}", tool)
            remarks.append(f"At the undeclared shape {extra[0]}, {tool} found: {other.finding.splitlines()[0]}")
        own = [name for name in required if tool == FASTEST_TOOL or name not in too_long]
        if left := own[outcome.shapes_finished :]:
            remarks.append(f"{tool} did not get through {'; '.join(left)}: {outcome.why_stopped}.")
        covered &= bool(outcome.shapes_finished or (other and other.shapes_finished))
    if not any(outcome.started for outcome in outcomes.values()):
        why = next(iter(outcomes.values())).why_stopped
        return Sanitized(state="unavailable", detail=f"compute-sanitizer could not run here: {why}")
    summary = f"compute-sanitizer's {', '.join(outcomes)} were run at {'; '.join([*required, *extra])}."
    return Sanitized(state="passed" if covered else "incomplete", detail=" ".join([summary, *remarks]))
