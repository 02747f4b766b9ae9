"""Puts special values in inputs, and describes them: zeros, -inf masks, NaN, +inf, and integers at their extremes."""

import math
import random
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from kernelkiln.evaluator.correctness.input_variations import POSITIONS, ZEROS, SpecialPosition, Variation, vary
from kernelkiln.evaluator.correctness.redzones import bits
from kernelkiln.numerics.storage_types import FLOAT4_PAIR, SIGNED_TYPES, decoded, is_quantised_float, to_float8
from kernelkiln.runtime.torch_compat import TorchDispatchMode, named_arguments

VALUES = {"masked": -math.inf, "nan": math.nan, "inf": math.inf, "zero_rows": 0.0, "zeros": 0.0}
# Special values go in at most this many rows: enough to reach many lanes, warps and blocks, and leave most ordinary.
MAX_ROWS = 32
MAX_LISTED_INTEGERS = 16
MAX_DESCRIBED_INPUTS = 3
INTEGER_DRAWS = ("randint", "randint_like", "random_")
# With "both_ends", one value in this many goes to each end.
ONE_IN = 4
FLOAT4_SIGNS = 0x88


def varied(tensor: torch.Tensor, variation: Variation, rng: random.Random) -> torch.Tensor:
    """Returns a floating-point input with the variation applied, as far as its dtype can hold the new values."""
    if tensor.dtype == FLOAT4_PAIR:
        codes = bits(tensor)
        if variation.change == "signed":
            codes = codes ^ (torch.randint_like(codes, 256) & FLOAT4_SIGNS)
        return (plant(codes, variation, rng) if variation.change in ZEROS else codes).view(FLOAT4_PAIR)
    if is_quantised_float(tensor.dtype):
        return to_float8(varied(tensor.float(), variation, rng), tensor.dtype)
    return plant(tensor, variation, rng) if variation.is_special else vary(tensor, variation.change)


def plant(tensor: torch.Tensor, variation: Variation, rng: random.Random) -> torch.Tensor:
    """Returns a copy of an input with the variation's special value where kernels tend to go wrong."""
    planted, value = tensor.clone(), VALUES[str(variation.change)]
    if variation.change == "zeros" or tensor.numel() <= 1:
        return planted.fill_(value)
    if variation.change == "zero_rows":
        return _zero_slices(planted, rng)
    is_mask = variation.change == "masked"
    chosen = torch.zeros(tensor.shape, dtype=torch.bool, device=tensor.device)
    _choose_in_rows(chosen.view(-1, tensor.shape[-1]), variation.position, is_mask, rng)
    if is_mask and not variation.position:
        _mask_other_axes(chosen, rng)
    return planted.masked_fill_(chosen, value)


