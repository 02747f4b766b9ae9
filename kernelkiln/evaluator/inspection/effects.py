"""Finds what a call does besides returning values: its writes, aliases, assignments and dropout masks."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from kernelkiln.evaluator.faults import Fault
from kernelkiln.records import OWN_WEIGHT, Alias
from kernelkiln.runtime.call_structure import (
    LEAF,
    Assignment,
    CallStructure,
    Key,
    Location,
    Node,
    StructureError,
    children_of,
    describe_value,
)
from kernelkiln.runtime.dropout import DropoutMode
from kernelkiln.runtime.module_tensors import named_tensors
from kernelkiln.runtime.strides import clone_with_strides
from kernelkiln.runtime.torch_compat import TorchDispatchMode, named_arguments, tree_leaves, written_arguments

# Batch norm's operators update these in training, and their schemas do not say so.
RUNNING_STATISTICS = ("running_mean", "running_var")


def is_strided(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


def separated(values: Sequence[Any]) -> list[Any]:
    """Gives each input memory of its own, as it has in the judge, so that a write or a view counts for it alone."""
    seen, found = set[torch.UntypedStorage](), list(values)
    for place, value in enumerate(values):
        if is_strided(value):
            if value.untyped_storage() in seen:
                found[place] = clone_with_strides(value.detach()).requires_grad_(value.requires_grad)
            seen.add(value.untyped_storage())
    return found


class WriteTracker(TorchDispatchMode):
    """Finds the tensors that a call writes, by schema and storage, so that writes through views and `.data` count."""

    def __init__(self, model: torch.nn.Module, inputs: Mapping[str, object]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._model, self._written = model, weakref.WeakSet[torch.UntypedStorage]()
        self._inputs = {name: value for name, value in inputs.items() if isinstance(value, torch.Tensor)}
        self._held = named_tensors(model)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        arguments, names = named_arguments(func, args, kwargs), written_arguments(func)
        if arguments.get("training") or arguments.get("use_input_stats"):
            names += RUNNING_STATISTICS
        if torch.Tag.inplace_view not in func.tags:  # such as unsqueeze_, which changes no value
            self._written |= {
                leaf.untyped_storage() for leaf in tree_leaves(list(map(arguments.get, names))) if is_strided(leaf)
            }
        return func(*args, **(kwargs or {}))

    def tensors(self) -> dict[str, torch.Tensor]:
        """Returns the written tensors after the call: inputs by their names, then the module's as `self.NAME`."""
        found = {name: tensor for name, tensor in self._inputs.items() if self._was_written(tensor)}
        registered = dict(self._model.named_parameters()) | dict(self._model.named_buffers())
        stored, seen = self._model.state_dict().keys(), set[int]()
        for name, before in self._held.items():
            after = registered.get(name, before)
            if (after.shape, after.dtype) != (before.shape, before.dtype):
                if name in stored:
                    raise Fault("bad_task", f"forward changes the shape or dtype of self.{name}. Give it a fixed size.")
            elif id(before) not in seen and (after is not before or self._was_written(before)):
                found[OWN_WEIGHT + name] = before
            seen.add(id(before))
        return found

    def elsewhere(self, outputs: Sequence[torch.Tensor]) -> set[torch.UntypedStorage]:
        """Returns the written storages that outlive the call, and are no input's, output's or the module's."""
        known = (*self._inputs.values(), *outputs, *self._held.values(), *named_tensors(self._model).values())
        return set(self._written) - {tensor.untyped_storage() for tensor in known if is_strided(tensor)}

    def _was_written(self, tensor: torch.Tensor) -> bool:
        return is_strided(tensor) and tensor.untyped_storage() in self._written


def find_aliases(outputs: Sequence[torch.Tensor], given: Mapping[str, object]) -> dict[int, Alias]:
    """Finds the outputs that are views of the `given` tensors. Of several in one storage, the nearest is taken."""
    aliases = {}
    tensors = {name: value for name, value in given.items() if isinstance(value, torch.Tensor) and is_strided(value)}
    for place, output in enumerate(outputs):
        distances = {
            name: _start(output) - _start(tensor)
            for name, tensor in tensors.items()
            if is_strided(output) and output.numel() and tensor.untyped_storage() is output.untyped_storage()
        }
        if before := [name for name, distance in distances.items() if distance >= 0]:
            name = min(before, key=distances.__getitem__)
            aliases[place] = Alias(of=name, strides=output.stride(), offset=distances[name] // output.dtype.itemsize)
    return aliases


def _start(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.dtype.itemsize


class AssignmentTracker:
    """Finds what a call stores in its arguments, by comparing each container's entries before and after."""

    def __init__(self, structure: CallStructure, arguments: Mapping[str, Any]) -> None:
        self._arguments, self._objects = arguments, set[Location]()
        self._before: dict[Location, dict[Key, Any]] = {}
        for name, node in zip(structure.names, structure.arguments, strict=True):
            self._note(node, arguments[name], (name,))

    def _note(self, node: Node, value: Any, location: Location) -> None:
        """A literal list or dict has no nodes inside, and a call may still assign to it."""
        if node.kind in ("container", "object") or type(value) in (list, tuple, dict):
            with contextlib.suppress(StructureError):  # a literal may have keys of any type
                self._before[location] = children_of(value, "")[0]
            self._objects |= {location} if node.kind == "object" else set()
            nodes = dict(zip(node.keys, node.children, strict=True))
            for key, item in self._before.get(location, {}).items():
                self._note(nodes.get(key, LEAF), item, (*location, key))

    def assignments(self, leaves: list[Any]) -> tuple[Assignment, ...]:
        """Describes the assignments after the call, and appends their tensors to `leaves`."""
        found = (self._changes(value, (name,), name, leaves) for name, value in self._arguments.items())
        return tuple(assignment for changes in found for assignment in changes)

    def _changes(self, value: Any, location: Location, name: str, leaves: list[Any]) -> Iterator[Assignment]:
        if (before := self._before.get(location)) is None:
            return
        after, is_object = children_of(value, name)[0], location in self._objects
        if before.keys() - after.keys():
            raise StructureError(f"{name} loses an entry during the call, which is not supported.")
        for key, item in after.items():
            path = f"{name}.{key}" if is_object else f"{name}[{key!r}]"
            if key in before and item is before[key]:
                yield from self._changes(item, (*location, key), path, leaves)
            else:
                yield Assignment((*location, key), path, describe_value(item, path, leaves))


class DropoutRecorder(DropoutMode):
    """Lists a call's dropouts, and computes no mask, whose integer arithmetic would count among the task's costs."""

    def keep(self, like: torch.Tensor, p: float, draw: int) -> torch.Tensor:
        return like.new_ones(like.shape, dtype=torch.bool)
