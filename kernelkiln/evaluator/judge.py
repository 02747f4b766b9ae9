"""Takes kernels through their trials and timing on one task, and words the verdicts."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from kernelkiln.evaluator.building.builds import Builds
from kernelkiln.evaluator.correctness.distributions import OWN
from kernelkiln.evaluator.correctness.plan import Plan
from kernelkiln.evaluator.correctness.rules import at_shape
from kernelkiln.evaluator.correctness.trials import Trials
from kernelkiln.evaluator.diagnosis.resources import diagnose
from kernelkiln.evaluator.faults import Refusal
from kernelkiln.evaluator.station import Entrant, Station
from kernelkiln.evaluator.timing.baselines import SHARED
from kernelkiln.evaluator.timing.decisions import baseline_to_beat, is_well_under
from kernelkiln.evaluator.timing.sampling import QUICK, THOROUGH, time_turn_about
from kernelkiln.evaluator.workers.suspect import Service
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
    def __init__(self, station: Station, builds: Builds, task: Task, facts: TaskFacts, plan: Plan, timeout: float):
        self._station, self._builds, self._timeout = station, builds, timeout
        self._task, self._facts, self._plan = task, facts, plan
        station.take_task(task, facts)

    def verdict(self, kernel: Kernel, await_build: Callable[[], None], baselines: Callable[[], Baselines]) -> Verdict:
        """Raises Refusal at the first fault. The baselines are asked for only if there is none."""
        trials = Trials(self._station, self._task, self._facts, self._plan)
        with self._entrant(kernel, await_build) as entrant:
            _pass_required(trials, entrant)
            shared = self._station.is_shared()
            timed = [self._time(trials, entrant, case) for case in self._facts.timed(self._task)]
            shared, weights = shared or self._station.is_shared(), entrant.weights
            renamed = entrant.call("renamed_weights", tuple[tuple[str, str], ...]) if weights == "by_value" else ()
            not_capturable = self._replay(trials, entrant, kernel)
            probes = trials.probe(entrant, functools.partial(self._entrant, kernel), min(self._timeout, PROBE_SECONDS))
        measured = baselines()
        unseen = kernel.form != "native" and measured.environment.timer == "events"
        lacks = next((shape for shape in self._task.shapes if not kernel.works_at(shape)), None)
        notes = (*trials.notes(), WEIGHT_NOTES.get(weights), UNSEEN * unseen, *measured.notes)
        return Verdict(
            status="passed",
            reason=self._reason(),
            environment=measured.environment,
            results=tuple(_result(found, measured) for found in timed),
            largest_error=trials.largest_error,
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
        """All but the timing and the probes. Raises Refusal, or gives why it cannot be captured in a CUDA graph."""
        trials = Trials(self._station, self._task, self._facts, self._plan)
        with self._entrant(kernel) as entrant:
            _pass_required(trials, entrant)
            return self._replay(trials, entrant, kernel)

    def race(self, finalists: Sequence[tuple[Kernel, Verdict]], baselines: Baselines) -> dict[int, Verdict]:
        """New verdicts by place, timed turn about with the fastest baseline. If one fails, only its refusal."""
        entrants: list[Entrant] = []
        results: list[list[ShapeResult]] = [[] for _ in finalists]
        shared = self._station.is_shared()
        try:
            with contextlib.ExitStack() as stack:
                for kernel, _ in finalists:
                    waiting = self._station.contestant(self._timeout, self._builds.services())
                    entrants.append(stack.enter_context(waiting))
                    self._load(entrants[-1], kernel)
                for case in self._facts.timed(self._task):
                    name = baselines.shapes[case.name].fastest
                    with self._station.baseline(name) as rival:
                        *timings, theirs = time_turn_about(self._station, [*entrants, rival], case, THOROUGH)
                    theirs = baseline_to_beat(baselines.shapes[case.name].timings[name], theirs)
                    for found, timing, (_, first) in zip(results, timings, finalists, strict=True):
                        before = first.results[len(found)]
                        timed = _Timed(case, timing, before.less_work, before.launches)
                        found.append(_result(timed, baselines, {name: theirs}))
                shared = shared or self._station.is_shared()
        except Refusal as refusal:
            for place, entrant in enumerate(entrants):
                if entrant.at_fault:
                    return {place: refusal.verdict(baselines.environment)}
            raise
        return {
            place: first.model_copy(update={"results": tuple(found), "shared_gpu": shared})
            for place, (found, (_, first)) in enumerate(zip(results, finalists, strict=True))
        }

    def symbols(self, kernel: Kernel, cases: Sequence[Case], services: dict[str, Service]) -> list[str]:
        """The names of the kernels that it may launch at these shapes."""
        with self._station.contestant(self._timeout, services) as entrant:
            self._load(entrant, kernel)
            for case in cases:
                self._station.take_case([entrant], case)
                self._station.stage(OWN)
                with at_shape(case.name):
                    entrant.call("checked_call", bool, required=False)
            names: list[str] = entrant.call("symbols", list[str])
        return names

    @contextlib.contextmanager
    def _entrant(self, kernel: Kernel, await_build: Callable[[], None] = lambda: None) -> Iterator[Entrant]:
        with self._station.contestant(self._timeout, self._builds.services()) as entrant:
            await_build()  # which has run while the process started CUDA
            self._load(entrant, kernel)
            yield entrant

    def _load(self, entrant: Entrant, kernel: Kernel) -> None:
        entrant.load(kernel, self._builds.folder_of(kernel))

    def _time(self, trials: Trials, entrant: Entrant, case: Case) -> _Timed:
        """A time well under the floor must hold again, on new weights."""
        floor_us = self._station.floor_us(case)
        (timing,) = time_turn_about(self._station, [entrant], case, QUICK)
        if is_well_under(timing.median_us, floor_us):
            trials.pass_case(entrant, case)
            (timing,) = time_turn_about(self._station, [entrant], case, QUICK)
        trials.pass_again(entrant, case)
        launches = entrant.call("launch_facts", tuple[LaunchFacts, ...])
        return _Timed(case, timing, is_well_under(timing.median_us, floor_us), launches)

    def _replay(self, trials: Trials, entrant: Entrant, kernel: Kernel) -> str | None:
        """Gives why it cannot be captured in a CUDA graph, if so, and then ends its process."""
        for case in self._facts.declared(self._task):
            if kernel.works_at(case.shape) and (obstacle := trials.pass_replays(entrant, case)):
                entrant.suspect.end()
                return obstacle
        return None

    def _reason(self) -> str:
        names = [shape.name for shape in self._task.shapes]
        shapes = ("; " if "," in "".join(names) else ", ").join(names)
        ranges = ", ".join(f"{name} from {found.min} to {found.max}" for name, found in self._task.ranges.items())
        samples = f", and at {len(self._facts.in_range)} samples of {ranges}" if ranges else ""
        return f"It matches the reference at every shape: {shapes}{samples}."


def _pass_required(trials: Trials, entrant: Entrant) -> None:
    try:
        trials.pass_required(entrant)
    except Refusal as refusal:
        if refusal.status == "incorrect" and (note := WEIGHT_NOTES.get(entrant.weights)):
            raise Refusal("incorrect", f"{refusal.reason} {note}") from None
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
