"""Finds what a task's or launcher's Python keeps, reads and changes, without running it.

An export guards only the global settings that are found here. Other kernels then pay nothing for the guard, and what a
library sets up for itself as it is imported stays.
"""

import ast
import re
import symtable
from collections.abc import Iterator, Mapping

from kernelkiln.exporter.export_runtime.spec import StateChanges
from kernelkiln.exporter.task_code import REFERENCE_FILE, launcher_in_package, reference_sources
from kernelkiln.records import LAUNCHER_FILE, Kernel, Task
from kernelkiln.tasks.source import globals_read

# Calls that change a list, dict, set or iterator, or that set an attribute without an assignment.
MUTATORS = {
    *("append", "extend", "insert", "add", "update", "setdefault", "pop", "popitem", "next", "__next__"),
    *("setattr", "__setattr__", "__setitem__"),
}
CACHES = {"cache", "lru_cache", "cached_property"}
FACTORIES = {"empty", "zeros", "ones", "full", "tensor", "arange", "empty_like", "zeros_like", "to", "cuda"}
# For each setting of export_runtime/global_state.py, the uses that change it. A use ends in "=" if it is assigned to.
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
# A call's result depends on these settings, and on a library's attributes, wherever the code set them.
FOR_RESULTS = {
    *("precision", "default_dtype", "default_device", "deterministic"),
    *("attention", "libraries", "autocast", "denormals"),
}
DRAWS = re.compile(r"\brand\w*$|\brandom\.|\b(normal|uniform|bernoulli)_?$|^torch\.nn\.[A-Z]\w*$")
ASSIGNED_ATTRIBUTE = re.compile(r"(\w+(?:\.\w+)+)=")
# With these a launcher can only compute, or do what a dry run sees: call torch's operators, and launch its kernels.
SEEN_BY_A_DRY_RUN = re.compile(
    r"(math|operator|functools|itertools|collections|dataclasses|enum|struct|typing|kernelkiln|kernelkiln_task)\b"
    r"|ctypes\.(Structure|Union|Array|sizeof|c_\w+)\b"
    r"|torch\.cuda\.(current_device|device|is_available|get_device_properties|get_device_capability)\b"
    r"|torch\.(?!_|get_|are_|is_(?!tensor|floating_point)|Stream|Event|Generator"
    r"|(cuda|accelerator|backends|distributed|utils|compiler|jit|ops|library)\b)"
)
SETUP_METHODS = ("__init__", "prepare")
INPUT_FUNCTIONS = ("get_inputs", "get_init_inputs")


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
    """Whether a call might leave state anywhere other than in the attributes of its own module."""
    tree = ast.parse(kernel.files.get(LAUNCHER_FILE, ""))
    shared = [*tree.body, *(inner for node in tree.body if isinstance(node, ast.ClassDef) for inner in node.body)]
    if any(isinstance(node, ast.Assign) and _makes_a_tensor(node.value) for node in shared):
        return True
    if not CACHES.isdisjoint(map(_name, ast.walk(tree))):
        return True
    for node in _run_by_calls(tree):
        is_stored = isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load)
        if is_stored and not _sets_an_attribute_of(node, "self", "ctx"):
            return True
        if isinstance(node, ast.Global | ast.Nonlocal) or (isinstance(node, ast.Call) and _name(node.func) in MUTATORS):
            return True
    return False


def is_recordable(kernel: Kernel) -> bool:
    """Whether a launcher uses no stream, clock, file or driver call, nor any other thing that a dry run would miss."""
    tree = ast.parse(kernel.files.get(LAUNCHER_FILE, ""))
    aliases, libraries = _aliases(tree)
    if kernel.form != "native" or any(isinstance(node, ast.alias) and node.name == "*" for node in ast.walk(tree)):
        return False
    outside = {*libraries, "open", "eval", "exec", "print", "__import__"}
    uses = (use for use in _uses(tree, aliases) if re.split(r"\W", use)[0] in outside)
    return all(map(SEEN_BY_A_DRY_RUN.match, uses))


def _run_by_calls(tree: ast.Module) -> Iterator[ast.AST]:
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node.name != "__init__")
    return (node for function in functions for node in ast.walk(function))


def _sets_an_attribute_of(node: ast.AST, *owners: str) -> bool:
    if not isinstance(node, ast.Attribute) or isinstance(node.ctx, ast.Load):
        return False
    return isinstance(node.value, ast.Name) and node.value.id in owners


def _makes_a_tensor(value: ast.expr) -> bool:
    """Whether the expression seems to create a tensor that is not a parameter."""
    calls = {_name(node.func) for node in ast.walk(value) if isinstance(node, ast.Call)}
    return "Parameter" not in calls and not calls.isdisjoint(FACTORIES)


def backward_needs(kernel: Kernel) -> tuple[str, ...]:
    """Names the inputs and outputs that the launcher's backward method asks for."""
    tree = ast.parse(kernel.files[LAUNCHER_FILE] if kernel.backward == "method" else "")
    methods = (node.args for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node.name == "backward")
    return tuple(dict.fromkeys(name.arg for args in methods for name in [*args.posonlyargs, *args.args][2:]))


