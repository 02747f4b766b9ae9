"""The geometry of the charts. Places across are percentages, so a chart fits any width and its text keeps its size."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kernelkiln.records import Interval
from kernelkiln.runs import lineage
from kernelkiln.runs.attempt_summary import AttemptSummary
from kernelkiln.runs.leaderboard import TaskLeaderboard

MAX_DOTS, MAX_TREE_NODES, MAX_TICKS = 600, 300, 6
# A kernel this much slower than every line is drawn at the edge, or it would flatten the rest.
OUTLIER = 2.5
# The intervals' plot ends this far above the fastest, so that ties can be seen.
INTERVAL_REACH = 1.5
MARGIN = 0.06
ROUND_STEPS = ((1,), (1, 3), (1, 2, 5), (1, 1.5, 2, 3, 5, 7), (1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8))


class Axis(NamedTuple):
    """Logarithmic, from 0 to 100."""

    low: float
    high: float

    @classmethod
    def around(cls, values: Sequence[float]) -> "Axis":
        room = max((max(values) / min(values)) ** MARGIN, 1.005)
        return cls(min(values) / room, max(values) * room)

    def at(self, value: float) -> float:
        return round(100 * min(1, max(0, math.log(value / self.low) / math.log(self.high / self.low))), 2)

    @property
    def ticks(self) -> list[float]:
        """As many round values as fit."""
        powers = range(math.floor(math.log10(self.low)), math.floor(math.log10(self.high)) + 1)
        choices = [[step * 10.0**power for power in powers for step in steps] for steps in ROUND_STEPS]
        choices = [[value for value in values if self.low <= value <= self.high] for values in choices]
        found = max((values for values in choices if len(values) <= MAX_TICKS), key=len, default=None)
        if found is None:
            return choices[0][:: math.ceil(len(choices[0]) / MAX_TICKS)]
        return found if len(found) > 1 else sorted({float(f"{end:.4g}") for end in self._inner_ends})

    @property
    def _inner_ends(self) -> tuple[float, float]:
        inset = (self.high / self.low) ** 0.2
        return self.low * inset, self.high / inset


class Dot(NamedTuple):
    entry: AttemptSummary
    x: float
    y: float | None
    """None if it has no time."""
    is_cut: bool


class ReferenceLine(NamedTuple):
    kind: str
    time_us: float
    y: float


class History(NamedTuple):
    dots: list[Dot]
    steps: list[tuple[float, float]]
    """The corners of the line of the best time so far."""
    levels: list[ReferenceLine]
    ticks: list[tuple[float, float]]
    """Each time with its height."""
    marks: list[Dot]
    """Those that are numbered on the axis."""


def history(part: TaskLeaderboard) -> History | None:
    """None until something has passed."""
    if not ((leader := part.leader) and leader.rivals):
        return None
    entries = list(part.entries.values())
    places = {entry.id: round(100 * (place + 0.5) / len(entries), 2) for place, entry in enumerate(entries)}
    records: dict[int, float] = {}
    best_us = math.inf
    for entry in entries:
        if entry.time_us and entry.time_us < best_us:
            records[entry.id] = best_us = entry.time_us
    lines = {"eager": leader.rivals.eager_us, "compile": leader.rivals.compile_us, "floor": leader.rivals.floor_us}
    drawn = {kind: time_us for kind, time_us in lines.items() if time_us}
    reach_us = OUTLIER * max(best_us, *drawn.values())
    near = (entry.time_us for entry in entries if entry.time_us and entry.time_us <= reach_us)
    scale = Axis.around([*drawn.values(), *near])

    def height(time_us: float) -> float:
        return round(100 - scale.at(time_us), 2)

    def dot(entry: AttemptSummary) -> Dot:
        return Dot(entry, places[entry.id], entry.time_us and height(entry.time_us), (entry.time_us or 0) > scale.high)

    half = MAX_DOTS // 2
    sample = [*part.best_first[:half], *entries[:: math.ceil(len(entries) / half)]] if entries[MAX_DOTS:] else entries
    kept = {entry.id for entry in sample} | records.keys()
    ends = [*(places[number] for number in records), 100]
    corners = [
        (x, height(time_us))
        for time_us, both in zip(records.values(), itertools.pairwise(ends), strict=True)
        for x in both
    ]
    return History(
        dots=[dot(entry) for entry in entries if entry.id in kept],
        steps=corners,
        levels=[ReferenceLine(kind, time_us, height(time_us)) for kind, time_us in drawn.items()],
        ticks=[(value, height(value)) for value in scale.ticks],
        marks=list(map(dot, entries[:: math.ceil(len(entries) / (MAX_TICKS + 1))])),
    )


def interval_scale(entries: Iterable[AttemptSummary]) -> Axis | None:
    intervals: list[Interval] = [entry.interval_us for entry in entries if entry.interval_us]
    if not intervals:
        return None
    reach_us = INTERVAL_REACH * min(interval.high for interval in intervals)
    return Axis.around([end for interval in intervals for end in interval if end <= reach_us])


class Knot(NamedTuple):
    entry: AttemptSummary
    column: int
    lane: int
    leads: bool
    """To the leader."""


def tree(part: TaskLeaderboard) -> dict[int, Knot]:
    """A first child stays in its parent's lane. Of a large task: the best, with what they came from."""
    kept: set[int] = set()
    for entry in part.best_first:
        number: int | None = entry.id
        while number in part.entries and number is not None and number not in kept and len(kept) < MAX_TREE_NODES:
            kept.add(number)
            number = part.entries[number].parent
    leading = lineage.ancestry(part.leader, part.entries) if part.leader else set()
    knots: dict[int, Knot] = {}
    lane, last_depth = -1, 0
    for entry, depth, _ in lineage.walk(entry for entry in part.entries.values() if entry.id in kept):
        lane += depth <= last_depth
        knots[entry.id], last_depth = Knot(entry, depth, lane, entry.id in leading), depth
    return knots
