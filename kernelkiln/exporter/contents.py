"""The files of an exported package."""

import functools
import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import jinja2

from kernelkiln.exporter import quoting
from kernelkiln.exporter.dispatch_table import folder_of
from kernelkiln.exporter.export_runtime import spec
from kernelkiln.exporter.imports import BORROWED, CARRIED, side_by_side, with_carried_runtime
from kernelkiln.exporter.names import SUMMARY, parameter_name, unused
from kernelkiln.exporter.operator_names import with_own_operators
from kernelkiln.exporter.selection import Entry, Shipped
from kernelkiln.records import LAUNCHER_FILE
from kernelkiln.runs.views.tables import remarks, shape_rows

HERE = Path(__file__).parent
RUNTIME = HERE.parent / "runtime"
# What a task's module defines beside its function, and what that function's body reads.
MODULE_NAMES = ("reference", "verified", "model", "op", "cubins", "libraries")
FUNCTION_NAMES = ("init", "_operation")
# Packages that a task or a kernel may import, and that torch does not bring.
EXTRA_PACKAGES = ("numpy", "einops", "triton")

Files = dict[str, str | bytes]


@dataclass
class Operation:
    module: str
    entries: Sequence[Entry]
    spec: spec.Spec
    binaries: dict[str, bytes] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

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
        """Each input whose domain was narrowed in some run, with the words for it."""
        return list(dict.fromkeys(pair for entry in self.entries for pair in entry.task.narrowed_domains.items()))

    def folder_of(self, entry: Entry, shipped: Shipped) -> str:
        return folder_of(self.entries, entry, shipped)


def as_bytes(content: str | bytes) -> bytes:
    return content.encode() if isinstance(content, str) else content


def digest_of(files: Files) -> str:
    """Short, and the same only for the same files."""
    return hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest()[:12]


def render(template: str, **values: object) -> str:
    return _templates().get_template(f"{template}.j2").render(values)


def project_files(package: str, operations: Sequence[Operation]) -> Files:
    """The package's folder, and the files beside it."""
    files = within(package, package_files(operations))
    kernels = [shipped.kernel for own in operations for entry in own.entries for shipped in entry.kernels]
    texts = [*(own.entries[0].task.source for own in operations), *(k.files.get(LAUNCHER_FILE, "") for k in kernels)]
    needs = [name for name in EXTRA_PACKAGES if any(re.search(rf"(?m)^\s*(import|from) {name}\b", t) for t in texts)]
    needs += ["ninja", "setuptools"] * any(kernel.form != "native" for kernel in kernels)
    return files | {
        "README.md": render("README.md", package=package, operations=operations),
        "pyproject.toml": render(
            "pyproject.toml", package=package, needs=needs, summary=SUMMARY, digest=digest_of(files)
        ),
    }


def package_files(operations: Sequence[Operation]) -> Files:
    """They import one another by relative names only, so the folder works under any name."""
    files: Files = {
        "__init__.py": render("package.py", operations=operations),
        "__main__.py": render("main.py"),
        **within(CARRIED, _carried_files()),
    }
    for operation in operations:
        files |= within(operation.module, _operation_files(operation))
    return files


def within(folder: str, files: Mapping[str, str | bytes]) -> Files:
    return {f"{folder}/{name}".lstrip("/"): content for name, content in files.items()}


def _operation_files(operation: Operation) -> Files:
    files: Files = {
        "__init__.py": render("module.py", operation=operation),
        "verified.py": render("verified.py", spec=operation.spec),
        "reference.py": quoting.python_file(operation.entries[0].task.source),
        **operation.binaries,
    }
    for entry in operation.entries:
        for shipped in entry.kernels:
            folder = operation.folder_of(entry, shipped)
            own = dict(shipped.kernel.files)
            if LAUNCHER_FILE in own:
                own[LAUNCHER_FILE] = with_carried_runtime(with_own_operators(shipped.kernel), bool(folder))
            files |= within(folder, own | ({"__init__.py": ""} if folder else {}))
    return files


def _carried_files() -> Files:
    borrowed = (HERE.parents[1] / f"{module.replace('.', '/')}.py" for module in BORROWED)
    files: Files = {
        file.name: side_by_side(file.read_text(encoding="utf-8"))
        for file in (*HERE.glob("export_runtime/*.py"), *borrowed)
    }
    files["__init__.py"] = 'from . import runtime\n\n__all__ = ["runtime"]\n'
    for file in (*RUNTIME.glob("*.py"), *RUNTIME.glob("include/*.h")):
        files[file.relative_to(RUNTIME.parent).as_posix()] = file.read_text(encoding="utf-8")
    return files


def _described(value: object) -> str:
    if isinstance(value, spec.Tensor):
        return f"{value.dtype}[{', '.join(map(_described, value.shape))}]"
    if not isinstance(value, spec.Size):
        return repr(value)
    text = "*".join([*[str(value.factor)] * (value.factor != 1), *value.names]) + f"{value.offset:+}" * bool(
        value.offset
    )
    return text if value.divisor == 1 else f"({text})//{value.divisor}"


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(HERE / "templates"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {
        "words": quoting.words,
        "markdown": quoting.markdown,
        "code": quoting.markdown_code,
        "described": _described,
        "repr": repr,
    }
    templates.globals |= {"shape_rows": shape_rows, "remarks": remarks, "vars": vars}
    return templates
