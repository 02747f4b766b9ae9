"""Finds the choices that a reference makes: the order among ties, and where a cumulative sum crosses a threshold.

A right kernel may choose otherwise, and all that follows from a choice then differs too. So a run of the reference can
be made to repeat another run's choices, or be steered to other valid ones.
"""

import functools
import itertools
import math
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..runtime.torch_compat import TorchDispatchMode, named_arguments, tree_leaves
from . import comparison

aten = torch.ops.aten
INDICES_ONLY = (aten.argmax.default, aten.argmin.default)
EXTREMES = (*INDICES_ONLY, aten.max.dim, aten.min.dim)
SELECTIONS = (*EXTREMES, aten.topk.default, aten.sort.default, aten.sort.stable, aten.kthvalue.default, aten.median.dim)
COMPARISONS = (aten.lt, aten.le, aten.gt, aten.ge, aten.searchsorted, aten.bucketize)
# A highest or lowest score of this size or more stands for a mask, and says nothing of the others' scale.
MASK_SIZE = 1e4


@dataclass(frozen=True)
class Choice:
    """The values that one operator chose by, as a matrix with a line for each slice along `dim` of `shape`."""

    values: torch.Tensor
    shape: torch.Size
    dim: int

    def as_lines(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """Reshapes a result so that its rows line up with these lines, or gives None if its shape does not."""
        count, others = len(self.values), [axis for axis in range(len(self.shape)) if axis != self.dim]
        if not tensor.numel():
            return None
        if tensor.ndim == len(self.shape) and all(tensor.shape[axis] == self.shape[axis] for axis in others):
            return _lines(tensor, self.dim)
        leading = itertools.accumulate(tensor.shape, operator.mul, initial=1)
        is_last = math.prod(self.shape[self.dim + 1 :]) == 1
        return tensor.reshape(count, -1) if tensor.numel() == count or (is_last and count in leading) else None

    def from_lines(self, lines: torch.Tensor) -> torch.Tensor:
        return lines.reshape(*self.shape[: self.dim], *self.shape[self.dim + 1 :], -1).movedim(-1, self.dim)

    @functools.cached_property
    def scale(self) -> float:
        values = self.values.double().nan_to_num(0, 0, 0)
        is_mask = ((values == values.min()) | (values == values.max())) & (values.abs() >= MASK_SIZE)
        return comparison.root_mean_square(values.masked_fill_(is_mask, 0))


@dataclass(frozen=True)
class Threshold(Choice):
    """One comparison of cumulative sums, such as the cut of top-p or the search for a uniform draw."""

    result: torch.Tensor


@dataclass(frozen=True)
class IndexChoice(Choice):
    """One call of top-k, sort, argmax or the like. Its `indices` are those from place `start` in the sorted order."""

    indices: torch.Tensor
    descending: bool
    start: int
    ordered: bool
    stable: bool

    def faults(self, indices: torch.Tensor, width: float) -> dict[str, torch.Tensor]:
        """Marks the lines of `indices` that have each fault. Scores within the scaled error `width` count as tied."""
        inside = indices.clamp(0, self.values.shape[1] - 1)
        times = torch.zeros_like(self.values, dtype=torch.int32)
        times.scatter_add_(1, inside, torch.ones_like(inside, dtype=torch.int32))
        scores, expected = (self.values.gather(1, picked) for picked in (inside, self.indices))
        if not self.ordered:
            scores, expected = scores.sort().values, expected.sort().values
        is_other = comparison.errors_of(scores, expected, self.scale) > width
        found = {
            "has indices that are out of range or were never written": inside != indices,
            "picks the same index twice, as can happen among ties": times > 1,
            "picks other scores than the reference, beyond any tie": is_other,
        }
        if self.stable:
            resorted = inside.gather(1, scores.sort(descending=self.descending, stable=True).indices)
            found["changes the order of equal scores in a stable sort"] = resorted != self.indices
        return {fault: places.any(1) for fault, places in found.items()}

    def is_valid(self, indices: torch.Tensor, width: float) -> torch.Tensor:
        return ~torch.stack(list(self.faults(indices, width).values())).any(0)

    def order_by(self, scores: torch.Tensor, priority: torch.Tensor) -> torch.Tensor:
        """Sorts whole lines of `scores` as this call does, with the highest priority first among ties."""
        first = priority.argsort(dim=1, descending=True, stable=True)
        return first.gather(1, scores.gather(1, first).argsort(dim=1, descending=self.descending, stable=True))

    def order_with(self, scores: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        """Sorts whole lines of `scores`, and breaks ties as in `indices`."""
        places = torch.arange(indices.shape[1], 0, -1, device=indices.device).expand_as(indices)
        return self.order_by(scores, torch.zeros_like(scores, dtype=torch.int64).scatter_(1, indices, places))

    def selected(self, order: torch.Tensor) -> torch.Tensor:
        return order[:, self.start : self.start + self.indices.shape[1]]


def _lines(tensor: torch.Tensor, dim: int) -> torch.Tensor:
    return tensor.movedim(dim, -1).reshape(-1, tensor.shape[dim])


class ChoiceMode(TorchDispatchMode):
    """Numbers the choices that the code inside makes, and changes none. Subclasses record or change them."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.count = 0
        self.used: set[int] = set()
        """The numbers of the selections whose indices some operator read."""
        self._indices: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
        self._masks: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._sums: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._summed_dims: dict[torch.Size, int] = {}

    def select(self, number: int, choice: IndexChoice) -> torch.Tensor | None:
        """Gives the indices to use in place of the operator's own, if any."""
        return None

    def compare(self, number: int, choice: Threshold, compare: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        """Gives the comparison's result. `compare` makes it again with other lines of sums."""
        return choice.result

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        tensors = [value for value in tree_leaves((args, kwargs)) if _has_storage(value)]
        storages = [tensor.untyped_storage() for tensor in tensors]
        self.used.update(self._indices[storage] for storage in storages if storage in self._indices)
        result = func(*args, **(kwargs or {}))
        if func in SELECTIONS and args[0].ndim and not self._is_search(func, args[0]):
            result = self._selection(func, named_arguments(func, args, kwargs), result)
        elif func.overloadpacket in COMPARISONS and (sums := [tensor for tensor in tensors if self._is_sum(tensor)]):
            result = self._threshold(func, args, kwargs or {}, sums[0], result)
        elif func.overloadpacket in (aten.cumsum, aten.cumsum_) and _are_weights(args[0]):
            self._summed_dims[result.shape] = named_arguments(func, args, kwargs)["dim"] % result.ndim
            self._sums.add(result.untyped_storage())
        self._follow(tensors, [new for new in tree_leaves(result) if _has_storage(new)])
        return result

    def _follow(self, given: list[torch.Tensor], made: list[torch.Tensor]) -> None:
        """Notes which new tensors were computed from cumulative sums, and which from nothing but masks."""
        from_sums = any(tensor.untyped_storage() in self._sums for tensor in given)
        from_masks = [self._is_mask(tensor) for tensor in given if tensor.ndim]
        for tensor in made:
            if from_sums and tensor.is_floating_point():
                self._sums.add(tensor.untyped_storage())
            if from_masks and all(from_masks):
                self._masks.add(tensor.untyped_storage())
            else:
                self._masks.discard(tensor.untyped_storage())

    def _is_mask(self, tensor: torch.Tensor) -> bool:
        return tensor.dtype == torch.bool or tensor.untyped_storage() in self._masks

    def _is_sum(self, tensor: torch.Tensor) -> bool:
        return tensor.shape in self._summed_dims and tensor.untyped_storage() in self._sums

    def _is_search(self, func: Any, scores: torch.Tensor) -> bool:
        """Whether this looks for the first true value, as `(cdf > u).int().argmax()` does. No other one is right."""
        return func in EXTREMES and (self._is_mask(scores) or self._is_sum(scores))

    def _selection(self, func: Any, given: dict[str, Any], result: Any) -> Any:
        own, scores = result if func in INDICES_ONLY else result[1], given["self"]
        if not own.numel():
            return result
        scores, dim = (scores.flatten(), 0) if given["dim"] is None else (scores, given["dim"] % scores.ndim)
        indices = _lines(own.reshape(*scores.shape[:dim], -1, *scores.shape[dim + 1 :]), dim)
        descending = func in (aten.argmax.default, aten.max.dim) or bool(
            given.get("largest") or given.get("descending")
        )
        start = {aten.kthvalue.default: given.get("k", 1) - 1, aten.median.dim: (scores.shape[dim] - 1) // 2}.get(
            func, 0
        )
        ordered, stable = given.get("sorted", True), bool(given.get("stable"))
        choice = IndexChoice(_lines(scores, dim), scores.shape, dim, indices, descending, start, ordered, stable)
        number, self.count = self.count, self.count + 1
        if (other := self.select(number, choice)) is not None:
            if func not in INDICES_ONLY:
                result[0].copy_(choice.from_lines(choice.values.gather(1, other)).reshape(own.shape))
            own.copy_(choice.from_lines(other).reshape(own.shape))
        self._indices[own.untyped_storage()] = number
        return result

    def _threshold(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], sums: torch.Tensor, result: torch.Tensor
    ) -> torch.Tensor:
        dim = self._summed_dims[sums.shape]
        choice, number, self.count = Threshold(_lines(sums, dim), sums.shape, dim, result), self.count, self.count + 1

        def compare(lines: torch.Tensor) -> torch.Tensor:
            other = choice.from_lines(lines).contiguous()
            return func(*(other if value is sums else value for value in args), **kwargs)  # type: ignore[no-any-return]

        return result.copy_(self.compare(number, choice, compare))


def _are_weights(terms: torch.Tensor) -> bool:
    return terms.is_floating_point() and bool(terms.ndim and terms.numel()) and not bool((terms < 0).any())


def _has_storage(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested


def counterpart(made: Mapping[int, Choice], number: int, choice: Choice) -> Any:
    """Gives another run's choice of this number, if it is the same kind of call."""
    other = made.get(number)
    if isinstance(other, IndexChoice) and isinstance(choice, IndexChoice):
        return other if (other.shape, other.indices.shape) == (choice.shape, choice.indices.shape) else None
    return other if type(other) is type(choice) and other is not None and other.shape == choice.shape else None
