"""Checks the change to a tensor that is written in place, which may be far below that tensor's own tolerance.

Weight decay, for one, moves a parameter by 6e-5 of itself.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from kernelkiln.numerics import comparison
from kernelkiln.numerics.batching import chunked, flat_chunks, largest, measure_each, squares, to_host, total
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
    """How far one run's update is from the exact one."""

    norm: float
    """The norm of the error, as a share of the update's."""
    largest: float
    """The largest scaled error of one value's update."""
    has_many_wrong: bool


def first_wrong_update(updates: Mapping[int, Update], runs: ReferenceRuns, is_own: bool) -> tuple[int, str] | None:
    """Gives the number of a result whose update is wrong, and why. `is_own` says that the inputs are the task's own."""
    checked = {number: update for number, update in updates.items() if is_own or update.has_finer_limit}
    results = [
        (update.limit if update.has_finer_limit else None, (update.before, update.after, runs.exact[number]))
        for number, update in checked.items()
    ]
    for (number, update), is_right in zip(checked.items(), measure_each(_is_surely_right, results), strict=True):
        if is_right:
            continue
        exact = runs.exact[number]
        found = _distance(update, update.after, exact, update.limit)
        if is_own and found.norm > WRONG_UPDATE and _distance(update, runs.rounded[number], exact).norm < SOUND_UPDATE:
            return number, f"is off by {found.norm:.0%} of the change that the reference makes to it."
        if found.has_many_wrong:
            rounding, condition = (
                _distance(update, run[number], exact).largest for run in (runs.rounded, runs.jittered)
            )
            limit = max(update.limit, update.slack * update.allowance.limit(rounding, condition))
            is_sound = update.allowance.is_sound(rounding, condition)
            if is_sound and _distance(update, update.after, exact, limit).has_many_wrong:
                return number, _describe(update, exact, found.norm)
    return None


def _is_surely_right(limit: float | None, *matrices: torch.Tensor) -> torch.Tensor:
    """Applies a stricter form of both rules to each row, in a third of the passes."""
    sizes, errors, worst, width = [], [], [], matrices[0].shape[1]
    for before, after, exact in chunked(*matrices):
        sizes.append(squares((wide := exact.double()) - before))
        errors.append(squares(error := wide - after))
        if limit and width:
            worst.append(error.abs_().sub_(wide.abs(), alpha=STORED_ROUNDINGS * torch.finfo(after.dtype).eps).amax(1))
    is_right = total(errors) <= WRONG_UPDATE**2 * total(sizes)
    return is_right & (largest(worst) <= limit * (total(sizes) / width).sqrt()) if limit and worst else is_right


def _distance(update: Update, after: torch.Tensor, exact: torch.Tensor, limit: float = 0) -> _Distance:
    sizes, counts, errors, worst, wrong = [], [], [], [], []
    for old, new in flat_chunks(update.before, exact):
        sizes.append(squares(change := _difference(new, old)))
        counts.append(change.count_nonzero())
    size, changed = total(sizes), total(counts)
    scale = (size / changed.clamp(min=1)).sqrt() + torch.finfo(update.after.dtype).tiny
    for old, got, new in flat_chunks(update.before, after, exact):
        errors.append(squares(error := _difference(got, new).abs_()))
        magnitude = new.abs().double().nan_to_num_(0, 0)
        # Values past the tensor's own limit have been judged already, as steps or as undefined.
        is_judged = error > update.allowance.minimum * (magnitude + magnitude.mean() + scale)
        error.sub_(magnitude, alpha=STORED_ROUNDINGS * torch.finfo(update.after.dtype).eps)
        worst.append(error.div_(_difference(new, old).abs_().add_(scale)).max())
        wrong.append(((error > limit) & ~is_judged).sum())
    norm, most, count, of = to_host([(total(errors) / size).sqrt(), largest(worst), total(wrong), changed])
    return _Distance(norm, max(most, 0), update.has_finer_limit and count > max(FEW_VALUES, FEW_SHARE * of))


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
