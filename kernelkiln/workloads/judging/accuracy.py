"""Checks that a model's results are as near a wider run of it as PyTorch's own are."""

import contextlib
import math
from collections.abc import Callable
from pathlib import Path

import safetensors
import safetensors.torch
import torch

from kernelkiln.evaluator.gpu.tf32_flags import tf32_set_to
from kernelkiln.workloads.judging.recorded_calls import Results, replay
from kernelkiln.workloads.snapshot import LoadedWorkload

MARGIN = 2
# The error of a few values, such as a loss, varies far more between two right runs than that of many does.
FEW_VALUES, MARGIN_FOR_FEW = 64, 4
# PyTorch's own result can be exact by chance, so an error of this many roundings always passes.
MIN_ROUNDINGS = 2
# A tie can go either way, so this share of an integer result may differ even where none of PyTorch's does.
MIN_SHARE_DIFFERING = 0.01
# With dropout, PyTorch's own error is sampled with this many masks.
RANDOM_RUNS = 6
VARIANT_SEED = 1000
RANDOM = (
    "The model draws random numbers, so the whole-model check only sees errors that exceed the effect of other draws. "
    "Each kernel's own check used its exact dropout masks."
)


class AccuracyCheck:
    def __init__(self, load: Callable[[], LoadedWorkload], calls: Path) -> None:
        def run(seed: int, widened: torch.dtype | None = None) -> Results:
            workload = load()
            with torch.compiler.set_stance("force_eager"), tf32_set_to(False) if widened else contextlib.nullcontext():
                return replay(workload, calls, seed, widened)

        self._eager, drawn = run(1), _next_draws()
        torch.manual_seed(1)
        is_random = drawn != _next_draws()
        self._reference, self._errors = _widest_run(run, self._eager), dict[str, float]()
        self._allow(self._eager)
        for seed in range(2, RANDOM_RUNS + 1) if is_random else ():
            self._allow(run(seed))
        self.notes = [RANDOM] if is_random else []

    def allow_errors_of(self, file: Path) -> None:
        self._allow(safetensors.torch.load_file(file))

    def _allow(self, results: Results) -> None:
        for name, expected in self._reference.items():
            found = results.get(name)
            if found is not None and found.shape == expected.shape and math.isfinite(own := error_of(found, expected)):
                self._errors[name] = max(self._errors.get(name, 0), own)

    def why_inaccurate(self, file: Path) -> str | None:
        try:
            results = safetensors.torch.load_file(file)
        except (OSError, safetensors.SafetensorError):
            return "its results could not be read"
        reasons = (self._why_off(name, results.get(name), eager) for name, eager in self._eager.items())
        return next(filter(None, reasons), None)

    def _why_off(self, name: str, found: torch.Tensor | None, eager: torch.Tensor) -> str | None:
        if found is None or (found.shape, found.dtype) != (eager.shape, eager.dtype):
            return f"{name} is missing, or has another shape or dtype"
        # Where PyTorch's own result overflows, or its shape follows a rounding, there is only that result to go by.
        expected = self._reference[name] if name in self._errors else eager
        return why_too_far(name, found, expected, self._errors.get(name, 0))


def _next_draws() -> tuple[float, float]:
    """Draws from the CPU's generator and from the default device's."""
    return float(torch.rand((), device="cpu")), float(torch.rand(()))


def _widest_run(run: Callable[[int, torch.dtype], Results], eager: Results) -> Results:
    """Runs in float32, or in float64 for a model that is in float32 already and has the operators for that."""
    if all(own.element_size() > 2 for own in eager.values() if own.is_floating_point()):
        with contextlib.suppress(RuntimeError):
            return run(0, torch.float64)
    return run(0, torch.float32)


def error_of(found: torch.Tensor, expected: torch.Tensor) -> float:
    """Gives the 2-norm of the difference where `expected` is finite. For integers, it counts the values that differ."""
    if not found.is_floating_point():
        return float((found != expected).sum())
    found, expected = _without_masked(found), _without_masked(expected)
    finite = expected.isfinite()
    if not torch.equal(finite, found.isfinite()):
        return math.inf
    return float(torch.linalg.vector_norm((found - expected)[finite]))


def _without_masked(tensor: torch.Tensor) -> torch.Tensor:
    """Gives float64 values, with a mask's `finfo.min` as the -inf that it stands for in any dtype."""
    values = tensor.double()
    return (
        values.masked_fill(values <= torch.finfo(tensor.dtype).min, -math.inf) if tensor.element_size() > 1 else values
    )


def why_too_far(name: str, found: torch.Tensor, expected: torch.Tensor, pytorchs_error: float) -> str | None:
    error, margin = error_of(found, expected), MARGIN if found.numel() > FEW_VALUES else MARGIN_FOR_FEW
    if not found.is_floating_point():
        allowed = max(margin * pytorchs_error, MIN_SHARE_DIFFERING * found.numel())
        return (
            f"{name} differs in {error:.0f} values, and PyTorch's in {pytorchs_error:.0f}" if error > allowed else None
        )
    if error == math.inf:
        return f"{name} is not finite in the same places as PyTorch's"
    # Only the values that differ set the scale, or the part of a cache that a call leaves alone would hide an error.
    values = _without_masked(expected)
    scale = float(torch.linalg.vector_norm(values[values.isfinite() & (found.double() != values)]))
    if error <= max(margin * pytorchs_error, MIN_ROUNDINGS * torch.finfo(found.dtype).eps / 2 * scale):
        return None
    whole = float(torch.linalg.vector_norm(values[values.isfinite()])) or 1
    return f"{name} has a relative error of {error / whole:.2g}, and PyTorch's own has {pytorchs_error / whole:.2g}"
