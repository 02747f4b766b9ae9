"""Measures how far an output is from the reference. Large tensors are compared in chunks."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from . import batching
from .batching import chunked, flat_chunks, largest, measure_each, squares, total
from .storage_types import decoded, is_wide_float

# An error past this is no rounding: the value fell on the other side of a step, or is simply wrong.
JUMP = 0.1
# Inputs lie within rounding of a step far more rarely than this.
MAX_JUMP_SHARE = 1e-3


class Result(NamedTuple):
    """An output and the reference's. Its `scale` is by default `root_mean_square(exact, before)`."""

    output: torch.Tensor
    exact: torch.Tensor
    scale: float | None = None
    before: torch.Tensor | None = None


def root_mean_square(exact: torch.Tensor, before: torch.Tensor | None = None) -> float:
    """Counts values that are not finite as zero. With `before`, only those that differ from it count, if any do."""
    return float(_scales(*(decoded(tensor).reshape(1, -1) for tensor in (exact, before) if tensor is not None)))


def _scales(exact: torch.Tensor, *before: torch.Tensor) -> torch.Tensor:
    """Gives `root_mean_square` of each row."""
    of_all, of_changed, changed = [], [], []
    for chunk, *old in chunked(exact, *before):
        finite = chunk.nan_to_num(0, 0, 0) if chunk.is_floating_point() else chunk.double()
        of_all.append(squares(finite))
        if old:
            is_same = (chunk == old[0]).logical_or_(chunk.isnan())
            changed.append(chunk.shape[1] - is_same.sum(1))
            of_changed.append(squares(finite.masked_fill_(is_same, 0)))
    mean = total(of_all) / (exact.shape[1] or 1)
    return (torch.where((count := total(changed)) > 0, total(of_changed) / count, mean) if before else mean).sqrt()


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
    return largest_errors([Result(output, exact, scale)], where_finite=True)[0]


def largest_error(output: torch.Tensor, exact: torch.Tensor, scale: float | None = None) -> float:
    """Gives max |y - r| / (|r| + scale), or infinity for an unmatched NaN or infinity. The default scale is rms(r)."""
    return largest_errors([Result(output, exact, scale)])[0]


def largest_errors(results: Sequence[Result], where_finite: bool = False) -> list[float]:
    """Gives each result's largest error. It waits for the GPU twice at most, however many they are."""

    def measured(some: Sequence[Result], all_finite: bool) -> list[float]:
        def measure(
            given: float | None, output: torch.Tensor, exact: torch.Tensor, *before: torch.Tensor
        ) -> torch.Tensor:
            if not (exact.numel() and output.is_floating_point()):
                return (output != exact).any(1)
            scale = _scales(exact, *before)[:, None] if given is None else given
            errors = _scaled if all_finite else functools.partial(errors_of, where_finite=where_finite)
            return largest([errors(y, r, scale).amax(1) for y, r in chunked(output, exact)])

        parts = [(scale, (y, r) if before is None else (y, r, before)) for y, r, scale, before in some]
        return measure_each(measure, parts)

    # The formula for finite values needs half the passes, and any other value shows in its result.
    errors = measured(results, all_finite=not where_finite)
    again = [] if where_finite else [number for number, error in enumerate(errors) if not math.isfinite(error)]
    for number, error in zip(again, measured([results[number] for number in again], False), strict=True):
        errors[number] = error
    return errors


def _scaled(output: torch.Tensor, exact: torch.Tensor, scale: float | torch.Tensor) -> torch.Tensor:
    # Values too small for the output's type may be flushed to zero.
    r, floor = exact.double(), scale + torch.finfo(output.dtype).tiny
    return (output - r).abs_().div_(r.abs().add_(floor))


def rounding_error(output: torch.Tensor, exact: torch.Tensor, scale: float | None = None) -> float:
    """Gives the largest error, leaving out a few values that fell on the other side of a step."""
    if (worst := largest_error(output, exact, scale)) <= JUMP or worst == math.inf:
        return worst
    jumps, rest = 0, 0.0
    for _, errors in _errors(output, exact, scale):
        jumps += int((errors > JUMP).sum())
        rest = max(rest, float(errors.masked_fill_(errors > JUMP, 0).max()))
    return rest if jumps <= MAX_JUMP_SHARE * exact.numel() else worst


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


def errors_of(
    output: torch.Tensor, exact: torch.Tensor, scale: float | torch.Tensor, where_finite: bool = False
) -> torch.Tensor:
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
            if (error := float(errors.max())) > worst:
                worst, worst_at = error, start + int(errors.argmax())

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


def _errors(output: torch.Tensor, exact: torch.Tensor, scale: float | None) -> Iterator[tuple[int, torch.Tensor]]:
    """Yields each chunk's offset and its elements' errors."""
    if exact.numel():
        scale = root_mean_square(exact) if scale is None else scale
        for number, (y, r) in enumerate(flat_chunks(output, exact)):
            yield number * batching.CHUNK_ELEMENTS, errors_of(y, r, scale)
