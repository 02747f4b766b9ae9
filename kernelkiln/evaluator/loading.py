"""Builds a task's module and inputs inside a worker, calls a `forward` on flat inputs, and checks what it returns."""

import ast
import functools
import inspect
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any
from unittest import mock

import torch

from kernelkiln.evaluator.autocast import autocast
from kernelkiln.evaluator.faults import Fault
from kernelkiln.evaluator.task_source import CONSTRUCTION_SEED, override_tf32, seed
from kernelkiln.numerics.storage_types import is_wide_float
from kernelkiln.numerics.wide_run import cast_floats
from kernelkiln.records import ShapeFacts, Task, TensorFacts
from kernelkiln.runtime.call_structure import LEAF, CallStructure, StructureError, describe_value, is_literal
from kernelkiln.runtime.gradients import as_outputs
from kernelkiln.runtime.strides import copy_into, distinct

MAX_INPUTS = 4096


def construct(model_class: Any, task_module: ModuleType, task: Task, device: torch.device) -> torch.nn.Module:
    seed(CONSTRUCTION_SEED, device)
    with device:
        model: torch.nn.Module = model_class(*task_module.get_init_inputs())
    override_tf32(task)
    model = cast_floats(model.to(device), getattr(torch, task.dtype)) if task.dtype else model.to(device)
    return model.train() if task.training else model.eval()


def make_inputs(task_module: ModuleType, task: Task, device: torch.device) -> list[Any]:
    return draw_arguments(task_module, task, device)[1]


def draw_arguments(
    task_module: ModuleType, task: Task, device: torch.device, model: Any = None, keep_marks: bool = False
) -> tuple[CallStructure, list[Any]]:
    """Calls `get_inputs`, ignoring any seed that it sets, and gives the arguments' structure and their leaves.

    Positional arguments are named after `model`'s parameters. `keep_marks` keeps `requires_grad`.
    """
    with device, mock.patch.object(torch, "manual_seed", lambda _: torch.default_generator):
        values = task_module.get_inputs()
    if isinstance(values, Mapping):
        values, by_name = _bind(getattr(task_module.Model, "forward", None), values)
    elif isinstance(values, list | tuple):
        by_name = {}
    else:
        wanted = "a list of forward's arguments, or a dict of them by name"
        raise Fault("bad_task", f"get_inputs() must return {wanted}, not a {type(values).__name__}.")
    parameters = inspect.signature(model.forward).parameters.values() if model is not None else ()
    named = [found.name for found in parameters if found.kind <= found.POSITIONAL_OR_KEYWORD]
    names = [*(named[index] if index < len(named) else f"input{index}" for index in range(len(values))), *by_name]
    leaves, nodes = list[Any](), []
    for name, value in zip(names, (*values, *by_name.values()), strict=True):
        if is_literal(value):
            leaves.append(value)
        try:
            nodes.append(LEAF if is_literal(value) else describe_value(value, name, leaves))
        except StructureError as error:
            raise Fault("bad_task", f"The input {error}") from None
    if len(leaves) > MAX_INPUTS:
        raise Fault("bad_task", f"get_inputs() gives {len(leaves)} tensors, and the limit is {MAX_INPUTS}.")

    if any(isinstance(leaf, torch.Tensor) and leaf.is_leaf and leaf.grad is not None for leaf in leaves):
        raise Fault("bad_task", "get_inputs() sets a tensor's .grad, which no call gets. Pass gradients as arguments.")

    def on_device(tensor: torch.Tensor) -> torch.Tensor:
        dtype = getattr(torch, task.dtype) if task.dtype and is_wide_float(tensor.dtype) else None
        moved = tensor.detach().to(device, dtype)
        if moved.layout == torch.strided and moved.stride() != tensor.stride() and not overlaps_itself(tensor):
            moved = copy_into(moved.new_empty_strided(tensor.shape, tensor.stride()), moved)
        return moved.requires_grad_(keep_marks and tensor.requires_grad)

    structure = CallStructure(tuple(names), tuple(nodes), len(values))
    return structure, [on_device(value) if isinstance(value, torch.Tensor) else value for value in leaves]


def _bind(forward: Any, values: Mapping[Any, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Splits arguments that are given by name into those that can go by position, and the rest."""
    if not all(isinstance(name, str) and name.isidentifier() for name in values):
        raise Fault("bad_task", "get_inputs() returns a dict, so its keys must be the names of forward's arguments.")
    positional, by_name = [], dict(values)
    for parameter in list(inspect.signature(forward).parameters.values())[1:] if forward else ():
        if parameter.name not in by_name or parameter.kind > parameter.VAR_POSITIONAL:
            break
        value = by_name.pop(parameter.name)
        positional += list(value) if parameter.kind == parameter.VAR_POSITIONAL else [value]
    return positional, by_name


def overlaps_itself(tensor: torch.Tensor) -> bool:
    """Whether elements may share memory other than by `expand`, as the windows of `unfold` do."""
    extent = 1
    for stride, size in sorted(zip(tensor.stride(), distinct(tensor).shape, strict=True)):
        if size > 1 and stride < extent:
            return True
        extent += max(size - 1, 0) * stride
    return False


parse_structure = functools.lru_cache(CallStructure.from_json)


def flat_forward(
    forward: Callable[..., Any], facts: ShapeFacts, device: torch.device, with_autocast: bool = True
) -> Callable[..., Any]:
    """Gives a function that takes the forward's `inputs` and returns its `outputs`, under the task's autocast."""
    dtype = facts.autocast if with_autocast else None
    if device.type == "cuda" and not (facts.structure or dtype):
        return forward
    flat = parse_structure(facts.structure).flattened(forward, device) if facts.structure else forward

    def run(*inputs: Any) -> Any:
        try:
            with autocast(dtype, device):
                return flat(*inputs)
        except StructureError as error:
            raise Fault("incorrect", str(error)) from None

    return run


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
            name = facts.output_name(number) if facts.backward or facts.structure else f"Output {number}"
            raise Fault("incorrect", f"{name} is {found}, but the reference gives {expected}.")
    return outputs
