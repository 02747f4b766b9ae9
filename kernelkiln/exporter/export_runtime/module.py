"""Defines the base class of an exported `Model`, which runs the kernel only while the module is as it was built.

A kernel sees only the arguments and the weights, so any other change to the module sends calls to the reference.
"""

import copy
import inspect
import operator
import types
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from kernelkiln.exporter.export_runtime import launchers
from kernelkiln.exporter.export_runtime.reference import constant_paths
from kernelkiln.exporter.export_runtime.structured_operation import NOT_RUN
from kernelkiln.runtime.module_tensors import named_tensors
from kernelkiln.runtime.torch_compat import (
    CHILDREN,
    HOOKS,
    PARAMETERS,
    WeightWatcher,
    constant_when_traced,
    write_count,
)

CHANGED = "a part of the module was changed, replaced or given a hook after it was built"
CONSTANT_CHANGED = "it holds a tensor outside its state_dict that does not follow from its constructor's arguments"
PLAIN_TYPES = (bool, int, float, str, type(None), torch.dtype)
TORCH_ATTRIBUTES = {*vars(torch.nn.Module())}
MAX_CONFIG_DEPTH = 3
EXPORT_ATTRIBUTES = {"forward", "_kiln"}


class ExportedModule(WeightWatcher):
    """Sends `forward` to the operation. It comes before the task's Model among the bases, which owns the weights."""

    _kiln: Any  # a FlatOperation, or a StructuredOperation if its spec has forms
    _kiln_weights: list[tuple[list[str], str]] = []

    def __init_subclass__(cls) -> None:
        """Gives `forward` the signature of the task's own, by which torch.export names the inputs."""
        super().__init_subclass__()
        if "_kiln" in vars(cls):
            base: Any = ExportedModule._kiln_structured if cls._kiln.spec.forms else ExportedModule.forward
            forward: Any = types.FunctionType(base.__code__, base.__globals__, "forward", None, base.__closure__)
            forward.__signature__ = inspect.signature(cls._kiln.task.Model.forward)
            cls.forward = forward  # type: ignore[method-assign]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        init = self._kiln.init_text(args, kwargs)  # first, since a constructor may change its config
        super().__init__(*args, **kwargs)
        spec, original = self._kiln.spec, self._kiln.task.Model
        parts = [ModuleSnapshot(name, part) for name, part in self.named_modules()]
        self._kiln_snapshots = [part for part in parts if spec.has_modes or not part.is_empty]
        self._kiln_mode = spec.training if spec.has_modes else None
        self._kiln_constants, self._kiln_compared = constant_paths(self, spec), list[object]((None, True))
        self._kiln_init, self._kiln_count = init, len(spec.inputs)
        parameters = inspect.signature(original.forward).parameters.values()
        self._kiln_defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self._kiln_unverified = None
        find = inspect.getattr_static
        overridden = (find(type(self), name) is not find(original, name) for name in class_names(original))
        if self._kiln_init is None or (*self.state_dict(), *spec.outside_state_dict) != spec.weights:
            self._kiln_unverified = "the kernel was not verified for these constructor arguments"
        elif any(overridden):
            self._kiln_unverified = "a subclass overrides a part of the module"
        else:
            self._kiln_weights = [(name.split(".")[:-1], name.split(".")[-1]) for name in spec.weights]
        has_parts = self._kiln_unverified or self._kiln_snapshots or self._kiln_constants or spec.weights
        self._kiln_bare_count = None if has_parts else self._kiln_count

    def forward(self, *inputs: Any, **named: Any) -> Any:
        if len(inputs) == self._kiln_bare_count and not named:  # each attribute of a module is slow to read
            returned = self._kiln.call(inputs, self._kiln_init)
            return super().forward(*inputs) if returned is None else returned
        reason, values = self._kiln_unverified, inputs
        if named or len(inputs) != self._kiln_count:
            values = self._kiln_by_position(inputs, named)
            reason = reason or (None if values else "the kernel was not verified for these arguments")
        for part in self._kiln_snapshots:
            reason = reason or part.change(self, self._kiln_mode)
        if self._kiln_constants and reason is None and self._kiln_constants_differ(id(self)):
            reason = CONSTANT_CHANGED
        if reason is None:
            if self._kiln_weights:
                values += self._kiln_tensors()
            returned = self._kiln.call(values, self._kiln_init)
            if returned is not None:
                return returned
        else:
            self._kiln.use_reference(reason)
        return super().forward(*inputs, **named)

    def _kiln_structured(self, *inputs: Any, **named: Any) -> Any:
        """The `forward` of a structured operation."""
        reason = self._kiln_unverified
        for part in self._kiln_snapshots:
            reason = reason or part.change(self, self._kiln_mode)
        if reason is None and not (self._kiln_constants and self._kiln_constants_differ(id(self))):
            returned = self._kiln.call(inputs, named, self._kiln_tensors(), self._kiln_init)
            if returned is not NOT_RUN:
                return returned
        else:
            self._kiln.use_reference(reason or CONSTANT_CHANGED)
        return super().forward(*inputs, **named)

    @constant_when_traced
    def _kiln_constants_differ(self, identity: int) -> bool:
        """Compares the constants with the verified ones, but only after a write or a swap.

        Passing the module's `identity` makes Dynamo keep the answer for this module alone.
        """
        held = named_tensors(self)
        constants = [held.get(path) for path in self._kiln_constants]
        if any(tensor is None or tensor.is_meta for tensor in constants):
            return True
        stamp = [(id(t), t.data_ptr(), 0 if t.is_inference() else write_count(t)) for t in constants if t is not None]
        if stamp != self._kiln_compared[0]:
            self._kiln_compared[:] = stamp, not _are_as_built(self, held, self._kiln_constants)
        return bool(self._kiln_compared[1])

    def _kiln_before_new_weights(self) -> None:
        """Drops the cached launchers, which would keep the old weights' memory alive."""
        launchers.weights_may_change()
        for weight in (*self.parameters(), *self.buffers()):
            self._kiln.forget(weight)

    def _kiln_by_position(self, inputs: tuple[Any, ...], named: Mapping[str, Any]) -> tuple[Any, ...]:
        """Orders the arguments as the judge passed them, or gives an empty tuple if they do not fit."""
        rest, given = self._kiln.spec.inputs[len(inputs) :], {**self._kiln_defaults, **named}
        if len(inputs) > self._kiln_count or any(name not in rest for name in named):
            return ()
        return (*inputs, *[given[name] for name in rest]) if all(name in given for name in rest) else ()

    def _kiln_tensors(self) -> tuple[Any, ...]:
        held = []
        for path, name in self._kiln_weights:
            part: Any = self
            for step in path:
                part = getattr(part, CHILDREN)[step]
            parameters = getattr(part, PARAMETERS)
            held.append(parameters[name] if name in parameters else getattr(part, name, None))
        return tuple(held)


