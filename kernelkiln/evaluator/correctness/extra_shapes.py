"""The shapes that a kernel is tried on beside the declared ones."""

import random
from collections.abc import Iterator, Mapping

from kernelkiln.records import Shape, Size, SizeRange, Task

RANDOM_SAMPLES = 8
# Each costs two shapes, and perhaps two more compiles.
MAX_NUDGED_SIZES = 3
# Odd, and more than one warp.
SMALL_SIZE = 37


def sample_range(allowed: SizeRange, chance: random.Random) -> list[int]:
    """The ends, each power of two with its neighbours, and some at random."""
    step = allowed.multiple_of
    powers = (2**exponent // step * step for exponent in range(allowed.max.bit_length() + 1))
    wanted = {allowed.min, allowed.max, *(power + nudge for power in powers for nudge in (-step, 0, step))}
    wanted |= {_any_of(allowed, chance) for _ in range(RANDOM_SAMPLES)}
    return sorted(size for size in wanted if allowed.min <= size <= allowed.max)


def shapes_in_range(task: Task, chance: random.Random) -> list[Shape]:
    """Each range is swept at each declared shape, while any other range takes random values."""
    found: dict[object, Shape] = {}
    for base in {_others(shape, task): shape for shape in task.forward_shapes}.values():
        for sizes in _sweep(task.ranges, chance):
            shape = varied(base, sizes)
            found[_others(shape, None)] = shape
    return [*found.values(), *(shape.for_backward for shape in found.values() if task.backward)]


def neighbours(base: Shape, sizes: Mapping[str, int]) -> Iterator[Shape]:
    """`sizes` are those that the inputs depend on, with their values at `base`."""
    if small := {name: SMALL_SIZE for name, size in sizes.items() if size > SMALL_SIZE + 1}:
        yield varied(base, small)
    for name in sorted(sizes, key=sizes.__getitem__, reverse=True)[:MAX_NUDGED_SIZES]:
        yield from (varied(base, {name: size}) for size in (sizes[name] + 1, sizes[name] - 1) if size > 0)


def _sweep(ranges: Mapping[str, SizeRange], chance: random.Random) -> Iterator[dict[str, int]]:
    for name, allowed in ranges.items():
        for size in sample_range(allowed, chance):
            yield {other: _any_of(ranges[other], chance) for other in ranges} | {name: size}
    for end in ("min", "max") if ranges else ():
        yield {name: getattr(allowed, end) for name, allowed in ranges.items()}


def _any_of(allowed: SizeRange, chance: random.Random) -> int:
    return chance.randrange(allowed.min, allowed.max + 1, allowed.multiple_of)


def _others(shape: Shape, task: Task | None) -> frozenset[tuple[str, Size]]:
    return frozenset(item for item in shape.sizes.items() if not (task and item[0] in task.ranges))


def varied(base: Shape, sizes: Mapping[str, Size]) -> Shape:
    changes = ", ".join(f"{name}={size}" for name, size in sizes.items())
    return Shape(name=f"{base.name} with {changes}", sizes={**base.sizes, **sizes}, weight=0, backward=base.backward)
