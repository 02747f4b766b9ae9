"""Builds a task's module and inputs inside a worker, and checks what a `forward` returns."""

import ast
from collections.abc import Callable
from types import ModuleType
from typing import Any
from unittest import mock

import torch

from kernelkiln.evaluator.faults import Fault
from kernelkiln.evaluator.task_source import CONSTRUCTION_SEED, override_tf32, seed
from kernelkiln.records import ShapeFacts, Task, TensorFacts
from kernelkiln.runtime.gradients import as_outputs


def construct(model_class: Any, task_module: ModuleType, task: Task, device: torch.device) -> torch.nn.Module:
    seed(CONSTRUCTION_SEED, device)
    with device:
        model: torch.nn.Module = model_class(*task_module.get_init_inputs())
    override_tf32(task)
    model = model.to(device, getattr(torch, task.dtype) if task.dtype else None)
    return model.train() if task.training else model.eval()


def make_inputs(task_module: ModuleType, task: Task, device: torch.device, keep_marks: bool = False) -> list[Any]:
    """Calls `get_inputs`, ignoring any seed that it sets. `keep_marks` keeps `requires_grad`."""
    with device, mock.patch.object(torch, "manual_seed", lambda _: torch.default_generator):
        values = task_module.get_inputs()
    if not isinstance(values, list | tuple):
        raise Fault("bad_task", f"get_inputs() must return a list, not a {type(values).__name__}.")

    def on_device(tensor: torch.Tensor) -> torch.Tensor:
        dtype = getattr(torch, task.dtype) if task.dtype and tensor.is_floating_point() else None
        return tensor.detach().to(device, dtype).requires_grad_(keep_marks and tensor.requires_grad)

    return [on_device(value) if isinstance(value, torch.Tensor) else value for value in values]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def allocate(facts: TensorFacts, device: torch.device) -> torch.Tensor:
    return torch.empty_strided(facts.shape, facts.strides, dtype=getattr(torch, facts.dtype), device=device)


def arguments(facts: ShapeFacts, tensor_for: Callable[[str, TensorFacts], torch.Tensor]) -> list[Any]:
    return [
        tensor_for(argument.name, argument.tensor) if argument.tensor else ast.literal_eval(str(argument.literal))
        for argument in facts.inputs
    ]


def check_output_shapes(returned: object, facts: ShapeFacts, loose_scalars: bool = False) -> list[torch.Tensor]:
    """Checks the outputs' number, dtypes and shapes. With `loose_scalars`, one element passes for a scalar."""
    outputs = as_outputs(returned)
    if facts.backward and len(outputs) != len(facts.outputs):
        wanted = ", ".join(facts.backward.of)
        raise Fault("incorrect", f"backward must return the gradients of {wanted}, and returned {len(outputs)}.")
    if isinstance(returned, tuple | list) == facts.returns_tensor or len(outputs) != len(facts.outputs):
        wanted = "one tensor" if facts.returns_tensor else f"a tuple of {len(facts.outputs)} tensors"
        size = f" of {len(outputs)}" if isinstance(returned, tuple | list) else ""
        raise Fault("incorrect", f"forward must return {wanted}, not a {type(returned).__name__}{size}.")
    for number, (output, expected) in enumerate(zip(outputs, facts.outputs, strict=True)):
        # A tensor subclass could put off its work until it is read, which is after the timer stops.
        if type(output) is not torch.Tensor:
            found = "missing" if output is None and facts.backward else f"a {type(output).__name__}"
        elif loose_scalars and not expected.shape and output.numel() == 1:
            found = f"{dtype_name(output.dtype)}[]"
        else:
            found = f"{dtype_name(output.dtype)}{list(output.shape)}"
        if found != str(expected):
            name = facts.output_name(number) if facts.backward else f"Output {number}"
            raise Fault("incorrect", f"{name} is {found}, but the reference gives {expected}.")
    return outputs
