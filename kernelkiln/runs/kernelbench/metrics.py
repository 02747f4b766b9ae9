"""Computes pass@k and fast_p by KernelBench's rules, and the same metrics from the judge's verdicts."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Self

from kernelkiln.records import Record
from kernelkiln.runs.attempt_summary import AttemptSummary
from kernelkiln.runs.kernelbench.samples import (
    HEADINGS,
    DifferenceKind,
    TaskSamples,
    claimed_speedup,
    difference,
    is_above,
)
from kernelkiln.runs.leaderboard import Leaderboard

# The values of p and k that KernelBench reports.
THRESHOLDS = (0, 0.5, 0.8, 1, 1.5, 2)
USUAL_KS = (1, 2, 5, 10, 20, 50, 100)


def pass_at(k: int, count: int, correct: int) -> float:
    """Returns the chance that k samples, drawn from `count`, hold a correct one (Chen et al., 2021)."""
    return 1 - math.comb(count - correct, k) / math.comb(count, k) if correct else 0


class LevelMetrics(Record):
    """One KernelBench level's metrics. Shares are of all its tasks, and speeds use each task's first sample."""

    level: int | None
    tasks: int
    samples: int
    pass_at_k: dict[int, float]
    """pass@k by k, or empty unless the samples are independent."""
    fast_p: dict[str, float]
    geomean: float | None
    """The geometric mean speedup over eager of the first samples that are correct."""
    judge_right_within: dict[int, float]
    judge_above: dict[str, float]
    judge_geomean: float | None
    """The judge's geometric mean speedup, which is over the fastest baseline."""

    @classmethod
    def of(cls, level: int | None, tasks: Sequence[TaskSamples], are_independent: bool) -> Self:
        max_k = min((task.count for task in tasks if task.count), default=0) if are_independent else 0
        first_samples = [task.samples[task.first] for task in tasks if task.first in task.samples]

        def pass_at_each_k(counts_as_right: Callable[[AttemptSummary], bool]) -> dict[int, float]:
            counts = [(task.count, sum(map(counts_as_right, task.samples.values()))) for task in tasks]
            ks = (k for k in sorted({*USUAL_KS, max_k}) if 0 < k <= max_k)
            return {k: statistics.fmean(pass_at(k, *pair) for pair in counts) for k in ks}

        def share_above(exceeds: Callable[[AttemptSummary, float], bool]) -> dict[str, float]:
            return {f"{p:g}": sum(exceeds(first, p) for first in first_samples) / len(tasks) for p in THRESHOLDS}

        return cls(
            level=level,
            tasks=len(tasks),
            samples=sum(task.count for task in tasks),
            pass_at_k=pass_at_each_k(lambda sample: bool(sample.kernelbench and sample.kernelbench.correct)),
            fast_p=share_above(lambda sample, p: claimed_speedup(sample) > p),
            geomean=_geomean(map(claimed_speedup, first_samples)),
            judge_right_within=pass_at_each_k(lambda sample: sample.status == "passed"),
            judge_above=share_above(is_above),
            judge_geomean=_geomean(first.speedup for first in first_samples),
        )


class SampleDifference(Record):
    task: str
    sample: int
    attempt: int | None
    """The attempt's number, or None if the sample is not from a run."""
    kind: DifferenceKind
    reason: str


class KernelBenchMetrics(Record):
    """KernelBench's metrics for a set of samples. Its fields are the `kernelbench` object of `show --json`."""

    levels: tuple[LevelMetrics, ...]
    scored: int
    waiting: int
    """Samples that await a reply, a verdict or a score, and count as failed until then."""
    missing: int
    tasks_without_samples: int
    are_independent: bool
    called_faster: int
    """The number of samples that beat eager by KernelBench's rules."""
    really_faster: int
    """How many of `called_faster` the judge finds correct, and faster than the fastest baseline."""
    differences: tuple[SampleDifference, ...]

    @classmethod
    def of(cls, tasks: Sequence[TaskSamples], are_independent: bool = True, in_a_run: bool = False) -> Self:
        by_level: dict[int | None, list[TaskSamples]] = {}
        for task in sorted(tasks, key=lambda task: (task.problem is None, task.problem or ())):
            by_level.setdefault(task.problem.level if task.problem else None, []).append(task)
        ordered = (task for level_tasks in by_level.values() for task in level_tasks)
        samples = [(task, number, sample) for task in ordered for number, sample in task.samples.items()]
        called_faster = [sample for _, _, sample in samples if claimed_speedup(sample) > 1]
        differences = (
            SampleDifference(task=task.name, sample=number, attempt=sample.id if in_a_run else None, **found._asdict())
            for task, number, sample in samples
            if (found := difference(sample, task.error))
        )
        return cls(
            levels=tuple(
                LevelMetrics.of(level, level_tasks, are_independent) for level, level_tasks in by_level.items()
            ),
            scored=sum(sample.kernelbench is not None for _, _, sample in samples),
            waiting=sum(task.is_waiting(sample) for task, _, sample in samples),
            missing=sum(task.count - len(task.samples) for task in tasks if task.samples),
            tasks_without_samples=sum(not task.samples for task in tasks),
            are_independent=are_independent,
            called_faster=len(called_faster),
            really_faster=sum(is_above(sample, 1) for sample in called_faster),
            differences=tuple(sorted(differences, key=lambda found: list(HEADINGS).index(found.kind))),
        )


def metrics_of(run: Leaderboard) -> KernelBenchMetrics | None:
    """Returns a run's KernelBench metrics, or None if it was not made with --protocol kernelbench."""
    if not run.settings.protocol:
        return None
    # Other policies show the model its earlier attempts and their verdicts, so their samples are not independent.
    are_independent = run.settings.policy == "best_of_n" and run.settings.cold
    are_independent &= all(sample.intent == "propose" for sample in run.entries if sample.origin == "model")
    return KernelBenchMetrics.of([TaskSamples.of(task) for task in run.tasks.values()], are_independent, in_a_run=True)


def _geomean(speedups: Iterable[float | None]) -> float | None:
    return statistics.geometric_mean(known) if (known := list(filter(None, speedups))) else None
