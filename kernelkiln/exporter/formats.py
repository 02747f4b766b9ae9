"""Writes kernels in other projects' formats: KernelBench, gpucodeforces and Hugging Face's `kernels`.

To add a format, add a function to WRITERS.
"""

import ast
import base64
import hashlib
import itertools
import json
import re
import textwrap
from collections.abc import Callable, Sequence

from kernelkiln.errors import InputError
from kernelkiln.exporter import contents, rewriting
from kernelkiln.exporter.contents import Files, TaskExport, read_source, render, within
from kernelkiln.exporter.names import script_name
from kernelkiln.exporter.selection import Selection
from kernelkiln.exporter.source_analysis import draws_as_it_loads, global_names, state_changes
from kernelkiln.records import CUDA_FILE, LAUNCHER_FILE, TASK_MODULE, Attempt, Kernel, Problem, Task
from kernelkiln.runs.lineage import source_of
from kernelkiln.runs.run import Run, TaskRun
from kernelkiln.tasks.formats.folder import settings_text
from kernelkiln.tasks.kernelbench_problems import TASKS_FOLDER
from kernelkiln.tasks.source import defined_names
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
INDENT = " " * 4
END_OF_PASTED_PART = "# One-file exports hold a copy of all that is above this line."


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
            "example_torchcode.py": rewriting.python_file(selection.task.source),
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


def held(name: str, operations: Sequence[TaskExport]) -> list[TaskExport]:
    """Gives the operations that a format can hold. load_inline cannot build a Tile kernel."""
    return [op for op in operations if name not in FROM_SOURCE or op.selections[0].winner.kernel.language != "tile"]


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


def model_new(task_record: Task, kernel: Kernel, number: int, provenance: str, guarded: bool = True) -> str:
    """Writes a kernel as one file with `ModelNew`, which needs only torch and, unless it is Triton, nvcc.

    If `guarded`, the file leaves its importer's global settings alone.
    """
    launcher = rewriting.with_unique_operators(kernel) if LAUNCHER_FILE in kernel.files else ""
    task_names = defined_names(ast.parse(task_record.source))
    reads_the_task = TASK_MODULE in launcher or global_names(launcher) & task_names
    task = task_record.source if reads_the_task or kernel.form == "pybind" else ""
    (task_futures, task), (futures, launcher) = map(rewriting.without_future_imports, (task, launcher))
    code = render(
        "model_new.py",
        kernel=kernel,
        form=kernel.form,
        task=task,
        cuda=rewriting.python_string(kernel.files.get(CUDA_FILE, "")),
        host=rewriting.python_string(read_source("exporter/templates/launch.cu")),
        launcher=rewriting.imports_in_one_file(launcher),
        has_prepare=bool(re.search(r"\bdef prepare\(", launcher)),
        has_tensor_maps="TensorMap" in launcher,
        pybind=read_source("runtime/pybind.py").partition('"""\n')[2],
    )
    changes = state_changes(task, launcher, tf32=task_record.tf32)
    guard = _global_state_source() if guarded and (changes.names or draws_as_it_loads(task, launcher)) else ""
    return render(
        "one_file.py",
        heading=f"{task_record.name}, attempt {number}: {provenance}",
        futures=sorted({*task_futures, *futures}),
        guard=textwrap.indent(guard, INDENT),
        changes=changes,
        code=_indented(code) if guard else code,
    )


def _global_state_source() -> str:
    """Joins the two files for global state and their part of torch_compat.py, less their imports of each other."""
    source, _ = read_source("runtime/torch_compat.py").split(END_OF_PASTED_PART)
    source += "".join(read_source(f"exporter/export_runtime/{name}.py") for name in ("random_state", "global_state"))
    return re.sub(r"(?m)^from kernelkiln\S* import (\([^)]*\)|.*)\n", "", source)


def _indented(source: str) -> str:
    """Indents source, except for the lines that continue a string."""
    strings = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant | ast.JoinedStr))
    continued = {number for node in strings for number in range(node.lineno, node.end_lineno or 0)}
    lines = enumerate(line.decode() for line in source.encode().splitlines(keepends=True))
    return "".join(INDENT + line if line.strip() and number not in continued else line for number, line in lines)
