"""Source that makes a tensor: with its very values, or with others like them."""

from collections.abc import Mapping

import torch

from kernelkiln.errors import InputError

# The task's text goes into every prompt.
MAX_WRITTEN_VALUES = 1024
# Indices drawn below a size leave gaps at its ends, each seldom more than this many times their usual distance.
MAX_GAPS = 10

SizeNames = Mapping[int, str]


def constant(tensor: torch.Tensor, names: SizeNames) -> str | None:
    """If it has values, and they are all the same."""
    if tensor.numel() and bool((tensor == (first := tensor.flatten()[0])).all()):
        return _full(tensor, _shape(tensor.shape, names), first.item())
    return None


def exactly(tensor: torch.Tensor, names: SizeNames, what: str) -> str:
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


def like(tensor: torch.Tensor, names: SizeNames, bounds: SizeNames | None = None) -> str:
    """Random, with its range or its mean and spread, and with its order in memory. Indices may run up to `bounds`."""
    if tensor.numel() and (mask := _triangle(tensor.detach(), _shape(tensor.shape, names))):
        return mask
    order = list(tensor.dim_order()) if tensor.numel() and 0 not in tensor.stride() else list(range(tensor.ndim))
    text = _drawn(tensor.detach(), _shape([tensor.shape[side] for side in order], names), bounds or {})
    if tensor.is_contiguous() or order == sorted(order):
        return text
    return f"({text}).permute({[order.index(side) for side in range(tensor.ndim)]})"


def number(value: object) -> str:
    text = repr(value)
    return f'float("{text}")' if text in ("inf", "-inf", "nan") else text


def _full(tensor: torch.Tensor, shape: str, value: object) -> str:
    return f"torch.full({shape}, {number(value)}{_dtype(tensor, True)})"


def _triangle(tensor: torch.Tensor, shape: str) -> str | None:
    """As a causal mask is."""
    if "float8" in str(tensor.dtype):  # which has no arithmetic
        return None
    value = tensor.flatten()[tensor.flatten().ne(0).int().argmax()].item()
    for side in ("tril", "triu") if value and tensor.ndim > 1 and min(tensor.shape[-2:]) > 1 else ():
        for diagonal in (0, 1, -1):
            if torch.equal(tensor, getattr(torch.full_like(tensor, value), side)(diagonal)):
                return f"{_full(tensor, shape, value)}.{side}({diagonal})"
    return None


def _drawn(tensor: torch.Tensor, shape: str, bounds: SizeNames) -> str:
    if tensor.dtype == torch.bool:
        return f"torch.rand({shape}) < {float(tensor.float().mean()) if tensor.numel() else 0.5:.2g}"
    if tensor.is_complex():
        return f"torch.randn({shape}{_dtype(tensor)})"
    if not tensor.is_floating_point():
        low, high = (int(end) for end in tensor.aminmax()) if tensor.numel() else (0, 1)
        for size in sorted(bounds):
            if (
                0 <= low <= high < size
                and max(low, size - 1 - high) <= min(MAX_GAPS / (tensor.numel() or 1), 0.5) * size
            ):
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
    """Leaves out what is within a sample's noise."""
    scaled = text if abs(factor - 1) < 0.1 else f"{factor:.2g} * {text}"
    return scaled if abs(offset) < 0.1 * factor else f"{scaled} + {offset:.3g}"


def _shape(sides: "torch.Size | list[int]", names: SizeNames) -> str:
    return f"[{', '.join(names.get(side, str(side)) for side in sides)}]"


def _dtype(tensor: torch.Tensor, always: bool = False) -> str:
    return f", dtype={tensor.dtype}" if always or tensor.dtype != torch.float32 else ""
