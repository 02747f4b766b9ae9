"""Runs one task as an operation: the kernel on calls that were verified, and the PyTorch reference on all others."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.autograd import forward_ad

from kernelkiln.exporter.export_runtime import explanation, fallback, launchers
from kernelkiln.exporter.export_runtime.adapted_call import AdaptedCall, CallFinder
from kernelkiln.exporter.export_runtime.dispatch import (
    NOT_STRIDED,
    TENSORS,
    WRONG_KIND,
    DispatchTable,
    KernelCall,
    KernelCallCache,
)
from kernelkiln.exporter.export_runtime.fallback import NoKernel, fall_back
from kernelkiln.exporter.export_runtime.global_state import GlobalState
from kernelkiln.exporter.export_runtime.operators import Operators
from kernelkiln.exporter.export_runtime.patterns import Pattern
from kernelkiln.exporter.export_runtime.reference import (
    FunctionalReference,
    is_readable,
    outside_caller_modes,
    with_defaults,
)
from kernelkiln.exporter.export_runtime.spec import CONFIG_PLACEHOLDER, OperationSpec
from kernelkiln.exporter.export_runtime.task_module import resolver
from kernelkiln.runtime import hardware, prebuilt_cubins
from kernelkiln.runtime.call_structure import CallStructure
from kernelkiln.runtime.replay import MISALIGNED, PERIOD, Replay
from kernelkiln.runtime.torch_compat import (
    FORWARD_AD_LEVEL,
    any_autocast_enabled,
    any_requires_grad,
    autocast_suspended,
    constant_when_traced,
    dispatch_mode_count,
    functorch_active,
    is_jit_tracing,
)

NUMBERS = (int, float, bool, torch.SymInt, torch.SymFloat)
AUTOCAST = "the kernel was verified without autocast"
TRANSFORMED = "torch.func and forward-mode gradients need more than a kernel"

_is_tracing = torch.compiler.is_dynamo_compiling


class Operation:
    """What every task's operation has: its reference, its verified cases and its constructor's arguments."""

    op: Any
    """The public operator."""

    def __init__(self, spec: OperationSpec, reference: ModuleType, state: GlobalState) -> None:
        self.spec, self.task, self.name, self.state = spec, reference, str(reference.__package__), state
        self.reference = FunctionalReference(spec, reference, state.lock)
        self.table = DispatchTable(spec, reference, self.name)
        configs = (CallStructure.from_json(config).arguments[0] for config in spec.configs)
        self.configs = [Pattern(node, resolver(spec, reference)) for node in configs]
        self._container = _container(spec, reference)
        self._usual_init = _usual_inits(self)
        prebuilt_cubins.folders.append(Path(str(reference.__file__)).with_name("cubins"))

    def use_reference(self, reason: str) -> Any:
        fall_back(self.name, reason)
        if self.spec.weights and torch.is_grad_enabled() and not _is_tracing():
            launchers.weights_may_change()  # in training, the reference's backward would not report it

    def forget(self, first_weight: object) -> None:
        for cache in self.table.launchers:
            cache.forget(id(first_weight))

    def init_text(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
        """Writes constructor arguments as the text that the operator takes. None if one is no literal or config."""
        named = {name: self._placeholder_for(value) for name, value in kwargs.items()}
        return self._text_of(tuple([self._placeholder_for(value) for value in args]), named)

    def _placeholder_for(self, value: Any) -> Any:
        for index, config in enumerate(self.configs):
            if config.matches(value, [], []):
                return CONFIG_PLACEHOLDER.format(index)
        return value

    @constant_when_traced
    def _text_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        text = repr(with_defaults(self.task.Model, args, kwargs))
        return text if is_readable(text) else None

    def _init_for(self, values: tuple[Any, ...], init: Sequence[Any] | None) -> str:
        """Writes `init` as text. Its default is that of the first verified shape whose weights have these shapes."""
        if init is not None:
            if (given := self.init_text(init, {})) is None:
                raise TypeError(f"{self.name} takes only literals and verified values in init. Use its Model.")
            return given
        shapes = [tuple(weight.shape) for weight in values[len(self.spec.inputs) :]]
        for verified, text in self._usual_init:
            if verified == shapes or not self.spec.cases[0].init:
                return text
        raise TypeError(f"{self.name} needs init=(...), the constructor's arguments that go with these weights.")


class FlatOperation(Operation):
    """Runs a pure function of flat, dense arguments: by its kernel, its operator or the reference."""

    def __init__(self, spec: OperationSpec, reference: ModuleType, state: GlobalState) -> None:
        super().__init__(spec, reference, state)
        self._finder = CallFinder(self.table, self.reference)
        self.operators = Operators(self.table, self.reference, self._finder, self.forward_call)
        self.op, self._calls = self.operators.forward, KernelCallCache()
        self._alignment = max(kernel.alignment for kernel in spec.kernels)
        self._last_replay: tuple[str | None, Callable[..., bool], int, Replay] = (None, bool, -1, bool)
        """The last call that was replayed, or left to PyTorch: its `init`, its guard, its device and its replay."""

    def function(self, values: tuple[Any, ...], init: Sequence[Any] | None) -> Any:
        text = self._init_for(values, init)
        returned = self.call(values, text)
        return self.reference(values, text) if returned is None else returned

    def op_arguments(self, values: tuple[Any, ...], init: Sequence[Any] | None) -> tuple[Any, ...]:
        if (arguments := as_operator_values(self.operators.kinds, values, None)) is None:
            raise TypeError(f"{self.name}.op cannot take this call: {WRONG_KIND}.")
        return (*arguments, self._init_for(values, init))

    def call(self, values: tuple[Any, ...], init: str) -> Any:
        """Runs the kernel. Gives None, after reporting the fallback, if the caller has to run the reference."""
        if functorch_active() or getattr(forward_ad, FORWARD_AD_LEVEL) >= 0:
            return self.use_reference(TRANSFORMED)
        if any_autocast_enabled():
            return self._under_autocast(values, init)
        if _is_tracing():
            return self._through_the_operator(values, init, TENSORS)
        if dispatch_mode_count():  # a tracing dispatch mode passes tensor subclasses of its own
            return self._through_the_operator(values, init, None)
        known_init, guard, device, replay = self._last_replay
        is_alike = known_init == init and guard(*values) and hardware.current_device() == device
        if (
            is_alike
            and not (is_jit_tracing() or explanation.recordings)
            and (returned := replay(*values)) is not MISALIGNED
        ):
            return returned if self._container is None or returned is None else self._container(returned)
        call = self.forward_call(values, init)
        if isinstance(call, NoKernel):
            if torch.compiler.is_compiling():
                return self._through_the_operator(values, init, None)
            return self.use_reference(str(call))
        needs_gradients = torch.is_grad_enabled() and any_requires_grad(*values)
        if call.slower and (why := call.why_pytorch(needs_gradients)):
            if call.guard and "eager" in call.slower:
                self._last_replay = init, call.guard, call.device_index, _leave_to_pytorch
            return self.use_reference(why)
        if is_jit_tracing() or (needs_gradients and not self.operators.eager_apply):
            return self._through_the_operator(values, init, TENSORS)
        # An eager call bypasses torch's dispatcher, which would add half to its host time.
        try:
            returned = self.operators.eager_apply(call, *values, init) if needs_gradients else call.forward(*values)
        except NoKernel as reason:
            return self.use_reference(str(reason))
        is_plain = call.replay and not (any_requires_grad(*values) or "eager" in call.slower or "graph" in call.slower)
        if is_plain and call.replay and call.guard and self._alignment <= PERIOD:
            self._last_replay = init, call.guard, call.device_index, call.replay
        return returned if self._container is None else self._container(returned)

    def _under_autocast(self, values: tuple[Any, ...], init: str) -> Any:
        """Runs the kernel only if autocast would change nothing. A traced call's sizes may vary, so it has no proof."""
        if _is_tracing() or dispatch_mode_count() or is_jit_tracing() or torch.compiler.is_compiling():
            return self.use_reference(AUTOCAST)
        with autocast_suspended():  # a guard that was made without autocast fails under it
            call = self.forward_call(values, init)
        if isinstance(call, NoKernel):
            return self.use_reference(str(call))
        if not self._finder.is_unchanged_by_autocast(call, values, init):
            return self.use_reference(AUTOCAST)
        with autocast_suspended():
            return self.call(values, init)

    def forward_call(self, values: Sequence[Any], init: str) -> KernelCall | NoKernel:
        """Finds the kernel for these arguments, or the reason why there is none. Every eager call passes here."""
        known_init, guard, recent = self._calls.recent
        if known_init == init and guard(*values):
            addresses = 0
            for value in values:
                addresses |= value.data_ptr()
            if not addresses % self._alignment:
                return recent  # type: ignore[no-any-return]
        key: tuple[object, ...] = (init,)
        try:
            for value in values:
                if type(value) in TENSORS:
                    key += (value.shape, value.stride(), value.dtype, value.device, value.data_ptr() % self._alignment)
                elif is_literal(value):
                    key += (repr(value),)
                else:
                    return NoKernel(WRONG_KIND)
        except RuntimeError:
            return NoKernel(NOT_STRIDED)
        call = self._calls.get(key) or self._calls.add(key, self._new_call, values, init)
        # A guard does not see addresses, and it may be an address that makes a call copy its inputs.
        is_copied = isinstance(call, AdaptedCall) and call.copied
        if isinstance(call, KernelCall) and not is_copied and all(type(value) in TENSORS for value in values):
            self._calls.remember(init, values, call)
        return call

    def _new_call(self, values: Sequence[Any], init: str) -> KernelCall:
        """Runs the reference once if only a graph would, since cuBLAS and cuDNN cannot start during a capture."""
        call = self._finder.forward_call(values, init)
        if "graph" in call.slower and "eager" not in call.slower:
            if hardware.is_capturing():
                del call.slower["graph"]
            elif not fallback.strict:
                with outside_caller_modes():
                    self.reference(values, init)
        return call

    def _through_the_operator(self, values: tuple[Any, ...], init: str, types: tuple[type, ...] | None) -> Any:
        if (arguments := as_operator_values(self.operators.kinds, values, types)) is None:
            return self.use_reference(WRONG_KIND)
        returned = self.operators.forward(*arguments, init)
        return returned if self._container is None else self._container(returned)


