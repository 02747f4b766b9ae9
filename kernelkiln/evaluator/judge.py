"""Takes kernels through their checks and timing on one task, and writes the verdicts."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kernelkiln.evaluator.backends import backend_of
from kernelkiln.evaluator.building.build_queue import BuildQueue
from kernelkiln.evaluator.building.extensions import Extension, ExtensionBuild
from kernelkiln.evaluator.correctness.input_variations import OWN
from kernelkiln.evaluator.correctness.kernel_checks import KernelChecks
from kernelkiln.evaluator.correctness.rules import at_shape
from kernelkiln.evaluator.correctness.task_checks import CheckPlan
from kernelkiln.evaluator.faults import Fault
from kernelkiln.evaluator.gpu_session import AnyCandidate, GpuSession
from kernelkiln.evaluator.interfaces import new_candidate_worker
from kernelkiln.evaluator.pytorch_baselines import BASELINES
from kernelkiln.evaluator.timing.baselines import SHARED
from kernelkiln.evaluator.timing.criteria import baseline_to_beat, is_well_under
from kernelkiln.evaluator.timing.diagnosis import diagnose
from kernelkiln.evaluator.timing.sampling import QUICK, THOROUGH, time_interleaved, with_peak_bytes
from kernelkiln.evaluator.tools.replay.job import ReplayJob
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

# The time limit on a kernel's probes, which is apart from the limit on its required checks.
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
LAUNCHES_UNSEEN = "CUDA events do not show whether it launched a kernel of its own."

Finalist = tuple[Kernel, Verdict]


class _Timed(NamedTuple):
    case: Case
    timing: Timing
    less_work: bool
    launches: tuple[LaunchFacts, ...]


@dataclass(frozen=True)
class Judge:
    """Judges kernels on one task and one GPU. Each kernel runs in a new candidate worker, beside the referee."""

    session: GpuSession
    builds: BuildQueue
    task: Task
    facts: TaskFacts
    plan: CheckPlan
    timeout: float

    def __post_init__(self) -> None:
        self.session.load_task_state(self.task, self.facts)

    def verdict(self, kernel: Kernel, await_build: Callable[[], None], baselines: Callable[[], Baselines]) -> Verdict:
        """Checks, times and probes a kernel. Raises Fault at the first fault, before it asks for the baselines."""
        checks = KernelChecks(self.session, self.task, self.facts, self.plan)
        with self._candidate(kernel, await_build) as candidate:
            _check_required(checks, candidate)
            shared = self.session.is_shared()
            timed = [self._time(checks, candidate, case) for case in self.facts.timed(self.task)]
            shared, weights = shared or self.session.is_shared(), candidate.weights
            renamed = candidate.api.renamed_weights() if weights == "by_value" else ()
            not_capturable = self._check_graph_replay(checks, candidate, kernel)
            probes = checks.probe(
                candidate, functools.partial(self._candidate, kernel), min(self.timeout, PROBE_SECONDS)
            )
        measured = baselines()
        unseen = not backend_of(kernel).launches_through_runtime and measured.environment.timer == "events"
        lacks = next((shape for shape in self.task.shapes if not kernel.works_at(shape)), None)
        notes = (*checks.notes(), WEIGHT_NOTES.get(weights), LAUNCHES_UNSEEN if unseen else None, *measured.notes)
        return Verdict(
            status="passed",
            reason=self._reason(),
            environment=measured.environment,
            results=tuple(_result(found, measured) for found in timed),
            largest_error=checks.largest_error,
            notes=tuple(filter(None, (*notes, BACKWARD_NOTES.get(kernel.backward) if self.task.backward else None))),
            precision=self.facts.shapes[self.task.main_shape.name].result_precision,
            weights=weights,
            renamed=renamed,
            lacks=("backward" if lacks.backward else "forward") if lacks else None,
            scale=self.task.scale,
            probes=tuple(probes),
            not_capturable=not_capturable,
            shared_gpu=shared or SHARED in measured.notes,
        )

    def check(self, kernel: Kernel) -> str | None:
        """Runs only the checks. Raises Fault, or returns why the kernel cannot be captured in a CUDA graph, if so."""
        checks = KernelChecks(self.session, self.task, self.facts, self.plan)
        with self._candidate(kernel) as candidate:
            _check_required(checks, candidate)
            return self._check_graph_replay(checks, candidate, kernel)

    def confirm(self, finalists: Sequence[Finalist], baselines: Baselines) -> dict[int, Verdict]:
        """Times finalists interleaved with the fastest baseline. Returns verdicts by position, or the one refusal."""
        fastest = {shape: found.fastest for shape, found in baselines.shapes.items()}
        try:
            return self._confirm(finalists, baselines, fastest)
        except Fault as fault:
            if fault.status == "bad_task" or set(fastest.values()) <= BASELINES.keys():
                raise
        # The task's own baseline may need a library that this machine lacks. Its first time then stands.
        for shape, found in baselines.shapes.items():
            fastest[shape] = min(
                (timing.median_us, name) for name, timing in found.timings.items() if name in BASELINES
            )[1]
        return self._confirm(finalists, baselines, fastest)

    def _confirm(
        self, finalists: Sequence[Finalist], baselines: Baselines, names: dict[str, str]
    ) -> dict[int, Verdict]:
        candidates: list[AnyCandidate] = []
        results: list[list[ShapeResult]] = [[] for _ in finalists]
        shared = self.session.is_shared()
        try:
            with contextlib.ExitStack() as stack:
                for kernel, _ in finalists:
                    waiting = self.session.candidate(new_candidate_worker, self.timeout, self.builds.extensions.build)
                    candidates.append(stack.enter_context(waiting))  # first, so that a fault in loading is blamed on it
                    candidates[-1].load(kernel, self.builds.folder_of(kernel))
                for case in self.facts.timed(self.task):
                    name = names[case.name]
                    with self.session.baseline(name) as baseline:
                        *timings, fresh = time_interleaved(self.session, [*candidates, baseline], case, THOROUGH)
                    fresh = baseline_to_beat(baselines.shapes[case.name].timings[name], fresh)
                    for found, timing, (_, first) in zip(results, timings, finalists, strict=True):
                        before = first.results[len(found)]
                        timing = timing.model_copy(update={"peak_bytes": before.timing.peak_bytes})
                        timed = _Timed(case, timing, before.less_work, before.launches)
                        found.append(_result(timed, baselines, {name: fresh}))
                shared = shared or self.session.is_shared()
        except Fault as fault:
            for place, candidate in enumerate(candidates):
                if candidate.at_fault:
                    self.session.faults.append(fault)
                    return {place: fault.verdict(baselines.environment)}
            raise
        return {
            place: first.model_copy(update={"results": tuple(found), "shared_gpu": shared})
            for place, (found, (_, first)) in enumerate(zip(results, finalists, strict=True))
        }

    def replay_job(self, kernel: Kernel, cases: Sequence[Case]) -> ReplayJob:
        """Runs a kernel at these shapes, to learn the symbols and extensions that a replay under a tool needs."""
        extensions: dict[str, ExtensionBuild] = {}

        def build(extension: Extension) -> ExtensionBuild:
            return extensions.setdefault(extension.model_dump_json(), self.builds.extensions.build(extension))

        with self.session.candidate(new_candidate_worker, self.timeout, build) as candidate:
            candidate.load(kernel, prebuilt := self.builds.folder_of(kernel))
            for case in cases:
                self.session.load_case([candidate], case)
                self.session.referee.stage_inputs(OWN)
                with at_shape(case.name):
                    candidate.api.checked_call(required=False)
            return ReplayJob(
                task=self.task,
                shapes=tuple(case.shape for case in cases),
                kernel=kernel,
                facts={case.name: case.facts for case in cases},
                symbols=tuple(candidate.api.symbols()),
                extensions=extensions,
                prebuilt=prebuilt,
            )

    @contextlib.contextmanager
    def _candidate(self, kernel: Kernel, await_build: Callable[[], None] = lambda: None) -> Iterator[AnyCandidate]:
        with self.session.candidate(new_candidate_worker, self.timeout, self.builds.extensions.build) as candidate:
            await_build()  # the build has been running while the worker started CUDA
            candidate.load(kernel, self.builds.folder_of(kernel))
            yield candidate

    def _time(self, checks: KernelChecks, candidate: AnyCandidate, case: Case) -> _Timed:
        """Times one shape. A time well under the floor must hold again, on new weights."""
        floor_us = self.session.floor_us(case)
        (timing,) = time_interleaved(self.session, [candidate], case, QUICK)
        if is_well_under(timing.median_us, floor_us):
            checks.check_case(candidate, case)
            (timing,) = time_interleaved(self.session, [candidate], case, QUICK)
        checks.check_after_timing(candidate, case)
        self.session.stage_timed_inputs(case)
        launches = candidate.api.launch_facts()
        timing = with_peak_bytes(self.session, candidate, case, timing)
        return _Timed(case, timing, is_well_under(timing.median_us, floor_us), launches)

    def _check_graph_replay(self, checks: KernelChecks, candidate: AnyCandidate, kernel: Kernel) -> str | None:
        """Returns why the kernel cannot be captured in a CUDA graph, if so, and then ends its worker."""
        for case in self.facts.declared(self.task):
            if kernel.works_at(case.shape) and (obstacle := checks.check_graph_replays(candidate, case)):
                candidate.worker.end()
                return obstacle
        return None

    def _reason(self) -> str:
        names = [shape.name for shape in self.task.shapes]
        shapes = ("; " if "," in "".join(names) else ", ").join(names)
        ranges = ", ".join(self.task.range_texts)
        samples = f", and at {len(self.facts.samples)} samples of {ranges}" if ranges else ""
        return f"It matches the reference at every shape: {shapes}{samples}."


def _check_required(checks: KernelChecks, candidate: AnyCandidate) -> None:
    try:
        checks.check_required(candidate)
    except Fault as fault:
        if fault.status == "incorrect" and (note := WEIGHT_NOTES.get(candidate.weights)):
            raise fault.but(status="incorrect", reason=f"{fault.reason} {note}") from None
        raise


def _result(timed: _Timed, baselines: Baselines, fresh: dict[str, Timing] | None = None) -> ShapeResult:
    case, timing, less_work, launches = timed
    stored = baselines.shapes[case.name]
    current = stored.model_copy(update={"timings": stored.timings | (fresh or {})})
    result = ShapeResult(
        shape=case.name,
        weight=case.shape.weight,
        timing=timing,
        baselines_us={name: found.median_us for name, found in current.timings.items()},
        floor_us=current.floor_us,
        fastest_baseline=current.timings[current.fastest],
        least_baseline_wall_us=min(found.wall_us for found in current.timings.values()),
        baselines_peak_bytes={
            name: found.peak_bytes for name, found in current.timings.items() if found.peak_bytes is not None
        },
        less_work=less_work,
        launches=launches,
    )
    return result.model_copy(update={"diagnosis": diagnose(result, case.facts, baselines)})