class ModuleSnapshot:
    """Records one module of the tree as it was built, to notice later changes to it."""

    def __init__(self, name: str, module: torch.nn.Module) -> None:
        self.path, self.children = name.split(".") if name else [], len(getattr(module, CHILDREN))
        self.kind = type(module) if name else None
        attributes = {key: x for key, x in vars(module).items() if key not in TORCH_ATTRIBUTES and "_kiln" not in key}
        self.settings = [(key, copy.deepcopy(value)) for key, value in attributes.items() if _is_plain(value)]
        self.functions = [(key, value) for key, value in attributes.items() if callable(value)]
        self.objects = [found for key, value in attributes.items() for found in _object_settings((key,), value)]
        # An instance attribute with one of these names would hide the class's own.
        self.hidden = ["forward"] if name else sorted(class_names(type(module)) - attributes.keys())
        watched: dict[str, Any] = dict(self.settings) | {hooks: {} for hooks in HOOKS if name}
        self._read, self._as_built = (operator.itemgetter(*watched) if watched else None), None
        if self._read:
            self._as_built = self._read(watched)

    @property
    def is_empty(self) -> bool:
        return not (self.path or self.settings or self.objects or self.functions or self.hidden)

    def change(self, root: Any, training: bool | None) -> str | None:
        """Says how the module has changed, if it has. `training` is the mode that it must be in, if that matters."""
        module, is_traced = root, torch.compiler.is_dynamo_compiling()
        for step in self.path:
            module = getattr(module, CHILDREN).get(step)
        if self.path:
            if type(module) is not self.kind or len(getattr(module, CHILDREN)) != self.children:
                return CHANGED
            for hooks in HOOKS if is_traced else ():
                if getattr(module, hooks):
                    return CHANGED
        if training is not None and module.training != training:
            return f"the kernel was verified in {'training' if training else 'eval'} mode"
        if is_traced:
            for name, value in self.settings:
                if getattr(module, name) != value:
                    return CHANGED
        elif self._read and not self._reads_as_built(module.__dict__):
            return CHANGED
        for path, settings in self.objects:
            held = module
            for step in path:
                held = getattr(held, step, None)
            for name, value in settings:
                if getattr(held, "__dict__", {}).get(name) != value:
                    return CHANGED
        for name, value in self.functions:
            if getattr(module, name) is not value:
                return CHANGED
        for name in self.hidden:
            if name in module.__dict__:
                return CHANGED
        return None

    def _reads_as_built(self, attributes: dict[str, Any]) -> bool:
        """Compares the settings and the hooks all at once, which is quicker than the loops that Dynamo can trace."""
        try:
            return bool(self._read and self._read(attributes) == self._as_built)
        except KeyError:
            return False


