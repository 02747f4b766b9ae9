"""Finds the results that PyTorch leaves unspecified: the order among ties, colliding scatters and casts of NaN."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..runtime.torch_compat import TO_COPY, TorchDispatchMode, named_arguments
from . import comparison
from .tolerance import ErrorLimit

aten = torch.ops.aten
INDICES_ONLY = (aten.argmax.default, aten.argmin.default)
WITH_VALUES = (
    *(aten.topk.default, aten.sort.default, aten.sort.stable, aten.kthvalue.default),
    *(aten.max.dim, aten.min.dim, aten.median.dim),
)
FLOATING = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class IndexChoice:
    """One call of top-k, sort, argmax or the like. `indices` has as many dimensions as `scores`."""

    scores: torch.Tensor
    dim: int
    indices: torch.Tensor
    ordered: bool

    def fault(self, indices: torch.Tensor, rounded_scores: torch.Tensor) -> str | None:
        """Says why a kernel's indices are wrong, or gives None if they differ from these only among ties.

        `rounded_scores` are the scores in the task's own dtype. Scores that have been rounded may tie only nearly.
        """
        if not bool(((indices >= 0) & (indices < self.scores.shape[self.dim])).all()):
            return "has indices that are out of range or were never written"
        if bool((indices.sort(self.dim).values.diff(dim=self.dim) == 0).any()):
            return "picks the same index twice, as can happen among ties"
        kernel_scores, expected = (self.scores.gather(self.dim, picked) for picked in (indices, self.indices))
        if not self.ordered:
            kernel_scores, expected = kernel_scores.sort(self.dim).values, expected.sort(self.dim).values
        rounding = comparison.largest_error(rounded_scores, self.scores)
        limit = ErrorLimit(torch.float32).limit(rounding, 0) if rounding else 0
        is_wrong = comparison.largest_error(kernel_scores, expected) > limit
        return "picks other scores than the reference, beyond any tie" if is_wrong else None


class IndexChoices(TorchDispatchMode):
    """Records each IndexChoice that the code inside makes, and replaces the indices of those numbered in `forced`.

    With `prefers_last`, the other choices break their ties from the other end.
    """

    def __init__(self, forced: Mapping[int, torch.Tensor] | None = None, prefers_last: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.made: list[IndexChoice] = []
        self._forced, self._prefers_last = forced or {}, prefers_last

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in INDICES_ONLY and func not in WITH_VALUES:
            return result
        given = named_arguments(func, args, kwargs)
        indices = result if func in INDICES_ONLY else result[1]
        if given.get("stable") or not (args[0].ndim and indices.numel()):
            return result
        scores, dim = (args[0].flatten(), 0) if given["dim"] is None else (args[0], given["dim"] % args[0].ndim)
        shape = (*scores.shape[:dim], -1, *scores.shape[dim + 1 :])
        forced = self._forced.get(len(self.made))
        self.made.append(IndexChoice(scores.clone(), dim, indices.reshape(shape).clone(), given.get("sorted", True)))
        if forced is None and self._prefers_last:
            flipped = func(scores.flip(dim).reshape(args[0].shape), *args[1:], **(kwargs or {}))
            forced = scores.shape[dim] - 1 - (flipped if func in INDICES_ONLY else flipped[1]).reshape(shape)
        if forced is None:
            return result
        picked = forced.reshape(indices.shape).clone()
        return picked if func in INDICES_ONLY else (scores.gather(dim, forced).reshape(indices.shape), picked)


def review_choices(
    outputs: Sequence[torch.Tensor], exacts: Sequence[torch.Tensor], exact: IndexChoices, rounded: IndexChoices
) -> tuple[dict[int, torch.Tensor], dict[int, str]]:
    """Checks each output that holds indices. Gives the valid indices by choice number, and faults by output number."""
    allowed, faults = {}, {}
    for number, (choice, as_rounded) in enumerate(zip(exact.made, rounded.made, strict=False)):
        for place, (output, expected) in enumerate(zip(outputs, exacts, strict=True)):
            if not output.is_floating_point() and torch.equal(expected.long().flatten(), choice.indices.flatten()):
                indices = output.long().reshape(choice.indices.shape)
                if fault := choice.fault(indices, as_rounded.scores):
                    faults[place] = fault
                else:
                    allowed[number] = indices
    return allowed, faults


class PerturbUndefined(TorchDispatchMode):
    """Changes the values that torch leaves undefined, so that comparing with a plain run shows where they are."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (TO_COPY, aten.copy_.default):
            source = args[func is aten.copy_.default]
            if source.is_floating_point() and _is_integer(result):
                # A GPU gives 0 or an end of the type's range, and a CPU an end.
                result.masked_fill_(~source.double().isfinite().to(result.device), 1)
        elif (collided := _collisions(func, named_arguments(func, args, kwargs), result)) is not None:
            other = result + 1 if _is_integer(result) else torch.where(result.isfinite(), torch.nan, 0)
            result.copy_(torch.where(collided, other, result))
        return result


def _is_integer(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


def _collisions(func: Any, given: dict[str, Any], result: Any) -> torch.Tensor | None:
    """Marks where a scatter that does not accumulate wrote different values to one place. Any of them may win."""
    name = func.overloadpacket.__name__.strip("_")
    values = given.get("values", given.get("source", given.get("src")))
    if name not in ("index_put", "index_put_impl", "index_copy", "scatter") or not isinstance(values, torch.Tensor):
        return None
    if given.get("accumulate") or given.get("reduce") or not (_is_integer(result) or result.dtype in FLOATING):
        return None

    def summed(added: torch.Tensor) -> torch.Tensor:
        zeros = torch.zeros_like(result, dtype=torch.int64)
        if "indices" in given:
            return aten.index_put_(zeros, given["indices"], added.to(zeros.device), True)  # type: ignore[no-any-return]
        return (zeros.scatter_add_ if name == "scatter" else zeros.index_add_)(given["dim"], given["index"], added)

    hashes = _hashed(values)
    count = summed(torch.ones_like(hashes))
    return (count > 1) & (summed(hashes) != count * _hashed(result))


def _hashed(tensor: torch.Tensor) -> torch.Tensor:
    """Hashes values to integers whose sums wrap exactly. It is not linear, so a mean cannot pass for its terms."""
    pattern = tensor.double().view(torch.int64)
    folded = pattern ^ (pattern >> 32)
    return folded * folded + folded
