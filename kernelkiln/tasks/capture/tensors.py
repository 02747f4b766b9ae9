"""Writes expressions that make a tensor's values: a pattern that they follow, or random ones like them."""

import math
import struct
from collections.abc import Mapping, Sequence

import torch

# Statistics are taken from about this many values, so that a large tensor is not copied.
MAX_SAMPLE = 2**20
# A spread or a mean that is within this share of the usual one is not written, nor one within a small sample's noise.
MIN_NOISE = 0.1
# Values count as drawn from a range if they come within this many times their mean spacing of both its ends.
MAX_GAPS = 10

SizeNames = Mapping[int, str]
Dims = Sequence[str]
"""The source of each dimension's size."""


def dims_of(tensor: torch.Tensor, names: SizeNames) -> list[str]:
    return [names.get(size, str(size)) for size in tensor.shape]


def shape(dims: Dims) -> str:
    return f"[{', '.join(dims)}]"


def number(value: object) -> str:
    text = repr(value)
    return f'float("{text}")' if text in ("inf", "-inf", "nan") else text


def element(value: object, dtype: torch.dtype) -> str:
    """Writes a tensor's element with the fewest digits that give it back."""
    if isinstance(value, float) and dtype != torch.float64 and abs(value) < torch.finfo(dtype).max:
        shorter = (float(f"{value:.{digits}g}") for digits in range(1, 10))
        value = next((own for own in shorter if struct.pack("f", own) == struct.pack("f", value)), value)
    return number(value)


def dtype_argument(tensor: torch.Tensor, default: torch.dtype = torch.float32) -> str:
    return "" if tensor.dtype == default else f", dtype={tensor.dtype}"


def cast(text: str, tensor: torch.Tensor, present: torch.dtype) -> str:
    return text if tensor.dtype == present else f"{operand(text)}.to({tensor.dtype})"


def operand(text: str) -> str:
    """Puts an expression in parentheses, unless it is one name, call or subscript."""
    depth = 0
    for character in text:
        depth += (character in "([") - (character in ")]")
        if not depth and character in " ~":
            return f"({text})"
    return text


def is_packed(tensor: torch.Tensor) -> bool:
    """Whether the dtype holds several values in a byte, so that torch can only view it as bytes."""
    return str(tensor.dtype).endswith(("x2", "x4", "x8"))


def readable(tensor: torch.Tensor) -> torch.Tensor:
    """Gives the values in a dtype that torch has comparisons and reductions for."""
    tensor = tensor.detach()
    if is_packed(tensor):
        return tensor.view(torch.uint8)
    if tensor.is_floating_point():
        return tensor.float() if tensor.element_size() == 1 else tensor
    return tensor.long() if tensor.dtype in (torch.uint16, torch.uint32, torch.uint64) else tensor


def pattern(tensor: torch.Tensor, dims: Dims) -> str | None:
    """Writes a tensor that is constant, a count from 0, or one value in a triangle. Gives None for any other."""
    if not tensor.numel():
        return _full(tensor, dims, 0)
    if is_packed(tensor) or tensor.is_complex():
        return None
    values = readable(tensor)
    if bool((values == (first := values.flatten()[0])).all()):
        return _full(tensor, dims, first.item())
    if tensor.shape[-1] == tensor.numel() > 2 and values.flatten()[:3].tolist() == [0, 1, 2]:
        count = f"torch.arange({dims[-1]}{dtype_argument(tensor, torch.int64)})"
        is_count = values.flatten().tolist() == list(range(tensor.numel()))
        return None if not is_count else count if tensor.ndim == 1 else f"{count}.view({shape(dims)})"
    return triangle(tensor, dims)


def _full(tensor: torch.Tensor, dims: Dims, value: object) -> str:
    if value in (0, 1):
        return f"torch.{'ones' if value else 'zeros'}({shape(dims)}{dtype_argument(tensor)})"
    return f"torch.full({shape(dims)}, {element(value, tensor.dtype)}, dtype={tensor.dtype})"


