"""A run's winners and specialists, to be judged again, and how their new verdicts stand beside the stored ones."""

from collections.abc import Sequence
from typing import NamedTuple

from kernelkiln.errors import InputError
from kernelkiln.records import Attempt, Environment, Task, Verdict
from kernelkiln.runs import ranking
from kernelkiln.runs.storage.reader import Reader
from kernelkiln.runs.totals import mean_speedup
from kernelkiln.runs.views.tables import counted, figure
from kernelkiln.runs.views.terminal import filled, table


class Holder(NamedTuple):
    task: Task
    attempt: Attempt
    specialist_at: tuple[str, ...]
    """Empty for the winner."""

    @property
    def role(self) -> str:
        return f"specialist at {'; '.join(self.specialist_at)}" if self.specialist_at else "winner"


class Winners(NamedTuple):
    holders: list[Holder]
    without_winner: list[str]
    environment: Environment | None


def read_winners(reader: Reader, name: str | None = None) -> Winners:
    """Of one task, or of all. Raises InputError if there is none."""
    holders, board = [], reader.board(name)
    for part in board.tasks.values():
        if part.winner:
            task = reader.task(part.name)
            shapes = ranking.shapes_held(part.winner, part.ranking, task.timed_shapes)
            shapes[part.winner.id] = []  # a winner is no specialist
            holders += [Holder(task, reader.attempt(number), tuple(own)) for number, own in shapes.items()]
    if not holders:
        raise InputError(
            f"{reader.path} has no winner{f' for {name}' if name else ''} yet. "
            "Resume it on a GPU, or give an attempt's number."
        )
    return Winners(holders, [part.name for part in board.tasks.values() if not part.winner], board.environment)


def summary(winners: Winners, verdicts: Sequence[Verdict]) -> str:
    """Only speedups stand side by side, each over its own machine's baselines."""
    pairs = list(zip(winners.holders, verdicts, strict=True))
    rows = [
        {
            "task": holder.task.name,
            "attempt": str(holder.attempt.id),
            "role": holder.role,
            "in the run": figure(holder.attempt.speedup, "x"),
            "here": figure(verdict.speedup, "x") or verdict.status,
            "marks here": ", ".join(verdict.marks),
        }
        for holder, verdict in pairs
    ]
    rows += [{"task": name, "role": "no winner"} for name in winners.without_winner]
    first = [(holder.attempt.speedup, verdict.speedup) for holder, verdict in pairs if not holder.specialist_at]
    first += [(None, None)] * len(winners.without_winner)
    stored, fresh = map(mean_speedup, zip(*first, strict=True))
    lines = [
        "Speedups over the fastest PyTorch baseline",
        table(filled(rows)),
        f"In the run: a geometric mean of {stored:.2f}x over {counted(len(first), 'task')}, on {winners.environment}.",
    ]
    if here := next((verdict.environment for verdict in verdicts if verdict.environment), None):
        lines.append(f"Here: {fresh:.2f}x, on {here}.")
        lines += ["A task whose winner is missing or refused counts as 1x."] * any(not new for _, new in first)
    else:
        lines.append("Nothing was timed here.")
    return "\n".join(lines)
