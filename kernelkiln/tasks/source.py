"""Checks and rewrites a task's Python source without running it."""

import ast
from collections.abc import Iterator, Mapping

from kernelkiln.errors import InputError
from kernelkiln.records import Size

REQUIRED_NAMES = ("Model", "get_inputs", "get_init_inputs")


def parse_task(source: str, where: object) -> ast.Module:
    try:
        tree = ast.parse(source)
    except SyntaxError as error:
        raise InputError(f"{where}, line {error.lineno}: {error.msg}.") from None
    defined = {node.name for node in ast.walk(tree) if isinstance(node, ast.ClassDef | ast.FunctionDef)}
    if missing := [name for name in REQUIRED_NAMES if name not in defined | size_names(tree)]:
        hint = " It defines ModelNew, so it looks like a kernel." if "ModelNew" in defined else ""
        raise InputError(f"{where} is not a task: it does not define {' or '.join(missing)}.{hint}")
    return tree


def size_names(tree: ast.Module) -> set[str]:
    """The names that the module assigns at its top level."""
    return {name for statement in tree.body for name in _assigned(statement)}


def free_size_names(tree: ast.Module) -> set[str]:
    """Those of them that are not derived from other names."""
    free = {
        name: not any(isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) for node in ast.walk(value))
        for statement in tree.body
        if (value := getattr(statement, "value", None))
        for name in _assigned(statement)
    }
    return set(filter(free.get, free))


def with_sizes(source: str, sizes: Mapping[str, Size]) -> ast.Module:
    """Sets each size again right after the module does, so that sizes derived from it follow."""
    tree = ast.parse(source)
    body: list[ast.stmt] = []
    for statement in tree.body:
        body.append(statement)
        for name in _assigned(statement):
            if name in sizes:
                body.append(_override(name, sizes[name], statement))
    return ast.fix_missing_locations(ast.Module(body, []))


def _override(name: str, size: Size, after: ast.stmt) -> ast.stmt:
    value = f"{list(size)!r} if type({name}) is list else {size!r}" if isinstance(size, tuple) else repr(size)
    (override,) = ast.parse(f"{name} = {value}").body
    for node in ast.walk(override):
        ast.copy_location(node, after)
    return override


def _assigned(statement: ast.stmt) -> Iterator[str]:
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        for target in statement.targets if isinstance(statement, ast.Assign) else [statement.target]:
            for node in ast.walk(target):
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    yield node.id
