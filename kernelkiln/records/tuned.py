"""Defines what tuning a kernel outside a run gives."""

from pathlib import Path
from typing import Literal

from kernelkiln.records.base import Record
from kernelkiln.records.kernels import Kernel
from kernelkiln.records.verdicts import Verdict

TuningOutcome = Literal["faster", "no_gain", "refused", "nothing_to_tune", "not_tunable", "needs_gpu", "not_passed"]


class TunedKernel(Record):
    """What came of tuning a kernel. With the outcome "refused", its tuned values failed the judge or the sanitizer."""

    outcome: TuningOutcome
    reason: str
    verdict: Verdict | None = None
    """The verdict on the tuned kernel, if tuning proposed one."""
    gain: float | None = None
    """The time before tuning over the time after, from one interleaved measurement."""
    kernel: Kernel | None = None
    """The tuned kernel, only if it is faster."""
    folder: Path | None = None
    """Where that kernel was written."""


class TunedVerdict(Verdict):
    """The verdict on a kernel as it was given, with what came of tuning it."""

    tuned: TunedKernel

    @classmethod
    def of(cls, verdict: Verdict, tuned: TunedKernel) -> "TunedVerdict":
        return cls.model_validate(dict(verdict) | {"tuned": tuned})
