"""Runs the reference in other ways, each as valid as PyTorch's own. Nothing is demanded where they change a result."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._decomp import core_aten_decompositions
from torch.utils._python_dispatch import TorchDispatchMode

from kernelkiln.evaluator.operators import named_arguments

aten = torch.ops.aten
FLOATING = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


class Decomposed(TorchDispatchMode):
    """Runs fused operators as their parts, as torch.compile does. The two treat NaN and infinity differently."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._table = core_aten_decompositions().materialize()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in self._table and not func.is_view:
            with self:
                if (result := self._table[func](*args, **(kwargs or {}))) is not NotImplemented:
                    return result
        return func(*args, **(kwargs or {}))


class Undefined(TorchDispatchMode):
    """Changes the values that torch leaves undefined: integers cast from NaN or infinity, and colliding scatters."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (aten._to_copy.default, aten.copy_.default):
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


def _collisions(func: Any, named: dict[str, Any], result: Any) -> torch.Tensor | None:
    """Finds where a scatter that does not accumulate wrote different values to one element. Any of them may win."""
    name = func.overloadpacket.__name__.strip("_")
    values = named.get("values", named.get("source", named.get("src")))
    if name not in ("index_put", "index_put_impl", "index_copy", "scatter") or not isinstance(values, torch.Tensor):
        return None
    if named.get("accumulate") or named.get("reduce") or not (_is_integer(result) or result.dtype in FLOATING):
        return None

    def summed(added: torch.Tensor) -> torch.Tensor:
        zeros = torch.zeros_like(result, dtype=torch.int64)
        if "indices" in named:
            return aten.index_put_(zeros, named["indices"], added.to(zeros.device), True)  # type: ignore[no-any-return]
        return (zeros.scatter_add_ if name == "scatter" else zeros.index_add_)(named["dim"], named["index"], added)

    hashes = _hashed(values)
    count = summed(torch.ones_like(hashes))
    return (count > 1) & (summed(hashes) != count * _hashed(result))


def _hashed(tensor: torch.Tensor) -> torch.Tensor:
    """Hashes values to integers, whose sums are exact. The hash is not linear, so a mean cannot pass for its values."""
    pattern = tensor.double().view(torch.int64)
    folded = pattern ^ (pattern >> 32)
    return folded * folded + folded
