"""How far an output is from the reference. Large tensors are compared in chunks."""

import math
from collections.abc import Iterator

import torch

# Keeps the float64 temporaries of a comparison to a few hundred megabytes.
CHUNK_ELEMENTS = 2**24
# An error past this is no rounding: the value fell on the other side of a step, or is simply wrong.
JUMP = 0.1
# Inputs lie within rounding of a step far more rarely than this.
MAX_JUMP_SHARE = 1e-3


def root_mean_square(exact: torch.Tensor) -> float:
    """Of the finite values."""
    norm = math.hypot(*(float(chunk.double().norm()) for chunk in _chunks(exact)))
    if not math.isfinite(norm):
        norm = math.hypot(*(float(chunk.double().nan_to_num(0, 0, 0).norm()) for chunk in _chunks(exact)))
    return norm / math.sqrt(exact.numel() or 1)


def is_finite(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor.float() if tensor.dtype.itemsize == 1 else tensor).isfinite()


def differs(first: torch.Tensor, exact: torch.Tensor, limit: float, scale: float) -> torch.Tensor:
    """True where the scaled error is past the limit, or only one of the two is finite."""
    found = torch.zeros(exact.shape, dtype=torch.bool, device=exact.device)
    for start, errors in _errors(first, exact, scale):
        found.view(-1)[start : start + len(errors)] = errors > limit
    return found & (is_finite(first) | is_finite(exact))


def largest_error_where_finite(output: torch.Tensor, exact: torch.Tensor, scale: float | None) -> float:
    """As `largest_error`, where any value that is not finite matches any other."""
    if not (output.is_floating_point() and exact.numel()):
        return largest_error(output, exact, scale)
    scale = root_mean_square(exact) if scale is None else scale
    pairs = zip(_chunks(output), _chunks(exact), strict=True)
    largest = [_scaled(y, r, scale).masked_fill_(~(is_finite(y) | is_finite(r)), 0).max() for y, r in pairs]
    return float(torch.stack(largest).max().nan_to_num(math.inf, math.inf))


def largest_error(output: torch.Tensor, exact: torch.Tensor, scale: float | None = None) -> float:
    """max |y - r| / (|r| + scale); infinite where a NaN or infinity is not matched. The scale defaults to rms(r)."""
    scale = root_mean_square(exact) if scale is None else scale
    pairs = zip(_chunks(output), _chunks(exact), strict=True) if exact.numel() else ()
    return max((_largest_in(y, r, scale) for y, r in pairs), default=0.0)


def _largest_in(output: torch.Tensor, exact: torch.Tensor, scale: float) -> float:
    """Finite values need half the passes over memory, and any other value makes the maximum non-finite."""
    if output.is_floating_point() and math.isfinite(largest := float(_scaled(output, exact, scale).max())):
        return largest
    return float(errors_of(output, exact, scale).max())


def _scaled(output: torch.Tensor, exact: torch.Tensor, scale: float) -> torch.Tensor:
    # Values too small for the output's type may be flushed to zero.
    r, floor = exact.double(), scale + torch.finfo(output.dtype).tiny
    return output.to(torch.float64, copy=True).sub_(r).abs_().div_(r.abs().add_(floor))


def rounding_error(output: torch.Tensor, exact: torch.Tensor, scale: float | None = None) -> float:
    """The largest error, leaving out a few values that jumped."""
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
    """Their flat indices, or None if they are more than this share, which jumps could explain."""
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
    """Each chunk's start and its elements' errors."""
    if exact.numel():
        scale = root_mean_square(exact) if scale is None else scale
        for number, (y, r) in enumerate(zip(_chunks(output), _chunks(exact), strict=True)):
            yield number * CHUNK_ELEMENTS, errors_of(y, r, scale)
