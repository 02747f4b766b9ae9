"""Finds the global settings that a task's or a launcher's Python may change, without running it.

An export guards only those, so that other kernels pay nothing for it, and so that what a library sets up
for itself as it is imported stays.
"""

import ast
import re
from collections.abc import Iterator, Mapping

from kernelkiln.exporter.export_runtime.spec import StateChanges

# For each setting of carried/global_state.py, the uses that change it. A use ends in "=" if it is assigned to.
CHANGED_BY = {
    "precision": r"(allow_tf32|fp32_precision)=$|set_float32_matmul_precision|_set_\w+_allow_tf32",
    "default_dtype": r"set_default_(dtype|tensor_type)",
    "default_device": r"set_default_device",
    "deterministic": r"use_deterministic_algorithms|set_deterministic_debug_mode",
    "attention": r"enable_\w+_sdp|allow_\w+_sdp|set_fastpath_enabled",
    "libraries": r"preferred_(blas|linalg)_library",
    "autocast": r"set_autocast_",
    "denormals": r"set_flush_denormal",
    "environment": r"\benviron($|=|\[\]=|\.(update|setdefault|pop|clear|__))",
    "import_path": r"^sys\.path($|=|\[\]=|\.)|^site\.addsitedir",
    "seeds": r"manual_seed|(torch|random|cuda)\.seed|set_rng_state|random\.set_?state|set_seed|seed_everything",
    "grad_mode": r"set_grad_enabled|_grad\(\)\.__enter__",
    "anomalies": r"set_detect_anomaly|set_anomaly_enabled",
    "threads": r"set_num_threads",
    "interop_threads": r"set_num_interop_threads",
    "current_device": r"(cuda|accelerator)\.set_device",
    "printing": r"^(torch\.)?set_printoptions",
    "numpy": r"^numpy\.(set_printoptions|seterr)",
    "warnings": r"filterwarnings|simplefilter|resetwarnings|^warnings\.filters",
    "logging": r"^logging\.",
    "process": r"^os\.chdir|setrecursionlimit",
}
# A call's result depends on these, wherever they were set. So it does on a library's attributes.
FOR_RESULTS = {
    *("precision", "default_dtype", "default_device", "deterministic"),
    *("attention", "libraries", "autocast", "denormals"),
}
DRAWS = re.compile(r"\brand\w*$|\brandom\.|\b(normal|uniform|bernoulli)_?$|^torch\.nn\.[A-Z]\w*$")
ASSIGNED_ATTRIBUTE = re.compile(r"(\w+(?:\.\w+)+)=")
SETUP_METHODS = ("__init__", "prepare")
INPUT_FUNCTIONS = ("get_inputs", "get_init_inputs")


def state_changes(*sources: str, tf32: bool | None = None) -> StateChanges:
    """Of files that run together, each among the names of those before it. `tf32` is the task's setting."""
    body = [statement for source in sources for statement in ast.parse(source).body]
    called = {node.id for statement in body for node in ast.walk(statement) if isinstance(node, ast.Name)}
    tree = ast.Module([statement for statement in body if _can_run(statement, called)], [])
    aliases, libraries = _aliases(tree)

    def changed(*nodes: ast.AST) -> set[str]:
        uses = {use for node in nodes for use in _uses(node, aliases)}
        return {name for use in uses for name in _settings_changed_by(use, libraries)}

    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.Lambda))
    names, in_calls = (
        changed(tree),
        changed(*(own for own in functions if getattr(own, "name", "") not in SETUP_METHODS)),
    )
    in_calls |= {name for name in names if name in FOR_RESULTS or "." in name}
    if "triton" in libraries:  # which compiles during a call, as its variables say
        in_calls |= names & {"environment"}
    return StateChanges(tuple(sorted(names)), tuple(sorted(in_calls)), tf32 if "precision" in names else None)


def draws_as_it_loads(*sources: str) -> bool:
    """Whether a statement at the top level may take numbers from a global generator."""
    tree = ast.Module([statement for source in sources for statement in ast.parse(source).body], [])
    aliases, _ = _aliases(tree)
    statements = (own for own in tree.body if not isinstance(own, ast.FunctionDef | ast.ClassDef))
    return any(DRAWS.search(use) for own in statements if _can_run(own, set()) for use in _uses(own, aliases))


def _can_run(statement: ast.stmt, called: set[str]) -> bool:
    if isinstance(statement, ast.If) and not statement.orelse:
        return ast.unparse(statement.test) != "__name__ == '__main__'"
    return not (isinstance(statement, ast.FunctionDef) and statement.name in set(INPUT_FUNCTIONS) - called)


def _settings_changed_by(use: str, libraries: set[str]) -> list[str]:
    if named := [name for name, pattern in CHANGED_BY.items() if re.search(pattern, use)]:
        return named
    assigned = ASSIGNED_ATTRIBUTE.fullmatch(use)
    return [assigned[1]] if assigned and use.partition(".")[0] in libraries else []


def _aliases(tree: ast.Module) -> tuple[dict[str, str], set[str]]:
    """The dotted path that each name stands for, and the libraries that are imported."""
    aliases: dict[str, str] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            aliases |= {own.asname: own.name for own in node.names if own.asname}
            aliases |= {(top := own.name.partition(".")[0]): top for own in node.names if not own.asname}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            aliases |= {own.asname or own.name: f"{node.module}.{own.name}" for own in node.names}
    libraries = {path.partition(".")[0] for path in aliases.values() if not path.startswith("kernelkiln")}
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign) and isinstance(target := node.targets[0], ast.Name):
            path = _path(node.value, aliases)
            if re.fullmatch(r"[\w.]+", path) and path.partition(".")[0] in libraries:
                aliases.setdefault(target.id, path)
    return aliases, libraries


def _uses(node: ast.AST, aliases: Mapping[str, str]) -> Iterator[str]:
    """Each whole chain of names, such as `os.environ[]=` or `torch.no_grad().__enter__`."""
    links = {id(own.value) for own in ast.walk(node) if isinstance(own, ast.Attribute | ast.Subscript)}
    for own in ast.walk(node):
        if isinstance(own, ast.Attribute | ast.Subscript) and id(own) not in links:
            yield _path(own, aliases) + "=" * (not isinstance(own.ctx, ast.Load))
        elif isinstance(own, ast.Name) and id(own) not in links and isinstance(own.ctx, ast.Load):
            yield _path(own, aliases)
        elif isinstance(own, ast.Call) and _path(own.func, aliases) == "setattr" and own.args[1:]:
            yield f"{_path(own.args[0], aliases)}.{getattr(own.args[1], 'value', '?')}="


def _path(node: ast.AST, aliases: Mapping[str, str]) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_path(node.value, aliases)}.{node.attr}"
    if isinstance(node, ast.Subscript):
        return f"{_path(node.value, aliases)}[]"
    if isinstance(node, ast.Call):
        return f"{_path(node.func, aliases)}()"
    return aliases.get(node.id, node.id) if isinstance(node, ast.Name) else "?"
