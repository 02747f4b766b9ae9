"""Lays out the charts. Coordinates are percentages, so a chart fits any width and its text keeps its size."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kernelkiln.records import Interval, ModelVerdict, Region, SwapVerdict, WorkloadProfile
from kernelkiln.runs import lineage
from kernelkiln.runs.attempt_summary import AttemptSummary
from kernelkiln.runs.leaderboard import TaskLeaderboard
from kernelkiln.runs.views.workload_report import MAX_REGIONS, after_us, swaps_by_region

MAX_POINTS, MAX_TREE_NODES, MAX_TICKS = 600, 300, 6
# A kernel this much slower than every reference line is drawn at the edge, or it would flatten the rest.
OUTLIER_RATIO = 2.5
# The plot of confidence intervals ends at this multiple of the leader's time, so that ties are visible.
INTERVAL_RANGE = 1.5
MARGIN = 0.06
ROUND_STEPS = ((1,), (1, 3), (1, 2, 5), (1, 1.5, 2, 3, 5, 7), (1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8))


class Axis(NamedTuple):
    """A logarithmic axis that maps `low` to 0 and `high` to 100."""

    low: float
    high: float

    @classmethod
    def around(cls, values: Sequence[float]) -> "Axis":
        margin = max((max(values) / min(values)) ** MARGIN, 1.005)
        return cls(min(values) / margin, max(values) * margin)

    def at(self, value: float) -> float:
        return round(100 * min(1, max(0, math.log(value / self.low) / math.log(self.high / self.low))), 2)

    @property
    def ticks(self) -> list[float]:
        """Returns as many round values as fit, or two values near the ends if the axis is too short for those."""
        powers = range(math.floor(math.log10(self.low)), math.floor(math.log10(self.high)) + 1)
        choices = [[step * 10.0**power for power in powers for step in steps] for steps in ROUND_STEPS]
        choices = [[value for value in values if self.low <= value <= self.high] for values in choices]
        found = max((values for values in choices if len(values) <= MAX_TICKS), key=len, default=None)
        if found is None:
            return choices[0][:: math.ceil(len(choices[0]) / MAX_TICKS)]
        inset = (self.high / self.low) ** 0.2
        inner_ends = (self.low * inset, self.high / inset)
        return found if len(found) > 1 else sorted({float(f"{end:.4g}") for end in inner_ends})


class ChartPoint(NamedTuple):
    summary: AttemptSummary
    x: float
    y: float | None
    """The height, or None if the attempt was not timed."""
    is_off_scale: bool


class ReferenceLine(NamedTuple):
    kind: str
    time_us: float
    y: float


class HistoryChart(NamedTuple):
    points: list[ChartPoint]
    steps: list[tuple[float, float]]
    """The corners of the line of the best time so far."""
    reference_lines: list[ReferenceLine]
    ticks: list[tuple[float, float]]
    """The time and the height of each tick on the vertical axis."""
    labelled: list[ChartPoint]
    """The points whose attempt numbers label the horizontal axis."""


def history(task: TaskLeaderboard) -> HistoryChart | None:
    """Lays out each attempt's time in order, or returns None if no attempt has passed."""
    if not ((leader := task.leader) and leader.baselines):
        return None
    attempts = list(task.entries.values())
    x_of = {attempt.id: round(100 * (index + 0.5) / len(attempts), 2) for index, attempt in enumerate(attempts)}
    new_bests: dict[int, float] = {}
    best_us = math.inf
    for attempt in attempts:
        if attempt.time_us and attempt.time_us < best_us:
            new_bests[attempt.id] = best_us = attempt.time_us
    lines = {
        "eager": leader.baselines.eager_us,
        "compile": leader.baselines.compile_us,
        "floor": leader.baselines.floor_us,
    }
    drawn = {kind: time_us for kind, time_us in lines.items() if time_us}
    limit_us = OUTLIER_RATIO * max(leader.time_us or 0, *drawn.values())
    near = (attempt.time_us for attempt in attempts if attempt.time_us and attempt.time_us <= limit_us)
    axis = Axis.around([*drawn.values(), *near])

    def height(time_us: float) -> float:
        return round(100 - axis.at(time_us), 2)

    def point(attempt: AttemptSummary) -> ChartPoint:
        y = height(attempt.time_us) if attempt.time_us else None
        return ChartPoint(attempt, x_of[attempt.id], y, (attempt.time_us or 0) > axis.high)

    half = MAX_POINTS // 2
    sample = [*task.best_first[:half], *attempts[:: math.ceil(len(attempts) / half)]]
    kept = {attempt.id for attempt in (sample if len(attempts) > MAX_POINTS else attempts)} | new_bests.keys()
    ends = [*(x_of[number] for number in new_bests), 100]
    corners = [
        (x, height(time_us))
        for time_us, both in zip(new_bests.values(), itertools.pairwise(ends), strict=True)
        for x in both
    ]
    return HistoryChart(
        points=[point(attempt) for attempt in attempts if attempt.id in kept],
        steps=corners,
        reference_lines=[ReferenceLine(kind, time_us, height(time_us)) for kind, time_us in drawn.items()],
        ticks=[(value, height(value)) for value in axis.ticks],
        labelled=list(map(point, attempts[:: math.ceil(len(attempts) / (MAX_TICKS + 1))])),
    )


