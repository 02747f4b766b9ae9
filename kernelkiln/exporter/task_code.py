"""Rewrites a task and its neighbours for an export, where they import each other by relative names alone.

So they hide none of the user's modules, and two exports can each have a helpers.py.
"""

import ast
import functools
import importlib.metadata
import re
import sys
from collections.abc import Iterable, Sequence

from kernelkiln.exporter import rewriting
from kernelkiln.records import TASK_MODULE, Task
from kernelkiln.tasks.data_files import content_of
from kernelkiln.tasks.model_sizes import fixed_sizes
from kernelkiln.tasks.neighbours import (
    absolute_module,
    module_name,
    neighbour_names,
    reference_files,
    top_level_imports,
)
from kernelkiln.tasks.sizing import assigned, override

FILES_FOLDER = "task_files"
REFERENCE_FILE = "reference.py"
# The task's own file is reference.py, outside that folder, so it finds its data through this name instead of __file__.
OWN_PATH = "_task_file"
FILE_VARIABLE = re.compile(r"""(?<![\w.'"])__file__\b""")
# Every export depends on these already.
ALWAYS_THERE = {*sys.stdlib_module_names, "torch", "cuda", TASK_MODULE}
# These modules are known to have their distributions' names, so they need not be installed where the export is made.
KNOWN_LIBRARIES = ("numpy", "einops", "triton", "safetensors", "transformers", "timm", "torchvision", "scipy")
DISTRIBUTION_NAME = re.compile(r"[A-Za-z0-9][\w.-]*", re.ASCII)


def with_fixed_sizes(task: Task) -> str:
    """Gives the task's source, with the main shape's value of each size that its `Model` reads."""
    sizes, additions = fixed_sizes(task), {}
    for statement in ast.parse(task.source).body:
        if overrides := [override(name, sizes[name], statement) for name in assigned(statement) if name in sizes]:
            additions[statement] = "; ".join(map(ast.unparse, (statement, *overrides)))
    return rewriting.python_file(rewriting.replace_statements(task.source, additions))


def reference_sources(task: Task, launchers: Iterable[str] = ()) -> dict[str, str]:
    """Gives the task's Python files, by their paths from its folder in the package."""
    if not (task.files or task.data):
        return {REFERENCE_FILE: with_fixed_sizes(task)}
    files = reference_files(task, launchers)
    return {
        REFERENCE_FILE: _with_own_path(task, _redirected(task, with_fixed_sizes(task), "", f".{FILES_FOLDER}", ".")),
        f"{FILES_FOLDER}/__init__.py": "",
        **{_exported_path(path): _with_relative_imports(task, path, text) for path, text in files.items()},
    }


def data_contents(task: Task) -> dict[str, bytes]:
    return {f"{FILES_FOLDER}/{path}": content_of(task, path) for path in task.data}


def launcher_in_package(task: Task, launcher: str, depth: int) -> str:
    """Points a launcher's imports at the package. It lies `depth` folders below its task's."""
    if task.files or task.baselines:
        launcher = _redirected(task, launcher, "", "." * (depth + 1) + FILES_FOLDER, "." * (depth + 1))
    return rewriting.imports_in_package(launcher, depth)


def _with_own_path(task: Task, source: str) -> str:
    if not FILE_VARIABLE.search(source):
        return source
    tree = ast.parse(source := FILE_VARIABLE.sub(OWN_PATH, source))
    body = tree.body[ast.get_docstring(tree) is not None :]
    first = next((node for node in body if getattr(node, "module", None) != "__future__"), tree.body[-1])
    line = min(node.lineno for node in (first, *getattr(first, "decorator_list", ()))) - 1
    lines = source.encode().splitlines(keepends=True)
    path = f"str(__import__('pathlib').Path(__file__).with_name({FILES_FOLDER!r}) / {task.file_name!r})"
    return b"".join([*lines[:line], f"{OWN_PATH} = {path}\n".encode(), *lines[line:]]).decode()


def _exported_path(path: str) -> str:
    return f"{FILES_FOLDER}/{path.removeprefix('baselines/')}"


def _with_relative_imports(task: Task, path: str, text: str) -> str:
    up = "." * _exported_path(path).count("/")
    return rewriting.python_file(_redirected(task, text, path, up, f"{up}."))


def _redirected(task: Task, source: str, path: str, files: str, operation: str) -> str:
    """Rewrites imports of the task's files. `files` and `operation` are the relative names of those two packages."""
    ours = {*neighbour_names(task), TASK_MODULE}
    own = {module_name(task.file_name), TASK_MODULE} & ours

    def inside(module: str) -> str:
        return f"{files}{'' if files.endswith('.') else '.'}{module}"

    def plain(alias: ast.alias) -> str:
        (top, _, rest), (package, _, last) = alias.name.partition("."), alias.name.rpartition(".")
        if top not in ours:
            return ast.unparse(ast.Import([alias]))
        if top in own:
            return f"from {operation} import reference as {alias.asname or top}"
        if alias.asname:
            return f"from {inside(package) if package else files} import {last} as {alias.asname}"
        loading = f"__import__('importlib').import_module({inside(alias.name)!r}, __package__); " if rest else ""
        return f"{loading}from {files} import {top}"

    replacements: dict[ast.stmt, str] = {}
    for node in ast.walk(ast.parse(source)):
        module = absolute_module(node, path) if isinstance(node, ast.ImportFrom) else ""
        if not isinstance(node, ast.Import | ast.ImportFrom) or module is None:
            continue
        if not module and any(alias.name.partition(".")[0] in ours for alias in node.names):
            replacements[node] = "; ".join(map(plain, node.names))
        elif module.partition(".")[0] in ours:
            home = f"{operation}reference" if module in own else inside(module)
            replacements[node] = f"from {home} import {', '.join(map(ast.unparse, node.names))}"
    return rewriting.replace_statements(source, replacements)


def libraries(task: Task, launchers: Sequence[str]) -> tuple[list[str], list[str]]:
    """Gives the distributions that the task and its launchers import, and the modules that no index is known to have.

    A name is never guessed, since pip would install whatever a stranger has published under it.
    """
    texts = {**reference_files(task, launchers), task.file_name: task.source}
    modules = {name for path, text in texts.items() for name in top_level_imports(path, text)}
    modules |= {name for text in launchers for name in top_level_imports("", text)} - {"kernelkiln"}
    found = {name: _distribution_of(name) for name in sorted(modules - ALWAYS_THERE - {*neighbour_names(task)})}
    return list(filter(None, found.values())), [name for name in found if not found[name]]


def _distribution_of(module: str) -> str | None:
    if module in KNOWN_LIBRARIES:
        return module
    if len(names := set(_distributions().get(module, ()))) != 1 or not DISTRIBUTION_NAME.fullmatch(name := names.pop()):
        return None
    # pip writes this file for what it installs from a folder, a repository or an address.
    return None if importlib.metadata.distribution(name).read_text("direct_url.json") else name


_distributions = functools.cache(importlib.metadata.packages_distributions)
