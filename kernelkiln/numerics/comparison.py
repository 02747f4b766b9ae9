"""Measures how far an output is from the reference. Large tensors are compared in chunks."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .storage_types import FLOAT4_PAIR, decoded, is_wide_float

# Keeps the float64 temporaries of a comparison to a few hundred megabytes.
CHUNK_ELEMENTS = 2**24
# An error past this is no rounding: the value fell on the other side of a step, or is simply wrong.
JUMP = 0.1
# Inputs lie within rounding of a step far more rarely than this.
MAX_JUMP_SHARE = 1e-3

Scale = float | torch.Tensor
"""A tensor has one element. It stays on the GPU, so that computing it does not make the host wait."""


def root_mean_square(exact: torch.Tensor) -> float:
    """Takes the root mean square, counting values that are not finite as zero."""
    return float(scale_of(exact))


def scale_of(exact: torch.Tensor, before: torch.Tensor | None = None) -> torch.Tensor:
    """Gives `root_mean_square` on the device. With `before`, only the values that differ from it count, if any do."""
    squares, changed_squares, changed = [], [], []
    for chunk, *old in chunked(exact, *(() if before is None else (before,))):
        finite = chunk.double().nan_to_num(0, 0, 0)
        squares.append(finite.dot(finite))
        if old:
            is_same = (chunk == old[0]) | chunk.isnan()
            changed.append(len(chunk) - is_same.sum())
            changed_squares.append(finite.masked_fill_(is_same, 0).dot(finite))
    mean = total(squares) / (_count(exact) or 1)
    if before is not None:
        mean = torch.where((count := total(changed)) > 0, total(changed_squares) / count, mean)
    return mean.sqrt()


def total(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    return sum(parts[1:], parts[0])


def to_host(values: Sequence[torch.Tensor]) -> list[float]:
    """Reads many one-element tensors with one wait for the GPU."""
    return torch.stack([value.to(values[0].device, torch.float64) for value in values]).tolist() if values else []


def widen(value: Any, dtype: torch.dtype, jitter: float) -> Any:
    """Copies an input for the reference's wide run, and moves each float up or down by the share `jitter`.

    float8 and float4 keep their types, since a reference may read their bits or give them to a scaled matmul.
    """
    if not (isinstance(value, torch.Tensor) and is_wide_float(value.dtype)):
        return value.clone() if isinstance(value, torch.Tensor) else value
    wide = value.to(torch.float64 if value.dtype == torch.float64 else dtype, copy=True)
    return wide.mul_(torch.empty_like(wide).bernoulli_().mul_(2 * jitter).add_(1 - jitter)) if jitter else wide


def is_finite(tensor: torch.Tensor) -> torch.Tensor:
    return decoded(tensor).isfinite()


def differs(first: torch.Tensor, exact: torch.Tensor, limit: float, scale: float) -> torch.Tensor:
    """Marks the places where the scaled error is past the limit, or only one of the two is finite."""
    first, exact = decoded(first), decoded(exact)
    found = torch.zeros(exact.shape, dtype=torch.bool, device=exact.device)
    for start, errors in _errors(first, exact, scale):
        found.view(-1)[start : start + len(errors)] = errors > limit
    return found & (is_finite(first) | is_finite(exact))


def largest_error_where_finite(output: torch.Tensor, exact: torch.Tensor, scale: float | None) -> float:
    """Does as `largest_error`, but lets any value that is not finite match any other such value."""
    return largest_errors([(output, exact, scale)], where_finite=True)[0]


def largest_error(output: torch.Tensor, exact: torch.Tensor, scale: float | None = None) -> float:
    """Gives max |y - r| / (|r| + scale), or infinity for an unmatched NaN or infinity. The default scale is rms(r)."""
    return largest_errors([(output, exact, scale)])[0]


def largest_errors(
    results: Sequence[tuple[torch.Tensor, torch.Tensor, Scale | None]], where_finite: bool = False
) -> list[float]:
    """Gives the largest error of each (output, exact, scale). It waits for the GPU twice at most, however many."""
    scaled = [(output, exact, scale_of(exact) if scale is None else scale) for output, exact, scale in results]

    def largest(output: torch.Tensor, exact: torch.Tensor, scale: Scale, all_finite: bool) -> torch.Tensor:
        if not exact.numel():
            return torch.zeros((), device=exact.device)
        found = [
            (
                _scaled(y, r, scale) if all_finite and y.is_floating_point() else errors_of(y, r, scale, where_finite)
            ).max()
            for y, r in chunked(output, exact)
        ]
        return found[0] if len(found) == 1 else torch.stack(found).max()

    # The formula for finite values needs half the passes, and any other value shows in its result.
    errors = to_host([largest(*result, all_finite=not where_finite) for result in scaled])
    again = [] if where_finite else [number for number, error in enumerate(errors) if not math.isfinite(error)]
    for number, error in zip(again, to_host([largest(*scaled[number], False) for number in again]), strict=True):
        errors[number] = error
    return errors


def _scaled(output: torch.Tensor, exact: torch.Tensor, scale: Scale) -> torch.Tensor:
    # Values too small for the output's type may be flushed to zero.
    r, floor = exact.double(), scale + torch.finfo(output.dtype).tiny
    return (output - r).abs_().div_(r.abs().add_(floor))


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


def errors_of(output: torch.Tensor, exact: torch.Tensor, scale: Scale, where_finite: bool = False) -> torch.Tensor:
    """Gives each value's scaled error. With `where_finite`, any value that is not finite matches any other."""
    if not output.is_floating_point():
        return (output != exact).double()
    y, r = output.double(), exact.double()
    errors = _scaled(output, exact, scale).nan_to_num_(math.inf, math.inf)
    return errors.masked_fill_(
        (y == r) | (~(y.isfinite() | r.isfinite()) if where_finite else y.isnan() & r.isnan()), 0
    )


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


def chunked(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Gives the same flat part of each tensor, decoded. An empty tensor has one empty part."""
    return zip(*(decoded(tensor).reshape(-1).split(CHUNK_ELEMENTS) for tensor in tensors), strict=True)


def _count(tensor: torch.Tensor) -> int:
    return tensor.numel() * (2 if tensor.dtype == FLOAT4_PAIR else 1)


def _errors(output: torch.Tensor, exact: torch.Tensor, scale: float | None) -> Iterator[tuple[int, torch.Tensor]]:
    """Yields each chunk's offset and its elements' errors."""
    if exact.numel():
        scale = root_mean_square(exact) if scale is None else scale
        for number, (y, r) in enumerate(chunked(output, exact)):
            yield number * CHUNK_ELEMENTS, errors_of(y, r, scale)
