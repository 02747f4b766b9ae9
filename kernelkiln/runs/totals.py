"""A whole run in a few figures. Every task counts, whatever became of it, and only winners give a speedup."""

import statistics
from collections.abc import Iterable
from typing import Self

from kernelkiln.records import Record
from kernelkiln.runs.leaderboard import Leaderboard

THRESHOLDS = (1, 1.1, 1.25, 1.5, 2, 4)


def mean_speedup(speedups: Iterable[float | None]) -> float:
    """A task without one keeps PyTorch, so it counts as 1."""
    return statistics.geometric_mean(speedup or 1 for speedup in speedups)


class Totals(Record):
    tasks: int
    tasks_with_winner: int
    seed_winners: int
    """Seeds, tuned or not: no model wrote them."""
    unconfirmed_winners: int
    replies_judged: int
    replies_passed: int
    waiting: int
    correctness_rate: float | None
    """Of the judged replies. None before any GPU has taken part, since none could have passed."""
    geomean: float | None
    """Over all tasks, with or without a winner."""
    geomean_of_winners: float | None
    share_above: dict[str, float]
    """Of all tasks, by speedup. A winner that ties with PyTorch is above none."""

    @classmethod
    def of(cls, board: Leaderboard) -> Self:
        winners = [(part, part.winner) for part in board.tasks.values() if part.winner]
        speedups = [winner.speedup for _, winner in winners if winner.speedup]
        clear = [winner.speedup or 0 for _, winner in winners if "ties PyTorch" not in winner.marks]
        judged = [entry for entry in board.entries if entry.origin == "model" and not entry.waiting]
        passed, tasks = sum(entry.status == "passed" for entry in judged), len(board.tasks)
        return cls(
            tasks=tasks,
            tasks_with_winner=len(winners),
            seed_winners=sum(part.source_of(winner).origin == "seed" for part, winner in winners),
            unconfirmed_winners=sum(not winner.confirmed_in for _, winner in winners),
            replies_judged=len(judged),
            replies_passed=passed,
            waiting=sum(entry.waiting for entry in board.entries),
            correctness_rate=passed / len(judged) if judged and board.environment else None,
            geomean=mean_speedup([*speedups, *[None] * (tasks - len(speedups))]) if speedups else None,
            geomean_of_winners=statistics.geometric_mean(speedups) if speedups else None,
            share_above={f"{bar:g}": sum(found > bar for found in clear) / (tasks or 1) for bar in THRESHOLDS},
        )
