"""What is demanded of a result on special values: agreement wherever PyTorch agrees with itself."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from kernelkiln.evaluator.correctness import compare, special_values
from kernelkiln.evaluator.correctness.choices import Choices
from kernelkiln.evaluator.correctness.distributions import LARGE_FACTOR, NON_FINITE, Variation
from kernelkiln.evaluator.correctness.reference import Reference
from kernelkiln.evaluator.correctness.unspecified import Decomposed, Undefined

# Two runs of one computation are closer than this, relative to the value, even where the reference works in float32.
SAME = 1e-6


class Demand(NamedTuple):
    expected: torch.Tensor
    free: torch.Tensor
    """True where the kernel's value is accepted as it is."""


class Demands:
    """`forced` are the kernel's own choices among ties. Each variant of the reference runs only when it is needed."""

    def __init__(
        self, reference: Reference, inputs: list[Any], variation: Variation, forced: Mapping[int, torch.Tensor]
    ) -> None:
        self._reference, self._inputs, self._variation, self._forced = reference, inputs, variation, forced

    def of(self, number: int, output: torch.Tensor, exact: torch.Tensor, native: torch.Tensor, scale: float) -> Demand:
        limit = self._reference.allowance(output).minimum
        free = compare.differs(self._undefined[number], exact, limit, scale)
        if not self._variation.is_special:
            return Demand(exact, free)
        is_finite, should_be = compare.is_finite(output), compare.is_finite(exact)
        free |= ~is_finite & ~should_be
        for variant in (native, *(found[number] for found in self._decomposed)):
            free |= compare.differs(variant, exact, compare.JUMP, scale)
        # Three or more tied scores have more outcomes than two runs can show, so the whole row is left free.
        tied = compare.differs(self._other_ties[number], exact, limit, scale)
        free |= tied.any(-1, keepdim=True) if tied.ndim > 1 else tied
        if self._variation.change not in NON_FINITE or not bool((is_finite & ~should_be & ~free).any()):
            return Demand(exact, free)
        # The reference may reach a value that it does not depend on, as 0 * NaN under a causal mask.
        first, *others = (found[number] for found in self._with_finite_values)
        independent = ~should_be & compare.is_finite(first)
        for other in others:
            independent &= ~compare.differs(other, first, SAME, 0)
        return Demand(torch.where(independent, first, exact), free)

    @functools.cached_property
    def _undefined(self) -> list[torch.Tensor]:
        with Choices(self._forced), Undefined():
            return self._reference.exact(self._inputs)

    @functools.cached_property
    def _other_ties(self) -> list[torch.Tensor]:
        with Choices(self._forced, prefers_last=True):
            return self._reference.exact(self._inputs)

    @functools.cached_property
    def _decomposed(self) -> list[list[torch.Tensor]]:
        """Without cuDNN too, whose FFT and Winograd convolutions spread a NaN. Empty if it does not run that way."""
        with contextlib.suppress(Exception), torch.backends.cudnn.flags(), Choices(self._forced), Decomposed():
            return [self._reference.native(self._inputs)]
        return []

    @functools.cached_property
    def _with_finite_values(self) -> list[list[torch.Tensor]]:
        """With ordinary, large and very negative values in place of the special ones."""
        names, change = [given.name for given in self._reference.facts.inputs], str(self._variation.change)
        found = []
        for shift in (0, LARGE_FACTOR, -LARGE_FACTOR):
            inputs = list(self._inputs)
            for place in map(names.index, self._variation.inputs):
                tensor = inputs[place]
                values = (torch.rand(tensor.shape, device=tensor.device) + 1) * (shift or 1)
                inputs[place] = torch.where(special_values.holds_value(tensor, change), values.to(tensor.dtype), tensor)
            with Choices(self._forced):
                found.append(self._reference.exact(inputs))
        return found
