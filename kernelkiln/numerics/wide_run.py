"""Lets a reference run in a wider precision than its own, where torch's operators lack that type or the memory."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from ..runtime.torch_compat import GROUPED_MATMULS, SCALED_MATMULS, map_tensors, named_arguments
from .storage_types import is_wide_float

# No fused attention takes float64, so torch holds all its scores, several times over. This many take 1 GB.
MAX_SCORES = 2**27


def cast_floats(module: torch.nn.Module, dtype: torch.dtype) -> torch.nn.Module:
    """Does as `module.to(dtype)`, but leaves float8 and float4 as they are."""
    map_tensors(module, lambda tensor: tensor.to(dtype) if is_wide_float(tensor.dtype) else tensor)
    return module


class WideRun(TorchFunctionMode):
    """Runs scaled and grouped matmuls in `dtype`, and long attention a few heads at a time.

    Reading a widened tensor's bits, which have changed, raises RuntimeError.
    """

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
        if func in GROUPED_MATMULS:
            given = named_arguments(GROUPED_MATMULS[0], args, kwargs)
            return _grouped_matmul(given["self"].to(self._dtype), given["mat2"].to(self._dtype), given["offs"])
        if func is scaled_dot_product_attention:
            return _attention_by_heads(*args, **(kwargs or {}))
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


def _grouped_matmul(a: torch.Tensor, b: torch.Tensor, ends: torch.Tensor | None) -> torch.Tensor:
    """`ends` splits the rows of a, the columns of b or the shared dimension. What lies past the last end is zeros."""
    if ends is None:
        return a @ b
    bounds = [0, *ends.tolist()]
    groups = list(itertools.starmap(slice, itertools.pairwise(bounds)))
    if a.ndim == b.ndim:
        return torch.stack([a[:, group] @ b[group] for group in groups])
    if a.ndim == 3:
        return _grouped_matmul(b.mT, a.mT, ends).mT
    products = [a[group] @ matrix for group, matrix in zip(groups, b, strict=True)]
    return torch.cat([*products, a.new_zeros(len(a) - bounds[-1], b.shape[-1])])


def _attention_by_heads(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> torch.Tensor:
    """Halves the batch, and then the heads, until the scores are few. Dropout's mask is drawn whole."""
    tensors = query, key, value, attn_mask
    is_large = query.shape[:-1].numel() * key.shape[-2] > MAX_SCORES
    for axis in range(-query.ndim, -2) if is_large and not dropout_p else ():
        sizes = [x.shape[axis] if x is not None and x.ndim >= -axis else 1 for x in tensors]
        # Grouped query heads stay with their KV head, and what is broadcast goes to both halves.
        groups = min((size for size in sizes if size > 1), default=1)
        if groups == 1 or any(size > 1 and size % groups for size in sizes):
            continue
        halves: list[Any] = [
            x.tensor_split([size // groups * (groups // 2)], axis) if x is not None and size > 1 else (x, x)
            for x, size in zip(tensors, sizes, strict=True)
        ]
        parts = [_attention_by_heads(q, k, v, m, 0.0, is_causal, **options) for q, k, v, m in zip(*halves, strict=True)]
        return torch.cat(parts, axis)
    return scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, **options)
