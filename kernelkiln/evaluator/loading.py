"""Runs a task's source inside a worker, and checks what a `forward` returns."""

import ast
import functools
import linecache
import sys
from collections.abc import Callable, Iterator
from types import CodeType, ModuleType
from typing import Any
from unittest import mock

import torch

from kernelkiln.evaluator.faults import TASK_FILE, Fault
from kernelkiln.evaluator.gpu.tf32_flags import set_tf32
from kernelkiln.records import TASK_MODULE, Shape, ShapeFacts, Task, TensorFacts, Tf32
from kernelkiln.runtime.gradients import as_outputs
from kernelkiln.tasks.sizing import with_sizes

# Reference and kernel are built under one seed, so that their weights can be matched by value.
CONSTRUCTION_SEED = 0


def seed(number: int, device: torch.device) -> None:
    """Seeds torch. `torch.manual_seed` is slower: it takes a stack trace for each kind of device not in use."""
    torch.default_generator.manual_seed(number)
    if device.type == "cuda":
        torch.cuda.manual_seed(number)


def load_task(task: Task, shape: Shape, device: torch.device) -> ModuleType:
    """Runs the task's source, with a shape's sizes in place of its own, as a new module."""
    module = sys.modules[TASK_MODULE] = ModuleType(TASK_MODULE)
    # Tracebacks need the source's lines, and so does code that reads its own source, such as torch.jit.script.
    linecache.cache[TASK_FILE] = (len(task.source), None, task.source.splitlines(keepends=True), TASK_FILE)
    seed(CONSTRUCTION_SEED, device)
    with device:
        exec(_compiled(task.source, repr(shape.sizes)), module.__dict__)
    _override_tf32(task)
    if "get_init_inputs" in vars(module):
        vars(module)["get_init_inputs"] = functools.partial(_init_inputs, module.get_init_inputs)
    return module


def _init_inputs(get_init_inputs: Callable[[], object]) -> list[Any]:
    """Refuses other containers: unpacked, a dict gives its keys, a string its letters, and a set any order."""
    values = get_init_inputs()
    if not isinstance(values, list | tuple | range | Iterator):
        wanted = "a list of the constructor's arguments in their order, or [] if there are none"
        raise Fault("bad_task", f"get_init_inputs() must return {wanted}, not a {type(values).__name__}.")
    return list(values)


def _override_tf32(task: Task) -> None:
    """Applies the task's TF32 setting, which replaces whatever its source or its constructor has set."""
    if task.tf32 is not None:
        set_tf32(Tf32(task.tf32, task.tf32))


@functools.lru_cache
def _compiled(source: str, sizes: str) -> CodeType:
    """Compiles a task's source at these sizes. They come as a repr, since 1, 1.0 and True are one cache key."""
    return compile(with_sizes(source, ast.literal_eval(sizes)), TASK_FILE, "exec")


def construct(model_class: Any, task_module: ModuleType, task: Task, device: torch.device) -> torch.nn.Module:
    seed(CONSTRUCTION_SEED, device)
    with device:
        model: torch.nn.Module = model_class(*task_module.get_init_inputs())
    _override_tf32(task)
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
