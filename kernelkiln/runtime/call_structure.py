"""Describes how a call's arguments and results are nested, so that all other code handles flat lists of leaves.

Containers are taken apart and rebuilt by torch's pytrees. Dataclasses and other objects, such as a KV cache, go by
their attributes, and are never registered with torch, since that would change the user's process.
"""

import ast
import contextlib
import copy
import enum
import inspect
import json
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import torch

from .torch_compat import pytree_definition

# Deeper than this, a value most likely holds itself.
MAX_DEPTH = 32

Key = str | int
Location = tuple[Key, ...]
"""An argument's name, then the keys, indices and attributes that lead to a value inside it."""
Resolver = Callable[[str], Any]
"""Finds a class, a function or a dtype by its name, as `pkgutil.resolve_name` takes it."""


class StructureError(ValueError):
    """A value cannot be described, or does not have the structure that was described."""


class Node(NamedTuple):
    """One value. A `leaf` is an entry of the flat list, and all else is fixed by the structure."""

    kind: Literal["leaf", "literal", "named", "device", "container", "object"]
    text: str = ""
    """The `repr` of a literal or a torch.Size, or the name of a named constant or of the value's class."""
    keys: tuple[Key, ...] = ()
    children: tuple["Node", ...] = ()
    context: "Node | None" = None
    """What torch's pytrees need to rebuild a container, such as a dict's keys."""

    def step(self, key: Key) -> str:
        """Writes the Python that reaches a child."""
        return f".{key}" if self.kind == "object" else f"[{key!r}]"

    def leaf_names(self, name: str) -> list[str]:
        pairs = zip(self.keys, self.children, strict=True)
        inner = [found for key, child in pairs for found in child.leaf_names(name + self.step(key))]
        return [name] if self.kind == "leaf" else inner


LEAF = Node("leaf")


def describe_value(value: Any, name: str, leaves: list[Any], depth: int = 0) -> Node:
    """Describes a value, and appends its tensors to `leaves`. `name` is for messages."""
    if isinstance(value, torch.Tensor):
        leaves.append(value)
        return LEAF
    if depth > MAX_DEPTH:
        raise StructureError(f"{name.partition('[')[0].partition('.')[0]} holds itself, or is nested too deeply.")
    if constant := _constant(value, name):
        return constant
    items, context = children_of(value, name)
    node = Node("container" if _is_container(value) else "object", _import_name(type(value), name), tuple(items))
    children = tuple(describe_value(item, name + node.step(key), leaves, depth + 1) for key, item in items.items())
    fixed = describe_value(context, name, [], depth + 1) if node.kind == "container" else None
    return node._replace(children=children, context=fixed)


def is_literal(value: object) -> bool:
    """Whether `repr` writes the value as a Python literal of the same type."""
    if type(value) in (list, tuple, dict, set):
        parts: Any = value
        if not all(map(is_literal, [*parts, *parts.values()] if type(value) is dict else parts)):
            return False
    elif type(value) not in (type(None), bool, int, float, complex, str, bytes):
        return False
    with contextlib.suppress(ValueError):  # inf and nan are no literals
        return bool(ast.literal_eval(repr(value)) == value)
    return False


def _constant(value: Any, name: str) -> Node | None:
    with contextlib.suppress(RecursionError):
        if is_literal(value):
            return Node("literal", repr(value))
    if type(value) is float:
        return Node("literal", f"float({repr(value)!r})")
    if type(value) is torch.Size:
        return Node("literal", repr(value))
    if isinstance(value, torch.device):
        return Node("device")
    if isinstance(value, torch.dtype | torch.memory_format | torch.layout):
        return Node("named", str(value).replace(".", ":"))
    if isinstance(value, enum.Enum):
        return Node("named", f"{_import_name(type(value), name)}.{value.name}")
    return Node("named", _import_name(value, name)) if inspect.isclass(value) or inspect.isroutine(value) else None


def _import_name(value: Any, name: str) -> str:
    inside = value.__name__ if inspect.isbuiltin(value) else value.__qualname__
    if "<" in inside or inspect.ismethod(value):
        raise StructureError(f"{name} needs {inside}, which must be defined at the top level of a file.")
    return f"{value.__module__}:{inside}"


