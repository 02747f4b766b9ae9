"""Builds an operation's verified cases as modules and inputs on the GPU, for the self-test and the benchmark."""

import inspect
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from kernelkiln.exporter.export_runtime.operation import Operation
from kernelkiln.exporter.export_runtime.reference import under_autocast
from kernelkiln.exporter.export_runtime.spec import VerifiedCase
from kernelkiln.exporter.export_runtime.structured_call import CallForm
from kernelkiln.exporter.export_runtime.task_module import run_task_file
from kernelkiln.numerics.storage_types import is_wide_float
from kernelkiln.numerics.wide_run import cast_floats
from kernelkiln.runtime.gradients import as_outputs
from kernelkiln.runtime.strides import clone_with_strides, copy_into

DEVICE = torch.device("cuda")
# Weights get this much relative noise, since a kernel that ignored a gain of exactly 1 would still pass.
WEIGHT_NOISE = 0.25


class BuiltCase:
    """The exported module and the reference at one case. Inputs and outputs are flat lists here."""

    def __init__(self, exported: Any, case: VerifiedCase, sizes: dict[str, Any]) -> None:
        self.operation: Operation = exported._kiln
        self.form: CallForm | None = exported._kiln.forms[case.form] if self.operation.spec.forms else None
        with self.operation.state.loading():
            self.case, self._task, self._sizes = case, run_task_file(self.operation.task, sizes), sizes
        self._cast = getattr(torch, case.cast) if case.cast else None
        self.model, self.reference = map(self._construct, (exported, self.operation.task.Model))
        for weight in (weight for weight in self.reference.parameters() if is_wide_float(weight.dtype)):
            weight.detach().mul_(WEIGHT_NOISE * torch.randn_like(weight) + 1)
        self.model.load_state_dict(self.reference.state_dict())
        self._written = [index for index in self.form.spec.written if index < self.form.count] if self.form else []
        inputs = self.form.spec.inputs if self.form else ()
        self.written_names = [*(inputs[index] for index in self._written), *self.operation.spec.updated]
        self._state = [tensor.detach().clone() for tensor in self.updated_state(self.reference)]

    def inputs(self) -> list[Any]:
        """Draws fresh inputs from the task's `get_inputs`."""
        with DEVICE, self.operation.state.applied():
            values = self._task["get_inputs"]()
        args, kwargs = _bound(self.operation.task.Model, values) if isinstance(values, Mapping) else (values, {})
        if self.form and (args := self.form.nesting.flatten(self.model._kiln.signature.bind(args, kwargs), [])) is None:
            raise ValueError("get_inputs() gives other arguments than were verified.")
        return [
            self._on_gpu(*pair) if torch.is_tensor(pair[0]) else pair[0]
            for pair in zip(args, self.case.values, strict=False)
        ]

    def outputs(self, model: Any, inputs: list[Any], with_autocast: bool = True) -> list[Any]:
        with under_autocast(self.case.autocast if with_autocast else None, DEVICE.type):
            return self.form.nesting.outputs_of(model, inputs, DEVICE) if self.form else as_outputs(model(*inputs))

    def written_inputs(self, inputs: list[Any]) -> list[torch.Tensor]:
        return [inputs[index] for index in self._written]

    def updated_state(self, model: Any) -> list[torch.Tensor]:
        return [operator.attrgetter(name)(model) for name in self.operation.spec.updated]

    def writable(self, inputs: list[Any]) -> list[Any]:
        """Gives the inputs with copies of those that a call writes."""
        return [clone_with_strides(x) if index in self._written else x for index, x in enumerate(inputs)]

    def reset(self, model: Any) -> None:
        """Puts the tensors of the module's that a call writes back as they were built."""
        for tensor, before in zip(self.updated_state(model), self._state, strict=True):
            tensor.detach().copy_(before)

    def with_gradients(self, model: Any, inputs: list[Any]) -> tuple[list[Any], list[torch.Tensor]]:
        """Gives the inputs made ready for autograd, and the tensors whose gradients the backward kernel computes."""
        values = [*inputs, *(operator.attrgetter(name)(model) for name in self.operation.spec.weights)]
        for index in (index for index in self.case.gradients if index < len(inputs)):
            values[index] = values[index].detach().requires_grad_()
        return values[: len(inputs)], [values[index] for index in self.case.gradients]

    def _construct(self, model_class: Any) -> Any:
        with DEVICE:
            model = model_class(*self._task["get_init_inputs"]()).to(DEVICE)
        return (cast_floats(model, self._cast) if self._cast else model).train(self.operation.spec.training)

    def _on_gpu(self, tensor: torch.Tensor, verified: Any) -> torch.Tensor:
        moved = tensor.detach().to(DEVICE, self._cast if is_wide_float(tensor.dtype) else None)
        if verified.strides is None:
            return moved.clone()
        return copy_into(moved.new_empty_strided(moved.shape, verified.strides_at(self._sizes)), moved)


def _bound(model_class: Any, values: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Passes by position those arguments of a dict that can go so, as the judge does."""
    args, kwargs = [], dict(values)
    for parameter in list(inspect.signature(model_class.forward).parameters.values())[1:]:
        if parameter.name not in kwargs or parameter.kind > parameter.VAR_POSITIONAL:
            break
        value = kwargs.pop(parameter.name)
        args += list(value) if parameter.kind == parameter.VAR_POSITIONAL else [value]
    return args, kwargs


def sized_cases(operation: Operation) -> Iterator[tuple[str, VerifiedCase, dict[str, Any]]]:
    """Yields a label, a case and sizes for each declared shape, and for each range at its ends and between them."""
    for case in operation.spec.cases:
        dtype, ranges = f" in {case.cast}" if case.cast else "", case.ranges.items()
        if not ranges:
            yield case.name + dtype, case, dict(case.sizes)
        for thirds in (0, 1, 3) if ranges else ():
            sizes = {name: low + (high - low) // step * thirds // 3 * step for name, (low, high, step) in ranges}
            yield ", ".join(f"{name}={size}" for name, size in sizes.items()) + dtype, case, {**case.sizes, **sizes}