def global_names(source: str) -> set[str]:
    """Names the globals that the source reads and does not define."""
    table = symtable.symtable(source, "source", "exec")
    defined = {symbol.get_name() for symbol in table.get_symbols() if symbol.is_assigned() or symbol.is_imported()}
    return set(globals_read(table)) - defined


def _name(node: ast.AST) -> str | None:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else None


def state_changes(*sources: str, tf32: bool | None = None) -> StateChanges:
    """Finds the settings that these files may change when they run in one namespace. `tf32` is the task's setting."""
    body = [statement for source in sources for statement in ast.parse(source).body]
    called = {node.id for statement in body for node in ast.walk(statement) if isinstance(node, ast.Name)}
    tree = ast.Module([statement for statement in body if _can_run(statement, called)], [])
    aliases, libraries = _aliases(tree)

    def changed(*nodes: ast.AST) -> set[str]:
        uses = {use for node in nodes for use in _uses(node, aliases)}
        return {name for use in uses for name in _settings_changed_by(use, libraries)}

    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.Lambda))
    names = changed(tree)
    in_calls = changed(*(node for node in functions if getattr(node, "name", "") not in SETUP_METHODS))
    in_calls |= {name for name in names if name in FOR_RESULTS or "." in name}
    if "triton" in libraries:  # Triton reads its environment variables as it compiles, during a call
        in_calls |= names & {"environment"}
    return StateChanges(tuple(sorted(names)), tuple(sorted(in_calls)), tf32 if "precision" in names else None)


def task_state_changes(task: Task, launcher: str = "") -> StateChanges:
    """Finds the settings that a task, its neighbours and a launcher may change."""
    if not task.files:
        return state_changes(task.source, launcher, tf32=task.tf32)
    # With relative imports, a neighbour is not taken for a library. Each file has names of its own.
    sources, launcher = reference_sources(task, [launcher]), launcher_in_package(task, launcher, 0)
    found = [state_changes(sources.pop(REFERENCE_FILE), launcher), *map(state_changes, sources.values())]
    names = {name for changes in found for name in changes.names}
    in_calls = {name for changes in found for name in changes.in_calls}
    return StateChanges(tuple(sorted(names)), tuple(sorted(in_calls)), task.tf32 if "precision" in names else None)


def draws_as_it_loads(*sources: str) -> bool:
    """Whether a statement at the top level may take numbers from a global generator."""
    tree = ast.Module([statement for source in sources for statement in ast.parse(source).body], [])
    aliases, _ = _aliases(tree)
    statements = (node for node in tree.body if not isinstance(node, ast.FunctionDef | ast.ClassDef))
    return any(DRAWS.search(use) for node in statements if _can_run(node, set()) for use in _uses(node, aliases))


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
    """Gives the dotted path that each name stands for, and the libraries that are imported."""
    aliases: dict[str, str] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            aliases |= {alias.asname: alias.name for alias in node.names if alias.asname}
            aliases |= {(top := alias.name.partition(".")[0]): top for alias in node.names if not alias.asname}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            aliases |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    libraries = {path.partition(".")[0] for path in aliases.values() if not path.startswith("kernelkiln")}
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign) and isinstance(target := node.targets[0], ast.Name):
            path = _path(node.value, aliases)
            if re.fullmatch(r"[\w.]+", path) and path.partition(".")[0] in libraries:
                aliases.setdefault(target.id, path)
    return aliases, libraries


def _uses(node: ast.AST, aliases: Mapping[str, str]) -> Iterator[str]:
    """Yields each whole chain of names under a node, such as `os.environ[]=` or `torch.no_grad().__enter__`."""
    links = {id(inner.value) for inner in ast.walk(node) if isinstance(inner, ast.Attribute | ast.Subscript)}
    for inner in ast.walk(node):
        if isinstance(inner, ast.Attribute | ast.Subscript) and id(inner) not in links:
            yield _path(inner, aliases) + ("" if isinstance(inner.ctx, ast.Load) else "=")
        elif isinstance(inner, ast.Name) and id(inner) not in links and isinstance(inner.ctx, ast.Load):
            yield _path(inner, aliases)
        elif isinstance(inner, ast.Call) and _path(inner.func, aliases) == "setattr" and inner.args[1:]:
            yield f"{_path(inner.args[0], aliases)}.{getattr(inner.args[1], 'value', '?')}="


def _path(node: ast.AST, aliases: Mapping[str, str]) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_path(node.value, aliases)}.{node.attr}"
    if isinstance(node, ast.Subscript):
        return f"{_path(node.value, aliases)}[]"
    if isinstance(node, ast.Call):
        return f"{_path(node.func, aliases)}()"
    return aliases.get(node.id, node.id) if isinstance(node, ast.Name) else "?"