def _zero_slices(tensor: torch.Tensor, rng: random.Random) -> torch.Tensor:
    """Zeroes slices across each axis, to cover whatever is normalised: rows, columns, channels and groups.

    Every input has its first and last slices zeroed, and one more that is chosen at random for each input.
    """
    for axis, size in enumerate(tensor.shape):
        for index in (0, size - 1, rng.randrange(size))[: size // 2]:
            tensor.select(axis, index).zero_()
    return tensor


def _mask_other_axes(chosen: torch.Tensor, rng: random.Random) -> None:
    """Masks the first three quarters of one line along each other axis, for operations that do not use the last."""
    for axis in range(chosen.ndim - 1):
        line: list[int | slice] = [rng.randrange(size) for size in chosen.shape]
        line[axis] = slice(3 * chosen.shape[axis] // 4)
        if (width := chosen.shape[-1]) > 2:  # the end columns hold the only unmasked values of two rows
            line[-1] = rng.randrange(1, width - 1)
        chosen[tuple(line)] = True


def _choose_in_rows(chosen: torch.Tensor, position: SpecialPosition | None, is_mask: bool, rng: random.Random) -> None:
    """Marks the start of the first row, the end of the last, and some between. With `position`, marks one row."""
    rows, width = chosen.shape
    if position:
        only_row = {"start": 0, "end": rows - 1}.get(position, rng.randrange(rows))
        positions = {only_row: position}
    else:
        count = min(rows, max(len(POSITIONS), min(MAX_ROWS, rows // 2)))
        cycle: tuple[SpecialPosition, ...] = ("start", "row", "inside", "end")
        positions = {step * rows // count: cycle[step % len(cycle)] for step in range(count - 1)} | {rows - 1: "end"}
    spans = []
    for row, where in positions.items():
        # A mask is a run. In the first and last rows it leaves one value, and so covers every thread's first.
        is_longest = row in (0, rows - 1) and not (position and rows > 1)
        length = 1 if not is_mask or width == 1 else width - 1 if is_longest else rng.randrange(1, width // 2 + 1)
        start = {"start": 0, "row": 0, "end": width - length, "inside": rng.randrange(width - length + 1)}[where]
        spans.append((row, start, width if where == "row" else start + length))
    at, starts, ends = torch.tensor(spans, device=chosen.device).unbind(1)
    columns = torch.arange(width, device=chosen.device)
    chosen[at] = (columns >= starts[:, None]) & (columns < ends[:, None])


def holds_value(tensor: torch.Tensor, change: str) -> torch.Tensor:
    wide = decoded(tensor)
    return wide.isnan() if change == "nan" else wide == VALUES[change]


def describe(inputs: Mapping[str, object], variation: Variation, shape: Sequence[int], index: Sequence[int]) -> str:
    """Describes the part of each input that lines up with a result's index: its special values, or its integers."""
    tensors = {name: value for name, value in inputs.items() if isinstance(value, torch.Tensor) and value.numel()}
    if variation.change not in VALUES:
        names = [name for name, tensor in tensors.items() if not (tensor.is_floating_point() or tensor.is_complex())]
    else:
        names = list(variation.inputs)
    clauses = []
    for name in [name for name in names if name in tensors][:MAX_DESCRIBED_INPUTS]:
        tensor, shared = decoded(tensors[name]), 0
        most = min(len(shape), tensor.ndim - tensor.is_floating_point())
        while shared < most and tensor.shape[shared] == shape[shared]:
            shared += 1
        part = tensor[tuple(index[:shared])]
        text = _describe_special(part, str(variation.change)) if part.is_floating_point() else _describe_integers(part)
        clauses.append(f"{name}{list(index[:shared]) or ''} {text}")
    return f" There {'; '.join(clauses)}." if clauses else ""


def _describe_special(part: torch.Tensor, change: str) -> str:
    found, value = holds_value(part, change).flatten(), f"{VALUES[change]:g}".replace("nan", "NaN")
    if not (count := int(found.sum())):
        return f"holds no {value}"
    if count == len(found):
        return f"is all {value}"
    ends = found.byte().argmax(), len(found) - 1 - found.flip(0).byte().argmax()
    first, last = ([int(where) for where in torch.unravel_index(end.cpu(), part.shape)] for end in ends)
    return f"is {value} " + (f"at {first}" if count == 1 else f"in {count} of {len(found)} values, {first} to {last}")


def _describe_integers(part: torch.Tensor) -> str:
    if part.numel() <= MAX_LISTED_INTEGERS:
        return f"is {part.tolist()}"
    low, high = (end.item() for end in part.aminmax())
    return f"is all {low}" if low == high else f"goes from {low} to {high}"


class ExtremeDraws(TorchDispatchMode):
    """Steers the random draws inside `get_inputs` to the ends of their ranges, as one of INTEGER_ENDS says.

    Changing a finished input would break what the task derives from it, such as the padding that follows a length. With
    `uniforms`, rows of `torch.rand` go to the ends too, for masks.
    """

    def __init__(self, change: str, uniforms: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._change, self._uniforms = change, uniforms and change == "both_ends"
        self.steered = False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        values, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        arguments = named_arguments(func, args, kwargs)
        high = arguments.get("high", arguments.get("to"))
        if name in INTEGER_DRAWS and isinstance(high, int) and values.numel():
            self._steer_integers(values, arguments.get("low") or arguments.get("from") or 0, high - 1)
        elif name == "randperm" and len(values) > 1:
            self._steer_permutation(values)
        elif name in ("rand", "rand_like") and self._uniforms and values.ndim and values.numel():
            self._steer_uniforms(values)
        else:
            return values
        self.steered = True
        return values

    def _steer_integers(self, values: torch.Tensor, lowest: int, highest: int) -> None:
        if signed := SIGNED_TYPES.get(values.dtype):  # torch cannot fill these by a mask
            half = 256**signed.itemsize // 2
            values, lowest, highest = (
                values.view(signed),
                *((end + half) % (2 * half) - half for end in (lowest, highest)),
            )
        if self._change != "both_ends":
            values.fill_(lowest if self._change == "lowest" else highest)
            return
        choices = torch.randint(ONE_IN, values.shape, dtype=torch.uint8, device=values.device)
        choices.view(-1)[0], choices.view(-1)[-1] = 0, 1
        values.masked_fill_(choices == 0, lowest).masked_fill_(choices == 1, highest)

    def _steer_permutation(self, values: torch.Tensor) -> None:
        """Reorders a permutation so that its extremes come first, since a task often keeps only a prefix."""
        last = len(values) - 1
        keys = {"lowest": values, "highest": -values}.get(self._change, (values != 0) & (values != last))
        values.copy_(values[keys.long().argsort(stable=True)])

    def _steer_uniforms(self, values: torch.Tensor) -> None:
        """Gives a mask such as `rand < p` one row that is all true, and one that is all false."""
        margin = torch.finfo(values.dtype).eps
        values[(0,) * max(1, values.ndim - 1)] = margin
        values[(-1,) * max(1, values.ndim - 1)] = 1 - margin