def _leave_to_pytorch(*values: torch.Tensor) -> Any:
    """Takes a replay's place at a size where eager PyTorch is faster. MISALIGNED has the call looked up in full."""
    needs_gradients = torch.is_grad_enabled() and any_requires_grad(*values)
    return MISALIGNED if needs_gradients or fallback.strict or hardware.is_capturing() else None


def as_operator_values(kinds: Sequence[str], values: Sequence[Any], types: tuple[type, ...] | None) -> list[Any] | None:
    """Converts values for an operator. None if one is of another kind, or is a tensor of none of these `types`."""
    arguments = []
    for kind, value in zip(kinds, values, strict=True):
        if kind == "tensor":
            fits = isinstance(value, torch.Tensor) and (types is None or type(value) in types)
        elif kind == "number":
            fits = isinstance(value, NUMBERS)
        else:
            value = repr(value) if is_literal(value) else None
            fits = value is not None
        if not fits:
            return None
        arguments.append(value)
    return arguments


def _container(spec: OperationSpec, reference: ModuleType) -> Callable[[Sequence[Any]], Any] | None:
    if spec.container is None:
        return None
    if hasattr(named_tuple := getattr(reference, spec.container, None), "_fields"):
        return lambda outputs: named_tuple(*outputs)  # type: ignore[misc]
    return list if spec.container == "list" else getattr(torch.return_types, spec.container, tuple)


def _usual_inits(operation: Operation) -> list[tuple[list[Any], str]]:
    found: list[tuple[list[Any], str]] = []
    for case in (case for case in operation.spec.cases if not case.ranges):
        shapes = [weight.shape for weight in case.values[len(case.values) - len(operation.spec.weights) :]]
        if all(shapes != known for known, _ in found):
            found.append((shapes, repr(with_defaults(operation.task.Model, case.init, {}))))
    return found


def is_literal(value: object) -> bool:
    """A test that is quicker than call_structure's, and that Dynamo can trace."""
    if isinstance(value, dict):
        return is_literal(list(value.items()))
    if isinstance(value, tuple | list):
        return all(is_literal(inner) for inner in value)
    return value is None or type(value) in (str, int, float, bool, bytes)
