"""Takes kernels through their trials and timing on one task, and words the verdicts."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from kernelkiln.evaluator.building.build_queue import BuildQueue
from kernelkiln.evaluator.correctness.input_variations import OWN
from kernelkiln.evaluator.correctness.kernel_checks import KernelChecks
from kernelkiln.evaluator.correctness.rules import at_shape
from kernelkiln.evaluator.correctness.task_checks import CheckPlan
from kernelkiln.evaluator.faults import Fault
from kernelkiln.evaluator.gpu_session import AnyCandidate, GpuSession
from kernelkiln.evaluator.interfaces import new_candidate_worker
from kernelkiln.evaluator.timing.baselines import SHARED
from kernelkiln.evaluator.timing.criteria import baseline_to_beat, is_well_under
from kernelkiln.evaluator.timing.diagnosis import diagnose
from kernelkiln.evaluator.timing.sampling import QUICK, THOROUGH, time_interleaved
from kernelkiln.evaluator.workers.untrusted import BuildExtension
from kernelkiln.records import (
    Baselines,
    Case,
    Kernel,
    LaunchFacts,
    ShapeResult,
    Task,
    TaskFacts,
    Timing,
    Verdict,
    Weights,
)

# For a kernel's probes, apart from the limit on what it must get right.
PROBE_SECONDS = 15

WEIGHT_NOTES: dict[Weights, str] = {
    "by_value": "Its weights have other names than the task's, and were matched by their values under one seed.",
    "packed": "Its constructor derives values from the weights, so weights loaded later do not reach it.",
    "same_seed": "Some of the task's weights match none of its tensors, so they were not randomised: "
    "it was judged on those that one seed gives both.",
}
BACKWARD_NOTES: dict[str | None, str] = {
    None: "It has no backward, so its backward times are those of PyTorch running the reference again.",
    "autograd": "It has no backward method, so its backward times include running forward again under autograd.",
}
UNSEEN = "CUDA events do not show whether it launched a kernel of its own."


class _Timed(NamedTuple):
    case: Case
    timing: Timing
    less_work: bool
    launches: tuple[LaunchFacts, ...]


class Judge:
    def __init__(
        self, session: GpuSession, builds: BuildQueue, task: Task, facts: TaskFacts, plan: CheckPlan, timeout: float
    ):
        self._session, self._builds, self._timeout = session, builds, timeout
        self._task, self._facts, self._plan = task, facts, plan
        session.take_task(task, facts)

    def verdict(self, kernel: Kernel, await_build: Callable[[], None], baselines: Callable[[], Baselines]) -> Verdict:
        """Raises Fault at the first fault. The baselines are asked for only if there is none."""
        checks = KernelChecks(self._session, self._task, self._facts, self._plan)
        with self._candidate(kernel, await_build) as candidate:
            _pass_required(checks, candidate)
            shared = self._session.is_shared()
            timed = [self._time(checks, candidate, case) for case in self._facts.timed(self._task)]
            shared, weights = shared or self._session.is_shared(), candidate.weights
            renamed = candidate.api.renamed_weights() if weights == "by_value" else ()
            not_capturable = self._replay(checks, candidate, kernel)
            probes = checks.probe(
                candidate, functools.partial(self._candidate, kernel), min(self._timeout, PROBE_SECONDS)
            )
        measured = baselines()
        unseen = kernel.form != "native" and measured.environment.timer == "events"
        lacks = next((shape for shape in self._task.shapes if not kernel.works_at(shape)), None)
        notes = (*checks.notes(), WEIGHT_NOTES.get(weights), UNSEEN * unseen, *measured.notes)
        return Verdict(
            status="passed",
            reason=self._reason(),
            environment=measured.environment,
            results=tuple(_result(found, measured) for found in timed),
            largest_error=checks.largest_error,
            notes=tuple(filter(None, (*notes, BACKWARD_NOTES.get(kernel.backward) if self._task.backward else None))),
            precision=self._facts.shapes[self._task.main_shape.name].result_precision,
            weights=weights,
            renamed=renamed,
            lacks=("backward" if lacks.backward else "forward") if lacks else None,
            scale=self._task.scale,
            probes=tuple(probes),
            not_capturable=not_capturable,
            shared_gpu=shared or SHARED in measured.notes,
        )

    def check(self, kernel: Kernel) -> str | None:
        """All but the timing and the probes. Raises Fault, or gives why it cannot be captured in a CUDA graph."""
        checks = KernelChecks(self._session, self._task, self._facts, self._plan)
        with self._candidate(kernel) as candidate:
            _pass_required(checks, candidate)
            return self._replay(checks, candidate, kernel)

    def race(self, finalists: Sequence[tuple[Kernel, Verdict]], baselines: Baselines) -> dict[int, Verdict]:
        """New verdicts by place, timed turn about with the fastest baseline. If one fails, only its refusal."""
        candidates: list[AnyCandidate] = []
        results: list[list[ShapeResult]] = [[] for _ in finalists]
        shared = self._session.is_shared()
        try:
            with contextlib.ExitStack() as stack:
                for kernel, _ in finalists:
                    waiting = self._session.candidate(new_candidate_worker, self._timeout, self._builds.extension)
                    candidates.append(stack.enter_context(waiting))
                    self._load(candidates[-1], kernel)
                for case in self._facts.timed(self._task):
                    name = baselines.shapes[case.name].fastest
                    with self._session.baseline(name) as rival:
                        *timings, theirs = time_interleaved(self._session, [*candidates, rival], case, THOROUGH)
                    theirs = baseline_to_beat(baselines.shapes[case.name].timings[name], theirs)
                    for found, timing, (_, first) in zip(results, timings, finalists, strict=True):
                        before = first.results[len(found)]
                        timed = _Timed(case, timing, before.less_work, before.launches)
                        found.append(_result(timed, baselines, {name: theirs}))
                shared = shared or self._session.is_shared()
        except Fault as fault:
            for place, candidate in enumerate(candidates):
                if candidate.at_fault:
                    self._session.faults.append(fault)
                    return {place: fault.verdict(baselines.environment)}
            raise
        return {
            place: first.model_copy(update={"results": tuple(found), "shared_gpu": shared})
            for place, (found, (_, first)) in enumerate(zip(results, finalists, strict=True))
        }

    def symbols(self, kernel: Kernel, cases: Sequence[Case], build_extension: BuildExtension) -> list[str]:
        """The names of the kernels that it may launch at these shapes."""
        with self._session.candidate(new_candidate_worker, self._timeout, build_extension) as candidate:
            self._load(candidate, kernel)
            for case in cases:
                self._session.take_case([candidate], case)
                self._session.referee.stage(OWN)
                with at_shape(case.name):
                    candidate.api.checked_call(required=False)
            return candidate.api.symbols()

    @contextlib.contextmanager
    def _candidate(self, kernel: Kernel, await_build: Callable[[], None] = lambda: None) -> Iterator[AnyCandidate]:
        with self._session.candidate(new_candidate_worker, self._timeout, self._builds.extension) as candidate:
            await_build()  # which has run while the process started CUDA
            self._load(candidate, kernel)
            yield candidate

    def _load(self, candidate: AnyCandidate, kernel: Kernel) -> None:
        candidate.load(kernel, self._builds.folder_of(kernel))

    def _time(self, checks: KernelChecks, candidate: AnyCandidate, case: Case) -> _Timed:
        """A time well under the floor must hold again, on new weights."""
        floor_us = self._session.floor_us(case)
        (timing,) = time_interleaved(self._session, [candidate], case, QUICK)
        if is_well_under(timing.median_us, floor_us):
            checks.pass_case(candidate, case)
            (timing,) = time_interleaved(self._session, [candidate], case, QUICK)
        checks.pass_again(candidate, case)
        launches = candidate.api.launch_facts()
        return _Timed(case, timing, is_well_under(timing.median_us, floor_us), launches)

    def _replay(self, checks: KernelChecks, candidate: AnyCandidate, kernel: Kernel) -> str | None:
        """Gives why it cannot be captured in a CUDA graph, if so, and then ends its process."""
        for case in self._facts.declared(self._task):
            if kernel.works_at(case.shape) and (obstacle := checks.pass_replays(candidate, case)):
                candidate.worker.end()
                return obstacle
        return None

    def _reason(self) -> str:
        names = [shape.name for shape in self._task.shapes]
        shapes = ("; " if "," in "".join(names) else ", ").join(names)
        ranges = ", ".join(f"{name} from {found.min} to {found.max}" for name, found in self._task.ranges.items())
        samples = f", and at {len(self._facts.in_range)} samples of {ranges}" if ranges else ""
        return f"It matches the reference at every shape: {shapes}{samples}."


def _pass_required(checks: KernelChecks, candidate: AnyCandidate) -> None:
    try:
        checks.pass_required(candidate)
    except Fault as fault:
        if fault.status == "incorrect" and (note := WEIGHT_NOTES.get(candidate.weights)):
            raise fault.but(status="incorrect", reason=f"{fault.reason} {note}") from None
        raise


def _result(timed: _Timed, baselines: Baselines, fresh: dict[str, Timing] | None = None) -> ShapeResult:
    case, timing, less_work, launches = timed
    stored = baselines.shapes[case.name]
    rivals = stored.model_copy(update={"timings": stored.timings | (fresh or {})})
    result = ShapeResult(
        shape=case.name,
        weight=case.shape.weight,
        timing=timing,
        baselines_us={name: found.median_us for name, found in rivals.timings.items()},
        floor_us=rivals.floor_us,
        fastest_baseline=rivals.timings[rivals.fastest],
        least_baseline_wall_us=min(found.wall_us for found in rivals.timings.values()),
        less_work=less_work,
        launches=launches,
    )
    return result.model_copy(update={"diagnosis": diagnose(result, case.facts, baselines)})
