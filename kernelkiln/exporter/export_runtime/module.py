"""The base of an exported `Model`."""

import inspect
import types
from collections.abc import Mapping
from typing import Any

import torch

from kernelkiln.exporter.export_runtime import changes, launchers
from kernelkiln.exporter.export_runtime.operation import Operation, init_text


class Guarded(torch.nn.Module):
    """Goes before the reference class among the bases, which then owns the parameters."""

    _kiln: Operation
    _kiln_weights: list[tuple[list[str], str]] = []

    def __init_subclass__(cls) -> None:
        """Shows the original's signature, by which torch.export names the inputs."""
        super().__init_subclass__()
        if "_kiln" in vars(cls):
            own: Any = Guarded.forward
            forward: Any = types.FunctionType(own.__code__, own.__globals__, "forward", None, own.__closure__)
            forward.__signature__ = inspect.signature(cls._kiln.task.Model.forward)
            cls.forward = forward  # type: ignore[method-assign]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        spec, original = self._kiln.spec, self._kiln.task.Model
        parts = [changes.Part(name, part) for name, part in self.named_modules()]
        self._kiln_parts = [part for part in parts if spec.has_modes or not part.is_idle]
        self._kiln_mode = spec.training if spec.has_modes else None
        self._kiln_tables, self._kiln_compared = changes.table_paths(self), [None, True]
        self._kiln_init, self._kiln_count = init_text(self._kiln, args, kwargs), len(spec.inputs)
        parameters = inspect.signature(original.forward).parameters.values()
        self._kiln_defaults = {own.name: own.default for own in parameters if own.default is not own.empty}
        self._kiln_obstacle = None
        overridden = (
            inspect.getattr_static(type(self), name) is not inspect.getattr_static(original, name)
            for name in changes.class_names(original)
        )
        if self._kiln_init is None or tuple(self.state_dict()) != spec.weights:
            self._kiln_obstacle = "the kernel was not verified for these constructor arguments"
        elif any(overridden):
            self._kiln_obstacle = "a subclass overrides a part of the module"
        else:
            self._kiln_weights = [(name.split(".")[:-1], name.split(".")[-1]) for name in spec.weights]

    def forward(self, *inputs: Any, **named: Any) -> Any:
        reason, values = self._kiln_obstacle, inputs
        if named or len(inputs) != self._kiln_count:
            values = self._kiln_by_position(inputs, named)
            reason = reason or (None if values else "the kernel was not verified for these arguments")
        for part in self._kiln_parts:
            reason = reason or part.change(self, self._kiln_mode)
        if self._kiln_tables and reason is None and changes.tables_differ(self):
            reason = changes.UNSETTLED
        if reason is None:
            if self._kiln_weights:
                values += self._kiln_held()
            returned = self._kiln.call(values, self._kiln_init)  # type: ignore[arg-type]
            if returned is not None:
                return returned
        else:
            self._kiln.decline(reason)
        return super().forward(*inputs, **named)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._kiln_let_go()
        return super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._kiln_let_go()
        super()._load_from_state_dict(*args, **kwargs)

    def _kiln_let_go(self) -> None:
        """A launcher would keep the weights' memory alive."""
        launchers.weights_may_change()
        for weight in (*self.parameters(), *self.buffers()):
            self._kiln.forget(weight)

    def _kiln_by_position(self, inputs: tuple[Any, ...], named: Mapping[str, Any]) -> tuple[Any, ...]:
        """As the judge passed them. Empty if they cannot be put so."""
        rest, given = self._kiln.spec.inputs[len(inputs) :], {**self._kiln_defaults, **named}
        if len(inputs) > self._kiln_count or any(name not in rest for name in named):
            return ()
        return (*inputs, *[given[name] for name in rest]) if all(name in given for name in rest) else ()

    def _kiln_held(self) -> tuple[Any, ...]:
        held = []
        for path, name in self._kiln_weights:
            part: Any = self
            for step in path:
                part = part._modules[step]
            held.append(part._parameters[name] if name in part._parameters else getattr(part, name, None))
        return tuple(held)
