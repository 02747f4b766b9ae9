"""How far an output is from the float64 reference, and how far it may be."""

import math
from collections.abc import Iterator

import torch

# Keeps the float64 temporaries of a comparison to a few hundred megabytes.
CHUNK_ELEMENTS = 2**24

# A sound sum in another order can have 10 to 100 times the reference's error, hence a minimum.
# Each is below the error of computing in the next narrower type.
MINIMUM_LIMITS = {torch.float64: 1e-11, torch.float32: 5e-5, torch.float16: 2e-3, torch.bfloat16: 1.2e-2}
CONDITION_FACTOR = 32
# Past this, one float32 rounding of the inputs moves the answer too far for a comparison to mean anything.
MAX_CONDITION = 1e-3
# Past this, the reference is no answer at all: it is random, or has lost every digit.
MAX_REFERENCE_ERROR = 0.1


def minimum_limit(dtype: torch.dtype) -> float:
    if not dtype.is_floating_point:
        return 0
    return MINIMUM_LIMITS.get(dtype, 2 * torch.finfo(dtype).eps)


def error_limit(dtype: torch.dtype, reference_error: float, condition: float) -> float:
    """The reference's error in a 16-bit type is mostly one last rounding, which varies less than a sum's."""
    if not dtype.is_floating_point:
        return 0
    factor = 4 if dtype.itemsize >= 4 else 2
    return max(minimum_limit(dtype), factor * reference_error, CONDITION_FACTOR * min(condition, MAX_CONDITION))


def largest_error(output: torch.Tensor, exact: torch.Tensor) -> float:
    """max |y - r| / (|r| + rms(r)); infinite where a NaN or infinity is not matched."""
    return max((float(errors.max()) for _, errors in _errors(output, exact)), default=0.0)


def describe_mismatch(output: torch.Tensor, exact: torch.Tensor, limit: float) -> str:
    wrong, worst, worst_at, first, last = 0, 0.0, 0, None, 0
    for start, errors in _errors(output, exact):
        places = (errors > limit).nonzero()[:, 0]
        if len(places):
            wrong += len(places)
            first, last = start + int(places[0]) if first is None else first, start + int(places[-1])
            if (largest := float(errors.max())) > worst:
                worst, worst_at = largest, start + int(errors.argmax())

    def index(flat: int) -> list[int]:
        return [int(part) for part in torch.unravel_index(torch.tensor(flat), output.shape)]

    got, expected = (tensor.reshape(-1)[worst_at].item() for tensor in (output, exact))
    values = f"got {got:.8g}, expected {expected:.8g}"
    if math.isnan(got):
        values += " (NaN is also what memory that was never written holds)"
    elif limit:
        values += f" (scaled error {worst:.2g}, limit {limit:.2g})"
    if output.numel() == 1:
        return f"is wrong: {values}."
    return (
        f"is wrong in {wrong} of {output.numel()} values, from index {index(first or 0)} to {index(last)}. "
        f"The worst is at {index(worst_at)}: {values}."
    )


def _errors(output: torch.Tensor, exact: torch.Tensor) -> Iterator[tuple[int, torch.Tensor]]:
    """Each chunk's start and its elements' errors."""
    if not exact.numel():
        return
    outputs, exacts = (tensor.reshape(-1).split(CHUNK_ELEMENTS) for tensor in (output, exact))
    starts = range(0, exact.numel(), CHUNK_ELEMENTS)
    if not output.is_floating_point():
        for start, y, r in zip(starts, outputs, exacts, strict=True):
            yield start, (y != r).double()
        return
    norm = math.hypot(*(float(r.double().nan_to_num(0, 0, 0).norm()) for r in exacts))
    # Values too small for the output's type may be flushed to zero.
    scale = norm / math.sqrt(exact.numel()) + torch.finfo(output.dtype).tiny
    for start, y, r in zip(starts, outputs, exacts, strict=True):
        y, r = y.double(), r.double()
        errors = ((y - r).abs() / (r.abs() + scale)).nan_to_num(math.inf, math.inf)
        yield start, errors.masked_fill_((y == r) | (y.isnan() & r.isnan()), 0)
