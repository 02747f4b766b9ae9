"""Every sample of a run, right or wrong, under the names that KernelBench's scripts look for."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from kernelkiln.exporter.contents import Files
from kernelkiln.exporter.one_file import model_new
from kernelkiln.exporter.quoting import python_file
from kernelkiln.records import LAUNCHER_FILE, TASK_MODULE, Attempt, Problem
from kernelkiln.runs.run import Run, TaskRun
from kernelkiln.tasks.formats.folder import settings_text
from kernelkiln.tasks.problems import TASKS_FOLDER

# KernelBench's levels start at 1.
OTHER_LEVEL = 0
MAX_NAME = 120
# So that it counts as a sample that failed, and not as one that was never asked for.
NO_CODE = "# The reply held no kernel.\n"


@dataclass
class SampleFiles:
    files: Files = field(default_factory=dict)
    count: int = 0
    notes: list[str] = field(default_factory=list)


def sample_files(run: Run, names: Sequence[str]) -> SampleFiles:
    found, problems = SampleFiles(), _problems(run)
    for name in dict.fromkeys(names or run.tasks):
        part, problem = run.task(name), problems[name]
        title = re.sub(r"^(level\d+_)?\d+_", "", re.sub(r"[^A-Za-z0-9_]", "_", name))[:MAX_NAME]
        stem = f"{TASKS_FOLDER}/level{problem.level}/{problem.number}_{title}"
        found.files[f"{stem}.py"] = python_file(part.task.source)
        if settings := settings_text(part.task):
            found.files[f"{stem}.toml"] = settings
        if problem != part.problem:
            found.notes.append(f"{name}: it has no place in KernelBench, so it is level 0, problem {problem.number}.")
        for number, attempt in enumerate(attempt for attempt in part.attempts if attempt.origin == "model"):
            if why := _why_left_out(attempt):
                found.notes.append(f"{name}: sample {number} is left out, since {why}.")
            else:
                found.files[problem.file_of(number)] = _text(part, attempt)
                found.count += 1
    return found


def _problems(run: Run) -> dict[str, Problem]:
    """Of all its tasks, so that a task's place does not depend on which are exported."""
    holders = {part.problem: name for name, part in reversed(run.tasks.items()) if part.problem}
    spare = (place for number in itertools.count(1) if (place := Problem(OTHER_LEVEL, number)) not in holders)
    own = {name: problem for problem, name in holders.items()}
    return {name: own.get(name) or next(spare) for name in run.tasks}


def _why_left_out(attempt: Attempt) -> str | None:
    if not (attempt.kernel or attempt.no_code):
        return "the run has yet to read its reply" if attempt.reply else "it waits for its reply"
    return "load_inline cannot build Tile kernels" if attempt.kernel and attempt.language == "tile" else None


def _text(part: TaskRun, attempt: Attempt) -> str:
    if not (kernel := attempt.kernel):
        return NO_CODE
    own = kernel.files.get(LAUNCHER_FILE, "")
    if kernel.form == "module" and TASK_MODULE not in own:
        return own
    try:
        return model_new(part.task, kernel, attempt.id, part.provenance(attempt), guarded=False)
    except (SyntaxError, ValueError, RecursionError):
        return own  # which fails there as it does here
