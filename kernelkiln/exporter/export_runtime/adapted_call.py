"""Runs a flat operation's kernel for calls that differ from a verified one only in leading dimensions or strides.

The kernel itself sees only verified shapes and strides. Its inputs are reshaped or copied, and its outputs reshaped.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from kernelkiln.exporter.export_runtime import dispatch, fallback
from kernelkiln.exporter.export_runtime.dispatch import ROW_MAJOR, DispatchTable, KernelCall, has_layout, to_layout
from kernelkiln.exporter.export_runtime.equivalence import Computation, Layout, are_equivalent, trace
from kernelkiln.exporter.export_runtime.fallback import NoKernel
from kernelkiln.exporter.export_runtime.reference import FunctionalReference, current_autocast, outside_caller_modes
from kernelkiln.exporter.export_runtime.spec import TensorSpec, VerifiedCase, dense_strides
from kernelkiln.runtime.gradients import as_outputs

NOT_A_BATCH = "the reference was not shown to treat these leading dimensions as one batch"


class Reshape(NamedTuple):
    """A caller's call beside the verified one that computes the same values. Its tensors hold no data."""

    case: VerifiedCase
    own: Sequence[Any]
    flat: Sequence[Any]
    own_outputs: Sequence[torch.Tensor]
    flat_outputs: Sequence[torch.Tensor]


class AdaptedCall(KernelCall):
    """A kernel bound to the caller's shapes, which are a reshape of a verified case's."""

    def __init__(self, table: DispatchTable, reshape: Reshape, init: str, step: str) -> None:
        super().__init__(table, reshape.case, reshape.flat, init, step)
        self._own_shapes, self._flat_shapes, self._own_outputs, self._flat_outputs = (
            [x.shape if isinstance(x, torch.Tensor | Layout) else None for x in values] for values in reshape[1:]
        )
        self.copied: dict[int, tuple[int, ...]] = {}
        """The order that each input is copied into, by its index, if it cannot be viewed as the verified one."""
        self.copies_pay = True

    @property
    def why_it_runs(self) -> str:
        names = ", ".join(self._spec.inputs[index] for index in self.copied)
        change = f"a copy of {names}" if names else "a reshape of the leading dimensions"
        return f"{super().why_it_runs}, after {change}"

    def forward(self, *values: Any) -> Any:
        if not self.copied:
            return super().forward(*values)
        if not (self.copies_pay or fallback.strict):
            raise NoKernel(fallback.COPY_DOES_NOT_PAY)
        dense, alignment = list(values), self.launchers.kernel.alignment
        for index, order in self.copied.items():
            dense[index] = to_layout(values[index], order, alignment)
            if dense[index].data_ptr() % alignment:  # only torch's own allocator promises 512 bytes
                raise NoKernel(dispatch.NOT_ALIGNED.format(alignment))
        return super().forward(*dense)

    def backward(self, values: Sequence[Any], outputs: Sequence[Any], grad_outputs: Sequence[Any]) -> dict[int, Any]:
        flat_outputs, flat_grads = (_reshaped(given, self._flat_outputs) for given in (outputs, grad_outputs))
        found = super().backward(_reshaped(values, self._flat_shapes), flat_outputs, flat_grads)
        return {index: grad.reshape(self._own_shapes[index]) for index, grad in found.items()}

    def _forward(self, launcher: Any, *inputs: Any) -> Any:
        """Takes the views here, so that a replay of this step skips them."""
        returned = super()._forward(launcher, *_reshaped(inputs, self._flat_shapes))
        outputs = _reshaped(as_outputs(returned), self._own_outputs)
        return outputs[0] if self._spec.returns_tensor else tuple(outputs)


def _reshaped(values: Sequence[Any], shapes: Sequence[Any]) -> list[Any]:
    """Detaches each view, since autograd forbids some writes to a view that was made without gradients."""
    pairs = zip(values, shapes, strict=False)
    return [x.reshape(shape).detach() if torch.is_tensor(x) and x.shape != shape else x for x, shape in pairs]


