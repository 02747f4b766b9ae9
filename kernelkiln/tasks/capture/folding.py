"""Replaces what a function looks up in registries, and the tests of settings that cannot change, by their values."""

import ast
import builtins
import contextlib
import inspect
import logging
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from types import ModuleType
from typing import Any

import torch

from kernelkiln.tasks.capture.functions import ParsedCode, global_names, origin_of, package_of, unwrapped

# A larger number may be a size that the task's constructor takes, so no test of it is decided here.
MAX_FOLDED_NUMBER = 7
PURE_BUILTINS = ("hasattr", "getattr", "isinstance", "callable")


class _Unknown(Exception):
    """An expression's value may differ between calls."""


class Folder(ast.NodeTransformer):
    """Folds one definition. `instances` are all that its `self` can be, and `variable` the attributes that change.

    Only with `prunes` does it remove branches. It never decides one by an argument, a size or the module's mode.
    """

    def __init__(
        self,
        definition: ParsedCode,
        instances: Sequence[object],
        variable: Collection[str],
        is_copied: Callable[[object], bool],
        prunes: bool,
    ) -> None:
        self._definition, self._instances, self._variable = definition, instances, {"training", *variable}
        self._is_copied, self._prunes = is_copied, prunes
        nodes = list(ast.walk(definition.tree))
        declared = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
        self._globals = global_names(definition.tree) - declared
        self._stores = Counter(node.id for node in nodes if isinstance(node, ast.Name) and type(node.ctx) is ast.Store)
        self._stores.update(node.arg for node in nodes if isinstance(node, ast.arg))
        self._flags: dict[str, bool] = {}

    def fold(self) -> None:
        self.visit(tree := self._definition.tree)
        read = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and type(node.ctx) is ast.Load}
        unread = {f"{name} = {value}" for name, value in self._flags.items() if name not in read}
        for holder, field, block in list(blocks(tree)):
            kept = [node for node in block if not (isinstance(node, ast.Assign) and ast.unparse(node) in unread)]
            ends = [at for at, node in enumerate(kept) if self._prunes and isinstance(node, ast.Return | ast.Raise)]
            kept = kept[: ends[0] + 1] if ends else kept
            needs_one = field == "body" or (field == "finalbody" and not getattr(holder, "handlers", True))
            setattr(holder, field, kept or ([ast.copy_location(ast.Pass(), holder)] if needs_one else []))

    def _value(self, node: ast.expr) -> Any:
        """Gives the value that an expression has for every instance, or raises _Unknown."""
        try:
            first, *others = (self._evaluate(node, instance) for instance in self._instances or [None])
        except Exception:
            raise _Unknown from None
        if not all(
            other is first or (_is_setting(other) and _is_setting(first) and other == first) for other in others
        ):
            raise _Unknown
        return first

    def _evaluate(self, node: ast.expr, instance: object) -> Any:
        def value(inner: ast.expr) -> Any:
            return self._evaluate(inner, instance)

        match node:
            case ast.Constant():
                return node.value
            case ast.Name("self") if self._instances and self._stores["self"] == 1:
                return instance
            case ast.Name(name) if name in self._flags:
                return self._flags[name]
            case ast.Name(name) if name in self._globals:
                return self._definition.scope[name] if name in self._definition.scope else getattr(builtins, name)
            case ast.Tuple(items) | ast.List(items):
                return tuple(map(value, items))
            case ast.Attribute(base, name):
                return getattr(self._fixed(value(base), name), name)
            case ast.Subscript(table, key) if _is_table(found := value(table)):
                return found[value(key)]
            case ast.Call(ast.Name(name), arguments, []) if name in PURE_BUILTINS:
                given = list(map(value, arguments))
                if name.endswith("attr"):
                    self._fixed(*given[:2])
                return value(node.func)(*given)
            case ast.Call(ast.Attribute(table, name), arguments, []) if name[:3] == "get" and _is_table(value(table)):
                return getattr(value(table), name)(*map(value, arguments))
            case ast.Call(function, [], []) if _reports_a_setting(found := value(function)):
                return found()
            case ast.Compare(left, [ast.Is() | ast.IsNot() as operator], [right]):
                return (value(left) is value(right)) == isinstance(operator, ast.Is)
            case ast.Compare(left, operators, rest) if all(_is_setting(value(part)) for part in (left, *rest)):
                first, *others = (ast.Constant(value(part)) for part in (left, *rest))
                test = ast.Expression(ast.Compare(first, operators, list(others)))
                return eval(compile(ast.fix_missing_locations(test), "", "eval"))
        raise _Unknown

    def _fixed(self, owner: object, name: str) -> object:
        """Gives `owner` back if that attribute of it is the same in every call."""
        is_torchs = isinstance(owner, torch.Tensor) or (isinstance(owner, ModuleType) and package_of(owner) == "torch")
        is_computed = isinstance(owner, torch.nn.Module) and isinstance(getattr(type(owner), name, None), property)
        if is_torchs or is_computed or name in self._variable:
            raise _Unknown
        return owner

    def _test(self, node: ast.expr) -> ast.expr:
        """Simplifies an expression of which only the truth matters."""
        if not self._prunes:
            return node
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            node.operand = inner = self._test(node.operand)
            return ast.Constant(not inner.value) if isinstance(inner, ast.Constant) else node
        if isinstance(node, ast.BoolOp):
            decisive, kept = isinstance(node.op, ast.Or), list[ast.expr]()
            for part in map(self._test, node.values):
                if not isinstance(part, ast.Constant):
                    kept.append(part)
                elif part.value == decisive:
                    return part if all(map(_is_pure, kept)) else ast.BoolOp(node.op, [*kept, part])
            return ast.BoolOp(node.op, kept) if len(kept) > 1 else kept[0] if kept else ast.Constant(not decisive)
        with contextlib.suppress(_Unknown):
            if _is_setting(value := self._value(node)):
                return ast.Constant(bool(value))
        return node

    def visit_If(self, node: ast.If) -> Any:
        node.test = self._test(node.test)
        if isinstance(node.test, ast.Constant) and self._prunes:
            holder = ast.Module(node.body if node.test.value else node.orelse, [])
            self.generic_visit(holder)
            return holder.body
        self.generic_visit(node)
        return None if not (node.body or node.orelse) and _is_pure(node.test) else node

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        node.test = self._test(node.test)
        if isinstance(node.test, ast.Constant):
            return self.visit(node.body if node.test.value else node.orelse)
        return self.generic_visit(node)

    def visit_Assign(self, node: ast.Assign) -> Any:
        match node:
            case ast.Assign([ast.Name(name)], ast.Compare()) if self._stores[name] == 1:
                node.value = self._test(node.value)
                if isinstance(node.value, ast.Constant):
                    self._flags[name] = bool(node.value.value)
        return self.generic_visit(node)

    def visit_Expr(self, node: ast.Expr) -> Any:
        """Removes logging."""
        with contextlib.suppress(_Unknown):
            if isinstance(node.value, ast.Call):
                called = self._value(node.value.func)
                if isinstance(getattr(called, "__self__", None), logging.Logger) or called is warnings.warn:
                    return None
        return self.generic_visit(node)

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        """Names directly what is reached through a module of the user's, and a library's copied functions."""
        with contextlib.suppress(_Unknown):
            if isinstance(node.ctx, ast.Load) and isinstance(owner := self._value(node.value), ModuleType):
                value = self._value(node)
                if not isinstance(value, ModuleType) and (origin_of(owner) == "user" or self._is_copied(value)):
                    return self._definition.bind(value, node.attr)
        return self.generic_visit(node)

    def _looked_up(self, node: ast.Call | ast.Subscript) -> Any:
        with contextlib.suppress(_Unknown):
            is_method = inspect.ismethod(value := self._value(node))
            if (inspect.isroutine(value) or inspect.isclass(value)) and not is_method:
                return self._definition.bind(value, value.__name__)
            if isinstance(node, ast.Call) and not node.args and self._prunes and type(value) is bool:
                return ast.Constant(value)
        return self.generic_visit(node)

    visit_Call = visit_Subscript = _looked_up


