"""The base of an exported `Model`."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from kernelkiln.exporter.carried.construction import apart_from_the_caller, construct
from kernelkiln.exporter.carried.operation import Operation, init_text
from kernelkiln.runtime.holdings import holdings

SETTING_TYPES = (bool, int, float, str, type(None))
CHANGED = "a part of the module was changed, replaced or given a hook after it was built"


class Guarded(torch.nn.Module):
    """Goes before the reference class among the bases, which then owns the parameters."""

    _kiln: Operation

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        spec = self._kiln.spec
        self._kiln_init = init_text(self._kiln, args, kwargs)
        self._kiln_obstacle = self._kiln_find_obstacle()
        self._kiln_parts = [
            (name.split(".") if name else [], type(part) if name else None, len(part._modules), _settings(part))
            for name, part in self.named_modules()
            if name or spec.has_modes or _settings(part)
        ]
        self._kiln_weights = [(name.split(".")[:-1], name.split(".")[-1]) for name in spec.weights]
        parameters = list(inspect.signature(super().forward).parameters.values())
        self._kiln_count = len(spec.inputs)
        self._kiln_defaults = {own.name: own.default for own in parameters if own.default is not own.empty}

    def forward(self, *inputs: Any, **named: Any) -> Any:
        reason, values = self._kiln_obstacle, inputs
        if named or len(inputs) != self._kiln_count:
            values = self._kiln_by_position(inputs, named)
            reason = reason or (None if values else "the kernel was not verified for these arguments")
        if self._kiln_parts:
            reason = reason or self._kiln_change()
        if reason is None:
            if self._kiln_weights:
                values += self._kiln_held()
            returned = self._kiln.call(values, self._kiln_init)  # type: ignore[arg-type]
            if returned is not None:
                return returned
        else:
            self._kiln.decline(reason)
        return super().forward(*inputs, **named)

    def refresh(self) -> None:
        """Has the kernel take the weights anew. Needed only after they were written through `.data`."""
        for weight in self._kiln_held()[:1] if not (self._kiln_obstacle or self._kiln_change(modes=False)) else ():
            self._kiln.forget(weight)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        if hasattr(self, "_kiln_defaults"):
            Guarded.refresh(self)
        return super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        if hasattr(self, "_kiln_defaults"):
            Guarded.refresh(self)
        super()._load_from_state_dict(*args, **kwargs)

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

    def _kiln_change(self, modes: bool = True) -> str | None:
        """The kernel knows only the constructor's arguments and the weights."""
        spec = self._kiln.spec
        for path, kind, children, settings in self._kiln_parts:
            part: Any = self
            for step in path:
                part = part._modules.get(step)
            if path and (type(part) is not kind or len(part._modules) != children):
                return CHANGED
            if path and (part._forward_hooks or part._forward_pre_hooks or part._backward_hooks):
                return CHANGED
            if modes and spec.has_modes and part.training != spec.training:
                return f"the kernel was verified in {'training' if spec.training else 'eval'} mode"
            for name, value in settings:
                if getattr(part, name) != value:
                    return CHANGED
        return None

    def _kiln_find_obstacle(self) -> str | None:
        state = self.state_dict(keep_vars=True)
        if self._kiln_init is None or tuple(state) != self._kiln.spec.weights:
            return "the kernel was not verified for these constructor arguments"
        tables = {path: held for path, held in holdings(self).items() if path not in state and not held.is_meta}
        if tables:
            with apart_from_the_caller():
                device = next(iter(tables.values())).device
                again = holdings(construct(self._kiln.task.Model, self._kiln_init, device, None, False))
            if not all(torch.equal(held, again[path].to(held.device)) for path, held in tables.items()):
                return "it holds values outside its state_dict that its constructor's arguments do not settle"
        return None


def _settings(part: torch.nn.Module) -> list[tuple[str, Any]]:
    def is_plain(value: object) -> bool:
        return type(value) in SETTING_TYPES or (type(value) is tuple and all(map(is_plain, value)))

    return [
        (name, value) for name, value in vars(part).items() if name[0] != "_" and name != "training" and is_plain(value)
    ]
