"""Defines an operation's forward and backward `torch.library` operators, their fakes and their autograd formula."""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from kernelkiln.exporter.export_runtime import dispatch, launchers
from kernelkiln.exporter.export_runtime.adapted_call import CallFinder
from kernelkiln.exporter.export_runtime.dispatch import DispatchTable, KernelCall, KernelCallCache
from kernelkiln.exporter.export_runtime.fallback import NO_BACKWARD_KERNEL, NoKernel, fall_back
from kernelkiln.exporter.export_runtime.reference import FunctionalReference, parse_literal
from kernelkiln.exporter.export_runtime.spec import OperationSpec, TensorSpec
from kernelkiln.runtime.gradients import as_outputs, reads_outputs
from kernelkiln.runtime.torch_compat import dispatch_mode_count, is_batched, is_view

SCHEMA_TYPES = {"tensor": "Tensor", "number": "Scalar", "text": "str"}
BACKWARD_ARGUMENTS = "Tensor[] outputs, Tensor?[] grad_outputs, int[] wanted, bool saved_all"
NOT_DIFFERENTIABLE = "a kernel's gradients cannot be batched, or differentiated again"
MISSING_GRADIENT = "its backward kernel needs a gradient for each output"


def new_library(table: DispatchTable) -> torch.library.Library:
    """Opens a namespace of the operation's own, in which it has to define `forward`."""
    stem = re.sub(r"\W", "_", f"{table.name.rpartition('.')[0]}_{table.spec.fingerprint}", flags=re.ASCII)
    names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
    namespace = next(name for name in names if not hasattr(getattr(torch.ops, name), "forward"))
    # Library.define costs a quarter of custom_op's time a call, and does not import the compiler.
    return torch.library.Library(namespace, "FRAGMENT")


def define_operator(
    library: torch.library.Library,
    spec: OperationSpec,
    name: str,
    schema: str,
    real: Callable[..., Any],
    fake: Callable[..., Any],
) -> Any:
    """Defines an operator that compilers keep as it is."""
    tags = [torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides]
    if spec.updated or any(kernel.keeps_state for kernel in spec.kernels):
        tags.append(torch.Tag.cudagraph_unsafe)  # Inductor's graphs allow no memory to outlive a call
    library.define(name + schema, tags=tags)
    library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{library.ns}::{name}", fake, lib=library)
    return getattr(getattr(torch.ops, library.ns), name).default