def _object_settings(path: tuple[str, ...], value: Any) -> Iterator[tuple[tuple[str, ...], list[tuple[str, Any]]]]:
    """Yields the path and the plain attributes of an object such as a config, and of the objects in it."""
    is_plain_object = hasattr(value, "__dict__") and not isinstance(value, torch.Tensor | types.ModuleType)
    if is_plain_object and not callable(value) and len(path) <= MAX_CONFIG_DEPTH:
        yield path, [(name, copy.deepcopy(inner)) for name, inner in vars(value).items() if _is_plain(inner)]
        for name, inner in vars(value).items():
            yield from _object_settings((*path, name), inner)


def class_names(kind: type) -> set[str]:
    """Names the methods and class attributes that the task's own classes add to a module."""
    bases = [base for base in kind.__mro__ if base.__module__.rpartition(".")[2] == "reference"]
    return {name for base in bases for name in vars(base) if name[:2] != "__"} - EXPORT_ATTRIBUTES


def _are_as_built(model: Any, held: dict[str, torch.Tensor], paths: Collection[str]) -> bool:
    reference, device = model._kiln.reference, held[next(iter(paths))].device
    built = named_tensors(reference.built(model._kiln_init, device, None))

    def same(actual: torch.Tensor, expected: torch.Tensor) -> bool:
        expected = expected.to(actual.device, actual.dtype)
        if actual.dtype.itemsize == 1:  # torch compares neither fp8 nor packed values
            return torch.equal(actual.view(torch.uint8), expected.view(torch.uint8))
        if actual.shape != expected.shape or not actual.is_floating_point():
            return torch.equal(actual, expected)
        # A tensor that was made on the CPU and moved can differ in its last bits.
        rtol, scale = 4 * torch.finfo(actual.dtype).eps, float(actual.nan_to_num(0, 0, 0).abs().mean())
        return torch.allclose(actual, expected, rtol, rtol * scale, equal_nan=True)

    return all(path in built and same(held[path], built[path]) for path in paths)


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain, value.values()))
    return type(value) in PLAIN_TYPES or (isinstance(value, tuple | list) and all(map(_is_plain, value)))
