"""Connects a structured call to autograd: what it saves, and whether its kernel or the reference gives gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch

from kernelkiln.exporter.export_runtime import dispatch, launchers
from kernelkiln.exporter.export_runtime.fallback import NO_BACKWARD_KERNEL, NoKernel
from kernelkiln.exporter.export_runtime.operators import MISSING_GRADIENT, NOT_DIFFERENTIABLE, use_reference_gradients
from kernelkiln.exporter.export_runtime.reference import gradients_of, outside_caller_modes, under_autograd
from kernelkiln.exporter.export_runtime.saved_tensors import predict_saved
from kernelkiln.exporter.export_runtime.spec import KernelSpec, TensorSpec, VerifiedCase, evaluated
from kernelkiln.exporter.export_runtime.structured_call import CallForm, MatchedCase, StructuredCall
from kernelkiln.runtime import hardware
from kernelkiln.runtime.torch_compat import any_requires_grad, dispatch_mode_count, is_batched, is_view

RECORDED_WRITE = "autograd would have to record what it writes in place; call it under torch.no_grad()"
META = torch.device("meta")

Indices = tuple[int, ...]


class TracedOperators(Protocol):
    """The operators that take the place of a kernel's calls in a traced graph."""

    def saving(self, values: Sequence[Any], init: str, *more: Any) -> list[list[Any]]: ...
    def backward(self, values: Sequence[Any], init: str, *more: Any) -> list[Any]: ...


class _Plan(NamedTuple):
    """How one call runs under autograd."""

    owner: Differentiation
    match: MatchedCase
    init: str
    wanted: list[int]
    without_gradient: list[int]  # positions among the new outputs
    forward: StructuredCall | None  # None in a traced graph, as `backward` is
    backward: StructuredCall | None
    saved_names: list[str]  # empty if the backward pass has to run the forward again for them
    sources: list[int | None]  # as in SavedTensor, in a traced graph
    unread: list[int]  # the tensors that the backward kernel leaves alone, if it is sure to work
    dropped: list[int]  # those of them that are not saved
    saves_outputs: bool
    copies_before: bool  # whether it copies the written tensors before the call, for the reference
    copies_after: bool  # and after it, for the backward kernel, since the next call may write them first


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: _Plan, state: torch.Tensor | None, *values: Any) -> Any:
        return plan.owner.forward(ctx, plan, state, values)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return None, None, *ctx.plan.owner.backward(ctx, ctx.plan, grads)


