"""Reads device times out of a list of GPU activities."""

from collections.abc import Iterable
from typing import NamedTuple

from kernelkiln.evaluator.faults import Refusal

FLUSH, SPIN, CLOSE = "kernelkiln_flush", "kernelkiln_spin", "kernelkiln_close"


class Activity(NamedTuple):
    start_ns: int
    end_ns: int
    name: str


def device_times_us(activities: Iterable[Activity]) -> list[float]:
    """For each call between a flush and a close: its first activity's start to its last one's end.

    Kernels, copies and fills count, on every stream. A call whose markers the profiler dropped gives no time.
    """
    times = []
    window: list[Activity] | None = None
    for activity in sorted(activities):
        if activity.name == FLUSH:
            window = []
        elif activity.name == CLOSE:
            work = [found for found in window or [] if found.name != SPIN]
            if window and len(window) - len(work) > 1:
                raise Refusal("rejected", f"It launched a kernel named {SPIN}, which is the stopwatch's.")
            if work:
                times.append((max(found.end_ns for found in work) - work[0].start_ns) / 1000)
            window = None
        elif window is not None:
            window.append(activity)
    return times
