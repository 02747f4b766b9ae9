"""Finds a function's source and the values that its names refer to, and says whose code it is."""

import ast
import contextlib
import copy
import dataclasses
import dis
import functools
import inspect
import linecache
import site
import symtable
import sys
import sysconfig
import textwrap
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, Literal

import torch

Origin = Literal["standard", "library", "user"]
"""`standard` is torch and Python's own library, and `library` is any other installed package."""


class NoSource(Exception):
    """A value cannot be written as self-contained source."""


def module_name(value: object) -> str:
    if isinstance(value, ModuleType):
        return value.__name__
    if inspect.isfunction(value) and not hasattr(value, "__wrapped__"):
        return str(value.__globals__.get("__name__"))
    return str(getattr(value, "__module__", None) or type(value).__module__)


def package_of(value: object) -> str:
    return module_name(value).partition(".")[0]


def origin_of(value: object) -> Origin:
    return _origin(module_name(value), getattr(sys.modules.get(module_name(value)), "__file__", None))


@functools.cache
def _origin(name: str, file: str | None) -> Origin:
    package = name.partition(".")[0]
    if package == "torch":
        return "standard"
    if file and any(map(Path(file).is_relative_to, (*site.getsitepackages(), site.getusersitepackages()))):
        return "user" if name == "__main__" else "library"
    is_pythons = not file or Path(file).is_relative_to(sysconfig.get_path("stdlib"))
    return "standard" if package in sys.stdlib_module_names and is_pythons else "user"


def unwrapped(value: Any) -> Any:
    """Gives the function under decorators, also where a library's has made a module of it."""
    if isinstance(value, torch.nn.Module):
        forward = type(value).forward
        if inspect.isfunction(forward) and forward.__code__.co_argcount == 1 and origin_of(forward) == "library":
            closure = [scope_of(forward).get(name) for name in forward.__code__.co_freevars]
            inner = list(filter(inspect.isfunction, closure))
            if len(inner) == 1 and not hasattr(forward, "__wrapped__") and not value.state_dict():
                return inspect.unwrap(inner[0])
        return value
    return inspect.unwrap(value) if callable(value) and not inspect.isclass(value) else value


