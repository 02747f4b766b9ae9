"""Searches a kernel's settings by timing them. The tuned kernel is only a proposal, which is then judged in full."""

import ast
import collections
import contextlib
import itertools
import math
import statistics
import textwrap
import time
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Protocol

from pydantic import AfterValidator, Field

from kernelkiln.evaluator.building.build_queue import Build, BuildQueue
from kernelkiln.evaluator.correctness.input_variations import OWN
from kernelkiln.evaluator.faults import Fault
from kernelkiln.evaluator.gpu_session import CandidateHandle, GpuSession
from kernelkiln.evaluator.interfaces import CandidateApi
from kernelkiln.evaluator.timing.sampling import BATCH, unchecked_times_us
from kernelkiln.evaluator.tuning.launcher import Setting, ShapeKeys, describe, with_settings, without_settings
from kernelkiln.records import Case, Kernel, Record, Task, TaskFacts, Tuning
from kernelkiln.records.measurements import median_interval

MAX_KNOBS, MAX_VALUES, MAX_CHARACTERS = 64, 64, 200
FIRST_CALLS = 5
# Of the settings within this share of the fastest, this many are timed again beside the first values.
FINAL_MARGIN, MAX_FINALISTS = 0.05, 3
MIN_GAIN = 0.005
# The time limits for one setting, and for all the settings of a kernel.
SETTING_SECONDS, TUNING_SECONDS = 15, 180
# Each crash costs a new process.
MAX_CRASHES = 4
MAX_FAILURES, MAX_FAILURE_CHARACTERS = 3, 240
UNBUILT = "it was not tried, since the run holds no cubin for it and this machine has no compiler."


def is_literal(text: str) -> bool:
    try:
        return len(text) <= MAX_CHARACTERS and repr(ast.literal_eval(text)) == text
    except (ValueError, SyntaxError, TypeError):
        return False


def _checked(text: str) -> str:
    if not is_literal(text):
        raise ValueError("not a literal")
    return text


class Knob(Record):
    name: str = Field(max_length=MAX_CHARACTERS)
    values: tuple[Annotated[str, AfterValidator(_checked)], ...] = Field(min_length=2, max_length=MAX_VALUES)
    by_shape: bool
    """False if the knob is read outside `forward`, where no shape is known."""


def nearest_first(knobs_under: Callable[[Setting], Iterable[Knob]]) -> Iterator[Setting]:
    """Yields every setting once, those with the fewest changes first. It serves where nothing can be timed."""
    waiting: collections.deque[Setting] = collections.deque([{}])
    seen: set[frozenset[tuple[str, str]]] = set()
    while waiting:
        knobs = [knob for knob in knobs_under(waiting[0]) if knob.name not in waiting[0]]
        yield (setting := waiting.popleft())
        for change in _single_changes({knob.name: knob.values[1:] for knob in knobs}):
            if (key := frozenset((setting | change).items())) not in seen:
                seen.add(key)
                waiting.append(setting | change)


def _single_changes(values: Mapping[str, Iterable[str]]) -> Iterator[Setting]:
    """Yields changes of one knob each. Every knob is changed once before any is changed twice."""
    rows = ([{name: value} for value in own] for name, own in values.items())
    return (change for column in itertools.zip_longest(*rows) for change in column if change)


class Space:
    """The search at one shape. A setting holds only changes from the first values, and may reveal more knobs."""

    def __init__(self, allowance: int) -> None:
        self.knobs: dict[str, Knob] = {}
        self._allowance = allowance
        self._times: dict[frozenset[tuple[str, str]], float] = {}

    @property
    def tried(self) -> int:
        return len(self._times)

    @property
    def ranking(self) -> list[tuple[Setting, float]]:
        """The settings that worked and their times, fastest first."""
        timed = ((dict(sorted(key)), time_us) for key, time_us in self._times.items() if time_us < math.inf)
        return sorted(timed, key=lambda found: found[1])

    def note(self, setting: Setting, time_us: float, knobs: Iterable[Knob] = ()) -> None:
        """Records a setting's time, which is infinite if it failed, and the knobs that it read."""
        self._times[frozenset(setting.items())] = time_us
        for knob in knobs:
            if knob.name not in self.knobs or not knob.by_shape:
                self.knobs[knob.name] = knob

    def next_round(self) -> list[Setting]:
        """Returns the settings to time next, or none when the search is over."""
        left = self._allowance - self.tried
        if left <= 0 or not self.ranking:
            return []
        if math.prod(len(knob.values) for knob in self.knobs.values()) <= self._allowance:
            return self._new(self._everything(), left)
        if combined := self._new([self._best_of_each()], 1):
            return combined
        for setting, _ in self.ranking:
            # One try is held back, for the combination of what this round finds.
            if near := self._new(self._neighbours(setting), max(1, left - 1)):
                return near
        return []

    def _everything(self) -> Iterator[Setting]:
        for values in itertools.product(*(knob.values for knob in self.knobs.values())):
            yield dict(zip(self.knobs, values, strict=True))

    def _best_of_each(self) -> Setting:
        first_us = self._times[frozenset()]
        combined: Setting = {}
        for setting, time_us in self.ranking:
            if time_us < first_us:
                combined = setting | combined
        return combined

    def _neighbours(self, setting: Setting) -> Iterator[Setting]:
        values = {name: knob.values for name, knob in self.knobs.items()}
        return (setting | change for change in _single_changes(values))

    def _new(self, settings: Iterable[Setting], most: int) -> list[Setting]:
        changes = (
            frozenset((name, value) for name, value in setting.items() if value != self.knobs[name].values[0])
            for setting in settings
        )
        return [dict(sorted(key)) for key in dict.fromkeys(changes) if key not in self._times][:most]


