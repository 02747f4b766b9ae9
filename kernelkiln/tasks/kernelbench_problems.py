"""Finds KernelBench's problems, by level and number, and its sample files, by their names."""

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kernelkiln.errors import InputError
from kernelkiln.records import Problem
from kernelkiln.records.kernelbench import SAMPLE_FILE
from kernelkiln.tasks.finder import find_tasks

TASKS_FOLDER = "tasks"
LEVEL = r"level[_ -]?(\d{1,9})"
NUMBERED = re.compile(r"(\d{1,9})_")
# Matches level2_40_Matmul: the name that `named_tasks` gives after a clash, and that flat copies tend to have.
LEVEL_IN_NAME = re.compile(rf"{LEVEL}[_-](?:problem[_-]?)?(\d{{1,9}})(?!\d)", re.IGNORECASE)


class SampleFile(NamedTuple):
    problem: Problem
    number: int
    path: Path


def problem_at(path: Path) -> Problem | None:
    """Reads the level and the number from a path such as level2/40_Matmul_Scaling.py."""
    if both := LEVEL_IN_NAME.match(path.name):
        return Problem(int(both[1]), int(both[2]))
    level, number = re.fullmatch(LEVEL, path.absolute().parent.name, re.IGNORECASE), NUMBERED.match(path.name)
    return Problem(int(level[1]), int(number[1])) if level and number else None


def sample_files(folder: Path) -> list[SampleFile]:
    """Lists a folder's samples in order of problem and number. Other files are skipped."""
    names = (SAMPLE_FILE.fullmatch(path.name) for path in (folder.iterdir() if folder.is_dir() else ()))
    found = sorted(
        SampleFile(Problem(int(name[1]), int(name[2])), int(name[3]), folder / name[0]) for name in names if name
    )
    for first, second in itertools.pairwise(found):
        if (first.problem, first.number) == (second.problem, second.number):
            raise InputError(f"{first.path} and {second.path.name} are the same sample. Remove one.")
    return found


def problems_in(path: Path) -> dict[Problem, Path]:
    """Finds the problems in a checkout of KernelBench, in its folder of levels, in one level or in one file."""
    inside = [found for found in path.glob("KernelBench/level*") if found.is_dir()] if path.is_dir() else []
    by_problem: dict[Problem, list[Path]] = defaultdict(list)
    for task in (task for top in inside or [path] for task in find_tasks(top)):
        if problem := problem_at(task):
            by_problem[problem].append(task)
    for problem, (first, *others) in by_problem.items():
        if others:
            raise InputError(f"{first} and {others[0]} are both problem {problem.number} of level {problem.level}.")
    if not by_problem:
        raise InputError(f"{path} holds no task that is named as KernelBench's are, such as level1/19_ReLU.py.")
    return {problem: paths[0] for problem, paths in sorted(by_problem.items())}


def tasks_for(samples: Sequence[SampleFile], path: Path) -> dict[Problem, Path]:
    """Gives every problem of the samples' levels, since a problem without a sample counts in the score too."""
    problems = problems_in(path)
    for problem, _, file in samples:
        if problem not in problems:
            raise InputError(f"{file} is for problem {problem.number} of level {problem.level}, which {path} lacks.")
    levels = {sample.problem.level for sample in samples}
    return {problem: task for problem, task in problems.items() if problem.level in levels}
