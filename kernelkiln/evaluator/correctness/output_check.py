"""Decides whether one call's outputs are right."""

import contextlib
import functools
import math
from typing import Any

import torch

from kernelkiln.evaluator.correctness import special_values
from kernelkiln.evaluator.correctness.index_ties import IndexChoices, review_choices
from kernelkiln.evaluator.correctness.input_variations import OWN, Variation
from kernelkiln.evaluator.correctness.redzones import bits, is_poison
from kernelkiln.evaluator.correctness.reference import Reference
from kernelkiln.evaluator.correctness.special_value_rules import Demands
from kernelkiln.evaluator.faults import Fault
from kernelkiln.numerics import comparison
from kernelkiln.numerics.tolerance import (
    CONDITION_FACTOR,
    FLOAT32_ROUNDING,
    MIN_SHARE_OF_USUAL_SCALE,
    Allowance,
)

# A try moves a quotient of two inputs across a step at least one time in four. After this many in a row that
# explain no further value, the chance that a right one is left is under 1e-7.
JUMP_TRIES = 60
# A value that moved by this many limits has not merely been rounded.
JUMP_LIMITS = 10
# 16-bit inputs lie exactly on a step far more often than real numbers do: in int8 quantisation, up to this share of a
# row. In a gradient, one value on the other side of a step moves a whole row.
MAX_SHARE_ON_STEPS = 0.25
# An update may be far below the tolerance of the tensor that it goes to, as a step of 1e-5 is. It is then wrong if
# it is off by the first share of its own size, where PyTorch's is within the second.
WRONG_UPDATE, SOUND_UPDATE = 0.5, 0.05
NARROWER_TYPES = (torch.bfloat16, torch.float16)


class OutputCheck:
    """`inputs` and `outputs` are as `Reference` has them: with the state before the call, and all that it writes."""

    def __init__(
        self,
        reference: Reference,
        inputs: list[Any],
        outputs: list[torch.Tensor],
        variation: Variation,
        slack: float = 1,
    ) -> None:
        self._slack, self._variation = slack, variation
        self._reference, self._inputs, self._outputs = reference, inputs, outputs
        self._before = dict(enumerate(reference.written_among(inputs), start=len(reference.facts.outputs)))
        self._forced: dict[int, torch.Tensor] = {}
        self._faults: dict[int, str] = {}
        self._exacts = reference.exact(inputs)

    def largest_error(self) -> float | None:
        """None where the reference has no dependable answer on varied inputs. Raises Fault for a wrong result."""
        pairs = zip(self._outputs, self._exacts, strict=True)
        if any(not output.is_floating_point() and not torch.equal(output, exact) for output, exact in pairs):
            self._follow_its_choices()
        errors = [self._error(number) for number in range(len(self._outputs))]
        for number in self._before if self._variation == OWN else ():
            self._makes_the_update(number)
        return None if None in errors else max(filter(None, errors), default=0.0)

    def _error(self, number: int) -> float | None:
        output, exact = self._outputs[number], self._exacts[number]
        allowance = self._reference.allowance(output)
        measure = comparison.largest_error_where_finite if self._variation.is_special else comparison.largest_error
        if (error := measure(output, exact, allowance.fixed_scale)) <= allowance.minimum:
            return error  # most do, and nothing below is computed

        scale, native = self._scale(number, allowance), self._natives[number]
        jittered = self._jittered[number].to(_widest(output))
        if self._variation.is_special:
            output, exact, native, jittered = self._as_demanded(number, scale, native, jittered)
        reference_error, condition = (comparison.rounding_error(own, exact, scale) for own in (native, jittered))
        has_new_nan = not self._variation.is_special and bool((exact.isnan() & ~self._was_nan(number)).any())
        if self._variation != OWN and (has_new_nan or not allowance.is_sound(reference_error, condition)):
            return None
        limit = self._slack * allowance.limit(reference_error, condition)
        if (error := comparison.largest_error(output, exact, scale)) <= limit:
            return error
        if torch.equal(output, native) and not allowance.chosen:
            return 0.0
        if not self._variation.is_special:
            output, exact = self._as_demanded(number, scale)
        if self._only_jumped(number, output, exact, limit, scale):
            return limit
        raise Fault("incorrect", self._describe(number, output, exact, limit, scale))

    def _as_demanded(self, number: int, scale: float, *variants: torch.Tensor) -> list[torch.Tensor]:
        """The kernel's result, the expected one and these variants of it, each with zeros where nothing is demanded."""
        output, exact = self._outputs[number], self._exacts[number]
        if number in self._faults:
            return [output, exact, *variants]
        demands = Demands(self._reference, self._inputs, self._variation, self._forced)
        expected, free = demands.of(number, output, exact, self._natives[number], scale)
        if not (self._variation.is_special or bool(free.any())):
            return [output, exact, *variants]
        judged = (torch.where(comparison.is_finite(exact), own, expected.to(own.dtype)) for own in variants)
        return [torch.where(free, own.new_zeros(()), own) for own in (output, expected, *judged)]

    def _was_nan(self, number: int) -> torch.Tensor:
        """A tensor that is written in part keeps the NaN that it came with."""
        return self._before[number].isnan() if number in self._before else torch.tensor(False)

    def _makes_the_update(self, number: int) -> None:
        output, exact, before = self._outputs[number], self._exacts[number], self._before[number]
        if not output.is_floating_point():
            return

        def distance(tensor: torch.Tensor) -> float:
            return comparison.root_mean_square(tensor.double() - exact)

        size = distance(before)
        if distance(output) > WRONG_UPDATE * size and distance(self._natives[number]) < SOUND_UPDATE * size:
            how = f"is off by {distance(output) / size:.0%} of the change that the reference makes to it"
            which = self._reference.facts.output_name(number)
            raise Fault("incorrect", f"{which} {self._if_unwritten(number) or how}.")

    def _if_unwritten(self, number: int) -> str | None:
        output = self._outputs[number]
        if number in self._before and torch.equal(bits(output), bits(self._before[number].to(output.dtype))):
            return "is as it was before the call, and the reference writes it in place"
        return None

    def _describe(self, number: int, output: torch.Tensor, exact: torch.Tensor, limit: float, scale: float) -> str:
        facts, error = self._reference.facts, comparison.largest_error(output, exact, scale)
        which, mismatch = facts.output_name(number), comparison.describe_mismatch(output, exact, limit, scale)
        symptom = (
            self._faults.get(number)
            or self._if_unwritten(number)
            or _symptom(output, exact, self._inputs, error, self._variation.is_special)
        )
        words = f"{which} {symptom}. It {mismatch}" if symptom else f"{which} {mismatch}"
        named = {given.name: value for given, value in zip(facts.inputs, self._inputs, strict=False)}
        index = comparison.worst_index(output, exact, scale)
        return words + special_values.describe(named, self._variation, output.shape, index)

    def _scale(self, number: int, allowance: Allowance) -> float:
        if allowance.fixed_scale is not None:
            return allowance.fixed_scale
        # Special values can leave a handful of finite results, too few to have a scale of their own.
        share = 1 if self._variation.is_special else MIN_SHARE_OF_USUAL_SCALE
        floor = 0 if self._variation == OWN else share * self._reference.usual_scales[number]
        return max(comparison.root_mean_square(self._exacts[number]), floor)

    def _follow_its_choices(self) -> None:
        with IndexChoices() as exact:
            exacts = self._reference.exact(self._inputs)
        with IndexChoices() as rounded:
            self._reference.native(self._inputs)
        self._forced, self._faults = review_choices(self._outputs, exacts, exact, rounded)
        with self._its_choices():
            self._exacts = self._reference.exact(self._inputs)

    def _only_jumped(self, number: int, output: torch.Tensor, exact: torch.Tensor, limit: float, scale: float) -> bool:
        """Whether each wrong value is what a step, such as floor or a threshold, gives for inputs within rounding."""
        if (places := comparison.few_wrong_places(output, exact, limit, scale, MAX_SHARE_ON_STEPS)) is None:
            return False
        variant, tries = self._natives, 0
        while tries < JUMP_TRIES:
            got, expected, other = (tensor.reshape(-1)[places] for tensor in (output, exact, variant[number]))
            moved, apart = comparison.errors_of(other, expected, scale), comparison.errors_of(got, other, scale)
            jumped = moved > JUMP_LIMITS * limit
            if self._reference.facts.backward:  # by amounts large and small
                jumped |= ((moved > limit) & (moved > JUMP_LIMITS * apart)).any()
            if not len(left := places[~(jumped & (apart <= limit))]):
                return True
            places, tries = left, tries + 1 if len(left) == len(places) else 0
            variant = self._jitter(CONDITION_FACTOR * FLOAT32_ROUNDING)
        return False

    @functools.cached_property
    def _natives(self) -> list[torch.Tensor]:
        with self._its_choices():
            return self._reference.native(self._inputs)

    @functools.cached_property
    def _jittered(self) -> list[torch.Tensor]:
        return self._jitter(FLOAT32_ROUNDING)

    def _jitter(self, share: float) -> list[torch.Tensor]:
        with self._its_choices():
            return self._reference.exact(self._inputs, share)

    def _its_choices(self) -> contextlib.AbstractContextManager[object]:
        return IndexChoices(self._forced) if self._forced else contextlib.nullcontext()


