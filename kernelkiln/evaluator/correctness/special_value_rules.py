"""What is demanded of a result on special values: agreement wherever PyTorch agrees with itself."""

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from kernelkiln.evaluator.correctness import special_values
from kernelkiln.evaluator.correctness.index_ties import IndexChoices
from kernelkiln.evaluator.correctness.input_variations import LARGE_FACTOR, NON_FINITE, Variation
from kernelkiln.evaluator.correctness.reference import Reference
from kernelkiln.evaluator.correctness.reference_variants import Decomposed, Undefined
from kernelkiln.evaluator.gpu.tf32_flags import without_cudnn
from kernelkiln.numerics import comparison

# Two runs of one computation are closer than this, relative to the value, even where the reference works in float32.
SAME = 1e-6


class Demand(NamedTuple):
    expected: torch.Tensor
    free: torch.Tensor
    """True where the kernel's value is accepted as it is."""


class Demands:
    """`forced` are the kernel's own choices among ties. No variant's results are kept, since they can be gigabytes."""

    def __init__(
        self, reference: Reference, inputs: list[Any], variation: Variation, forced: Mapping[int, torch.Tensor]
    ) -> None:
        self._reference, self._inputs, self._variation, self._forced = reference, inputs, variation, forced

    def of(self, number: int, output: torch.Tensor, exact: torch.Tensor, native: torch.Tensor, scale: float) -> Demand:
        limit = self._reference.allowance(output).minimum
        with IndexChoices(self._forced), Undefined():
            undefined = self._reference.exact(self._inputs)[number]
        free = comparison.differs(undefined, exact, limit, scale)
        del undefined
        if not self._variation.is_special:
            return Demand(exact, free)
        is_finite, should_be = comparison.is_finite(output), comparison.is_finite(exact)
        free |= ~is_finite & ~should_be
        for variant in (native, *self._decomposed(number)):
            free |= comparison.differs(variant, exact, comparison.JUMP, scale)
        # Three or more tied scores have more outcomes than two runs can show, so the whole row is left free.
        tied = comparison.differs(self._with_other_ties(number), exact, limit, scale)
        free |= tied.any(-1, keepdim=True) if tied.ndim > 1 else tied
        if self._variation.change not in NON_FINITE or not bool((is_finite & ~should_be & ~free).any()):
            return Demand(exact, free)
        # The reference may reach a value that it does not depend on, as 0 * NaN under a causal mask.
        ordinary = self._with_finite_values(number, 1)
        independent = ~should_be & comparison.is_finite(ordinary)
        for size in (LARGE_FACTOR, -LARGE_FACTOR):
            independent &= ~comparison.differs(self._with_finite_values(number, size), ordinary, SAME, 0)
        return Demand(torch.where(independent, ordinary, exact), free)

    def _with_other_ties(self, number: int) -> torch.Tensor:
        with IndexChoices(self._forced, prefers_last=True):
            return self._reference.exact(self._inputs)[number]

    def _decomposed(self, number: int) -> list[torch.Tensor]:
        """Without cuDNN too, whose FFT and Winograd convolutions spread a NaN. Empty if it does not run that way."""
        with contextlib.suppress(Exception), without_cudnn(), IndexChoices(self._forced), Decomposed():
            return [self._reference.native(self._inputs)[number]]
        return []

    def _with_finite_values(self, number: int, size: float) -> torch.Tensor:
        """With random values of about this size in place of the special ones."""
        names, inputs = [given.name for given in self._reference.facts.inputs], list(self._inputs)
        for place in map(names.index, self._variation.inputs):
            tensor = inputs[place]
            values = (size * (1 + torch.rand(tensor.shape, device=tensor.device))).to(tensor.dtype)
            inputs[place] = torch.where(special_values.holds_value(tensor, str(self._variation.change)), values, tensor)
        with IndexChoices(self._forced):
            return self._reference.exact(inputs)[number]
