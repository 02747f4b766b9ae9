"""Renders the files of an exported package."""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2

from kernelkiln.exporter import call_summary, rewriting, task_code
from kernelkiln.exporter.export_runtime import spec
from kernelkiln.exporter.names import SUMMARY, parameter_name, unused
from kernelkiln.exporter.rewriting import COPIED, KILN_FOLDER, with_unique_operators
from kernelkiln.exporter.selection import SelectedKernel, Selection
from kernelkiln.records import LAUNCHER_FILE, Task
from kernelkiln.runs.views.formatting import memory, remarks, shape_rows, size_rows

ROOT = Path(__file__).parents[1]
# A task's function must not hide these names of its module, nor may a parameter hide those that its body reads.
MODULE_NAMES = ("reference", "verified", "model", "op", "cubins", "libraries", "op_arguments", "task_files")
FUNCTION_NAMES = ("init", "_operation")

Files = dict[str, str | bytes]


@dataclass
class TaskExport:
    """All that is exported for one task: the kernels chosen from each run, the dispatch table and the binaries."""

    module: str
    selections: Sequence[Selection]
    spec: spec.OperationSpec
    binaries: dict[str, bytes] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def task(self) -> Task:
        return self.selections[0].task

    @property
    def launchers(self) -> list[str]:
        return [selected.kernel.files.get(LAUNCHER_FILE, "") for _, selected, _ in self.kernels]

    @property
    def function(self) -> str:
        return unused(self.module, MODULE_NAMES)

    @property
    def parameters(self) -> list[str]:
        names: list[str] = []
        for name in (*self.spec.inputs, *self.spec.weights):
            names.append(parameter_name(name, (*names, *FUNCTION_NAMES)))
        return names

    @property
    def assumptions(self) -> list[tuple[str, str]]:
        """Each input whose domain was narrowed in some run, with the text that describes that domain."""
        return list(dict.fromkeys(pair for each in self.selections for pair in each.task.narrowed_domains.items()))

    @property
    def kernels(self) -> list[tuple[Selection, SelectedKernel, str]]:
        """Each kernel as (its selection, the kernel, its folder)."""
        pairs = [(selection, selected) for selection in self.selections for selected in selection.kernels]
        return [(*pair, kernel.folder) for pair, kernel in zip(pairs, self.spec.kernels, strict=True)]


def as_bytes(content: str | bytes) -> bytes:
    return content.encode() if isinstance(content, str) else content


def digest_of(files: Files) -> str:
    """Gives a short hash of the files' names and contents."""
    digests = [(name, hashlib.sha256(as_bytes(files[name])).digest()) for name in sorted(files)]
    return hashlib.sha256(repr(digests).encode()).hexdigest()[:12]


def read_source(file: Path | str) -> str:
    return (ROOT / file).read_text(encoding="utf-8")


def render(template: str, **values: object) -> str:
    return _templates().get_template(f"{template}.j2").render(values)


def project_files(package: str, operations: Sequence[TaskExport], plan: Mapping[str, Any] | None = None) -> Files:
    """Renders the installable project: the package's folder, its README and its pyproject.toml."""
    files = within(package, package_files(operations, plan))
    kernels = [selected.kernel for each in operations for _, selected, _ in each.kernels]
    needs = sorted({name for each in operations for name in task_code.libraries(each.task, each.launchers)[0]})
    if any(kernel.form != "native" for kernel in kernels):
        needs += ["ninja", "setuptools"]
    project = render("pyproject.toml", package=package, needs=needs, summary=SUMMARY, digest=digest_of(files))
    readme = render("README.md", package=package, operations=operations, plan=plan)
    return files | {"README.md": readme, "pyproject.toml": project}


def package_files(operations: Sequence[TaskExport], plan: Mapping[str, Any] | None = None) -> Files:
    """Renders the package. Its files use only relative imports, so the folder works under any name."""
    files: Files = {
        "__init__.py": render("package.py", operations=operations, plan=plan),
        **({"_swaps.py": render("swaps.py", plan=plan)} if plan else {}),
        "__main__.py": render("main.py"),
        **within(KILN_FOLDER, _export_runtime_files()),
    }
    for operation in operations:
        files |= within(operation.module, _operation_files(operation))
    return files


def within(folder: str, files: Mapping[str, str | bytes]) -> Files:
    return {f"{folder}/{name}".lstrip("/"): content for name, content in files.items()}


def _operation_files(operation: TaskExport) -> Files:
    files: Files = {
        "__init__.py": render("module.py", operation=operation),
        "verified.py": render("verified.py", spec=operation.spec),
        **task_code.reference_sources(operation.task, operation.launchers),
        **task_code.data_contents(operation.task),
        **operation.binaries,
    }
    for _, selected, folder in operation.kernels:
        sources = dict(selected.kernel.files)
        if LAUNCHER_FILE in sources:
            launcher = with_unique_operators(selected.kernel)
            sources[LAUNCHER_FILE] = task_code.launcher_in_package(operation.task, launcher, 1 if folder else 0)
        files |= within(folder, sources | ({"__init__.py": ""} if folder else {}))
    return files


def _export_runtime_files() -> Files:
    copied = (file for package, pattern in COPIED.items() for file in (ROOT / package.replace(".", "/")).glob(pattern))
    files: Files = {file.name: rewriting.with_relative_imports(read_source(file)) for file in copied}
    files["__init__.py"] = 'from . import runtime\n\n__all__ = ["runtime"]\n'
    for file in (*ROOT.glob("runtime/*.py"), *ROOT.glob("runtime/include/*.h"), *ROOT.glob("numerics/*.py")):
        files[file.relative_to(ROOT).as_posix()] = read_source(file)
    return files


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(ROOT / "exporter/templates"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    escapes = {"plain_text": rewriting.plain_text, "markdown": rewriting.markdown, "code": rewriting.markdown_code}
    templates.filters |= escapes | {"repr": repr}
    templates.globals |= {"shape_rows": shape_rows, "size_rows": size_rows, "remarks": remarks, "vars": vars}
    templates.globals |= {"call_summary": call_summary, "memory": memory}
    return templates
