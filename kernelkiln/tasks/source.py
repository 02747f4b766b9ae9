"""Parses a task's Python source, and lists the names that it defines, without running it."""

import ast
import builtins
import keyword
import re
import symtable
import warnings
from collections.abc import Collection, Iterator

from kernelkiln.errors import InputError
from kernelkiln.tasks.sizing import assigned

REQUIRED_NAMES = ("Model", "get_inputs", "get_init_inputs")


def parse_source(source: str, where: object) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):  # a formula in a docstring often has invalid escapes
            return ast.parse(source)
    except SyntaxError as error:
        raise InputError(f"{where}, line {error.lineno}: {error.msg}.") from None
    except (ValueError, RecursionError, MemoryError):
        raise InputError(f"{where} cannot be read as Python: it has a zero byte, or is nested too deeply.") from None


def parse_task(source: str, where: object, neighbours: Collection[str] = ()) -> ast.Module:
    """Checks that a source defines or imports a task's names. `neighbours` are the texts of the files it imports."""
    tree = parse_source(source, where)
    defined = {node.name for node in ast.walk(tree) if isinstance(node, ast.ClassDef | ast.FunctionDef)}
    defined |= size_names(tree) | {node.asname or node.name for node in ast.walk(tree) if isinstance(node, ast.alias)}
    if "*" in defined:
        defined.update(*(defined_names(parse_source(text, where)) for text in neighbours))
    if missing := [name for name in REQUIRED_NAMES if name not in defined]:
        hint = " It defines ModelNew, so it looks like a kernel." if "ModelNew" in defined else ""
        if missing == ["get_init_inputs"]:
            hint = " It gives the constructor's arguments; if there are none, add: def get_init_inputs(): return []"
        raise InputError(f"{where} is not a task: it does not define {' or '.join(missing)}.{hint}")
    return tree


def defined_names(tree: ast.Module) -> set[str]:
    """Gives every name that the module binds at its top level, imports included."""
    names = size_names(tree) | {node.name for node in tree.body if isinstance(node, ast.ClassDef | ast.FunctionDef)}
    imports = (alias for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom) for alias in node.names)
    return names | {alias.asname or alias.name.partition(".")[0] for alias in imports}


def globals_read(table: symtable.SymbolTable) -> Iterator[str]:
    yield from (symbol.get_name() for symbol in table.get_symbols() if symbol.is_referenced() and symbol.is_global())
    for child in table.get_children():
        yield from globals_read(child)


def unused_name(wanted: str, taken: Collection[str]) -> str:
    name = re.sub(r"\W|^(?=\d|$)", "_", wanted, flags=re.ASCII)
    while name in taken or keyword.iskeyword(name) or hasattr(builtins, name):
        name += "_"
    return name


def size_names(tree: ast.Module) -> set[str]:
    """Gives the names that the module assigns at its top level, which are those that a shape may set."""
    return {name for statement in tree.body for name in assigned(statement)}


def free_size_names(tree: ast.Module) -> set[str]:
    """Gives the top-level names whose values are not derived from other names."""
    free = {
        name: not any(isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) for node in ast.walk(value))
        for statement in tree.body
        if (value := getattr(statement, "value", None))
        for name in assigned(statement)
    }
    return set(filter(free.get, free))
