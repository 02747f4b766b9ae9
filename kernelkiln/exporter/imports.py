"""Points imports of kernelkiln at the copies that an export carries."""

import ast
import re
from collections.abc import Callable

from kernelkiln.records import TASK_MODULE

CARRIED = "_kiln"
CARRIED_PACKAGE = "kernelkiln.exporter.export_runtime"
# Files from elsewhere that the carried code needs. Each imports nothing of ours.
BORROWED = (
    "kernelkiln.evaluator.building.libraries",
    "kernelkiln.numerics.comparison",
    "kernelkiln.numerics.tolerance",
    "kernelkiln.tasks.sizing",
)

Import = ast.Import | ast.ImportFrom


def side_by_side(source: str) -> str:
    """For the carried files, which all lie in one folder beside the runtime."""
    packages = {CARRIED_PACKAGE, "kernelkiln", *(module.rpartition(".")[0] for module in BORROWED)}
    longest_first = "|".join(map(re.escape, sorted(packages, key=len, reverse=True)))
    return re.sub(rf"(?m)^from (?:{longest_first})\b\.?", "from .", source)


def with_carried_runtime(source: str, depth: int = 0) -> str:
    """For a launcher so many folders below its task's. Only the import statements change."""
    up = "." * (depth + 2)

    def plain(alias: ast.alias) -> str:
        if alias.name == TASK_MODULE:
            return f"from {up[1:]} import reference as {alias.asname or TASK_MODULE}"
        if alias.asname is None:
            return f"from {up} import {CARRIED} as kernelkiln"
        package, _, module = alias.name.replace("kernelkiln", CARRIED, 1).rpartition(".")
        return f"from {up}{package} import {module} as {alias.asname}"

    def from_module(node: ast.ImportFrom) -> str:
        if node.module == TASK_MODULE:
            return ast.unparse(ast.ImportFrom("reference", node.names, level=depth + 1))
        return ast.unparse(ast.ImportFrom(str(node.module).replace("kernelkiln", CARRIED, 1), node.names, depth + 2))

    return _rewritten(source, plain, from_module)


def in_one_file(source: str) -> str:
    """For a file that defines the task's names, and the runtime's as `_kiln.runtime`."""

    def plain(alias: ast.alias) -> str:
        if alias.name == TASK_MODULE:
            return f"{alias.asname or TASK_MODULE} = __import__('types').SimpleNamespace(**globals())"
        if alias.asname is None:
            return f"kernelkiln = {CARRIED}"
        return f"{alias.asname} = {alias.name.replace('kernelkiln', CARRIED, 1)}"

    def from_module(node: ast.ImportFrom) -> str:
        home = "" if node.module == TASK_MODULE else str(node.module).replace("kernelkiln", CARRIED, 1) + "."
        if node.names[0].name == "*":
            return f"globals().update(vars({home[:-1]}))" if home else "..."
        return "; ".join(f"{alias.asname or alias.name} = {home}{alias.name}" for alias in node.names)

    return _rewritten(source, plain, from_module)


def _rewritten(source: str, plain: Callable[[ast.alias], str], from_module: Callable[[ast.ImportFrom], str]) -> str:
    lines = source.encode().splitlines(keepends=True)
    statements = [node for node in ast.walk(ast.parse(source)) if isinstance(node, Import) and _names_ours(node)]
    for node in sorted(statements, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        if isinstance(node, ast.ImportFrom):
            replacement = from_module(node)
        else:
            each = (plain(alias) if _is_ours(alias.name) else ast.unparse(ast.Import([alias])) for alias in node.names)
            replacement = "; ".join(each)
        assert node.end_lineno
        before, after = lines[node.lineno - 1][: node.col_offset], lines[node.end_lineno - 1][node.end_col_offset :]
        lines[node.lineno - 1 : node.end_lineno] = [before + replacement.encode() + after]
    return b"".join(lines).decode()


def _names_ours(node: Import) -> bool:
    if isinstance(node, ast.ImportFrom):
        return not node.level and _is_ours(node.module)
    return any(_is_ours(alias.name) for alias in node.names)


def _is_ours(module: str | None) -> bool:
    return str(module).partition(".")[0] in ("kernelkiln", TASK_MODULE)
