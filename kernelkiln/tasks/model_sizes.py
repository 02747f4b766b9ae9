"""Finds the sizes that a task's `Model` reads from the top of its file. With other values it is another operation."""

import ast
import functools
import symtable
from collections.abc import Iterator

from kernelkiln.records import TASK_MODULE, Shape, Size, Task
from kernelkiln.tasks.neighbours import imported_modules, module_name, own_name, reference_files
from kernelkiln.tasks.sizing import assigned
from kernelkiln.tasks.source import globals_read, size_names


def read_by_the_model(task: Task) -> frozenset[str]:
    """Names the globals of the task's file that `Model` reads, directly or not."""
    return _reached(task.source, task.file_name, own_name(task), tuple(reference_files(task).items()))


def fixed_sizes(task: Task) -> dict[str, Size]:
    """Gives the main shape's sizes that `Model` reads and the file sets otherwise. An export writes them in."""
    reached, own = read_by_the_model(task), _literals(task.source)
    return {
        name: size for name, size in task.main_shape.sizes.items() if name in reached and own.get(name) != repr(size)
    }


def differing_sizes(task: Task, shape: Shape) -> list[str]:
    """Names the sizes that `Model` reads, and that are not at this shape what they are at the main one."""
    reached, own = read_by_the_model(task), _literals(task.source)
    here, main = (own | {name: repr(size) for name, size in each.sizes.items()} for each in (shape, task.main_shape))
    return sorted(name for name in reached if here.get(name) != main.get(name))


def is_another_operation(task: Task, shape: Shape) -> bool:
    return bool(differing_sizes(task, shape))


@functools.lru_cache
def _reached(source: str, file_name: str, name: str | None, files: tuple[tuple[str, str], ...]) -> frozenset[str]:
    tree, reads = ast.parse(source), dict[str, set[str]]()
    neighbours = {module_name(path).partition(".")[0] for path, _ in files}
    libraries, of_neighbours = set[str](), set[str]()
    for module, node in imported_modules(tree, file_name):
        bound = of_neighbours if module.partition(".")[0] in neighbours else libraries
        bound.update(alias.asname or alias.name.partition(".")[0] for alias in node.names)
    libraries -= {*of_neighbours, *size_names(tree), "Model"}
    for statement in tree.body:
        for changed in set(_changed_by(statement)) - libraries:
            table = symtable.symtable(ast.unparse(statement), "task", "exec")
            # A value that is handed to a neighbour may reach a `Model` by any of that file's names.
            reads.setdefault("Model" if changed in of_neighbours else changed, set()).update(globals_read(table))
    reached, waiting = set[str](), {"Model"}
    for path, text in files:
        for module, _ in imported_modules(ast.parse(text), path):
            if (parts := module.split("."))[0] in (name, TASK_MODULE):
                waiting |= size_names(tree) if parts[1:] in ([], ["*"]) else {parts[1]}
    while waiting:
        reached |= waiting
        waiting = {read for each in waiting for read in reads.get(each, ())} - reached
    return frozenset(reached)


def _changed_by(statement: ast.stmt) -> Iterator[str]:
    """Yields the names that a statement defines, or whose value it may change, as `config.width = width` does."""
    if isinstance(statement, ast.ClassDef | ast.FunctionDef):
        yield statement.name
    yield from assigned(statement)
    changed = statement.targets if isinstance(statement, ast.Assign) else []
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        changed = [statement.value.func]
    for node in changed:
        while isinstance(node, ast.Attribute | ast.Subscript):
            node = node.value
        if isinstance(node, ast.Name):
            yield node.id


@functools.lru_cache
def _literals(source: str) -> dict[str, str]:
    """Gives the `repr` of each name's value at the top level, or "" if that is no literal."""
    return {name: _literal_of(name, statement) for statement in ast.parse(source).body for name in assigned(statement)}


def _literal_of(name: str, statement: ast.stmt) -> str:
    if not isinstance(statement, ast.Assign | ast.AnnAssign) or statement.value is None:
        return ""
    try:
        value = ast.literal_eval(statement.value)
        names = list(assigned(statement))
        target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
        value = value[names.index(name)] if isinstance(target, ast.Tuple) else value
    except (ValueError, TypeError, IndexError):
        return ""
    return repr(tuple(value) if isinstance(value, list) else value)
