"""Decides whether one call's outputs match the reference's. The judge and an export's self-test both call this."""

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch

from . import batching, comparison, storage_types
from .choice_search import ChoiceSearch
from .nearby_errors import NearbyErrors
from .reference_runs import ReferenceRuns, RunnableReference
from .tolerance import LOOSEST_LIMIT, MAX_CONDITION_ALLOWANCE, MINIMUM_LIMITS, QUANTISED_AS

# Jittering the inputs moves a quotient of two of them across a step at least one time in four. After this many tries
# in a row that explain no further value, the chance that a right value is left unexplained is under 1e-7.
JUMP_TRIES = 60
# A value that moved by this many times the error limit has not merely been rounded.
JUMP_LIMITS = 10
# 16-bit inputs lie exactly on a step far more often than real numbers do: in int8 quantisation, up to this share of a
# row. In a gradient, one value on the other side of a step moves a whole row.
MAX_SHARE_ON_STEPS = 0.25
# Where a few values cancel, one run of PyTorch can be lucky. So before a refusal it runs on this many nearby inputs.
NEARBY_RUNS = 16
# The number of quantised values that round the other way may be this many standard deviations above its mean.
ROUNDING_DEVIATIONS = 5
# A root mean square varies far less between runs than a largest error does.
TYPICAL_ERROR_FACTOR = 2
TOO_MANY_TIES = (
    " The reference has more ways to break these rows' ties than can be tried, so if that is the only difference,"
    " take the lowest index first."
)


class WrongOutput(Exception):
    """An output is further from the reference's than rounding, ties or steps explain."""


class Unspecified(NamedTuple):
    """Marks the places in a result where any value is accepted. `expected` replaces the reference's result."""

    free: torch.Tensor
    expected: torch.Tensor


class _Excess(NamedTuple):
    error: float
    limit: float
    scale: float
    condition: float


