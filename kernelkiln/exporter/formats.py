"""Writes kernels in other projects' formats: KernelBench, gpucodeforces and Hugging Face's `kernels`.

To add a format, add a function to WRITERS.
"""

import base64
import hashlib
import itertools
import json
import re
from collections.abc import Callable, Sequence

from kernelkiln.errors import InputError
from kernelkiln.exporter import contents, rewriting
from kernelkiln.exporter.contents import Files, TaskExport, render, within
from kernelkiln.exporter.names import script_name
from kernelkiln.exporter.one_file import has_files, model_new, why_not_one_file
from kernelkiln.exporter.selection import Selection
from kernelkiln.exporter.task_code import with_fixed_sizes
from kernelkiln.records import LAUNCHER_FILE, TASK_MODULE, Attempt, Problem
from kernelkiln.runs.lineage import source_of
from kernelkiln.runs.run import Run, TaskRun
from kernelkiln.tasks.formats.folder import settings_text
from kernelkiln.tasks.kernelbench_problems import TASKS_FOLDER
from kernelkiln.tasks.text import suggest

FOLDER = "formats"
HUB_VARIANT = "build/torch-cuda"
NO_PROMPT = "This is a seed kernel, so no prompt of the run produced it.\n"
# The loader refuses a GPU that is not listed, but a package compiles for any that CUDA 13 supports: 7.5 "and newer".
ANY_ARCHITECTURE = "7.5+PTX"
# KernelBench's levels start at 1, so tasks from elsewhere go in level 0.
OTHER_LEVEL = 0
MAX_NAME = 120
# A reply without code gets this file, so that it counts as a failed sample and not as a missing one.
NO_CODE = "# The reply held no kernel.\n"


def one_file(selection: Selection) -> str:
    return model_new(selection.task, selection.winner.kernel, selection.winner.attempt.id, selection.winner.provenance)


def _kernelbench(_: str, operations: Sequence[TaskExport]) -> Files:
    return {script_name(operation.module): one_file(operation.selections[0]) for operation in operations}


def _gpucodeforces(_: str, operations: Sequence[TaskExport]) -> Files:
    files: Files = {}
    for operation in operations:
        selection = operation.selections[0]
        winner, attempts = selection.winner.attempt, {attempt.id: attempt for attempt in selection.task_run.attempts}
        prompt = source_of(winner, attempts).prompt
        entry = {
            "example_torchcode.py": with_fixed_sizes(selection.task),
            "example_cudacode.py": one_file(selection),
            "prompt.txt": f"{prompt.system}\n\n{prompt.user}\n" if prompt else NO_PROMPT,
            "run_code.py": render("run_code.py", task=selection.task, case=operation.spec.cases[0]),
        }
        files |= within(operation.module, entry)
    return files


def _hub(package: str, operations: Sequence[TaskExport]) -> Files:
    files = contents.package_files(operations)
    hashes = {name: hashlib.sha256(contents.as_bytes(files[name])).digest() for name in sorted(files)}
    digests = {name: base64.b64encode(digest).decode() for name, digest in hashes.items()}
    measured = sorted({selection.environment.gpu.capability for each in operations for selection in each.selections})
    metadata = {
        # The loader takes two folders of one id for the same build.
        "id": f"_{package}_cuda_{contents.digest_of(files)}",
        "name": re.sub("_+", "-", package) + ("-kernels" if len(package) < 2 else ""),
        "version": 1,
        "license": "NOASSERTION",
        "python-depends": [],
        "backend": {"type": "cuda", "archs": [ANY_ARCHITECTURE, *(f"{major}.{minor}" for major, minor in measured)]},
        "digest": {"algorithm": "sha256", "files": digests},
    }
    return within(HUB_VARIANT, files | {"metadata.json": json.dumps(metadata, indent=2) + "\n"})


WRITERS: dict[str, Callable[[str, Sequence[TaskExport]], Files]] = {
    "kernelbench": _kernelbench,
    "gpucodeforces": _gpucodeforces,
    "kernels": _hub,
}
ALIASES = {"hf": "kernels", "huggingface": "kernels"}
# These formats hold no binaries: load_inline builds their kernels where they run.
FROM_SOURCE = ("kernelbench", "gpucodeforces")


