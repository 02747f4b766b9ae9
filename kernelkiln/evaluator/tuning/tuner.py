"""Times a kernel's settings at each shape. What it chooses is only a proposal, which the judge then sees whole."""

import contextlib
import math
import statistics
import textwrap
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Protocol

from kernelkiln.evaluator.building.build_queue import BuildQueue
from kernelkiln.evaluator.correctness.input_variations import OWN
from kernelkiln.evaluator.faults import Fault
from kernelkiln.evaluator.gpu_session import CandidateHandle, GpuSession
from kernelkiln.evaluator.interfaces import CandidateApi
from kernelkiln.evaluator.timing.sampling import BATCH, glance
from kernelkiln.evaluator.tuning.launcher import Setting, ShapeKeys, describe, with_settings, without_settings
from kernelkiln.evaluator.tuning.space import Knob, Space
from kernelkiln.records import Case, Kernel, Task, TaskFacts, Tuning
from kernelkiln.records.measurements import median_interval

FIRST_CALLS = 5
# Of the settings within this share of the fastest, so many are timed again beside the first values.
FINAL_MARGIN, MAX_FINALISTS = 0.05, 3
MIN_GAIN = 0.005
# For one setting, and for all of a kernel's.
SETTING_SECONDS, TUNING_SECONDS = 15, 180
# Each costs a new process.
MAX_CRASHES = 4
MAX_FAILURES, MAX_FAILURE_CHARACTERS = 3, 240
UNBUILT = "it was not tried, since the run holds no cubin for it and this machine has no compiler."


class TuningApi(CandidateApi, Protocol):
    def take_setting(self, setting: Setting) -> None: ...
    def shapes(self) -> ShapeKeys: ...
    def knobs(self) -> list[Knob]: ...


def new_tuning_worker() -> TuningApi:
    from kernelkiln.evaluator.tuning.worker import TuningWorker

    return TuningWorker()


