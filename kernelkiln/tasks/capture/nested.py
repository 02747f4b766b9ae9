"""Walks and rebuilds nested arguments and results, as `runtime/call_structure.py` takes them apart."""

import enum
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from kernelkiln.runtime.call_structure import MAX_DEPTH, StructureError, children_of
from kernelkiln.runtime.torch_compat import pytree_definition

NUMBERS_AND_TEXT = (type(None), bool, int, float, complex, str, bytes)
TORCH_CONSTANTS = (torch.dtype, torch.memory_format, torch.layout)

Location = tuple[str, ...]
"""An argument's name, then each step into it as Python: `("cache", ".layers", "[0]", ".keys")`."""


class Verbatim(str):
    """Source that is already written."""

    def __repr__(self) -> str:
        return str(self)


def is_leaf(value: object) -> bool:
    kinds = (*NUMBERS_AND_TEXT, *TORCH_CONSTANTS, torch.Tensor, torch.device, torch.Size, enum.Enum, set)
    return isinstance(value, kinds) or inspect.isclass(value) or inspect.isroutine(value)


def _children(value: object, location: Location) -> tuple[list[tuple[Any, Location, Any]], Any]:
    if len(location) > MAX_DEPTH:
        raise StructureError(f"{location[0]} holds itself, or is nested too deeply.")
    items, context = children_of(value, "".join(location))
    steps = {key: f"[{key!r}]" if isinstance(key, int) or isinstance(value, dict) else f".{key}" for key in items}
    return [(key, (*location, steps[key]), item) for key, item in items.items()], context


def _walk(value: object, location: Location) -> Iterator[tuple[Location, Any]]:
    if is_leaf(value):
        yield location, value
    else:
        for _, inner, item in _children(value, location)[0]:
            yield from _walk(item, inner)


def leaves(named: dict[str, Any]) -> dict[Location, Any]:
    """Gives every tensor and constant in these values. Raises StructureError for what a call cannot take."""
    return {location: leaf for name, value in named.items() for location, leaf in _walk(value, (name,))}


def tensors_in(named: dict[str, Any]) -> dict[Location, torch.Tensor]:
    return {location: leaf for location, leaf in leaves(named).items() if isinstance(leaf, torch.Tensor)}


def classes_in(value: object) -> Iterator[type]:
    """Yields the class of each container and object within a value."""
    if not is_leaf(value):
        yield type(value)
        for _, _, item in _children(value, ("",))[0]:
            yield from classes_in(item)


def rebuilt(named: dict[str, Any], replace: Callable[[Location, Any], Any]) -> dict[str, Any]:
    """Copies these values and all that they nest, with `replace` applied to each leaf."""

    def copied(value: Any, location: Location) -> Any:
        if is_leaf(value):
            return replace(location, value)
        children, context = _children(value, location)
        items = {key: copied(item, inner) for key, inner, item in children}
        is_container = isinstance(value, list | tuple | dict) or not any(isinstance(key, str) for key in items)
        if is_container and (definition := pytree_definition(type(value))):
            return definition.unflatten_fn(list(items.values()), context)
        made = value.__class__.__new__(value.__class__)
        for key, item in items.items():
            object.__setattr__(made, key, item)  # a dataclass may be frozen
        return made

    return {name: copied(value, (name,)) for name, value in named.items()}


def replaced(named: dict[str, Any], new: Mapping[Location, Any]) -> dict[str, Any]:
    return rebuilt(named, lambda location, leaf: new.get(location, leaf))