def _is_container(value: object) -> bool:
    """A class that is registered with torch and has attributes counts as an object, so that assignments to it show."""
    has_attributes = hasattr(value, "__dict__") or bool(_slots(value))
    return bool(pytree_definition(type(value))) and (isinstance(value, list | tuple | dict) or not has_attributes)


def _slots(value: object) -> list[str]:
    members = (found for kind in type(value).__mro__ for found in vars(kind).values())
    return [found.__name__ for found in members if inspect.ismemberdescriptor(found) and found.__name__[:2] != "__"]


def children_of(value: Any, name: str) -> tuple[dict[Key, Any], Any]:
    """Gives a container's items and its pytree context, or an object's attributes."""
    if _is_container(value):
        items, context = pytree_definition(type(value)).flatten_fn(value)
        keys = list(value) if isinstance(value, dict) else range(len(items))
        if not all(type(key) in (str, int) for key in keys):
            raise StructureError(f"{name} has a key that is neither a string nor an integer.")
        return dict(zip(keys, items, strict=True)), context
    is_plain = (
        inspect.getattr_static(type(value), "__new__") is vars(object)["__new__"] or type(value) is SimpleNamespace
    )
    has_attributes = hasattr(value, "__dict__") or hasattr(value, "__slots__")
    if isinstance(value, torch.nn.Module):
        remedy = "Make it an attribute of the model, or pass its tensors"
        raise StructureError(f"{name} is a {type(value).__name__}, and a call can take no nn.Module. {remedy}.")
    if not (is_plain and has_attributes):
        kind = f"{type(value).__module__.partition('.')[0]}.{type(value).__name__}".removeprefix("builtins.")
        kinds = "tensors and constants, alone or in lists, tuples, dicts, dataclasses and other plain objects"
        raise StructureError(f"{name} is a {kind}. A call can take and return {kinds}.")
    slots = {slot: getattr(value, slot) for slot in _slots(value) if hasattr(value, slot)}
    return {**getattr(value, "__dict__", {}), **slots}, None


def build(node: Node, leaves: Iterator[Any], device: torch.device, resolve: Resolver = pkgutil.resolve_name) -> Any:
    """Makes the value that a node describes, with the next of `leaves` at each leaf."""
    if node.kind == "leaf":
        leaf = next(leaves)
        return copy.deepcopy(leaf) if type(leaf) in (list, dict) else leaf  # the call may assign to a literal
    if node.kind == "literal":
        return _literal(node.text)
    if node.kind == "device":
        return device
    named, children = resolve(node.text), [build(child, leaves, device, resolve) for child in node.children]
    if node.kind == "named":
        return named
    if node.context:
        return pytree_definition(named).unflatten_fn(children, build(node.context, leaves, device, resolve))
    made = named.__new__(named)
    for key, child in zip(node.keys, children, strict=True):
        object.__setattr__(made, str(key), child)  # a dataclass may be frozen
    return made


def _literal(text: str) -> Any:
    if text.startswith("torch.Size("):
        return torch.Size(ast.literal_eval(text.removeprefix("torch.Size")))
    return float(text[7:-2]) if text.startswith("float(") else ast.literal_eval(text)


def child_of(value: Any, key: Key) -> Any:
    return value[key] if isinstance(value, Mapping) or isinstance(key, int) else getattr(value, key)


def gather(node: Node, value: Any, name: str, leaves: list[Any]) -> None:
    """Appends a result's leaves. A list will do for a tuple and a dict for an object, if it has the same entries."""
    if node.kind == "leaf":
        leaves.append(value)
    elif node.kind == "literal":
        found = _constant(value, name)
        if not (found and found.kind == "literal" and _as_tuple(found.text) == _as_tuple(node.text)):
            shown = found.text if found else f"a {type(value).__name__}"
            raise StructureError(f"{name} is {shown}, and the reference gives {node.text}.")
    elif node.kind in ("container", "object"):
        is_sequence = node.kind == "container" and node.keys == tuple(range(len(node.keys)))
        if is_sequence and (isinstance(value, torch.Tensor) or not hasattr(value, "__len__")):
            raise StructureError(f"{name} is a {type(value).__name__}, and the reference gives {len(node.keys)} items.")
        if isinstance(value, Mapping | list | tuple) and len(value) > len(node.keys):
            raise StructureError(f"{name} has {len(value)} items, and the reference gives {len(node.keys)}.")
        for key, child in zip(node.keys, node.children, strict=True):
            gather(child, _part(value, (key,), name + node.step(key)), name + node.step(key), leaves)


