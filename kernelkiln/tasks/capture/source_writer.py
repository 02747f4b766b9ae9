"""Writes Python values as source, with the imports, constants, functions and classes that they depend on."""

import ast
import builtins
import copy
import dataclasses
import enum
import functools
import inspect
import keyword
import sys
import textwrap
from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from kernelkiln.runtime.call_structure import StructureError, children_of
from kernelkiln.tasks.capture import nested, tensors
from kernelkiln.tasks.capture.attribute_uses import AttributeUses
from kernelkiln.tasks.capture.functions import NoSource, ParsedCode, global_names, origin_of, package_of, unwrapped
from kernelkiln.tasks.capture.line_wrapping import wrapped
from kernelkiln.tasks.capture.simplifier import Simplifier, is_data
from kernelkiln.tasks.capture.weights import FixedTensors
from kernelkiln.tasks.source import REQUIRED_NAMES

TORCH_NAMESPACES = (torch.nn.functional, torch, torch.nn, torch.linalg, torch.special, torch.fft)
# A library overrides these for checkpointing or bookkeeping, so they are left out like its decorators.
WRAPPING_METHODS = ("__call__", "__setattr__", "__getattribute__", "__init_subclass__")
MEMBER_DECORATORS = {staticmethod: "staticmethod", classmethod: "classmethod", property: "property"}
HELPER_NAMES = ("restored", "assembled", "stored", "strided", "offsets")
RESTORED = '''\
def restored(kind, /, **attributes):
    """An object of that class, made without its constructor."""
    made = kind.__new__(kind)
    for name, value in attributes.items():
        object.__setattr__(made, name, value)
    return made'''


@dataclasses.dataclass
class ModuleClass:
    """A module's class as the task defines it. Its constructor is added later, unless it keeps its own."""

    name: str
    bases: list[str]
    members: list[str]

    def __str__(self) -> str:
        body = textwrap.indent("\n\n".join(self.members) or "pass", "    ")
        return f"class {self.name}({', '.join(self.bases)}):\n{body}"