class OutputComparison:
    """The rules for a task's own inputs. The judge's subclass adds those for varied inputs and special values.

    `names` are the results' names in messages.
    """

    has_special_values = False
    has_own_inputs = True
    slack: float = 1
    """Multiplies the error limit."""

    def __init__(
        self,
        reference: RunnableReference,
        inputs: list[Any],
        outputs: list[torch.Tensor],
        is_backward: bool,
        names: Sequence[str] = (),
    ) -> None:
        self._inputs, self._stored, self._is_backward = inputs, outputs, is_backward
        self._names = names or [f"Result {number + 1}" for number in range(len(outputs))]
        self._outputs = list(map(storage_types.decoded, outputs))
        self._allowances = list(map(reference.allowance, self._outputs))
        self._runs = ReferenceRuns(reference, inputs)
        self._before: dict[int, torch.Tensor] = {}
        """What each tensor that is written in place held before the call."""
        self._index_faults: dict[int, str] = {}
        self._search: ChoiceSearch | None = None
        self._unspecified: dict[int, Unspecified] = {}

    def errors(self) -> list[float | None]:
        """Gives each output's scaled error, or None where the inputs decide nothing. Raises for a wrong output."""
        errors = self._measure()
        has_other_integers = any(e and not y.is_floating_point() for e, y in zip(errors, self._outputs, strict=True))
        if has_other_integers and self._choose_as_the_kernel_did():
            errors = self._measure()
        excesses = self._apply_limits(errors)
        if excesses and self._choose_as_the_kernel_did():
            excesses = self._apply_limits(errors := self._measure())
        self._allow_for_luck(errors, excesses)
        for number, excess in excesses.items():
            errors[number] = self._excuse(number, excesses.keys(), excess)
        if self.has_own_inputs:
            self._check_quantised_rounding()
            self._check_typical_errors(errors)
        return errors

    def _measure(self) -> list[float | None]:
        """Gives each output's error. Most calls pass on this, with no further run of the reference."""
        results = [
            comparison.Result(
                self._snapped(number, output, exact), exact, allowance.fixed_scale, self._before.get(number)
            )
            for number, (output, exact, allowance) in enumerate(
                zip(self._outputs, self._runs.exact, self._allowances, strict=True)
            )
        ]
        return list(comparison.largest_errors(results, self.has_special_values))

    def _apply_limits(self, errors: list[float | None]) -> dict[int, _Excess]:
        """Measures again each output that is past its minimum limit, and gives those that are past their full one."""
        numbers = [number for number, error in enumerate(errors) if error and error > self._allowances[number].minimum]
        self._unspecified = self._find_unspecified(numbers) if numbers and self.has_special_values else {}
        excesses = {}
        for number in numbers:
            allowance, scale, runs = self._allowances[number], self._scale(number), self._runs
            output, exact, rounded = self._comparable(number, runs.rounded[number])
            reference_error, condition = comparison.rounding_error(rounded, exact, scale), 0.0
            errors[number] = error = comparison.largest_error(output, exact, scale)
            # The condition costs another wide run. It can only excuse: this error, or the check of an update.
            if error > self.slack * allowance.limit(reference_error, 0) or number in self._before:
                condition = comparison.rounding_error(self._comparable(number, runs.jittered[number])[2], exact, scale)
            limit = self.slack * allowance.limit(reference_error, condition)
            if self._is_inconclusive(number, allowance.is_sound(reference_error, condition)):
                errors[number] = None
            elif error > limit and torch.equal(self._outputs[number], runs.native[number]) and not allowance.chosen:
                errors[number] = 0.0
            elif error > limit:
                excesses[number] = _Excess(error, limit, scale, condition)
        return excesses

    def _allow_for_luck(self, errors: list[float | None], excesses: dict[int, _Excess]) -> None:
        """Drops the excesses that PyTorch's own errors on nearby inputs explain."""
        doubts = {}
        for number, excess in excesses.items():
            allowance, (output, exact) = self._allowances[number], self._comparable(number)
            if output.is_floating_point() and math.isfinite(excess.error) and not allowance.chosen:
                doubts[number] = NearbyErrors(output, exact, excess.scale, excess.limit, allowance, self.slack)
        for native, exact_there in self._runs.on_nearby_inputs(NEARBY_RUNS if doubts else 0):
            for number, doubt in list(doubts.items()):
                if native[number].shape == exact_there[number].shape == self._outputs[number].shape:
                    doubt.add(*self._where_specified(number, native[number], exact_there[number]))
                if doubt.explain_the_output(is_capped=self.has_own_inputs):
                    errors[number] = min(excesses.pop(number).error, LOOSEST_LIMIT)
                    del doubts[number]
            if not doubts:
                break

    def _excuse(self, number: int, wrong: Collection[int], excess: _Excess) -> float | None:
        """Gives the limit if an output is past it only at steps or undefined values. Otherwise raises."""
        if self._search and self._search.has_too_many_outcomes and self._is_inconclusive(number, is_sound=False):
            return None
        if self._is_backward and (error := self._error_on_native_sides(number, excess)) is not None:
            return error
        if not (self._unspecified or self.has_special_values):
            self._unspecified = self._find_unspecified(wrong)
        output, exact = self._comparable(number)
        if self._only_crossed_steps(number, output, exact, excess.limit, excess.scale):
            return excess.limit
        raise self._failure(number, self._describe(number, output, exact, excess.limit, excess.scale))

    def _error_on_native_sides(self, number: int, excess: _Excess) -> float | None:
        """Gives a gradient's error if it is right with each ReLU on PyTorch's side, as the forward's output shows."""
        exact, output = self._runs.exact_on_native_sides[number], self._outputs[number]
        if exact is self._runs.exact[number]:
            return None
        native, expected = self._where_specified(number, self._runs.rounded[number], exact)
        rounding = comparison.rounding_error(native, expected, excess.scale)
        (error,) = comparison.largest_errors([comparison.Result(output, exact, excess.scale)], self.has_special_values)
        return error if error <= self.slack * self._allowances[number].limit(rounding, excess.condition) else None

    def _scale(self, number: int) -> float:
        """A tensor that is written in part, such as a cache, has the scale of the values that are written."""
        if (fixed := self._allowances[number].fixed_scale) is not None:
            return fixed
        if self._is_cancelled_gradient(number):
            return self._cancelled_gradients[number]
        return comparison.root_mean_square(self._runs.exact[number], self._before.get(number))

    def _is_cancelled_gradient(self, number: int) -> bool:
        return number in self._cancelled_gradients

    @functools.cached_property
    def _cancelled_gradients(self) -> dict[int, float]:
        return self._runs.cancelled_gradients(len(self._before)) if self._is_backward else {}

    def _is_inconclusive(self, number: int, is_sound: bool) -> bool:
        """The task's own inputs always decide, however ill-conditioned they are."""
        return False

    def _describe(self, number: int, output: torch.Tensor, exact: torch.Tensor, limit: float, scale: float) -> str:
        """Says what is wrong with an output, in words that follow its name."""
        symptom, text = (
            self._symptom(number, output, exact, scale),
            comparison.describe_mismatch(output, exact, limit, scale),
        )
        advice = TOO_MANY_TIES if self._search and self._search.has_too_many_outcomes else ""
        return (f"{symptom}. It {text}" if symptom else text) + advice

    def _symptom(self, number: int, output: torch.Tensor, exact: torch.Tensor, scale: float) -> str | None:
        return self._index_faults.get(number)

    def _failure(self, number: int, description: str) -> Exception:
        return WrongOutput(f"{self._names[number]} {description}")

    def _find_unspecified(self, numbers: Collection[int]) -> dict[int, Unspecified]:
        """Finds the places where any value is accepted, with one run of the reference for all these results."""
        perturbed, found = self._runs.with_undefined_values_changed(), {}
        for number in numbers:
            exact, limit = self._runs.exact[number], self._allowances[number].minimum
            found[number] = Unspecified(comparison.differs(perturbed[number], exact, limit, self._scale(number)), exact)
        return found

    def _comparable(self, number: int, *variants: torch.Tensor) -> list[torch.Tensor]:
        """Gives the kernel's result, the expected one and `variants`, with zeros where any value is accepted."""
        exact = self._runs.exact[number]
        output, *others = (self._snapped(number, run, exact) for run in (self._outputs[number], *variants))
        if number in self._index_faults or number not in self._unspecified:
            return [output, exact, *others]
        free, expected = self._unspecified[number]
        patched = (torch.where(exact.isfinite(), run, expected.to(run.dtype)) for run in others)
        return [torch.where(free, run.new_zeros(()), run) for run in (output, expected, *patched)]

    def _snapped(self, number: int, result: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
        """Sets aside the float8 or float4 values that rounded to a neighbour. Another rule counts those."""
        is_users = self._allowances[number].chosen
        return result if is_users else storage_types.snapped(result, exact, self._stored[number].dtype)

    def _where_specified(self, number: int, run: torch.Tensor, exact: torch.Tensor) -> list[torch.Tensor]:
        """Gives a run's result and the exact one, with zeros where either is not finite or any value is accepted."""
        counts = run.isfinite() & exact.isfinite()
        if number in self._unspecified:
            counts &= ~self._unspecified[number].free
        return [
            torch.where(counts, values, values.new_zeros(())) for values in (self._snapped(number, run, exact), exact)
        ]

    def _choose_as_the_kernel_did(self) -> bool:
        """Has the reference follow the kernel's valid choices among ties and at thresholds, if it has not yet."""
        if self._search or not self._runs.choices:
            return False
        runs, limits = self._runs, []
        for number, allowance in enumerate(self._allowances):
            scale, variants = self._scale(number), (runs.rounded[number], runs.jittered[number])
            pairs = (self._where_specified(number, run, runs.exact[number]) for run in variants)
            errors = (comparison.rounding_error(run, exact, scale) for run, exact in pairs)
            limits.append((self.slack * allowance.limit(*errors), scale))

        def excess(number: int, exact: torch.Tensor) -> torch.Tensor:
            (limit, scale), output = limits[number], self._outputs[number]
            if exact.shape != output.shape:
                return torch.ones_like(output, dtype=torch.float64)
            errors = comparison.errors_of(self._snapped(number, output, exact), exact, scale, self.has_special_values)
            return errors.masked_fill_(errors <= limit, 0).clamp_(max=1)

        self._search = search = ChoiceSearch(runs.run_exact, self._outputs, excess, *runs.leeway())
        search.search(is_thorough=self.has_own_inputs)
        returned, self._index_faults = search.review_returned_indices()
        self._runs = runs.following(search.results, search.made, returned)
        return True

    def _only_crossed_steps(
        self, number: int, output: torch.Tensor, exact: torch.Tensor, limit: float, scale: float
    ) -> bool:
        """Whether each wrong value is what a step, such as floor or a threshold, gives for inputs within rounding."""
        if (places := comparison.few_wrong_places(output, exact, limit, scale, MAX_SHARE_ON_STEPS)) is None:
            return False
        variant, tries = self._runs.native, 0
        while len(places) and tries < JUMP_TRIES:
            got, expected, other = (tensor.reshape(-1)[places] for tensor in (output, exact, variant[number]))
            moved = comparison.errors_of(other, expected, scale)
            apart = comparison.errors_of(self._snapped(number, got, other), other, scale)
            jumped = moved > JUMP_LIMITS * limit
            if self._is_backward:  # one crossing moves many gradients, by amounts large and small
                jumped |= ((moved > limit) & (moved > JUMP_LIMITS * apart)).any()
            if not len(left := places[~(jumped & (apart <= limit))]):
                return True
            places, tries = left, tries + 1 if len(left) == len(places) else 0
            variant = self._runs.within_rounding()
        return not len(places)

    def _check_typical_errors(self, errors: list[float | None]) -> None:
        """Under autocast, a few ReLUs on the other side raise a gradient's limit. Its typical error must stay small."""
        for number, (error, allowance) in enumerate(zip(errors, self._allowances, strict=True)):
            if self._is_backward and allowance.autocast and not allowance.chosen and (error or 0) > allowance.minimum:
                runs = self._outputs[number], self._runs.rounded[number]
                pairs = (self._where_specified(number, run, self._runs.exact[number]) for run in runs)
                own, theirs = (
                    comparison.root_mean_square(run - exact) / (self._scale(number) or 1) for run, exact in pairs
                )
                if own > self.slack * max(TYPICAL_ERROR_FACTOR * theirs, MAX_CONDITION_ALLOWANCE):
                    raise self._failure(
                        number, f"is off by {own:.1%} in root mean square, and PyTorch's by {theirs:.1%}."
                    )

    def _check_quantised_rounding(self) -> None:
        """Refuses float8 or float4 values that are a neighbour of the reference's more often than rounding explains.

        A relative error of e before the cast moves about e / eps of the values. Truncation moves half of them.
        """
        for number, (stored, output) in enumerate(zip(self._stored, self._outputs, strict=True)):
            if not storage_types.is_quantised_float(stored.dtype) or self._allowances[number].chosen:
                continue
            exact, before = self._runs.exact[number], self._before.get(number)

            def is_neighbour(run: torch.Tensor, number: int = number, exact: torch.Tensor = exact) -> torch.Tensor:
                return (run != exact) & (self._snapped(number, run, exact) == exact)

            blank = 0 if before is None else storage_types.decoded(before)
            is_written, is_off = ((exact != blank) | (output != blank)) & exact.isfinite(), is_neighbour(output)
            written, off = batching.to_host([is_written.sum(), is_off.sum()])
            expected = self.slack * written * MINIMUM_LIMITS[QUANTISED_AS] / storage_types.spacing(stored.dtype)[0]
            if off <= _at_most(expected):
                continue
            # PyTorch may round as often, and values may lie exactly on a step, of which jitter moves half.
            native, on_steps = (
                is_neighbour(run[number]).sum() for run in (self._runs.rounded, self._runs.within_rounding())
            )
            if off > _at_most(max(expected, 2 * float(native), expected + 2 * float(on_steps))):
                smaller = float((is_off & (output.abs() < exact.abs())).sum()) / off
                raise self._failure(
                    number,
                    f"has {off:.0f} of {written:.0f} values one step from the reference's, {smaller:.0%} of them "
                    "nearer to zero. Rounding explains far fewer: check the scale, and round as the reference does.",
                )


def _at_most(expected: float) -> float:
    return expected + ROUNDING_DEVIATIONS * math.sqrt(expected) + 1