class TuningApi(CandidateApi, Protocol):
    def load_setting(self, setting: Setting) -> None: ...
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
        session.load_task_state(task, facts)

    def tune(self, allowance: int) -> tuple[Tuning, Kernel | None]:
        """Returns a tuned kernel only if a setting won. The heaviest shape decides knobs that all shapes share."""
        forward: dict[ShapeKeys, Setting] = {}
        backward: dict[ShapeKeys, Setting] = {}
        chosen, tried, seen = {}, 0, set()
        knobs: dict[str, Knob] = {}
        with self._processes:
            for case in sorted(self._facts.timed(self._task), key=lambda case: -case.shape.weight):
                shapes = tuple(given.tensor.shape for given in case.facts.inputs if given.tensor)
                # Under autograd a backward call does not say its shapes, so only a method is tuned.
                is_tunable = self._kernel.backward == "method" or not case.shape.backward
                if shapes in seen or self._must_stop or not is_tunable:
                    continue
                seen.add(shapes)
                table = backward if case.shape.backward else forward
                space = self._search(case, allowance, table)
                knobs |= space.knobs
                best = self._confirm_best(case, space)
                self._decided |= {name for name, knob in space.knobs.items() if not knob.by_shape}
                self._everywhere |= {name: value for name, value in best.items() if name in self._decided}
                if best:
                    chosen[case.name] = describe(best)
                own = {name: value for name, value in best.items() if name not in self._decided}
                if space.ranking:
                    table[self._shapes] = own
                tried += space.tried
        tuning = Tuning(tried=tried, chosen=chosen, failures=tuple(self._failures[:MAX_FAILURES]), knobs=tuple(knobs))
        return tuning, with_settings(self._kernel, self._everywhere, forward, backward) if chosen else None

    @property
    def _must_stop(self) -> bool:
        return self._crashes >= MAX_CRASHES or time.monotonic() > self._deadline

    def _search(self, case: Case, allowance: int, taken: Container[ShapeKeys]) -> Space:
        """Searches one shape. It finds nothing if `Tuned` could not tell its calls from those of a shape in `taken`."""
        space = Space(allowance)
        settings: list[Setting] = [{}]
        while settings and not self._must_stop:
            builds = [self._build(case, setting) for setting in settings]
            for setting, build in zip(settings, builds, strict=True):
                if self._must_stop:
                    build.cancel()
                    continue
                samples, knobs = self._measure(case, setting, FIRST_CALLS, build)
                if samples and not setting and self._shapes in taken:
                    return space
                open_knobs = [knob for knob in knobs if knob.name not in self._decided]
                space.note(setting, statistics.median(samples or [math.inf]), open_knobs)
            settings = space.next_round()
        return space

    def _confirm_best(self, case: Case, space: Space) -> Setting:
        """Times the best settings again, since the fastest of many short measurements is partly the luckiest."""
        ranking = space.ranking
        near = [setting for setting, time_us in ranking if setting and time_us <= (1 + FINAL_MARGIN) * ranking[0][1]]
        if not near:
            return {}
        finalists: list[Setting] = [{}, *near[:MAX_FINALISTS]]
        in_order, in_reverse = (
            [self._measure(case, setting, BATCH)[0] for setting in finalists[::direction]][::direction]
            for direction in (1, -1)
        )
        first, *others = (one + other if one and other else [] for one, other in zip(in_order, in_reverse, strict=True))
        winners = [(statistics.median(own), place) for place, own in enumerate(others) if _beats(own, first)]
        return near[min(winners)[1]] if winners else {}

    def _build(self, case: Case, setting: Setting) -> Build:
        one_shape = self._task.model_copy(update={"shapes": (case.shape,)})
        kernel = with_settings(self._kernel, self._everywhere | setting, {})
        return self._builds.take(one_shape, TaskFacts(shapes={case.name: case.facts}), kernel, self._seconds)

    def _measure(
        self, case: Case, setting: Setting, calls: int, build: Build | None = None
    ) -> tuple[list[float], list[Knob]]:
        """Makes one checked call, then the timed ones. Returns samples and knobs, or none if the setting fails."""
        try:
            candidate = self._candidate = self._candidate or self._new_candidate()
            if build and (error := build.exception()) and getattr(error, "status", None) != "crashed":
                raise error  # a launcher that crashes on fake CUDA tensors may work on real ones
            candidate.worker.allow(self._seconds)
            candidate.api.load_setting(setting=self._everywhere | setting)
            self._session.load_case([candidate], case)
            self._session.referee.stage_inputs(OWN)
            candidate.api.checked_call()
            self._session.referee.check_outputs()
            self._shapes = candidate.api.shapes()
            self._session.stage_timed_inputs(case)
            return unchecked_times_us(candidate, calls), candidate.api.knobs()
        except Fault as fault:
            if fault.status == "bad_task":
                raise
            self._session.faults.append(fault)
            is_unbuilt = self._builds.missing_tool(self._kernel, fault.code)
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
        return candidate


def _beats(samples: Sequence[float], first: Sequence[float]) -> bool:
    is_faster = bool(samples and first) and median_interval(samples).beats(median_interval(first))
    return is_faster and statistics.median(samples) < (1 - MIN_GAIN) * statistics.median(first)
