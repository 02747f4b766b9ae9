"""Checks the change to a tensor that is written in place, which may be far below that tensor's own tolerance.

Weight decay, for one, moves a parameter by 6e-5 of itself. A call can write hundreds of tensors, so all are measured
before the host waits for the GPU.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from kernelkiln.numerics import comparison
from kernelkiln.numerics.reference_runs import ReferenceRuns
from kernelkiln.numerics.tolerance import ErrorLimit

# A whole update is wrong if it is off by the first share of its own size, where PyTorch's is within the second.
WRONG_UPDATE, SOUND_UPDATE = 0.5, 0.05
# One value's update may be off by this many roundings of the stored value, and by this scaled error. The latter leaves
# room for Adam's first bias correction, where 1 - 0.999 ** step loses three of float32's digits.
STORED_ROUNDINGS, UPDATE_LIMIT = 16, 1e-3
# A few values more than that may be off, since an update can have a step, as a sign does.
FEW_VALUES, FEW_SHARE = 2, comparison.MAX_JUMP_SHARE


@dataclass(frozen=True)
class Update:
    before: torch.Tensor
    after: torch.Tensor
    allowance: ErrorLimit
    slack: float

    @property
    def limit(self) -> float:
        return self.slack * max(UPDATE_LIMIT, self.allowance.minimum)

    @property
    def has_finer_limit(self) -> bool:
        """Roundings of a 16-bit type are wider than its tolerance, and a user's own tolerance is the only one."""
        return self.after.dtype.itemsize >= 4 and not self.allowance.chosen


@dataclass(frozen=True)
class _Distance:
    """How far one run's update is from the exact one. The values stay on the GPU."""

    norm: torch.Tensor
    """The norm of the error, as a share of the update's."""
    largest: torch.Tensor
    """The largest scaled error of one value's update."""
    excess: torch.Tensor
    """How many more than a few values are past the limit."""


def first_wrong_update(updates: Mapping[int, Update], runs: ReferenceRuns, is_own: bool) -> tuple[int, str] | None:
    """Gives the number of a result whose update is wrong, and why. `is_own` says that the inputs are the task's own."""
    checked = {number: update for number, update in updates.items() if is_own or update.has_finer_limit}
    found = [_distance(update, update.after, runs.exact[number], update.limit) for number, update in checked.items()]
    measured = iter(comparison.to_host([value for distance in found for value in (distance.norm, distance.excess)]))
    for (number, update), norm, excess in zip(checked.items(), measured, measured, strict=True):
        exact = runs.exact[number]
        if is_own and norm > WRONG_UPDATE and _distance(update, runs.rounded[number], exact, 0).norm < SOUND_UPDATE:
            return number, f"is off by {norm:.0%} of the change that the reference makes to it."
        if excess > 0:
            rounding, condition = (
                float(_distance(update, run[number], exact, 0).largest) for run in (runs.rounded, runs.jittered)
            )
            limit = max(update.limit, update.slack * update.allowance.limit(rounding, condition))
            if (
                update.allowance.is_sound(rounding, condition)
                and _distance(update, update.after, exact, limit).excess > 0
            ):
                return number, _describe(update, exact, norm)
    return None


def _distance(update: Update, after: torch.Tensor, exact: torch.Tensor, limit: float) -> _Distance:
    sizes, counts, errors, largest, wrong = [], [], [], [], []
    for old, new in comparison.chunked(update.before, exact):
        change = _difference(new, old)
        sizes.append(change.dot(change))
        counts.append(change.count_nonzero())
    size, changed = comparison.total(sizes), comparison.total(counts)
    scale = (size / changed.clamp(min=1)).sqrt() + torch.finfo(update.after.dtype).tiny
    for old, got, new in comparison.chunked(update.before, after, exact):
        error = _difference(got, new).abs_()
        errors.append(error.dot(error))
        if update.has_finer_limit and len(error):
            magnitude = new.abs().double().nan_to_num_(0, 0)
            # Values past the tensor's own limit have been judged already, as steps or as undefined.
            is_judged = error > update.allowance.minimum * (magnitude + magnitude.mean() + scale)
            error.sub_(magnitude, alpha=STORED_ROUNDINGS * torch.finfo(update.after.dtype).eps)
            error.div_(_difference(new, old).abs_().add_(scale))
            largest.append(error.max())
            wrong.append(((error > limit) & ~is_judged).sum())
    nothing = torch.zeros_like(size)
    excess = comparison.total(wrong) - (FEW_SHARE * changed).clamp(min=FEW_VALUES) if wrong else nothing
    return _Distance((comparison.total(errors) / size).sqrt(), torch.stack([nothing, *largest]).max(), excess)


def _difference(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return (first.double() - second).nan_to_num_(0, 0, 0)


def _describe(update: Update, exact: torch.Tensor, norm: float) -> str:
    got, expected = (_difference(values, update.before) for values in (update.after, exact))
    index = comparison.worst_index(got, expected, comparison.root_mean_square(expected))
    old, change, wanted = (float(values[tuple(index)]) for values in (update.before, got, expected))
    return (
        f"is off by {norm:.2%} of the change that the reference makes to it, as when a small term such as a weight "
        f"decay is left out. At {index} it was {old:.8g} and changed by {change:.6g}, and should by {wanted:.6g}."
    )