def blocks(tree: ast.AST) -> Iterable[tuple[ast.AST, str, list[ast.stmt]]]:
    """Yields each list of statements with the node and the field that hold it, inner ones first."""
    for node in reversed(list(ast.walk(tree))):
        for field in ("body", "orelse", "finalbody"):
            if isinstance(block := getattr(node, field, None), list):
                yield node, field, block


def _is_setting(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_setting, value))
    return value is None or type(value) in (bool, str) or (type(value) is int and abs(value) <= MAX_FOLDED_NUMBER)


def _is_table(value: object) -> bool:
    return hasattr(value, "keys") and hasattr(value, "__getitem__") and not isinstance(value, torch.nn.Module | type)


def _reports_a_setting(function: object) -> bool:
    """Whether this is a library's test, such as `is_fast_norm`, that asks torch nothing about the call or the GPU."""
    inner = unwrapped(function)
    if not inspect.isfunction(inner) or origin_of(inner) != "library":
        return False
    return inner.__name__.lstrip("_").startswith(("is_", "has_", "use_")) and "torch" not in inner.__code__.co_names


def _is_pure(node: ast.expr) -> bool:
    called = (inner.func for inner in ast.walk(node) if isinstance(inner, ast.Call))
    names = {getattr(function, "id", None) or getattr(function, "attr", None) for function in called}
    return names <= {*PURE_BUILTINS, "get", "len"} and not any(type(inner) is ast.NamedExpr for inner in ast.walk(node))
