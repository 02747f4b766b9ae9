"""An operation's gradients: from its backward kernel where that was verified, and else from the reference."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from kernelkiln.exporter.export_runtime import launchers
from kernelkiln.exporter.export_runtime.dispatch import MAX_ROUTES, Routes, Table
from kernelkiln.exporter.export_runtime.fallback import Declined, fall_back
from kernelkiln.exporter.export_runtime.kernel_call import Route
from kernelkiln.exporter.export_runtime.reference import Reference
from kernelkiln.exporter.export_runtime.spec import Tensor
from kernelkiln.runtime.gradients import OUTPUT_NAMES, as_outputs


class _Plan(NamedTuple):
    """What a forward call keeps. Arguments go by their places."""

    wanted: list[int]
    route: Route | None
    saved: list[int]
    dropped: dict[int, tuple[torch.Size, torch.dtype, torch.device]]
    saves_outputs: bool


class Backward:
    def __init__(self, table: Table, reference: Reference, values_of: Callable[[Sequence[Any]], list[Any]]) -> None:
        """`values_of` gives the inputs and weights among an operator's arguments."""
        spec = self._spec = table.spec
        self._table, self._reference, self._values_of = table, reference, values_of
        self._has_kernel = any(case.backward is not None for case in spec.cases)
        self._output_names = {name for name in OUTPUT_NAMES if name not in spec.inputs}
        self._all_needs = {*spec.inputs, *(name for kernel in spec.kernels for name in kernel.backward_needs)}
        self._tensors = [place for place, own in enumerate(spec.cases[0].values) if isinstance(own, Tensor)]
        self._routes, self._plans = Routes(), dict[object, _Plan]()

    def save(self, ctx: Any, inputs: Sequence[Any], output: Any, forward: Route | None = None) -> None:
        """Keeps only what the backward kernel reads, where it is sure that the kernel will run."""
        ctx.set_materialize_grads(False)  # a zero for an unused output could meet an infinite slope
        wanted = tuple([place for place in self._tensors if inputs[place].requires_grad])
        if forward is None or (plan := self._plans.get((forward, wanted))) is None:
            plan = self._plan(self._values_of(inputs), inputs[-1], wanted)
            if forward is not None:
                if len(self._plans) >= MAX_ROUTES:
                    self._plans.clear()
                self._plans[forward, wanted] = plan
        ctx.plan, ctx.arguments = plan, [None if place in self._tensors else own for place, own in enumerate(inputs)]
        ctx.save_for_backward(
            *[inputs[place] for place in plan.saved], *(as_outputs(output) if plan.saves_outputs else ())
        )

    def formula(self, operator: Callable[..., Any], ctx: Any, grad_output: Any) -> tuple[torch.Tensor | None, ...]:
        """`operator` stands for `gradients` in a traced graph."""
        arguments, saved, seeds = list(ctx.arguments), list(ctx.saved_tensors), as_outputs(grad_output)
        if not (given := [seed for seed in seeds if seed is not None]):
            return (None,) * len(arguments)
        plan: _Plan = ctx.plan
        for place in plan.saved:
            arguments[place] = saved.pop(0)
        values, init, is_whole = self._values_of(arguments), arguments[-1], not plan.dropped
        if torch.is_grad_enabled() or any(map(_is_batched, given)):
            reason = "a kernel's gradients cannot be batched, or differentiated again"
            found = self._by_reference(reason, values, init, seeds, plan.wanted, is_whole, torch.is_grad_enabled())
        elif torch._C._len_torch_dispatch_stack() or any(type(seed) is not torch.Tensor for seed in given):
            for place, (shape, dtype, device) in plan.dropped.items():
                arguments[place] = torch.empty((), dtype=dtype, device=device).expand(shape)
            found = operator(*arguments, saved, seeds, plan.wanted, is_whole)
        else:
            found = self.gradients(values, init, saved, seeds, plan.wanted, is_whole, plan.route)
        gradients: list[torch.Tensor | None] = [None] * len(arguments)
        for place, gradient in zip(plan.wanted, found, strict=True):
            gradients[place] = gradient
        return tuple(gradients)

    def gradients(
        self,
        values: list[Any],
        init: str,
        outputs: list[Any],
        seeds: list[Any],
        wanted: list[int],
        is_whole: bool,
        known: Route | None = None,
    ) -> list[torch.Tensor | None]:
        """Unless `is_whole`, the inputs that the kernel does not read are stand-ins, or with a `known` route None."""
        if wanted[-1] >= len(self._spec.inputs):
            launchers.weights_may_change()
        try:
            if isinstance(route := known or self._route(values, init, wanted), str):
                raise Declined(route)
            if any(seeds[place] is None for place in route.case.through):
                raise Declined("its backward kernel needs a gradient for each output")
            return list(map(route.backward(values, outputs, seeds).get, wanted))
        except Declined as declined:
            reason = str(declined) if self._has_kernel else None
            return self._by_reference(reason, values, init, seeds, wanted, is_whole, False)

    def _by_reference(
        self,
        why: str | None,
        values: list[Any],
        init: str,
        seeds: list[Any],
        wanted: list[int],
        is_whole: bool,
        again: bool,
    ) -> list[torch.Tensor | None]:
        if not is_whole:
            raise RuntimeError(
                f"{self._table.name} kept too little for the reference, and {why}. Use reference.Model here."
            )
        if why:
            fall_back(self._table.name, why)
        return self._reference.gradients(values, init, seeds, wanted, again)

    def _plan(self, values: Sequence[Any], init: str, wanted: Sequence[int]) -> _Plan:
        route, names = self._sure_route(values, init, wanted), self._spec.inputs
        needs = route.launchers.kernel.backward_needs if route else self._all_needs
        saved = [place for place in self._tensors if place >= len(names) or names[place] in needs]
        dropped = {
            at: (values[at].shape, values[at].dtype, values[at].device) for at in self._tensors if at not in saved
        }
        return _Plan(list(wanted), route, saved, dropped, not self._output_names.isdisjoint(needs))

    def _sure_route(self, values: Sequence[Any], init: str, wanted: Sequence[int]) -> Route | None:
        """None wherever the reference could turn out to be needed, which reads every input."""
        numbers = (number for value in values for number in (value.shape if torch.is_tensor(value) else [value]))
        if not self._has_kernel or any(isinstance(number, torch.SymInt | torch.SymFloat) for number in numbers):
            return None
        if isinstance(route := self._route(values, init, wanted), str):
            return None
        kernel = route.launchers.kernel
        is_sure = kernel.form == "native" and route.is_measured and len(route.case.through) == 1 and not route.failure
        return route if is_sure and kernel.backward == "method" else None

    def _route(self, values: Sequence[Any], init: str, wanted: Sequence[int]) -> Route | str:
        if not self._has_kernel:
            return "it has no backward kernel"
        described = [(own.shape, own.dtype, own.device) if torch.is_tensor(own) else repr(own) for own in values]
        key = (init, *described, *wanted)
        return self._routes.get(key) or self._routes.learn(key, self._table.backward_route, values, init, wanted)


def _is_batched(tensor: torch.Tensor) -> bool:
    functorch: Any = torch._C._functorch
    return bool(functorch.is_legacy_batchedtensor(tensor) or functorch.is_batchedtensor(tensor))
