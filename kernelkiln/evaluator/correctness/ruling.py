"""Decides whether one call's outputs are right."""

import contextlib
import functools
import itertools
import math
from typing import Any

import torch

from kernelkiln.evaluator.correctness import compare
from kernelkiln.evaluator.correctness.choices import Choices, review_choices
from kernelkiln.evaluator.correctness.fences import is_poison
from kernelkiln.evaluator.correctness.reference import Reference
from kernelkiln.evaluator.correctness.tolerance import (
    CONDITION_FACTOR,
    FLOAT32_ROUNDING,
    MIN_SHARE_OF_USUAL_SCALE,
    Allowance,
)
from kernelkiln.evaluator.faults import Refusal

# Each try moves a value across a nearby step about half the time.
JUMP_TRIES = 24
# A value that moved by this many limits has not merely been rounded.
JUMP_LIMITS = 10
# In a gradient, one value on the other side of a step moves a whole row, by amounts large and small.
SPREAD_SHARE = 0.25
NARROWER_TYPES = (torch.bfloat16, torch.float16)


class Ruling:
    def __init__(
        self, reference: Reference, inputs: list[Any], outputs: list[torch.Tensor], varied: bool, slack: float = 1
    ) -> None:
        self._slack = slack
        self._reference, self._inputs, self._outputs, self._varied = reference, inputs, outputs, varied
        self._forced: dict[int, torch.Tensor] = {}
        self._faults: dict[int, str] = {}
        self._exacts = reference.exact(inputs)

    def largest_error(self) -> float | None:
        """None where the reference has no dependable answer on varied inputs. Raises Refusal for a wrong output."""
        pairs = zip(self._outputs, self._exacts, strict=True)
        if any(not output.is_floating_point() and not torch.equal(output, exact) for output, exact in pairs):
            self._follow_its_choices()
        errors = [self._error(number) for number in range(len(self._outputs))]
        return None if None in errors else max(filter(None, errors), default=0.0)

    def _error(self, number: int) -> float | None:
        output, exact = self._outputs[number], self._exacts[number]
        allowance = self._reference.allowance(output)
        error = compare.largest_error(output, exact, allowance.fixed_scale)
        if error <= allowance.minimum:
            return error  # most do, and nothing below is computed

        scale = self._scale(number, allowance)
        reference_error = compare.rounding_error(self._natives[number], exact, scale)
        condition = compare.rounding_error(self._jittered[number].to(_widest(output)), exact, scale)
        if self._varied and (bool(exact.isnan().any()) or not allowance.is_sound(reference_error, condition)):
            return None
        limit = self._slack * allowance.limit(reference_error, condition)
        if (error := compare.largest_error(output, exact, scale)) <= limit:
            return error
        if torch.equal(output, self._natives[number]) and not allowance.chosen:
            return 0.0
        if self._only_jumped(number, limit, scale):
            return limit
        which = self._reference.facts.output_name(number)
        mismatch = compare.describe_mismatch(output, exact, limit, scale)
        symptom = self._faults.get(number) or _symptom(output, exact, self._inputs, error)
        raise Refusal("incorrect", f"{which} {symptom}. It {mismatch}" if symptom else f"{which} {mismatch}")

    def _scale(self, number: int, allowance: Allowance) -> float:
        if allowance.fixed_scale is not None:
            return allowance.fixed_scale
        floor = MIN_SHARE_OF_USUAL_SCALE * self._reference.usual_scales[number] if self._varied else 0
        return max(compare.root_mean_square(self._exacts[number]), floor)

    def _follow_its_choices(self) -> None:
        with Choices() as exact:
            exacts = self._reference.exact(self._inputs)
        with Choices() as rounded:
            self._reference.native(self._inputs)
        self._forced, self._faults = review_choices(self._outputs, exacts, exact, rounded)
        with self._its_choices():
            self._exacts = self._reference.exact(self._inputs)

    def _only_jumped(self, number: int, limit: float, scale: float) -> bool:
        """Whether each wrong value is what a step, such as floor or a threshold, gives for inputs within rounding."""
        output, exact = self._outputs[number], self._exacts[number]
        spreads = self._reference.facts.backward is not None
        places = compare.few_wrong_places(
            output, exact, limit, scale, SPREAD_SHARE if spreads else compare.MAX_JUMP_SHARE
        )
        if places is None:
            return False
        others = (self._jitter(CONDITION_FACTOR * FLOAT32_ROUNDING) for _ in range(JUMP_TRIES))
        for outputs in itertools.chain([self._natives], others):
            got, expected, other = (tensor.reshape(-1)[places] for tensor in (output, exact, outputs[number]))
            moved, apart = compare.errors_of(other, expected, scale), compare.errors_of(got, other, scale)
            jumped = moved > JUMP_LIMITS * limit
            if spreads:
                jumped |= ((moved > limit) & (moved > JUMP_LIMITS * apart)).any()
            places = places[~(jumped & (apart <= limit))]
            if not len(places):
                return True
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
        return Choices(self._forced) if self._forced else contextlib.nullcontext()


def _widest(output: torch.Tensor) -> torch.dtype:
    return torch.float64 if output.is_floating_point() else output.dtype


def _symptom(output: torch.Tensor, exact: torch.Tensor, inputs: list[Any], error: float) -> str | None:
    """The kind of fault, where the values show it."""
    if unwritten := int((is_poison(output) & (output != exact)).sum()):
        passed_on = "" if output.is_cuda else ", or computed from memory that never was"  # a CPU keeps a NaN's bits
        return f"has {unwritten} {'value that was' if unwritten == 1 else 'values that were'} never written{passed_on}"
    if error == math.inf and bool((exact.float().isfinite() & ~output.float().isfinite()).any()):
        return "has NaN or infinity where the reference does not: an overflow, or a read of stray or unwritten memory"
    if output.numel() > 1 and not bool(output.float().any()):
        return "is all zeros"
    tensors = [value for value in inputs if isinstance(value, torch.Tensor) and value.dtype == output.dtype]
    if any(torch.equal(output, given) for given in tensors):
        return "is a copy of the input"
    is_near = output.dtype == torch.float32 and error < Allowance(torch.bfloat16).minimum
    if is_near and any(torch.equal(output.to(kind).float(), output) for kind in NARROWER_TYPES):
        return "has only half precision"
    if output.numel() == 1 and output.is_floating_point() and float(exact):
        return f"is {abs(float(output) / float(exact) - 1):.2%} off"
    return None
