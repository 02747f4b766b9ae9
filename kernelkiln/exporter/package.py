"""Chooses what to export, and writes the package."""

import keyword
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from kernelkiln.errors import InputError, SetupError
from kernelkiln.exporter.imports import CARRIED, with_carried_runtime
from kernelkiln.records import LAUNCHER_FILE, Argument, Attempt, Record, ShapeFacts, Task, TaskFacts, TensorFacts
from kernelkiln.runs.run import Run, TaskRun
from kernelkiln.runs.store import open_run
from kernelkiln.runs.tables import remarks, shape_rows

HERE = Path(__file__).parent
RUNTIME = HERE.parent / "runtime"
# A package of one of these names would hide what it needs.
TAKEN_NAMES = {"torch", "cuda", "nvidia", "numpy", "kernelkiln", *sys.stdlib_module_names}


class Export(Record):
    folder: Path
    package: str
    modules: dict[str, str]
    """For each task, the module to import `Model` from."""
    skipped: dict[str, str]
    """For each task left out, why."""


@dataclass(frozen=True)
class _Entry:
    module: str
    task: Task
    facts: TaskFacts
    winner: Attempt
    provenance: str


def export(run: str | Path | Run, out: str | Path, tasks: Sequence[str] = (), *, allow_slower: bool = False) -> Export:
    """Writes the winners of `tasks`, or of all that have one, as a package named after the folder `out`."""
    stored = run if isinstance(run, Run) else open_run(run)
    named = [tasks] if isinstance(tasks, str) else tasks
    folder = Path(out)
    package = _identifier(folder.resolve().name, "kernels")
    package += "_kernels" if package in TAKEN_NAMES else ""

    entries: dict[str, _Entry] = {}
    skipped = {}
    for name in dict.fromkeys(named or stored.tasks):
        part = stored.task(name)
        if reason := _why_not(part, allow_slower):
            skipped[name] = reason
            continue
        assert part.facts and part.winner
        module = _identifier(name, "task")
        while any(entry.module == module for entry in entries.values()):
            module += "_"
        entries[name] = _Entry(module, part.task, part.facts, part.winner, part.provenance(part.winner))
    if not entries or (named and skipped):
        raise InputError(" ".join(["Nothing was exported.", *(f"{name}: {why}" for name, why in skipped.items())]))

    _write(folder, _files(package, list(entries.values()), stored))
    modules = {name: f"{package}.{entry.module}" for name, entry in entries.items()}
    return Export(folder=folder, package=package, modules=modules, skipped=skipped)


def _why_not(part: TaskRun, allow_slower: bool) -> str | None:
    if not part.ranking or not part.facts or part.error:
        return "no kernel has passed on a GPU."
    winner = part.winner
    if not (winner and winner.kernel and winner.verdict and (speedup := winner.speedup)):
        return "its leader is not confirmed yet; resume the run on its GPU."
    if winner.kernel.form != "native":
        return f"its winner, attempt {winner.id}, is not in the native form, and only that is exported."
    if winner.verdict.weights != "by_name":
        return f"its winner, attempt {winner.id}, cannot load the task's state_dict as it is."
    if part.task.training:
        return "it is judged in training mode, and an export runs its kernel only in eval mode."
    if speedup < 1 and not allow_slower:
        return f"its best kernel is slower than PyTorch ({speedup:.3f}x); --allow-slower exports it."
    return None


def _identifier(name: str, prefix: str) -> str:
    text = re.sub(r"[^a-z0-9_]+", "_", name.lower()).strip("_")
    return text if text.isidentifier() and not keyword.iskeyword(text) else f"{prefix}_{text}".rstrip("_")


def _files(package: str, entries: list[_Entry], run: Run) -> dict[str, str]:
    assert run.environment
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(HERE / "templates"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters["words"] = lambda text: re.sub(r"[^\w .,:;'=%()/-]", " ", text)
    values = {"package": package, "entries": entries, "environment": run.environment, "shape_rows": shape_rows}
    values["remarks"] = remarks
    files = {name: templates.get_template(f"{name}.j2").render(values) for name in ("README.md", "pyproject.toml")}
    files[f"{package}/__init__.py"] = '"""CUDA kernels as PyTorch modules: import `Model` from a task\'s module."""\n'
    files[f"{package}/{CARRIED}/__init__.py"] = 'from . import runtime\n\n__all__ = ["runtime"]\n'
    files[f"{package}/{CARRIED}/guard.py"] = (HERE / "guard.py").read_text(encoding="utf-8")
    for file in (*RUNTIME.glob("*.py"), *RUNTIME.glob("include/*.h")):
        files[f"{package}/{CARRIED}/{file.relative_to(RUNTIME.parent).as_posix()}"] = file.read_text(encoding="utf-8")

    for entry in entries:
        assert entry.winner.kernel and entry.winner.verdict
        own = {Path(name).name: text for name, text in entry.winner.kernel.files.items()}
        own[LAUNCHER_FILE] = with_carried_runtime(own[LAUNCHER_FILE])
        own["reference.py"] = entry.task.source
        own["__init__.py"] = templates.get_template("module.py.j2").render(
            capability=run.environment.gpu.capability,
            alignment=entry.winner.verdict.alignment_bytes,
            has_modes=any(shape.has_modes for shape in entry.facts.shapes.values()),
            dtype=repr(entry.task.dtype),
            cases=[repr(_case(shape)) for shape in entry.facts.shapes.values()],
        )
        files |= {f"{package}/{entry.module}/{name}": text for name, text in own.items()}
    return files


def _case(shape: ShapeFacts) -> object:
    """In the form that guard.py compares against."""

    def tensor(facts: TensorFacts) -> object:
        strides = tuple(stride for side, stride in zip(facts.shape, facts.strides, strict=True) if side > 1)
        return facts.dtype, facts.shape, strides

    def argument(given: Argument) -> object:
        return tensor(given.tensor) if given.tensor else given.literal

    return (shape.constructor_arguments, tuple(map(argument, shape.inputs)), tuple(map(tensor, shape.state.values())))


def _write(folder: Path, files: dict[str, str]) -> None:
    for name in files:
        if (folder / name).exists():
            raise InputError(f"{folder / name} exists, and export overwrites nothing. Name a new folder.")
    try:
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8")
    except (NotADirectoryError, FileExistsError):
        raise InputError(f"Cannot export to {folder}: a file is in the way.") from None
    except OSError as error:
        raise SetupError(f"Cannot write to {folder}: {error.strerror}.") from None
