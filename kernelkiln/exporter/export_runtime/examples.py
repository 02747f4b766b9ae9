"""Builds an operation's verified cases as modules and inputs on the GPU, for the self-test and the benchmark."""

from collections.abc import Iterator
from typing import Any

import torch

from kernelkiln.exporter.export_runtime.operation import ExportedOperation
from kernelkiln.exporter.export_runtime.reference import run_task_file
from kernelkiln.exporter.export_runtime.spec import VerifiedCase

DEVICE = torch.device("cuda")
# Weights get this much relative noise, since a kernel that ignored a gain of exactly 1 would still pass.
WEIGHT_NOISE = 0.25


class BuiltCase:
    def __init__(self, exported: Any, case: VerifiedCase, sizes: dict[str, Any]) -> None:
        self.operation: ExportedOperation = exported._kiln
        with self.operation.state.loading():
            self.case, self._task = case, run_task_file(self.operation.task, sizes)
        self._cast = getattr(torch, case.cast) if case.cast else None
        with DEVICE:
            init = self._task["get_init_inputs"]()
            self.model, self.reference = (
                kind(*init).to(DEVICE, self._cast).train(self.operation.spec.training)
                for kind in (exported, self.operation.task.Model)
            )
        for weight in self.reference.parameters():
            weight.detach().mul_(WEIGHT_NOISE * torch.randn_like(weight) + 1)
        self.model.load_state_dict(self.reference.state_dict())

    def inputs(self) -> list[Any]:
        """Draws fresh inputs from the task's `get_inputs`."""
        with DEVICE, self.operation.state.applied():
            values = self._task["get_inputs"]()
        return [self._on_gpu(value) if isinstance(value, torch.Tensor) else value for value in values]

    def with_gradients(self, model: Any, inputs: list[Any]) -> tuple[list[Any], list[torch.Tensor]]:
        """Gives the inputs made ready for autograd, and the tensors whose gradients the backward kernel computes."""
        state = model.state_dict(keep_vars=True)
        values = [*inputs, *(state[name] for name in self.operation.spec.weights)]
        for index in (index for index in self.case.gradients if index < len(inputs)):
            values[index] = values[index].detach().requires_grad_()
        return values[: len(inputs)], [values[index] for index in self.case.gradients]

    def _on_gpu(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().to(DEVICE, self._cast if tensor.is_floating_point() else None).clone()


def sized_cases(operation: ExportedOperation) -> Iterator[tuple[str, VerifiedCase, dict[str, Any]]]:
    """Yields a label, a case and sizes for each declared shape, and for each range at its ends and between them."""
    for case in operation.spec.cases:
        dtype, ranges = f" in {case.cast}" if case.cast else "", case.ranges.items()
        if not ranges:
            yield case.name + dtype, case, dict(case.sizes)
        for thirds in (0, 1, 3) if ranges else ():
            sizes = {name: low + (high - low) // step * thirds // 3 * step for name, (low, high, step) in ranges}
            yield ", ".join(f"{name}={size}" for name, size in sizes.items()) + dtype, case, {**case.sizes, **sizes}
