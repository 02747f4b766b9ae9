"""Chooses the kernel for a call's shapes and dtypes, and runs it in the verified layout, on the right stream."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from types import ModuleType
from typing import Any, get_args

import torch

from kernelkiln.exporter.export_runtime import explanation, fallback
from kernelkiln.exporter.export_runtime.fallback import MAX_REASON, InterruptedWrite, NoKernel
from kernelkiln.exporter.export_runtime.launcher_step import LauncherStep
from kernelkiln.exporter.export_runtime.launchers import LauncherCache
from kernelkiln.exporter.export_runtime.other_architectures import ArchitectureCheck
from kernelkiln.exporter.export_runtime.reference import parse_literal, under_autograd, with_defaults
from kernelkiln.exporter.export_runtime.spec import (
    CallMode,
    OperationSpec,
    TensorSpec,
    TimedSize,
    VerifiedCase,
    dense_strides,
)
from kernelkiln.runtime import hardware
from kernelkiln.runtime.gradients import BackwardMethod, as_outputs, by_autograd, reads_outputs
from kernelkiln.runtime.module_tensors import named_tensors
from kernelkiln.runtime.replay import MISALIGNED, Replay
from kernelkiln.runtime.torch_compat import is_view, layout_guard, tree_leaves

# This is large because a server sees a new shape for each batch size.
MAX_CACHED_CALLS = 2**14
ROW_MAJOR = tuple(range(64))
TENSORS = (torch.Tensor, torch.nn.Parameter)

OTHER_SHAPES = "the kernel was not verified for these shapes, types or constructor arguments"
OTHER_STRIDES = "the kernel was not verified for these strides"
OTHER_GRADIENTS = "its backward kernel was not verified for these gradients"
ONLY_BACKWARD = "only its backward pass has a kernel"
NOT_ALIGNED = "a tensor is not aligned to {} bytes"
NOT_STRIDED = "a tensor is sparse or nested"
WRONG_KIND = "an argument is of another kind than was verified"


class KernelCall:
    """A kernel bound to one verified case and device. It runs that case's forward or backward pass."""

    def __init__(self, table: DispatchTable, case: VerifiedCase, values: Sequence[Any], init: str, step: str) -> None:
        self.device = next(value.device for value in values if isinstance(value, torch.Tensor))
        self.case = case
        self.timed = table.nearest_timed(case, values, init) if step == "forward" and self.is_measured else None
        self.launchers = table.launchers[self.timed.kernel if self.timed else getattr(case, step)]
        self.slower = dict(self.timed.slower) if self.timed else {}
        """For each kind of call in which PyTorch is faster, the reason to give."""
        self.failure: str | None = None
        self._spec, self._name, self._init = table.spec, table.name, init
        self._count = len(values) - len(table.spec.weights)
        self.device_index = -1 if self.device.index is None else self.device.index
        self._forward_step = LauncherStep(self._forward, self.launchers)
        self.replay: Replay | None = None
        """The forward pass, if it was recorded and has neither weights nor state, and so needs no check of `_run`."""
        self.guard: Callable[..., bool] | None = None
        """Tells quickly whether tensors are like those of a call that came here, apart from their addresses."""
        self.holds_under_autocast: dict[str, bool] = {}
        """For each type of autocast that was tried, whether the reference computes the same under it."""
        self._gradient_shapes = [values[index].shape for index in case.gradients]

    @property
    def is_measured(self) -> bool:
        return hardware.capability(self.device) == self.case.capability

    @property
    def why_it_runs(self) -> str:
        folder, elsewhere = self.launchers.kernel.folder, "" if self.is_measured else " on another architecture"
        kernel = f"the one in {folder} is the fastest that was" if folder else "the winner was"
        return f"{kernel} verified for {self.case.name}{elsewhere}"

    def why_pytorch(self, needs_gradients: bool) -> str | None:
        """Says that PyTorch is faster for an eager call that is made now, if so. Strict mode always runs the kernel."""
        if fallback.strict:
            return None
        if not hardware.is_capturing():
            return self.slower.get("training" if needs_gradients else "eager")
        return None if needs_gradients else self.slower.get("graph")

    def forward(self, *values: Any) -> Any:
        inputs, weights = values[: self._count], values[self._count :]
        if hardware.current_device() == self.device_index and not explanation.recordings:
            replays = self.launchers.replays.get(id(weights[0]) if weights else 0)
            if replays and (replay := replays.get(self._forward_step)):
                if (returned := replay(inputs, weights)) is not MISALIGNED:
                    return returned
                replays.pop(self._forward_step, None)
        return self._run(self._forward_step, inputs, weights)

    def backward(self, values: Sequence[Any], outputs: Sequence[Any], grad_outputs: Sequence[Any]) -> dict[int, Any]:
        """Gives the gradients by their indices among the values. Tensors in other layouts are copied first."""
        case, alignment, given = self.case, self.launchers.kernel.alignment, values
        values = [None if isinstance(value, torch.Tensor) else value for value in given]
        for index, order in self._read_by_backward:
            values[index] = to_layout(given[index], order, alignment)
        ys: list[Any] = [None] * len(grad_outputs)
        grads = list(ys)
        for index, output in enumerate(outputs if self._reads_outputs else ()):
            ys[index] = to_layout(output, case.output_orders[index], alignment)
        for index in case.through:
            grads[index] = to_layout(grad_outputs[index], case.output_orders[index], alignment)
        found = self._run(self._backward_step, (*values[: self._count], *ys, *grads), values[self._count :])
        return dict(zip(case.gradients, found, strict=True))

    @functools.cached_property
    def _backward_step(self) -> LauncherStep:
        if self.launchers.kernel.backward == "method":
            return LauncherStep(self._by_method, self.launchers)
        return LauncherStep(self._by_autograd, self.launchers, may_record=False)

    @functools.cached_property
    def _reads_outputs(self) -> bool:
        return reads_outputs(self.launchers.kernel.backward_needs, self._spec.inputs)

    @functools.cached_property
    def _read_by_backward(self) -> list[tuple[int, tuple[int, ...]]]:
        kernel, names = self.launchers.kernel, self._spec.inputs
        return [
            (index, verified.order)
            for index, verified in enumerate(self.case.values)
            if isinstance(verified, TensorSpec)
            and (kernel.backward == "autograd" or index >= self._count or names[index] in kernel.backward_needs)
        ]

    def _forward(self, launcher: Any, *inputs: Any) -> Any:
        returned = launcher.forward(*inputs)
        if self.launchers.kernel.form == "native":
            return returned
        pairs = zip(as_outputs(returned), self.case.output_orders, strict=True)
        outputs = [y if order else y.reshape(()) for y, order in pairs]  # the judge accepts shape (1,) for a scalar
        return outputs[0] if self._spec.returns_tensor else tuple(outputs)

    def _parts(self, arguments: Sequence[Any]) -> tuple[Sequence[Any], ...]:
        """Splits a backward step's arguments into the inputs, the outputs, their gradients and the saved tensors."""
        count, outputs = self._count, len(self.case.output_orders)
        ends = (0, count, count + outputs, count + 2 * outputs, len(arguments))
        return tuple([arguments[start:end] for start, end in itertools.pairwise(ends)])

    def _by_method(self, launcher: Any, *arguments: Any) -> list[Any]:
        inputs, outputs, grads, _ = self._parts(arguments)
        method = backward_method(type(launcher).backward, self._spec.inputs)
        output, grad = (outputs[0], grads[0]) if self._spec.returns_tensor else (outputs, grads)
        return as_outputs(launcher.backward(*method.arguments(inputs, output, grad, {})))

    def _by_autograd(self, launcher: Any, *arguments: Any) -> list[Any]:
        inputs, _, grads, _ = self._parts(arguments)
        held = named_tensors(launcher)
        values: list[Any] = [*inputs, *(held.get(self.launchers.path_of(name)) for name in self._spec.weights)]
        for index in self.case.gradients:
            values[index] = values[index].detach() if index < self._count else values[index]
        leaves = [values[index].requires_grad_() for index in self.case.gradients]
        try:
            with under_autograd(), self.launchers.state.calling():
                outputs = self._outputs_of(launcher, values[: self._count])
                grads = [None if grad is None else grad.view_as(y) for grad, y in zip(grads, outputs, strict=True)]
                found: list[Any] = by_autograd(outputs, grads, leaves)
            # The launcher may hold a weight in another shape.
            return [grad.reshape(shape) for grad, shape in zip(found, self._gradient_shapes, strict=True)]
        finally:
            for leaf in leaves:
                leaf.requires_grad_(False)

    def _outputs_of(self, launcher: Any, inputs: Sequence[Any]) -> list[Any]:
        return as_outputs(launcher.forward(*inputs))

    def _run(self, step: LauncherStep, arguments: Sequence[Any], weights: Sequence[Any]) -> Any:
        """Runs `step` with a launcher, on the right device and stream. Raises NoKernel if the kernel cannot run."""
        if self.failure:
            raise NoKernel(self.failure)
        if hardware.current_device() != self.device_index:
            with torch.cuda.device(self.device_index):
                return self._run(step, arguments, weights)
        launchers = self.launchers
        if not launchers.kernel.follows_the_stream and hardware.current_stream(self.device_index):
            return self._on_the_default_stream(step, arguments, weights)
        if not launchers.kernel.capturable and hardware.is_capturing():
            raise NoKernel("its kernel cannot be captured in a CUDA graph")
        try:
            if not (launchers.keeps_state or self._spec.updated):
                returned = self._call(step, self._launcher(step, arguments, weights), arguments, weights)
            else:
                with launchers.lock:
                    returned = self._call(step, self._launcher(step, arguments, weights), arguments, weights)
        except (NoKernel, InterruptedWrite, torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except Exception as error:
            if hardware.is_capturing():
                raise
            self.failure = failure_text(error)
            raise NoKernel(self.failure) from error
        if explanation.recordings:
            explanation.record(
                self._name, "forward" if step is self._forward_step else "backward", "kernel", self.why_it_runs
            )
        return returned

    def _launcher(self, step: LauncherStep, arguments: Sequence[Any], weights: Sequence[Any]) -> Any:
        launchers = self.launchers
        launcher = launchers.get(self.case, self._init, weights, self.device, step)
        if step.may_record and launcher not in step.replays and not step.count(launcher, arguments, self.device):
            return launchers.get(self.case, self._init, weights, self.device, step)
        return launcher

    def _call(self, step: LauncherStep, launcher: Any, arguments: Sequence[Any], weights: Sequence[Any]) -> Any:
        returned = step(launcher, arguments)
        if step is self._forward_step and (replay := step.replays.get(launcher)):
            self.launchers.keep_replay(replay, weights, self.device, step)
            self.replay = None if weights or self.launchers.keeps_state else replay
        return returned

    def _on_the_default_stream(self, step: LauncherStep, arguments: Sequence[Any], weights: Sequence[Any]) -> Any:
        """Runs an extension that ignores the current stream."""
        if hardware.is_capturing():
            raise NoKernel("its kernel launches on the default stream, which a CUDA graph cannot capture")
        with hardware.on_the_default_stream():
            returned = self._run(step, arguments, weights)
        for output in filter(torch.is_tensor, tree_leaves(returned)):
            output.record_stream(torch.cuda.current_stream())
        return returned


backward_method = functools.lru_cache(BackwardMethod)


def failure_text(error: Exception) -> str:
    return f"its kernel raised {type(error).__name__}: {' '.join(str(error).split())[:MAX_REASON]}"


class KernelCallCache(dict[Hashable, KernelCall | NoKernel]):
    """Remembers, for each set of shapes, strides and dtypes, its KernelCall or the reason why it has none."""

    recent: tuple[object, Callable[..., bool], Any] = (None, bool, None)
    """The last call that had a kernel: its key without the tensors' part, their guard, and its KernelCall."""

    def remember(self, context: object, tensors: Sequence[torch.Tensor], call: KernelCall) -> None:
        if not ((guard := call.guard) and guard(*tensors)):
            guard = call.guard = layout_guard(tensors)
        self.recent = context, guard, call

    def add(self, key: Hashable, find: Callable[..., KernelCall], *arguments: object) -> KernelCall | NoKernel:
        if len(self) >= MAX_CACHED_CALLS:
            self.clear()
        try:
            found: KernelCall | NoKernel = find(*arguments)
        except NoKernel as reason:
            found = NoKernel(*reason.args)  # without the traceback, which would keep the call's tensors alive
        self[key] = found
        return found


class DispatchTable:
    """Looks a call up among an operation's verified cases. Its methods raise NoKernel for a call that has none."""

    def __init__(self, spec: OperationSpec, reference: ModuleType, name: str) -> None:
        self.spec, self.name, self._class = spec, name, reference.Model
        self.launchers = [LauncherCache(spec, kernel, reference) for kernel in spec.kernels]
        self.architectures = ArchitectureCheck(spec, reference, name)

    def find(self, values: Sequence[Any], init: str, any_layout: bool = False) -> VerifiedCase:
        """Finds the verified case for a call, preferring one that was measured on this GPU's architecture."""
        given = described_call(values, init)
        cases = [case for case, form in zip(self.spec.cases, self.patterns, strict=True) if case.holds(form, given)]
        if not cases:
            raise NoKernel(OTHER_SHAPES)
        if not any_layout and not (cases := [case for case in cases if _has_layouts(case, values)]):
            raise NoKernel(OTHER_STRIDES)
        capability = hardware.capability(device := only_gpu(values))
        found = next((case for case in cases if case.capability == capability), cases[0])
        self.architectures.require(found, device)
        return found

    def forward_call(self, values: Sequence[Any], init: str) -> KernelCall:
        case = self.find(values, init)
        if case.forward is None:
            raise NoKernel(ONLY_BACKWARD)
        alignment = self.spec.kernels[case.forward].alignment
        if any(value.data_ptr() % alignment for value in values if isinstance(value, torch.Tensor)):
            raise NoKernel(NOT_ALIGNED.format(alignment))
        return KernelCall(self, case, values, init, "forward")

    def nearest_timed(self, case: VerifiedCase, values: Sequence[Any], init: str) -> TimedSize | None:
        if len(case.timed) <= 1:
            return next(iter(case.timed), None)
        pattern = next(own for other, own in zip(self.spec.cases, self.patterns, strict=True) if other is case)
        sizes = case.sizes_for(pattern, described_call(values, init))
        assert sizes is not None
        work = math.prod(sizes.values())
        below = max((timed for timed in case.timed if timed.work <= work), key=lambda timed: timed.work, default=None)
        if below and below.loses_above and below.work < work:
            slower = dict.fromkeys(get_args(CallMode), below.slower["graph"])
            return dataclasses.replace(below, slower=slower, copy_share=0)
        return min(case.timed, key=lambda timed: timed.distance(sizes))

    @functools.cached_property
    def patterns(self) -> list[object]:
        """For each case, what `described_call` has to give."""
        return list(map(self._pattern, self.spec.cases))

    def _pattern(self, case: VerifiedCase) -> object:
        def ranged(names: Sequence[str], values: Sequence[Any]) -> list[Any]:
            named = itertools.zip_longest(names[: len(values)], values, fillvalue="")
            return [self.spec.floats.get(name, value) if type(value) is float else value for name, value in named]

        args, kwargs = with_defaults(self._class, case.init, {})
        parameters = list(inspect.signature(self._class.__init__).parameters)[1:]
        inputs = self.spec.forms[case.form].inputs if self.spec.forms else self.spec.inputs
        return [(ranged(parameters, args), kwargs), ranged(inputs, list(map(_described, case.values)))]


def described_call(values: Sequence[Any], init: str) -> object:
    if any(value.layout != torch.strided or value.is_nested for value in values if isinstance(value, torch.Tensor)):
        raise NoKernel(NOT_STRIDED)
    return [parse_literal(init), [_described(value) for value in values]]


def only_gpu(values: Sequence[Any]) -> torch.device:
    devices = {value.device for value in values if isinstance(value, torch.Tensor)}
    if len(devices) != 1 or not hardware.capability(*devices):
        raise NoKernel("the tensors are not all on one GPU")
    return devices.pop()


def _described(value: Any) -> object:
    if isinstance(value, torch.Tensor):
        return {"dtype": str(value.dtype).removeprefix("torch."), "shape": tuple(value.shape)}
    return {"dtype": value.dtype, "shape": value.shape} if isinstance(value, TensorSpec) else value


def _has_layouts(case: VerifiedCase, values: Sequence[Any]) -> bool:
    pairs = zip(values, case.values, strict=True)
    return all(has_layout(value, verified.order) for value, verified in pairs if isinstance(verified, TensorSpec))


def has_layout(tensor: torch.Tensor, order: tuple[int, ...]) -> bool:
    """Whether a tensor is dense in this order. Arbitrary strides (at size 1, or in an empty tensor) are ignored."""
    if order == ROW_MAJOR[: len(order)]:
        return tensor.is_contiguous()
    strides = zip(tensor.shape, tensor.stride(), dense_strides(tensor.shape, order), strict=True)
    return not tensor.numel() or all(size == 1 or stride == wanted for size, stride, wanted in strides)


def empty_in_order(like: torch.Tensor, order: tuple[int, ...]) -> torch.Tensor:
    layout = order if len(order) == like.ndim else tuple(range(like.ndim))
    return torch.empty_permuted(like.shape, layout, dtype=like.dtype, device=like.device)


def to_layout(tensor: torch.Tensor, order: tuple[int, ...], alignment: int) -> torch.Tensor:
    """Gives the tensor itself if it has this order and alignment, or else a copy that has."""
    if has_layout(tensor, order) and not tensor.data_ptr() % alignment:
        return tensor
    return empty_in_order(tensor, order).copy_(tensor)


def as_operator_results(results: list[Any], orders: Sequence[tuple[int, ...]], given: list[Any]) -> list[torch.Tensor]:
    """Gives an operator's results its fake implementation's strides, and memory that nothing else shares."""
    taken = {value.untyped_storage().data_ptr() for value in given if isinstance(value, torch.Tensor)}
    conforming = []
    for result, order in zip(results, orders, strict=True):
        if result.storage_offset() or result.untyped_storage().data_ptr() in taken or not has_layout(result, order):
            result = empty_in_order(result, order).copy_(result)
        elif list(result.stride()) != (strides := dense_strides(result.shape, order)) or is_view(result):
            result = result.new_empty(0).set_(result.untyped_storage(), 0, result.shape, strides)
        taken.add(result.untyped_storage().data_ptr())
        conforming.append(result)
    return conforming
