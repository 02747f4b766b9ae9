"""Collects PyTorch's own errors on inputs near a call's, for an output that is past the limit which one run gave."""

import torch

from . import comparison
from .tolerance import LOOSEST_LIMIT, ErrorLimit

# Errors are kept value by value if at most this many values are wrong. Cancellation strikes few.
MAX_PLACES = 2**12


class NearbyErrors:
    """`output` is the kernel's, and `limit` is the one that it is past."""

    def __init__(
        self, output: torch.Tensor, exact: torch.Tensor, scale: float, limit: float, allowance: ErrorLimit, slack: float
    ) -> None:
        self._scale, self._allowance, self._slack = scale, allowance, slack
        self._error, self._of_runs = comparison.largest_error(output, exact, scale), list[float]()
        places = comparison.few_wrong_places(output, exact, limit, scale, MAX_PLACES / exact.numel())
        self._places = exact.new_zeros(0, dtype=torch.int64) if places is None else places
        self._expected = self._at_places(exact)
        self._errors = comparison.errors_of(self._at_places(output), self._expected, scale)
        self._worst = torch.zeros_like(self._errors)

    def add(self, native: torch.Tensor, exact: torch.Tensor) -> None:
        """Takes PyTorch's result for some nearby inputs, and the exact one."""
        if self._allowance.is_sound(error := comparison.rounding_error(native, exact, self._scale), 0):
            self._of_runs = sorted([*self._of_runs, error])
        distance = (self._at_places(native) - self._at_places(exact)).abs()
        self._worst = self._worst.maximum(distance / (self._expected.abs() + self._scale))

    def explain_the_output(self, is_capped: bool) -> bool:
        """Whether each value is within the limit from the second worst run, or from that value's worst error.

        The worst run may have crossed a step. One value's limit is without bound, unless `is_capped`.
        """
        limit = self._slack * self._allowance.limit(self._of_runs[-2], 0) if len(self._of_runs) > 1 else 0
        if self._error <= limit or not len(self._places):
            return self._error <= limit
        limits = (self._allowance.factor * self._worst).clamp(max=LOOSEST_LIMIT if is_capped else torch.inf)
        return bool((self._errors <= (self._slack * limits).clamp(min=limit)).all())

    def _at_places(self, values: torch.Tensor) -> torch.Tensor:
        return values.reshape(-1)[self._places].double()
