"""Writes random inputs that keep an example's structure: masks, positions, offsets, permutations and indices."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from kernelkiln.tasks.capture import tensors
from kernelkiln.tasks.capture.tensors import MAX_GAPS, Dims, cast, operand, shape

# Integers count as sorted, or as distinct, if random ones would be so with at most this probability.
MAX_CHANCE = 0.01
# An additive mask has 0 for a kept position, and this or less for a masked one.
MAX_MASKED = -1e4

OFFSETS = '''\
def offsets(count, total):
    """Random ascending offsets from 0 to total."""
    inner = torch.randint(0, total + 1, [count - 2]).sort().values
    return torch.cat([inner.new_zeros(1), inner, inner.new_full([1], total)])'''

# The judge steers integer draws to their ends, so it always checks the rare case, and nearly never times it.
RARELY = '''\
def rarely(unusual, otherwise):
    """The second is what the model usually passes. A kernel must also be right for the first."""
    return torch.where(torch.randint(0, 10**6, []) == 0, unusual, otherwise)'''


class Bound(NamedTuple):
    """The end of the range that integers lie in, as a number and as source."""

    value: int
    text: str
    start: int = 0
    """1 for lengths, unless an example has a length of 0."""


class Hints(NamedTuple):
    """What is known of an integer input beyond its values."""

    sizes: Mapping[int, str]
    """The named sizes of the floating-point inputs, which it may index or count."""
    indexes: Bound | None
    stores: bool
    """Whether values are stored at these indices, so that a repeated one would have no defined result."""
    least_maximum: int
    """The least of its maxima over the examples."""
    can_grow: bool = False
    """Whether larger values than the example's are safe, since nothing in the call is indexed."""


def is_additive_mask(tensor: torch.Tensor) -> bool:
    if not tensor.numel() or not tensor.is_floating_point() or tensor.element_size() == 1:
        return False
    return bool(tensor.min() <= MAX_MASKED and ((tensor == 0) | (tensor == tensor.min())).all())


def is_distribution(tensor: torch.Tensor) -> bool:
    """Whether each row holds probabilities."""
    if not tensor.ndim or tensor.shape[-1] < 2 or not tensor.is_floating_point() or tensor.element_size() == 1:
        return False
    slack = 4 * max(torch.finfo(tensor.dtype).eps, torch.finfo(torch.float32).eps * tensor.shape[-1] ** 0.5)
    return bool(tensor.numel() and tensor.min() >= 0 and (tensor.float().sum(-1) - 1).abs().max() <= slack)


def drawn_like(tensor: torch.Tensor, dims: Dims, hints: Hints) -> str:
    usual = _with_structure(tensor, dims, hints)
    unusual = _without_structure(tensor, dims, usual, bool(hints.indexes))
    return f"rarely({unusual}, otherwise={usual})" if unusual else usual


def _without_structure(sample: torch.Tensor, dims: Dims, usual: str, is_index: bool) -> str | None:
    """Writes a mask or positions with no pattern, since a later call may be padded where the examples were not."""
    if "torch.rand(" in usual and "torch.arange(" not in usual:  # it has none already
        return None
    kept = f"torch.rand({shape(dims)}) < 0.7"
    if is_additive_mask(sample):
        zeros = f"torch.zeros({shape(dims)}{tensors.dtype_argument(sample)})"
        return f"{zeros}.masked_fill(~({kept}), {tensors.number(sample.min().item())})"
    if sample.is_floating_point():
        return tensors.random_like(sample, dims) if tensors.triangle(sample, dims) else None
    if sample.is_complex() or tensors.is_packed(sample) or not sample.ndim or not sample.numel():
        return None
    if sample.dtype == torch.bool or (
        not is_index and sample.ndim > 1 and set(tensors.readable(sample).unique().tolist()) <= {0, 1}
    ):
        return cast(kept, sample, torch.bool)
    return f"{operand(usual)}.flip(-1)" if "torch.arange(" in usual and dims[-1] != "1" else None


def _with_structure(tensor: torch.Tensor, dims: Dims, hints: Hints) -> str:
    if not tensor.numel() or tensor.is_complex() or tensors.is_packed(tensor):
        return tensors.random_like(tensor, dims)
    if tensor.dtype == torch.bool:
        return _mask(tensor, dims)
    if is_additive_mask(tensor):
        zeros = f"torch.zeros({shape(dims)}{tensors.dtype_argument(tensor)})"
        return f"{zeros}.masked_fill(~{operand(_mask(tensor == 0, dims))}, {tensors.number(tensor.min().item())})"
    if is_distribution(tensor):
        return cast(f"torch.randn({shape(dims)}).softmax(-1)", tensor, torch.float32)
    if triangle := tensors.triangle(tensor, dims):
        return triangle
    if _is_initial_state(tensor):
        return cast(f"torch.rand({shape(dims)}) + 0.5", tensor, torch.float32)
    return tensors.random_like(tensor, dims) if tensor.is_floating_point() else _integers(tensor, dims, hints)


