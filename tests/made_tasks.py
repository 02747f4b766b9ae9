"""Loads a task that make_task wrote, and compares it with its original."""

import copy
import importlib
import sys
import types

import pytest
import torch

from kernelkiln.runtime.dropout import DropoutMode
from kernelkiln.tasks.capture.nested import tensors_in
from kernelkiln.tasks.sizing import with_sizes
from kernelkiln.tasks.task_reader import read_task


def library(model):
    pytest.importorskip("transformers")
    return importlib.import_module(f"transformers.models.{model}.modeling_{model}")


def config(model, attention="sdpa", **settings):
    return pytest.importorskip("transformers").AutoConfig.for_model(model, attn_implementation=attention, **settings)


def rebuilt(folder, **sizes):
    """The task's Model in the task's mode, and a draw of its inputs."""
    task, module = read_task(folder), types.ModuleType("rebuilt")
    module.__file__, sys.modules["rebuilt"] = str(folder / "task.py"), module
    exec(compile(with_sizes(task.source, sizes), "task.py", "exec"), vars(module))
    model = module.Model(*module.get_init_inputs()).to(task.dtype and getattr(torch, task.dtype))
    return model.train(task.training), module.get_inputs()


def call(function, inputs, masks=None):
    """The tensors of the result and of the arguments afterwards, with the same dropout unless `masks` is given."""
    inputs = copy.deepcopy(inputs)
    with torch.no_grad(), masks or DropoutMode(torch.tensor([1, 2])).active():
        result = function(**inputs) if isinstance(inputs, dict) else function(*inputs)
    return tensors_in({"result": result, "inputs": inputs})


def assert_computes_the_same(folder, reference, **sizes):
    """On the task's own inputs, and with the reference's state_dict."""
    model, inputs = rebuilt(folder, **sizes)
    if isinstance(reference, torch.nn.Module):
        model.load_state_dict(reference.state_dict())
    torch.testing.assert_close(call(model, inputs), call(reference, inputs))


def shapes_of(folder, **sizes):
    _, inputs = rebuilt(folder, **sizes)
    return [list(tensor.shape) for tensor in tensors_in({"inputs": inputs}).values()]
