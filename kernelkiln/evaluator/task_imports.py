"""Lets a task's code import its neighbours inside a worker, which may serve several tasks with like-named files."""

import ast
import functools
import linecache
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, ModuleType

from kernelkiln.evaluator.task_folder import path_in_folder
from kernelkiln.records import Task
from kernelkiln.tasks.neighbours import absolute_module, module_paths, neighbour_names, own_name


class _Neighbours:
    """Finds and loads one task's neighbours. While it is installed, it hides other modules of their names."""

    def __init__(self, task: Task, folder: Path) -> None:
        self._texts, self._folder = task.files, folder
        self._paths, self._names = module_paths(task), neighbour_names(task)
        self._hidden = self._take_modules()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._paths:
            return None
        own = self._paths[name]
        is_package = own is None or Path(own).name == "__init__.py"
        spec = ModuleSpec(name, self, origin=own and str(self._folder / own), is_package=is_package)  # type: ignore[arg-type]
        spec.has_location = bool(own)
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if path := self._paths[module.__name__]:
            run_file(module, self._folder, path, self._texts[path])

    def remove(self) -> None:
        sys.meta_path.remove(self)
        self._take_modules()
        sys.modules.update(self._hidden)

    def _take_modules(self) -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in self._names}


def use_neighbours(task: Task, module: ModuleType, folder: Path | None) -> None:
    """Forgets the last task's neighbours, and makes this one's importable. Each then runs anew, as `module` does."""
    for finder in [finder for finder in sys.meta_path if isinstance(finder, _Neighbours)]:
        finder.remove()
    sys.path[:] = [entry for entry in sys.path if path_in_folder(f"{entry}/") is None]
    if folder:
        sys.meta_path.insert(0, _Neighbours(task, folder))
        if name := own_name(task):
            sys.modules[name] = module


def run_file(module: ModuleType, folder: Path, path: str, text: str) -> None:
    """Runs a neighbour or a baseline in `module`."""
    module.__file__ = file = str(folder / path)
    show_lines(file, text)
    exec(_compiled(text, path, file), vars(module))


def show_lines(file: str, text: str) -> None:
    """Gives a file's lines to tracebacks, and to code that reads its own source, such as torch.jit.script."""
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)


def with_absolute_imports(tree: ast.Module, path: str) -> ast.Module:
    """Turns relative imports into absolute ones, since the task's folder is no package."""

    class Absolute(ast.NodeTransformer):
        def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.stmt:
            if (module := absolute_module(node, path)) is None:
                return node
            return ast.copy_location(ast.ImportFrom(module, node.names, 0) if module else ast.Import(node.names), node)

    Absolute().visit(tree)
    return tree


@functools.lru_cache(1024)
def _compiled(text: str, path: str, file: str) -> CodeType:
    return compile(with_absolute_imports(ast.parse(text), path), file, "exec")
