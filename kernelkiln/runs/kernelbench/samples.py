"""Tasks and their samples, whether they come from a run or from a folder of files."""

from collections.abc import Mapping
from dataclasses import dataclass

from kernelkiln.records import Problem
from kernelkiln.runs.attempt_summary import AttemptSummary
from kernelkiln.runs.leaderboard import TaskLeaderboard


@dataclass(frozen=True)
class Sampled:
    name: str
    problem: Problem | None
    error: str | None
    """Why the judge cannot use the task."""
    samples: Mapping[int, AttemptSummary]
    """By their numbers."""
    count: int
    """How many were asked for. One that is missing has failed."""
    first: int = 0
    """The number of the sample that fast_p takes."""

    @classmethod
    def of(cls, part: TaskLeaderboard) -> "Sampled":
        samples = {sample: part.entries[number] for number, sample in part.sample_numbers.items()}
        return cls(part.name, part.problem, part.error, samples, len(samples))

    def waits(self, entry: AttemptSummary) -> bool:
        return awaits_score(entry) or (entry.waiting and not self.error)


def awaits_score(entry: AttemptSummary) -> bool:
    return entry.origin == "model" and not entry.kernelbench and entry.status not in ("no_code", "bad_task")


def is_correct(entry: AttemptSummary) -> bool:
    return bool(entry.kernelbench and entry.kernelbench.correct)


def claimed_speedup(entry: AttemptSummary) -> float:
    """0 without a time, which is above no threshold."""
    return (entry.kernelbench and entry.kernelbench.speedup) or 0


def is_above(entry: AttemptSummary, threshold: float) -> bool:
    """By the judge, to which a tie with PyTorch is no speedup."""
    return (entry.speedup or 0) > threshold and (threshold < 1 or "ties PyTorch" not in entry.marks)
