"""Reduces a library's functions to the code that computes: no decorators, docstrings, annotations or foreign paths."""

import ast
import builtins
import contextlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch

from kernelkiln.tasks.capture import nested
from kernelkiln.tasks.capture.folding import Folder, blocks
from kernelkiln.tasks.capture.functions import (
    NoSource,
    ParsedCode,
    class_definition,
    function_definition,
    global_names,
    origin_of,
    package_of,
    unwrapped,
)
from kernelkiln.tasks.capture.observation import Coverage, assigned_attributes

LEFT_OUT = 'raise NotImplementedError("make_task left out this path, which its examples did not take.")'
# These change how code is run and not what it computes, or are written anew from the kind of a class's member.
DROPPED_DECORATORS = re.compile(r"torch\.(compile|jit|fx|_dynamo)|(static|class)method$|(\w+\.)?(cached_)?property$")


class Simplifier:
    """Gives the definitions to copy. With `keeps_decorators`, a library's decorators stay and are imported.

    `modules` are those whose attributes are fixed, so that tests of them can be decided.
    """

    def __init__(
        self, coverage: Coverage, modules: Sequence[torch.nn.Module], packages: set[str], keeps_decorators: bool
    ) -> None:
        self.coverage, self.keeps_decorators = coverage, keeps_decorators
        self.library_decorators: list[object] = []
        """The library's decorators that wrapped the functions so far."""
        self._modules, self._packages = modules, packages
        self._assigned = {name for code in coverage.codes for name in assigned_attributes(code)}
        self._done: dict[tuple[object, type | None], ParsedCode] = {}

    def is_copied(self, value: object) -> bool:
        """Whether a function's source goes into the task. A library that knows nothing of torch is imported."""
        if not inspect.isfunction(function := unwrapped(value)) or (origin := origin_of(function)) == "standard":
            return False
        if any(value is decorator for decorator in self.library_decorators):
            return False
        knows_torch = "torch" in function.__globals__ or "torch" in function.__code__.co_names
        return origin == "user" or knows_torch or package_of(function) in self._packages

    def function(self, value: Any, owner: type | None = None) -> ParsedCode:
        """Simplifies a function or a method of `owner`, or else its wrapper if that ran other code in its place."""
        layers = _layers(value)
        ran = [layer for layer in layers if layer.__code__ in self.coverage.codes and origin_of(layer) == "library"]
        function = ran[-1] if ran and layers[-1].__code__ not in self.coverage.codes else layers[-1]
        if (function, owner) in self._done:
            return self._done[function, owner]
        definition, is_library = function_definition(function), origin_of(function) == "library"
        tree = definition.tree
        assert isinstance(tree, ast.FunctionDef)
        decorators = tree.decorator_list if function is layers[-1] and function is not value else []
        wrappers = {layer.__code__.co_qualname.partition(".")[0] for layer in layers[:-1]}
        tree.decorator_list = [node for node in decorators if self._keeps(node, definition, wrappers)]
        for dropped in (node for node in decorators if node not in tree.decorator_list):
            _accept_old_keyword(tree, dropped)
        _Stripper(definition, is_library).visit(tree)
        instances = [module for module in self._modules if owner and isinstance(module, owner)]
        variable = self._assigned | assigned_attributes(function.__code__)
        Folder(definition, instances, variable, self.is_copied, prunes=is_library).fold()
        self._done[function, owner] = definition
        if is_library:
            self._leave_out_foreign_paths(definition)
        return definition

    def whole_class(self, kind: type) -> ParsedCode:
        definition = class_definition(kind)
        _Stripper(definition, is_library=False).visit(definition.tree)
        Folder(definition, [], self._assigned, self.is_copied, prunes=False).fold()
        return definition

    def _keeps(self, decorator: ast.expr, definition: ParsedCode, wrappers: set[str]) -> bool:
        """`wrappers` name the decorators that wrapped the function. Any other only registered or documented it."""
        if DROPPED_DECORATORS.match(text := ast.unparse(decorator)):
            return False
        path = text.partition("(")[0].split(".")
        if origin_of(found := definition.scope.get(path[0])) != "library":
            return True
        if path[-1] not in wrappers:
            return False
        self.library_decorators.append(found)
        return self.keeps_decorators

    def _leave_out_foreign_paths(self, definition: ParsedCode) -> None:
        """Puts an error in place of each block that never ran and that would need more than torch."""
        ran, names = self.coverage.lines[definition.file], global_names(definition.tree)
        for holder, field, block in blocks(definition.tree):
            nodes = [node for statement in block for node in ast.walk(statement)]
            if any(isinstance(node, ast.stmt) and getattr(node, "lineno", 0) in ran for node in nodes):
                continue
            used = {node.id for node in nodes if isinstance(node, ast.Name)} & names
            imported = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
            imported += [node.module or "." for node in nodes if isinstance(node, ast.ImportFrom)]
            is_foreign = any(name.partition(".")[0] not in ("torch", *sys.stdlib_module_names) for name in imported)
            if is_foreign or not all(self._needs_only_torch(name, definition) for name in used):
                (error,) = ast.parse(LEFT_OUT).body
                error.lineno = 0
                setattr(holder, field, [error])

    def _needs_only_torch(self, name: str, definition: ParsedCode) -> bool:
        if name not in definition.scope:
            return hasattr(builtins, name)
        if self.is_copied(value := definition.scope[name]):
            with contextlib.suppress(NoSource):
                return ast.unparse(self.function(value).tree.body[0]) != ast.unparse(ast.parse(LEFT_OUT))
            return False
        if isinstance(value, ModuleType) or inspect.isclass(value) or inspect.isroutine(value):
            return origin_of(value) == "standard" or any(value in type(module).__mro__ for module in self._modules)
        return is_data(value)


