"""What an export needs to know of a task's or a launcher's Python, without running it."""

import ast
import functools
import symtable
from collections.abc import Iterator, Mapping

from kernelkiln.records import LAUNCHER_FILE, Kernel
from kernelkiln.tasks.sizing import assigned

# Of lists, dicts, sets and modules, and the ways to set an attribute without an assignment.
KEEPING_CALLS = {
    *("append", "extend", "insert", "add", "update", "setdefault", "pop", "popitem", "next", "__next__"),
    *("setattr", "__setattr__", "__setitem__", "register_buffer", "register_parameter", "add_module"),
}
CACHES = {"cache", "lru_cache", "cached_property"}


def keeps_state(kernel: Kernel) -> bool:
    """Whether a call might leave anything behind for the next. A false alarm only costs an export some host time."""
    tree = ast.parse(kernel.files.get(LAUNCHER_FILE, ""))
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    if any(function.name == "prepare" for function in functions) or not CACHES.isdisjoint(map(_name, ast.walk(tree))):
        return True
    for node in (node for function in functions if function.name != "__init__" for node in ast.walk(function)):
        if isinstance(node, ast.Global | ast.Nonlocal):
            return True
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            return True
        if isinstance(node, ast.Call) and _name(node.func) in KEEPING_CALLS:
            return True
    return False


def backward_needs(kernel: Kernel) -> tuple[str, ...]:
    """The names that its backward method asks for."""
    tree = ast.parse(kernel.files[LAUNCHER_FILE] if kernel.backward == "method" else "")
    methods = (node.args for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node.name == "backward")
    return tuple(dict.fromkeys(name.arg for own in methods for name in [*own.posonlyargs, *own.args][2:]))


def global_names(source: str) -> set[str]:
    """Those that the source reads and does not define."""
    table = symtable.symtable(source, "source", "exec")
    defined = {symbol.get_name() for symbol in table.get_symbols() if symbol.is_assigned() or symbol.is_imported()}
    return set(_globals_read(table)) - defined


def sizes_read_by_the_model(source: str, sizes: Mapping[str, object]) -> list[str]:
    """Those of `sizes` that differ from the file's, and on which its `Model` depends other than by its arguments."""
    reached, own = _reached_from_the_model(source)
    return [name for name, value in sizes.items() if name in reached and own.get(name) != repr(value)]


@functools.lru_cache
def _reached_from_the_model(source: str) -> tuple[set[str], dict[str, str]]:
    """The top-level names that `Model` reads, at any remove; and the literals of the file, written as sizes are."""
    reads: dict[str, set[str]] = {}
    literals = {}
    for statement in ast.parse(source).body:
        defined = [statement.name] if isinstance(statement, ast.ClassDef | ast.FunctionDef) else assigned(statement)
        for name in defined:
            table = symtable.symtable(ast.unparse(statement), "task", "exec")
            reads.setdefault(name, set()).update(_globals_read(table))
            literals[name] = _literal_of(name, statement)
    reached, waiting = set[str](), {"Model"}
    while waiting:
        reached |= waiting
        waiting = {read for name in waiting for read in reads.get(name, ())} - reached
    return reached, literals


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


def _globals_read(table: symtable.SymbolTable) -> Iterator[str]:
    yield from (symbol.get_name() for symbol in table.get_symbols() if symbol.is_referenced() and symbol.is_global())
    for child in table.get_children():
        yield from _globals_read(child)


def _name(node: ast.AST) -> str | None:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else None
