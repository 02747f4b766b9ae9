"""Sums up a run in a few figures. Every task counts, whatever became of it, and only winners give a speedup."""

import statistics
from collections.abc import Iterable
from typing import Self

from kernelkiln.records import Record
from kernelkiln.runs.leaderboard import Leaderboard

THRESHOLDS = (1, 1.1, 1.25, 1.5, 2, 4)


def mean_speedup(speedups: Iterable[float | None]) -> float:
    """Returns the geometric mean. A task without a speedup keeps using PyTorch, so it counts as 1."""
    return statistics.geometric_mean(speedup or 1 for speedup in speedups)


class Totals(Record):
    tasks: int
    tasks_with_winner: int
    seed_winners: int
    """How many winners are seed kernels, tuned or not."""
    unconfirmed_winners: int
    replies_judged: int
    replies_passed: int
    waiting: int
    correctness_rate: float | None
    """The share of judged replies that passed. It is None until a GPU has taken part, since none could pass."""
    geomean: float | None
    """The mean speedup over all tasks, with or without a winner."""
    geomean_of_winners: float | None
    share_above: dict[str, float]
    """For each threshold, the share of all tasks above it. A winner that ties with PyTorch is above none."""

    @classmethod
    def of(cls, leaderboard: Leaderboard) -> Self:
        winners = [(task, task.winner) for task in leaderboard.tasks.values() if task.winner]
        speedups = [winner.speedup for _, winner in winners if winner.speedup]
        clear = [winner.speedup or 0 for _, winner in winners if not winner.ties_pytorch]
        judged = [attempt for attempt in leaderboard.entries if attempt.origin == "model" and not attempt.waiting]
        passed, tasks = sum(attempt.status == "passed" for attempt in judged), len(leaderboard.tasks)
        return cls(
            tasks=tasks,
            tasks_with_winner=len(winners),
            seed_winners=sum(task.source_of(winner).origin == "seed" for task, winner in winners),
            unconfirmed_winners=sum(not winner.confirmed_in for _, winner in winners),
            replies_judged=len(judged),
            replies_passed=passed,
            waiting=sum(attempt.waiting for attempt in leaderboard.entries),
            correctness_rate=passed / len(judged) if judged and leaderboard.environment else None,
            geomean=mean_speedup([*speedups, *[None] * (tasks - len(speedups))]) if speedups else None,
            geomean_of_winners=statistics.geometric_mean(speedups) if speedups else None,
            share_above={f"{bar:g}": sum(found > bar for found in clear) / (tasks or 1) for bar in THRESHOLDS},
        )
