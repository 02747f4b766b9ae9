"""Runs a task whose call is more than a pure function of flat, dense arguments.

It may nest its values, write them, return views, have strides, save tensors, drop elements or run under autocast. What
it returns can then depend on the verified case, so a traced call is matched as it is traced, not inside an operator.
"""

import re
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import torch
from torch.autograd import forward_ad

from kernelkiln.exporter.export_runtime.dispatch import TENSORS, WRONG_KIND
from kernelkiln.exporter.export_runtime.fallback import NoKernel
from kernelkiln.exporter.export_runtime.global_state import GlobalState
from kernelkiln.exporter.export_runtime.nesting import Nesting, Signature, tensors_in
from kernelkiln.exporter.export_runtime.operation import TRANSFORMED, Operation, as_operator_values
from kernelkiln.exporter.export_runtime.operators import new_library
from kernelkiln.exporter.export_runtime.spec import OperationSpec
from kernelkiln.exporter.export_runtime.structured_call import CallForm
from kernelkiln.exporter.export_runtime.structured_operators import FormOperators, listed
from kernelkiln.exporter.export_runtime.task_module import resolver
from kernelkiln.runtime.torch_compat import (
    FORWARD_AD_LEVEL,
    dispatch_mode_count,
    functorch_active,
    is_jit_tracing,
)

OTHER_STRUCTURE = "its arguments are nested otherwise than was verified, or hold other constants"
NOT_RUN = object()
"""What a call gives if the caller has to run the reference. None will not do, since a call may return that."""


class StructuredOperation(Operation):
    def __init__(self, spec: OperationSpec, reference: ModuleType, state: GlobalState) -> None:
        super().__init__(spec, reference, state)
        self.signature, self._library = Signature(reference.Model.forward), new_library(self.table)
        self.forms = [self._form(number) for number in range(len(spec.forms))]
        suffixes = ("", *(f"_{number}" for number in range(2, len(self.forms) + 1)))
        self._operators = [
            FormOperators(form, self._library, end) for form, end in zip(self.forms, suffixes, strict=True)
        ]
        paths = " ".join(name for form in spec.forms for name in form.inputs)
        self._attributes = list(dict.fromkeys(re.findall(r"\.(\w+)", paths)))
        self.op = self._operators[0].forward

    def function(self, values: tuple[Any, ...], init: Sequence[Any] | None) -> Any:
        text, weights = self._init_for(values, init), values[len(self.spec.inputs) :]
        args, kwargs = self.forms[0].nesting.split(values[: len(self.spec.inputs)])
        returned = self.call(args, kwargs, weights, text)
        if returned is not NOT_RUN:
            return returned
        return self.reference.run(args, kwargs, weights, text, tensors_in(values, self._attributes))

    def op_arguments(self, values: tuple[Any, ...], init: Sequence[Any] | None) -> tuple[Any, ...]:
        form, count = self.forms[0], len(self.spec.inputs)
        inputs = form.nesting.flatten(self.signature.bind(*form.nesting.split(values[:count])) or {}, [])
        converted = None if inputs is None else as_operator_values(form.kinds, [*inputs, *values[count:]], None)
        if converted is None:
            raise TypeError(
                f"{self.name}.op cannot take this call: {OTHER_STRUCTURE if inputs is None else WRONG_KIND}."
            )
        return (*self._operators[0].packed(converted), self._init_for(values, init))

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any], weights: Sequence[Any], init: str) -> Any:
        """Runs the kernel. Gives NOT_RUN, after reporting the fallback, if the caller has to run the reference."""
        is_compiling = torch.compiler.is_dynamo_compiling()
        if functorch_active() or getattr(forward_ad, FORWARD_AD_LEVEL) >= 0:
            return self._not_run(TRANSFORMED)
        if not is_compiling and is_jit_tracing():
            return self._not_run("torch.jit.trace cannot record it")
        given, reason = self.signature.bind(args, kwargs), None
        for form, operators in zip(self.forms, self._operators, strict=True):
            others: list[Any] = []
            if given is None or (values := form.nesting.flatten(given, others)) is None:
                continue
            values.extend(weights)
            first = values[form.tensors[0]]
            if not isinstance(first, torch.Tensor):
                outputs: list[Any] | str = WRONG_KIND
            elif others and not _are_on(first.device, others):
                outputs = "a device among its arguments is not that of its tensors"
            elif is_compiling or dispatch_mode_count():
                outputs = _through_operators(form, operators, values, init, is_compiling)
            else:
                try:
                    outputs = operators.run(values, init)
                except NoKernel as error:
                    outputs = str(error)
            if not isinstance(outputs, str):
                return form.nesting.finish(outputs, given, others, first.device)
            reason = reason or outputs
        return self._not_run(reason or OTHER_STRUCTURE)

    def _not_run(self, reason: str) -> object:
        self.use_reference(reason)
        return NOT_RUN

    def _form(self, number: int) -> CallForm:
        spec, cases = self.spec.forms[number], [case for case in self.spec.cases if case.form == number]
        whole = [
            place
            for place, base in enumerate(spec.views)
            if base is not None and all(case.outputs[place] == case.values[base] for case in cases)
        ]
        unchanged = {place: spec.inputs[base] for place in whole if (base := spec.views[place] or 0) < len(spec.inputs)}
        nesting = Nesting(spec, self.signature, resolver(self.spec, self.task), self._container, unchanged)
        return CallForm(self.table, number, nesting, self.reference, whole)


def _through_operators(
    form: CallForm, operators: FormOperators, values: list[Any], init: str, is_compiling: bool
) -> list[Any] | str:
    """Gives a traced call's outputs, or why it has no kernel. Dynamo reaches our other Python through operators."""
    # A tracing dispatch mode passes tensor subclasses of its own.
    if (converted := as_operator_values(form.kinds, values, TENSORS if is_compiling else None)) is None:
        return WRONG_KIND
    arguments = (*operators.packed(converted), init)
    reason = operators.reason(operators.find(*arguments).shape[0]) if is_compiling else operators.why_not(values, init)
    if reason is not None:
        return reason
    new = listed(operators.forward(*arguments))
    if len(new) == len(form.spec.views):
        return new
    views = list(operators.views(*arguments) if is_compiling else operators.views_of(values, init))
    return [new.pop(0) if base is None else views.pop(0) for base in form.spec.views]


def _are_on(device: torch.device, values: Sequence[Any]) -> bool:
    devices = [value for value in values if isinstance(value, torch.device)]
    return not devices or all(given.type == device.type and given.index in (None, device.index) for given in devices)
