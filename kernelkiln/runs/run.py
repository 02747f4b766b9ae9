"""Defines `Run`, the snapshot of a whole run that `open_run` returns."""

from collections.abc import Iterable
from pathlib import Path

from kernelkiln.errors import InputError
from kernelkiln.records import (
    Attempt,
    Baselines,
    Environment,
    ModelVerdict,
    Problem,
    Record,
    Settings,
    Task,
    TaskFacts,
    Workload,
)
from kernelkiln.runs import lineage, ranking
from kernelkiln.runs.spending import Spending, total_spending
from kernelkiln.tasks.text import suggest


class TaskRun(Record):
    """One task's part of a run. Baselines and verdicts are those of the run's current environment."""

    task: Task
    facts: TaskFacts | None
    error: str | None
    baselines: Baselines | None
    attempts: tuple[Attempt, ...]
    stopped: str | None = None
    """Why the search ended, unless it used all its attempts."""
    out_of_budget: bool = False
    """A budget is what ended the search."""
    problem: Problem | None = None
    """The task's level and number in KernelBench."""

    @property
    def ranking(self) -> list[Attempt]:
        """The attempts that passed on a GPU, without copies: the winner, then the others by rank."""
        return ranking.ranking(self.attempts, self.winner)

    @property
    def winner(self) -> Attempt | None:
        return ranking.winner(self.attempts)

    @property
    def tied(self) -> list[Attempt]:
        """The attempts that cannot be told apart from the first in the ranking."""
        ranked = self.ranking
        return ranking.tied_with(ranked[0], ranked[1:], ranking.tiers(ranked)) if ranked else []

    @property
    def best_seed(self) -> Attempt | None:
        return next((attempt for attempt in self.ranking if attempt.origin == "seed"), None)

    def provenance(self, attempt: Attempt) -> str:
        """Returns the attempt's label, and for a tuned kernel also that of the attempt that wrote the code."""
        return lineage.provenance(attempt, {found.id: found for found in self.attempts})


class Run(Record):
    """A run with all its attempts, as it stood when it was read."""

    folder: Path
    settings: Settings
    environment: Environment | None
    tasks: dict[str, TaskRun]
    workload: Workload | None = None
    """The profile and the whole model's verdict, in a run of `optimize`."""

    @property
    def attempts(self) -> list[Attempt]:
        return sorted((attempt for task in self.tasks.values() for attempt in task.attempts), key=lambda a: a.id)

    @property
    def winners(self) -> dict[str, int]:
        """The number of each task's winner, for the tasks that have one."""
        return {name: winner.id for name, task in self.tasks.items() if (winner := task.winner)}

    @property
    def model_verdict(self) -> ModelVerdict | None:
        """The whole model's verdict, if the run has one for its present winners."""
        return self.workload.standing_verdict(self.environment, self.winners) if self.workload else None

    @property
    def spending(self) -> Spending:
        return total_spending(self.attempts)

    def task(self, name: str) -> TaskRun:
        if name not in self.tasks:
            raise no_task(self.folder, name, self.tasks)
        return self.tasks[name]

    def attempt(self, number: int) -> Attempt:
        for attempt in (attempts := self.attempts):
            if attempt.id == number:
                return attempt
        raise no_attempt(self.folder, number, len(attempts))


def no_task(folder: Path, name: str, names: Iterable[str]) -> InputError:
    return InputError(f"{folder} has no task {name}.{suggest(name, names)}")


def no_attempt(folder: Path, number: int | str, count: int) -> InputError:
    return InputError(f"{folder} has no attempt {number}; it has {count}, numbered from 1.")
