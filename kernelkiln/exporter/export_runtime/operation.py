"""Runs one task as an operation: the kernel on calls that were verified, and the PyTorch reference on all others."""

from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.autograd import forward_ad

from kernelkiln.exporter.export_runtime import launchers
from kernelkiln.exporter.export_runtime.dispatch import DispatchTable, KernelCall, KernelCallCache
from kernelkiln.exporter.export_runtime.fallback import NoKernel, fall_back
from kernelkiln.exporter.export_runtime.global_state import GlobalState
from kernelkiln.exporter.export_runtime.operators import Operators
from kernelkiln.exporter.export_runtime.reference import FunctionalReference, parse_literal, with_defaults
from kernelkiln.exporter.export_runtime.spec import OperationSpec
from kernelkiln.runtime import prebuilt_cubins
from kernelkiln.runtime.torch_compat import (
    FORWARD_AD_LEVEL,
    any_autocast_enabled,
    any_requires_grad,
    constant_when_traced,
    dispatch_mode_count,
    functorch_active,
    is_jit_tracing,
)

TENSORS = (torch.Tensor, torch.nn.Parameter)
NUMBERS = (int, float, bool, torch.SymInt, torch.SymFloat)
WRONG_KIND = "an argument is of another kind than was verified"

_is_tracing = torch.compiler.is_dynamo_compiling


class ExportedOperation:
    """Decides how each call of a task's function or Model runs: by its kernel, its operator or the reference."""

    def __init__(self, spec: OperationSpec, reference: ModuleType, state: GlobalState) -> None:
        self.spec, self.task, self.name, self.state = spec, reference, str(reference.__package__), state
        self.reference = FunctionalReference(spec, reference.Model, state.lock)
        self.table = DispatchTable(spec, reference, self.name)
        self.operators = Operators(self.table, self.reference, self.forward_call)
        self._calls = KernelCallCache()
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
        """Runs the kernel. Gives None, after reporting the fallback, if the caller has to run the reference."""
        if any_autocast_enabled():
            return self.use_reference("the kernel was verified without autocast")
        if functorch_active() or getattr(forward_ad, FORWARD_AD_LEVEL) >= 0:
            return self.use_reference("torch.func and forward-mode gradients need more than a kernel")
        if _is_tracing():
            return self._through_the_operator(values, init, TENSORS)
        if dispatch_mode_count():  # a tracing dispatch mode passes tensor subclasses of its own
            return self._through_the_operator(values, init, None)
        call = self.forward_call(values, init)
        if isinstance(call, NoKernel):
            if torch.compiler.is_compiling():
                return self._through_the_operator(values, init, None)
            return self.use_reference(str(call))
        needs_gradients = torch.is_grad_enabled() and any_requires_grad(*values)
        if is_jit_tracing() or (needs_gradients and not self.operators.eager_apply):
            return self._through_the_operator(values, init, TENSORS)
        # An eager call bypasses torch's dispatcher, which would add half to its host time.
        try:
            returned = self.operators.eager_apply(call, *values, init) if needs_gradients else call.forward(*values)
        except NoKernel as reason:
            return self.use_reference(str(reason))
        return returned if self._container is None else self._container(returned)

    def forward_call(self, values: Sequence[Any], init: str) -> KernelCall | NoKernel:
        """Finds the kernel for these arguments, or the reason why there is none. Every eager call passes here."""
        key: tuple[object, ...] = (init,)
        try:
            for value in values:
                if type(value) in TENSORS:
                    key += (value.shape, value.stride(), value.dtype, value.device, value.data_ptr() % self._alignment)
                elif _is_literal(value):
                    key += (repr(value),)
                else:
                    return NoKernel(WRONG_KIND)
        except RuntimeError:
            return NoKernel("a tensor is sparse or nested")
        return self._calls.get(key) or self._calls.add(key, self.table.forward_call, values, init)

    def use_reference(self, reason: str) -> Any:
        fall_back(self.name, reason)
        if self.spec.weights and torch.is_grad_enabled() and not _is_tracing():
            launchers.weights_may_change()  # in training, the reference's backward would not report it

    def forget(self, first_weight: object) -> None:
        for cache in self.table.launchers:
            cache.forget(id(first_weight))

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
                return self.use_reference(WRONG_KIND)
            arguments.append(value)
        returned = self.operators.forward(*arguments, init)
        return returned if self._container is None else self._container(returned)

    def _init_for(self, values: tuple[Any, ...]) -> str:
        """Gives the constructor arguments of the first verified shape whose weights have these shapes."""
        shapes = [tuple(weight.shape) for weight in values[len(self.spec.inputs) :]]
        for verified, text in self._usual_init:
            if verified == shapes or not self.spec.cases[0].init:
                return text
        raise TypeError(f"{self.name} needs init=(...), the constructor's arguments that go with these weights.")


def _container(spec: OperationSpec, reference: ModuleType) -> Callable[[Sequence[Any]], Any] | None:
    if spec.container is None:
        return None
    if hasattr(named_tuple := getattr(reference, spec.container, None), "_fields"):
        return lambda outputs: named_tuple(*outputs)  # type: ignore[misc]
    return list if spec.container == "list" else getattr(torch.return_types, spec.container, tuple)


@constant_when_traced
def init_text(operation: ExportedOperation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """Writes constructor arguments as the text that the operator takes, or gives None if they are not literals."""
    text = repr(with_defaults(operation.task.Model, args, kwargs))
    try:
        parse_literal(text)
    except ValueError:
        return None
    return text


def _usual_inits(operation: ExportedOperation) -> list[tuple[list[Any], str]]:
    found: list[tuple[list[Any], str]] = []
    for case in (case for case in operation.spec.cases if not case.ranges):
        shapes = [weight.shape for weight in case.values[len(operation.spec.inputs) :]]
        if all(shapes != known for known, _ in found):
            found.append((shapes, repr(with_defaults(operation.task.Model, case.init, {}))))
    return found


def _is_literal(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(_is_literal(inner) for inner in value)
    return value is None or type(value) in (str, int, float, bool)
