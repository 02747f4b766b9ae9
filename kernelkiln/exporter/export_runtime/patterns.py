"""Matches a caller's nested value against a verified one, and builds such values, in Python that Dynamo can trace.

A caller's objects match by the name of their class and by their entries, since the task may hold a copy of the class.
"""

import ast
import enum
import inspect
from collections.abc import Mapping
from typing import Any

import torch

from kernelkiln.runtime.call_structure import (
    LEAF,
    Location,
    Node,
    Resolver,
    build,
    child_of,
    children_of,
)
from kernelkiln.runtime.torch_compat import pytree_definition

CPU = torch.device("cpu")
BUILTIN_CONTAINERS = ("list", "tuple", "dict")
# An older Dynamo cannot list an object's attributes. It can only ask for those that it or its class is known to have.
TRACES_VARS = torch.__version__ >= "2.13"


class Pattern:
    """A node of a call's structure, with its classes and constants looked up."""

    def __init__(self, node: Node, resolve: Resolver) -> None:
        node = _opened(node)
        self.kind: str = node.kind
        self.keys, self.children = list(node.keys), [Pattern(child, resolve) for child in node.children]
        self.has_only_leaves = all(child == LEAF for child in node.children)
        parts = zip(self.keys, self.children, node.children, strict=True)
        self._with_leaves = [(key, child) for key, child, inner in parts if inner.leaf_names("")]
        self.value: Any = None
        """A constant, or the class of a container or an object."""
        self.location: Location | None = None
        """Where a result lies among the arguments, if it is one of them."""
        if node.kind in ("literal", "named"):
            self.value = build(node, iter(()), CPU, resolve)
        elif node.text:
            self.value = resolve(node.text)
        self._is_nan = node.text == "float('nan')"
        self.name = getattr(self.value, "__name__", "")
        if node.kind == "container":
            self.kind = "mapping" if issubclass(self.value, dict) else "sequence"
            self.fields = getattr(self.value, "_fields", None)
            self.context = build(node.context, iter(()), CPU, resolve) if node.context else None
            self.unflatten = pytree_definition(self.value).unflatten_fn
        elif node.kind == "object":
            self.slots = list(map(str, children_of(_with_all_slots(self.value), self.name)[0]))
            self.attributes = sorted(set(self.keys) - set(self.slots))
            self.known_names = sorted({*self.attributes, *(name for name in dir(self.value) if name[:2] != "__")})

    def matches(self, value: Any, leaves: list[Any], others: list[Any]) -> bool:
        """Appends the value's leaves to `leaves`, and its devices and the objects that hold them to `others`."""
        kind = self.kind
        if kind == "leaf":
            leaves.append(value)
            return True
        if kind == "literal":
            return type(value) is type(self.value) and (value != value if self._is_nan else value == self.value)
        if kind == "named":
            return value is self.value or _has_the_name_of(value, self.value)
        if kind == "device":
            others.append(value)
            return isinstance(value, torch.device)
        if (entries := self._entries(value)) is None:
            return False
        if self.name not in BUILTIN_CONTAINERS:
            others.append(value)
        if self.has_only_leaves:
            leaves.extend(entries)
            return True
        # Only a branch makes Dynamo guard a comparison of symbolic numbers, so `all` and `in` will not do.
        for child, entry in zip(self.children, entries, strict=True):  # noqa: SIM110
            if not child.matches(entry, leaves, others):
                return False
        return True

    def _entries(self, value: Any) -> list[Any] | None:
        if type(value).__name__ != self.name and not (self.name == "tuple" and isinstance(value, torch.Size)):
            return None
        if self.kind == "mapping":
            return list(value.values()) if isinstance(value, dict) and list(value.keys()) == self.keys else None
        if self.kind == "sequence":
            if self.fields is not None and getattr(value, "_fields", None) != self.fields:
                return None
            return list(value) if hasattr(value, "__len__") and len(value) == len(self.keys) else None
        if not self._has_the_attributes(value):
            return None
        if self.slots and [slot for slot in self.slots if hasattr(value, slot) != (slot in self.keys)]:
            return None
        return [getattr(value, str(key)) for key in self.keys]

    def _has_the_attributes(self, value: Any) -> bool:
        if not hasattr(value, "__dict__"):
            return not self.attributes
        if TRACES_VARS or not torch.compiler.is_dynamo_compiling():
            return sorted(list(vars(value))) == self.attributes  # noqa: C414 (Dynamo guards the keys only for `list`)
        return [name for name in self.known_names if name in value.__dict__] == self.attributes

    def gather(self, value: Any, leaves: list[Any]) -> None:
        """Appends the leaves of a launcher's result, which may be a tuple for a list, or a dict for an object."""
        if self.kind == "leaf":
            leaves.append(value)
        for key, child in self._with_leaves:
            child.gather(child_of(value, key), leaves)

    def build(self, leaves: list[Any], device: torch.device, classes: Mapping[str, Any], given: Any = None) -> Any:
        """Makes the value, with leaves from the end of `leaves`. A class in `classes` replaces the task's own."""
        kind = self.kind
        if kind == "leaf":
            return leaves.pop()
        if kind in ("literal", "named"):
            return self.value
        if kind == "device":
            return device
        if self.has_only_leaves:
            entries = [leaves.pop() for _ in self.keys]
        else:
            entries = [child.build(leaves, device, classes, given) for child in self.children]
        if self.location is not None:
            return value_at(given, self.location)
        made = classes.get(self.name, self.value)
        if kind == "object":
            result = object.__new__(made) if made.__new__ is object.__new__ else made()
            for key, entry in zip(self.keys, entries, strict=True):
                object.__setattr__(result, str(key), entry)
            return result
        if self.name == "dict":
            return dict(zip(self.keys, entries, strict=True))
        if self.fields is not None:
            return made(*entries)
        return made(entries) if issubclass(made, list | tuple) else self.unflatten(entries, self.context)


def _opened(node: Node) -> Node:
    """Turns a literal list, tuple or dict into a container, so that its items' types are compared and it is copied."""
    value = ast.literal_eval(node.text) if node.kind == "literal" and node.text[0] in "[({" else None
    if not isinstance(value, list | tuple | dict):
        return node
    items = value if isinstance(value, dict) else dict(enumerate(value))
    children = tuple(Node("literal", repr(item)) for item in items.values())
    return Node("container", f"builtins:{type(value).__name__}", tuple(items), children)


def _with_all_slots(kind: Any) -> Any:
    made = kind.__new__(kind)
    for base in kind.__mro__:
        for name, member in vars(base).items():
            if inspect.ismemberdescriptor(member) and name[:2] != "__":
                member.__set__(made, None)
    return made


def _has_the_name_of(value: Any, verified: Any) -> bool:
    """Compares classes and members of enums by name. A function matches only itself, since it is nothing but code."""
    if isinstance(verified, enum.Enum):
        same_class = type(value).__name__ == type(verified).__name__
        return (
            isinstance(value, enum.Enum) and same_class and (value.name, value.value) == (verified.name, verified.value)
        )
    return isinstance(value, type) and isinstance(verified, type) and value.__name__ == verified.__name__


def value_at(value: Any, location: Location) -> Any:
    for key in location:
        value = value[key] if isinstance(value, dict) or isinstance(key, int) else getattr(value, key)
    return value
