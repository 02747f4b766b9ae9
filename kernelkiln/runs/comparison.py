"""Compares two runs task by task. Times are compared only for the same task in the same environment."""

from typing import Literal, NamedTuple

from kernelkiln.errors import InputError
from kernelkiln.records import Task
from kernelkiln.runs import ranking
from kernelkiln.runs.leaderboard import Leaderboard, TaskLeaderboard
from kernelkiln.runs.storage.reader import Reader

ComparisonOutcome = Literal["faster", "slower", "same", "unclear"]
# These fields of a task change nothing that is judged.
IGNORED_FIELDS = {"name", "file_name", "description", "unscaled"}


class Match(NamedTuple):
    """How the first run's leader compares with the second's on one task."""

    task: str
    first: TaskLeaderboard | None
    second: TaskLeaderboard | None
    outcome: ComparisonOutcome
    why: str = ""
    speedup: float | None = None


class Comparison(NamedTuple):
    first: Leaderboard
    second: Leaderboard
    matches: list[Match]


def compare(first: Reader, second: Reader, task: str | None = None) -> Comparison:
    if task is not None:
        for reader in (first, second):
            if reader.locate(task)[1] is not None:
                raise InputError("--against compares runs or tasks, and not one attempt.")
    ours, theirs = first.leaderboard(task), second.leaderboard(task)
    environments = _environment_difference(ours, theirs)
    matches = []
    for name in {**ours.tasks, **theirs.tasks}:
        own, other = ours.tasks.get(name), theirs.tasks.get(name)
        difference = (_task_difference(first.task(name), second.task(name)) or environments) if own and other else ""
        matches.append(_match(name, own, other, difference))
    return Comparison(ours, theirs, matches)


def _match(name: str, own: TaskLeaderboard | None, other: TaskLeaderboard | None, difference: str) -> Match:
    if not (own and other):
        return Match(name, own, other, "unclear", f"only in {'A' if own else 'B'}")
    ours, theirs = own.leader, other.leader
    if not (ours and theirs):
        return Match(name, own, other, "unclear", f"nothing passed in {'B' if ours else 'A' if theirs else 'either'}")
    if difference:
        return Match(name, own, other, "unclear", difference)
    speedup = ours.over(theirs.time_us)
    outcome: ComparisonOutcome = "same" if ranking.ties(ours, theirs) else "faster" if (speedup or 0) > 1 else "slower"
    return Match(name, own, other, outcome, speedup=speedup)


def _task_difference(own: Task, other: Task) -> str:
    changed = [name for name, value in own if name not in IGNORED_FIELDS and value != getattr(other, name)]
    return f"the tasks differ in {', '.join(changed)}" if changed else ""


def _environment_difference(ours: Leaderboard, theirs: Leaderboard) -> str:
    if not (ours.environment and theirs.environment):
        return ""
    changed = [name for name, value in ours.environment if value != getattr(theirs.environment, name)]
    return f"the environments differ in {', '.join(changed)}" if changed else ""