class CallFinder:
    """Finds a call's kernel as it is, or else after a reshape or a copy. Its methods raise NoKernel."""

    def __init__(self, table: DispatchTable, reference: FunctionalReference) -> None:
        self._table, self._reference, self._count = table, reference.with_new_modules(), len(table.spec.inputs)
        ranks = (tuple(len(v.shape) if isinstance(v, TensorSpec) else 0 for v in c.values) for c in table.spec.cases)
        self._ranks = list(dict.fromkeys(ranks))

    def forward_call(self, values: Sequence[Any], init: str) -> KernelCall:
        try:
            return self._table.forward_call(values, init)
        except NoKernel as reason:
            unadapted = str(reason)
        case, flat = self._flattened(values, init)
        if case.forward is None:
            raise NoKernel(dispatch.ONLY_BACKWARD)
        copied = self._to_copy(case, values, flat, self._table.spec.kernels[case.forward].alignment)
        if any(index >= self._count for index in copied):  # a launcher would be prepared again for each copy
            raise NoKernel(unadapted)
        reshape = self._proven(case, values, flat, init)
        if copied and not self._keeps_result_layouts(reshape, values, init):
            raise NoKernel(dispatch.OTHER_STRIDES)
        call = AdaptedCall(self._table, reshape, init, "forward")
        call.copied, call.copies_pay = copied, self._copies_pay(call, values, copied)
        return call

    def backward_call(self, values: Sequence[Any], init: str, wanted: Sequence[int]) -> KernelCall:
        """Finds a backward call by shapes and dtypes alone, since its tensors are copied into the verified layout."""
        case, flat = self._flattened(values, init)
        if case.backward is None or not {*case.gradients, *case.unused}.issuperset(wanted):
            raise NoKernel(dispatch.OTHER_GRADIENTS)
        if all(a is b for a, b in zip(values, flat, strict=True)):
            return KernelCall(self._table, case, values, init, "backward")
        return AdaptedCall(self._table, self._proven(case, values, flat, init), init, "backward")

    def is_unchanged_by_autocast(self, call: KernelCall, values: Sequence[Any], init: str) -> bool:
        """Whether the caller's autocast casts nothing in this call, as for a bfloat16 matmul under bfloat16."""
        if (autocast := current_autocast(call.device.type)) is None:
            return True
        if autocast not in call.holds_under_autocast:
            plain, cast = (self._trace(_layouts(values), init, call.device, dtype) for dtype in (None, autocast))
            call.holds_under_autocast[autocast] = are_equivalent(plain, cast)
        return call.holds_under_autocast[autocast]

    def _flattened(self, values: Sequence[Any], init: str) -> tuple[VerifiedCase, list[Any]]:
        """Finds the case for the call with its leading dimensions merged, and gives placeholders of those shapes."""
        reason = dispatch.OTHER_SHAPES
        for ranks in self._ranks:
            flat = [*map(_with_rank, values[: self._count], ranks), *values[self._count :]]
            try:
                return self._table.find(flat, init, any_layout=True), flat
            except NoKernel as other:
                reason = str(other) if reason == dispatch.OTHER_SHAPES else reason
        raise NoKernel(fallback.EMPTY if reason == dispatch.OTHER_SHAPES and self._is_empty(values, init) else reason)

    def _is_empty(self, values: Sequence[Any], init: str) -> bool:
        """Whether the call has nothing to compute. One empty input among others, such as a new cache, is not that."""
        inputs = [x for x in values[: self._count] if torch.is_tensor(x)]
        if all(x.numel() for x in inputs):
            return False
        if not any(x.numel() for x in inputs):
            return True
        traced = self._trace(_layouts(values), init, inputs[0].device)
        return traced is not None and not any(y.numel() for y in traced.outputs)

    def _proven(self, case: VerifiedCase, values: Sequence[Any], flat: Sequence[Any], init: str) -> Reshape:
        """Traces both calls on dense tensors, since torch chooses among equivalent operators by the strides."""
        orders = [spec.order if isinstance(spec, TensorSpec) else () for spec in case.values]
        layouts = [list(map(_dense, given, orders)) for given in (values, flat)]
        own, verified = (self._trace(given, init, dispatch.only_gpu(flat)) for given in layouts)
        if not (own and verified and are_equivalent(own, verified)):
            raise NoKernel(dispatch.OTHER_STRIDES if layouts[0] == layouts[1] else NOT_A_BATCH)
        for y, flat_y, order in zip(own.outputs, verified.outputs, case.output_orders, strict=True):
            if y.shape != flat_y.shape and not (y.is_contiguous() and _is_row_major(order)):
                raise NoKernel(dispatch.OTHER_STRIDES)
        return Reshape(case, layouts[0], flat, own.outputs, verified.outputs)

    def _keeps_result_layouts(self, reshape: Reshape, values: Sequence[Any], init: str) -> bool:
        """A caller that passes a tensor in channels_last, say, counts on PyTorch's layout for the result."""
        if (traced := self._trace(_layouts(values), init, dispatch.only_gpu(values))) is None:
            return False
        results = zip(traced.outputs, reshape.flat_outputs, reshape.case.output_orders, strict=True)
        return all(has_layout(y, order) if y.shape == flat.shape else y.is_contiguous() for y, flat, order in results)

    def _trace(
        self, layouts: Sequence[Any], init: str, device: torch.device, autocast: str | None = None
    ) -> Computation | None:
        return trace(functools.partial(self._reference, init=init), layouts, device, autocast)

    def _to_copy(
        self, case: VerifiedCase, values: Sequence[Any], flat: Sequence[Any], alignment: int
    ) -> dict[int, tuple[int, ...]]:
        copied = {}
        for index, (value, verified) in enumerate(zip(values, case.values, strict=True)):
            if not isinstance(verified, TensorSpec):
                continue
            order = verified.order if value is flat[index] else ROW_MAJOR[: value.ndim]
            if value is not flat[index] and not _is_row_major(verified.order):
                raise NoKernel(dispatch.OTHER_STRIDES)
            if not has_layout(value, order) or value.data_ptr() % alignment:
                copied[index] = order
        return copied

    def _copies_pay(self, call: KernelCall, values: Sequence[Any], copied: dict[int, tuple[int, ...]]) -> bool:
        """The estimate behind `copy_share` is for copies of whole rows, so one that transposes is taken not to pay."""
        keep_rows = all(not order or values[index].stride(order[-1]) == 1 for index, order in copied.items())
        total = sum(value.nbytes for value in values[: self._count] if torch.is_tensor(value))
        share = call.timed.copy_share if call.timed else 0
        return keep_rows and sum(values[index].nbytes for index in copied) <= share * total


def _with_rank(value: Any, rank: int) -> Any:
    """Gives a tensor of one element's memory, shaped as `value` with its leading dimensions merged, or ones added."""
    if not torch.is_tensor(value) or value.is_nested or value.layout != torch.strided or rank in (0, value.ndim):
        return value
    padded = (1,) * rank + tuple(value.shape)
    split = len(padded) - rank + 1
    shape = (math.prod(padded[:split]), *padded[split:])
    with outside_caller_modes():
        return torch.empty_strided(shape, (0,) * rank, dtype=value.dtype, device=value.device)


def _is_row_major(order: tuple[int, ...]) -> bool:
    return order == ROW_MAJOR[: len(order)]


def _layouts(values: Sequence[Any]) -> list[Any]:
    return [Layout(x.shape, x.stride(), x.dtype) if torch.is_tensor(x) else x for x in values]


def _dense(x: Any, order: tuple[int, ...]) -> Any:
    return Layout(x.shape, dense_strides(x.shape, order), x.dtype) if torch.is_tensor(x) else x