class Differentiation:
    def __init__(self, form: CallForm, operators: TracedOperators) -> None:
        self._form, self._operators, self._name = form, operators, form.table.name
        self._has_kernel = any(case.backward is not None for case in form.table.spec.cases)
        self._through: dict[object, Indices | str] = {}
        self._plans: dict[object, _Plan] = {}

    def differentiable(self, match: MatchedCase, values: Sequence[Any], init: str) -> tuple[Indices, Indices]:
        """Gives the values that need gradients, and the outputs that depend on them. Raises NoKernel."""
        if not (torch.is_grad_enabled() and any_requires_grad(*values)):
            return (), ()
        form, case = self._form, match.case
        wanted = tuple([index for index in form.tensors if values[index].requires_grad])
        if _covers(case, wanted):
            return wanted, case.through
        if not form.spec.written and len(form.new_outputs) == len(case.outputs):
            return wanted, tuple(place for place, output in enumerate(case.outputs) if "float" in output.dtype)
        if (key := (match.number, init, wanted)) not in self._through:
            self._through[key] = self._ask_the_reference(match, init, wanted)
        if isinstance(through := self._through[key], str):
            raise NoKernel(through)
        return wanted, through

    def _ask_the_reference(self, match: MatchedCase, init: str, wanted: Indices) -> Indices | str:
        """Runs it on meta tensors, as it may write under `no_grad`, or detach. Text is a reason to fall back."""
        form, case = self._form, match.case
        sizes = {name: size if type(size) is int else case.sizes[name] for name, size in match.sizes.items()}

        def on_meta(index: int, value: Any) -> Any:
            if not isinstance(value, TensorSpec):
                return evaluated([value], sizes)[0]
            shape, dtype = evaluated(value.shape, sizes), getattr(torch, value.dtype)
            tensor = torch.empty_strided(shape, value.strides_at(sizes), dtype=dtype, device=META)
            return tensor.requires_grad_(index in wanted)

        # The hooks hide this run from any that the caller has set, as activation checkpointing does.
        with outside_caller_modes(), under_autograd(), torch.autograd.graph.saved_tensors_hooks(_same, _same):
            values = [on_meta(*pair) for pair in enumerate(case.values)]
            try:
                outputs = form.reference_outputs(values, init, None)
            except Exception:
                return RECORDED_WRITE if form.spec.written else "the gradients of the views that it returns are unknown"
        through = tuple(place for place, output in enumerate(outputs) if output.requires_grad)
        needs_old_values = not set(through).isdisjoint(form.new_outputs)
        is_recorded = any(values[i].grad_fn or (needs_old_values and i in wanted) for i in form.spec.written)
        return RECORDED_WRITE if is_recorded else through

    def record(
        self,
        match: MatchedCase,
        call: StructuredCall | None,
        values: Sequence[Any],
        init: str,
        state: torch.Tensor | None,
        wanted: Indices,
        through: Indices,
    ) -> list[Any]:
        """Runs the forward pass under autograd, by `call` or else by an operator. Gives the new outputs."""
        if (plan := self._plans.get((call, wanted))) is None:
            plan = self._plan(match, call, values, init, wanted, through)
            if call:
                if len(self._plans) >= dispatch.MAX_CACHED_CALLS:
                    self._plans.clear()
                self._plans[call, wanted] = plan
        elif plan.forward is not call:  # the backward's kernel does the forward pass, and has its own alignment
            self._form.call(values, init, match.case.autocast, "backward")
        return list(_Function.apply(plan, state, *values))  # type: ignore[no-untyped-call]

    def _plan(
        self,
        match: MatchedCase,
        call: StructuredCall | None,
        values: Sequence[Any],
        init: str,
        wanted: Indices,
        through: Indices,
    ) -> _Plan:
        form, case = self._form, match.case
        kernel = self._kernel(case, wanted)
        names, sources = form.saved_names(kernel) if kernel else [], list[int | None]()
        is_sure = bool(
            kernel
            and (kernel.form, kernel.backward) == ("native", "method")
            and kernel.capturable
            and hardware.capability(form.device_of(values)) == case.capability
        )
        backward = form.backward_call(values, init, match.number) if kernel and call else None
        if call and names and case.backward != case.forward:
            call = form.call(values, init, case.autocast, "backward")
        elif names and not call:
            predicted = predict_saved(form, match, values, init) if is_sure else None
            names, sources, is_sure = (
                (names, [saved.source for saved in predicted], True) if predicted else ([], [], False)
            )
        read = form.read_by_backward(kernel) if kernel and is_sure else set(form.tensors)
        unread = [index for index in form.tensors if index not in read]
        # With several gradients one may be missing, and then the reference needs every input.
        is_certain = is_sure and len(set(case.through) & set(form.new_outputs)) == 1
        return _Plan(
            owner=self,
            match=match,
            init=init,
            wanted=list(wanted),
            without_gradient=[index for index, place in enumerate(form.new_outputs) if place not in through],
            forward=call,
            backward=backward,
            saved_names=names,
            sources=sources,
            unread=unread,
            dropped=unread if is_certain else [],
            saves_outputs=bool(kernel and form.reads_outputs(kernel)),
            copies_before=bool(form.spec.written) and not is_certain,
            copies_after=bool(kernel),
        )

    def forward(self, ctx: Any, plan: _Plan, state: torch.Tensor | None, values: Sequence[Any]) -> tuple[Any, ...]:
        form, written = self._form, self._form.spec.written
        if plan.forward:
            before = [values[index].clone() for index in written] if plan.copies_before else []
            outputs, by_name = plan.forward.run(values, state)
            after = [values[index].clone() for index in written] if plan.copies_after else []
            # Autograd would forbid writing to a view that was made in here.
            outputs, saved = [y.detach() if is_view(y) else y for y in outputs], [by_name[n] for n in plan.saved_names]
        else:
            kept = [place for place, source in enumerate(plan.sources) if source is None] if plan.sources else None
            more = (plan.match.number, state, kept, plan.copies_before, plan.copies_after)
            outputs, slots, before, after = self._operators.saving(values, plan.init, *more)
            before = before if plan.copies_before else []
            known: list[Any] = [*values, state, *outputs]
            saved = [slots[place] if source is None else known[source] for place, source in enumerate(plan.sources)]
        ctx.set_materialize_grads(False)  # a zero for an unused output could meet an infinite slope
        ctx.mark_non_differentiable(*[outputs[index] for index in plan.without_gradient])
        values = list(values)
        for place, index in enumerate(written):
            values[index] = after[place] if plan.copies_after else before[place]
        ctx.plan, ctx.held = plan, [index for index in form.tensors if index not in plan.dropped]
        ctx.shapes = {index: (values[index].shape, values[index].dtype, values[index].device) for index in plan.unread}
        ctx.values = [None if torch.is_tensor(value) else value for value in values]
        held = [values[index] for index in ctx.held]
        ctx.save_for_backward(state, *held, *saved, *before, *(outputs if plan.saves_outputs else ()))
        return tuple(outputs)

    def backward(self, ctx: Any, plan: _Plan, grads: Sequence[Any]) -> list[torch.Tensor | None]:
        form, values, (state, *rest) = self._form, list(ctx.values), ctx.saved_tensors
        gradients: list[torch.Tensor | None] = [None] * len(values)
        if not (given := [grad for grad in grads if grad is not None]):
            return gradients
        for index in ctx.held:
            values[index] = rest.pop(0)
        saved = [rest.pop(0) for _ in plan.saved_names]
        before = [rest.pop(0) for _ in form.spec.written] if plan.copies_before else []
        case, saved_all = plan.match.case, not plan.dropped and len(before) == len(form.spec.written)
        more = (plan.match.number, state, rest, list(grads), saved, before, plan.wanted)
        if torch.is_grad_enabled() or any(map(is_batched, given)):
            use_reference_gradients(self._name, NOT_DIFFERENTIABLE, saved_all)
            found = self._by_reference(
                values, plan.init, case, state, grads, before, plan.wanted, torch.is_grad_enabled()
            )
        elif dispatch_mode_count() or any(type(grad) is not torch.Tensor for grad in given):
            # The compiler keeps only the tensors that the operator is given.
            left_out = plan.unread if self._has_all(case, grads) else plan.dropped
            for index in left_out:
                shape, dtype, device = ctx.shapes[index]
                values[index] = torch.empty((), dtype=dtype, device=device).expand(shape)
            found = self._operators.backward(values, plan.init, *more, saved_all and not left_out)
        else:
            if plan.dropped and not plan.backward:  # the forward pass ran under a dispatch mode
                for index, (shape, dtype, device) in ctx.shapes.items():
                    values[index] = torch.empty((), dtype=dtype, device=device).expand(shape)
            found = self.gradients(values, plan.init, *more, saved_all, plan.backward)
        for index, gradient in zip(plan.wanted, found, strict=True):
            gradients[index] = gradient
        return gradients

    def gradients(
        self,
        values: list[Any],
        init: str,
        number: int,
        state: torch.Tensor | None,
        outputs: list[Any],
        grads: list[Any],
        saved: list[Any],
        before: list[Any],
        wanted: list[int],
        saved_all: bool,
        known: StructuredCall | None = None,
    ) -> list[torch.Tensor | None]:
        """Computes the gradients on real tensors. `before` has the written tensors as they were before the call."""
        form, case = self._form, self._form.cases[number]
        if wanted[-1] >= form.count:
            launchers.weights_may_change()
        try:
            if not (kernel := self._kernel(case, wanted)):
                raise NoKernel(dispatch.OTHER_GRADIENTS if self._has_kernel else NO_BACKWARD_KERNEL)
            if not self._has_all(case, grads):
                raise NoKernel(MISSING_GRADIENT)
            call, by_name = (
                known or form.backward_call(values, init, number),
                zip(form.saved_names(kernel), saved, strict=False),
            )
            return list(map(call.gradients(values, outputs, grads, dict(by_name), state).get, wanted))
        except NoKernel as reason:
            use_reference_gradients(self._name, str(reason), saved_all)
            return self._by_reference(values, init, case, state, grads, before, wanted, False)

    def _by_reference(
        self,
        values: list[Any],
        init: str,
        case: VerifiedCase,
        state: torch.Tensor | None,
        grads: Sequence[Any],
        before: list[Any],
        wanted: list[int],
        graph: bool,
    ) -> list[torch.Tensor | None]:
        """Runs the reference again, with the forward's mask, and lets it write only copies."""
        form, values = self._form, list(values)
        for index, old in zip(form.spec.written, before, strict=True):
            values[index] = old.clone()

        def forward(args: list[Any]) -> list[Any]:
            outputs = form.reference_outputs(args, init, case.autocast, state)
            return [outputs[place] for place in form.new_outputs]

        return gradients_of(forward, values, grads, wanted, graph)

    def _kernel(self, case: VerifiedCase, wanted: Sequence[int]) -> KernelSpec | None:
        if case.backward is None or not _covers(case, wanted):
            return None
        return self._form.table.spec.kernels[case.backward]

    def _has_all(self, case: VerifiedCase, grads: Sequence[Any]) -> bool:
        pairs = zip(self._form.new_outputs, grads, strict=True)
        return all(grad is not None for place, grad in pairs if place in case.through)


def _covers(case: VerifiedCase, wanted: Sequence[int]) -> bool:
    """Whether the task's backward pass includes these gradients."""
    return {*case.gradients, *case.unused}.issuperset(wanted)


def _same(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach()
