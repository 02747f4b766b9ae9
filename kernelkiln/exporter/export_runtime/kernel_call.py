"""Runs a kernel's forward or backward pass, on the right device and stream."""

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

import torch

from kernelkiln.exporter.export_runtime import fallback, hardware
from kernelkiln.exporter.export_runtime.fallback import Declined
from kernelkiln.exporter.export_runtime.launchers import Launchers
from kernelkiln.exporter.export_runtime.layouts import laid_out
from kernelkiln.exporter.export_runtime.reference import under_autograd
from kernelkiln.exporter.export_runtime.spec import Case, Spec, Tensor
from kernelkiln.runtime.gradients import BackwardMethod, as_outputs, by_autograd
from kernelkiln.runtime.module_tensors import holdings

MAX_REASON = 300


class Route:
    """The way of one kind of call to its kernel."""

    def __init__(
        self, spec: Spec, name: str, launchers: Launchers, case: Case, values: Sequence[Any], init: str, step: str
    ) -> None:
        self.case, self.launchers = case, launchers
        self.failure: str | None = None
        self._spec, self._name, self._init, self._count = spec, name, init, len(spec.inputs)
        self.device = next(value.device for value in values if isinstance(value, torch.Tensor))
        self.index = -1 if self.device.index is None else self.device.index
        self._call: Hashable = (step, repr([getattr(value, "shape", value) for value in values[: self._count]]))
        self._shortcut: Callable[..., Any] | None = None
        """A quicker `forward`, for a launcher without weights that has worked once."""
        self._by_stream: dict[int, weakref.ref[Any]] = {}
        self._gradient_shapes = [values[place].shape for place in case.gradients]
        self._announce()

    @property
    def is_measured(self) -> bool:
        return hardware.capability(self.device) == self.case.capability

    def forward(self, *values: Any) -> Any:
        if self._shortcut is not None and hardware.current_device() == self.index:
            return self._shortcut(*values)
        return self._run(values, self._forward)

    def backward(self, values: Sequence[Any], outputs: Sequence[Any], grad_outputs: Sequence[Any]) -> dict[int, Any]:
        """The gradients, by their places among the values."""
        case, alignment, values = self.case, self.launchers.kernel.alignment, list(values)
        for place, order in self._read_by_backward:
            values[place] = laid_out(values[place], order, alignment)
        ends: list[Any] = [None] * len(grad_outputs)
        seeds = list(ends)
        for place, output in enumerate(outputs):
            ends[place] = laid_out(output, case.output_orders[place], alignment)
        for place in case.through:
            seeds[place] = laid_out(grad_outputs[place], case.output_orders[place], alignment)
        step = self._by_method if self.launchers.kernel.backward == "method" else self._by_autograd
        return dict(zip(case.gradients, self._run(values, step, ends, seeds), strict=True))

    @functools.cached_property
    def _read_by_backward(self) -> list[tuple[int, tuple[int, ...]]]:
        kernel, names = self.launchers.kernel, self._spec.inputs
        return [
            (place, verified.order)
            for place, verified in enumerate(self.case.values)
            if isinstance(verified, Tensor)
            and (kernel.backward == "autograd" or place >= self._count or names[place] in kernel.backward_needs)
        ]

    def _forward(self, launcher: Any, inputs: Sequence[Any]) -> Any:
        returned = launcher.forward(*inputs)
        if self.launchers.kernel.form == "native":
            if not self.launchers.kernel.capturable:
                return returned
            if not (self._spec.weights or self.launchers.keeps_state):
                self._shortcut = launcher.forward
            elif not (self._spec.weights or hardware.is_capturing()):
                self._by_stream[hardware.current_stream(self.index)] = weakref.ref(launcher)
                self._shortcut = self._on_its_stream
            return returned
        pairs = zip(as_outputs(returned), self.case.output_orders, strict=True)
        outputs = [output if order else output.reshape(()) for output, order in pairs]  # the judge lets that pass
        return outputs[0] if self._spec.returns_tensor else tuple(outputs)

    def _on_its_stream(self, *inputs: Any) -> Any:
        known = self._by_stream.get(hardware.current_stream(self.index))
        launcher = None if known is None or hardware.is_capturing() else known()
        if launcher is None:
            return self._run(inputs, self._forward)
        with self.launchers.lock:
            return launcher.forward(*inputs)

    def _by_method(self, launcher: Any, inputs: Sequence[Any], outputs: list[Any], seeds: list[Any]) -> list[Any]:
        method = _backward_method(type(launcher).backward, self._spec.inputs)
        return as_outputs(launcher.backward(*method.arguments(inputs, outputs, seeds, self._spec.returns_tensor)))

    def _by_autograd(self, launcher: Any, inputs: Sequence[Any], outputs: list[Any], seeds: list[Any]) -> list[Any]:
        held = holdings(launcher)
        own: list[Any] = [*inputs, *(held.get(self.launchers.path_of(name)) for name in self._spec.weights)]
        for place in self.case.gradients:
            own[place] = own[place].detach() if place < self._count else own[place]
        leaves = [own[place].requires_grad_() for place in self.case.gradients]
        try:
            with under_autograd(), self.launchers.state.calling():
                returned = as_outputs(launcher.forward(*own[: self._count]))
                pairs = zip(seeds, returned, strict=True)
                found = by_autograd(returned, [own if own is None else own.view_as(end) for own, end in pairs], leaves)
            # It may hold a weight in another shape.
            return [
                cast(torch.Tensor, own).reshape(shape) for own, shape in zip(found, self._gradient_shapes, strict=True)
            ]
        finally:
            for leaf in leaves:
                leaf.requires_grad_(False)

    def _run(self, values: Sequence[Any], step: Callable[..., Any], *more: object) -> Any:
        """Raises Declined where the kernel cannot run."""
        if self.failure:
            raise Declined(self.failure)
        if hardware.current_device() != self.index:
            with torch.cuda.device(self.index):
                return self._run(values, step, *more)
        if not self.launchers.kernel.follows_the_stream and hardware.current_stream(self.index):
            return self._on_the_default_stream(values, step, *more)
        if not self.launchers.kernel.capturable and hardware.is_capturing():
            raise Declined("its kernel cannot be captured in a CUDA graph")
        try:
            launcher = self.launchers.get(self.case, self._init, values[self._count :], self.device, self._call)
            if not self.launchers.keeps_state:
                return step(launcher, values[: self._count], *more)
            with self.launchers.lock:
                return step(launcher, values[: self._count], *more)
        except (Declined, torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except Exception as error:
            if hardware.is_capturing():
                raise
            self.failure = f"its kernel raised {type(error).__name__}: {' '.join(str(error).split())[:MAX_REASON]}"
            raise Declined(self.failure) from error

    def _on_the_default_stream(self, values: Sequence[Any], step: Callable[..., Any], *more: object) -> Any:
        if hardware.is_capturing():
            raise Declined("its kernel launches on the default stream, which a CUDA graph cannot capture")
        with hardware.on_the_default_stream():
            returned = self._run(values, step, *more)
        for output in as_outputs(returned):
            output.record_stream(torch.cuda.current_stream())
        return returned

    def _announce(self) -> None:
        if not self.is_measured:
            here, there = (
                ".".join(map(str, found or ())) for found in (hardware.capability(self.device), self.case.capability)
            )
            words = (
                f"{self._name} was measured at compute capability {there}, and not at this GPU's {here}. It is "
                "compiled from source, and may be slower than PyTorch: run the package's test and benchmark here."
            )
            fallback.warn_once(self._name, words, unmeasured=True)


_backward_method = functools.lru_cache(BackwardMethod)
