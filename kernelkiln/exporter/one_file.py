"""Writes a kernel as one Python file with `ModelNew`, as KernelBench and gpucodeforces take it."""

import ast
import re
import textwrap
from collections.abc import Collection

from kernelkiln.exporter import rewriting
from kernelkiln.exporter.contents import ROOT, read_source, render
from kernelkiln.exporter.source_analysis import draws_as_it_loads, global_names, state_changes
from kernelkiln.exporter.task_code import with_fixed_sizes
from kernelkiln.records import CUDA_FILE, LAUNCHER_FILE, TASK_MODULE, Kernel, Task
from kernelkiln.tasks.neighbours import neighbour_names, reference_files, top_level_imports
from kernelkiln.tasks.source import defined_names

INDENT = " " * 4
END_OF_PASTED_PART = "# One-file exports hold a copy of all that is above this line."
LIBRARY_INCLUDE = re.compile(r'(?m)^[ \t]*#[ \t]*include[ \t]*[<"](kernelkiln_\w+\.h)[>"]')
DROPOUT_FUNCTIONS = ("philox_state", "dropout_mask", "philox")


def has_files(task: Task) -> bool:
    return bool(task.data or reference_files(task))


def why_not_one_file(task: Task, kernel: Kernel) -> str | None:
    """Names what keeps a kernel out of one file, in words that follow "cannot hold"."""
    if kernel.language == "tile":
        return "Tile kernels"  # load_inline cannot build them
    if not (task.files or task.data or task.baselines):
        return None
    launcher = kernel.files.get(LAUNCHER_FILE, "")
    imports_files = not top_level_imports("", launcher).isdisjoint(neighbour_names(task))
    needs_files = imports_files or (has_files(task) and _needs_the_task(task, kernel))
    return "a kernel that needs the task's other files" if needs_files else None


def _needs_the_task(task: Task, kernel: Kernel) -> bool:
    launcher = kernel.files.get(LAUNCHER_FILE, "")
    names = defined_names(ast.parse(task.source))
    for text in reference_files(task).values() if "*" in names else ():
        names |= defined_names(ast.parse(text))
    return kernel.form == "pybind" or TASK_MODULE in launcher or not names.isdisjoint(global_names(launcher))


def _with_library(cuda: str, pasted: set[str]) -> str:
    """Pastes in each of the device library's headers at its first #include, since nvcc would not find them."""

    def header(found: re.Match[str]) -> str:
        if (name := found[1]) in pasted:
            return ""
        if not (ROOT / (path := f"runtime/include/{name}")).is_file():
            return found[0]
        pasted.add(name)
        return _with_library(read_source(path).replace("#pragma once\n", ""), pasted)

    return LIBRARY_INCLUDE.sub(header, cuda)


def _runtime_source(name: str, functions: Collection[str] | None = None) -> str:
    """Gives the variables and functions of one of the runtime's files, or of its functions only those named."""
    body = ast.parse(read_source(f"runtime/{name}")).body
    wanted = [node for node in body if isinstance(node, ast.Assign | ast.AnnAssign | ast.FunctionDef)]
    kept = (n for n in wanted if functions is None or not isinstance(n, ast.FunctionDef) or n.name in functions)
    return textwrap.indent("\n\n".join(map(ast.unparse, kept)), INDENT)


def model_new(task_record: Task, kernel: Kernel, number: int, provenance: str, guarded: bool = True) -> str:
    """Writes a kernel as one file with `ModelNew`, which needs only torch and, unless it is Triton, nvcc.

    If `guarded`, the file leaves its importer's global settings alone.
    """
    launcher = rewriting.with_unique_operators(kernel) if LAUNCHER_FILE in kernel.files else ""
    source = with_fixed_sizes(task_record) if guarded else task_record.source
    task = source if _needs_the_task(task_record, kernel) else ""
    cuda = kernel.files.get(CUDA_FILE, "")
    (task_futures, task), (futures, launcher) = map(rewriting.without_future_imports, (task, launcher))
    code = render(
        "model_new.py",
        kernel=kernel,
        form=kernel.form,
        task=task,
        cuda=rewriting.python_string(_with_library(cuda, set()) if kernel.form == "native" else cuda),
        host=rewriting.python_string(read_source("exporter/templates/launch.cu")),
        launcher=rewriting.imports_in_one_file(launcher),
        has_prepare=bool(re.search(r"\bdef prepare\(", launcher)),
        dropout=any(name in launcher for name in DROPOUT_FUNCTIONS)
        and _runtime_source("dropout.py", DROPOUT_FUNCTIONS),
        workspaces=".workspace" in launcher and _runtime_source("workspaces.py"),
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