class SourceWriter:
    """Writes values as expressions, and collects what those need.

    Of a module's class it copies the members that `wanted` names. `found` tells what the copied code refers to.
    """

    def __init__(
        self, simplifier: Simplifier, fixed: FixedTensors, wanted: AttributeUses, reserved: Collection[str]
    ) -> None:
        self.simplifier, self.fixed, self.wanted, self.found = simplifier, fixed, wanted, AttributeUses()
        self._imports, self._blocks = {"import torch"}, list[str | ModuleClass]()
        self.copied: set[str] = set()
        """The libraries whose code is copied."""
        self._classes: dict[type, ModuleClass] = {}
        self._names: dict[object, str] = {("import torch", "torch"): "torch"}
        self._taken = {"torch", *REQUIRED_NAMES, *HELPER_NAMES, *reserved}

    @property
    def imports(self) -> str:
        lines = self._imports | self.fixed.imports
        ordered = sorted(lines, key=lambda line: (line.startswith("from"), line))
        standard = [line for line in ordered if line.split()[1].partition(".")[0] in sys.stdlib_module_names]
        return "\n\n".join(filter(None, map("\n".join, (standard, [line for line in ordered if line not in standard]))))

    @property
    def blocks(self) -> list[str]:
        return [*self.fixed.blocks, *(wrapped(str(block)) for block in self._blocks)]

    def reserve(self, names: Iterable[str]) -> None:
        self._taken.update(names)

    def function_with_keywords(self, function: Any, names: Collection[str]) -> str:
        """Names a function that takes the globals of these names as keywords."""
        if not names:
            return self.expression(function)
        definition = self.simplifier.function(function)
        return self._define(function, definition, definition.tree.name, names)

    def add(self, block: str) -> None:
        if block not in self._blocks:
            self._blocks.append(block)

    def expression(self, value: Any) -> str:
        if isinstance(value, enum.Enum):
            return f"{self.expression(type(value))}.{value.name}"
        if type(value) in (*nested.NUMBERS_AND_TEXT, *nested.TORCH_CONSTANTS, nested.Verbatim, range, type(...)):
            return tensors.number(value) if type(value) is float else repr(value)
        if type(value) in (list, tuple, torch.Size):
            return sequence(list(map(self.expression, value)), type(value) is list)
        if type(value) in (set, frozenset):
            return f"{type(value).__name__}([{', '.join(sorted(map(self.expression, value)))}])"
        if type(value) in (dict, OrderedDict):
            text = "{" + ", ".join(": ".join(map(self.expression, item)) for item in value.items()) + "}"
            return text if type(value) is dict else f"{self.expression(OrderedDict)}({text})"
        if isinstance(value, torch.device):
            return "torch.empty(0).device"  # the default device when the task runs
        if type(value) is torch.Tensor and not value.requires_grad:
            return self.fixed.expression(value, "constant", {})
        if isinstance(value, functools.partial):
            return self.call(functools.partial, (value.func, *value.args), value.keywords)
        if inspect.ismethod(value):
            return f"{self.expression(value.__self__)}.{value.__name__}"
        if inspect.isclass(value) or inspect.isroutine(value) or inspect.isfunction(unwrapped(value)):
            return self._name_of(value)
        return self._object(value)

    def call(self, function: object, positional: Iterable[object], named: Mapping[str, object]) -> str:
        given = [*map(self.expression, positional), *keywords({key: self.expression(named[key]) for key in named})]
        return f"{self.expression(function)}({', '.join(given)})"

    def _object(self, value: Any) -> str:
        if isinstance(value, tuple) and hasattr(value, "_asdict"):
            return self.call(type(value), (), value._asdict())
        try:
            items = {str(key): item for key, item in children_of(value, "")[0].items()}
        except StructureError:
            raise NoSource(f"a {type(value).__name__} cannot be written as source") from None
        is_dataclass = bool(dataclasses.is_dataclass(value))
        fields = [found.name for found in dataclasses.fields(value) if found.init] if is_dataclass else None
        if isinstance(value, SimpleNamespace | dict) or (fields == list(items) and not hasattr(value, "__post_init__")):
            return self.call(type(value), (), items)
        self.add(RESTORED)
        given = keywords({name: self.expression(item) for name, item in items.items()})
        return f"restored({', '.join([self.expression(type(value)), *given])})"

    def _name_of(self, value: Any, wanted: str | None = None) -> str:
        """Names a function or a class, after copying or importing it."""
        if self.simplifier.is_copied(value):
            try:
                definition = self.simplifier.function(value)
            except NoSource:
                if origin_of(unwrapped(value)) == "user":
                    raise
            else:
                return self._define(unwrapped(value), definition, wanted or definition.tree.name)
        if inspect.isclass(value) and origin_of(value) != "standard" and issubclass(value, torch.nn.Module):
            return self.module_class(value).name
        if inspect.isclass(value) and origin_of(value) == "user":
            return self._define(value, self.simplifier.whole_class(value), value.__name__)
        name = getattr(value, "__name__", "")
        for home in (*TORCH_NAMESPACES, builtins, sys.modules.get(getattr(value, "__module__", None) or "")):
            if home and origin_of(home) != "user" and getattr(home, name, None) is value:
                if home is builtins or (home in TORCH_NAMESPACES and not wanted):
                    return name if home is builtins else f"{home.__name__}.{name}"
                return self._import(f"from {home.__name__} import {name}", name, wanted or name)
        if getattr(torch.Tensor, name, None) is value:
            return f"torch.Tensor.{name}"
        raise NoSource(f"{name or type(value).__name__} can be neither copied nor imported")

    def _claim(self, key: object, wanted: str) -> tuple[str, bool]:
        """Gives the top-level name of something, and whether it is new."""
        if is_new := key not in self._names:
            while wanted in self._taken:
                wanted += "_"
            self._taken.add(wanted)
            self._names[key] = wanted
        return self._names[key], is_new

    def _import(self, statement: str, own_name: str, wanted: str) -> str:
        name, _ = self._claim((statement, wanted), wanted)
        self._imports.add(statement if name == own_name else f"{statement} as {name}")
        return name

    def _define(self, value: object, definition: ParsedCode, wanted: str, further: Collection[str] = ()) -> str:
        name, is_new = self._claim(value, wanted)
        if is_new:
            self._blocks.append(self.source_of(definition, name, further))
        return name

    def source_of(self, definition: ParsedCode, name: str, further_keywords: Collection[str] = ()) -> str:
        """Writes a definition under a name, after all that it refers to. Further keywords replace globals."""
        tree = copy.deepcopy(definition.tree)
        tree.name = name
        if isinstance(tree, ast.FunctionDef):
            tree.args.kwonlyargs += map(ast.arg, further_keywords)
            tree.args.kw_defaults += [None] * len(further_keywords)
        self.found.add(tree)
        if (home := sys.modules.get(definition.module)) and origin_of(home) == "library":
            self.copied.add(package_of(home))
        needed = sorted(global_names(tree) & definition.scope.keys() - {"__name__", "__builtins__"})
        renamed = {own: self._bind(own, definition) for own in needed}
        for node in ast.walk(tree):
            if isinstance(node, ast.Name):
                node.id = renamed.get(node.id, node.id)
        return definition.source(tree)

    def _bind(self, name: str, definition: ParsedCode) -> str:
        value = definition.scope[name]
        if isinstance(value, ModuleType):
            if origin_of(value) == "user":
                raise NoSource(f"it uses {value.__name__}, which is not an installed package")
            self._imports |= _submodule_imports(value, name, definition.tree)
            package, _, last = value.__name__.rpartition(".")
            if package and name == last:
                return self._import(f"from {package} import {last}", last, name)
            return self._import(f"import {value.__name__}", value.__name__, name)
        home = sys.modules.get(definition.module)
        can_import = home and origin_of(home) == "library" and getattr(home, name, None) is value
        try:
            if inspect.isclass(value) or inspect.isfunction(unwrapped(value)) or inspect.isbuiltin(value):
                return self._name_of(value, name)
            if can_import and not is_data(value):
                raise NoSource
            is_typing = type(value).__module__ == "typing" and getattr(sys.modules["typing"], name, None) is value
            if is_typing:
                return self._import(f"from typing import {name}", name, name)
            text = self.expression(value)
        except NoSource:
            if can_import:
                return self._import(f"from {definition.module} import {name}", name, name)
            raise
        own, is_new = self._claim((name, text), name)
        self._blocks += [f"{own} = {text}"] if is_new else []
        return own

    def module_class(self, kind: type, name: str | None = None) -> ModuleClass:
        """Copies a module's class with the members that are used. A base that has none is left out."""
        if kind not in self._classes:
            own = name or self._claim(kind, kind.__name__)[0]
            self._classes[kind] = written = ModuleClass(own, [], [])
            written.bases += map(self._base_name, self._bases(kind))
            written.members += (self._member(kind, member, value) for member, value in self._members(kind).items())
            self._blocks.append(written)
        return self._classes[kind]

    def subclass(self, kind: type, name: str) -> ModuleClass:
        self._blocks.append(written := ModuleClass(name, [self.expression(kind)], []))
        return written

    def _base_name(self, base: type) -> str:
        return self.expression(base) if origin_of(base) == "standard" else self.module_class(base).name

    def _bases(self, kind: type) -> list[type]:
        def is_needed(base: type) -> bool:
            if origin_of(base) == "standard":
                return issubclass(base, torch.nn.Module)
            return bool(self._members(base)) or base.__name__ in self.wanted.names

        needed = list(filter(is_needed, kind.__mro__[1:]))
        return [base for base in needed if not any(other is not base and issubclass(other, base) for other in needed)]

    def _members(self, kind: type) -> dict[str, Any]:
        def is_used(name: str, value: object) -> bool:
            function = unwrapped(_function_of(value))
            if not inspect.isfunction(function):
                return not name.startswith("__") and self.wanted.has(name) and name != "training"
            if name == "forward":
                return function not in (unwrapped(vars(base).get(name)) for base in kind.__bases__)
            ran = function.__code__ in self.simplifier.coverage.codes
            if name.startswith("__"):
                is_wrapping = name in WRAPPING_METHODS and origin_of(kind) == "library"
                return ran and (self.simplifier.keeps_decorators or not is_wrapping)
            return self.wanted.has(name) and (ran or not hasattr(torch.Tensor, name) or self.wanted.of("self", name))

        return {name: value for name, value in vars(kind).items() if is_used(name, value)}

    def _member(self, kind: type, name: str, value: Any) -> str:
        if not self.simplifier.is_copied(function := _function_of(value)):
            return f"{name} = {self.expression(value)}"
        is_cached = isinstance(value, functools.cached_property)
        decorator = self.expression(type(value)) if is_cached else MEMBER_DECORATORS.get(type(value))
        definition = self.simplifier.function(function, None if isinstance(value, staticmethod) else kind)
        return (f"@{decorator}\n" if decorator else "") + self.source_of(definition, name)


def _function_of(member: Any) -> Any:
    if isinstance(member, functools.cached_property):
        return member.func
    return member.fget if isinstance(member, property) else getattr(member, "__func__", member)


def _submodule_imports(module: ModuleType, name: str, tree: ast.AST) -> set[str]:
    """Gives the imports that a use such as `scipy.special.erf` needs beyond that of its package."""
    paths = (ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    is_whole = name == module.__name__ and name not in ("torch", "os")
    return {f"import {path}" for path in paths if is_whole and path.startswith(f"{name}.") and path in sys.modules}


def sequence(items: list[str], is_list: bool = True) -> str:
    if is_list and len(items) > 2 and len(set(items)) == 1 and "(" in items[0]:
        return f"[{items[0]} for _ in range({len(items)})]"
    return f"[{', '.join(items)}]" if is_list else f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"


def keywords(texts: Mapping[str, str]) -> list[str]:
    if all(map(is_name, texts)):
        return [f"{name}={text}" for name, text in texts.items()]
    return ["**{" + ", ".join(f"{name!r}: {text}" for name, text in texts.items()) + "}"]


def is_name(text: str) -> bool:
    return text.isidentifier() and not keyword.iskeyword(text)