class Operators:
    """Registers both operators. Each takes the inputs, the weights, and the constructor's arguments as text."""

    def __init__(
        self, table: DispatchTable, reference: FunctionalReference, finder: CallFinder, find_call: Callable[..., Any]
    ) -> None:
        spec = self._spec = table.spec
        self._name, self._reference, self._forward_call = table.name, reference, find_call
        self._gradients = BackwardPass(table, reference, finder, self._values)
        self.kinds = (*spec.kinds, *("tensor" for _ in spec.weights))

        self._library = new_library(table)
        given = "".join(f"{SCHEMA_TYPES[kind]} value{index}, " for index, kind in enumerate(self.kinds)) + "str init"
        returns = "Tensor" if spec.returns_tensor else "Tensor[]"
        self.forward = self._define("forward", f"({given}) -> {returns}", self._forward, self._fake_forward)
        schema = f"({given}, {BACKWARD_ARGUMENTS}) -> Tensor[]"
        backward = self._define("backward", schema, self._backward, self._fake_backward)
        formula, save = functools.partial(self._gradients.formula, backward), self._gradients.save
        torch.library.register_autograd(self.forward, formula, setup_context=save, lib=self._library)

        class EagerFunction(torch.autograd.Function):
            @staticmethod
            def forward(ctx: Any, call: KernelCall, *arguments: Any) -> Any:
                # Autograd would forbid writing to a view that was made in here.
                outputs = [y.detach() if is_view(y) else y for y in as_outputs(call.forward(*arguments[:-1]))]
                save(ctx, arguments, outputs, call)
                return outputs[0] if spec.returns_tensor else tuple(outputs)

            @staticmethod
            def backward(ctx: Any, *grad_outputs: Any) -> Any:
                return None, *formula(ctx, grad_outputs)

        self.eager_apply: Any = None if "text" in self.kinds else EagerFunction.apply
        """Takes a KernelCall and the operator's arguments, and does the operator's work in half the host time."""

    def _define(self, name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
        return define_operator(self._library, self._spec, name, schema, real, fake)

    def _forward(self, *arguments: Any) -> Any:
        values, init = self._values(arguments), arguments[-1]
        try:
            if isinstance(call := self._forward_call(values, init), NoKernel):
                raise NoKernel(*call.args)
            # In here PyTorch would save no host time, so it must be faster on the device too.
            if "graph" in call.slower and (why := call.why_pytorch(False)):
                raise NoKernel(why)
            returned = call.forward(*values)
        except NoKernel as reason:
            fall_back(self._name, str(reason))
            returned = self._reference(values, init)
        orders = self._spec.cases[0].output_orders
        return self._returned(dispatch.as_operator_results(as_outputs(returned), orders, values))

    def _fake_forward(self, *arguments: Any) -> Any:
        mode = next((value.fake_mode for value in arguments if hasattr(value, "fake_mode")), None)
        with allowing_real_tensors(mode), torch.no_grad():
            outputs = as_outputs(self._reference(self._values(arguments), arguments[-1]))
        return self._returned(list(map(dispatch.empty_in_order, outputs, self._spec.cases[0].output_orders)))

    def _backward(self, *arguments: Any) -> list[torch.Tensor]:
        values, (init, outputs, grads, wanted, saved_all) = self._values(arguments), arguments[-5:]
        found = self._gradients.gradients(values, init, outputs, grads, wanted, saved_all)
        pairs = zip(wanted, found, strict=True)
        dense = [torch.zeros_like(values[index]) if grad is None else grad.to_dense() for index, grad in pairs]
        return dispatch.as_operator_results(dense, list(map(self._order, wanted)), [*values, *outputs, *grads])

    def _fake_backward(self, *arguments: Any) -> list[torch.Tensor]:
        return [dispatch.empty_in_order(arguments[index], self._order(index)) for index in arguments[-2]]

    def _values(self, arguments: Sequence[Any]) -> list[Any]:
        if "text" not in self.kinds:
            return list(arguments[: len(self.kinds)])
        pairs = zip(self.kinds, arguments, strict=False)
        return [parse_literal(value) if kind == "text" else value for kind, value in pairs]

    def _returned(self, outputs: list[torch.Tensor]) -> Any:
        return outputs[0] if self._spec.returns_tensor else outputs

    def _order(self, index: int) -> tuple[int, ...]:
        verified = self._spec.cases[0].values[index]
        return verified.order if isinstance(verified, TensorSpec) else ()


@contextlib.contextmanager
def allowing_real_tensors(mode: Any) -> Iterator[None]:
    """Lets a module run under this fake mode, though it holds real constants or has data-dependent sizes inside."""
    with contextlib.ExitStack() as stack:
        if mode is not None:
            stack.callback(setattr, mode, "allow_non_fake_inputs", mode.allow_non_fake_inputs)
            mode.allow_non_fake_inputs = True
            if mode.shape_env:
                stack.enter_context(mode.shape_env.ignore_fresh_unbacked_symbols())
        yield


def use_reference_gradients(name: str, reason: str, saved_all: bool) -> None:
    """Prepares to take gradients from the reference."""
    if not saved_all:
        problem = f"did not save all the inputs that the reference's gradients need, and {reason}"
        raise RuntimeError(f"{name} {problem}. Use reference.Model here.")
    fall_back(name, reason, "backward")


class _SavePlan(NamedTuple):
    """What a forward call saves for its backward pass. The numbers are indices among the operator's arguments."""

    wanted: list[int]
    call: KernelCall | None
    saved: list[int]
    dropped: dict[int, tuple[torch.Size, torch.dtype, torch.device]]
    saves_outputs: bool


class BackwardPass:
    """Gives an operation's gradients: from its backward kernel where that was verified, or else from the reference."""

    def __init__(
        self, table: DispatchTable, reference: FunctionalReference, finder: CallFinder, values_of: Callable[..., Any]
    ) -> None:
        """`values_of` picks the inputs and weights out of an operator's arguments."""
        spec = self._spec = table.spec
        self._table, self._reference, self._finder, self._values_of = table, reference, finder, values_of
        self._has_kernel = any(case.backward is not None for case in spec.cases)
        self._all_needs = {*spec.inputs, *(name for kernel in spec.kernels for name in kernel.backward_needs)}
        self._tensors = [index for index, v in enumerate(spec.cases[0].values) if isinstance(v, TensorSpec)]
        self._calls, self._plans = KernelCallCache(), dict[object, _SavePlan]()

    def save(self, ctx: Any, inputs: Sequence[Any], output: Any, forward: KernelCall | None = None) -> None:
        """Saves the call's tensors. If the backward kernel is certain to run, saves only those that it reads."""
        ctx.set_materialize_grads(False)  # a zero for an unused output could meet an infinite slope
        wanted = tuple([index for index in self._tensors if inputs[index].requires_grad])
        if forward is None or (plan := self._plans.get((forward, wanted))) is None:
            plan = self._plan(self._values_of(inputs), inputs[-1], wanted)
            if forward is not None:
                if len(self._plans) >= dispatch.MAX_CACHED_CALLS:
                    self._plans.clear()
                self._plans[forward, wanted] = plan
        ctx.plan, ctx.arguments = plan, [None if index in self._tensors else x for index, x in enumerate(inputs)]
        outputs = as_outputs(output) if plan.saves_outputs else ()
        ctx.save_for_backward(*[inputs[index] for index in plan.saved], *outputs)

    def formula(self, operator: Callable[..., Any], ctx: Any, grad_output: Any) -> tuple[torch.Tensor | None, ...]:
        """Gives autograd the gradients. In a traced graph it calls the backward `operator` in place of `gradients`."""
        arguments, saved, grads = list(ctx.arguments), list(ctx.saved_tensors), as_outputs(grad_output)
        if not (given := [grad for grad in grads if grad is not None]):
            return (None,) * len(arguments)
        plan: _SavePlan = ctx.plan
        for index in plan.saved:
            arguments[index] = saved.pop(0)
        values, init, saved_all = self._values_of(arguments), arguments[-1], not plan.dropped
        if torch.is_grad_enabled() or any(map(is_batched, given)):
            use_reference_gradients(self._table.name, NOT_DIFFERENTIABLE, saved_all)
            found = self._reference.gradients(values, init, grads, plan.wanted, torch.is_grad_enabled())
        elif dispatch_mode_count() or any(type(grad) is not torch.Tensor for grad in given):
            for index, (shape, dtype, device) in plan.dropped.items():
                arguments[index] = torch.empty((), dtype=dtype, device=device).expand(shape)
            found = operator(*arguments, saved, grads, plan.wanted, saved_all)
        else:
            found = self.gradients(values, init, saved, grads, plan.wanted, saved_all, plan.call)
        gradients: list[torch.Tensor | None] = [None] * len(arguments)
        for index, gradient in zip(plan.wanted, found, strict=True):
            gradients[index] = gradient
        return tuple(gradients)

    def gradients(
        self,
        values: list[Any],
        init: str,
        outputs: list[Any],
        grads: list[Any],
        wanted: list[int],
        saved_all: bool,
        known: KernelCall | None = None,
    ) -> list[torch.Tensor | None]:
        """Computes the gradients. Without `saved_all`, unread inputs are placeholders, or None for a `known` call."""
        if wanted[-1] >= len(self._spec.inputs):
            launchers.weights_may_change()
        try:
            if isinstance(call := known or self._find_call(values, init, wanted), NoKernel):
                raise NoKernel(*call.args)
            if any(grads[index] is None for index in call.case.through):
                raise NoKernel(MISSING_GRADIENT)
            return list(map(call.backward(values, outputs, grads).get, wanted))
        except NoKernel as reason:
            use_reference_gradients(self._table.name, str(reason), saved_all)
            return self._reference.gradients(values, init, grads, wanted)

    def _plan(self, values: Sequence[Any], init: str, wanted: Sequence[int]) -> _SavePlan:
        call, names = self._certain_call(values, init, wanted), self._spec.inputs
        needs = call.launchers.kernel.backward_needs if call else self._all_needs
        saved = [index for index in self._tensors if index >= len(names) or names[index] in needs]
        dropped = {i: (values[i].shape, values[i].dtype, values[i].device) for i in self._tensors if i not in saved}
        return _SavePlan(list(wanted), call, saved, dropped, reads_outputs(needs, names))

    def _certain_call(self, values: Sequence[Any], init: str, wanted: Sequence[int]) -> KernelCall | None:
        """Gives the backward kernel's call, or None if the reference, which reads every input, might be needed."""
        numbers = (number for value in values for number in (value.shape if torch.is_tensor(value) else [value]))
        if not self._has_kernel or any(isinstance(number, torch.SymInt | torch.SymFloat) for number in numbers):
            return None
        if isinstance(call := self._find_call(values, init, wanted), NoKernel):
            return None
        kernel = call.launchers.kernel
        is_certain = kernel.form == "native" and call.is_measured and len(call.case.through) == 1 and not call.failure
        return call if is_certain and kernel.backward == "method" else None

    def _find_call(self, values: Sequence[Any], init: str, wanted: Sequence[int]) -> KernelCall | NoKernel:
        if not self._has_kernel:
            return NoKernel(NO_BACKWARD_KERNEL)
        described = [(x.shape, x.dtype, x.device) if torch.is_tensor(x) else repr(x) for x in values]
        key = (init, *described, *wanted)
        return self._calls.get(key) or self._calls.add(key, self._finder.backward_call, values, init, wanted)
