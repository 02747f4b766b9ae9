"""Finds the values that PyTorch leaves undefined: those of colliding scatters, and casts of NaN to integers."""

from collections.abc import Sequence
from typing import Any

import torch

from ..runtime.torch_compat import TO_COPY, TorchDispatchMode, named_arguments
from .storage_types import SIGNED_TYPES, is_quantised_float

aten = torch.ops.aten
# Flipping these changes the exponent of any float8 value, and of both float4 values in a byte.
QUANTISED_EXPONENT_BITS = 0x44


class PerturbUndefined(TorchDispatchMode):
    """Changes the values that torch leaves undefined, so that comparing with a plain run shows where they are."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._flags: list[torch.Tensor] = []

    @property
    def has_changed_values(self) -> bool:
        return any(map(bool, self._flags))

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (TO_COPY, aten.copy_.default):
            source = args[func is aten.copy_.default]
            if source.is_floating_point() and _is_integer(result):
                # A GPU gives 0 or an end of the type's range, and a CPU an end.
                is_undefined = ~source.double().isfinite().to(result.device)
                _computable(result).masked_fill_(is_undefined, 1)
                self._flags.append(is_undefined.any())
        elif (collided := _collisions(func, named_arguments(func, args, kwargs), result)) is not None:
            values = _computable(result)
            if is_quantised_float(result.dtype):
                other = values ^ QUANTISED_EXPONENT_BITS
            else:
                other = values + 1 if _is_integer(values) else torch.where(values.isfinite(), torch.nan, 0)
            values.copy_(torch.where(collided, other, values))
            self._flags.append(collided.any())
        return result


def _computable(tensor: torch.Tensor) -> torch.Tensor:
    """Views a type that has no arithmetic as integers that have."""
    return tensor.view(
        torch.uint8 if is_quantised_float(tensor.dtype) else SIGNED_TYPES.get(tensor.dtype, tensor.dtype)
    )


def _is_integer(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


def _collisions(func: Any, given: dict[str, Any], result: Any) -> torch.Tensor | None:
    """Marks where a scatter that does not accumulate wrote different values to one place. Any of them may win."""
    name = func.overloadpacket.__name__.strip("_")
    values = given.get("values", given.get("source", given.get("src")))
    if name not in ("index_put", "index_put_impl", "index_copy", "scatter") or not isinstance(values, torch.Tensor):
        return None
    if given.get("accumulate") or given.get("reduce") or not (_is_integer(result) or result.is_floating_point()):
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
    pattern = _computable(tensor).double().view(torch.int64)
    folded = pattern ^ (pattern >> 32)
    return folded * folded + folded
