"""Infers ranges for a task that declares none: for the sizes that no weight depends on, and for its epsilons."""

import bisect
import math
import re
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import NamedTuple

import torch

from kernelkiln.evaluator.float_parameters import float_arguments
from kernelkiln.evaluator.inspection.shapes import varied
from kernelkiln.records import Case, FloatRange, Shape, ShapeFacts, SizeRange, Task
from kernelkiln.tasks.model_sizes import read_by_the_model

# Each open size multiplies the memory at the ranges' ends, and adds work for whoever writes the kernel.
MAX_OPEN_SIZES = 4
MAX_STEP = 256
# The ranges' upper ends double in turn, while judging them all at once needs under this share of the GPU's memory:
# the first share for the first doubling, and the second for up to MORE_DOUBLINGS of the sizes that change by call.
FIRST_MEMORY_SHARE, LATER_MEMORY_SHARE, MORE_DOUBLINGS = 1 / 4, 1 / 64, 7
EPSILON_NAME = re.compile(r"(^|_)eps(ilon)?$")
# BERT's layer norm has the first, and TensorFlow's batch norm the second.
LEAST_EPSILON, GREATEST_EPSILON = 1e-12, 1e-3

Guards = Callable[[Case, Case, tuple[int, int]], Callable[[int], bool]]


class _OpenSize(NamedTuple):
    name: str
    value: int
    step: int
    places: list[tuple[int, int, int]]
    """Each dimension that it sets: the input's position, the dimension's, and the input's rank."""
    is_allowed: Callable[[int], bool]

    @property
    def is_width(self) -> bool:
        """Whether it is only ever the last dimension, and not that of the first input alone, as a flat tensor's is."""
        return all(at == rank - 1 for _, at, rank in self.places) and any(rank > 1 for *_, rank in self.places)


