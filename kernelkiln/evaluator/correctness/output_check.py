"""Checks one call's outputs for the judge, and says what is wrong with them.

numerics/decision.py has the rules that exports share. This adds those for varied inputs, for tensors written in place,
and for special values, where a kernel must agree with PyTorch wherever PyTorch agrees with itself.
"""

import contextlib
import math
from collections.abc import Collection
from typing import Any

import torch

from kernelkiln.evaluator.correctness import special_values
from kernelkiln.evaluator.correctness.input_variations import LARGE_FACTOR, NON_FINITE, OWN, Variation
from kernelkiln.evaluator.correctness.redzones import bits, is_poison
from kernelkiln.evaluator.correctness.reference import Reference
from kernelkiln.evaluator.correctness.reference_variants import Decomposed, SelectingMasks
from kernelkiln.evaluator.correctness.update_check import Update, first_wrong_update
from kernelkiln.evaluator.faults import Fault
from kernelkiln.evaluator.gpu.tf32_flags import without_cudnn
from kernelkiln.numerics import comparison
from kernelkiln.numerics.choice_modes import OtherTies
from kernelkiln.numerics.decision import OutputComparison, Unspecified
from kernelkiln.numerics.storage_types import decoded, is_quantised_float, is_wide_float, to_float8
from kernelkiln.numerics.tolerance import MIN_SHARE_OF_USUAL_SCALE, ErrorLimit

# Two runs of one computation are closer than this, relative to the value, even where the reference works in float32.
REPEAT_ERROR = 1e-6
NARROWER_TYPES = (torch.bfloat16, torch.float16)
MAX_DESCRIBED_STRIDES = 2
UNWRITTEN = "is as it was before the call, and the reference writes it in place"


