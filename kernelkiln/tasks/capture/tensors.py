"""Writes expressions that make a tensor, with its exact values or with random ones like them."""

from collections.abc import Mapping

import torch

from kernelkiln.errors import InputError

# The most values that are written out for a tensor, since the task's text goes into every prompt.
MAX_WRITTEN_VALUES = 1024
# Integers count as indices into a size if they come within this many times their mean spacing of both its ends.
MAX_GAPS = 10

SizeNames = Mapping[int, str]


def constant(tensor: torch.Tensor, names: SizeNames) -> str | None:
    """Writes a tensor whose values are all equal as torch.full. Gives None for an empty or any other tensor."""
    if tensor.numel() and bool((tensor == (first := tensor.flatten()[0])).all()):
        return _full(tensor, _shape(tensor.shape, names), first.item())
    return None


def exact(tensor: torch.Tensor, names: SizeNames, what: str) -> str:
    tensor, shape = tensor.detach(), _shape(tensor.shape, names)
    if not tensor.numel():
        return _full(tensor, shape, 0)
    if text := constant(tensor, names) or _triangle(tensor, shape):
        return text
    if tensor.numel() > MAX_WRITTEN_VALUES:
        raise InputError(
            f"{what} holds {tensor.numel()} fixed values, and a task's text takes at most {MAX_WRITTEN_VALUES}. "
            "Make it an input, or give init_inputs so that the module's own constructor makes it."
        )
    values = ", ".join(map(number, tensor.flatten().tolist()))
    return f"torch.tensor([{values}]{_dtype(tensor, True)}).reshape({list(tensor.shape)})"


def random_like(tensor: torch.Tensor, names: SizeNames, bounds: SizeNames | None = None) -> str:
    """Writes a random tensor with this one's distribution and memory layout. Integers may index a size in `bounds`."""
    if tensor.numel() and (mask := _triangle(tensor.detach(), _shape(tensor.shape, names))):
        return mask
    order = list(tensor.dim_order()) if tensor.numel() and 0 not in tensor.stride() else list(range(tensor.ndim))
    text = _random_values(tensor.detach(), _shape([tensor.shape[dim] for dim in order], names), bounds or {})
    if tensor.is_contiguous() or order == sorted(order):
        return text
    return f"({text}).permute({[order.index(dim) for dim in range(tensor.ndim)]})"


def number(value: object) -> str:
    text = repr(value)
    return f'float("{text}")' if text in ("inf", "-inf", "nan") else text


def _full(tensor: torch.Tensor, shape: str, value: object) -> str:
    return f"torch.full({shape}, {number(value)}{_dtype(tensor, True)})"


def _triangle(tensor: torch.Tensor, shape: str) -> str | None:
    """Writes a tensor that is one value in a triangle and zero elsewhere, as a causal mask is. Otherwise gives None."""
    if "float8" in str(tensor.dtype):  # torch has no arithmetic for these dtypes
        return None
    value = tensor.flatten()[tensor.flatten().ne(0).int().argmax()].item()
    for half in ("tril", "triu") if value and tensor.ndim > 1 and min(tensor.shape[-2:]) > 1 else ():
        for diagonal in (0, 1, -1):
            if torch.equal(tensor, getattr(torch.full_like(tensor, value), half)(diagonal)):
                return f"{_full(tensor, shape, value)}.{half}({diagonal})"
    return None


def _random_values(tensor: torch.Tensor, shape: str, bounds: SizeNames) -> str:
    if tensor.dtype == torch.bool:
        return f"torch.rand({shape}) < {float(tensor.float().mean()) if tensor.numel() else 0.5:.2g}"
    if tensor.is_complex():
        return f"torch.randn({shape}{_dtype(tensor)})"
    if not tensor.is_floating_point():
        low, high = (int(end) for end in tensor.aminmax()) if tensor.numel() else (0, 1)
        for size in sorted(bounds):
            max_gap = min(MAX_GAPS / (tensor.numel() or 1), 0.5) * size
            if 0 <= low <= high < size and max(low, size - 1 - high) <= max_gap:
                return f"torch.randint(0, {bounds[size]}, {shape}{_dtype(tensor, True)})"
        return f"torch.randint({low}, {high + 1}, {shape}{_dtype(tensor, True)})"
    values = (values := tensor.double())[values.isfinite()]
    mean, spread = (float(values.mean()), float(values.std())) if len(values) > 1 else (0, 0)
    if not spread:  # torch.zeros or torch.ones, given for its shape alone
        text = f"torch.randn({shape})"
    elif (least := float(values.min())) >= 0:
        text = _affine(f"torch.rand({shape})", float(values.max()) - least, least)
    else:
        text = _affine(f"torch.randn({shape})", spread, mean)
    return text if tensor.dtype == torch.float32 else f"({text}).to({tensor.dtype})"


def _affine(text: str, factor: float, offset: float) -> str:
    """Scales and shifts an expression, leaving out a factor or an offset that is within a sample's noise."""
    scaled = text if abs(factor - 1) < 0.1 else f"{factor:.2g} * {text}"
    return scaled if abs(offset) < 0.1 * factor else f"{scaled} + {offset:.3g}"


def _shape(dims: "torch.Size | list[int]", names: SizeNames) -> str:
    return f"[{', '.join(names.get(dim, str(dim)) for dim in dims)}]"


def _dtype(tensor: torch.Tensor, always: bool = False) -> str:
    return f", dtype={tensor.dtype}" if always or tensor.dtype != torch.float32 else ""