def _layers(value: Any) -> list[Any]:
    """Lists a function's wrappers from the outside in, and then the function."""
    inner, layers = unwrapped(value), []
    while value is not inner and hasattr(value, "__wrapped__"):
        layers += [value] if inspect.isfunction(value) else []
        value = value.__wrapped__
    return [*layers, inner]


def is_data(value: object) -> bool:
    if isinstance(value, list | tuple | set | frozenset | dict):
        return all(map(is_data, value.items() if isinstance(value, dict) else value))
    return type(value) in (*nested.NUMBERS_AND_TEXT, *nested.TORCH_CONSTANTS)


def _accept_old_keyword(tree: ast.FunctionDef, decorator: ast.expr) -> None:
    """Keeps the effect of a decorator that renames a keyword. Without it, `**kwargs` would swallow the old name."""
    strings = (node.value for node in ast.walk(decorator) if isinstance(node, ast.Constant))
    names = [text for text in strings if isinstance(text, str) and text.isidentifier()]
    own = {argument.arg for argument in (*tree.args.args, *tree.args.kwonlyargs)}
    if len(names) == 2 and names[0] not in own and names[1] in own:
        old, new = names
        tree.args.kwonlyargs.append(ast.arg(old))
        tree.args.kw_defaults.append(ast.Constant(None))
        (statement,) = ast.parse(f"{new} = {new} if {old} is None else {old}").body
        statement.lineno = 0
        tree.body.insert(1 if ast.get_docstring(tree) else 0, statement)


class _Stripper(ast.NodeTransformer):
    """Removes annotations and a library's docstrings, and binds the names that a function imports for itself."""

    def __init__(self, definition: ParsedCode, is_library: bool) -> None:
        self._definition, self._is_library = definition, is_library

    def _kept(self, annotation: ast.expr | None) -> ast.expr | None:
        if not annotation or self._is_library:
            return None
        names = {node.id for node in ast.walk(annotation) if isinstance(node, ast.Name)}
        known = self._definition.scope
        is_plain = all(
            origin_of(known[name]) == "standard" if name in known else name in dir(builtins) for name in names
        )
        return annotation if is_plain else None

    def visit_arg(self, node: ast.arg) -> ast.arg:
        node.annotation = self._kept(node.annotation)
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = self._kept(node.returns)
        return self.generic_visit(node)

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if self._is_library and isinstance(node.value, ast.Constant) else self.generic_visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST | None:
        if self._kept(node.annotation):
            return node
        if node in self._definition.tree.body and isinstance(self._definition.tree, ast.ClassDef):
            node.annotation = ast.Name("object", ast.Load())  # a dataclass's field needs one
            return node
        return node.value and ast.copy_location(ast.Assign([node.target], node.value), node)

    def visit_Import(self, node: ast.Import) -> ast.AST | None:
        modules = [sys.modules.get(alias.name) for alias in node.names]
        if not any(module and origin_of(module) == "user" for module in modules):
            return node
        for alias in node.names:
            name = alias.name if alias.asname else alias.name.partition(".")[0]
            self._definition.scope[alias.asname or name] = importlib.import_module(name)
        return None

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST | None:
        with contextlib.suppress(ImportError, ValueError):
            name = "." * node.level + (node.module or "")
            node.module, node.level = importlib.util.resolve_name(name, self._definition.scope.get("__package__")), 0
        module = sys.modules.get(node.module or "")
        if not module or origin_of(module) == "standard" or any(alias.name not in dir(module) for alias in node.names):
            return node
        self._definition.scope |= {alias.asname or alias.name: getattr(module, alias.name) for alias in node.names}
        return None
