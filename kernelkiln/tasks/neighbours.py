"""Works out which of the Python files beside a task it imports, and their module names, without running them.

A neighbour is named as if the task's folder were first on `sys.path`, and so is a file such as baselines/_common.py.
"""

import ast
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import PurePosixPath

from kernelkiln.errors import InputError
from kernelkiln.records import TASK_MODULE, Task
from kernelkiln.tasks.baselines import BASELINES_FOLDER
from kernelkiln.tasks.source import parse_source

# The judge itself uses these modules, so no neighbour can take their place.
RESERVED_MODULES = {*sys.stdlib_module_names, "torch", "triton", "numpy", "safetensors", "kernelkiln", TASK_MODULE}
NEVER_TRUE = ("__name__ == '__main__'", "'__main__' == __name__", "TYPE_CHECKING", "typing.TYPE_CHECKING")

ReadFile = Callable[[str], str | None]
"""Gives the text at a path from the task's folder, or None if there is no such file."""


def runnable_nodes(tree: ast.AST) -> Iterator[ast.AST]:
    """Walks a file's code, without its docstrings and what runs only in a script or for a type checker."""
    waiting = [tree]
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.If) and ast.unparse(node.test) in NEVER_TRUE:
            waiting += node.orelse
        elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
            yield node
            waiting += ast.iter_child_nodes(node)


def module_name(path: str) -> str:
    parts = PurePosixPath(path.removeprefix(f"{BASELINES_FOLDER}/")).with_suffix("").parts
    return ".".join(parts[:-1] if parts[-1] == "__init__" else parts)


def absolute_module(node: ast.ImportFrom, path: str) -> str | None:
    """Names the module of a `from` import in the file at `path`: "" for the task's folder, and None if above it."""
    if not node.level:
        return node.module
    folders = PurePosixPath(path).parent.parts
    if node.level - 1 > len(folders):
        return None
    folders = folders[: len(folders) - node.level + 1]
    return ".".join(filter(None, (*(folders[1:] if folders[:1] == (BASELINES_FOLDER,) else folders), node.module)))


def imported_modules(tree: ast.Module, path: str) -> Iterator[tuple[str, ast.Import | ast.ImportFrom]]:
    """Yields each dotted name that the file may import as a module, with its statement."""
    for node in runnable_nodes(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, node) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (module := absolute_module(node, path)) is not None:
            yield from ((f"{module}.{alias.name}".lstrip("."), node) for alias in node.names)


def imported_files(sources: Mapping[str, str], read: ReadFile) -> dict[str, str]:
    """Gives the files that `sources` import, directly or in turn. Both are texts by their paths."""
    found: dict[str, str] = {}
    waiting = list(sources.items())

    def exists(path: str) -> bool:
        if path not in sources and path not in found and (text := read(path)) is not None:
            found[path] = text
            waiting.append((path, text))
        return path in sources or path in found

    while waiting:
        path, text = waiting.pop()
        for name, _ in imported_modules(parse_source(text, path), path):
            parts = name.split(".")
            if parts[0] in RESERVED_MODULES:
                continue
            for home in ("", f"{BASELINES_FOLDER}/") if name[0] == "_" else ("",):
                for stem in (home + "/".join(parts[: count + 1]) for count in range(len(parts))):
                    if not exists(f"{stem}/__init__.py") and exists(f"{stem}.py"):
                        break
    return dict(sorted(found.items()))


def check_relative_imports(path: str, text: str) -> None:
    """Raises InputError for a relative import that cannot be followed."""
    tree = parse_source(text, path)
    for node in runnable_nodes(tree):
        if isinstance(node, ast.ImportFrom) and absolute_module(node, path) is None:
            raise InputError(
                f"{path}, line {node.lineno}: this import leaves the task's folder. Copy the module there."
            )
    for name, node in imported_modules(tree, path):
        if getattr(node, "level", 0) and (top := name.partition(".")[0]) in RESERVED_MODULES:
            raise InputError(f"{path}, line {node.lineno}: {top} is also a module that the judge uses. Rename yours.")


def reference_files(task: Task, launchers: Iterable[str] = ()) -> dict[str, str]:
    """Gives the neighbours that the reference or these launchers need, without those that only baselines import."""
    if not task.baselines:
        return task.files
    sources = {task.file_name: task.source, **{f"<launcher {n}>": text for n, text in enumerate(launchers)}}
    by_baselines = imported_files(baseline_files(task), task.files.get)
    sources |= {path: text for path, text in task.files.items() if path not in by_baselines}
    needed = {*sources, *imported_files(sources, task.files.get)}
    return {path: text for path, text in task.files.items() if path in needed}


def baseline_files(task: Task) -> dict[str, str]:
    return {f"{BASELINES_FOLDER}/{name}.py": source for name, source in task.baselines.items()}


def module_paths(task: Task) -> dict[str, str | None]:
    """Gives each neighbour's path by its module's name. A package without an __init__.py has None."""
    paths: dict[str, str | None] = {}
    for path in task.files:
        parts = module_name(path).split(".")
        if parts[0] not in RESERVED_MODULES and all(map(str.isidentifier, parts)):
            paths = dict.fromkeys(".".join(parts[:count]) for count in range(1, len(parts))) | paths
            paths[".".join(parts)] = path
    return paths


def own_name(task: Task) -> str | None:
    """Gives the name by which other files import the task's own, unless the task imports a library of that name."""
    if not (task.files or task.baselines) or (name := module_name(task.file_name)) in RESERVED_MODULES:
        return None
    return None if name in top_level_imports(task.file_name, task.source) else name


@functools.lru_cache
def top_level_imports(path: str, text: str) -> frozenset[str]:
    return frozenset(name.partition(".")[0] for name, _ in imported_modules(parse_source(text, path), path))


def neighbour_names(task: Task) -> tuple[str, ...]:
    """Lists the top-level module names that stand for the task's own files."""
    return tuple(sorted({*(name for name in module_paths(task) if "." not in name), *filter(None, [own_name(task)])}))
