"""Writes chosen values into a launcher, so that a tuned kernel is a kernel like any other."""

import ast
import re
from collections.abc import Mapping

from kernelkiln.evaluator.backends import backend_of
from kernelkiln.records import LAUNCHER_FILE, Kernel

Setting = dict[str, str]
"""Maps the name of each knob, which is one `tune()` call, to a Python literal."""
ShapeKeys = tuple[tuple[int, ...], ...]

COMMENT = "# The values that tune() gives, chosen by timing them."
IMPORT = "from kernelkiln.runtime import Tuned"
OWN_STATEMENT = re.compile(rf"{IMPORT}$|TUNED = Tuned\(|TUNED\.follow\(")


def is_tunable(kernel: Kernel) -> bool:
    return backend_of(kernel).launches_through_runtime and bool(re.search(r"\btune\s*\(", kernel.files[LAUNCHER_FILE]))


def without_settings(kernel: Kernel) -> Kernel:
    lines = _lines(kernel)
    for node in reversed(ast.parse("\n".join(lines)).body):
        own = lines[node.lineno - 1 : node.end_lineno]
        if node.col_offset == 0 and OWN_STATEMENT.match(own[0]) and ";" not in own[-1]:
            del lines[node.lineno - 1 : node.end_lineno]
    return _with_lines(kernel, [line for line in lines if line != COMMENT])


def with_settings(
    kernel: Kernel,
    everywhere: Setting,
    by_shape: Mapping[ShapeKeys, Setting],
    backward: Mapping[ShapeKeys, Setting] | None = None,
) -> Kernel:
    """Replaces a launcher's settings. They come before its own code, which may call tune() as it loads."""
    lines = _lines(without_settings(kernel))
    body = ast.parse("\n".join(lines)).body
    place = max((node.end_lineno or 0 for node in body if _must_come_first(node, body[0])), default=0)
    arguments = [f"    everywhere={_literal(everywhere)},"] if everywhere else []
    for name, table in (("by_shape", by_shape), ("backward", backward or {})):
        shapes = [f"        {shapes!r}: {_literal(setting)}," for shapes, setting in table.items() if setting]
        arguments += [f"    {name}={{", *shapes, "    },"] if shapes else []
    lines[place:place] = [IMPORT, COMMENT, "TUNED = Tuned(", *arguments, ")"]
    return _with_lines(kernel, [*lines, "", "TUNED.follow(ModelNew)"])


def describe(setting: Setting) -> str:
    return ", ".join(f"{name}={value}" for name, value in setting.items())


def _must_come_first(node: ast.stmt, first: ast.stmt) -> bool:
    is_docstring = node is first and isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_docstring or (isinstance(node, ast.ImportFrom) and node.module == "__future__")


def _literal(setting: Setting) -> str:
    return repr({name: ast.literal_eval(value) for name, value in setting.items()})


def _lines(kernel: Kernel) -> list[str]:
    return re.split(r"\r\n?|\n", kernel.files[LAUNCHER_FILE].rstrip())


def _with_lines(kernel: Kernel, lines: list[str]) -> Kernel:
    return Kernel(files=kernel.files | {LAUNCHER_FILE: "\n".join(lines).rstrip() + "\n"})
