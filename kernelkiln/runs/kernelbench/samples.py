"""Holds a task's samples, from a run or from files, and explains where KernelBench and the judge disagree on one."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from kernelkiln.records import Problem, Score
from kernelkiln.runs.attempt_summary import AttemptSummary
from kernelkiln.runs.leaderboard import TaskLeaderboard
from kernelkiln.runs.views.formatting import figure

DifferenceKind = Literal[
    "judge_refuses", "judge_accepts", "not_judged", "judge_not_faster", "judge_faster", "sizes_differ"
]
HEADINGS: dict[DifferenceKind, str] = {
    "judge_refuses": "Correct by KernelBench's rules, and refused by the judge",
    "judge_accepts": "Not correct by KernelBench's rules, and passed by the judge",
    "not_judged": "Correct by KernelBench's rules, on a task that the judge cannot use",
    "judge_not_faster": "Faster by KernelBench's rules, and not by the judge",
    "judge_faster": "Faster by the judge, and not by KernelBench's rules",
    "sizes_differ": "On the same side of PyTorch, by very different amounts",
}
# Speedups that differ by this ratio are reported. Two sound timers of one call seldom differ by more than a fifth.
NOTABLE_RATIO = 1.5
MODE_NOTE = " KernelBench runs the task in training mode, and the judge in eval mode."


@dataclass(frozen=True)
class TaskSamples:
    """One task and the kernels that were sampled for it."""

    name: str
    problem: Problem | None
    error: str | None
    """Why the judge cannot use the task."""
    samples: Mapping[int, AttemptSummary]
    """The samples, by sample number."""
    count: int
    """How many samples were requested. A missing one counts as failed."""
    first: int = 0
    """The number of the sample that fast_p takes."""

    @classmethod
    def of(cls, task: TaskLeaderboard) -> "TaskSamples":
        samples = {number: task.entries[attempt_id] for attempt_id, number in task.sample_numbers.items()}
        return cls(task.name, task.problem, task.error, samples, len(samples))

    def is_waiting(self, sample: AttemptSummary) -> bool:
        return awaits_score(sample) or (sample.waiting and not self.error)


def awaits_score(sample: AttemptSummary) -> bool:
    return sample.origin == "model" and not sample.kernelbench and sample.status not in ("no_code", "bad_task")


def claimed_speedup(sample: AttemptSummary) -> float:
    """Returns the speedup by KernelBench's rules, or 0, which is above no threshold, if they gave no time."""
    return (sample.kernelbench.speedup or 0) if sample.kernelbench else 0


def is_above(sample: AttemptSummary, threshold: float) -> bool:
    """Tells whether the judge's speedup exceeds `threshold`. A tie with PyTorch exceeds only those below 1."""
    return (sample.speedup or 0) > threshold and (threshold < 1 or not sample.ties_pytorch)


class Difference(NamedTuple):
    kind: DifferenceKind
    reason: str


def difference(sample: AttemptSummary, task_error: str | None) -> Difference | None:
    """Returns how KernelBench's score and the judge's verdict disagree, or None if they agree or one is missing."""
    if not (score := sample.kernelbench):
        return None
    if task_error:
        return Difference("not_judged", task_error) if score.correct else None
    note = MODE_NOTE if score.in_other_mode else ""
    if score.correct and sample.failed:
        return Difference("judge_refuses", f"{sample.status}: {sample.reason}{note}")
    if sample.status != "passed":
        return None
    if not score.correct:
        return Difference("judge_accepts", score.reason + note)
    if kind := _speed_difference(sample):
        return Difference(kind, _why_speeds_differ(sample, score, kind) + note)
    return None


def _speed_difference(sample: AttemptSummary) -> DifferenceKind | None:
    claimed = claimed_speedup(sample)
    if (claimed > 1) != is_above(sample, 1):
        return "judge_not_faster" if claimed > 1 else "judge_faster"
    ratio = claimed / sample.speedup if claimed and sample.speedup else 1
    return None if 1 / NOTABLE_RATIO <= ratio <= NOTABLE_RATIO else "sizes_differ"


def _why_speeds_differ(sample: AttemptSummary, score: Score, kind: DifferenceKind) -> str:
    if not score.speedup:
        return f"KernelBench's rules give it no speedup. {score.reason}"
    speedups = f"{figure(score.speedup, 'x')} by KernelBench's rules, and {figure(sample.speedup, 'x')} by the judge."
    over_eager, device_us = sample.over_eager or 0, figure(sample.time_us)
    if kind == "judge_not_faster" and sample.ties_pytorch and over_eager <= NOTABLE_RATIO:
        return f"{speedups} It ties with PyTorch: their intervals overlap."
    agree_on_eager = over_eager > 1 if kind == "judge_not_faster" else over_eager * NOTABLE_RATIO >= score.speedup
    if agree_on_eager and score.speedup > (sample.speedup or 0) and (sample.over_compile or over_eager) < over_eager:
        return f"{speedups} The judge finds {figure(over_eager, 'x')} over eager, but its baseline is torch.compile."
    if len(sample.shapes_us) > 1:
        return f"{speedups} KernelBench times the file's own sizes; the judge takes a mean over the task's shapes."
    return (
        f"{speedups} KernelBench counts host time between launches, and gives {figure(score.time_us)} µs against "
        f"eager's {figure(score.eager_us)}. Device time is {device_us} µs against "
        f"{figure(sample.baselines.eager_us if sample.baselines else None)}."
    )