def scope_of(function: Any) -> dict[str, Any]:
    """Gives the globals that a function's code reads, and its closure."""
    scope = {name: function.__globals__[name] for name in _read(function.__code__) if name in function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the cell is still empty
            scope[name] = cell.cell_contents
    scope.pop("__class__", None)
    return scope


def _read(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _read(inner)


def global_names(tree: ast.stmt) -> set[str]:
    """Names what a definition reads from outside itself."""

    def names(table: symtable.SymbolTable) -> Iterator[str]:
        yield from (found.get_name() for found in table.get_symbols() if found.is_global() and found.is_referenced())
        for inner in table.get_children():
            yield from names(inner)

    try:
        return set(names(symtable.symtable(ast.unparse(ast.fix_missing_locations(tree)), "", "exec"))) - {"__class__"}
    except SyntaxError:
        raise NoSource(f"the source of {getattr(tree, 'name', '')} does not stand alone") from None


@dataclass
class ParsedCode:
    """A function's or a class's syntax tree, with the values that its names have."""

    tree: ast.FunctionDef | ast.ClassDef
    scope: dict[str, Any]
    module: str
    file: str
    text: str
    """As it was written, with its comments."""

    def bind(self, value: object, wanted: str) -> ast.Name:
        """Gives a name by which the definition can refer to a further value."""
        taken = {node.id for node in ast.walk(self.tree) if isinstance(node, ast.Name) and type(node.ctx) is ast.Store}
        taken |= {node.arg for node in ast.walk(self.tree) if isinstance(node, ast.arg)}
        name = wanted if wanted.isidentifier() else "function"
        while name in taken or self.scope.get(name, value) is not value:
            name += "_"
        self.scope[name] = value
        return ast.Name(name, ast.Load())

    def source(self, tree: ast.stmt) -> str:
        """Writes a changed copy of the tree, as the original text if it does not differ."""
        with contextlib.suppress(SyntaxError, ValueError):
            if ast.dump(ast.parse(self.text)) == ast.dump(ast.Module([tree], [])):
                return self.text
        return ast.unparse(ast.fix_missing_locations(tree))


def function_definition(function: Any) -> ParsedCode:
    code = function.__code__
    lines = linecache.getlines(code.co_filename, function.__globals__)
    found = [node for node in _definitions("".join(lines)) if _is_source_of(node, code)]
    if not found:
        raise NoSource(f"Python has no source for {function.__name__}")
    node = copy.deepcopy(found[-1])  # of lambdas within each other, this is the innermost
    if isinstance(node, ast.Lambda):
        body = ast.copy_location(ast.Return(node.body), node.body)
        template: Any = ast.parse("def function(): pass").body[0]
        template.args, template.body = node.args, [body]
        tree, text = template, ""
    else:
        tree, text = node, textwrap.dedent("".join(lines[code.co_firstlineno - 1 : node.end_lineno])).rstrip()
    scope = function.__globals__ | scope_of(function)
    definition = ParsedCode(tree, scope, module_name(function), code.co_filename, text)
    _bind_defaults(definition, tree.args, function)
    return definition


def _bind_defaults(definition: ParsedCode, arguments: ast.arguments, function: Any) -> None:
    """Gives defaults their real values, where they name something that has since changed or gone out of scope."""

    def default(node: ast.expr, name: str, value: object) -> ast.expr:
        is_other = isinstance(node, ast.Name) and definition.scope.get(node.id, node) is not value
        return definition.bind(value, f"default_{name}") if is_other else node

    named = [*arguments.posonlyargs, *arguments.args][-len(arguments.defaults) :]
    given = zip(arguments.defaults, named, function.__defaults__ or (), strict=False)
    arguments.defaults[:] = [default(node, argument.arg, value) for node, argument, value in given]
    for index, (node, argument) in enumerate(zip(arguments.kw_defaults, arguments.kwonlyargs, strict=True)):
        arguments.kw_defaults[index] = node and default(node, argument.arg, function.__kwdefaults__[argument.arg])


@functools.lru_cache(maxsize=32)
def _definitions(source: str) -> list[ast.FunctionDef | ast.Lambda]:
    with contextlib.suppress(SyntaxError), warnings.catch_warnings(action="ignore"):
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef | ast.Lambda)]
    return []


def _is_source_of(node: ast.FunctionDef | ast.Lambda, code: CodeType) -> bool:
    if isinstance(node, ast.FunctionDef):
        first = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
        return (node.name, first) == (code.co_name, code.co_firstlineno)
    if (code.co_name, code.co_firstlineno) != ("<lambda>", node.lineno):
        return False
    start, end = (node.body.lineno, node.body.col_offset), (node.body.end_lineno or 0, node.body.end_col_offset or 0)
    places = [(line or 0, column or 0) for line, _, column, last in code.co_positions() if last]
    return all(start <= place <= end for place in places)


def class_definition(kind: type) -> ParsedCode:
    """Gives a whole class. A notebook keeps no source for classes, so there a dataclass is written from its fields."""
    scope = dict(getattr(sys.modules.get(kind.__module__), "__dict__", {}))
    scope |= {base.__name__: base for base in kind.__bases__ if base.__name__ not in scope} | {kind.__name__: kind}
    members = [unwrapped(getattr(member, "fget", member)) for member in vars(kind).values()]
    methods = [member for member in members if inspect.isfunction(member) and member.__module__ == kind.__module__]
    for method in methods:
        scope |= scope_of(method)
    try:
        text = textwrap.dedent(inspect.getsource(kind)).rstrip()
        (tree,) = ast.parse(text).body
    except (OSError, TypeError, SyntaxError, ValueError):
        if not dataclasses.is_dataclass(kind) or any(not method.__name__.startswith("__") for method in methods):
            raise NoSource(f"Python has no source for {kind.__name__}") from None
        fields = "".join(f"\n    {field.name}: object = None" for field in dataclasses.fields(kind))
        text, scope = f"@dataclasses.dataclass\nclass {kind.__name__}:{fields}", {"dataclasses": dataclasses}
        (tree,) = ast.parse(text).body
    if not isinstance(tree, ast.ClassDef):
        raise NoSource(f"Python has no source for {kind.__name__}")
    return ParsedCode(tree, scope, kind.__module__, "", text)
