"""Finds how a task's shapes follow its ranged sizes, from the samples that the judge checked."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kernelkiln.exporter.export_runtime.spec import Size, Tensor, tells_its_size

MAX_FACTORS = 3
# The samples lie around powers of two, and would not tell 48 from 49.
DIVISORS = (2, 3, 4, 8, 16, 32, 64, 128, 256)

Sample = tuple[Mapping[str, int], Any]
"""The ranged sizes, and numbers in tuples, lists and tensors' shapes."""


class NoPattern(Exception):
    pass


def generalise(samples: Sequence[Sample]) -> tuple[Any, set[str]]:
    """What all the samples are instances of, and the sizes that it depends on. Raises NoPattern."""
    found: list[Size] = []

    def merged(values: Sequence[Any]) -> Any:
        first = values[0]
        if all(repr(value) == repr(first) for value in values):
            return first
        if any(type(value) is not type(first) for value in values):
            raise NoPattern
        if isinstance(first, Tensor) and all(value.dtype == first.dtype for value in values):
            # Where a side is one or none, any order describes it.
            largest = max(values, key=lambda value: sum(side > 1 for side in value.shape))
            return Tensor(first.dtype, merged([value.shape for value in values]), largest.order)
        if isinstance(first, tuple | list) and all(len(value) == len(first) for value in values):
            return type(first)(map(merged, zip(*values, strict=True)))
        if type(first) is int:
            points = [(sizes, value) for (sizes, _), value in zip(samples, values, strict=True)]
            for size in _guesses(points):
                if all(size.at(sizes) == value for sizes, value in points):
                    found.append(size)
                    return size
        raise NoPattern

    pattern = merged([value for _, value in samples])
    used = {name for size in found for name in size.names}
    if used != {size.names[0] for size in found if tells_its_size(size)}:
        raise NoPattern
    return pattern, used


def _guesses(points: Sequence[tuple[Mapping[str, int], int]]) -> Iterator[Size]:
    for count in range(1, MAX_FACTORS + 1):
        for names in itertools.combinations_with_replacement(points[0][0], count):
            products = sorted((math.prod(sizes[name] for name in names), value) for sizes, value in points)
            (low, at_low), (high, at_high) = products[0], products[-1]
            if high > low and (factor := (at_high - at_low) // (high - low)):
                yield Size(names, factor, at_low - factor * low)
            yield from (Size(names, 1, offset, divisor) for divisor in DIVISORS for offset in (0, divisor - 1))
