"""Reads the files beside a task that its code imports or names, so that a run needs nothing else of its folder."""

import ast
import functools
import importlib.machinery
import os
import posixpath
import re
import site
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from kernelkiln.errors import InputError
from kernelkiln.records import MAX_DATA_BYTES, TASK_MODULE, DataFile, Task
from kernelkiln.records.tasks import is_plain_path
from kernelkiln.tasks import data_files
from kernelkiln.tasks.neighbours import baseline_files, check_relative_imports, imported_files, runnable_nodes
from kernelkiln.tasks.source import parse_source
from kernelkiln.tasks.text import MAX_TEXT_BYTES, names_in, read_code, refuse_link_out_of

# More than this is a project, which belongs in an installed package.
MAX_FILES = 256
# A task's file keeps a name of this form, which can be a module's in an export.
MODULE_FILE = re.compile(r"[A-Za-z0-9][\w+-]*\.py", re.ASCII)


def with_files(task: Task, file: Path) -> Task:
    """Adds the neighbours and the data files of a task whose source was read from `file`."""
    folder, own = file.parent, {file.name: task.source, **baseline_files(task)}
    read = _NeighbourReader(folder)
    try:
        code = own | imported_files(own, read)
        # A Python file that is loaded by its path is code too, and may name further files.
        while scripts := [path for path in _named_files(folder, code) if path.endswith(".py")]:
            code |= {path: read.text_at(path) for path in scripts}
            code |= imported_files(code, read)
        for path, text in code.items():
            check_relative_imports(path, text)
    except InputError as error:  # the messages of parsing start with a path from the folder
        is_relative = str(error).partition(", line ")[0] in (*own, *read.paths)
        raise InputError(f"{folder / '_'}"[:-1] * is_relative + str(error)) from None
    files = {path: text for path, text in sorted(code.items()) if path not in own}
    data = _read_data(file, _named_files(folder, code))
    if not (files or data or task.baselines):
        return task
    name = file.name if MODULE_FILE.fullmatch(file.name) else f"{TASK_MODULE}.py"
    return task.model_copy(update={"file_name": name, "files": files, "data": data})


def neighbour_paths(file: Path) -> list[Path]:
    """Lists the Python files that the task at `file` imports. Raises InputError if one cannot be read."""
    found = imported_files({file.name: read_code(file)}, _NeighbourReader(file.parent))
    return [file.parent / path for path in found]


class _NeighbourReader:
    def __init__(self, folder: Path) -> None:
        self._folder, self._characters, self.paths = folder, 0, list[str]()

    def __call__(self, path: str) -> str | None:
        package, is_inside, _ = path.partition("/")
        if not (is_plain_path(path) and os.path.isfile(self._folder / path)):  # noqa: PTH113 (a name may be too long)
            return None
        return None if is_inside and _is_installed(self._folder, package) else self.text_at(path)

    def text_at(self, path: str) -> str:
        refuse_link_out_of(self._folder, self._folder / path)
        text = read_code(self._folder / path)
        self.paths.append(path)
        self._characters += len(text)
        if len(self.paths) > MAX_FILES or self._characters > MAX_TEXT_BYTES:
            raise InputError(
                f"The task imports more from {self._folder} than the limit of {MAX_FILES} files and "
                f"{MAX_TEXT_BYTES // 2**20} MB. Install that code as a package, or import less of it."
            )
        return text


def _is_installed(folder: Path, package: str) -> bool:
    """Whether `pip install -e` has made a package in the folder a library, by a .pth file or by an import hook."""
    libraries = {*site.getsitepackages(), site.getusersitepackages()}
    first = next((place for place, entry in enumerate(sys.path) if entry in libraries), len(sys.path))
    hooks = sys.meta_path[sys.meta_path.index(importlib.machinery.PathFinder) + 1 :]
    specs = [importlib.machinery.PathFinder.find_spec(package, sys.path[first:])]
    specs += (hook.find_spec(package, None) for hook in hooks)
    return any(
        spec and spec.origin and Path(spec.origin).resolve().parent == folder.resolve() / package for spec in specs
    )


def _named_files(folder: Path, code: Mapping[str, str]) -> list[str]:
    """Lists the other files that string literals name, alone or below folders that literals name.

    Only `__file__` leads to a task's folder, so code without it names none.
    """
    if not any("__file__" in text for text in code.values()):
        return []
    nodes = {path: list(_nodes(parse_source(text, path))) for path, text in code.items()}
    if not any(isinstance(node, ast.Name) and node.id == "__file__" for own in nodes.values() for node in own):
        return []
    literals = {text for path, own in nodes.items() for node in own for text in _literals(node, path)}
    waiting = sorted({"", *map(posixpath.dirname, code)})
    found, seen = set[str](), {(folder / inner).resolve() for inner in waiting}
    while waiting:
        inner = waiting.pop()
        entries = {"..", *names_in(folder / inner)}
        for literal in (literal for literal in literals if literal.partition("/")[0] in entries):
            if not is_plain_path(path := posixpath.normpath(posixpath.join(inner, literal))):
                continue
            # A word without a suffix, such as a dict's key, may be a file's name by chance.
            if Path(path).suffix and os.path.isfile(folder / path):  # noqa: PTH113
                found.add(path)
            elif os.path.isdir(folder / path) and (real := (folder / path).resolve()) not in seen:  # noqa: PTH112
                seen.add(real)
                waiting.append(path)
    return sorted(found - code.keys())


def _nodes(tree: ast.Module) -> Iterator[ast.AST]:
    """Leaves out a script's `main`, which may name a checkpoint that the task never reads."""
    tree.body = [node for node in tree.body if not (isinstance(node, ast.FunctionDef) and node.name == "main")]
    return runnable_nodes(tree)


def _literals(node: ast.AST, path: str) -> Iterator[str]:
    match node:
        case ast.Constant(value=str(text)) if text.isprintable():
            yield text.removeprefix("./")
        case ast.BinOp(op=ast.Add(), right=ast.Constant(value=str(text))):  # folder + "/table.npy"
            yield text.lstrip("/")
        case ast.JoinedStr(values=[*_, ast.Constant(value=str(text))]):
            yield text.lstrip("/")
        case ast.Call(func=ast.Attribute(attr="with_suffix"), args=[ast.Constant(value=str(suffix))]):
            yield posixpath.splitext(path)[0] + suffix


def _read_data(task_file: Path, paths: list[str]) -> dict[str, DataFile]:
    files = {path: (task_file.parent / path).absolute() for path in paths}
    for file in files.values():
        refuse_link_out_of(task_file.parent, file)
    if len(files) > MAX_FILES:
        raise InputError(f"{task_file} names {len(files)} data files, and the limit is {MAX_FILES}.")
    try:
        sizes = {path: file.stat().st_size for path, file in files.items()}
        if sum(sizes.values()) > MAX_DATA_BYTES:
            raise InputError(
                f"{task_file} names more data than the limit of {MAX_DATA_BYTES // 2**20} MB, the most in "
                f"{max(sizes, key=sizes.__getitem__)}. Draw such values at random, or keep only the part that is used."
            )
        data = {path: data_files.describe(_content(file)) for path, file in files.items()}
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}.") from None
    for path, file in files.items():
        data_files.offer(data[path], file, functools.partial(_content, file))
    return data


def _content(file: Path) -> bytes:
    """Reads no more than the limit, since a file may have grown."""
    with file.open("rb") as opened:
        return opened.read(min(os.fstat(opened.fileno()).st_size, MAX_DATA_BYTES))
