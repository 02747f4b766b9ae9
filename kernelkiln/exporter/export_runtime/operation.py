"""One task as an operation: the kernel where it was verified, and the PyTorch reference on all else."""

from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.autograd import forward_ad

from kernelkiln.exporter.export_runtime import launchers
from kernelkiln.exporter.export_runtime.construction import from_text, with_defaults
from kernelkiln.exporter.export_runtime.dispatch import Routes, Table
from kernelkiln.exporter.export_runtime.fallback import Declined, fall_back, while_tracing
from kernelkiln.exporter.export_runtime.global_state import GlobalState
from kernelkiln.exporter.export_runtime.kernel_call import Route
from kernelkiln.exporter.export_runtime.operators import Operators
from kernelkiln.exporter.export_runtime.reference import Reference
from kernelkiln.exporter.export_runtime.spec import Spec, Tensor
from kernelkiln.runtime import prebuilt_cubins

PLAIN = (torch.Tensor, torch.nn.Parameter)
NUMBERS = (int, float, bool, torch.SymInt, torch.SymFloat)
UNUSUAL = "an argument is of another kind than was verified"

_is_tracing = torch.compiler.is_dynamo_compiling
_autocasts = torch._C._is_any_autocast_enabled
_transforms = torch._C._are_functorch_transforms_active
_modes = torch._C._len_torch_dispatch_stack
_any_requires_grad = torch._C._any_requires_grad
_jit_traces = torch._C._is_tracing


class Operation:
    def __init__(self, spec: Spec, reference: ModuleType, state: GlobalState) -> None:
        self.spec, self.task, self.name, self.state = spec, reference, str(reference.__package__), state
        self.reference, self.table = Reference(spec, reference.Model, state.lock), Table(spec, reference, self.name)
        self.operators = Operators(self.table, self.reference, self.forward_route)
        self._routes = Routes()
        self._alignment = max(kernel.alignment for kernel in spec.kernels)
        self._container = _container(spec, reference)
        self._usual_init = _usual_inits(self)
        prebuilt_cubins.folders.append(Path(str(reference.__file__)).with_name("cubins"))

    def function(self, values: tuple[Any, ...], init: Sequence[Any] | None) -> Any:
        text = self._init_for(values) if init is None else init_text(self, tuple(init), {})
        if text is None:
            raise TypeError(f"{self.name} takes only literals in init. For others, use its Model.")
        returned = self.call(values, text)
        return self.reference(values, text) if returned is None else returned

    def call(self, values: tuple[Any, ...], init: str) -> Any:
        """None, after `fall_back`, where the caller has to run the reference."""
        if _autocasts():
            return self.decline("the kernel was verified without autocast")
        if _transforms() or forward_ad._current_level >= 0:
            return self.decline("torch.func and forward-mode gradients need more than a kernel")
        if _is_tracing():
            return self._through_the_operator(values, init, PLAIN)
        if _modes():  # a tracer's own subclasses are welcome
            return self._through_the_operator(values, init, None)
        route = self.forward_route(values, init)
        if isinstance(route, str):
            return (
                self._through_the_operator(values, init, None) if torch.compiler.is_compiling() else self.decline(route)
            )
        needs_gradients = torch.is_grad_enabled() and _any_requires_grad(*values)
        if _jit_traces() or (needs_gradients and not self.operators.directly):
            return self._through_the_operator(values, init, PLAIN)
        # A plain call spares itself the dispatcher, which would add half to its time.
        try:
            if needs_gradients and self.operators.directly:
                returned = self.operators.directly(route, *values, init)
            else:
                returned = route.forward(*values)
        except Declined as declined:
            return self.decline(str(declined))
        return returned if self._container is None else self._container(returned)

    def forward_route(self, values: Sequence[Any], init: str) -> Route | str:
        """Or the reason why there is none."""
        key: tuple[object, ...] = (init,)
        try:
            for value in values:
                if type(value) in PLAIN:
                    key += (value.shape, value.stride(), value.dtype, value.device, value.data_ptr() % self._alignment)
                elif _is_literal(value):
                    key += (repr(value),)
                else:
                    return UNUSUAL
        except RuntimeError:
            return "a tensor is sparse or nested"
        return self._routes.get(key) or self._routes.learn(key, self.table.forward_route, values, init)

    def decline(self, reason: str) -> Any:
        fall_back(self.name, reason)
        if self.spec.weights and torch.is_grad_enabled() and not _is_tracing():
            launchers.weights_may_change()  # it may be training, where no backward of ours will say so

    def forget(self, first_weight: object) -> None:
        for own in self.table.launchers:
            own.forget(id(first_weight))

    def _through_the_operator(self, values: tuple[Any, ...], init: str, types: tuple[type, ...] | None) -> Any:
        arguments = []
        for kind, value in zip(self.operators.kinds, values, strict=True):
            if kind == "tensor":
                fits = isinstance(value, torch.Tensor) and (types is None or type(value) in types)
            elif kind == "number":
                fits = isinstance(value, NUMBERS)
            else:
                value = repr(value) if _is_literal(value) else None
                fits = value is not None
            if not fits:
                return self.decline(UNUSUAL)
            arguments.append(value)
        returned = self.operators.forward(*arguments, init)
        return returned if self._container is None else self._container(returned)

    def _init_for(self, values: tuple[Any, ...]) -> str:
        """That of the first verified shape with weights like these."""
        shapes = [tuple(weight.shape) for weight in values[len(self.spec.inputs) :]]
        for own, text in self._usual_init:
            if own == shapes or not self.spec.cases[0].init:
                return text
        raise TypeError(f"{self.name} needs init=(...), the constructor's arguments that go with these weights.")


def _container(spec: Spec, reference: ModuleType) -> Callable[[Sequence[Any]], Any] | None:
    if spec.container is None:
        return None
    if hasattr(own := getattr(reference, spec.container, None), "_fields"):
        return lambda outputs: own(*outputs)  # type: ignore[misc]
    return list if spec.container == "list" else getattr(torch.return_types, spec.container, tuple)


@while_tracing
def init_text(operation: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """Constructor arguments as the operator takes them; None unless they are literals."""
    text = repr(with_defaults(operation.task.Model, args, kwargs))
    try:
        from_text(text)
    except ValueError:
        return None
    return text


def _usual_inits(operation: Operation) -> list[tuple[list[Any], str]]:
    found: list[tuple[list[Any], str]] = []
    for case in (case for case in operation.spec.cases if not case.ranges):
        shapes = [weight.shape for weight in case.values[len(operation.spec.inputs) :] if isinstance(weight, Tensor)]
        if all(shapes != known for known, _ in found):
            found.append((shapes, repr(with_defaults(operation.task.Model, case.init, {}))))
    return found


def _is_literal(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(_is_literal(inner) for inner in value)
    return value is None or type(value) in (str, int, float, bool)
