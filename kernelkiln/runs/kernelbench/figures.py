"""pass@k and fast_p, and the judge's answers to the same questions."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Self

from kernelkiln.records import Record
from kernelkiln.runs.attempt_summary import AttemptSummary
from kernelkiln.runs.kernelbench.differences import HEADINGS, DifferenceKind, difference
from kernelkiln.runs.kernelbench.samples import Sampled, claimed_speedup, is_above, is_correct
from kernelkiln.runs.leaderboard import Leaderboard

# KernelBench's own.
THRESHOLDS = (0, 0.5, 0.8, 1, 1.5, 2)
USUAL_KS = (1, 2, 5, 10, 20, 50, 100)


def pass_at(k: int, count: int, correct: int) -> float:
    """The chance that k samples, drawn from `count`, hold a correct one (Chen et al., 2021)."""
    return 1 - math.comb(count - correct, k) / math.comb(count, k) if correct else 0


class Level(Record):
    """Each share is of all its tasks. Those by speed are of each task's first sample."""

    level: int | None
    tasks: int
    samples: int
    pass_at_k: dict[int, float]
    """Empty unless the samples are independent."""
    fast_p: dict[str, float]
    geomean: float | None
    """Over eager, of the first samples that are correct."""
    judge_right_within: dict[int, float]
    judge_above: dict[str, float]
    judge_geomean: float | None
    """Over the fastest baseline."""

    @classmethod
    def of(cls, level: int | None, tasks: Sequence[Sampled], are_independent: bool) -> Self:
        least = min((task.count for task in tasks if task.count), default=0) * are_independent
        firsts = [task.samples[task.first] for task in tasks if task.first in task.samples]

        def within(holds: Callable[[AttemptSummary], bool]) -> dict[int, float]:
            counts = [(task.count, sum(map(holds, task.samples.values()))) for task in tasks]
            ks = (k for k in sorted({*USUAL_KS, least}) if 0 < k <= least)
            return {k: statistics.fmean(pass_at(k, *pair) for pair in counts) for k in ks}

        def above(holds: Callable[[AttemptSummary, float], bool]) -> dict[str, float]:
            return {f"{p:g}": sum(holds(first, p) for first in firsts) / len(tasks) for p in THRESHOLDS}

        return cls(
            level=level,
            tasks=len(tasks),
            samples=sum(task.count for task in tasks),
            pass_at_k=within(is_correct),
            fast_p=above(lambda entry, p: claimed_speedup(entry) > p),
            geomean=_geomean(map(claimed_speedup, firsts)),
            judge_right_within=within(lambda entry: entry.status == "passed"),
            judge_above=above(is_above),
            judge_geomean=_geomean(first.speedup for first in firsts),
        )


class Differing(Record):
    task: str
    sample: int
    attempt: int | None
    """None outside a run."""
    kind: DifferenceKind
    reason: str


class Figures(Record):
    levels: tuple[Level, ...]
    scored: int
    waiting: int
    """For a reply, a verdict or a score. Until they have it they count as failed."""
    missing: int
    tasks_without_samples: int
    are_independent: bool
    called_faster: int
    """Of all samples, those that beat eager by KernelBench's rules."""
    really_faster: int
    """Of those, the ones that the judge finds right, and faster than the fastest baseline."""
    differences: tuple[Differing, ...]

    @classmethod
    def of(cls, tasks: Sequence[Sampled], are_independent: bool = True, in_a_run: bool = False) -> Self:
        by_level: dict[int | None, list[Sampled]] = {}
        for task in sorted(tasks, key=lambda task: (task.problem is None, task.problem or ())):
            by_level.setdefault(task.problem.level if task.problem else None, []).append(task)
        ordered = (task for own in by_level.values() for task in own)
        samples = [(task, number, entry) for task in ordered for number, entry in task.samples.items()]
        called = [entry for _, _, entry in samples if claimed_speedup(entry) > 1]
        differing = (
            Differing(task=task.name, sample=number, attempt=entry.id if in_a_run else None, **found._asdict())
            for task, number, entry in samples
            if (found := difference(entry, task.error))
        )
        return cls(
            levels=tuple(Level.of(level, own, are_independent) for level, own in by_level.items()),
            scored=sum(entry.kernelbench is not None for _, _, entry in samples),
            waiting=sum(task.waits(entry) for task, _, entry in samples),
            missing=sum(task.count - len(task.samples) for task in tasks if task.samples),
            tasks_without_samples=sum(not task.samples for task in tasks),
            are_independent=are_independent,
            called_faster=len(called),
            really_faster=sum(is_above(entry, 1) for entry in called),
            differences=tuple(sorted(differing, key=lambda found: list(HEADINGS).index(found.kind))),
        )


def figures_of(board: Leaderboard) -> Figures | None:
    """None for a run without the protocol."""
    if not board.settings.protocol:
        return None
    # Other policies show a model what it tried before, and the judge's words on that.
    are_independent = board.settings.policy == "best_of_n" and board.settings.cold
    are_independent &= all(entry.intent == "propose" for entry in board.entries if entry.origin == "model")
    return Figures.of([Sampled.of(part) for part in board.tasks.values()], are_independent, in_a_run=True)


def _geomean(speedups: Iterable[float | None]) -> float | None:
    return statistics.geometric_mean(known) if (known := list(filter(None, speedups))) else None
