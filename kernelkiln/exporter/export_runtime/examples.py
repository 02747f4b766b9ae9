"""An operation's verified cases as modules and inputs on the GPU, for the self-test and the benchmark."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from kernelkiln.exporter.export_runtime.construction import task_at
from kernelkiln.exporter.export_runtime.operation import Operation
from kernelkiln.exporter.export_runtime.spec import Case

DEVICE = torch.device("cuda")
# A gain of exactly 1 would let a kernel ignore it.
WEIGHT_NOISE = 0.25


class Example:
    def __init__(self, exported: Any, case: Case, sizes: dict[str, Any]) -> None:
        self.operation: Operation = exported._kiln
        with self.operation.state.loading():
            self.case, self._task = case, task_at(self.operation.task, sizes)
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
        """Fresh ones."""
        with DEVICE, self.operation.state.applied():
            values = self._task["get_inputs"]()
        return [self._placed(value) if isinstance(value, torch.Tensor) else value for value in values]

    def with_gradients(self, model: Any, inputs: list[Any]) -> tuple[list[Any], list[torch.Tensor]]:
        """The inputs made ready for autograd, and all that the backward kernel gives the gradients of."""
        state = model.state_dict(keep_vars=True)
        values = [*inputs, *(state[name] for name in self.operation.spec.weights)]
        for place in (place for place in self.case.gradients if place < len(inputs)):
            values[place] = values[place].detach().requires_grad_()
        return values[: len(inputs)], [values[place] for place in self.case.gradients]

    def _placed(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().to(DEVICE, self._cast if tensor.is_floating_point() else None).clone()


class Sized(NamedTuple):
    name: str
    case: Case
    sizes: dict[str, Any]


def sized_cases(operation: Operation) -> Iterator[Sized]:
    """Each declared shape, and each range at its ends and between them."""
    for case in operation.spec.cases:
        dtype = f" in {case.cast}" if case.cast else ""
        if not case.ranges:
            yield Sized(case.name + dtype, case, dict(case.sizes))
        for thirds in (0, 1, 3) if case.ranges else ():
            own = {
                name: low + (high - low) // step * thirds // 3 * step for name, (low, high, step) in case.ranges.items()
            }
            yield Sized(", ".join(f"{name}={size}" for name, size in own.items()) + dtype, case, {**case.sizes, **own})
