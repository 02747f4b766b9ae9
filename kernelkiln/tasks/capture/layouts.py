"""Writes a tensor's strides in terms of its sizes, so that a transpose, a slice or an expand stays one at any size."""

import ast
import itertools
from collections.abc import Callable, Sequence

import torch

from kernelkiln.runtime.strides import distinct
from kernelkiln.tasks.capture.tensors import Dims, operand, shape

STRIDED = '''\
def strided(values, strides):
    """The same values, with these strides in memory."""
    return values.new_empty_strided(values.shape, strides).copy_(values)'''


def with_layout(tensor: torch.Tensor, dims: Dims, values: Callable[[torch.Tensor, Dims], str]) -> str:
    """Writes a tensor with this one's strides at any sizes. `values` writes a contiguous one like the one it gets."""
    if tensor.numel() and (own := distinct(tensor)).shape != tensor.shape:
        own_dims = [text if a == b else "1" for text, a, b in zip(dims, own.shape, tensor.shape, strict=True)]
        return f"{operand(with_layout(own, own_dims, values))}.expand({shape(dims)})"
    text = values(tensor, dims)
    if overlaps(tensor):
        return text
    # A stride along a dimension that is always 1 has no effect.
    order = sorted(
        (dim for dim in range(tensor.ndim) if dims[dim] != "1" and tensor.stride(dim)),
        key=lambda dim: (-tensor.stride()[dim], tensor.shape[dim] == 1, dim),
    )
    strides, step, inner = ["1"] * tensor.ndim, "1", 1
    for dim, outer in zip(order[::-1], [*order[::-1][1:], None], strict=False):
        if dim == order[-1] and tensor.shape[dim] > 1:
            step, inner = str(tensor.stride(dim)), tensor.stride(dim)
        strides[dim] = step
        if outer is not None:
            step, inner = _outer_stride(tensor, dim, outer, dims, step, inner)
    dense = [_product([dims[later] for later in order if later > dim][::-1]) for dim in order]
    if not tensor.numel() or [strides[dim] for dim in order] == dense:
        return text
    for dim in reversed(range(tensor.ndim)):
        if dim not in order:
            strides[dim] = _product([strides[dim + 1], dims[dim + 1]]) if dim + 1 < tensor.ndim else "1"
    return f"strided({text}, {shape(strides)})"


def overlaps(tensor: torch.Tensor) -> bool:
    """Whether a dimension steps within another, as the windows of `unfold` do. Such an input is drawn contiguous."""
    spans = sorted((stride, size) for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1)
    return any(outer <= stride * (size - 1) for (stride, size), (outer, _) in itertools.pairwise(spans) if stride)


def _outer_stride(tensor: torch.Tensor, dim: int, outer: int, dims: Dims, step: str, inner: int) -> tuple[str, int]:
    """Writes the stride of `outer` from that of `dim`, the next within it, so that a gap stays when sizes change."""
    size, stride = tensor.shape[dim], tensor.stride(outer)
    rows, rest = divmod(stride, inner)
    if rows < size and tensor.shape[outer] == 1:
        return _product([step, dims[dim]]), inner * size
    if rest or rows < size:
        return f"{_product([step, dims[dim]])} + {stride - inner * size}".replace("+ -", "- "), stride
    if rows == size or dims[dim].isdigit():
        return _product([step, dims[dim] if rows == size else str(rows)]), stride
    is_chunk = size > 1 and not rows % size
    return _product(
        [step, str(rows // size), dims[dim]] if is_chunk else [step, f"{dims[dim]} + {rows - size}"]
    ), stride


def _product(factors: Sequence[str]) -> str:
    """Multiplies sizes, with the numbers among them first, so that equal products have equal texts."""
    parts = [part for text in factors for part in _factors(text)]
    count = 1
    for part in filter(str.isdigit, parts):
        count *= int(part)
    names = [part for part in parts if not part.isdigit()]
    return " * ".join([str(count), *names] if count != 1 or not names else names)


def _factors(text: str) -> list[str]:
    tree = ast.parse(text, mode="eval").body
    if isinstance(tree, ast.BinOp) and isinstance(tree.op, ast.Mult):
        return [*_factors(ast.unparse(tree.left)), *_factors(ast.unparse(tree.right))]
    return [f"({ast.unparse(tree)})" if isinstance(tree, ast.BinOp) else ast.unparse(tree)]
