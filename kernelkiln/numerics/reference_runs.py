"""Runs the reference on one call's inputs in each way that a comparison needs, and only once it is needed."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import torch

from . import comparison
from .choice_modes import Replayed, Sides, Steered, TiesKept
from .choices import Choice, ChoiceMode, IndexChoice
from .storage_types import decoded, is_wide_float
from .tolerance import CONDITION_FACTOR, FLOAT32_ROUNDING, MAX_REFERENCE_ERROR, MAX_ROUNDINGS_OF_ZERO, ErrorLimit
from .unspecified_results import PerturbUndefined

# Nearby inputs are smaller by up to this share, or by one rounding of a 16-bit type. That is enough to make every
# rounding fall anew. Going towards zero keeps a probability, a length or a position within its range.
NEARBY = 2**-10


class RunnableReference(Protocol):
    """Runs `native` in the task's dtype, and `exact` in a wider one on inputs moved by the share `jitter`."""

    def native(self, inputs: list[Any]) -> list[torch.Tensor]: ...
    def exact(self, inputs: list[Any], jitter: float = 0) -> list[torch.Tensor]: ...
    def allowance(self, output: torch.Tensor) -> ErrorLimit: ...


class ReferenceRuns:
    """All results are decoded. `exact` is what a kernel is compared with."""

    def __init__(
        self, reference: RunnableReference, inputs: list[Any], exact: list[torch.Tensor] | None = None
    ) -> None:
        self._reference, self._inputs = reference, inputs
        self.exact = self.run_exact() if exact is None else exact
        self.returned: Mapping[int, Choice] = {}
        """The selections whose indices the kernel returned. Every run takes those."""

    def following(
        self, exact: list[torch.Tensor], choices: Mapping[int, Choice], returned: Mapping[int, Choice]
    ) -> "ReferenceRuns":
        """Gives the runs for other choices, under which the reference gave `exact`."""
        runs = ReferenceRuns(self._reference, self._inputs, exact)
        runs.choices, runs.returned = choices, returned
        return runs

    def run_exact(self, jitter: float = 0) -> list[torch.Tensor]:
        return list(map(decoded, self._reference.exact(self._inputs, jitter)))

    def run_native(self) -> list[torch.Tensor]:
        return list(map(decoded, self._reference.native(self._inputs)))

    @staticmethod
    def repeating(choices: Mapping[int, Choice]) -> contextlib.AbstractContextManager[object]:
        return Replayed(choices) if choices else contextlib.nullcontext()

    @property
    def native(self) -> list[torch.Tensor]:
        """PyTorch's own results."""
        return self._native[0]

    @property
    def rounded(self) -> list[torch.Tensor]:
        """PyTorch's results with the choices of `exact`, from which they differ only by rounding."""
        return self._rounded[0]

    @property
    def jittered(self) -> list[torch.Tensor]:
        """The results of moving each input by one float32 rounding, with the choices of `exact`."""
        return self._jittered[0]

    @functools.cached_property
    def choices(self) -> Mapping[int, Choice]:
        """The choices behind `exact`. Most references make none."""
        if not self._native[1]:
            return {}
        mode = Steered()
        with mode:
            self.run_exact()
        return mode.made

    @functools.cached_property
    def exact_on_native_sides(self) -> list[torch.Tensor]:
        """The exact gradients if each ReLU or the like is on the side that it has in PyTorch's own run."""
        sides = Sides()
        with self.repeating(self.choices), sides:
            self.run_native()
        if not sides.taken:
            return self.exact
        with self.repeating(self.choices), Sides(sides.taken):
            return self.run_exact()

    def cancelled_gradients(self, written: int) -> dict[int, float]:
        """Finds the gradients that are zero in theory, such as that of a bias before a batch norm.

        PyTorch gives only rounding error for them, so each gets the scale of the largest gradient. The last `written`
        results are buffers, and no gradients.
        """
        gradients = self.exact[: len(self.exact) - written]
        scales = list(map(comparison.root_mean_square, gradients))
        largest = max(scales)
        return {
            number: largest
            for number, (exact, scale) in enumerate(zip(gradients, scales, strict=True))
            if exact.dtype in MAX_ROUNDINGS_OF_ZERO
            and scale < MAX_ROUNDINGS_OF_ZERO[exact.dtype] * torch.finfo(exact.dtype).eps * largest
            and comparison.rounding_error(self.rounded[number], exact) > MAX_REFERENCE_ERROR
        }

    def leeway(self) -> tuple[dict[int, torch.Tensor], dict[int, float]]:
        """Gives each choice's values in the task's own dtype, and the scaled error that a kernel's may have."""
        (_, rounded), (_, jittered), widths = self._rounded, self._jittered, {}
        allowance = ErrorLimit(torch.float32)
        for number, choice in self.choices.items():
            if not (number in rounded and choice.values.is_floating_point()):
                widths[number] = 0.0
                continue
            rounding, condition = (
                comparison.largest_error_where_finite(run.get(number, choice.values), choice.values, choice.scale)
                for run in (rounded, jittered)
            )
            if isinstance(choice, IndexChoice):  # scores that have not been rounded must tie exactly
                widths[number] = allowance.limit(rounding, 0) if rounding else 0
            elif not rounding and torch.equal(choice.values, choice.values.round()):  # counts add up exactly
                widths[number] = 0
            else:
                widths[number] = allowance.limit(rounding, condition)
        return {number: rounded.get(number, choice.values) for number, choice in self.choices.items()}, widths

    def within_rounding(self) -> list[torch.Tensor]:
        """Runs the reference on new inputs that a kernel could not tell from these. Equal scores stay equal."""
        with TiesKept(self.returned, self.choices) if self.choices else contextlib.nullcontext():
            return self.run_exact(CONDITION_FACTOR * FLOAT32_ROUNDING)

    def with_undefined_values_changed(self) -> list[torch.Tensor]:
        with self.repeating(self.choices), PerturbUndefined():
            return self.run_exact()

    def on_nearby_inputs(self, count: int) -> Iterator[tuple[list[torch.Tensor], list[torch.Tensor]]]:
        """Yields the results in the task's dtype and the exact ones, for inputs like these that round otherwise."""
        for _ in range(count):
            inputs = list(map(_nearby, self._inputs))
            try:
                with self.repeating(self.choices):
                    native = self._reference.native(inputs)
            except torch.OutOfMemoryError:
                raise
            except Exception:  # the reference checks its inputs, as that probabilities add up to 1
                return
            with self.repeating(self.choices):
                exact = self._reference.exact(inputs)
            yield list(map(decoded, native)), list(map(decoded, exact))

    @functools.cached_property
    def _native(self) -> tuple[list[torch.Tensor], int]:
        with Replayed(self.returned) if self.returned else ChoiceMode() as mode:
            return self.run_native(), mode.count

    @functools.cached_property
    def _rounded(self) -> tuple[list[torch.Tensor], dict[int, torch.Tensor]]:
        if not self.choices:
            return self.native, {}
        with Replayed(self.choices) as mode:
            return self.run_native(), mode.values

    @functools.cached_property
    def _jittered(self) -> tuple[list[torch.Tensor], dict[int, torch.Tensor]]:
        if not self.choices:
            return self.run_exact(FLOAT32_ROUNDING), {}
        with Replayed(self.choices) as mode:
            return self.run_exact(FLOAT32_ROUNDING), mode.values


def _nearby(value: Any) -> Any:
    if not (isinstance(value, torch.Tensor) and is_wide_float(value.dtype)):
        return value
    share = max(NEARBY, torch.finfo(value.dtype).eps)
    return (value * torch.rand(value.shape, device=value.device).mul_(-share).add_(1)).to(value.dtype)
