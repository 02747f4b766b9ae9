"""An operation's gradients: from its backward kernel where that was verified, and else from the reference."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernelkiln.exporter.carried import launchers
from kernelkiln.exporter.carried.fallback import fall_back
from kernelkiln.exporter.carried.reference import Reference
from kernelkiln.exporter.carried.routes import Declined, Route
from kernelkiln.exporter.carried.table import Routes, Table
from kernelkiln.runtime.gradients import OUTPUT_NAMES, as_outputs


class Backward:
    def __init__(self, table: Table, reference: Reference, values_of: Callable[[Sequence[Any]], list[Any]]) -> None:
        """`values_of` gives the inputs and weights among an operator's arguments."""
        spec = self._spec = table.spec
        self._table, self._reference, self._values_of = table, reference, values_of
        self._has_kernel = any(case.backward is not None for case in spec.cases)
        self._output_names = {name for name in OUTPUT_NAMES if name not in spec.inputs}
        self._all_needs = {*spec.inputs, *(name for kernel in spec.kernels for name in kernel.backward_needs)}
        self._routes = Routes()

    def save(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        """Keeps only what the backward kernel reads, where it is sure that the kernel will run."""
        ctx.set_materialize_grads(False)  # a zero for an unused output could meet an infinite slope
        ctx.wanted = [place for place, value in enumerate(inputs) if torch.is_tensor(value) and value.requires_grad]
        needs = self._needs(self._values_of(inputs), inputs[-1], ctx.wanted)
        ctx.arguments, ctx.places, ctx.dropped = list(inputs), [], {}
        for place, value in enumerate(inputs):
            if isinstance(value, torch.Tensor):
                ctx.arguments[place] = None
                if place >= len(self._spec.inputs) or self._spec.inputs[place] in needs:
                    ctx.places.append(place)
                else:
                    ctx.dropped[place] = (value.shape, value.dtype, value.device)
        outputs = [] if self._output_names.isdisjoint(needs) else as_outputs(output)
        ctx.save_for_backward(*(inputs[place] for place in ctx.places), *outputs)

    def formula(self, operator: Callable[..., Any], ctx: Any, grad_output: Any) -> tuple[torch.Tensor | None, ...]:
        """`operator` stands for `gradients` in a traced graph."""
        arguments, saved, seeds = list(ctx.arguments), list(ctx.saved_tensors), as_outputs(grad_output)
        if not (given := [seed for seed in seeds if seed is not None]):
            return (None,) * len(arguments)
        for place in ctx.places:
            arguments[place] = saved.pop(0)
        for place, (shape, dtype, device) in ctx.dropped.items():
            arguments[place] = torch.empty((), dtype=dtype, device=device).expand(shape)
        values, init, is_whole = self._values_of(arguments), arguments[-1], not ctx.dropped
        if torch.is_grad_enabled() or any(map(_is_batched, given)):
            reason = "a kernel's gradients cannot be batched, or differentiated again"
            found = self._by_reference(reason, values, init, seeds, ctx.wanted, is_whole, torch.is_grad_enabled())
        elif torch._C._len_torch_dispatch_stack() or any(type(seed) is not torch.Tensor for seed in given):
            found = operator(*arguments, saved, seeds, ctx.wanted, is_whole)
        else:
            found = self.gradients(values, init, saved, seeds, ctx.wanted, is_whole)
        return tuple(map(dict(zip(ctx.wanted, found, strict=True)).get, range(len(arguments))))

    def gradients(
        self, values: list[Any], init: str, outputs: list[Any], seeds: list[Any], wanted: list[int], is_whole: bool
    ) -> list[torch.Tensor | None]:
        """Unless `is_whole`, the inputs that the kernel does not read are stand-ins."""
        if wanted[-1] >= len(self._spec.inputs):
            launchers.weights_may_change()
        try:
            if isinstance(route := self._route(values, init, wanted), str):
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

    def _needs(self, values: Sequence[Any], init: str, wanted: Sequence[int]) -> set[str]:
        """Every input, wherever the reference could turn out to be needed."""
        numbers = (number for value in values for number in (value.shape if torch.is_tensor(value) else [value]))
        if not self._has_kernel or any(isinstance(number, torch.SymInt | torch.SymFloat) for number in numbers):
            return self._all_needs
        if isinstance(route := self._route(values, init, wanted), str):
            return self._all_needs
        kernel = route.launchers.kernel
        is_sure = kernel.form == "native" and route.is_measured and len(route.case.through) == 1 and not route.failure
        return set(kernel.backward_needs) if is_sure and kernel.backward == "method" else self._all_needs

    def _route(self, values: Sequence[Any], init: str, wanted: Sequence[int]) -> Route | str:
        if not self._has_kernel:
            return "it has no backward kernel"
        described = [(own.shape, own.dtype, own.device) if torch.is_tensor(own) else repr(own) for own in values]
        key = (init, *described, *wanted)
        return self._routes.get(key) or self._routes.learn(key, self._table.backward_route, values, init, wanted)


def _is_batched(tensor: torch.Tensor) -> bool:
    functorch: Any = torch._C._functorch
    return bool(functorch.is_legacy_batchedtensor(tensor) or functorch.is_batchedtensor(tensor))
