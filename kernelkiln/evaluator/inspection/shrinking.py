"""Halves a task's sizes until it is small enough, keeping only steps at which it still runs."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping

from kernelkiln.evaluator.correctness.extra_shapes import varied
from kernelkiln.records import Case, Shape, ShapeFacts, Size

# A size whose halving saves less than this is not what makes the task large.
MIN_SAVING = 0.1
MAX_TRIES = 150
# A warp's width. Kernels choose their path by what divides a size, so halving keeps that, and keeps an odd size odd.
MAX_KEPT_FACTOR = 32

SizeLocation = tuple[str, int | None]
"""A name, with an index if it holds several numbers."""


def halve(size: int) -> int:
    factor = math.gcd(size, MAX_KEPT_FACTOR)
    return size // 2 | 1 if size % 2 else size // 2 // factor * factor or size // 2


def shrink(
    start: Case,
    sizes: Mapping[str, Size],
    inspect: Callable[[Shape], Case | None],
    excess: Callable[[ShapeFacts], float],
    least: int,
    batch_first: bool,
) -> Case:
    """Goes on while it can, until `excess` is at most 1. `sizes` may change, and have their values at `start`."""
    case, changes, failed, tries = start, dict[str, Size](), set[object](), 0
    first, batch = dict(_numbers(sizes)), _batch(start.facts) if batch_first else None
    while excess(case.facts) > 1:
        numbers = dict(_numbers({**sizes, **changes}))
        for step in _steps(first, numbers, least, batch):
            if (key := (step, numbers[step[0]])) in failed:
                continue
            if (tries := tries + 1) > MAX_TRIES:
                return case
            tried = changes | _halved({**sizes, **changes}, step)
            smaller = inspect(varied(start.shape, tried))
            if smaller is None:
                failed.add(key)
            elif excess(smaller.facts) <= max(1, (1 - MIN_SAVING) * excess(case.facts)):
                case, changes = smaller, tried
                break
        else:
            break
    return case


def _batch(facts: ShapeFacts) -> int | None:
    return next((given.tensor.shape[0] for given in facts.inputs if given.tensor and given.tensor.shape), None)


def _numbers(sizes: Mapping[str, Size]) -> Iterator[tuple[SizeLocation, int]]:
    for name, size in sizes.items():
        if isinstance(size, tuple):
            yield from (((name, index), number) for index, number in enumerate(size) if type(number) is int)
        elif type(size) is int:
            yield (name, None), size


def _steps(
    first: Mapping[SizeLocation, int], now: Mapping[SizeLocation, int], least: int, batch: int | None
) -> Iterator[tuple[SizeLocation, ...]]:
    """The batch, then the largest. Sizes that began equal go together if they can, since a kernel may count on that."""
    places = [place for place, number in now.items() if least <= halve(number) < number]
    places.sort(key=lambda place: (first[place] != batch, -now[place], first[place]))
    for _, group in itertools.groupby(places, key=lambda place: (first[place], now[place])):
        yield (equal := tuple(group))
        if len(equal) > 1:
            yield from ((place,) for place in equal)


def _halved(sizes: Mapping[str, Size], places: tuple[SizeLocation, ...]) -> dict[str, Size]:
    halves = {place: halve(number) for place, number in _numbers(sizes) if place in places}

    def new(name: str) -> Size:
        if isinstance(size := sizes[name], tuple):
            return tuple(halves.get((name, index), number) for index, number in enumerate(size))
        return halves[name, None]

    return {name: new(name) for name, _ in places}
