"""Reads a run's winners and specialists for `eval`, and sets their new verdicts beside the stored ones."""

from collections.abc import Sequence
from typing import NamedTuple

from kernelkiln.errors import InputError
from kernelkiln.records import Attempt, Environment, Task, Verdict
from kernelkiln.runs import ranking
from kernelkiln.runs.storage.reader import Reader
from kernelkiln.runs.totals import mean_speedup
from kernelkiln.runs.views.formatting import counted, figure, memory
from kernelkiln.runs.views.terminal import filled, table


class ShippedAttempt(NamedTuple):
    task: Task
    attempt: Attempt
    specialist_at: tuple[str, ...]
    """The shapes at which the attempt ships in place of the winner. The winner itself has none."""

    @property
    def role(self) -> str:
        return f"specialist at {'; '.join(self.specialist_at)}" if self.specialist_at else "winner"


class Winners(NamedTuple):
    shipped: list[ShippedAttempt]
    without_winner: list[str]
    environment: Environment | None


def read_winners(reader: Reader, name: str | None = None) -> Winners:
    """Reads the named task's winner and specialists, or every task's. Raises InputError if there is no winner."""
    shipped, leaderboard = [], reader.leaderboard(name)
    for ranked in leaderboard.tasks.values():
        if ranked.winner:
            task = reader.task(ranked.name)
            shapes = ranking.shipped_shapes(ranked.winner, ranked.ranking, task.timed_shapes)
            shapes[ranked.winner.id] = []  # a winner is no specialist
            shipped += [ShippedAttempt(task, reader.attempt(number), tuple(own)) for number, own in shapes.items()]
    if not shipped:
        raise InputError(
            f"{reader.path} has no winner{f' for {name}' if name else ''} yet. "
            "Resume it on a GPU, or give an attempt's number."
        )
    without_winner = [ranked.name for ranked in leaderboard.tasks.values() if not ranked.winner]
    return Winners(shipped, without_winner, leaderboard.environment)


def summary(winners: Winners, verdicts: Sequence[Verdict]) -> str:
    """Tabulates the stored and the new speedups, each over its own machine's baselines. Times are not compared."""
    pairs = list(zip(winners.shipped, verdicts, strict=True))
    rows = [
        {
            "task": holder.task.name,
            "attempt": str(holder.attempt.id),
            "role": holder.role,
            "in the run": figure(holder.attempt.speedup, "x"),
            "here": figure(verdict.speedup, "x") or verdict.status,
            "peak in the run": memory(holder.attempt.peak_bytes),
            "peak here": memory(verdict.peak_bytes),
            "marks here": ", ".join(verdict.marks),
        }
        for holder, verdict in pairs
    ]
    rows += [{"task": name, "role": "no winner"} for name in winners.without_winner]
    tasks = [(holder.attempt.speedup, verdict.speedup) for holder, verdict in pairs if not holder.specialist_at]
    tasks += [(None, None)] * len(winners.without_winner)
    stored, fresh = map(mean_speedup, zip(*tasks, strict=True))
    lines = [
        "Speedups over the fastest PyTorch baseline",
        table(filled(rows)),
        f"In the run: a geometric mean of {stored:.2f}x over {counted(len(tasks), 'task')}, on {winners.environment}.",
    ]
    if here := next((verdict.environment for verdict in verdicts if verdict.environment), None):
        lines.append(f"Here: {fresh:.2f}x, on {here}.")
        if any(not new for _, new in tasks):
            lines.append("A task whose winner is missing or refused counts as 1x.")
    else:
        lines.append("Nothing was timed here.")
    return "\n".join(lines)