class OutputCheck(OutputComparison):
    """The judge's comparison. `inputs` end with the state before the call, and `outputs` with all that it wrote."""

    def __init__(
        self, reference: Reference, inputs: list[Any], outputs: list[torch.Tensor], variation: Variation, slack: float
    ) -> None:
        super().__init__(reference, inputs, outputs, bool(reference.facts.backward))
        self._reference, self.slack, self._variation = reference, slack, variation
        self.has_special_values, self.has_own_inputs = variation.is_special, variation == OWN
        self._before = dict(enumerate(reference.written_among(inputs), start=len(reference.facts.outputs)))

    def largest_error(self) -> float | None:
        """Gives None where the reference has no dependable answer on varied inputs. Raises Fault for a wrong result."""
        errors = self.errors()
        if not self.has_special_values:
            self._check_updates([number for number in self._before if errors[number] is not None])
        return None if None in errors else max(filter(None, errors), default=0.0)

    def _scale(self, number: int) -> float:
        if self.has_own_inputs or self._allowances[number].fixed_scale is not None:
            return super()._scale(number)
        # Special values can leave a handful of finite results, too few to have a scale of their own.
        share = 1 if self.has_special_values else MIN_SHARE_OF_USUAL_SCALE
        return max(super()._scale(number), share * self._reference.usual_scales[number])

    def _is_cancelled_gradient(self, number: int) -> bool:
        """A gradient that vanishes only on varied inputs keeps its usual scale."""
        return super()._is_cancelled_gradient(number) and (
            self.has_own_inputs or number in self._reference.cancelled_gradients
        )

    def _is_inconclusive(self, number: int, is_sound: bool) -> bool:
        """Varied inputs decide nothing if they are ill-conditioned, or are ordinary and make the reference give NaN."""
        if self.has_own_inputs or not is_sound or self.has_special_values:
            return not (self.has_own_inputs or is_sound)
        is_nan = self._runs.exact[number].isnan()
        # A tensor that is written in part keeps the NaN that it came with.
        return bool((is_nan & ~decoded(self._before[number]).isnan() if number in self._before else is_nan).any())

    def _find_unspecified(self, numbers: Collection[int]) -> dict[int, Unspecified]:
        """Applies the rules for special values. No variant's results are kept, since they can be gigabytes."""
        found, runs = super()._find_unspecified(numbers), self._runs
        if not self.has_special_values:
            return found
        scales = {number: self._scale(number) for number in numbers}

        def differing(variant: list[torch.Tensor], number: int, limit: float) -> torch.Tensor:
            exact = runs.exact[number]
            return comparison.differs(self._snapped(number, variant[number], exact), exact, limit, scales[number])

        for variant in (runs.native, *self._decomposed()):
            for number, (free, exact) in found.items():
                free |= differing(variant, number, comparison.JUMP) | ~(
                    self._outputs[number].isfinite() | exact.isfinite()
                )
        if runs.choices:
            with OtherTies(runs.returned):
                variant = runs.run_exact()
            # Three or more tied scores have more outcomes than two runs can show, so the whole row is left free.
            for number, (free, _) in found.items():
                tied = differing(variant, number, self._allowances[number].minimum)
                free |= tied.any(-1, keepdim=True) if tied.ndim > 1 else tied
        del variant
        for rule in (self._where_independent, self._where_masked) if self._variation.change in NON_FINITE else ():
            if needless := self._finite_only_in_the_output(found):
                found |= rule(needless)
        return found

    def _finite_only_in_the_output(self, found: dict[int, Unspecified]) -> dict[int, Unspecified]:
        return {
            number: Unspecified(free, exact)
            for number, (free, exact) in found.items()
            if bool((self._outputs[number].isfinite() & ~exact.isfinite() & ~free).any())
        }

    def _where_independent(self, found: dict[int, Unspecified]) -> dict[int, Unspecified]:
        """Expects a finite input's value where the reference spreads NaN needlessly, as 0 * NaN under a mask."""
        ordinary = self._with_finite_values(1, found)
        masks = {number: ~exact.isfinite() & ordinary[number].isfinite() for number, (_, exact) in found.items()}
        for size in (LARGE_FACTOR, -LARGE_FACTOR):
            for number, other in self._with_finite_values(size, found).items():
                masks[number] &= ~comparison.differs(other, ordinary[number], REPEAT_ERROR, 0)
        return {
            number: Unspecified(free, torch.where(masks[number], ordinary[number], exact))
            for number, (free, exact) in found.items()
        }

    def _where_masked(self, found: dict[int, Unspecified]) -> dict[int, Unspecified]:
        """Covers a row that has an infinity under its mask, and depends on another that only gives a weight of 0."""
        with self._runs.repeating(self._runs.returned), SelectingMasks():  # type: ignore[no-untyped-call]
            selected = self._runs.run_exact()
        return {
            number: Unspecified(free, torch.where(exact.isfinite(), exact, selected[number]))
            for number, (free, exact) in found.items()
        }

    def _decomposed(self) -> list[list[torch.Tensor]]:
        """Runs the reference unfused and without cuDNN, whose FFT and Winograd convolutions spread a NaN, if it can."""
        with contextlib.suppress(Exception), without_cudnn(), self._runs.repeating(self._runs.returned), Decomposed():
            return [self._runs.run_native()]
        return []

    def _with_finite_values(self, size: float, numbers: Collection[int]) -> dict[int, torch.Tensor]:
        """Runs the reference with random values of about this size in place of the special ones."""
        places, inputs = (
            {given.name: place for place, given in enumerate(self._reference.facts.inputs)},
            list(self._inputs),
        )
        for place in (places[name] for name in self._variation.inputs):
            tensor = inputs[place]
            values, given = size * (1 + torch.rand(tensor.shape, device=tensor.device)), decoded(tensor)
            values = torch.where(special_values.holds_value(given, str(self._variation.change)), values, given)
            inputs[place] = (
                to_float8(values, tensor.dtype) if is_quantised_float(tensor.dtype) else values.to(tensor.dtype)
            )
        with self._runs.repeating(self._runs.returned):
            results = self._reference.exact(inputs)
        return {number: decoded(results[number]) for number in numbers}

    def _check_updates(self, numbers: list[int]) -> None:
        updates = {
            number: Update(self._before[number], self._outputs[number], self._allowances[number], self.slack)
            for number in numbers
            if is_wide_float(self._stored[number].dtype)
        }
        if wrong := first_wrong_update(updates, self._runs, self.has_own_inputs):
            number, description = wrong
            raise self._failure(number, f"{UNWRITTEN}." if self._is_unwritten(number) else description)

    def _is_unwritten(self, number: int) -> bool:
        stored = self._stored[number]
        return number in self._before and torch.equal(bits(stored), bits(self._before[number].to(stored.dtype)))

    def _describe(self, number: int, output: torch.Tensor, exact: torch.Tensor, limit: float, scale: float) -> str:
        facts, index = self._reference.facts, comparison.worst_index(output, exact, scale)
        named = {given.name: value for given, value in zip(facts.inputs, self._inputs, strict=False)}
        # Of many inputs, those at the same place in their lists come first: grads[7] for params[7].
        place = facts.output_name(number).rpartition("[")[2]
        named = dict(sorted(named.items(), key=lambda item: item[0].rpartition("[")[2] != place))
        text = super()._describe(number, output, exact, limit, scale)
        if number in self._before and not self._is_unwritten(number):
            is_wrong = comparison.differs(output, exact, limit, scale)
            text += _misplaced_write(decoded(self._before[number]), output, exact, is_wrong)
        return text + special_values.describe(named, self._variation, output.shape, index) + self._describe_strides()

    def _describe_strides(self) -> str:
        strided = [
            (arg.name, arg.tensor) for arg in self._reference.facts.inputs if arg.tensor and not arg.tensor.is_dense
        ]
        clauses = [f"{name} has strides {list(tensor.strides)}" for name, tensor in strided[:MAX_DESCRIBED_STRIDES]]
        return f" Not every input is contiguous: {', and '.join(clauses)}." if clauses else ""

    def _symptom(self, number: int, output: torch.Tensor, exact: torch.Tensor, scale: float) -> str | None:
        if symptom := super()._symptom(number, output, exact, scale) or (self._is_unwritten(number) and UNWRITTEN):
            return symptom
        is_wrong = comparison.differs(output, exact, self._allowances[number].minimum, scale)
        poisoned = is_poison(stored := self._stored[number])
        if unwritten := int((is_wrong & poisoned).sum()) if stored.shape == output.shape else 0:
            passed_on = "" if output.is_cuda else ", or computed from memory that never was"  # a CPU keeps a NaN's bits
            return (
                f"has {unwritten} {'value that was' if unwritten == 1 else 'values that were'} never written{passed_on}"
            )
        return _symptom(
            output, exact, self._inputs, comparison.largest_error(output, exact, scale), self.has_special_values
        )

    def _failure(self, number: int, description: str) -> Exception:
        return Fault("incorrect", f"{self._reference.facts.output_name(number)} {description}")


