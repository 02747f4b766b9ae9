"""Runs a task's source, and its baselines', inside a worker."""

import ast
import functools
import sys
from collections.abc import Callable, Iterator
from types import CodeType, ModuleType
from typing import Any

import torch

from kernelkiln.evaluator import float_parameters
from kernelkiln.evaluator.autocast import own_blocks_imitated
from kernelkiln.evaluator.faults import TASK_FILE, Fault
from kernelkiln.evaluator.gpu.tf32_flags import set_tf32
from kernelkiln.evaluator.task_folder import folder_here
from kernelkiln.evaluator.task_imports import run_file, show_lines, use_neighbours, with_absolute_imports
from kernelkiln.records import TASK_MODULE, Shape, Task, Tf32
from kernelkiln.tasks.baselines import BASELINES_FOLDER
from kernelkiln.tasks.sizing import with_sizes

# Reference and kernel are built under one seed, so that their weights can be matched by value.
CONSTRUCTION_SEED = 0
BASELINE_MODULE = "kernelkiln_baseline"


def seed(number: int, device: torch.device) -> None:
    """Seeds torch. `torch.manual_seed` is slower: it takes a stack trace for each kind of device not in use."""
    torch.default_generator.manual_seed(number)
    if device.type == "cuda":
        torch.cuda.manual_seed(number)


def load_task(task: Task, shape: Shape, device: torch.device) -> ModuleType:
    """Runs the task's source, with a shape's sizes in place of its own, as a new module."""
    module = sys.modules[TASK_MODULE] = ModuleType(TASK_MODULE)
    if folder := folder_here(task):
        module.__file__ = str(folder / task.file_name)
    use_neighbours(task, module, folder)
    show_lines(TASK_FILE, task.source)
    seed(CONSTRUCTION_SEED, device)
    with device, own_blocks_imitated(device):
        exec(_compiled(task.source, repr(shape.sizes)), module.__dict__)
    override_tf32(task)
    if "get_init_inputs" in vars(module):
        vars(module)["get_init_inputs"] = functools.partial(_init_inputs, module.get_init_inputs)
    if shape.floats:
        float_parameters.override(module, shape.floats)
    return module


def load_baseline(task: Task, name: str) -> ModuleType:
    """Runs one of a task's baselines as a new module. Call `load_task` first, since it may import the task."""
    module = sys.modules[BASELINE_MODULE] = ModuleType(BASELINE_MODULE)
    folder = folder_here(task)
    assert folder
    run_file(module, folder, f"{BASELINES_FOLDER}/{name}.py", task.baselines[name])
    return module


def _init_inputs(get_init_inputs: Callable[[], object]) -> list[Any]:
    """Refuses other containers: unpacked, a dict gives its keys, a string its letters, and a set any order."""
    values = get_init_inputs()
    if not isinstance(values, list | tuple | range | Iterator):
        wanted = "a list of the constructor's arguments in their order, or [] if there are none"
        raise Fault("bad_task", f"get_init_inputs() must return {wanted}, not a {type(values).__name__}.")
    return list(values)


def override_tf32(task: Task) -> None:
    """Applies the task's TF32 setting, which replaces whatever its source or its constructor has set."""
    if task.tf32 is not None:
        set_tf32(Tf32(task.tf32, task.tf32))


@functools.lru_cache
def _compiled(source: str, sizes: str) -> CodeType:
    """Compiles a task's source at these sizes. They come as a repr, since 1, 1.0 and True are one cache key."""
    return compile(with_absolute_imports(with_sizes(source, ast.literal_eval(sizes)), TASK_FILE), TASK_FILE, "exec")
