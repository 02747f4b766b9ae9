"""Puts zeros, -inf masks, NaN and +inf into an input at the places where kernels differ, and describes them."""

import math
import random
from collections.abc import Mapping, Sequence

import torch

from kernelkiln.evaluator.correctness.input_variations import PLACES, SpecialPosition, Variation

VALUES = {"masked": -math.inf, "nan": math.nan, "inf": math.inf, "zero_rows": 0.0, "zeros": 0.0}
# Enough to meet many lanes, warps and blocks. Of a tall tensor, most rows stay ordinary.
MAX_ROWS = 32
MAX_LISTED_INTEGERS = 16
MAX_DESCRIBED_INPUTS = 3


def count_rows(shape: Sequence[int]) -> int:
    return math.prod(shape[:-1])


def plant(tensor: torch.Tensor, variation: Variation, chance: random.Random) -> torch.Tensor:
    """A copy, with the variation's special value in it."""
    planted, value = tensor.clone(), VALUES[str(variation.change)]
    if variation.change == "zeros" or tensor.numel() <= 1:
        return planted.fill_(value)
    if variation.change == "zero_rows":
        return _zero_slices(planted, chance)
    is_mask = variation.change == "masked"
    chosen = torch.zeros(tensor.shape, dtype=torch.bool, device=tensor.device)
    _choose_in_rows(chosen.view(-1, tensor.shape[-1]), variation.place, is_mask, chance)
    if is_mask and not variation.place:
        _mask_other_axes(chosen, chance)
    return planted.masked_fill_(chosen, value)


def _zero_slices(tensor: torch.Tensor, chance: random.Random) -> torch.Tensor:
    """Slices across each axis cover whatever is normalised: rows, columns, channels and groups.

    The first and last are shared by all inputs, and the random one is this input's alone.
    """
    for axis, size in enumerate(tensor.shape):
        for index in (0, size - 1, chance.randrange(size))[: size // 2]:
            tensor.select(axis, index).zero_()
    return tensor


def _mask_other_axes(chosen: torch.Tensor, chance: random.Random) -> None:
    """For an operation along another axis than the last: the first three quarters of one line along each."""
    for axis in range(chosen.ndim - 1):
        line: list[int | slice] = [chance.randrange(size) for size in chosen.shape]
        line[axis] = slice(3 * chosen.shape[axis] // 4)
        if (width := chosen.shape[-1]) > 2:  # the first and last columns hold all that is left of two rows
            line[-1] = chance.randrange(1, width - 1)
        chosen[tuple(line)] = True


def _choose_in_rows(chosen: torch.Tensor, place: SpecialPosition | None, is_mask: bool, chance: random.Random) -> None:
    """The first row has them at its start, and the last at its end. With `place`, only one row has any."""
    rows, width = chosen.shape
    if place:
        places = {{"start": 0, "end": rows - 1}.get(place, chance.randrange(rows)): place}
    else:
        count = min(rows, max(len(PLACES), min(MAX_ROWS, rows // 2)))
        cycle: tuple[SpecialPosition, ...] = ("start", "row", "inside", "end")
        places = {step * rows // count: cycle[step % len(cycle)] for step in range(count - 1)} | {rows - 1: "end"}
    spans = []
    for row, own in places.items():
        # A mask is a run: at the tensor's two ends all of a row but one value, which covers every thread's first.
        is_longest = row in (0, rows - 1) and not (place and rows > 1)
        length = 1 if not is_mask or width == 1 else width - 1 if is_longest else chance.randrange(1, width // 2 + 1)
        start = {"start": 0, "row": 0, "end": width - length, "inside": chance.randrange(width - length + 1)}[own]
        spans.append((row, start, width if own == "row" else start + length))
    at, starts, ends = torch.tensor(spans, device=chosen.device).unbind(1)
    columns = torch.arange(width, device=chosen.device)
    chosen[at] = (columns >= starts[:, None]) & (columns < ends[:, None])


def holds_value(tensor: torch.Tensor, change: str) -> torch.Tensor:
    wide = tensor.float() if tensor.dtype.itemsize == 1 else tensor
    return wide.isnan() if change == "nan" else wide == VALUES[change]


def describe(inputs: Mapping[str, object], variation: Variation, shape: Sequence[int], index: Sequence[int]) -> str:
    """The part of each input that lines up with this index of a result: its special values, or else its integers."""
    tensors = {name: value for name, value in inputs.items() if isinstance(value, torch.Tensor) and value.numel()}
    if variation.change not in VALUES:
        names = [name for name, tensor in tensors.items() if not (tensor.is_floating_point() or tensor.is_complex())]
    else:
        names = list(variation.inputs)
    clauses = []
    for name in [name for name in names if name in tensors][:MAX_DESCRIBED_INPUTS]:
        tensor, shared = tensors[name], 0
        most = min(len(shape), tensor.ndim - tensor.is_floating_point())
        while shared < most and tensor.shape[shared] == shape[shared]:
            shared += 1
        part = tensor[tuple(index[:shared])]
        words = _describe_special(part, str(variation.change)) if part.is_floating_point() else _describe_integers(part)
        clauses.append(f"{name}{list(index[:shared]) or ''} {words}")
    return f" There {'; '.join(clauses)}." if clauses else ""


def _describe_special(part: torch.Tensor, change: str) -> str:
    found, value = holds_value(part, change).flatten(), f"{VALUES[change]:g}".replace("nan", "NaN")
    if not (count := int(found.sum())):
        return f"holds no {value}"
    if count == len(found):
        return f"is all {value}"
    ends = found.byte().argmax(), len(found) - 1 - found.flip(0).byte().argmax()
    first, last = ([int(own) for own in torch.unravel_index(end.cpu(), part.shape)] for end in ends)
    return (
        f"is {value} at {first}" if count == 1 else f"is {value} in {count} of {len(found)} values, {first} to {last}"
    )


def _describe_integers(part: torch.Tensor) -> str:
    if part.numel() <= MAX_LISTED_INTEGERS:
        return f"is {part.tolist()}"
    low, high = (end.item() for end in part.aminmax())
    return f"is all {low}" if low == high else f"goes from {low} to {high}"
