"""Chooses the values within a task's ranges at which kernels are checked, and those at which they are timed."""

import bisect
import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from kernelkiln.evaluator.inspection.shapes import varied
from kernelkiln.records import Case, Shape, ShapeFacts, SizeRange, Task, TensorFacts

RANDOM_SAMPLES = 8
# A kernel may take another path at another size, so this many sampled sizes get other floats too.
SIZES_WITH_FLOATS = 8
# A grid's second and third dimensions hold one block fewer than this.
GRID_LIMIT = 2**16
# The counts at which a signed and an unsigned 32-bit index overflow.
INDEX_LIMITS = (2**31, 2**32)
# Where in its ranges the main shape, and each other one, is timed: from 0 at the least to 1, on a logarithmic scale.
MAIN_TIMED_PLACES, OTHER_TIMED_PLACES = (0, 0.4, 0.6, 0.8, 1), (0, 1)

Sizes = dict[str, int]


def sample_range(allowed: SizeRange, rng: random.Random) -> list[int]:
    """Samples a range: its ends, each power of two with its neighbours, and some sizes at random."""
    step = allowed.multiple_of
    powers = (2**exponent // step * step for exponent in range(allowed.max.bit_length() + 1))
    wanted = {allowed.min, allowed.max, *(power + offset for power in powers for offset in (-step, 0, step))}
    wanted |= {rng.randrange(allowed.min, allowed.max + 1, step) for _ in range(RANDOM_SAMPLES)}
    return sorted(size for size in wanted if allowed.min <= size <= allowed.max)


class RangeSampler:
    def __init__(
        self,
        task: Task,
        globals_at: Callable[[Shape], Mapping[str, Any]],
        inspect: Callable[[Shape], Case],
        rng: random.Random,
    ) -> None:
        """`globals_at` gives the top-level names of the task's file at a shape."""
        self._task, self._globals_at, self._inspect, self._rng = task, globals_at, inspect, rng
        self._per_call = [name for name, allowed in task.ranges.items() if not allowed.compile_time]

    def size_samples(self) -> list[Shape]:
        """Samples the ranges once for each set of the other sizes that the named shapes have."""
        bases: dict[object, Shape] = {}
        for shape in sorted(self._task.forward_shapes, key=lambda shape: -shape.weight) if self._task.ranges else ():
            bases.setdefault(self._task.unranged_sizes(shape), shape)
        return self._with_backward(varied(base, sizes) for base in bases.values() for sizes in self._sizes_at(base))

    def float_samples(self, size_samples: Sequence[Shape]) -> list[Shape]:
        """Gives each named shape the ends of the floats' ranges and values between, and some sampled sizes others."""
        if not (ranges := self._task.float_ranges):
            return []

        def between() -> dict[str, float]:
            logs = {name: self._rng.uniform(math.log(r.min), math.log(r.max)) for name, r in ranges.items()}
            return {name: min(max(float(f"{math.exp(logs[name]):.3g}"), r.min), r.max) for name, r in ranges.items()}

        lowest, highest = ({name: getattr(r, end) for name, r in ranges.items()} for end in ("min", "max"))
        pairs = [(base, floats) for base in self._task.forward_shapes for floats in (lowest, highest, between())]
        sampled = [shape for shape in size_samples if not shape.backward]
        pairs += [(base, highest) for base in self._rng.sample(sampled, min(len(sampled), SIZES_WITH_FLOATS))]
        return self._with_backward(_with_floats(*pair) for pair in pairs)

    def timed_sizes(self) -> list[Shape]:
        """Scales the sizes that change from call to call, all together, at each timed shape."""
        found = []
        for base in (shape for shape in self._task.timed_shapes if not shape.backward and self._per_call):
            own = self._own_sizes(base)
            for place in MAIN_TIMED_PLACES if base == self._task.main_shape else OTHER_TIMED_PLACES:
                sizes = own | {name: _size_at(self._task.ranges[name], place) for name in self._per_call}
                found += [varied(base, sizes)] if sizes != own else []
        return self._with_backward(found)

    def _sizes_at(self, base: Shape) -> Iterator[Sizes]:
        """First varies the sizes of a call at the shape's own widths, for which kernels have their fastest paths."""
        ranges, own = self._task.ranges, self._own_sizes(base)
        yield from (own | sizes for sizes in self._together(self._per_call))
        if compiled := [name for name in ranges if name not in self._per_call]:
            others = {name: sample_range(ranges[name], self._rng) for name in self._per_call}
            for sizes in self._together(compiled):
                yield own | {name: self._rng.choice(values) for name, values in others.items()} | sizes
        least, most = ({name: getattr(allowed, end) for name, allowed in ranges.items()} for end in ("min", "max"))
        yield from (least, most, *(least | {name: most[name]} for name in ranges))
        yield from self._overflows(base, least, most)

    def _together(self, names: Sequence[str]) -> Iterator[Sizes]:
        """Yields sizes among which each of these ranges has all its samples, paired at random."""
        samples = {name: sample_range(self._task.ranges[name], self._rng) for name in names}
        for values in list(samples.values())[1:]:
            self._rng.shuffle(values)
        for place in range(max(map(len, samples.values()), default=0)):
            yield {name: values[place % len(values)] for name, values in samples.items()}

    def _overflows(self, base: Shape, least: Sizes, most: Sizes) -> Iterator[Sizes]:
        """Yields the first two sizes at which a grid or a 32-bit index could overflow, for each limit in the ranges."""

        def counts(sizes: Sizes) -> dict[tuple[str, int], int]:
            return _counts(self._inspect(varied(base, sizes)).facts)

        at_least = counts(least)
        for key in (key for key, count in counts(most).items() if at_least.get(key, 0) < key[1] <= count):
            sizes = dict(most)
            for name, allowed in self._task.ranges.items():
                values = range(allowed.min, allowed.max + 1, allowed.multiple_of)

                def count_at(size: int, others: Sizes = sizes, name: str = name, key: Any = key) -> int:
                    return counts(others | {name: size}).get(key, 0)

                if count_at(allowed.min) < key[1]:
                    first = bisect.bisect_left(values, key[1], key=count_at)
                    yield from (sizes | {name: size} for size in values[first : first + 2])
                    break
                sizes[name] = allowed.min

    def _own_sizes(self, base: Shape) -> Sizes:
        values = self._globals_at(base)
        return {
            name: allowed.nearest(size if type(size := values.get(name)) is int else allowed.max)
            for name, allowed in self._task.ranges.items()
        }

    def _with_backward(self, shapes: Iterable[Shape]) -> list[Shape]:
        distinct = {repr((sorted(shape.sizes.items()), shape.floats)): shape for shape in shapes}.values()
        return [*distinct, *(shape.for_backward for shape in distinct if self._task.backward)]


def _counts(facts: ShapeFacts) -> dict[tuple[str, int], int]:
    """Gives what a kernel may count, each by its name and the limit that it must not be assumed to stay under."""
    tensors: list[TensorFacts] = [*(given.tensor for given in facts.inputs if given.tensor), *facts.outputs]
    largest = max(tensors, key=lambda tensor: math.prod(tensor.shape), default=None)
    if largest is None:
        return {}
    found = {(f"{rank} leading", GRID_LIMIT): math.prod(largest.shape[:rank]) for rank in range(1, len(largest.shape))}
    for limit in INDEX_LIMITS:
        found["elements", limit] = math.prod(largest.shape)
        found["bytes", limit] = max(tensor.span_bytes for tensor in tensors)
    return found


def _size_at(allowed: SizeRange, place: float) -> int:
    """Gives an odd number of steps between the ends, since a kernel's fastest path may need round sizes."""
    if place in (0, 1):
        return allowed.max if place else allowed.min
    steps = round(max(allowed.min, 1) ** (1 - place) * allowed.max**place / allowed.multiple_of)
    return allowed.nearest((steps | 1) * allowed.multiple_of)


def _with_floats(base: Shape, floats: dict[str, float]) -> Shape:
    values = ", ".join(f"{name}={value:g}" for name, value in floats.items())
    return Shape(name=f"{base.name} at {values}", sizes=base.sizes, weight=0, floats=floats)
