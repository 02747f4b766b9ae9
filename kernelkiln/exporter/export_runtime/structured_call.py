"""Matches a structured call against its form's verified cases, and runs a kernel's passes on real tensors."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from kernelkiln.exporter.export_runtime import dispatch
from kernelkiln.exporter.export_runtime.dispatch import DispatchTable, KernelCall, KernelCallCache
from kernelkiln.exporter.export_runtime.fallback import InterruptedWrite, NoKernel
from kernelkiln.exporter.export_runtime.launcher_step import LauncherStep
from kernelkiln.exporter.export_runtime.nesting import Nesting
from kernelkiln.exporter.export_runtime.operation import is_literal
from kernelkiln.exporter.export_runtime.reference import FunctionalReference, outside_caller_modes, under_autocast
from kernelkiln.exporter.export_runtime.spec import KernelSpec, TensorSpec, VerifiedCase, evaluated
from kernelkiln.exporter.export_runtime.views import OVERLAP, OverlapCheck, overlap_when_traced, view_of
from kernelkiln.runtime import hardware
from kernelkiln.runtime.dropout import DropoutMode, call_with_state
from kernelkiln.runtime.gradients import OUTPUT_NAMES, call_saving, reads_outputs
from kernelkiln.runtime.strides import copy_into
from kernelkiln.runtime.torch_compat import tree_leaves

_layout_of = operator.attrgetter("shape", "dtype", "device")


class MatchedCase(NamedTuple):
    """A verified case that holds for a call, with the values of its ranged sizes. Those may be symbolic."""

    number: int
    case: VerifiedCase
    sizes: Mapping[str, int]


class CallForm:
    """The verified cases of one form. Its methods take a call's values, and raise NoKernel if none holds for them."""

    def __init__(
        self, table: DispatchTable, number: int, nesting: Nesting, reference: FunctionalReference, whole: Sequence[int]
    ) -> None:
        """`whole` has the positions of the outputs that are one of the values, and no mere view of it."""
        self.table, self.spec, self.nesting, self._reference = table, table.spec.forms[number], nesting, reference
        self.kinds = (*self.spec.kinds, *("tensor" for _ in table.spec.weights))
        self.count, self._whole = len(self.spec.inputs), whole
        self.tensors = [index for index, kind in enumerate(self.kinds) if kind == "tensor"]
        self.new_outputs = [place for place, base in enumerate(self.spec.views) if base is None]
        """The positions of the outputs that are no views. Only those cross an operator."""
        self.cases = {index: case for index, case in enumerate(table.spec.cases) if case.form == number}
        self._literals = [index for index, kind in enumerate(self.kinds) if kind != "tensor"]
        self._written_tensors = {self.tensors.index(index) for index in self.spec.written}
        self._calls = KernelCallCache()

    def device_of(self, values: Sequence[Any]) -> torch.device:
        if not isinstance(first := values[self.tensors[0]], torch.Tensor):
            raise NoKernel(dispatch.WRONG_KIND)
        return first.device

    def match(self, values: Sequence[Any], init: str, autocast: str | None) -> MatchedCase:
        """Prefers a case that was measured on this GPU's architecture. It reads no address, so tensors may be fake."""
        cases = [item for item in self.cases.items() if item[1].autocast == autocast]
        if not cases:
            verified = next(iter(self.cases.values())).autocast
            raise NoKernel(
                f"the kernel was verified {f'under autocast to {verified}' if verified else 'without autocast'}"
            )
        given, device = dispatch.described_call(values, init), dispatch.only_gpu(values)
        reason, capability = dispatch.OTHER_SHAPES, hardware.capability(device)
        # Comparing a symbolic size with a named shape's would compile a graph for that size alone.
        is_symbolic = any(isinstance(size, torch.SymInt) for index in self.tensors for size in values[index].shape)
        # A forward that writes is matched again as it runs, and must then save what this case's backward reads.
        is_symbolic &= not self.spec.written or len({case.backward for _, case in cases}) == 1

        def priority(item: tuple[int, VerifiedCase]) -> tuple[bool, bool]:
            return item[1].capability != capability, is_symbolic and not item[1].ranges

        for number, case in sorted(cases, key=priority):
            if (sizes := case.sizes_for(self.table.patterns[number], given)) is None:
                continue
            if not all(has_strides(values[index], case.values[index], sizes) for index in self.tensors):
                reason = dispatch.OTHER_STRIDES
            elif case.forward is None:
                reason = dispatch.ONLY_BACKWARD
            else:
                self.table.architectures.require(case, device)
                return MatchedCase(number, case, sizes)
        raise NoKernel(reason)

    def traced_match(self, values: Sequence[Any], init: str, autocast: str | None) -> MatchedCase:
        """Decides for a traced call. The comparisons of symbolic sizes become guards of its graph."""
        try:
            found, tensors = self.match(values, init, autocast), [values[index] for index in self.tensors]
            if self.spec.written and overlap_when_traced(tensors, self._written_tensors):
                raise NoKernel(OVERLAP)
        except RuntimeError as error:
            raise NoKernel("its sizes depend on a tensor's values") from error
        return found

    def rematch(self, values: Sequence[Any], init: str, number: int) -> MatchedCase:
        """Finds the sizes again inside an operator, for the case that was chosen as its graph was traced."""
        case = self.cases[number]
        if (sizes := case.sizes_for(self.table.patterns[number], dispatch.described_call(values, init))) is None:
            raise RuntimeError(f"{self.table.name} was traced for other shapes than these.")
        return MatchedCase(number, case, sizes)

    def call(self, values: Sequence[Any], init: str, autocast: str | None, step: str = "forward") -> StructuredCall:
        """Finds the kernel that runs this call's forward pass: the case's for that `step`. Every real call is here."""
        tensors = [values[index] for index in self.tensors] if self._literals else values
        literals = [values[index] for index in self._literals]
        if not all(map(is_literal, literals)):
            raise NoKernel(dispatch.WRONG_KIND)
        context, (known, guard, call) = (init, autocast, step, repr(literals)), self._calls.recent
        if context != known or not guard(*tensors):
            call = self._by_layouts(context, values, tensors)
        addresses = list(map(torch.Tensor.data_ptr, tensors))
        if functools.reduce(operator.or_, addresses) % (alignment := call.launchers.kernel.alignment):
            raise NoKernel(dispatch.NOT_ALIGNED.format(alignment))
        if call.overlaps and call.overlaps.finds_overlap(addresses):
            raise NoKernel(OVERLAP)
        return call  # type: ignore[no-any-return]

    def _by_layouts(self, context: tuple[Any, ...], values: Sequence[Any], tensors: Sequence[Any]) -> StructuredCall:
        if not set(map(type, tensors)).issubset(dispatch.TENSORS):
            raise NoKernel(dispatch.WRONG_KIND)
        try:
            max(map(torch.Tensor.data_ptr, tensors))  # only a strided tensor has one
            key = (context, *map(_layout_of, tensors), *map(torch.Tensor.stride, tensors))
        except RuntimeError:
            raise NoKernel(dispatch.NOT_STRIDED) from None
        call = self._calls.get(key) or self._calls.add(key, self._new_call, values, *context[:3])
        if not isinstance(call, StructuredCall):
            raise NoKernel(str(call))
        self._calls.remember(context, tensors, call)
        return call

    def backward_call(self, values: Sequence[Any], init: str, number: int) -> StructuredCall:
        """Finds a case's backward kernel by shapes alone, since its tensors are copied into the verified layout."""
        key = (init, number, *[_layout_of(x) if isinstance(x, torch.Tensor) else repr(x) for x in values])
        call = self._calls.get(key) or self._calls.add(
            key, lambda: StructuredCall(self, self.rematch(values, init, number), values, init, "backward")
        )
        assert isinstance(call, StructuredCall)
        return call

    def _new_call(self, values: Sequence[Any], init: str, autocast: str | None, step: str) -> StructuredCall:
        call = StructuredCall(self, self.match(values, init, autocast), values, init, step)
        if self.spec.written:
            call.overlaps = OverlapCheck([values[index] for index in self.tensors], self._written_tensors)
        return call

    def with_views(
        self, match: MatchedCase, values: Sequence[Any], new: Sequence[Any], is_traced: bool = False
    ) -> list[Any]:
        """Gives all the outputs, from those that are no views."""
        outputs, rest = [], iter(new)
        for place, base in enumerate(self.spec.views):
            if base is None or place in self._whole:
                outputs.append(next(rest) if base is None else values[base])
            else:
                outputs.append(view_of(values[base], match.case.outputs[place], match.sizes, is_traced))
        return outputs

    def reference_outputs(
        self, values: Sequence[Any], init: str, autocast: str | None, state: torch.Tensor | None = None
    ) -> list[Any]:
        """Runs the reference on flat values. With a `state`, it drops the elements that the kernel would."""

        def forward(*args: Any, **kwargs: Any) -> Any:
            return self._reference.run(args, kwargs, values[self.count :], init, values)

        device = self.device_of(values)
        masks = contextlib.nullcontext() if state is None else DropoutMode(state).active()
        with under_autocast(autocast, device.type), masks:
            return self.nesting.outputs_of(forward, values[: self.count], device)

    def saved_names(self, kernel: KernelSpec) -> list[str]:
        """Names the tensors that a kernel's forward has to save for its backward."""
        return [name for name in kernel.backward_needs if name not in (*self.spec.arguments, *OUTPUT_NAMES)]

    def reads_outputs(self, kernel: KernelSpec) -> bool:
        return reads_outputs(kernel.backward_needs, self.spec.arguments)

    def read_by_backward(self, kernel: KernelSpec) -> set[int]:
        """Gives the indices of the values that a kernel's backward method gets."""
        named = (index for name in kernel.backward_needs for index in self.nesting.leaves_of.get(name, ()))
        bases = (base for base in self.spec.views if base is not None and self.reads_outputs(kernel))
        return {*named, *bases, *self._literals, *range(self.count, len(self.kinds))}


