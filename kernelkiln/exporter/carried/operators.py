"""An operation's two `torch.library` operators, with their fake implementations and the autograd formula."""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from kernelkiln.exporter.carried.construction import from_text
from kernelkiln.exporter.carried.fallback import fall_back
from kernelkiln.exporter.carried.layouts import as_promised, empty_in
from kernelkiln.exporter.carried.reference import Reference
from kernelkiln.exporter.carried.routes import Declined, Route, Table
from kernelkiln.exporter.carried.spec import Tensor
from kernelkiln.runtime.gradients import OUTPUT_NAMES, as_outputs

SCHEMA_TYPES = {"tensor": "Tensor", "number": "Scalar", "text": "str"}
MAX_ROUTES = 2**14


class Operators:
    """Both take the inputs, the weights, and the constructor's arguments as text."""

    def __init__(self, table: Table, reference: Reference, route: Callable[[Sequence[Any], str], Route | str]) -> None:
        spec = self._spec = table.spec
        self._table, self._reference, self._forward_route = table, reference, route
        self._kinds = (*spec.kinds, *("tensor" for _ in spec.weights))
        self._has_backward = any(case.backward is not None for case in spec.cases)
        self._output_names = [name for name in OUTPUT_NAMES if name not in spec.inputs]
        self._needs_outputs = any(
            name in kernel.backward_needs for kernel in spec.kernels for name in self._output_names
        )
        self._backward_routes: dict[str, Route | str] = {}

        stem = re.sub(r"\W", "_", f"{table.name.rpartition('.')[0]}_{spec.fingerprint}", flags=re.ASCII)
        names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
        namespace = next(name for name in names if not hasattr(getattr(torch.ops, name), "forward"))
        # Library.define costs a quarter of custom_op's time a call, and does not import the compiler.
        library = self._library = torch.library.Library(namespace, "FRAGMENT")
        given = ", ".join(
            [*(f"{SCHEMA_TYPES[kind]} value{place}" for place, kind in enumerate(self._kinds)), "str init"]
        )
        returns = "Tensor" if spec.returns_tensor else "Tensor[]"
        tags = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
        library.define(f"forward({given}) -> {returns}", tags=tags)
        library.define(
            f"backward({given}, Tensor[] outputs, Tensor?[] grad_outputs, int[] wanted) -> Tensor[]", tags=tags
        )
        for name, real, fake in (
            ("forward", self._forward, self._fake_forward),
            ("backward", self._backward, self._fake_backward),
        ):
            library.impl(name, real, "CompositeExplicitAutograd")
            torch.library.register_fake(f"{namespace}::{name}", fake, lib=library)
        self.forward, self.backward = (
            getattr(getattr(torch.ops, namespace), name).default for name in ("forward", "backward")
        )
        torch.library.register_autograd(self.forward, self._gradients, setup_context=self._save, lib=library)

    def _forward(self, *arguments: Any) -> Any:
        values, init = self._values(arguments), arguments[-1]
        try:
            if isinstance(route := self._forward_route(values, init), str):
                raise Declined(route)
            returned = route.forward(values)
        except Declined as declined:
            fall_back(self._table.name, str(declined))
            returned = self._reference(values, init)
        return self._returned(as_promised(as_outputs(returned), list(self._spec.cases[0].output_orders), values))

    def _fake_forward(self, *arguments: Any) -> Any:
        with _among_real_tensors(arguments), torch.no_grad():
            outputs = as_outputs(self._reference(self._values(arguments), arguments[-1]))
        return self._returned(list(map(empty_in, outputs, self._spec.cases[0].output_orders)))

    def _backward(self, *arguments: Any) -> list[torch.Tensor]:
        values, (init, outputs, grad_outputs, wanted) = self._values(arguments), arguments[-4:]
        if wanted[-1] >= len(self._spec.inputs):  # an optimiser may follow, and some write through .data
            for launchers in self._table.launchers:
                launchers.updates += 1
        try:
            if isinstance(route := self._backward_route(values, init, wanted), str):
                raise Declined(route)
            found = list(map(route.backward(values, outputs, grad_outputs).get, wanted))
        except Declined as declined:
            if self._keeps_less(values, init, wanted):
                raise RuntimeError(f"{self._table.name} cannot give its gradients: {declined}.") from declined
            if self._has_backward:
                fall_back(self._table.name, str(declined))
            found = self._reference.gradients(values, init, grad_outputs, wanted)
        gradients = [
            torch.zeros_like(values[place]) if own is None else own for place, own in zip(wanted, found, strict=True)
        ]
        return as_promised(gradients, list(map(self._order, wanted)), [*values, *outputs, *grad_outputs])

    def _fake_backward(self, *arguments: Any) -> list[torch.Tensor]:
        return [empty_in(arguments[place], self._order(place)) for place in arguments[-1]]

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        """Keeps only what the backward kernel reads, where it is sure that the kernel will run."""
        ctx.wanted = [place for place, value in enumerate(inputs) if torch.is_tensor(value) and value.requires_grad]
        route = self._keeps_less(self._values(inputs), inputs[-1], ctx.wanted)
        needs = (
            route.launchers.kernel.backward_needs
            if route
            else (*self._spec.inputs, *OUTPUT_NAMES * self._needs_outputs)
        )
        ctx.arguments, ctx.places, ctx.dropped = list(inputs), [], {}
        for place, value in enumerate(inputs):
            if isinstance(value, torch.Tensor):
                ctx.arguments[place] = None
                if place >= len(self._spec.inputs) or self._spec.inputs[place] in needs:
                    ctx.places.append(place)
                else:
                    ctx.dropped[place] = (value.shape, value.dtype, value.device)
        outputs = as_outputs(output) if any(name in needs for name in self._output_names) else []
        ctx.save_for_backward(*(inputs[place] for place in ctx.places), *outputs)

    def _gradients(self, ctx: Any, grad_output: Any) -> tuple[torch.Tensor | None, ...]:
        arguments, saved, grad_outputs = list(ctx.arguments), list(ctx.saved_tensors), as_outputs(grad_output)
        for place in ctx.places:
            arguments[place] = saved.pop(0)
        for place, (shape, dtype, device) in ctx.dropped.items():
            arguments[place] = torch.empty((), dtype=dtype, device=device).expand(shape)
        if not torch.is_grad_enabled():
            found = self.backward(*arguments, saved, grad_outputs, ctx.wanted)
        elif ctx.dropped:
            raise RuntimeError(
                f"{self._table.name} has no second derivative here. Use its reference for create_graph=True."
            )
        else:
            fall_back(self._table.name, "a kernel's gradients cannot be differentiated again")
            found = self._reference.gradients(self._values(arguments), arguments[-1], grad_outputs, ctx.wanted, True)
        gradients = dict(zip(ctx.wanted, found, strict=True))
        return tuple(map(gradients.get, range(len(arguments))))

    def _keeps_less(self, values: Sequence[Any], init: str, wanted: Sequence[int]) -> Route | None:
        """The backward route, if it cannot turn out to need the reference, which would need every input."""
        numbers = [number for value in values for number in (value.shape if torch.is_tensor(value) else [value])]
        if not self._has_backward or any(isinstance(number, torch.SymInt | torch.SymFloat) for number in numbers):
            return None
        if isinstance(route := self._backward_route(values, init, wanted), str):
            return None
        kernel = route.launchers.kernel
        return route if kernel.form == "native" and kernel.backward == "method" and route.is_measured else None

    def _backward_route(self, values: Sequence[Any], init: str, wanted: Sequence[int]) -> Route | str:
        if not self._has_backward:
            return "it has no backward kernel"
        described = [(value.shape, value.dtype, value.device) if torch.is_tensor(value) else value for value in values]
        if (found := self._backward_routes.get(key := repr((described, init, list(wanted))))) is None:
            try:
                found = self._table.backward_route(values, init, wanted)
            except Declined as declined:
                found = str(declined)
            if len(self._backward_routes) >= MAX_ROUTES:
                self._backward_routes.clear()
            self._backward_routes[key] = found
        return found

    def _values(self, arguments: Sequence[Any]) -> list[Any]:
        pairs = zip(self._kinds, arguments, strict=False)
        return [from_text(value) if kind == "text" else value for kind, value in pairs]

    def _returned(self, outputs: list[torch.Tensor]) -> Any:
        return outputs[0] if self._spec.returns_tensor else outputs

    def _order(self, place: int) -> tuple[int, ...]:
        verified = self._spec.cases[0].values[place]
        return verified.order if isinstance(verified, Tensor) else ()


@contextlib.contextmanager
def _among_real_tensors(arguments: Sequence[Any]) -> Iterator[None]:
    """The reference may hold tables of its own."""
    modes = [value.fake_mode for value in arguments if hasattr(value, "fake_mode")][:1]
    before = [mode.allow_non_fake_inputs for mode in modes]
    for mode in modes:
        mode.allow_non_fake_inputs = True
    try:
        yield
    finally:
        for mode, allowed in zip(modes, before, strict=True):
            mode.allow_non_fake_inputs = allowed