def _is_initial_state(tensor: torch.Tensor) -> bool:
    """Whether a tensor is as `zeros` or `ones` made it. It may be a variance or a step, and so must stay positive."""
    if not tensor.is_floating_point():
        return False
    least, most = map(float, tensors.readable(tensor).aminmax())
    return least == most and least in (0, 1)


def _mask(mask: torch.Tensor, dims: Dims) -> str:
    """Writes a causal mask as it is, a padding mask with random lengths, and any other at random."""
    if bool(mask.all()) or not bool(mask.any()):
        return f"torch.{'ones' if mask.any() else 'zeros'}({shape(dims)}, dtype=torch.bool)"
    if triangle := tensors.triangle(mask, dims):
        return triangle
    columns = f"torch.arange({dims[-1]})"
    for sign, kept in (("", mask), ("~", ~mask)):
        for is_flipped in (False, True):
            rows = kept.flip(-1) if is_flipped else kept
            lengths = rows.sum(-1, keepdim=True)
            if not torch.equal(rows, torch.arange(mask.shape[-1], device=mask.device) < lengths) or not lengths.min():
                continue
            if not is_flipped and (ends := _causal_ends(lengths, mask.shape[-1], dims)):
                text = f"({columns} < {ends}).expand({shape(dims)}).contiguous()"
            else:
                own = [own if _varies(lengths, dim) or not dim else "1" for dim, own in enumerate(dims[:-1])]
                text = f"({columns} < torch.randint(1, {dims[-1]} + 1, {shape([*own, '1'])}))"
                text += "" if own == list(dims[:-1]) else f".expand({shape(dims)}).contiguous()"
            return sign + text + (".flip(-1)" if is_flipped else "")
    if mask.ndim > 1 and min(mask.shape[-2:]) > 1 and not mask.triu(mask.shape[-1] - mask.shape[-2] + 1).any():
        causal = f"({columns} <= torch.arange({dims[-2]})[:, None] + {_difference(dims[-1], dims[-2])})"
        return f"{causal} & ({columns} < torch.randint(1, {dims[-1]} + 1, {shape([*dims[:-2], '1', '1'])}))"
    return tensors.random_like(mask, dims)


def _difference(total: str, part: str) -> str:
    terms = total.split(" + ")
    if part not in terms:
        return f"{total} - {operand(part)}"
    terms.remove(part)
    return " + ".join(terms) or "0"


def _varies(values: torch.Tensor, dim: int) -> bool:
    return not bool((values == values.narrow(dim, 0, 1)).all())


def _causal_ends(lengths: torch.Tensor, columns: int, dims: Dims) -> str | None:
    """Writes the length of each row, if each is one longer than the row before."""
    if lengths.ndim < 2 or (rows := lengths.shape[-2]) < 2:
        return None
    first = int(lengths.flatten()[0])
    if not bool((lengths == first + torch.arange(rows, device=lengths.device)[:, None]).all()):
        return None
    start = f"{_difference(dims[-1], dims[-2])} + 1" if first + rows - 1 == columns else str(first)
    return f"torch.arange({dims[-2]})[:, None] + {start.removeprefix('0 + ')}"


def _integers(tensor: torch.Tensor, dims: Dims, hints: Hints) -> str:
    values = tensors.readable(tensor)
    if tensor.element_size() == 1 and not hints.indexes and int(values.max()) > 1:  # quantised or packed
        return tensors.random_like(tensor, dims)
    values = values.long()
    low, high = map(int, values.aminmax())
    if low < 0 <= high and len(kept := values[values != low]) and kept.min() >= 0 and low in (-1, -100):
        padded = float((values == low).float().mean())
        inner = _plain(kept, dims, hints)
        return cast(f"{inner}.masked_fill(torch.rand({shape(dims)}) < {padded:.2g}, {low})", tensor, torch.int64)
    if (low, high) == (0, 1) and tensor.ndim > 1 and not hints.indexes:
        return cast(_mask(values.bool(), dims), tensor, torch.bool)
    if low >= 0 and (text := _structured(values, dims, hints)):
        return cast(text, tensor, torch.int64)
    return _plain(tensor, dims, hints)