class StructuredCall(KernelCall):
    """A kernel bound to one verified case of a form, and to a device."""

    def __init__(self, form: CallForm, match: MatchedCase, values: Sequence[Any], init: str, step: str) -> None:
        super().__init__(form.table, match.case, values, init, step)
        if "eager" not in self.slower:  # a library cannot start during a capture, and a write cannot be run twice
            self.slower.pop("graph", None)
        self.match, self._form, self._device_type = match, form, self.device.type
        self.overlaps: OverlapCheck | None = None
        self._read = form.read_by_backward(self.launchers.kernel)
        self._saved_names = form.saved_names(self.launchers.kernel)
        self._saved_layouts: list[object] | None = None
        self._updated = {self._spec.weights.index(name): self.launchers.path_of(name) for name in self._spec.updated}

    def run(self, values: Sequence[Any], state: torch.Tensor | None) -> tuple[list[Any], dict[str, torch.Tensor]]:
        """Gives the outputs that are no views, and what the launcher saved. Raises NoKernel only before any write."""
        return self._run(self._forward_step, (state, *values[: self._count]), values[self._count :])  # type: ignore[no-any-return]

    def gradients(
        self,
        values: Sequence[Any],
        outputs: Sequence[Any],
        grads: Sequence[Any],
        saved: Mapping[str, torch.Tensor],
        state: torch.Tensor | None,
    ) -> dict[int, Any]:
        """Gives the gradients by the values' indices. `outputs` and `grads` are for the outputs that are no views.

        Without the tensors that its forward saves, it runs that again.
        """
        form, case, kernel, sizes = self._form, self.case, self.launchers.kernel, self.match.sizes
        needs_forward = bool(self._saved_names) and not saved
        if needs_forward and form.spec.written:
            raise NoKernel("its backward kernel needs saved tensors, and another forward call would repeat its writes")

        def conforming(tensor: Any, verified: Any) -> Any:
            return to_strides(tensor, verified, sizes, kernel.alignment) if torch.is_tensor(tensor) else tensor

        def dense(tensor: torch.Tensor, verified: TensorSpec) -> torch.Tensor:
            return dispatch.to_layout(tensor, verified.order, kernel.alignment)

        reads_all = needs_forward or kernel.backward == "autograd"
        pairs = enumerate(zip(values, case.values, strict=True))
        values = [conforming(*pair) if reads_all or index in self._read else None for index, pair in pairs]
        if needs_forward:
            saved = self.run(values, state)[1]
        ys: list[Any] = [None] * len(case.outputs)
        if form.reads_outputs(kernel):
            ys = list(map(dense, form.with_views(self.match, values, outputs), case.outputs))
        given = dict(zip(form.new_outputs, grads, strict=True))
        all_grads: list[Any] = [None] * len(case.outputs)
        for place in case.through:  # autograd itself takes a view's gradient to the tensor that it views
            output = case.outputs[place]
            all_grads[place] = dense(given[place], output) if place in given else self._zeros(output)
        kept = [saved[name] for name in self._saved_names]
        arguments = (*values[: self._count], *ys, *all_grads, *kept)
        if kernel.backward == "autograd":
            found = call_with_state(state, self._run, self._backward_step, arguments, values[self._count :])
        else:
            with under_autocast(None):
                found = self._run(self._step_for(kept), arguments, values[self._count :])
        return dict(zip(case.gradients, found, strict=True))

    def _step_for(self, saved: Sequence[torch.Tensor]) -> LauncherStep:
        """Nothing has verified the saved tensors' layouts, so only those of the first call may be replayed."""
        layouts: list[object] = [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in saved]
        self._saved_layouts = self._saved_layouts or layouts
        return self._backward_step if layouts == self._saved_layouts else self._unrecorded_backward_step

    @functools.cached_property
    def _unrecorded_backward_step(self) -> LauncherStep:
        return LauncherStep(self._by_method, self.launchers, may_record=False)

    def _zeros(self, output: TensorSpec) -> torch.Tensor:
        return empty_dense(output, self.match.sizes, self.device).zero_()

    def _call(self, step: LauncherStep, launcher: Any, arguments: Sequence[Any], weights: Sequence[Any]) -> Any:
        """Points the launcher's own tensors that calls write at the caller's, and accounts for a forward's writes."""
        for index, path in self._updated.items():
            _point_at(operator.attrgetter(path)(launcher), weights[index])
        if step is not self._forward_step or not (written := self._form.spec.written):
            return step(launcher, arguments)
        try:
            results = step(launcher, arguments)
            for index, path in self._updated.items():
                _take_assignment(launcher, path, weights[index])
        except (torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except Exception as error:
            self.failure = dispatch.failure_text(error)
            advice = "The tensors that it writes may be partly updated. Later calls like this run the reference"
            raise InterruptedWrite(f"{self._name} failed: {self.failure}. {advice}.") from error
        finally:
            values = (*arguments[1:], *weights)
            torch.autograd.graph.increment_version([values[index] for index in written])
        return results

    def _forward(self, launcher: Any, *arguments: Any) -> Any:
        """Takes the dropout state, then the inputs."""
        outputs, saved = call_with_state(arguments[0], call_saving, self._outputs_of, launcher, arguments[1:])
        return [outputs[place] for place in self._form.new_outputs], saved

    def _outputs_of(self, launcher: Any, inputs: Sequence[Any]) -> list[Any]:
        with under_autocast(self.case.autocast, self._device_type):
            outputs = self._form.nesting.outputs_of(launcher.forward, inputs, self.device, is_verified=True)
        if self.launchers.kernel.form == "native":
            return outputs
        pairs = zip(outputs, self.case.outputs, strict=True)
        return [y if verified.shape else y.reshape(()) for y, verified in pairs]  # the judge accepts (1,) for a scalar

    def _by_method(self, launcher: Any, *arguments: Any) -> list[Any]:
        (inputs, outputs, grads, kept), nesting = self._parts(arguments), self._form.nesting
        method = dispatch.backward_method(type(launcher).backward, self._form.spec.arguments)
        output, grad = (nesting.returned(flat, self.device) for flat in (outputs, grads))
        saved = dict(zip(self._saved_names, kept, strict=True))
        given = method.arguments(nesting.arguments(inputs, self.device), output, grad, saved)
        return list(tree_leaves(launcher.backward(*given)))


def _point_at(held: torch.Tensor, weight: torch.Tensor) -> None:
    if held.data_ptr() != weight.data_ptr():
        held.set_(weight.untyped_storage(), weight.storage_offset(), weight.shape, weight.stride())


def _take_assignment(launcher: Any, path: str, weight: torch.Tensor) -> None:
    """If the launcher assigned to this attribute, moves the new values to the caller's tensor, and points it back."""
    prefix, _, name = path.rpartition(".")
    owner = launcher.get_submodule(prefix)
    if (held := getattr(owner, name)).data_ptr() != weight.data_ptr():
        weight.detach().copy_(held)
        if not isinstance(held, torch.nn.Parameter):  # the launcher may have returned this very tensor too
            with outside_caller_modes():
                setattr(owner, name, held := torch.empty(0, dtype=weight.dtype, device=weight.device))
        _point_at(held, weight)


def has_strides(tensor: torch.Tensor, verified: TensorSpec, sizes: Mapping[str, int]) -> bool:
    """Ignores the strides that are arbitrary: at size 1, and in an empty tensor."""
    if verified.strides is None:
        return dispatch.has_layout(tensor, verified.order)
    strides = zip(tensor.shape, tensor.stride(), verified.strides_at(sizes), strict=True)
    return tensor.numel() == 0 or all(size == 1 or stride == wanted for size, stride, wanted in strides)


def to_strides(tensor: torch.Tensor, verified: TensorSpec, sizes: Mapping[str, int], alignment: int) -> torch.Tensor:
    """Gives the tensor itself if it has the verified strides and this alignment, or else a copy that has."""
    if has_strides(tensor, verified, sizes) and not tensor.data_ptr() % alignment:
        return tensor
    return copy_into(tensor.new_empty_strided(tensor.shape, verified.strides_at(sizes)), tensor)


def empty_dense(verified: TensorSpec, sizes: Mapping[str, int], device: torch.device) -> torch.Tensor:
    shape, dtype = evaluated(verified.shape, sizes), getattr(torch, verified.dtype)
    return torch.empty_permuted(shape, verified.order, dtype=dtype, device=device)
