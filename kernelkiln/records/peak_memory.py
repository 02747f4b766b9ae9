"""Defines what a run can prefer, and when two figures of peak memory differ."""

from collections.abc import Iterable
from typing import Literal

Preference = Literal["speed", "memory"]

# Peaks tie if they differ by no more than this share, or these bytes. A smaller share is not worth a slower kernel,
# and torch's allocator can give a large tensor up to 1 MiB more than it asked for.
MEMORY_TIE, MEMORY_TIE_BYTES = 0.05, 2**20


def is_leaner(peak_bytes: int | None, other_bytes: int | None) -> bool:
    """Whether the first peak is clearly below the second. A peak that was not measured counts as the highest."""
    if peak_bytes is None or other_bytes is None:
        return peak_bytes is not None
    return other_bytes - peak_bytes > max(MEMORY_TIE * peak_bytes, MEMORY_TIE_BYTES)


def highest_peak(peaks_bytes: Iterable[int | None]) -> int | None:
    """Returns the highest of the shapes' peaks, which is what must fit in a GPU, or None unless all were measured."""
    peaks = list(peaks_bytes)
    known = [peak for peak in peaks if peak is not None]
    return max(known) if known and len(known) == len(peaks) else None
