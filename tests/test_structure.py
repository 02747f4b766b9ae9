"""Rules for the package as a whole, checked on its source without importing it."""

import ast
import re
from collections import defaultdict
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "kernelkiln"
# Tasks, seed kernels and the prompts' examples are read as text, in the form that users write.
DATA = re.compile(r"tasks/(builtin|template|tile_seeds)/|prompts/\w*examples?/")
COMPAT = "runtime/torch_compat.py"
MAY_USE_PRIVATE_NAMES = {
    COMPAT,
    # A one-file export has no copy of the runtime.
    "exporter/templates/model_new.py.j2",
    "exporter/templates/one_file_runtime.py.j2",
}
# These belong to named tuples, os, sys and Ray.
NOT_TORCHS = {"_asdict", "_replace", "_make", "_fields", "_exit", "_getframe", "_private"}
PRIVATE = re.compile(r"_(?!_|kiln)\w+")
PRIVATE_PATH = re.compile(r"\btorch(\.\w+)*[.:]_(?!_)\w+")


def sources(pattern):
    found = {file.relative_to(PACKAGE).as_posix(): file for file in sorted(PACKAGE.rglob(pattern))}
    return {name: file.read_text(encoding="utf-8") for name, file in found.items() if not DATA.match(name)}


MODULES = {name: ast.parse(text) for name, text in sources("*.py").items()}


def is_self(node):
    return ast.unparse(node) in ("self", "cls", "super()")


def names_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


KNOWN_AS_TORCHS = set(filter(PRIVATE.fullmatch, names_in(MODULES[COMPAT])))


def private_names(tree):
    """A value's type is not known here, so a private attribute counts as torch's unless the same file defines it."""
    attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    own = NOT_TORCHS | {node.attr for node in attributes if is_self(node.value)} - KNOWN_AS_TORCHS
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value, name) if PRIVATE.fullmatch(name) and not is_self(value) and name not in own:
                yield name
            case ast.Attribute(ast.Call(ast.Name("super")), name) if name in KNOWN_AS_TORCHS:
                yield name
            case ast.Constant(str(text)) if text in KNOWN_AS_TORCHS or PRIVATE_PATH.search(text):
                yield text
            case ast.Import(aliases):
                yield from filter(PRIVATE_PATH.match, (alias.name for alias in aliases))
            case ast.ImportFrom(module, aliases):
                yield from filter(PRIVATE_PATH.match, (f"{module}.{alias.name}" for alias in aliases))


def test_only_one_module_uses_torchs_private_names():
    found = {name: list(private_names(tree)) for name, tree in MODULES.items()}
    found |= {name: [use[0] for use in PRIVATE_PATH.finditer(text)] for name, text in sources("*.j2").items()}
    assert {name: uses for name, uses in found.items() if uses and name not in MAY_USE_PRIVATE_NAMES} == {}


@pytest.mark.parametrize(
    "source",
    [
        "torch._C.DispatchKey",
        "weight._version",
        "super()._apply(convert)",
        "getattr(module, '_modules')",
        "resolve_name('torch.utils._device')",
        "import torch._dynamo",
        "from torch.utils import _pytree",
        "from torch._decomp import decomposition_table",
    ],
)
def test_each_way_to_use_a_private_name_is_found(source):
    assert list(private_names(ast.parse(source)))


def test_no_class_name_is_defined_twice():
    files = defaultdict(list)
    for name, tree in MODULES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                files[node.name.lstrip("_")].append(name)
    assert {name: found for name, found in files.items() if len(found) > 1} == {}


def test_every_module_has_a_docstring():
    assert [name for name, tree in MODULES.items() if not ast.get_docstring(tree)] == []
