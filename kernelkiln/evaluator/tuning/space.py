"""Which settings to time next. All are tried if they fit the allowance, and otherwise those near the fastest."""

import ast
import collections
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Annotated

from pydantic import AfterValidator, Field

from kernelkiln.evaluator.tuning.launcher import Setting
from kernelkiln.records import Record

MAX_KNOBS, MAX_VALUES, MAX_CHARACTERS = 64, 64, 200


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
    """False if it is read outside `forward`, where no shape is known."""


def nearest_first(knobs_under: Callable[[Setting], Iterable[Knob]]) -> Iterator[Setting]:
    """Every setting once, those with fewest changes first. It is for when nothing can be timed."""
    waiting: collections.deque[Setting] = collections.deque([{}])
    seen: set[frozenset[tuple[str, str]]] = set()
    while waiting:
        knobs = [knob for knob in knobs_under(waiting[0]) if knob.name not in waiting[0]]
        yield (setting := waiting.popleft())
        for turn in _turns({knob.name: knob.values[1:] for knob in knobs}):
            if (key := frozenset((setting | turn).items())) not in seen:
                seen.add(key)
                waiting.append(setting | turn)


def _turns(values: Mapping[str, Iterable[str]]) -> Iterator[Setting]:
    """Every knob is turned once before any is turned twice."""
    rows = ([{name: value} for value in own] for name, own in values.items())
    return (turn for column in itertools.zip_longest(*rows) for turn in column if turn)


class Space:
    """A setting holds only the values that differ from the first. Some knobs appear only under others."""

    def __init__(self, allowance: int) -> None:
        self.knobs: dict[str, Knob] = {}
        self._allowance = allowance
        self._times: dict[frozenset[tuple[str, str]], float] = {}

    @property
    def tried(self) -> int:
        return len(self._times)

    @property
    def ranking(self) -> list[tuple[Setting, float]]:
        """Those that worked, fastest first."""
        timed = ((dict(sorted(key)), time_us) for key, time_us in self._times.items() if time_us < math.inf)
        return sorted(timed, key=lambda found: found[1])

    def note(self, setting: Setting, time_us: float, knobs: Iterable[Knob] = ()) -> None:
        """The time is infinite for one that failed."""
        self._times[frozenset(setting.items())] = time_us
        for knob in knobs:
            if knob.name not in self.knobs or not knob.by_shape:
                self.knobs[knob.name] = knob

    def next_round(self) -> list[Setting]:
        """Empty when the search is over."""
        left = self._allowance - self.tried
        if left <= 0 or not self.ranking:
            return []
        if math.prod(len(knob.values) for knob in self.knobs.values()) <= self._allowance:
            return self._new(self._everything(), left)
        if combined := self._new([self._best_of_each()], 1):
            return combined
        for setting, _ in self.ranking:
            # One is held back, for the combination of what this round finds.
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
        return (setting | turn for turn in _turns({name: knob.values for name, knob in self.knobs.items()}))

    def _new(self, settings: Iterable[Setting], most: int) -> list[Setting]:
        changes = (
            frozenset((name, value) for name, value in setting.items() if value != self.knobs[name].values[0])
            for setting in settings
        )
        return [dict(sorted(key)) for key in dict.fromkeys(changes) if key not in self._times][:most]