def interval_axis(attempts: Iterable[AttemptSummary]) -> Axis | None:
    """Returns the axis for the intervals of ranked attempts, of which the first is the leader."""
    intervals: list[Interval] = [attempt.interval_us for attempt in attempts if attempt.interval_us]
    if not intervals:
        return None
    limit_us = INTERVAL_RANGE * intervals[0].high
    return Axis.around([end for interval in intervals for end in interval if end <= limit_us])


class RegionBars(NamedTuple):
    """A region's row in the chart of time by region. The widths are on a linear scale that all rows share."""

    region: Region
    swap: SwapVerdict | None
    after_us: float | None
    before_width: float
    after_width: float | None
    floor_x: float


def region_bars(profile: WorkloadProfile, verdict: ModelVerdict | None) -> list[RegionBars]:
    """Lays out the searched regions, and any others that are among those that could save most."""
    swaps = swaps_by_region(verdict)
    drawn = {*profile.searched, *(region.name for region in profile.regions[:MAX_REGIONS])}
    rows = [(region, after_us(swaps.get(region.name))) for region in profile.regions if region.name in drawn]
    longest_us = max((max(region.time_us, region.floor_us, after or 0) for region, after in rows), default=0)

    def width(time_us: float) -> float:
        return round(100 * time_us / longest_us, 2) if longest_us else 0

    return [
        RegionBars(
            region=region,
            swap=swaps.get(region.name),
            after_us=after,
            before_width=width(region.time_us),
            after_width=None if after is None else width(after),
            floor_x=width(region.floor_us),
        )
        for region, after in rows
    ]


class TreeNode(NamedTuple):
    summary: AttemptSummary
    column: int
    row: int
    leads_to_best: bool


def tree(task: TaskLeaderboard) -> dict[int, TreeNode]:
    """Lays out the lineage, a first child in its parent's row. A large task keeps its best and their ancestors."""
    kept: set[int] = set()
    for attempt in task.best_first:
        number: int | None = attempt.id
        while number in task.entries and number is not None and number not in kept and len(kept) < MAX_TREE_NODES:
            kept.add(number)
            number = task.entries[number].parent
    leader_ancestry = lineage.ancestry(task.leader, task.entries) if task.leader else set()
    nodes: dict[int, TreeNode] = {}
    row, last_depth = -1, 0
    for attempt, depth, _ in lineage.walk(attempt for attempt in task.entries.values() if attempt.id in kept):
        row += depth <= last_depth
        nodes[attempt.id], last_depth = TreeNode(attempt, depth, row, attempt.id in leader_ancestry), depth
    return nodes
