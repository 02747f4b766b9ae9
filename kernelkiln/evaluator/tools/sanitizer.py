"""Runs all four tools side by side, and decides what their outcomes mean."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import cast

from kernelkiln.evaluator.faults import Fault
from kernelkiln.evaluator.tools.replay.job import ReplayJob, start_watcher
from kernelkiln.evaluator.tools.sanitizer_worker import TOOL_OPTIONS, SanitizerOutcome, SanitizerWorker
from kernelkiln.evaluator.workers.client import ForkServer
from kernelkiln.evaluator.workers.untrusted import UntrustedWorker
from kernelkiln.records import Case, Sanitized, SanitizerTool, Shape, Task, TaskFacts, Verdict
from kernelkiln.records.verdicts import SANITIZER_FINDING

SANITIZER = "compute-sanitizer"
# For each tool. Shapes go from small to large. Those that it did not get through have a second, longer try, since the
# host may have been busy, and the verdict names any that are left then.
TOOL_SECONDS, RETRY_SECONDS = 60, 120
MISSING = Sanitized(state="unavailable", detail="compute-sanitizer is not installed, so races were not looked for.")


def cases_to_sanitize(task: Task, facts: TaskFacts, verdict: Verdict) -> tuple[list[Case], list[Case]]:
    """Those that it must pass, smallest first. With one shape only, also a small, ragged one that it got right."""

    def by_size(cases: Sequence[Case]) -> list[Case]:
        return sorted(cases, key=lambda case: case.facts.bytes_moved)

    sampled = by_size([case for case in facts.in_range if not case.shape.backward])
    ragged = [case for case in sampled if any(cast(int, case.shape.sizes[name]) % 2 for name in task.ranges)]
    chosen = [case.shape.sizes for case in (*sampled[:1], *ragged[len(ragged) // 2 :][:1])]
    required = by_size([*facts.declared(task), *(case for case in facts.in_range if case.shape.sizes in chosen)])
    right = {probe.name for probe in verdict.probes if probe.outcome == "right"}
    handled = by_size([case for case in facts.neighbours if f"shape {case.name}" in right])
    return required, handled[:1] if sum(not case.shape.backward for case in required) == 1 else []


def run_tools(
    server: ForkServer, program: str, job: ReplayJob, groups: Sequence[Sequence[Shape]]
) -> list[dict[SanitizerTool, SanitizerOutcome]]:
    def run_once(tool: SanitizerTool, shapes: Sequence[Shape], seconds: float) -> SanitizerOutcome:
        with start_watcher(server, SanitizerWorker, job.task) as worker:
            own = job.model_copy(update={"shapes": tuple(shapes)})
            return UntrustedWorker(worker, 2 * seconds).api.run(program, tool, own, seconds)

    def run(tool: SanitizerTool, shapes: Sequence[Shape]) -> SanitizerOutcome:
        first = run_once(tool, shapes, TOOL_SECONDS)
        if first.finding or not (left := shapes[first.shapes_finished :]):
            return first
        second = run_once(tool, left, RETRY_SECONDS)
        both = {
            "started": first.started or second.started,
            "shapes_finished": first.shapes_finished + second.shapes_finished,
        }
        return second.model_copy(update=both)

    threads = ThreadPoolExecutor(len(TOOL_OPTIONS) * len(groups))
    started = [{tool: threads.submit(run, tool, shapes) for tool in TOOL_OPTIONS if shapes} for shapes in groups]
    threads.shutdown(wait=False)  # or Ctrl-C would wait for the tools
    return [{tool: future.result() for tool, future in group.items()} for group in started]


def conclude(
    required: Sequence[str],
    outcomes: Mapping[SanitizerTool, SanitizerOutcome],
    extra: Sequence[str],
    extras: Mapping[SanitizerTool, SanitizerOutcome],
) -> Sanitized:
    """Raises Fault for a finding. One at an undeclared shape counts only if that tool got through no other."""
    remarks, covered = [], True
    for tool, outcome in outcomes.items():
        other = extras.get(tool)
        if outcome.finding:
            raise Fault("rejected", f"{SANITIZER_FINDING.format(tool)}:\n{outcome.finding}", tool)
        if other and other.finding:
            if not outcome.shapes_finished:
                raise Fault("rejected", f"{SANITIZER_FINDING.format(tool)} at shape {extra[0]}:\n{other.finding}", tool)
            remarks.append(f"At the undeclared shape {extra[0]}, {tool} found: {other.finding.splitlines()[0]}")
        if left := required[outcome.shapes_finished :]:
            remarks.append(f"{tool} did not get through {'; '.join(left)}: {outcome.last_words}.")
        covered &= bool(outcome.shapes_finished or (other and other.shapes_finished))
    if not any(outcome.started for outcome in outcomes.values()):
        why = next(iter(outcomes.values())).last_words
        return Sanitized(state="unavailable", detail=f"compute-sanitizer could not run here: {why}")
    summary = f"compute-sanitizer's {', '.join(outcomes)} were run at {'; '.join([*required, *extra])}."
    return Sanitized(state="passed" if covered else "incomplete", detail=" ".join([summary, *remarks]))