def _plain(tensor: torch.Tensor, dims: Dims, hints: Hints) -> str:
    low, high = map(int, tensors.readable(tensor).aminmax())
    if low >= 0 and (bound := _bound(low, high, tensor.numel(), hints)):
        return tensors.integers(str(bound.start), bound.text, tensor, dims)
    if high in hints.sizes and 0 <= low < high and low <= max(1, MAX_GAPS * high / tensor.numel()):  # lengths
        return tensors.integers(str(min(low, 1)), f"{hints.sizes[high]} + 1", tensor, dims)
    return tensors.random_like(tensor, dims)


def _bound(low: int, high: int, count: int, hints: Hints) -> Bound | None:
    if hints.indexes:
        return hints.indexes
    for size in sorted(hints.sizes):
        if high < size and low != high and max(low, size - 1 - high) <= min(MAX_GAPS / count, 0.5) * size:
            return Bound(size, hints.sizes[size])
    return None


def _structured(values: torch.Tensor, dims: Dims, hints: Hints) -> str | None:
    low, high = map(int, values.aminmax())
    if not values.ndim:  # a counter, such as a cache's length, which has room up to the example's value
        end = hints.indexes.text if hints.indexes else hints.least_maximum + 1
        return f"torch.randint({hints.indexes.start if hints.indexes else min(hints.least_maximum, 1)}, {end}, [])"
    steps, length = values.diff(), values.shape[-1]
    if values.ndim == 1 and length > 2 and not low and bool((steps >= 0).all()) and high in hints.sizes:
        return f"offsets({dims[0]}, {hints.sizes[high]})"
    is_length = bool(hints.indexes and hints.indexes.start)
    counts_up = bool((steps == 1).all()) and (length > 1 or (not dims[-1].isdigit() and values.ndim + hints.stores > 1))
    if counts_up and not is_length:
        return _positions(values, dims, hints)
    is_permutation = high + 1 in (length, values.numel()) and not hints.indexes
    bound = (not is_permutation and _bound(low, high, values.numel(), hints)) or Bound(high + 1, str(high + 1))
    is_ascending = low != high and bool((steps >= 0).all())
    if (
        is_ascending
        and not hints.stores
        and len(steps.unique()) > 1
        and math.factorial(min(length, 9)) > 1 / MAX_CHANCE
    ):
        return f"torch.randint({bound.start}, {bound.text}, {shape(dims)}).sort().values"
    if is_length:
        return None
    if len(values.unique()) == values.numel() and (hints.stores or _is_rare(1, values.numel(), bound.value)):
        count = " * ".join(map(operand, dims))
        is_whole = values.numel() == bound.value and not hints.indexes
        text = f"torch.randperm({count})" if is_whole else f"torch.randperm({bound.text})[: {count}]"
        return text if values.ndim == 1 else f"{text}.view({shape(dims)})"
    rows_are_distinct = length > 1 and bool(values.sort().values.diff().all())
    if rows_are_distinct and (hints.stores or _is_rare(values.numel() // length, length, bound.value)):
        if length == bound.value:
            return f"torch.rand({shape(dims)}).argsort(-1)"
        return f"torch.rand({shape([*dims[:-1], bound.text])}).argsort(-1)[..., : {dims[-1]}].contiguous()"
    return None


def _is_rare(rows: int, length: int, bound: int) -> bool:
    """Whether random rows of integers below `bound` would seldom all be free of repeats."""
    return length == bound > 1 or math.exp(-rows * length * (length - 1) / (2 * bound)) < MAX_CHANCE


def _positions(values: torch.Tensor, dims: Dims, hints: Hints) -> str:
    """Writes rows that count up. They start at random where that is safe, or a kernel need not read them."""
    starts = values[..., :1]
    own = [own if _varies(starts, dim) else "1" for dim, own in enumerate(dims[:-1])]
    text = f"torch.arange({dims[-1]})"
    if (latest := int(starts.max())) or hints.indexes or hints.can_grow:
        end = f"{hints.indexes.text} - {operand(dims[-1])} + 1" if hints.indexes else f"{latest or dims[-1]} + 1"
        text = f"{text} + torch.randint(0, {end}, {shape([*own, '1'])})"
        if own == list(dims[:-1]):
            return text
    return text if values.ndim == 1 else f"{operand(text)}.expand({shape(dims)}).contiguous()"
