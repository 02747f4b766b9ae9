"""Finds what a reference computes and then masks out: the elements and arithmetic whose gradient is exactly zero."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from kernelkiln.evaluator.inspection.costs import MatmulCounter
from kernelkiln.evaluator.timing.accesses import sector_share
from kernelkiln.evaluator.timing.data_flow import is_additive_mask, tensors_in
from kernelkiln.runtime.gradients import by_autograd

# Integers have no gradient, and in the narrow floats a small one would round to zero. bfloat16 has float32's range.
NARROW_TYPES = ("int8", "uint8", "float16", "float8")


class Relevance(NamedTuple):
    elements: dict[str, torch.Tensor]
    """For each tensor that has a gradient, where that is not zero."""
    share_of_flops: float


def is_narrow(tensor: torch.Tensor) -> bool:
    return str(tensor.dtype).removeprefix("torch.").startswith(NARROW_TYPES)


def find_relevance(
    call: Callable[[], object], tensors: Mapping[str, torch.Tensor], written: Collection[str], widens: bool
) -> Relevance:
    """Differentiates a call with respect to its `tensors`, which are of no use afterwards.

    With `widens`, narrow tensors become bfloat16 first. It raises whatever the reference or autograd raises.
    """
    leaves: dict[str, torch.Tensor] = {}
    with torch.enable_grad():
        for name, tensor in tensors.items():
            if widens and is_narrow(tensor):
                tensor.data = tensor.data.to(torch.bfloat16)
            if tensor.is_floating_point():
                leaves[name] = _leaf_behind(tensor) if name in written else tensor.requires_grad_()
        with MatmulCounter() as counter, _MatmulShares(counter) as matmuls:
            returned = call()
    given = {tensor.untyped_storage() for tensor in tensors.values()}
    results = [result for result in tensors_in(returned) if result.untyped_storage() not in given]
    seeds = [_random_like(result) for result in results]
    for name in leaves.keys() & written:  # what a call leaves as it was is no result
        results.append(tensors[name])
        seeds.append(_random_like(tensors[name]).masked_fill_(tensors[name] == leaves[name], 0))
    gradients = by_autograd(results, seeds, list(leaves.values()))
    elements = {name: found != 0 for name, found in zip(leaves, gradients, strict=True) if found is not None}
    needed = sum(matmul.flops * matmul.share for matmul in matmuls.found)
    return Relevance(elements, needed / counter.flops if counter.flops else 1)


def _leaf_behind(tensor: torch.Tensor) -> torch.Tensor:
    """Makes a tensor the copy of a new leaf, since autograd refuses a write to a leaf."""
    leaf = tensor.detach().clone().requires_grad_()
    tensor.requires_grad_(False).copy_(leaf)
    return leaf


def _random_like(tensor: torch.Tensor) -> torch.Tensor:
    """Draws a gradient. One of all ones would vanish at a softmax or a norm."""
    return torch.randn(tensor.shape, device=tensor.device).to(tensor.dtype)


@dataclass
class _Matmul:
    flops: int
    share: float = 1

    def limit_by(self, values: torch.Tensor) -> None:
        """Lowers the share to that of an operand, or of the result's gradient, which is not zero or masked."""
        counted = values == 0 if is_additive_mask(values) else values != 0
        self.share = min(self.share, sector_share(counted, values.dtype.itemsize))


class _MatmulShares(TorchFunctionMode):
    """Lists the functions that do matmuls. It also keeps autograd on in a reference that turns it off."""

    def __init__(self, counter: MatmulCounter) -> None:
        super().__init__()
        self._counter, self.found = counter, list[_Matmul]()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        before = self._counter.flops
        with torch.enable_grad():
            result = func(*args, **(kwargs or {}))
        if flops := self._counter.flops - before:
            self.found.append(matmul := _Matmul(flops))
            # The first argument of addmm and its like is only added, and may well be zero.
            for operand in tensors_in(args["add" in getattr(func, "__name__", "") :], kwargs):
                if operand.ndim > 1:
                    matmul.limit_by(operand.detach())
            if isinstance(result, torch.Tensor) and result.requires_grad:
                result.register_hook(matmul.limit_by)
        return result
