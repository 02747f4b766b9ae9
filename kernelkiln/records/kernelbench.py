"""Defines a sample's score by KernelBench's own rules, and a task's place among KernelBench's problems."""

import re
from typing import NamedTuple, Self

from pydantic import model_validator

from kernelkiln.records.base import Positive, Record

SAMPLE_FILE = re.compile(r"level_(\d{1,9})_problem_(\d{1,9})_sample_(\d{1,9})_kernel\.py", re.IGNORECASE)


class Problem(NamedTuple):
    level: int
    number: int

    def file_of(self, sample: int) -> str:
        return f"level_{self.level}_problem_{self.number}_sample_{sample}_kernel.py"


class Score(Record):
    """A sample's result by KernelBench's rules. It takes no part in ranking, in the search or in an export."""

    compiled: bool
    correct: bool
    reason: str
    time_us: Positive | None = None
    eager_us: Positive | None = None
    """The reference's time by the same timer, in a process that has run no sample."""
    in_other_mode: bool = False
    """The task has dropout or batch statistics, and the judge runs it in eval mode."""

    @model_validator(mode="after")
    def _check_consistent(self) -> Self:
        if (self.correct and not self.compiled) or (self.time_us and not self.correct):
            raise ValueError("only a sample that compiled can be correct, and only a correct one is timed")
        return self

    @property
    def speedup(self) -> float | None:
        return self.eager_us / self.time_us if self.eager_us and self.time_us else None

    def __str__(self) -> str:
        if self.speedup:
            return f"correct, {self.speedup:.2f}x eager"
        outcome = "correct" if self.correct else "not correct" if self.compiled else "not compiled"
        return f"{outcome}: {self.reason}"