def why_not_held(name: str, operation: TaskExport) -> str | None:
    """Names what a format cannot hold of an operation, in words that follow "cannot hold"."""
    selection = operation.selections[0]
    task, shapes = selection.task, selection.facts.shapes.values()
    if name not in FROM_SOURCE:
        return None
    if name == "gpucodeforces":  # its script calls both modules on one flat list of inputs, and compares the results
        unfit = {
            "a task of several files": has_files(task),
            "nested or named arguments and results": any(shape.structure for shape in shapes),
            "an operation that writes its inputs or buffers": any(shape.writes for shape in shapes),
            "dropout": any(shape.dropouts for shape in shapes),
            "autocast": task.autocast,
        }
        if found := next(filter(unfit.get, unfit), None):
            return found
    return why_not_one_file(task, selection.winner.kernel)


def held(name: str, operations: Sequence[TaskExport]) -> list[TaskExport]:
    return [operation for operation in operations if not why_not_held(name, operation)]


def known(wanted: Sequence[str]) -> list[str]:
    names = [name.strip().lower() for text in wanted for name in text.split(",")]
    for name in names:
        if ALIASES.get(name, name) not in WRITERS:
            raise InputError(f"There is no format {name!r}.{suggest(name, WRITERS)}")
    return list(dict.fromkeys(ALIASES.get(name, name) for name in names))


def sample_files(run: Run, names: Sequence[str]) -> tuple[Files, int, list[str]]:
    """Names every model-written sample, right or wrong, as KernelBench's scripts expect. Adds a count and notes."""
    files: Files = {}
    count, notes, problems = 0, [], _problems(run)
    for name in dict.fromkeys(names or run.tasks):
        task_run, problem = run.task(name), problems[name]
        if has_files(task_run.task):
            notes.append(f"{name}: it is left out, since a problem of KernelBench's is one file, and it has several.")
            continue
        title = re.sub(r"^(level\d+_)?\d+_", "", re.sub(r"[^A-Za-z0-9_]", "_", name))[:MAX_NAME]
        stem = f"{TASKS_FOLDER}/level{problem.level}/{problem.number}_{title}"
        files[f"{stem}.py"] = rewriting.python_file(task_run.task.source)
        if settings := settings_text(task_run.task):
            files[f"{stem}.toml"] = settings
        if problem != task_run.problem:
            notes.append(f"{name}: it has no place in KernelBench, so it is level 0, problem {problem.number}.")
        for number, attempt in enumerate(attempt for attempt in task_run.attempts if attempt.origin == "model"):
            if why := _why_left_out(attempt):
                notes.append(f"{name}: sample {number} is left out, since {why}.")
            else:
                files[problem.file_of(number)] = _sample_source(task_run, attempt)
                count += 1
    return files, count, notes


def _sample_source(task_run: TaskRun, attempt: Attempt) -> str:
    if not (kernel := attempt.kernel):
        return NO_CODE
    launcher = kernel.files.get(LAUNCHER_FILE, "")
    if kernel.form == "module" and TASK_MODULE not in launcher:
        return launcher
    try:
        return model_new(task_run.task, kernel, attempt.id, task_run.provenance(attempt), guarded=False)
    except (SyntaxError, ValueError, RecursionError):
        return launcher  # it fails under KernelBench as it did under the judge


def _problems(run: Run) -> dict[str, Problem]:
    """Numbers all the run's tasks, so that a task's level and number do not depend on which are exported."""
    by_problem = {task_run.problem: name for name, task_run in reversed(run.tasks.items()) if task_run.problem}
    spare = (problem for number in itertools.count(1) if (problem := Problem(OTHER_LEVEL, number)) not in by_problem)
    numbered = {name: problem for problem, name in by_problem.items()}
    return {name: numbered.get(name) or next(spare) for name in run.tasks}


def _why_left_out(attempt: Attempt) -> str | None:
    if not (attempt.kernel or attempt.no_code):
        return "the run has yet to read its reply" if attempt.reply else "it waits for its reply"
    return "load_inline cannot build Tile kernels" if attempt.kernel and attempt.language == "tile" else None
