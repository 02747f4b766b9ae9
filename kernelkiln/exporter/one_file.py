"""A kernel as one Python file with `ModelNew`, which is KernelBench's form."""

import ast
import re
import textwrap
from pathlib import Path

from kernelkiln.exporter import quoting, sources
from kernelkiln.exporter.contents import HERE, RUNTIME, render
from kernelkiln.exporter.imports import in_one_file
from kernelkiln.exporter.operator_names import with_own_operators
from kernelkiln.exporter.state_changes import draws_as_it_loads, state_changes
from kernelkiln.records import CUDA_FILE, LAUNCHER_FILE, TASK_MODULE, Kernel, Task
from kernelkiln.tasks.source import defined_names

INDENT = " " * 4


def model_new(own_task: Task, kernel: Kernel, number: int, provenance: str, guarded: bool = True) -> str:
    """It needs only torch and, but for Triton, nvcc. If `guarded`, it leaves its importer's global state alone."""
    launcher = with_own_operators(kernel) if LAUNCHER_FILE in kernel.files else ""
    reads_the_task = TASK_MODULE in launcher or sources.global_names(launcher) & defined_names(
        ast.parse(own_task.source)
    )
    task = own_task.source if reads_the_task or kernel.form == "pybind" else ""
    (task_futures, task), (futures, launcher) = map(_without_future_imports, (task, launcher))
    code = render(
        "model_new.py",
        kernel=kernel,
        form=kernel.form,
        task=task,
        cuda=quoting.python_string(kernel.files.get(CUDA_FILE, "")),
        host=quoting.python_string(_text(HERE / "templates/launch.cu")),
        launcher=in_one_file(launcher),
        has_prepare=bool(re.search(r"\bdef prepare\(", launcher)),
        has_tensor_maps="TensorMap" in launcher,
        pybind=_text(RUNTIME / "pybind.py").partition('"""\n')[2],
    )
    changes = state_changes(task, launcher, tf32=own_task.tf32)
    guard = _text(HERE / "export_runtime/global_state.py") * (
        guarded and bool(changes.names or draws_as_it_loads(task, launcher))
    )
    return render(
        "one_file.py",
        heading=f"{own_task.name}, attempt {number}: {provenance}",
        futures=sorted({*task_futures, *futures}),
        guard=textwrap.indent(guard, INDENT),
        changes=changes,
        code=_indented(code) if guard else code,
    )


def _without_future_imports(source: str) -> tuple[list[str], str]:
    """They must come first in a file. Each gives way to `pass`, since it may share its line."""
    lines, features = source.encode().splitlines(keepends=True), list[str]()
    for node in reversed(ast.parse(source).body):
        if isinstance(node, ast.ImportFrom) and node.module == "__future__":
            assert node.end_lineno
            features += [alias.name for alias in node.names]
            before, after = lines[node.lineno - 1][: node.col_offset], lines[node.end_lineno - 1][node.end_col_offset :]
            lines[node.lineno - 1 : node.end_lineno] = [before + b"pass" * bool(after.strip()) + after]
    return features, b"".join(lines).decode()


def _indented(source: str) -> str:
    """All but the lines that continue a string."""
    strings = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant | ast.JoinedStr))
    continued = {number for node in strings for number in range(node.lineno, node.end_lineno or 0)}
    lines = enumerate(line.decode() for line in source.encode().splitlines(keepends=True))
    return "".join(INDENT * (bool(line.strip()) and number not in continued) + line for number, line in lines)


def _text(file: Path) -> str:
    return file.read_text(encoding="utf-8")
