"""Checks one call's outputs for the judge, and says what is wrong with them.

numerics/decision.py has the rules that exports share. This adds those for varied inputs, for tensors written in place,
and for special values, where a kernel must agree with PyTorch wherever PyTorch agrees with itself.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch

from kernelkiln.evaluator.correctness import special_values
from kernelkiln.evaluator.correctness.input_variations import LARGE_FACTOR, NON_FINITE, OWN, Variation
from kernelkiln.evaluator.correctness.redzones import bits, is_poison
from kernelkiln.evaluator.correctness.reference import Reference
from kernelkiln.evaluator.faults import Fault
from kernelkiln.evaluator.gpu.tf32_flags import without_cudnn
from kernelkiln.numerics import comparison
from kernelkiln.numerics.decision import OutputComparison
from kernelkiln.numerics.tolerance import MIN_SHARE_OF_USUAL_SCALE, ErrorLimit
from kernelkiln.numerics.unspecified_results import IndexChoices
from kernelkiln.runtime.torch_compat import TorchDispatchMode

# An update may be far below the tolerance of the tensor that it goes to, as a step of 1e-5 is. It is then wrong if
# it is off by the first share of its own size, where PyTorch's is within the second.
WRONG_UPDATE, SOUND_UPDATE = 0.5, 0.05
# Two runs of one computation are closer than this, relative to the value, even where the reference works in float32.
REPEAT_ERROR = 1e-6
NARROWER_TYPES = (torch.bfloat16, torch.float16)


class OutputCheck(OutputComparison):
    """The judge's comparison. `inputs` end with the state before the call, and `outputs` with all that it wrote."""

    _reference: Reference

    def __init__(
        self, reference: Reference, inputs: list[Any], outputs: list[torch.Tensor], variation: Variation, slack: float
    ) -> None:
        super().__init__(reference, inputs, outputs, bool(reference.facts.backward))
        self.slack, self.has_special_values, self._variation = slack, variation.is_special, variation
        self._before = dict(enumerate(reference.written_among(inputs), start=len(reference.facts.outputs)))

    def largest_error(self) -> float | None:
        """Gives None where the reference has no dependable answer on varied inputs. Raises Fault for a wrong result."""
        errors = self.errors()
        for number in self._before if self._variation == OWN else ():
            self._check_update(number)
        return None if None in errors else max(filter(None, errors), default=0.0)

    def _scale(self, number: int) -> float:
        # Special values can leave a handful of finite results, too few to have a scale of their own.
        share = 1 if self.has_special_values else MIN_SHARE_OF_USUAL_SCALE
        least = 0 if self._variation == OWN else share * self._reference.usual_scales[number]
        return max(super()._scale(number), least)

    def _is_inconclusive(self, number: int, is_sound: bool) -> bool:
        """Varied inputs decide nothing if they are ill-conditioned, or are ordinary and make the reference give NaN."""
        # A tensor that is written in part keeps the NaN that it came with.
        was_nan = self._before[number].isnan() if number in self._before else torch.tensor(False)
        has_new_nan = not self.has_special_values and bool((self._exacts[number].isnan() & ~was_nan).any())
        return self._variation != OWN and (has_new_nan or not is_sound)

    def _expected(self, number: int, scale: float) -> tuple[torch.Tensor, torch.Tensor]:
        """Applies the rules for special values. No variant's results are kept, since they can be gigabytes."""
        exact, free = super()._expected(number, scale)
        if not self.has_special_values:
            return exact, free
        output = self._outputs[number]
        is_finite, should_be = comparison.is_finite(output), comparison.is_finite(exact)
        free |= ~is_finite & ~should_be
        for variant in (self._natives[number], *self._decomposed(number)):
            free |= comparison.differs(variant, exact, comparison.JUMP, scale)
        # Three or more tied scores have more outcomes than two runs can show, so the whole row is left free.
        limit = self._reference.allowance(output).minimum
        tied = comparison.differs(self._with_other_ties(number), exact, limit, scale)
        free |= tied.any(-1, keepdim=True) if tied.ndim > 1 else tied
        if self._variation.change not in NON_FINITE or not bool((is_finite & ~should_be & ~free).any()):
            return exact, free
        # The reference may reach a value that it does not depend on, as 0 * NaN under a causal mask.
        ordinary = self._with_finite_values(number, 1)
        independent = ~should_be & comparison.is_finite(ordinary)
        for size in (LARGE_FACTOR, -LARGE_FACTOR):
            independent &= ~comparison.differs(self._with_finite_values(number, size), ordinary, REPEAT_ERROR, 0)
        return torch.where(independent, ordinary, exact), free

    def _with_other_ties(self, number: int) -> torch.Tensor:
        with IndexChoices(self._kernel_indices, prefers_last=True):
            return self._reference.exact(self._inputs)[number]

    def _decomposed(self, number: int) -> list[torch.Tensor]:
        """Runs the reference unfused and without cuDNN, whose FFT and Winograd convolutions spread a NaN, if it can."""
        with contextlib.suppress(Exception), without_cudnn(), IndexChoices(self._kernel_indices), Decomposed():
            return [self._reference.native(self._inputs)[number]]
        return []

    def _with_finite_values(self, number: int, size: float) -> torch.Tensor:
        """Runs the reference with random values of about this size in place of the special ones."""
        names, inputs = [given.name for given in self._reference.facts.inputs], list(self._inputs)
        for place in map(names.index, self._variation.inputs):
            tensor = inputs[place]
            values = (size * (1 + torch.rand(tensor.shape, device=tensor.device))).to(tensor.dtype)
            inputs[place] = torch.where(special_values.holds_value(tensor, str(self._variation.change)), values, tensor)
        with IndexChoices(self._kernel_indices):
            return self._reference.exact(inputs)[number]

    def _check_update(self, number: int) -> None:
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

    def _failure(self, number: int, output: torch.Tensor, exact: torch.Tensor, limit: float, scale: float) -> Exception:
        facts, error = self._reference.facts, comparison.largest_error(output, exact, scale)
        which, mismatch = facts.output_name(number), comparison.describe_mismatch(output, exact, limit, scale)
        symptom = (
            self._index_faults.get(number)
            or self._if_unwritten(number)
            or _symptom(output, exact, self._inputs, error, self.has_special_values)
        )
        text = f"{which} {symptom}. It {mismatch}" if symptom else f"{which} {mismatch}"
        named = {given.name: value for given, value in zip(facts.inputs, self._inputs, strict=False)}
        index = comparison.worst_index(output, exact, scale)
        return Fault("incorrect", text + special_values.describe(named, self._variation, output.shape, index))


def _symptom(output: torch.Tensor, exact: torch.Tensor, inputs: list[Any], error: float, special: bool) -> str | None:
    """Names the kind of bug, where the wrong values show it."""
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
    is_near = output.dtype == torch.float32 and error < ErrorLimit(torch.bfloat16).minimum
    if is_near and any(torch.equal(output.to(kind).float(), output) for kind in NARROWER_TYPES):
        return "has only half precision"
    if output.numel() == 1 and output.is_floating_point() and 0 < abs(float(exact)) < math.inf:
        return f"is {abs(float(output) / float(exact) - 1):.2%} off"
    return None


class Decomposed(TorchDispatchMode):
    """Runs fused operators as their parts, as torch.compile does. The two treat NaN and infinity differently."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._table = torch.export.default_decompositions().materialize()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in self._table and not func.is_view:
            with self:
                if (result := self._table[func](*args, **(kwargs or {}))) is not NotImplemented:
                    return result
        return func(*args, **(kwargs or {}))
