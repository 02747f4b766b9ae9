"""Defines the `torch.library` operators of one form of call.

`forward` is the public one. It is a composite, so a compiler traces through its choice of kernel, its draw of the
dropout state and its autograd function. What remains in a graph is `kernel`, or in training `saving` and `backward`.
Those draw nothing, so they can be merged or run again safely. `find` and `views` are composites that only Dynamo calls.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernelkiln.exporter.export_runtime import dispatch
from kernelkiln.exporter.export_runtime.fallback import NoKernel, fall_back
from kernelkiln.exporter.export_runtime.operators import SCHEMA_TYPES, define_operator
from kernelkiln.exporter.export_runtime.reference import current_autocast, parse_literal
from kernelkiln.exporter.export_runtime.saved_tensors import predict_saved
from kernelkiln.exporter.export_runtime.spec import operator_groups
from kernelkiln.exporter.export_runtime.structured_call import CallForm, MatchedCase, empty_dense, to_strides
from kernelkiln.exporter.export_runtime.structured_gradients import Differentiation
from kernelkiln.runtime.dropout import philox_state
from kernelkiln.runtime.strides import clone_with_strides
from kernelkiln.runtime.torch_compat import any_autocast_enabled, constant_when_traced, dispatch_mode_count

KERNEL_ARGUMENTS = "int number, Tensor? state"
SAVING_ARGUMENTS = "int number, Tensor? state, int[]? kept, bool copies_before, bool copies_after"
BACKWARD_ARGUMENTS = (
    "int number, Tensor? state, Tensor[] outputs, Tensor?[] grad_outputs, Tensor[] saved, Tensor[] before, "
    "int[] wanted, bool saved_all"
)
# A composite has to run at these keys too, since in inference mode it would otherwise run where autocast is hidden.
COMPOSITE_KEYS = ("CompositeImplicitAutograd", "AutocastCUDA", "AutocastCPU")


class FormOperators:
    """Each operator takes the values, in lists if they are many, and then the constructor's arguments as text."""

    def __init__(self, form: CallForm, library: torch.library.Library, suffix: str) -> None:
        self._form, self._library, self._suffix, spec = form, library, suffix, form.table.spec
        self._groups = operator_groups(form.spec, len(spec.weights))
        self._texts = [index for index, kind in enumerate(form.kinds) if kind == "text"]
        self._slots = max(len(form.saved_names(kernel)) for kernel in spec.kernels)
        self._gradients = Differentiation(form, self)
        self._reasons: list[str | None] = [None]
        """Why calls have no kernel. `find` answers with an index into this, as the length of an empty tensor."""

        reading, writing = self._declared(lambda _: ""), self._declared(self._written_annotation)
        count, is_random = len(form.new_outputs), any(case.has_dropout for case in form.cases.values())
        self.forward = self._composite("forward", f"({writing}) -> {_returns(count)}", self._forward, is_random)
        self.find = self._composite("find", f"({reading}) -> Tensor", self._find)
        viewed = self._declared(lambda group: "(a)" if set(_indices(group)) & set(form.spec.views) else "")
        self.views = self._composite("views", f"({viewed}) -> Tensor(a)[]", self._views)
        self._kernel_op = self._opaque(
            "kernel", f"({writing}, {KERNEL_ARGUMENTS}) -> {_returns(count)}", self._kernel, self._fake_kernel
        )
        if count:
            schema = f"({writing}, {SAVING_ARGUMENTS}) -> {_returns(count + self._slots + 2 * len(form.spec.written))}"
            self._saving_op = self._opaque("saving", schema, self._saving, self._fake_saving)
            schema = f"({reading}, {BACKWARD_ARGUMENTS}) -> Tensor[]"
            self._backward_op = self._opaque("backward", schema, self._backward, self._fake_backward)

    def run(self, values: Sequence[Any], init: str) -> list[Any]:
        """Does an eager call's work without the dispatcher, and gives all its outputs. Raises NoKernel."""
        match, through, new = self._run(values, init)
        return new if len(new) == len(self._form.spec.views) else self._with_views(match, through, values, new, False)

    def why_not(self, values: Sequence[Any], init: str) -> str | None:
        """Says why a traced call has no kernel, if it has none."""
        try:
            self._traced(values, init)
        except NoKernel as reason:
            return str(reason)
        return None

    @constant_when_traced
    def reason(self, answer: int) -> str | None:
        return self._reasons[answer]

    def views_of(self, values: Sequence[Any], init: str) -> list[Any]:
        """Gives those outputs of a traced call that are views."""
        match, through = self._traced(values, init)
        outputs = self._with_views(match, through, values, [None] * len(self._form.new_outputs), True)
        return [output for output in outputs if output is not None]

    def packed(self, converted: Sequence[Any]) -> list[Any]:
        """Groups values, whose literals are already as an operator takes them, into its first arguments."""
        return [converted[group] if isinstance(group, int) else [converted[i] for i in group] for group in self._groups]

    def saving(self, values: Sequence[Any], init: str, *more: Any) -> list[list[Any]]:
        """Gives the new outputs, the saved tensors, and copies of the written ones before the call and after it.

        What was not asked for is empty. The operator itself makes the copies, since a compiler would put off any that
        only the backward pass reads until then.
        """
        results, written = iter(listed(self._saving_op(*self._arguments(values), init, *more))), self._form.spec.written
        counts = (len(self._form.new_outputs), self._slots, len(written), len(written))
        return [list(itertools.islice(results, count)) for count in counts]

    def backward(self, values: Sequence[Any], init: str, *more: Any) -> list[Any]:
        return list(self._backward_op(*self._arguments(values), init, *more))

    def _traced(self, values: Sequence[Any], init: str) -> tuple[MatchedCase, tuple[int, ...]]:
        match = self._form.traced_match(values, init, current_autocast(self._form.device_of(values).type))
        return match, self._gradients.differentiable(match, values, init)[1]

    def _run(self, values: Sequence[Any], init: str) -> tuple[MatchedCase, tuple[int, ...], list[Any]]:
        """Gives the case, the positions of the outputs that have gradients, and the outputs that are no views."""
        form = self._form
        autocast = current_autocast(form.device_of(values).type) if any_autocast_enabled() else None
        call = None if dispatch_mode_count() else form.call(values, init, autocast)
        match = call.match if call else form.traced_match(values, init, autocast)
        wanted, through = self._gradients.differentiable(match, values, init)
        if call and call.slower and (why := call.why_pytorch(bool(wanted))):
            raise NoKernel(why)
        state = philox_state(form.device_of(values)) if match.case.has_dropout else None
        if through and not set(through).isdisjoint(form.new_outputs):
            return match, through, self._gradients.record(match, call, values, init, state, wanted, through)
        if call and not wanted:
            return match, through, call.run(values, state)[0]
        with torch.no_grad():
            if call:
                return match, through, call.run(values, state)[0]
            return match, through, listed(self._kernel_op(*self._arguments(values), init, match.number, state))

    def _with_views(
        self, match: MatchedCase, through: Sequence[int], values: Sequence[Any], new: list[Any], is_traced: bool
    ) -> list[Any]:
        outputs = self._form.with_views(match, values, new, is_traced)
        for place, base in enumerate(self._form.spec.views):
            if base is not None and torch.is_grad_enabled() and outputs[place].requires_grad and place not in through:
                outputs[place] = outputs[place].detach()
        return outputs

    def _forward(self, *arguments: Any) -> Any:
        form, values, init = self._form, self._values(arguments), arguments[-1]
        try:
            return _as_returned(self._run(values, init)[2])
        except NoKernel as reason:
            fall_back(form.table.name, str(reason))
        outputs = form.reference_outputs(values, init, current_autocast(form.device_of(values).type))
        return _as_returned([outputs[place] for place in form.new_outputs])

    def _find(self, *arguments: Any) -> torch.Tensor:
        if (reason := self.why_not(self._values(arguments), arguments[-1])) not in self._reasons:
            self._reasons.append(reason)
        return torch.empty(self._reasons.index(reason), 0)

    def _views(self, *arguments: Any) -> list[Any]:
        return self.views_of(self._values(arguments), arguments[-1])

    def _kernel(self, *arguments: Any) -> Any:
        values, (init, number, state) = self._values(arguments), arguments[-3:]
        return _as_returned(self._results(self._new_outputs(values, init, number, state), values, number, state))

    def _fake_kernel(self, *arguments: Any) -> Any:
        values, (init, number, _) = self._values(arguments), arguments[-3:]
        return _as_returned(self._fake_outputs(self._form.rematch(values, init, number), values))

    def _saving(self, *arguments: Any) -> Any:
        form, values, (init, number, state, kept, before, after) = self._form, self._values(arguments), arguments[-6:]
        old, saved = self._copies(values, before, torch.clone), list[torch.Tensor]()
        if kept is None:
            new = self._new_outputs(values, init, number, state)
        else:
            new, saved = self._run_saving(values, init, number, state)
        results = self._results(new, values, number, state)
        taken = {x.untyped_storage().data_ptr() for x in (*values, state, *results) if torch.is_tensor(x)}
        for place in range(self._slots):
            tensor = saved[place] if place in (kept or ()) else torch.empty(0, device=form.device_of(values))
            is_shared = tensor.storage_offset() or tensor.untyped_storage().data_ptr() in taken
            results.append(clone_with_strides(tensor) if tensor.numel() and is_shared else tensor)
            taken.add(tensor.untyped_storage().data_ptr())
        return _as_returned([*results, *old, *self._copies(values, after, torch.clone)])

    def _fake_saving(self, *arguments: Any) -> Any:
        form, values, (init, number, _, kept, before, after) = self._form, self._values(arguments), arguments[-6:]
        results = self._fake_outputs(match := form.rematch(values, init, number), values)
        saved = predict_saved(form, match, values, init) if kept else []
        assert saved is not None, "it was predicted before"
        for place in range(self._slots):
            like = saved[place].fake if place in (kept or ()) else torch.empty(0, device=form.device_of(values))
            results.append(torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device))
        return _as_returned(
            results + [x for is_wanted in (before, after) for x in self._copies(values, is_wanted, torch.empty_like)]
        )

    def _new_outputs(self, values: list[Any], init: str, number: int, state: torch.Tensor | None) -> list[Any]:
        """Runs the kernel, or the reference if the real tensors are misaligned or overlap."""
        form, autocast = self._form, self._form.cases[number].autocast
        try:
            return form.call(values, init, autocast).run(values, state)[0]
        except NoKernel as reason:
            fall_back(form.table.name, str(reason))
        with torch.no_grad():
            outputs = form.reference_outputs(values, init, autocast, state)
        return [outputs[place] for place in form.new_outputs]

    def _run_saving(self, values: list[Any], init: str, number: int, state: Any) -> tuple[list[Any], list[Any]]:
        """Runs the forward pass of the backward's kernel. No reference could stand in, so odd tensors are copied."""
        form, values = self._form, list(values)
        call = form.backward_call(values, init, number)
        kernel, case = call.launchers.kernel, call.case
        for index in (index for index in form.tensors if index not in form.spec.written):
            values[index] = to_strides(values[index], case.values[index], call.match.sizes, kernel.alignment)
        try:
            call = form.call(values, init, case.autocast, "backward") if form.spec.written else call
            new, saved = call.run(values, state)
        except NoKernel as reason:
            problem = f"was compiled to save its kernel's tensors for the backward pass, and {reason}"
            raise RuntimeError(f"{form.table.name} {problem}. Use reference.Model here.") from None
        return new, [saved[name] for name in form.saved_names(kernel)]

    def _results(self, new: list[Any], values: list[Any], number: int, state: Any) -> list[torch.Tensor]:
        orders = [self._form.cases[number].outputs[place].order for place in self._form.new_outputs]
        return dispatch.as_operator_results(new, orders, [*values, state]) if new else []

    def _fake_outputs(self, match: MatchedCase, values: list[Any]) -> list[torch.Tensor]:
        device = self._form.device_of(values)
        return [empty_dense(match.case.outputs[place], match.sizes, device) for place in self._form.new_outputs]

    def _copies(self, values: list[Any], is_wanted: bool, copy: Callable[[Any], Any]) -> list[torch.Tensor]:
        return [copy(values[index]) if is_wanted else values[index].new_empty(0) for index in self._form.spec.written]

    def _backward(self, *arguments: Any) -> list[torch.Tensor]:
        values, more = self._values(arguments), arguments[len(self._groups) :]
        init, number, state, outputs, grads, saved, before, wanted, saved_all = more
        found = self._gradients.gradients(values, init, number, state, outputs, grads, saved, before, wanted, saved_all)
        pairs = zip(wanted, found, strict=True)
        dense = [torch.zeros_like(values[index]) if grad is None else grad.to_dense() for index, grad in pairs]
        orders = [self._form.cases[number].values[index].order for index in wanted]
        return dispatch.as_operator_results(dense, orders, [*values, state, *outputs, *grads, *saved, *before])

    def _fake_backward(self, *arguments: Any) -> list[torch.Tensor]:
        values, case = self._values(arguments), self._form.cases[arguments[len(self._groups) + 1]]
        return [dispatch.empty_in_order(values[index], case.values[index].order) for index in arguments[-2]]

    def _arguments(self, values: Sequence[Any]) -> list[Any]:
        return self.packed([repr(value) if index in self._texts else value for index, value in enumerate(values)])

    def _values(self, arguments: Sequence[Any]) -> list[Any]:
        values: list[Any] = [None] * len(self._form.kinds)
        for group, argument in zip(self._groups, arguments, strict=False):
            if isinstance(group, int):
                values[group] = parse_literal(argument) if group in self._texts else argument
            elif len(argument) != len(group):
                raise TypeError(f"{self._form.table.name}.op got a list of {len(argument)} tensors, not {len(group)}.")
            else:
                for index, tensor in zip(group, argument, strict=True):
                    values[index] = tensor
        return values

    def _declared(self, annotation: Callable[[int | list[int]], str]) -> str:
        declared = (
            f"{SCHEMA_TYPES[self._form.kinds[_indices(group)[0]]]}{annotation(group)}{'[]' * isinstance(group, list)}"
            for group in self._groups
        )
        return "".join(f"{text} value{place}, " for place, text in enumerate(declared)) + "str init"

    def _written_annotation(self, group: int | list[int]) -> str:
        first = _indices(group)[0]
        return f"(a{first}!)" if first in self._form.spec.written else ""

    def _opaque(self, name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
        return define_operator(self._library, self._form.table.spec, name + self._suffix, schema, real, fake)

    def _composite(self, name: str, schema: str, function: Callable[..., Any], is_random: bool = False) -> Any:
        tags = [torch.Tag.pt2_compliant_tag, *([torch.Tag.nondeterministic_seeded] if is_random else [])]
        self._library.define(name + self._suffix + schema, tags=tags)
        for key in COMPOSITE_KEYS:
            self._library.impl(name + self._suffix, function, key)
        return getattr(getattr(torch.ops, self._library.ns), name + self._suffix).default


def _indices(group: int | list[int]) -> list[int]:
    return [group] if isinstance(group, int) else group


def _returns(count: int) -> str:
    """torch cannot functionalize an operator that both writes and returns a list."""
    return "Tensor" if count == 1 else f"({', '.join(['Tensor'] * count)})"


def _as_returned(outputs: Sequence[Any]) -> Any:
    return tuple(outputs) if len(outputs) > 1 else outputs[0] if outputs else None


def listed(returned: Any) -> list[Any]:
    """Lists what an operator returned: nothing, a tensor or a tuple."""
    return [] if returned is None else list(returned) if isinstance(returned, tuple | list) else [returned]