def triangle(tensor: torch.Tensor, dims: Dims) -> str | None:
    if tensor.ndim < 2 or min(tensor.shape[-2:]) < 2 or not tensor.numel() or readable(tensor).dtype != tensor.dtype:
        return None
    corners = tensor[(0,) * (tensor.ndim - 2)]
    for half, inside, outside in (("tril", corners[-1, 0], corners[0, -1]), ("triu", corners[0, -1], corners[-1, 0])):
        for diagonal in (0, 1, -1) if inside != 0 and outside == 0 else ():
            if torch.equal(tensor, getattr(torch.full_like(tensor, inside.item()), half)(diagonal)):
                return f"{_full(tensor, dims, inside.item())}.{half}({diagonal})"
    return None


def random_like(tensor: torch.Tensor, dims: Dims, digits: int = 2) -> str:
    """Writes random values with this tensor's range, or with its mean and spread to so many significant digits."""
    if tensor.is_complex():
        return f"torch.randn({shape(dims)}{dtype_argument(tensor)})"
    if is_packed(tensor):
        return f"torch.randint(0, 256, {shape(dims)}, dtype=torch.uint8).view({tensor.dtype})"
    if tensor.dtype == torch.bool:
        return f"torch.rand({shape(dims)}) < {float(tensor.float().mean()) if tensor.numel() else 0.5:.{digits}g}"
    if not tensor.is_floating_point():
        low, high = map(int, readable(tensor).aminmax()) if tensor.numel() else (0, 1)
        return integers(str(low), str(min(high + 1, 2**63 - 1)), tensor, dims)
    values = tensor.detach().flatten()[:: tensor.numel() // MAX_SAMPLE | 1].double()
    values = values[values.isfinite()]
    values = values[values != 0] if bool((values < 0).any()) else values  # a cache's unused part is zero
    noise = max(MIN_NOISE, 3 / math.sqrt(len(values) or 1))
    mean, spread = (float(values.mean()), float(values.std())) if len(values) > 1 else (0, 0)
    if (spread or len(values) == 1) and _may_be_uniform(values):
        text = f"torch.rand({shape(dims)})"
    elif len(values) == 1 and (value := float(values)):  # a scale, say, which keeps its sign and its magnitude
        text = _affine(f"torch.rand({shape(dims)})", value, value / 2, 1, MIN_NOISE)
    elif not spread:  # one value throughout, given for its shape alone
        text = f"torch.randn({shape(dims)})"
    elif (least := float(values.min())) >= 0:
        text = _affine(f"torch.rand({shape(dims)})", float(values.max()) - least, least, digits, MIN_NOISE)
    else:
        text = _affine(f"torch.randn({shape(dims)})", spread, mean, digits, min(noise, 0.5))
    if tensor.element_size() == 1:  # a cast to most 8-bit types gives NaN for a value that is too large
        limits = torch.finfo(tensor.dtype)
        text = f"{operand(text)}.clamp({limits.min:g}, {limits.max:g})"
    return cast(text, tensor, torch.float32)


def _may_be_uniform(values: torch.Tensor) -> bool:
    """Whether `torch.rand` may have given these values. The range of a few says little about the next."""
    (least, most), gap = map(float, values.aminmax()), MAX_GAPS / len(values)
    return 0 <= least <= gap and 1 - min(gap, 0.5) <= most < 1


def integers(low: str, end: str, tensor: torch.Tensor, dims: Dims) -> str:
    if readable(tensor).dtype != tensor.dtype:
        return cast(f"torch.randint({low}, {end}, {shape(dims)})", tensor, torch.int64)
    return f"torch.randint({low}, {end}, {shape(dims)}, dtype={tensor.dtype})"


def _affine(text: str, factor: float, offset: float, digits: int, noise: float) -> str:
    """Scales and shifts an expression, leaving out a factor or an offset that is within a sample's noise."""
    scaled = text if abs(factor - 1) < noise else f"{float(f'{factor:.{digits}g}'):g} * {text}"
    shift = f" {'-' if offset < 0 else '+'} {float(f'{abs(offset):.{digits}g}'):g}"
    return scaled if abs(offset) < noise * abs(factor) else scaled + shift
