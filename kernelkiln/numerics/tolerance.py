"""Sets how far an output may be from the reference."""

from dataclasses import dataclass
from typing import Protocol

import torch

# A sound sum in another order can have 10 to 100 times the reference's error, hence a minimum.
# Each minimum is below the error of computing in the next narrower type.
MINIMUM_LIMITS = {torch.float64: 1e-11, torch.float32: 5e-5, torch.float16: 2e-3, torch.bfloat16: 1.2e-2}
# Tensor cores truncate to TF32 where a kernel does not round first, which doubles float16's error.
TF32_MINIMUM = 4e-3
# This type holds every float8 and float4 value. Such an output is decoded to it, and held to its limit, once the
# values that rounded to a neighbour have been set aside.
QUANTISED_AS = torch.bfloat16

FLOAT32_ROUNDING = 2**-23
CONDITION_FACTOR = 32
# Two roundings to TF32, counted in float32 roundings.
TF32_CONDITION_FACTOR = 2**13
# Past this, rounding the inputs moves the answer too far for a comparison to mean anything.
MAX_CONDITION_ALLOWANCE = 0.032
# Past this, the reference is no answer at all: it is random, or has lost every digit.
MAX_REFERENCE_ERROR = 0.1
# No derived limit is above this.
LOOSEST_LIMIT = 4 * MAX_REFERENCE_ERROR
# Varied inputs can make outputs vanish. exp(x) - 1 and the like then keep only their absolute accuracy,
# so the scale stays above this share of the one on the task's own inputs.
MIN_SHARE_OF_USUAL_SCALE = 0.01
# A gradient may be zero in theory if the wide run leaves less of it than this many of its roundings of the largest one.
MAX_ROUNDINGS_OF_ZERO = {torch.float64: 2**18, torch.float32: 2**7}


class TaskTolerance(Protocol):
    @property
    def rtol(self) -> float: ...
    @property
    def atol(self) -> float | None: ...


@dataclass(frozen=True)
class ErrorLimit:
    """The error limit for one output. `chosen` is the task's own tolerance, which replaces the derived limit."""

    dtype: torch.dtype
    tf32: bool = False
    chosen: TaskTolerance | None = None
    autocast: torch.dtype | None = None
    """The type of the matmuls behind this output, if autocast narrows them."""

    @property
    def minimum(self) -> float:
        if not self.dtype.is_floating_point:
            return 0
        if self.chosen:
            return self.chosen.rtol
        of_matmuls = MINIMUM_LIMITS[self.autocast] if self.autocast else TF32_MINIMUM if self.tf32 else 0
        return max(MINIMUM_LIMITS.get(self.dtype, MINIMUM_LIMITS[QUANTISED_AS]), of_matmuls)

    @property
    def fixed_scale(self) -> float | None:
        return self.chosen.atol / self.chosen.rtol if self.chosen and self.chosen.atol is not None else None

    def limit(self, reference_error: float, condition: float) -> float:
        """Derives the limit. `condition` is the error that comes from moving each input by one float32 rounding."""
        if self.chosen or not self.dtype.is_floating_point:
            return self.minimum
        return max(
            self.minimum,
            self.factor * min(reference_error, MAX_REFERENCE_ERROR),
            min(self._conditioning(condition), MAX_CONDITION_ALLOWANCE),
        )

    def is_sound(self, reference_error: float, condition: float) -> bool:
        """Whether a right kernel can be expected to come within the limit."""
        if self.chosen and self.factor * reference_error > self.chosen.rtol:
            return False
        return reference_error <= MAX_REFERENCE_ERROR and self._conditioning(condition) <= MAX_CONDITION_ALLOWANCE

    @property
    def factor(self) -> int:
        """The multiple of the reference's error to allow. A 16-bit error, mostly one last rounding, varies less."""
        return 4 if self.dtype.itemsize >= 4 else 2

    def _conditioning(self, condition: float) -> float:
        return condition * (TF32_CONDITION_FACTOR if self.tf32 else CONDITION_FACTOR)
