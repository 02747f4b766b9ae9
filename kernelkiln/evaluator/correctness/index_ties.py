"""Ties in top-k, sort and argmax: any choice among equal scores is right, and the reference then follows it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kernelkiln.evaluator.operators import named_arguments
from kernelkiln.numerics import comparison
from kernelkiln.numerics.tolerance import Allowance

aten = torch.ops.aten
INDICES_ONLY = (aten.argmax.default, aten.argmin.default)
WITH_VALUES = (
    *(aten.topk.default, aten.sort.default, aten.sort.stable, aten.kthvalue.default),
    *(aten.max.dim, aten.min.dim, aten.median.dim),
)


@dataclass(frozen=True)
class IndexChoice:
    scores: torch.Tensor
    dim: int
    indices: torch.Tensor
    """With as many dimensions as the scores."""
    ordered: bool

    def fault(self, indices: torch.Tensor, rounded_scores: torch.Tensor) -> str | None:
        """`rounded_scores` are those in the task's own type. Scores that have been rounded may tie only nearly."""
        if not bool(((indices >= 0) & (indices < self.scores.shape[self.dim])).all()):
            return "has indices that are out of range or were never written"
        if bool((indices.sort(self.dim).values.diff(dim=self.dim) == 0).any()):
            return "picks the same index twice, as can happen among ties"
        theirs, ours = (self.scores.gather(self.dim, picked) for picked in (indices, self.indices))
        if not self.ordered:
            theirs, ours = theirs.sort(self.dim).values, ours.sort(self.dim).values
        rounding = comparison.largest_error(rounded_scores, self.scores)
        limit = Allowance(torch.float32).limit(rounding, 0) if rounding else 0
        return (
            "picks other scores than the reference, beyond any tie"
            if comparison.largest_error(theirs, ours) > limit
            else None
        )


class IndexChoices(TorchDispatchMode):
    """Notes each selection that the code inside makes. `forced` replaces the indices of some, by their number.

    With `prefers_last`, the others break their ties from the other end.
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
    """Of selections whose indices are an output: the kernel's own by selection, or else their fault by output."""
    allowed, faults = {}, {}
    for number, (choice, as_rounded) in enumerate(zip(exact.made, rounded.made, strict=False)):
        for place, (output, expected) in enumerate(zip(outputs, exacts, strict=True)):
            if not output.is_floating_point() and torch.equal(expected.long().flatten(), choice.indices.flatten()):
                theirs = output.long().reshape(choice.indices.shape)
                if fault := choice.fault(theirs, as_rounded.scores):
                    faults[place] = fault
                else:
                    allowed[number] = theirs
    return allowed, faults
