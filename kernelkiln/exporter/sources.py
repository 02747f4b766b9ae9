"""What an export needs to know of a task's or a launcher's Python, without running it."""

import ast
import functools
import symtable
from collections.abc import Iterator, Mapping

from kernelkiln.records import LAUNCHER_FILE, Kernel
from kernelkiln.tasks.sizing import assigned

# Of lists, dicts and sets, and the ways to set an attribute without an assignment.
KEEPING_CALLS = {
    *("append", "extend", "insert", "add", "update", "setdefault", "pop", "popitem", "next", "__next__"),
    *("setattr", "__setattr__", "__setitem__"),
}
CACHES = {"cache", "lru_cache", "cached_property"}
FACTORIES = {"empty", "zeros", "ones", "full", "tensor", "arange", "empty_like", "zeros_like", "to", "cuda"}


def keeps_state(kernel: Kernel) -> bool:
    """Whether a call might leave anything behind for the next. A false alarm only costs an export some host time."""
    tree = ast.parse(kernel.files.get(LAUNCHER_FILE, ""))
    for node in ast.walk(tree):
        if (isinstance(node, ast.FunctionDef) and node.name == "prepare") or _name(node) == "register_buffer":
            return True
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Attribute) and _makes_a_tensor(node.value):
            return True
    return keeps_globals(kernel) or any(_sets_an_attribute_of(node, "self") for node in _run_by_calls(tree))


def keeps_globals(kernel: Kernel) -> bool:
    """As `keeps_state`, of places other than its own attributes."""
    tree = ast.parse(kernel.files.get(LAUNCHER_FILE, ""))
    shared = [*tree.body, *(inner for node in tree.body if isinstance(node, ast.ClassDef) for inner in node.body)]
    if any(isinstance(node, ast.Assign) and _makes_a_tensor(node.value) for node in shared):
        return True
    if not CACHES.isdisjoint(map(_name, ast.walk(tree))):
        return True
    for node in _run_by_calls(tree):
        is_stored = isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load)
        if isinstance(node, ast.Global | ast.Nonlocal) or (
            is_stored and not _sets_an_attribute_of(node, "self", "ctx")
        ):
            return True
        if isinstance(node, ast.Call) and _name(node.func) in KEEPING_CALLS:
            return True
    return False


def _run_by_calls(tree: ast.Module) -> Iterator[ast.AST]:
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node.name != "__init__")
    return (node for function in functions for node in ast.walk(function))


def _sets_an_attribute_of(node: ast.AST, *owners: str) -> bool:
    if not isinstance(node, ast.Attribute) or isinstance(node.ctx, ast.Load):
        return False
    return isinstance(node.value, ast.Name) and node.value.id in owners


def _makes_a_tensor(value: ast.expr) -> bool:
    """Other than a parameter."""
    calls = {_name(node.func) for node in ast.walk(value) if isinstance(node, ast.Call)}
    return "Parameter" not in calls and not calls.isdisjoint(FACTORIES)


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
