"""Reads device times out of a list of GPU activities."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

from kernelkiln.records import Positive, Record

MARKERS = FLUSH, SPIN, JOIN, CLOSE = "kernelkiln_flush", "kernelkiln_spin", "kernelkiln_join", "kernelkiln_close"
# Neighbours on one stream never seem to overlap by this much.
JOIN_SLACK_NS = 1000


class TamperedTrace(Exception):
    """The trace shows launches that would falsify the measurement."""


class Activity(NamedTuple):
    start_ns: int
    end_ns: int
    name: str


class Sample(Record):
    time_us: Positive
    activities: int = 1
    own_share: float | None = None
    joined: bool = True
    """Whether all its work had ended when the caller's stream went on."""


def read_samples(activities: Iterable[Activity], calls: int, own: Collection[str]) -> list[Sample]:
    """For each call between a flush and a close: its first activity's start to its last one's end.

    Kernels, copies and fills count, on every stream. A call whose markers the profiler dropped gives no sample.
    """
    ordered = sorted(activities)
    seen = Counter(activity.name for activity in ordered)
    for marker in MARKERS:
        if seen[marker] > calls:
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
    )
