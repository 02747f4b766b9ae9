"""Measures how far an output is from the reference. Large tensors are compared in chunks."""

import math
from collections.abc import Iterator
from typing import Any

import torch

# Keeps the float64 temporaries of a comparison to a few hundred megabytes.
CHUNK_ELEMENTS = 2**24
# An error past this is no rounding: the value fell on the other side of a step, or is simply wrong.
JUMP = 0.1
# Inputs lie within rounding of a step far more rarely than this.
MAX_JUMP_SHARE = 1e-3


def root_mean_square(exact: torch.Tensor) -> float:
    """Takes the root mean square, counting values that are not finite as zero."""
    norm = math.hypot(*(float(chunk.double().norm()) for chunk in _chunks(exact)))
    if not math.isfinite(norm):
        norm = math.hypot(*(float(chunk.double().nan_to_num(0, 0, 0).norm()) for chunk in _chunks(exact)))
    return norm / math.sqrt(exact.numel() or 1)


def widen(value: Any, dtype: torch.dtype, jitter: float) -> Any:
    """Copies an input for the reference's wide run, and moves each float up or down by the share `jitter`."""
    if not (isinstance(value, torch.Tensor) and value.is_floating_point()):
        return value.clone() if isinstance(value, torch.Tensor) else value
    wide = value.to(torch.float64 if value.dtype == torch.float64 else dtype, copy=True)
    return wide.mul_(torch.empty_like(wide).bernoulli_().mul_(2 * jitter).add_(1 - jitter)) if jitter else wide


def is_finite(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor.float() if tensor.dtype.itemsize == 1 else tensor).isfinite()


def differs(first: torch.Tensor, exact: torch.Tensor, limit: float, scale: float) -> torch.Tensor:
    """Marks the places where the scaled error is past the limit, or only one of the two is finite."""
    found = torch.zeros(exact.shape, dtype=torch.bool, device=exact.device)
    for start, errors in _errors(first, exact, scale):
        found.view(-1)[start : start + len(errors)] = errors > limit
    return found & (is_finite(first) | is_finite(exact))


def largest_error_where_finite(output: torch.Tensor, exact: torch.Tensor, scale: float | None) -> float:
    """Does as `largest_error`, but lets any value that is not finite match any other such value."""
    if not (output.is_floating_point() and exact.numel()):
        return largest_error(output, exact, scale)
    scale = root_mean_square(exact) if scale is None else scale
    pairs = zip(_chunks(output), _chunks(exact), strict=True)
    largest = [_scaled(y, r, scale).masked_fill_(~(is_finite(y) | is_finite(r)), 0).max() for y, r in pairs]
    return float(torch.stack(largest).max().nan_to_num(math.inf, math.inf))


def largest_error(output: torch.Tensor, exact: torch.Tensor, scale: float | None = None) -> float:
    """Gives max |y - r| / (|r| + scale), or infinity for an unmatched NaN or infinity. The default scale is rms(r)."""
    scale = root_mean_square(exact) if scale is None else scale
    pairs = zip(_chunks(output), _chunks(exact), strict=True) if exact.numel() else ()
    return max((_largest_in(y, r, scale) for y, r in pairs), default=0.0)


def _largest_in(output: torch.Tensor, exact: torch.Tensor, scale: float) -> float:
    """Tries the formula for finite values first: it needs half the passes, and any other value shows in its result."""
    if output.is_floating_point() and math.isfinite(largest := float(_scaled(output, exact, scale).max())):
        return largest
    return float(errors_of(output, exact, scale).max())


def _scaled(output: torch.Tensor, exact: torch.Tensor, scale: float) -> torch.Tensor:
    # Values too small for the output's type may be flushed to zero.
    r, floor = exact.double(), scale + torch.finfo(output.dtype).tiny
    return output.to(torch.float64, copy=True).sub_(r).abs_().div_(r.abs().add_(floor))


def rounding_error(output: torch.Tensor, exact: torch.Tensor, scale: float | None = None) -> float:
    """Gives the largest error, leaving out a few values that fell on the other side of a step."""
    if (largest := largest_error(output, exact, scale)) <= JUMP or largest == math.inf:
        return largest
    jumps, rest = 0, 0.0
    for _, errors in _errors(output, exact, scale):
        jumps += int((errors > JUMP).sum())
        rest = max(rest, float(errors.masked_fill_(errors > JUMP, 0).max()))
    return rest if jumps <= MAX_JUMP_SHARE * exact.numel() else largest


def few_wrong_places(
    output: torch.Tensor, exact: torch.Tensor, limit: float, scale: float, share: float
) -> torch.Tensor | None:
    """Gives the flat indices of the wrong values, or None if more than `share` of all values are wrong."""
    places: list[torch.Tensor] = []
    for start, errors in _errors(output, exact, scale):
        places.append((errors > limit).nonzero()[:, 0] + start)
        if sum(map(len, places)) > max(1, share * exact.numel()):
            return None
    return torch.cat(places)


def errors_of(output: torch.Tensor, exact: torch.Tensor, scale: float) -> torch.Tensor:
    if not output.is_floating_point():
        return (output != exact).double()
    y, r = output.double(), exact.double()
    errors = _scaled(output, exact, scale).nan_to_num_(math.inf, math.inf)
    return errors.masked_fill_((y == r) | (y.isnan() & r.isnan()), 0)


def worst_index(output: torch.Tensor, exact: torch.Tensor, scale: float) -> list[int]:
    worst = [(float(errors.max()), -start - int(errors.argmax())) for start, errors in _errors(output, exact, scale)]
    return _index(-max(worst)[1], output)


def _index(flat: int, tensor: torch.Tensor) -> list[int]:
    return [int(part) for part in torch.unravel_index(torch.tensor(flat), tensor.shape)] if tensor.ndim else []


def describe_mismatch(output: torch.Tensor, exact: torch.Tensor, limit: float, scale: float | None = None) -> str:
    wrong, worst, worst_at, first, last = 0, 0.0, 0, None, 0
    for start, errors in _errors(output, exact, scale):
        places = (errors > limit).nonzero()[:, 0]
        if len(places):
            wrong += len(places)
            first, last = start + int(places[0]) if first is None else first, start + int(places[-1])
            if (largest := float(errors.max())) > worst:
                worst, worst_at = largest, start + int(errors.argmax())

    got, expected = (tensor.reshape(-1)[worst_at].item() for tensor in (output, exact))
    values = f"got {got:.8g}, expected {expected:.8g}"
    if limit and math.isfinite(worst):
        values += f" (scaled error {worst:.2g}, limit {limit:.2g})"
    if output.numel() == 1:
        return f"is wrong: {values}."
    return (
        f"is wrong in {wrong} of {output.numel()} values, from index {_index(first or 0, output)} to "
        f"{_index(last, output)}. The worst is at {_index(worst_at, output)}: {values}."
    )


def _chunks(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return torch.split(tensor.reshape(-1), CHUNK_ELEMENTS)


def _errors(output: torch.Tensor, exact: torch.Tensor, scale: float | None) -> Iterator[tuple[int, torch.Tensor]]:
    """Yields each chunk's offset and its elements' errors."""
    if exact.numel():
        scale = root_mean_square(exact) if scale is None else scale
        for number, (y, r) in enumerate(zip(_chunks(output), _chunks(exact), strict=True)):
            yield number * CHUNK_ELEMENTS, errors_of(y, r, scale)
