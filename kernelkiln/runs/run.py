"""A run as it stood when it was read."""

from collections.abc import Iterable
from pathlib import Path

from kernelkiln.errors import InputError
from kernelkiln.records import Attempt, Baselines, Environment, Problem, Record, Settings, Task, TaskFacts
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
    """Why the search ended, if not for its count of attempts."""
    problem: Problem | None = None
    """Its place in KernelBench."""

    @property
    def ranking(self) -> list[Attempt]:
        """Those that passed on a GPU, repeated code aside: the winner, then the fastest first."""
        return ranking.ranking(self.attempts, self.winner)

    @property
    def winner(self) -> Attempt | None:
        return ranking.winner(self.attempts)

    @property
    def tied(self) -> list[Attempt]:
        """Those that cannot be told apart from the first of the ranking."""
        return ranking.tied_with_first(self.ranking)

    def provenance(self, attempt: Attempt) -> str:
        """Its label, and for a tuned kernel that of the code."""
        return lineage.provenance(attempt, {found.id: found for found in self.attempts})

    @property
    def best_seed(self) -> Attempt | None:
        return next((attempt for attempt in self.ranking if attempt.origin == "seed"), None)


class Run(Record):
    folder: Path
    settings: Settings
    environment: Environment | None
    tasks: dict[str, TaskRun]

    @property
    def attempts(self) -> list[Attempt]:
        return sorted((attempt for part in self.tasks.values() for attempt in part.attempts), key=lambda a: a.id)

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
