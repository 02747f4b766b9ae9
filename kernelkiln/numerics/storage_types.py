"""Handles the dtypes that torch can store but barely compute with: float8, packed float4, and uint16 to uint64."""

import torch

from .tolerance import QUANTISED_AS

FLOAT4_PAIR = torch.float4_e2m1fn_x2
# The values of E2M1's first eight codes. The other eight are their negatives.
FLOAT4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
FLOAT4_EPS, FLOAT4_TINY = 0.5, 1.0
SIGNED_TYPES = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def is_quantised_float(dtype: torch.dtype) -> bool:
    """Whether this is a float8 type or a pair of float4."""
    return dtype.is_floating_point and dtype.itemsize == 1


def is_wide_float(dtype: torch.dtype) -> bool:
    """Whether this is a floating-point type of 16 bits or more. Only these may be cast without changing a task."""
    return dtype.is_floating_point and dtype.itemsize > 1


def decoded(tensor: torch.Tensor) -> torch.Tensor:
    """Gives the same values in a dtype that has arithmetic. Pairs of float4 double the last size; uint64 wraps."""
    if tensor.dtype == FLOAT4_PAIR:
        codes = torch.atleast_1d(tensor.view(torch.uint8))
        table = torch.tensor(FLOAT4_VALUES, dtype=QUANTISED_AS, device=tensor.device)
        return torch.cat([table, -table])[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).int()]
    if is_quantised_float(tensor.dtype):
        return tensor.to(QUANTISED_AS)
    if signed := SIGNED_TYPES.get(tensor.dtype):
        wide = tensor.view(signed).long()
        return wide if signed == torch.int64 else wide & (256**signed.itemsize - 1)
    return tensor


def to_float8(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Casts, and saturates finite values, which torch's cast does only for some types and releases."""
    limits = torch.finfo(dtype)
    return torch.where(values.isfinite(), values.clamp(limits.min, limits.max), values).to(dtype)


def spacing(dtype: torch.dtype) -> tuple[float, float]:
    """Gives a quantised type's distance from 1 to the next value, and its smallest normal value."""
    return (FLOAT4_EPS, FLOAT4_TINY) if dtype == FLOAT4_PAIR else (torch.finfo(dtype).eps, torch.finfo(dtype).tiny)


def snapped(values: torch.Tensor, exact: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Replaces each decoded value by the exact one, if `dtype` is quantised and the two are neighbours in it."""
    if not is_quantised_float(dtype):
        return values
    (eps, tiny), got, expected = spacing(dtype), values.float(), exact.float()
    # The next value is between a half and the whole of this away, and the one after is further.
    reach = torch.minimum(got.abs(), expected.abs()).clamp_(min=tiny).mul_(eps)
    return torch.where((got - expected).abs_() <= reach, exact.to(values.dtype), values)
