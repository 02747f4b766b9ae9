"""Lets a reference that uses quantised types run in a wider precision than its own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..runtime.torch_compat import SCALED_MATMULS, map_tensors, named_arguments
from .storage_types import is_wide_float


def cast_floats(module: torch.nn.Module, dtype: torch.dtype) -> torch.nn.Module:
    """Does as `module.to(dtype)`, but leaves float8 and float4 as they are."""
    map_tensors(module, lambda tensor: tensor.to(dtype) if is_wide_float(tensor.dtype) else tensor)
    return module


class WideRun(TorchFunctionMode):
    """Runs scaled matmuls in `dtype`. Reading a widened tensor's bits, which have changed, raises RuntimeError."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in SCALED_MATMULS:
            given = named_arguments(SCALED_MATMULS[0], args, kwargs)
            if is_wide_float(given["out_dtype"] or given["self"].dtype):
                return self._scaled_matmul(given)
        result = func(*args, **(kwargs or {}))
        reads_bits = func is torch.Tensor.view and args[0].dtype.itemsize != result.dtype.itemsize
        if reads_bits and self._dtype in (args[0].dtype, result.dtype):
            raise RuntimeError(f"The reference reads a tensor's bits, so it cannot run in {self._dtype}.")
        return result

    def _scaled_matmul(self, given: dict[str, Any]) -> torch.Tensor:
        a, b, scale_a, scale_b, bias = (given[name] for name in ("self", "mat2", "scale_a", "scale_b", "bias"))
        by_tensor = scale_a.numel() == scale_b.numel() == 1
        by_row_and_column = (scale_a.shape, scale_b.shape) == ((len(a), 1), (1, b.shape[1]))
        if is_wide_float(scale_a.dtype) and (by_tensor or by_row_and_column):
            product = a.to(self._dtype) @ b.to(self._dtype) * scale_a.to(self._dtype) * scale_b.to(self._dtype)
        else:  # the layout of scales by block is the hardware's
            scales = (scale.float() if is_wide_float(scale.dtype) else scale for scale in (scale_a, scale_b))
            product = SCALED_MATMULS[0](a, b, *scales, out_dtype=torch.float32).to(self._dtype)
        return product if bias is None else product + bias  # type: ignore[no-any-return]