class Tuner:
    def __init__(
        self, session: GpuSession, builds: BuildQueue, task: Task, facts: TaskFacts, kernel: Kernel, timeout: float
    ) -> None:
        self._session, self._builds, self._task, self._facts = session, builds, task, facts
        self._kernel, self._seconds = without_settings(kernel), min(timeout, SETTING_SECONDS)
        self._deadline = time.monotonic() + TUNING_SECONDS
        self._processes = contextlib.ExitStack()
        self._candidate: CandidateHandle[TuningApi] | None = None
        self._crashes = 0
        self._shapes: ShapeKeys = ()
        self._failures: list[str] = []
        self._everywhere: Setting = {}
        self._decided: set[str] = set()
        session.take_task(task, facts)

    def tune(self, allowance: int) -> tuple[Tuning, Kernel | None]:
        """No kernel if nothing beat the first values. The heaviest shape decides what cannot differ by shape."""
        forward: dict[ShapeKeys, Setting] = {}
        backward: dict[ShapeKeys, Setting] = {}
        chosen, tried, seen = {}, 0, set()
        with self._processes:
            for case in sorted(self._facts.timed(self._task), key=lambda case: -case.shape.weight):
                shapes = tuple(given.tensor.shape for given in case.facts.inputs if given.tensor)
                # Under autograd a backward call does not say its shapes, so only a method is tuned.
                is_tunable = self._kernel.backward == "method" or not case.shape.backward
                if shapes in seen or self._must_stop or not is_tunable:
                    continue
                seen.add(shapes)
                space = self._search(case, allowance)
                best = self._final(case, space)
                self._decided |= {name for name, knob in space.knobs.items() if not knob.by_shape}
                self._everywhere |= {name: value for name, value in best.items() if name in self._decided}
                if best:
                    chosen[case.name] = describe(best)
                own = {name: value for name, value in best.items() if name not in self._decided}
                (backward if case.shape.backward else forward).setdefault(self._shapes, own)
                tried += space.tried
        tuning = Tuning(tried=tried, chosen=chosen, failures=tuple(self._failures[:MAX_FAILURES]))
        return tuning, with_settings(self._kernel, self._everywhere, forward, backward) if chosen else None

    @property
    def _must_stop(self) -> bool:
        return self._crashes >= MAX_CRASHES or time.monotonic() > self._deadline

    def _search(self, case: Case, allowance: int) -> Space:
        space = Space(allowance)
        settings: list[Setting] = [{}]
        while settings and not self._must_stop:
            builds = [self._build(case, setting) for setting in settings]
            for setting, build in zip(settings, builds, strict=True):
                if self._must_stop:
                    build.cancel()
                    continue
                samples, knobs = self._try(case, setting, FIRST_CALLS, build)
                open_knobs = [knob for knob in knobs if knob.name not in self._decided]
                space.note(setting, statistics.median(samples or [math.inf]), open_knobs)
            settings = space.next_round()
        return space

    def _final(self, case: Case, space: Space) -> Setting:
        """On new samples, since the fastest of many short looks is partly the luckiest."""
        ranking = space.ranking
        near = [setting for setting, time_us in ranking if setting and time_us <= (1 + FINAL_MARGIN) * ranking[0][1]]
        if not near:
            return {}
        finalists: list[Setting] = [{}, *near[:MAX_FINALISTS]]
        out, back = (
            [self._try(case, setting, BATCH)[0] for setting in finalists[::direction]][::direction]
            for direction in (1, -1)
        )
        first, *others = (one + other if one and other else [] for one, other in zip(out, back, strict=True))
        winners = [(statistics.median(own), place) for place, own in enumerate(others) if _beats(own, first)]
        return near[min(winners)[1]] if winners else {}

    def _build(self, case: Case, setting: Setting) -> "Future[str | None]":
        one_shape = self._task.model_copy(update={"shapes": (case.shape,)})
        kernel = with_settings(self._kernel, self._everywhere | setting, {})
        return self._builds.take(one_shape, TaskFacts(shapes={case.name: case.facts}), kernel, self._seconds)

    def _try(
        self, case: Case, setting: Setting, calls: int, build: "Future[str | None] | None" = None
    ) -> tuple[list[float], list[Knob]]:
        """One checked call, then the timed ones. No samples if it fails."""
        try:
            candidate = self._candidate or self._new_candidate()
            if build and (error := build.exception()) and getattr(error, "status", None) != "crashed":
                raise error  # a launcher that crashes on pretended tensors may work on real ones
            candidate.worker.allow(self._seconds)
            candidate.api.take_setting(setting=self._everywhere | setting)
            self._session.take_case([candidate], case)
            self._session.referee.stage(OWN)
            candidate.api.checked_call()
            self._session.referee.check_outputs()
            self._shapes = candidate.api.shapes()
            self._session.referee.settle()
            return glance(candidate, calls), candidate.api.knobs()
        except Fault as fault:
            if fault.status == "bad_task":
                raise
            self._session.faults.append(fault)
            is_unbuilt = self._builds.why_not_its_fault(self._kernel, fault.code)
            reason = UNBUILT if is_unbuilt else textwrap.shorten(fault.reason, MAX_FAILURE_CHARACTERS)
            self._failures.append(f"At shape {case.name}, {describe(setting) or 'the first values'}: {reason}")
            if not (self._candidate and self._candidate.is_healthy()):
                self._processes.close()
                self._candidate = None
                self._crashes += 1
            return [], []

    def _new_candidate(self) -> CandidateHandle[TuningApi]:
        candidate = self._processes.enter_context(self._session.candidate(new_tuning_worker, self._seconds))
        candidate.load(self._kernel, self._builds.folder_of(self._kernel))
        self._candidate = candidate
        return candidate


def _beats(samples: Sequence[float], first: Sequence[float]) -> bool:
    if not (samples and first and median_interval(samples).beats(median_interval(first))):
        return False
    return statistics.median(samples) < (1 - MIN_GAIN) * statistics.median(first)