def _widest(output: torch.Tensor) -> torch.dtype:
    return torch.float64 if output.is_floating_point() else output.dtype


def _symptom(output: torch.Tensor, exact: torch.Tensor, inputs: list[Any], error: float, special: bool) -> str | None:
    """The kind of fault, where the values show it."""
    if unwritten := int((is_poison(output) & (output != exact)).sum()):
        passed_on = "" if output.is_cuda else ", or computed from memory that never was"  # a CPU keeps a NaN's bits
        return f"has {unwritten} {'value that was' if unwritten == 1 else 'values that were'} never written{passed_on}"
    if error == math.inf and bool((exact.float().isfinite() & ~output.float().isfinite()).any()):
        causes = (
            "inf - inf, 0 * inf, 0 * NaN or 0 / 0" if special else "an overflow, or a read of stray or unwritten memory"
        )
        return f"has NaN or infinity where the reference does not: {causes}"
    if special and bool((output.float().isfinite() & ~exact.float().isfinite()).any()):
        return "is finite where the reference is not, which hides a diverged step (fmaxf and fminf drop a NaN)"
    if output.numel() > 1 and not (special or bool(output.float().any())):
        return "is all zeros"
    tensors = [value for value in inputs if isinstance(value, torch.Tensor) and value.dtype == output.dtype]
    if any(torch.equal(output, given) for given in tensors):
        return "is a copy of the input"
    is_near = output.dtype == torch.float32 and error < Allowance(torch.bfloat16).minimum
    if is_near and any(torch.equal(output.to(kind).float(), output) for kind in NARROWER_TYPES):
        return "has only half precision"
    if output.numel() == 1 and output.is_floating_point() and 0 < abs(float(exact)) < math.inf:
        return f"is {abs(float(output) / float(exact) - 1):.2%} off"
    return None
