"""Decides whether one call's outputs match the reference's. The judge and an export's self-test both call this."""

import contextlib
import functools
from typing import Any, Protocol

import torch

from . import comparison
from .tolerance import CONDITION_FACTOR, FLOAT32_ROUNDING, ErrorLimit
from .unspecified_results import IndexChoices, PerturbUndefined, review_choices

# Jittering the inputs moves a quotient of two of them across a step at least one time in four. After this many tries
# in a row that explain no further value, the chance that a right value is left unexplained is under 1e-7.
JUMP_TRIES = 60
# A value that moved by this many times the error limit has not merely been rounded.
JUMP_LIMITS = 10
# 16-bit inputs lie exactly on a step far more often than real numbers do: in int8 quantisation, up to this share of a
# row. In a gradient, one value on the other side of a step moves a whole row.
MAX_SHARE_ON_STEPS = 0.25


class WrongOutput(Exception):
    """An output is further from the reference's than rounding, ties or steps explain."""


class RunnableReference(Protocol):
    """Runs `native` in the task's dtype, and `exact` in a wider one on inputs moved by the share `jitter`."""

    def native(self, inputs: list[Any]) -> list[torch.Tensor]: ...
    def exact(self, inputs: list[Any], jitter: float = 0) -> list[torch.Tensor]: ...
    def allowance(self, output: torch.Tensor) -> ErrorLimit: ...


class OutputComparison:
    """The rules for a task's own inputs. The judge's subclass adds those for varied inputs and special values."""

    has_special_values = False
    slack: float = 1
    """Multiplies the error limit."""

    def __init__(
        self, reference: RunnableReference, inputs: list[Any], outputs: list[torch.Tensor], is_backward: bool
    ) -> None:
        self._reference, self._inputs, self._outputs, self._is_backward = reference, inputs, outputs, is_backward
        self._kernel_indices: dict[int, torch.Tensor] = {}
        self._index_faults: dict[int, str] = {}
        self._exacts = reference.exact(inputs)

    def errors(self) -> list[float | None]:
        """Gives each output's scaled error, or None where the inputs decide nothing. Raises for a wrong output."""
        pairs = zip(self._outputs, self._exacts, strict=True)
        if any(not output.is_floating_point() and not torch.equal(output, exact) for output, exact in pairs):
            self._break_ties_as_the_kernel_did()
        return [self._error(number) for number in range(len(self._outputs))]

    def _error(self, number: int) -> float | None:
        output, exact = self._outputs[number], self._exacts[number]
        allowance = self._reference.allowance(output)
        measure = comparison.largest_error_where_finite if self.has_special_values else comparison.largest_error
        if (error := measure(output, exact, allowance.fixed_scale)) <= allowance.minimum:
            return error  # most outputs pass here, with no further run of the reference

        scale = self._scale(number) if allowance.fixed_scale is None else allowance.fixed_scale
        native = self._natives[number]
        jittered = self._jittered[number].to(torch.float64 if output.is_floating_point() else output.dtype)
        if self.has_special_values:
            output, exact, native, jittered = self._zero_unspecified(number, scale, native, jittered)
        reference_error, condition = (comparison.rounding_error(run, exact, scale) for run in (native, jittered))
        if self._is_inconclusive(number, allowance.is_sound(reference_error, condition)):
            return None
        limit = self.slack * allowance.limit(reference_error, condition)
        if (error := comparison.largest_error(output, exact, scale)) <= limit:
            return error
        if torch.equal(output, native) and not allowance.chosen:
            return 0.0
        if not self.has_special_values:
            output, exact = self._zero_unspecified(number, scale)
        if self._only_crossed_steps(number, output, exact, limit, scale):
            return limit
        raise self._failure(number, output, exact, limit, scale)

    def _scale(self, number: int) -> float:
        return comparison.root_mean_square(self._exacts[number])

    def _is_inconclusive(self, number: int, is_sound: bool) -> bool:
        """The task's own inputs always decide, however ill-conditioned they are."""
        return False

    def _failure(self, number: int, output: torch.Tensor, exact: torch.Tensor, limit: float, scale: float) -> Exception:
        symptom = f"{self._index_faults[number]}. It " if number in self._index_faults else ""
        return WrongOutput(f"Result {number + 1} {symptom}{comparison.describe_mismatch(output, exact, limit, scale)}")

    def _expected(self, number: int, scale: float) -> tuple[torch.Tensor, torch.Tensor]:
        """Gives the expected result, and a mask of the places where any value is accepted."""
        exact, limit = self._exacts[number], self._reference.allowance(self._outputs[number]).minimum
        with IndexChoices(self._kernel_indices), PerturbUndefined():
            perturbed = self._reference.exact(self._inputs)[number]
        return exact, comparison.differs(perturbed, exact, limit, scale)

    def _zero_unspecified(self, number: int, scale: float, *variants: torch.Tensor) -> list[torch.Tensor]:
        """Gives the kernel's result, the expected one and `variants`, with zeros where any value is accepted."""
        output, exact = self._outputs[number], self._exacts[number]
        if number in self._index_faults:
            return [output, exact, *variants]
        expected, free = self._expected(number, scale)
        if not (self.has_special_values or bool(free.any())):
            return [output, exact, *variants]
        patched = (torch.where(comparison.is_finite(exact), run, expected.to(run.dtype)) for run in variants)
        return [torch.where(free, run.new_zeros(()), run) for run in (output, expected, *patched)]

    def _break_ties_as_the_kernel_did(self) -> None:
        with IndexChoices() as exact:
            exacts = self._reference.exact(self._inputs)
        with IndexChoices() as rounded:
            self._reference.native(self._inputs)
        self._kernel_indices, self._index_faults = review_choices(self._outputs, exacts, exact, rounded)
        self._exacts = self._exact(jitter=0)

    def _only_crossed_steps(
        self, number: int, output: torch.Tensor, exact: torch.Tensor, limit: float, scale: float
    ) -> bool:
        """Whether each wrong value is what a step, such as floor or a threshold, gives for inputs within rounding."""
        if (places := comparison.few_wrong_places(output, exact, limit, scale, MAX_SHARE_ON_STEPS)) is None:
            return False
        variant, tries = self._natives, 0
        while tries < JUMP_TRIES:
            got, expected, other = (tensor.reshape(-1)[places] for tensor in (output, exact, variant[number]))
            moved, apart = comparison.errors_of(other, expected, scale), comparison.errors_of(got, other, scale)
            jumped = moved > JUMP_LIMITS * limit
            if self._is_backward:  # one crossing moves many gradients, by amounts large and small
                jumped |= ((moved > limit) & (moved > JUMP_LIMITS * apart)).any()
            if not len(left := places[~(jumped & (apart <= limit))]):
                return True
            places, tries = left, tries + 1 if len(left) == len(places) else 0
            variant = self._exact(CONDITION_FACTOR * FLOAT32_ROUNDING)
        return False

    @functools.cached_property
    def _natives(self) -> list[torch.Tensor]:
        with self._with_kernel_indices():
            return self._reference.native(self._inputs)

    @functools.cached_property
    def _jittered(self) -> list[torch.Tensor]:
        return self._exact(FLOAT32_ROUNDING)

    def _exact(self, jitter: float) -> list[torch.Tensor]:
        with self._with_kernel_indices():
            return self._reference.exact(self._inputs, jitter)

    def _with_kernel_indices(self) -> contextlib.AbstractContextManager[object]:
        return IndexChoices(self._kernel_indices) if self._kernel_indices else contextlib.nullcontext()
