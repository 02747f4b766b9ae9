"""Derives other shapes from a task's declared ones: neighbours to probe, and shrunk shapes."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping

from kernelkiln.records import Case, Shape, ShapeFacts, Size

# Each size that is moved by one costs two shapes, and perhaps two more compiles.
MAX_NEIGHBOUR_SIZES = 3
# The small neighbour's sizes are odd, and more than one warp.
SMALL_SIZE = 37
# A size whose halving saves less than this is not what makes the task large.
MIN_SAVING = 0.1
MAX_TRIES = 150
# A warp's width. Kernels choose their path by what divides a size, so halving keeps that, and keeps an odd size odd.
MAX_KEPT_FACTOR = 32

SizeLocation = tuple[str, int | None]
"""A size's name, with an index if the size holds several numbers."""


def neighbours(base: Shape, sizes: Mapping[str, int]) -> Iterator[Shape]:
    """Yields a small shape, and shapes one larger and smaller. `sizes` are those that the inputs depend on."""
    if small := {name: SMALL_SIZE for name, size in sizes.items() if size > SMALL_SIZE + 1}:
        yield varied(base, small)
    for name in sorted(sizes, key=sizes.__getitem__, reverse=True)[:MAX_NEIGHBOUR_SIZES]:
        yield from (varied(base, {name: size}) for size in (sizes[name] + 1, sizes[name] - 1) if size > 0)


def varied(base: Shape, sizes: Mapping[str, Size]) -> Shape:
    changes = ", ".join(f"{name}={size}" for name, size in sizes.items())
    return Shape(name=f"{base.name} with {changes}", sizes={**base.sizes, **sizes}, weight=0, backward=base.backward)


def halve(size: int) -> int:
    factor = math.gcd(size, MAX_KEPT_FACTOR)
    return (size // 2 | 1) if size % 2 else (size // 2 // factor * factor or size // 2)


def shrink(
    start: Case,
    sizes: Mapping[str, Size],
    inspect: Callable[[Shape], Case | None],
    excess: Callable[[ShapeFacts], float],
    min_size: int,
    batch_first: bool,
) -> Case:
    """Halves `sizes`, keeping only steps at which the task runs, until `excess` is at most 1 or no step helps."""
    case, changes, failed, tries = start, dict[str, Size](), set[object](), 0
    initial, batch = dict(_numbers(sizes)), _batch(start.facts) if batch_first else None
    while excess(case.facts) > 1:
        numbers = dict(_numbers({**sizes, **changes}))
        for step in _steps(initial, numbers, min_size, batch):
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
    initial: Mapping[SizeLocation, int], current: Mapping[SizeLocation, int], min_size: int, batch: int | None
) -> Iterator[tuple[SizeLocation, ...]]:
    """Yields what to halve: the batch, then the largest. Equal sizes go together first, as a kernel may rely on it."""
    locations = [location for location, number in current.items() if min_size <= halve(number) < number]
    locations.sort(key=lambda location: (initial[location] != batch, -current[location], initial[location]))
    for _, group in itertools.groupby(locations, key=lambda location: (initial[location], current[location])):
        yield (equal := tuple(group))
        if len(equal) > 1:
            yield from ((location,) for location in equal)


def _halved(sizes: Mapping[str, Size], locations: tuple[SizeLocation, ...]) -> dict[str, Size]:
    halves = {location: halve(number) for location, number in _numbers(sizes) if location in locations}

    def new(name: str) -> Size:
        if isinstance(size := sizes[name], tuple):
            return tuple(halves.get((name, index), number) for index, number in enumerate(size))
        return halves[name, None]

    return {name: new(name) for name, _ in locations}
