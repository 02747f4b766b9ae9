"""Overrides a task's module-level sizes. Exports include a copy of this file, so it must not import kernelkiln."""

import ast
from collections.abc import Iterator, Mapping


def with_sizes(source: str, sizes: Mapping[str, object]) -> ast.Module:
    """Sets each size again right after the module does, so that sizes derived from it follow."""
    tree = ast.parse(source)
    body: list[ast.stmt] = []
    for statement in tree.body:
        body.append(statement)
        for name in assigned(statement):
            if name in sizes:
                body.append(override(name, sizes[name], statement))
    return ast.fix_missing_locations(ast.Module(body, []))


def override(name: str, size: object, after: ast.stmt) -> ast.stmt:
    value = f"{list(size)!r} if type({name}) is list else {size!r}" if isinstance(size, tuple) else repr(size)
    (statement,) = ast.parse(f"{name} = {value}").body
    for node in ast.walk(statement):
        ast.copy_location(node, after)
    return statement


def assigned(statement: ast.stmt) -> Iterator[str]:
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        for target in statement.targets if isinstance(statement, ast.Assign) else [statement.target]:
            for node in ast.walk(target):
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    yield node.id