def _as_tuple(text: str) -> str:
    """Writes a literal list or torch.Size as a tuple, since one will do for another in a result."""
    value = _literal(text)
    return repr(tuple(value)) if isinstance(value, list | tuple) else text


def _part(value: Any, location: Location, name: str) -> Any:
    try:
        for key in location:
            value = child_of(value, key)
    except (LookupError, AttributeError, TypeError):
        raise StructureError(f"{name} is missing.") from None
    return value


class Assignment(NamedTuple):
    """A value that the call stores in one of its arguments, as `cache.keys = torch.cat(...)` does."""

    location: Location
    name: str
    value: Node


class CallStructure(NamedTuple):
    """The nesting of one call. Its inputs are the leaves of `arguments`, in order: tensors, and whole arguments that
    are literals. Its outputs are the tensors of `returns`, then those of `assignments`.
    """

    names: tuple[str, ...]
    arguments: tuple[Node, ...]
    positional: int
    """How many arguments go by position. The rest go by name."""
    returns: Node = LEAF
    assignments: tuple[Assignment, ...] = ()

    @property
    def input_names(self) -> list[str]:
        return [leaf for name, node in zip(self.names, self.arguments, strict=True) for leaf in node.leaf_names(name)]

    @property
    def output_names(self) -> list[str]:
        assigned = (leaf for stored in self.assignments for leaf in stored.value.leaf_names(stored.name))
        return [*self.returns.leaf_names("output"), *assigned]

    def build_arguments(
        self, inputs: Sequence[Any], device: torch.device, resolve: Resolver = pkgutil.resolve_name
    ) -> dict[str, Any]:
        leaves = iter(inputs)
        pairs = zip(self.names, self.arguments, strict=True)
        return {name: build(node, leaves, device, resolve) for name, node in pairs}

    def call(self, function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
        by_name = {name: arguments[name] for name in self.names[self.positional :]}
        return function(*[arguments[name] for name in self.names[: self.positional]], **by_name)

    def gather_outputs(self, returned: Any, arguments: Mapping[str, Any]) -> tuple[Any, ...]:
        """Lists a finished call's outputs. Raises StructureError if they are not nested as the reference's are."""
        leaves: list[Any] = []
        gather(self.returns, returned, "The result", leaves)
        for stored in self.assignments:
            gather(stored.value, _part(arguments, stored.location, stored.name), stored.name, leaves)
        return tuple(leaves)

    def flattened(
        self, function: Callable[..., Any], device: torch.device, resolve: Resolver = pkgutil.resolve_name
    ) -> Callable[..., Any]:
        """Gives a function from the flat inputs to a tuple of the outputs, or to the one tensor that is returned."""

        def flat(*inputs: Any) -> Any:
            arguments = self.build_arguments(inputs, device, resolve)
            returned = self.call(function, arguments)
            return returned if self.returns_tensor else self.gather_outputs(returned, arguments)

        return flat

    @property
    def returns_tensor(self) -> bool:
        return self.returns == LEAF and not self.assignments

    def to_json(self) -> str:
        return json.dumps(self, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> "CallStructure":
        names, arguments, positional, returns, assignments = json.loads(text)
        stored = tuple(Assignment(tuple(location), name, _node(value)) for location, name, value in assignments)
        return cls(tuple(names), tuple(map(_node, arguments)), positional, _node(returns), stored)


def _node(fields: list[Any]) -> Node:
    kind, text, keys, children, context = fields
    return Node(kind, text, tuple(keys), tuple(map(_node, children)), context and _node(context))