def _misplaced_write(before: torch.Tensor, output: torch.Tensor, exact: torch.Tensor, is_wrong: torch.Tensor) -> str:
    """Says so if the wrong values of a tensor that is written in place were all skipped, or should all have stayed."""
    was_kept, should_stay = ((values == before) | (values.isnan() & before.isnan()) for values in (output, exact))
    skipped, stray = (bool((is_wrong & places).any()) for places in (was_kept, should_stay))
    if bool((is_wrong & ~was_kept & ~should_stay).any()) or not (skipped or stray):
        return ""
    if skipped and stray:
        return " It was written at other places than the reference writes."
    return " These values were not written." if skipped else " The reference leaves these values as they were."


def _symptom(output: torch.Tensor, exact: torch.Tensor, inputs: list[Any], error: float, special: bool) -> str | None:
    """Names the kind of bug, where the wrong values show it."""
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
    is_near = output.dtype == torch.float32 and error < ErrorLimit(torch.bfloat16).minimum
    if is_near and any(torch.equal(output.to(kind).float(), output) for kind in NARROWER_TYPES):
        return "has only half precision"
    if output.numel() == 1 and output.is_floating_point() and 0 < abs(float(exact)) < math.inf:
        return f"is {abs(float(output) / float(exact) - 1):.2%} off"
    return None
