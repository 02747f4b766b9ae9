"""Reads device times out of a profiler's list of GPU activities, for the judge's timer and an export's benchmark."""

import math
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

MARKERS = FLUSH, SPIN, JOIN, CLOSE = "kernelkiln_flush", "kernelkiln_spin", "kernelkiln_join", "kernelkiln_close"
# Consecutive activities on one stream never seem to overlap by this much.
JOIN_SLACK_NS = 1000


class TamperedTrace(Exception):
    """The trace shows launches that would falsify the measurement."""


class Activity(NamedTuple):
    start_ns: int
    end_ns: int
    name: str


@dataclass(frozen=True)
class Sample:
    """One timed call. Its check runs again in the process that receives it from a candidate worker."""

    __pydantic_config__ = {"extra": "forbid"}

    time_us: float
    activities: int = 1
    own_share: float | None = None
    joined: bool = True
    """Whether all the call's work had ended when the caller's stream went on."""
    busy_us: float | None = None
    """`time_us` without the gaps between activities."""

    def __post_init__(self) -> None:
        if not 0 < self.time_us < math.inf:
            raise ValueError(f"A call's time must be positive and finite, not {self.time_us}.")


def read_samples(activities: Iterable[Activity], calls: int | None = None, own: Collection[str] = ()) -> list[Sample]:
    """Times each call between a FLUSH and a CLOSE marker, from its first activity's start to its last one's end.

    Kernels, copies and fills count, on every stream. A call whose markers the profiler dropped gives no sample. `own`
    names the candidate's kernels. Given the number of `calls`, it raises TamperedTrace for hidden work.
    """
    ordered = sorted(activities)
    seen = Counter(activity.name for activity in ordered)
    for marker in MARKERS:
        if calls is not None and seen[marker] > calls:
            raise TamperedTrace(f"It launched a kernel named {marker}, which is the timer's.")
    samples = []
    window: list[Activity] | None = None
    for activity in ordered:
        if activity.name == FLUSH:
            window = []
        elif activity.name == CLOSE:
            if sample := _sample(window or [], own):
                samples.append(sample)
            window = None
        elif window is not None:
            window.append(activity)
        elif activity.name in own and seen[FLUSH] == calls:
            raise TamperedTrace("It launched a kernel between calls, where no clock runs, as a thread could.")
    return samples


def _sample(window: list[Activity], own: Collection[str]) -> Sample | None:
    work = [activity for activity in window if activity.name not in MARKERS]
    busy = [activity.end_ns - activity.start_ns for activity in work]
    if not sum(busy):
        return None
    end = max(activity.end_ns for activity in work)
    return Sample(
        time_us=(end - work[0].start_ns) / 1000,
        activities=len(work),
        own_share=sum(length for activity, length in zip(work, busy, strict=True) if activity.name in own) / sum(busy),
        joined=all(end <= activity.start_ns + JOIN_SLACK_NS for activity in window if activity.name == JOIN),
        busy_us=covered_ns([activity[:2] for activity in work], work[0].start_ns, end) / 1000,
    )


def covered_ns(spans: Iterable[tuple[int, int]], start: float, end: float) -> float:
    """Gives the time between `start` and `end` that lies in at least one of the spans."""
    total = 0.0
    for first, last in sorted(span for span in spans if span[1] > start and span[0] < end):
        total += max(0, min(last, end) - max(first, start))
        start = max(start, last)
    return total
