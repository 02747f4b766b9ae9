"""Makes an output's view of an input, and finds written tensors that share memory with others."""

import collections
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from kernelkiln.exporter.export_runtime.spec import TensorSpec, evaluated
from kernelkiln.runtime.strides import element_span

OVERLAP = "a tensor that it writes shares memory with another of the call's tensors"


def view_of(base: torch.Tensor, output: TensorSpec, sizes: Mapping[str, int], is_traced: bool) -> torch.Tensor:
    """Views a tensor that has the verified layout. A traced graph gets slices, which compilers follow best."""
    shape, strides = evaluated(output.shape, sizes), output.strides_at(sizes)
    (offset,), dtype = evaluated([output.offset], sizes), getattr(torch, output.dtype)
    if dtype != base.dtype:
        span = element_span(base)
        base = base.view(dtype) if dtype.itemsize == base.dtype.itemsize else base.as_strided([span], [1]).view(dtype)
    if is_traced and (sliced := by_slices(base, shape, strides, offset)) is not None:
        return sliced
    return base.as_strided(shape, strides, base.storage_offset() + offset)


def by_slices(base: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> torch.Tensor | None:
    """Does as `as_strided` with views of the usual kinds, or gives None where those cannot."""
    for dimension in reversed(range(base.ndim)):
        if base.shape[dimension] == 1 or base.stride(dimension) == 0:
            base = base.select(dimension, 0)
    base = base.permute(sorted(range(base.ndim), key=base.stride().__getitem__, reverse=True))
    wanted = sorted((i for i in range(len(shape)) if shape[i] > 1 and strides[i] > 0), key=lambda i: -strides[i])
    runs: list[tuple[int, int]] = []  # the extent and the stride of each run of dimensions without a gap
    for size, stride in zip(base.shape, base.stride(), strict=True):
        runs.append((runs.pop()[0] if runs and runs[-1][1] == size * stride else size * stride, stride))
    sizes, index, waiting = [], list[int | slice](), list(wanted)
    for extent, stride in runs:
        cuts = [i for i in waiting if stride <= strides[i] < extent]
        waiting = [i for i in waiting if i not in cuts]
        steps = [(strides[i], shape[i]) for i in cuts]
        for step, length in steps if steps and steps[-1][0] == stride else [*steps, (stride, None)]:
            start, offset = offset // step, offset % step
            if extent % step != 0 or step % stride != 0 or start + (length or 1) > extent // step:
                return None
            sizes.append(extent // step)
            index.append(start if length is None else slice(start, start + length))
            extent = step
    if waiting or offset != 0:
        return None
    view = base.view(sizes)[tuple(index)].permute([wanted.index(i) for i in sorted(wanted)])
    return view.view([shape[i] if i in wanted else 1 for i in range(len(shape))]).expand(list(shape))


class OverlapCheck:
    """Finds, for tensors of fixed layouts, whether a written one may share a byte with another."""

    def __init__(self, tensors: Sequence[torch.Tensor], written: Collection[int]) -> None:
        self._written = set(written)
        self._items = [tensor.dtype.itemsize for tensor in tensors]
        self._steps = [
            [(size, stride * item) for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
            for tensor, item in zip(tensors, self._items, strict=True)
        ]
        self._spans = [self._extent(index) if tensor.numel() != 0 else 0 for index, tensor in enumerate(tensors)]
        self._apart: Sequence[int] = ()

    def finds_overlap(self, addresses: Sequence[int]) -> bool:
        if addresses == self._apart:
            return False
        spans, written, reaching = self._spans, self._written, list[int]()
        for index in sorted(range(len(addresses)), key=addresses.__getitem__):
            if spans[index] != 0:
                reaching = [other for other in reaching if addresses[other] + spans[other] > addresses[index]]
                for other in reaching:
                    distance = addresses[index] - addresses[other]
                    if (index in written or other in written) and not self._interleave(other, index, distance):
                        return True
                reaching.append(index)
        self._apart = addresses
        return False

    def _interleave(self, first: int, second: int, distance: int) -> bool:
        """Whether each tensor keeps to its own part of every row, for some length of row, as `x.chunk(2, -1)` do."""
        for _, period in itertools.chain(self._steps[first], self._steps[second]):
            if period > 0 and self._extent(first, period) <= distance % period <= period - self._extent(second, period):
                return True
        return False

    def _extent(self, index: int, period: int | None = None) -> int:
        """Gives the bytes that a tensor spans, leaving out the dimensions whose strides are multiples of `period`."""
        steps = (step for step in self._steps[index] if period is None or step[1] % period != 0)
        return self._items[index] + sum((size - 1) * stride for size, stride in steps)


def overlap_when_traced(tensors: Sequence[torch.Tensor], written: Collection[int]) -> bool:
    """Does the same for tensors that have no address, by their storages and offsets."""
    storages, sharers = [tensor.untyped_storage() for tensor in tensors], collections.defaultdict(list)
    for index, storage in enumerate(storages):
        sharers[id(storage)].append(index)
    for indices in sharers.values():
        if len(indices) > 1 and (places := [place for place, index in enumerate(indices) if index in written]):
            group = [tensors[index] for index in indices]
            offsets: list[Any] = [tensor.storage_offset() * tensor.dtype.itemsize for tensor in group]
            if OverlapCheck(group, places).finds_overlap(offsets):
                return True
    return False
