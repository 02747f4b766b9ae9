"""Rewrites a run's text for exported files: imports of kernelkiln, operator names, and escapes that keep text inert."""

import ast
import re
from collections.abc import Callable, Mapping

from kernelkiln.records import LAUNCHER_FILE, TASK_MODULE, Kernel

KILN_FOLDER = "_kiln"  # the folder of an exported package that holds the export runtime
# The packages whose files go side by side in that folder, with the files to take. Those from outside the exporter
# import nothing of kernelkiln's.
COPIED = {"exporter.export_runtime": "*.py", "evaluator.building": "libraries.py", "tasks": "sizing.py"}

# Finds the namespace and name of each torch.library operator that a launcher defines.
DEFINITION = re.compile(r"""\b(?:custom_op|triton_op|library\.define)\(\s*(?:\w+\s*=\s*)?["'](\w+)::(\w+)["']""")
DIGEST_CHARACTERS = 12
CODING_LINE = re.compile(r"\A((?:[ \t\f]*(?:#[^\r\n]*)?(?:\r\n?|\n))??[ \t\f]*#[^\r\n]*?coding[:=][ \t]*)[-\w.]+")


def with_relative_imports(source: str) -> str:
    """Makes the imports of a COPIED file relative, since in a package those files share one folder."""
    packages = "|".join(re.escape(f".{package}") for package in COPIED)
    return re.sub(rf"(?m)^from kernelkiln(?:{packages})?\b\.?", "from .", source)


def imports_in_package(source: str, depth: int = 0) -> str:
    """Points a launcher's imports at the package's copy of the runtime. It lies `depth` folders below its task."""
    up = "." * (depth + 2)

    def plain(alias: ast.alias) -> str:
        if alias.name == TASK_MODULE:
            return f"from {up[1:]} import reference as {alias.asname or TASK_MODULE}"
        if alias.asname is None:
            return f"from {up} import {KILN_FOLDER} as kernelkiln"
        package, _, module = alias.name.replace("kernelkiln", KILN_FOLDER, 1).rpartition(".")
        return f"from {up}{package} import {module} as {alias.asname}"

    def from_module(node: ast.ImportFrom) -> str:
        if node.module == TASK_MODULE:
            return ast.unparse(ast.ImportFrom("reference", node.names, level=depth + 1))
        module = str(node.module).replace("kernelkiln", KILN_FOLDER, 1)
        return ast.unparse(ast.ImportFrom(module, node.names, depth + 2))

    return _rewritten(source, plain, from_module)


def imports_in_one_file(source: str) -> str:
    """Turns a launcher's imports into assignments, for a file that defines the task's names and `_kiln.runtime`."""

    def plain(alias: ast.alias) -> str:
        if alias.name == TASK_MODULE:
            return f"{alias.asname or TASK_MODULE} = __import__('types').SimpleNamespace(**globals())"
        if alias.asname is None:
            return f"kernelkiln = {KILN_FOLDER}"
        return f"{alias.asname} = {alias.name.replace('kernelkiln', KILN_FOLDER, 1)}"

    def from_module(node: ast.ImportFrom) -> str:
        home = "" if node.module == TASK_MODULE else str(node.module).replace("kernelkiln", KILN_FOLDER, 1) + "."
        if node.names[0].name == "*":
            return f"globals().update(vars({home[:-1]}))" if home else "..."
        return "; ".join(f"{alias.asname or alias.name} = {home}{alias.name}" for alias in node.names)

    return _rewritten(source, plain, from_module)


def without_future_imports(source: str) -> tuple[list[str], str]:
    """Takes out the `__future__` imports, which must come first in a file. Gives their features and the rest."""
    nodes = [n for n in ast.parse(source).body if isinstance(n, ast.ImportFrom) and n.module == "__future__"]
    return [alias.name for node in nodes for alias in node.names], replace_statements(
        source, dict.fromkeys(nodes, "pass")
    )


def _rewritten(source: str, plain: Callable[[ast.alias], str], from_module: Callable[[ast.ImportFrom], str]) -> str:
    replacements: dict[ast.stmt, str] = {}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and not node.level and _is_ours(node.module):
            replacements[node] = from_module(node)
        elif isinstance(node, ast.Import) and any(_is_ours(alias.name) for alias in node.names):
            each = (plain(alias) if _is_ours(alias.name) else ast.unparse(ast.Import([alias])) for alias in node.names)
            replacements[node] = "; ".join(each)
    return replace_statements(source, replacements)


def replace_statements(source: str, replacements: Mapping[ast.stmt, str]) -> str:
    """Replaces statements in place, so that the source keeps its comments and layout."""
    lines = source.encode().splitlines(keepends=True)
    for node in sorted(replacements, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        assert node.end_lineno
        before, after = lines[node.lineno - 1][: node.col_offset], lines[node.end_lineno - 1][node.end_col_offset :]
        lines[node.lineno - 1 : node.end_lineno] = [before + replacements[node].encode() + after]
    return b"".join(lines).decode()


def _is_ours(module: str | None) -> bool:
    return str(module).partition(".")[0] in ("kernelkiln", TASK_MODULE)


def with_unique_operators(kernel: Kernel) -> str:
    """Gives the launcher with the kernel's digest in the namespace of each `torch.library` operator that it defines.

    Operator names are global and a second definition replaces the first, so one export could run another's kernel.
    """
    launcher, suffix = kernel.files[LAUNCHER_FILE], kernel.digest[:DIGEST_CHARACTERS]
    for namespace, name in set(DEFINITION.findall(launcher)):
        uses = rf"""(?<=["']){namespace}(?=::{name}["'])|(?<=\bops\.){namespace}(?=\.{name}\b)"""
        renamed = re.sub(uses, f"{namespace}_{suffix}", launcher)
        # A launcher that reaches the operator in any other way would no longer find it, so it keeps the name.
        if not re.search(rf"""\bops\.{namespace}\b(?!\.)|["']{namespace}["']""", renamed):
            launcher = renamed
    return launcher


def plain_text(text: object) -> str:
    """Reduces text to one line with no markup, which is safe in a comment below a file's second line."""
    return " ".join(re.sub(r"[^\w +.,:;'=%()/-]", " ", str(text)).split())


def markdown(text: object) -> str:
    """Escapes text for Markdown, where an underscore inside a word is not emphasis and can stay."""
    return re.sub(r"(?<![^\W_])_|_(?![^\W_])", r"\\_", plain_text(text))


def markdown_code(text: object) -> str:
    """Makes text safe between backticks, in a table too."""
    return "".join(char if char.isprintable() and char not in "`|" else " " for char in str(text))


def python_string(text: str) -> str:
    """Writes text as a triple-quoted literal that keeps its lines."""
    escaped = text.rstrip().replace("\\", "\\\\").replace('"""', '\\"\\"\\"')
    return '"""\\\n' + escaped.replace("\r", "\\r").replace("\0", "\\x00") + '\n"""'


def python_file(source: str) -> str:
    """Makes a task's coding line say UTF-8, since the task was judged as text and is written as UTF-8."""
    return CODING_LINE.sub(r"\1utf-8", source)
