"""Finds the formulas by which a call's shapes and strides follow from a task's ranged sizes."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from kernelkiln.exporter.export_runtime import spec

MAX_FACTORS = 3
# Only these divisors are tried, since the samples lie around powers of two and would not tell 48 from 49.
DIVISORS = (2, 3, 4, 8, 16, 32, 64, 128, 256)

SizeSample = tuple[Mapping[str, int], Any]
"""A sample's ranged sizes, and its arguments: numbers in tuples, lists and tensors' shapes."""


class NoPattern(Exception):
    """The sampled shapes follow no formula in the ranged sizes from which those sizes can be read back."""


def generalise(samples: Sequence[SizeSample]) -> tuple[Any, set[str]]:
    """Finds the pattern of which all the samples are instances, and the sizes that it uses. Raises NoPattern."""
    pattern = _merged(samples)
    used = {size.names[0] for size in _formulas(pattern, with_layouts=False) if size.is_invertible}
    _check_uses_only(pattern, used)
    return pattern, used


def generalise_results(samples: Sequence[SizeSample], known: Collection[str]) -> Any:
    """Does the same for what has to follow from the `known` sizes alone."""
    pattern = _merged([({name: sizes[name] for name in sizes if name in known}, value) for sizes, value in samples])
    _check_uses_only(pattern, known)
    return pattern


def _check_uses_only(pattern: Any, known: Collection[str]) -> None:
    if any(name not in known for size in _formulas(pattern, with_layouts=True) for name in size.names):
        raise NoPattern


def _formulas(pattern: Any, with_layouts: bool) -> Iterator[spec.SizeFormula]:
    if isinstance(pattern, spec.SizeFormula):
        yield pattern
    elif isinstance(pattern, spec.TensorSpec):
        yield from _formulas((pattern.shape, pattern.strides, pattern.offset) if with_layouts else pattern.shape, False)
    elif isinstance(pattern, tuple | list):
        for part in pattern:
            yield from _formulas(part, with_layouts)


def _merged(samples: Sequence[SizeSample]) -> Any:
    sizes, values = [sizes for sizes, _ in samples], [value for _, value in samples]
    first = values[0]
    if all(repr(value) == repr(first) for value in values):
        return first
    if any(type(value) is not type(first) for value in values):
        raise NoPattern
    if isinstance(first, spec.TensorSpec) and all(value.dtype == first.dtype for value in values):
        return _merged_tensor(samples)
    if isinstance(first, tuple | list) and all(len(value) == len(first) for value in values):
        return type(first)(_merged(list(zip(sizes, parts, strict=True))) for parts in zip(*values, strict=True))
    if type(first) is int:
        for size in _guesses(samples):
            if all(size.at(at) == value for at, value in samples):
                return size
    raise NoPattern


def _merged_tensor(samples: Sequence[tuple[Mapping[str, int], spec.TensorSpec]]) -> spec.TensorSpec:
    shape = _merged([(sizes, tensor.shape) for sizes, tensor in samples])
    offset = _merged([(sizes, tensor.offset) for sizes, tensor in samples])
    # Any order describes a dimension of size 0 or 1, so the order comes from the sample with the fewest.
    largest = max((tensor for _, tensor in samples), key=lambda tensor: sum(n not in (0, 1) for n in tensor.shape))
    if all(tensor.strides is None for _, tensor in samples):
        return spec.TensorSpec(largest.dtype, shape, largest.order, None, offset)
    strides = []
    for dimension in range(len(shape)):
        telling = [pair for pair in samples if pair[1].shape[dimension] != 1 and 0 not in pair[1].shape]
        strides.append(_merged([(sizes, tensor.strides_at({})[dimension]) for sizes, tensor in telling or samples[:1]]))
    return spec.TensorSpec(largest.dtype, shape, largest.order, tuple(strides), offset)


def _guesses(points: Sequence[tuple[Mapping[str, int], int]]) -> Iterator[spec.SizeFormula]:
    for count in range(1, MAX_FACTORS + 1):
        for names in itertools.combinations_with_replacement(points[0][0], count):
            products = sorted((math.prod(sizes[name] for name in names), value) for sizes, value in points)
            (low, at_low), (high, at_high) = products[0], products[-1]
            if high > low and (factor := (at_high - at_low) // (high - low)):
                yield spec.SizeFormula(names, factor, at_low - factor * low)
            for divisor in DIVISORS:
                yield from (spec.SizeFormula(names, 1, offset, divisor) for offset in (0, divisor - 1))
