"""Takes a call's nested arguments apart, and puts its results and assignments in place. Dynamo can trace both."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from kernelkiln.exporter.export_runtime.patterns import Pattern, value_at
from kernelkiln.exporter.export_runtime.spec import FormSpec
from kernelkiln.runtime.call_structure import (
    LEAF,
    CallStructure,
    Location,
    Node,
    Resolver,
    build,
)
from kernelkiln.runtime.gradients import as_outputs

MAX_SEARCH_DEPTH = 6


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
            pattern.gather(value_at(arguments[self._keys.index(str(location[0]))], location[1:]), outputs)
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
            holder, key, value = value_at(given, location[:-1]), location[-1], pattern.build(leaves, device, classes)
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
