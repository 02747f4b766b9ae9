"""An operation's two `torch.library` operators, with their fake implementations."""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from kernelkiln.exporter.export_runtime.backward import Backward
from kernelkiln.exporter.export_runtime.construction import from_text
from kernelkiln.exporter.export_runtime.dispatch import Table
from kernelkiln.exporter.export_runtime.fallback import Declined, fall_back
from kernelkiln.exporter.export_runtime.kernel_call import Route
from kernelkiln.exporter.export_runtime.layouts import as_promised, empty_in
from kernelkiln.exporter.export_runtime.reference import Reference
from kernelkiln.exporter.export_runtime.spec import Tensor
from kernelkiln.runtime.gradients import as_outputs

SCHEMA_TYPES = {"tensor": "Tensor", "number": "Scalar", "text": "str"}
BACKWARD_ARGUMENTS = "Tensor[] outputs, Tensor?[] grad_outputs, int[] wanted, bool is_whole"


class Operators:
    """Both take the inputs, the weights, and the constructor's arguments as text."""

    def __init__(self, table: Table, reference: Reference, route: Callable[[Sequence[Any], str], Route | str]) -> None:
        spec = self._spec = table.spec
        self._name, self._reference, self._forward_route = table.name, reference, route
        self._gradients = Backward(table, reference, self._values)
        self.kinds = (*spec.kinds, *("tensor" for _ in spec.weights))

        stem = re.sub(r"\W", "_", f"{table.name.rpartition('.')[0]}_{spec.fingerprint}", flags=re.ASCII)
        names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
        namespace = next(name for name in names if not hasattr(getattr(torch.ops, name), "forward"))
        # Library.define costs a quarter of custom_op's time a call, and does not import the compiler.
        self._library = torch.library.Library(namespace, "FRAGMENT")
        given = "".join(f"{SCHEMA_TYPES[kind]} value{place}, " for place, kind in enumerate(self.kinds)) + "str init"
        returns = "Tensor" if spec.returns_tensor else "Tensor[]"
        self.forward = self._define("forward", f"({given}) -> {returns}", self._forward, self._fake_forward)
        schema = f"({given}, {BACKWARD_ARGUMENTS}) -> Tensor[]"
        formula = functools.partial(
            self._gradients.formula, self._define("backward", schema, self._backward, self._fake_backward)
        )
        torch.library.register_autograd(self.forward, formula, setup_context=self._gradients.save, lib=self._library)
        save = self._gradients.save

        class Directly(torch.autograd.Function):
            @staticmethod
            def forward(ctx: Any, route: Route, *arguments: Any) -> Any:
                # Autograd would forbid writing to a view that was made in here.
                outputs = [
                    own.detach() if own._is_view() else own for own in as_outputs(route.forward(*arguments[:-1]))
                ]
                save(ctx, arguments, outputs, route)
                return outputs[0] if spec.returns_tensor else tuple(outputs)

            @staticmethod
            def backward(ctx: Any, *grad_outputs: Any) -> Any:
                return None, *formula(ctx, grad_outputs)

        self.directly: Any = None if "text" in self.kinds else Directly.apply
        """Takes a route and the operator's arguments, and does what the operator does in half the time."""

    def _define(self, name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
        tags = [torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides]
        if any(kernel.keeps_state for kernel in self._spec.kernels):
            tags.append(torch.Tag.cudagraph_unsafe)  # Inductor's graphs allow no memory to outlive a call
        self._library.define(name + schema, tags=tags)
        self._library.impl(name, real, "CompositeExplicitAutograd")
        torch.library.register_fake(f"{self._library.ns}::{name}", fake, lib=self._library)
        return getattr(getattr(torch.ops, self._library.ns), name).default

    def _forward(self, *arguments: Any) -> Any:
        values, init = self._values(arguments), arguments[-1]
        try:
            if isinstance(route := self._forward_route(values, init), str):
                raise Declined(route)
            returned = route.forward(*values)
        except Declined as declined:
            fall_back(self._name, str(declined))
            returned = self._reference(values, init)
        return self._returned(as_promised(as_outputs(returned), list(self._spec.cases[0].output_orders), values))

    def _fake_forward(self, *arguments: Any) -> Any:
        with _only_for_its_shapes(arguments), torch.no_grad():
            outputs = as_outputs(self._reference(self._values(arguments), arguments[-1]))
        return self._returned(list(map(empty_in, outputs, self._spec.cases[0].output_orders)))

    def _backward(self, *arguments: Any) -> list[torch.Tensor]:
        values, (init, outputs, seeds, wanted, is_whole) = self._values(arguments), arguments[-5:]
        found = self._gradients.gradients(values, init, outputs, seeds, wanted, is_whole)
        dense = [
            torch.zeros_like(values[at]) if own is None else own.to_dense()
            for at, own in zip(wanted, found, strict=True)
        ]
        return as_promised(dense, list(map(self._order, wanted)), [*values, *outputs, *seeds])

    def _fake_backward(self, *arguments: Any) -> list[torch.Tensor]:
        return [empty_in(arguments[place], self._order(place)) for place in arguments[-2]]

    def _values(self, arguments: Sequence[Any]) -> list[Any]:
        if "text" not in self.kinds:
            return list(arguments[: len(self.kinds)])
        pairs = zip(self.kinds, arguments, strict=False)
        return [from_text(value) if kind == "text" else value for kind, value in pairs]

    def _returned(self, outputs: list[torch.Tensor]) -> Any:
        return outputs[0] if self._spec.returns_tensor else outputs

    def _order(self, place: int) -> tuple[int, ...]:
        verified = self._spec.cases[0].values[place]
        return verified.order if isinstance(verified, Tensor) else ()


@contextlib.contextmanager
def _only_for_its_shapes(arguments: Sequence[Any]) -> Iterator[None]:
    """The reference may hold real tables, and make tensors on the way whose sizes depend on values."""
    with contextlib.ExitStack() as stack:
        for mode in [value.fake_mode for value in arguments if hasattr(value, "fake_mode")][:1]:
            stack.callback(setattr, mode, "allow_non_fake_inputs", mode.allow_non_fake_inputs)
            mode.allow_non_fake_inputs = True
            if mode.shape_env:
                stack.enter_context(mode.shape_env.ignore_fresh_unbacked_symbols())
        yield
