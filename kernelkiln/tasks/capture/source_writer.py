"""Writes Python values as source, with the imports, constants, functions and classes that they depend on."""

import ast
import contextlib
import dataclasses
import enum
import functools
import inspect
import linecache
import site
import symtable
import sys
import sysconfig
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from kernelkiln.tasks.capture import tensors

TORCH_NAMESPACES = (torch.nn.functional, torch, torch.nn, torch.linalg, torch.special, torch.fft)


class NoSource(Exception):
    """A value cannot be written as self-contained source."""


class SourceWriter:
    """Writes values as expressions, and collects what those need. `str()` gives the collected top of the file."""

    def __init__(self) -> None:
        self._imports, self._blocks = {"import torch"}, list[str]()
        self._bound: dict[str, object] = {"torch": torch}

    def __str__(self) -> str:
        return "\n\n\n".join(["\n".join(sorted(self._imports)), *self._blocks])

    def add(self, block: str) -> None:
        if block not in self._blocks:
            self._blocks.append(block)

    def expression(self, value: Any) -> str:
        if isinstance(value, enum.Enum):
            return f"{self.expression(type(value))}.{value.name}"
        if value is None or type(value) in (bool, int, float, str, torch.dtype, torch.memory_format, torch.layout):
            return tensors.number(value) if type(value) is float else repr(value)
        if type(value) in (list, tuple, torch.Size):
            items = ", ".join(map(self.expression, value))
            return f"[{items}]" if type(value) is list else f"({items},)" if len(value) == 1 else f"({items})"
        if type(value) is dict:
            return "{" + ", ".join(": ".join(map(self.expression, item)) for item in value.items()) + "}"
        if isinstance(value, torch.device):
            return "torch.empty(0).device"  # the default device when the task runs
        if type(value) is torch.Tensor:
            return tensors.exact(value, {}, "A tensor that the code refers to")
        if isinstance(value, functools.partial):
            return self._call(functools.partial, (value.func, *value.args), value.keywords)
        if isinstance(value, SimpleNamespace):
            return self._call(SimpleNamespace, (), vars(value))
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
            return self._call(type(value), (), fields)
        return self._name_of(value)

    def _call(self, function: object, positional: tuple[object, ...], named: dict[str, object]) -> str:
        given = [*map(self.expression, positional), *(f"{key}={self.expression(item)}" for key, item in named.items())]
        return f"{self.expression(function)}({', '.join(given)})"

    def _name_of(self, value: Any) -> str:
        name = getattr(value, "__name__", "")
        for namespace in (*TORCH_NAMESPACES, sys.modules.get(getattr(value, "__module__", None) or "")):
            if namespace and _is_installed(namespace) and getattr(namespace, name, None) is value:
                if namespace not in TORCH_NAMESPACES:
                    self._imports.add(f"import {namespace.__name__}")
                return f"{namespace.__name__}.{name}"
        if not (inspect.isfunction(value) or inspect.isclass(value)):
            raise NoSource(f"a {type(value).__name__} cannot be written as source")
        if name == "<lambda>":
            return f"({self._with_dependencies(_lambda_source(value), value)})"
        if self._claim(name, value):
            try:
                source = textwrap.dedent(inspect.getsource(value))
            except (OSError, TypeError):
                raise NoSource(f"Python has no source for {name}") from None
            self.add(self._with_dependencies(source.rstrip(), value))
        return name

    def _with_dependencies(self, source: str, owner: Any) -> str:
        scope = _scope_of(owner)
        try:
            needed = set(_global_names(symtable.symtable(source, "", "exec")))
        except SyntaxError:
            raise NoSource(f"the source of {owner.__name__} does not stand alone") from None
        for node in ast.walk(ast.parse(source)):
            for imported in _imported_by(node):
                if not (module := sys.modules.get(imported)) or not _is_installed(module):
                    raise NoSource(f"it imports {imported}, which is not an installed package")
        for name in sorted(needed & scope.keys() - {"__name__"}):
            self._bind(name, scope[name])
        return source

    def _bind(self, name: str, value: Any) -> None:
        if isinstance(value, ModuleType):
            if not _is_installed(value):
                raise NoSource(f"it uses {value.__name__}, which is not an installed package")
            if self._claim(name, value):
                self._imports.add(f"import {value.__name__}" + (f" as {name}" if name != value.__name__ else ""))
        elif self._bound.get(name, self) is not value:
            text = self.expression(value)
            if text != name and self._claim(name, value):
                self.add(f"{name} = {text}")

    def _claim(self, name: str, value: object) -> bool:
        """Reserves a top-level name for a value. Gives False if the name has that value already."""
        if name in self._bound and self._bound[name] is not value:
            raise NoSource(f"two things are named {name}")
        is_new = name not in self._bound
        self._bound[name] = value
        return is_new


def _is_installed(module: ModuleType) -> bool:
    if module.__name__ == "__main__":
        return False
    file = getattr(module, "__file__", None)
    roots = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
    return not file or module.__name__.partition(".")[0] == "torch" or any(map(Path(file).is_relative_to, roots))


def _imported_by(node: ast.AST) -> list[str]:
    if isinstance(node, ast.ImportFrom):
        return ["." * node.level + (node.module or "")]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def _global_names(table: symtable.SymbolTable) -> Iterator[str]:
    yield from (found.get_name() for found in table.get_symbols() if found.is_global() and found.is_referenced())
    for inner in table.get_children():
        yield from _global_names(inner)


def _scope_of(owner: Any) -> dict[str, object]:
    """Gives the names that a function's or a class's code can see. A class has no closure, but its methods do."""
    members = vars(owner).values() if inspect.isclass(owner) else [owner]
    scope = dict(getattr(sys.modules.get(owner.__module__), "__dict__", {}))
    scope |= {base.__name__: base for base in getattr(owner, "__bases__", ()) if base.__name__ not in scope}
    for function in filter(inspect.isfunction, map(inspect.unwrap, filter(callable, members))):
        scope |= function.__globals__ if function.__module__ == owner.__module__ else {}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # the cell is still empty
                scope[name] = cell.cell_contents
    return scope


def _lambda_source(function: Any) -> str:
    code = function.__code__
    with contextlib.suppress(SyntaxError):
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
        found = [node for node in ast.walk(tree) if isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno]
        if len(found) == 1:
            return ast.unparse(found[0])
    raise NoSource("Python has no source for the lambda, or its line has several")