class RangeInference:
    def __init__(self, task: Task, main: Case, inspect: Callable[[Shape], Case | None], guards: Guards) -> None:
        """`inspect` gives None at a shape where the task does not run."""
        self._task, self._inspect, self._guards = task, inspect, guards
        self._main = inspect(main.shape.model_copy(update={"backward": False})) or main
        self._opened: list[_OpenSize] = []

    def ranges(self, sizes: Mapping[str, int], memory_bytes: int) -> dict[str, SizeRange]:
        """Gives ranges for those of the main shape's `sizes` that can be open, the outermost dimension's first."""
        free = (self._open(*item) for item in sizes.items() if item[0] not in read_by_the_model(self._task))
        found = sorted(filter(None, free), key=lambda size: min((at, given) for given, at, _ in size.places))
        found = self._opened = found[:MAX_OPEN_SIZES]
        # The width of integers is a sequence's length, and so is that of a task's only open size.
        inputs = self._main.facts.inputs
        widths = {size.name for size in found[1:] if size.is_width}
        widths &= {size.name for size in found if any("float" in str(inputs[at].tensor) for at, *_ in size.places)}
        most = self._upper_ends(found, widths, memory_bytes)
        least = {size.name: size.value for size in found}
        for size in found:
            least[size.name] = self._least(size, least, most)
        ranges = {
            size.name: SizeRange(
                min=least[size.name], max=most[size.name], multiple_of=size.step, compile_time=size.name in widths
            )
            for size in found
        }
        return {name: allowed for name, allowed in ranges.items() if allowed.min < allowed.max}

    def _open(self, name: str, value: int) -> _OpenSize | None:
        """Finds the least step by which a size can change, if that changes the inputs' shapes and nothing else."""
        steps = [step for step in range(1, min(value, MAX_STEP) + 1) if value % step == 0]
        tried = [(step, value + sign * step) for step in steps for sign in (1, -1) if value + sign * step > 0]
        is_allowed = None
        for step, size in tried:
            if (other := self._inspect(varied(self._main.shape, {name: size}))) is None:
                continue
            if _fixed_part(other.facts) != _fixed_part(self._main.facts):
                return None
            if not (places := _changed_dimensions(self._main.facts, other.facts)):
                continue
            is_allowed = is_allowed or self._guards(self._main, other, (value, size))
            if is_allowed(size):
                return _OpenSize(name, value, step, places, is_allowed)
        return None

    def _facts_at(self, sizes: Mapping[str, int]) -> ShapeFacts | None:
        case = self._inspect(varied(self._main.shape, sizes))
        if not case or _fixed_part(case.facts) != _fixed_part(self._main.facts):
            return None
        # A slice such as `randperm(capacity)[:tokens]` stops following its size, which meta tensors may not notice.
        for size in self._opened:
            for given, at, _ in size.places:
                before, now = (_dimension(facts, given, at) for facts in (self._main.facts, case.facts))
                if before == size.value and now != sizes.get(size.name, size.value):
                    return None
        return case.facts

    def _least(self, size: _OpenSize, least: dict[str, int], most: dict[str, int]) -> int:
        """Finds the lower end. It must suit each other size's upper one, as a cache's capacity must hold the tokens."""

        def runs(value: int) -> bool:
            facts = size.is_allowed(value) and self._facts_at({size.name: value})
            return bool(facts and all(math.prod(output.shape) for output in facts.outputs))

        def suits_the_others(value: int) -> bool:
            corners = (least | {name: end, size.name: value} for name, end in most.items() if name != size.name)
            return all(map(self._facts_at, corners))

        values = range(size.step, size.value + 1, size.step)
        for holds in (runs, suits_the_others):
            if not holds(values[0]):
                values = values[min(bisect.bisect_left(values, True, key=holds), len(values) - 1) :]
        return values[0]

    def _upper_ends(self, found: list[_OpenSize], widths: set[str], memory_bytes: int) -> dict[str, int]:
        most = {size.name: size.value for size in found}
        copies = 2 if self._task.backward else 1

        def grow(size: _OpenSize, target: int, share: float) -> None:
            """Raises one end to `target` if that fits in memory, or as far as the reference allows."""

            def fails(value: int) -> bool:
                corners = ({size.name: value}, most | {size.name: value})
                return not (size.is_allowed(value) and all(map(self._facts_at, corners)))

            values = range(most[size.name], target + 1, size.step)
            end = values[max(0, bisect.bisect_left(values, True, key=fails) - 1)] if fails(values[-1]) else values[-1]
            facts = self._facts_at(most | {size.name: end})
            if facts and copies * facts.judging_bytes <= share * memory_bytes:
                most[size.name] = end

        for size in found:
            named = [value for shape in self._task.shapes if type(value := shape.sizes.get(size.name)) is int]
            grow(size, 2 * size.value, FIRST_MEMORY_SHARE)
            grow(size, max([most[size.name], *named]), FIRST_MEMORY_SHARE)
        for size in [size for size in found if size.name not in widths] * MORE_DOUBLINGS:
            grow(size, 2 * most[size.name], LATER_MEMORY_SHARE)
        return most


def _fixed_part(facts: ShapeFacts) -> object:
    """Gives all that an open size must leave as it is."""
    inputs = [(given.name, given.literal, given.tensor and len(given.tensor.shape)) for given in facts.inputs]
    return facts.constructor_arguments, facts.state, facts.structure, inputs, len(facts.outputs), list(facts.writes)


def _dimension(facts: ShapeFacts, given: int, at: int) -> int | None:
    return tensor.shape[at] if (tensor := facts.inputs[given].tensor) else None


def _changed_dimensions(first: ShapeFacts, second: ShapeFacts) -> list[tuple[int, int, int]]:
    return [
        (given, at, len(a.tensor.shape))
        for given, (a, b) in enumerate(zip(first.inputs, second.inputs, strict=True))
        if a.tensor and b.tensor
        for at, (one, other) in enumerate(zip(a.tensor.shape, b.tensor.shape, strict=True))
        if one != other
    ]


def epsilon_ranges(module: ModuleType, device: torch.device) -> dict[str, FloatRange]:
    with device:
        floats = float_arguments(module)
    return {
        name: FloatRange(min=min(value, LEAST_EPSILON), max=max(value, GREATEST_EPSILON))
        for name, value in floats.items()
        if EPSILON_NAME.search(name) and 0 < value < math.inf
    }
