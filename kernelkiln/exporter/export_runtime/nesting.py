"""Takes a caller's nested arguments apart, and builds nested results, in Python that Dynamo can trace.

A caller's objects match by the name of their class and by their entries, since the task may hold a copy of the class.
"""

import ast
import enum
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from kernelkiln.exporter.export_runtime.spec import FormSpec
from kernelkiln.runtime.call_structure import (
    LEAF,
    CallStructure,
    Location,
    Node,
    Resolver,
    build,
    child_of,
    children_of,
)
from kernelkiln.runtime.gradients import as_outputs
from kernelkiln.runtime.torch_compat import pytree_definition

CPU = torch.device("cpu")
BUILTIN_CONTAINERS = ("list", "tuple", "dict")
MAX_SEARCH_DEPTH = 6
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
            return _at(given, self.location)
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


def _at(value: Any, location: Location) -> Any:
    for key in location:
        value = value[key] if isinstance(value, dict) or isinstance(key, int) else getattr(value, key)
    return value


class Signature:
    """Names a call's arguments after `forward`'s parameters, however they were passed. `*args` get numbers."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        parameters = list(inspect.signature(forward).parameters.values())[1:]
        self._positional = [found.name for found in parameters if found.kind <= found.POSITIONAL_OR_KEYWORD]
        self.defaults = {found.name: found.default for found in parameters if found.default is not found.empty}

    def name_at(self, index: int) -> str:
        return self._positional[index] if index < len(self._positional) else f"*{index}"

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any] | None:
        """Gives None if an argument is passed twice."""
        names = self._positional if len(args) <= len(self._positional) else map(self.name_at, range(len(args)))
        given = dict(zip(names, args, strict=False))
        given.update(kwargs)
        return given if len(given) == len(args) + len(kwargs) else None


class Nesting:
    """Converts between one form of call and its flat inputs and outputs."""

    def __init__(
        self, form: FormSpec, signature: Signature, resolve: Resolver, container: Any, unchanged: Mapping[int, str]
    ) -> None:
        """`container` makes a flat call's result from its outputs. `unchanged` names the input that an output is."""
        self._is_flat, self._container, self._defaults = form.structure is None, container, signature.defaults
        flat = CallStructure(form.arguments, (LEAF,) * len(form.arguments), len(form.arguments))
        structure = self.structure = CallStructure.from_json(form.structure) if form.structure else flat
        self.positional, self._resolve = structure.positional, resolve
        self._keys = [*map(signature.name_at, range(self.positional)), *structure.names[self.positional :]]
        self._named = [(name, place) for place, name in enumerate(self._keys) if place >= self.positional]
        self._arguments = [Pattern(node, resolve) for node in structure.arguments]
        self._returns = Pattern(structure.returns, resolve)
        self._assignments = [
            (
                (self._keys[structure.names.index(str(stored.location[0]))], *stored.location[1:]),
                Pattern(stored.value, resolve),
            )
            for stored in structure.assignments
        ]
        self.leaves_of: dict[str, range] = {}
        """The indices of each argument's inputs."""
        start = 0
        for name, node in zip(structure.names, structure.arguments, strict=True):
            self.leaves_of[name] = range(start, start := start + len(node.leaf_names(name)))
        objects = [
            found
            for key, name, node in zip(self._keys, structure.names, structure.arguments, strict=True)
            for found in self._objects(node, (key,), name)
        ]
        _locate(self._returns, structure.returns, 0, objects, unchanged)

    def flatten(self, given: Mapping[str, Any], others: list[Any]) -> list[Any] | None:
        """Gives a call's inputs, or None if it is nested otherwise or has other constants."""
        leaves: list[Any] = []
        count = 0
        for name, pattern in zip(self._keys, self._arguments, strict=True):
            if name in given:
                value, count = given[name], count + 1
            elif name in self._defaults:
                value = self._defaults[name]
            else:
                return None
            if pattern.kind == "leaf":
                leaves.append(value)
            elif not pattern.matches(value, leaves, others):
                return None
        for name in given if count < len(given) else ():
            if name not in self._keys and not (name in self._defaults and _is_same(given[name], self._defaults[name])):
                return None
        return leaves

    def arguments(self, inputs: Sequence[Any], device: torch.device) -> list[Any]:
        """Nests the inputs in new containers, and in objects of the task's classes."""
        if self._is_flat:
            return list(inputs)
        leaves = list(reversed(inputs))
        return [leaves.pop() if part.kind == "leaf" else part.build(leaves, device, {}) for part in self._arguments]

    def split(self, arguments: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return tuple(arguments[: self.positional]), {name: arguments[place] for name, place in self._named}

    def outputs_of(
        self, function: Callable[..., Any], inputs: Sequence[Any], device: torch.device, is_verified: bool = False
    ) -> list[Any]:
        """Calls a `forward` on flat inputs. Unless the judge verified them, raises StructureError for other results."""
        if self._is_flat:
            return as_outputs(function(*inputs))
        arguments = self.arguments(inputs, device)
        args, kwargs = self.split(arguments)
        returned, outputs = function(*args, **kwargs), list[Any]()
        if not is_verified:
            return list(
                self.structure.gather_outputs(returned, dict(zip(self.structure.names, arguments, strict=True)))
            )
        self._returns.gather(returned, outputs)
        for location, pattern in self._assignments:
            pattern.gather(_at(arguments[self._keys.index(str(location[0]))], location[1:]), outputs)
        return outputs

    def returned(self, outputs: Sequence[Any], device: torch.device) -> Any:
        """Nests outputs, or their gradients, as a launcher's backward takes them."""
        if self._is_flat:
            return outputs[0] if self._container is None else tuple(outputs)
        return build(self.structure.returns, iter(outputs), device, self._resolve)

    def finish(self, outputs: Sequence[Any], given: Mapping[str, Any], others: Sequence[Any], device: Any) -> Any:
        """Makes the call's assignments to the caller's arguments, and gives its result."""
        if self._is_flat:
            return outputs[0] if self._container is None else self._container(outputs)
        if self._returns.kind in ("leaf", "literal") and not self._assignments:
            return outputs[0] if outputs else self._returns.value
        leaves, classes = list(reversed(outputs)), {type(other).__name__: type(other) for other in others}
        returned = self._returns.build(leaves, device, classes, given)
        for location, pattern in self._assignments:
            holder, key, value = _at(given, location[:-1]), location[-1], pattern.build(leaves, device, classes)
            if not (isinstance(holder, dict) or isinstance(key, int)):
                object.__setattr__(holder, key, value)
            elif isinstance(holder, dict) or key < len(holder):  # type: ignore[operator]
                holder[key] = value
            else:
                holder.append(value)
        return returned

    def _objects(self, node: Node, location: Location, name: str) -> list[tuple[Location, Node, list[str]]]:
        """Lists the objects in an argument, each with its node after the call and the names of its leaves."""
        after = _after(node, name, {stored.name: stored.value for stored in self.structure.assignments})
        found = [(location, after, node.leaf_names(name))] if node.kind == "object" and after else []
        for key, child in zip(node.keys, node.children, strict=True):
            found += self._objects(child, (*location, key), name + node.step(key))
        return found


def _after(node: Node, name: str, assigned: Mapping[str, Node]) -> Node | None:
    """Applies assignments of constants to a node. None if a tensor is assigned inside it, or one of its is replaced."""
    if name in assigned:
        return None if node.leaf_names("") or assigned[name].leaf_names("") else assigned[name]
    pairs = zip(node.keys, node.children, strict=True)
    children = [_after(child, name + node.step(key), assigned) for key, child in pairs]
    return None if None in children else node._replace(children=tuple(filter(None, children)))


def _locate(
    pattern: Pattern,
    node: Node,
    first: int,
    objects: Collection[tuple[Location, Node, list[str]]],
    unchanged: Mapping[int, str],
) -> None:
    """Marks the objects in a result that are arguments, which are not built anew. Its outputs start at `first`."""
    if node.kind == "object" and (count := len(node.leaf_names(""))):
        names = [unchanged.get(place) for place in range(first, first + count)]
        pattern.location = next((at for at, after, leaves in objects if (after, leaves) == (node, names)), None)
    for child, inner in zip(pattern.children, node.children, strict=False):
        _locate(child, inner, first, objects, unchanged)
        first += len(inner.leaf_names(""))


def _is_same(value: Any, default: Any) -> bool:
    if type(default) in (bool, int, float, str):
        return type(value) is type(default) and bool(value == default)
    return value is default


def tensors_in(value: Any, attributes: Sequence[str], depth: int = 0) -> list[torch.Tensor]:
    """Finds the tensors in arguments of any structure. Of an object, it looks only at these attributes."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    elif not isinstance(value, list | tuple):
        value = [getattr(value, name) for name in attributes if depth < MAX_SEARCH_DEPTH and hasattr(value, name)]
    return [tensor for item in value for tensor in tensors_in(item, attributes, depth + 1)]
