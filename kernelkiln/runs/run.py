"""A run as it stood when it was read."""

from pathlib import Path

from kernelkiln.errors import InputError
from kernelkiln.records import Attempt, Baselines, Environment, Record, Settings, Task, TaskFacts
from kernelkiln.runs import standing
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

    @property
    def ranking(self) -> list[Attempt]:
        """Those that passed on a GPU, repeated code aside: the winner, then the fastest first."""
        winner = self.winner
        return sorted(standing.rank(self.attempts), key=lambda attempt: attempt is not winner)

    @property
    def winner(self) -> Attempt | None:
        return standing.winner(self.attempts)

    @property
    def tied(self) -> list[Attempt]:
        """Those that cannot be told apart from the first of the ranking."""
        ranking = self.ranking
        return [attempt for attempt in ranking[1:] if standing.ties(attempt, ranking[0])]

    def provenance(self, attempt: Attempt) -> str:
        """Its label, and for a tuned kernel that of the code."""
        sources = (found for found in self.attempts if attempt.origin == "tuned" and found.id == attempt.parent)
        return ": ".join(found.label for found in (attempt, *sources))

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
            raise InputError(f"{self.folder} has no task {name}.{suggest(name, self.tasks)}")
        return self.tasks[name]

    def attempt(self, number: int) -> Attempt:
        for attempt in (attempts := self.attempts):
            if attempt.id == number:
                return attempt
        raise InputError(f"{self.folder} has no attempt {number}; it has {len(attempts)}, numbered from 1.")
