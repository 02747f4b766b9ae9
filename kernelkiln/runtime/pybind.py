"""Wraps a pybind extension, which has only functions, in a module."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch

# robust-kbench's backward tasks define this class, with a slot for the function that gives the gradients.
BACKWARD_CLASS = "AutogradFunction"


def around(extension: Any, task: Mapping[str, Any]) -> Any:
    """Subclasses the task's Model so that the extension does its work: as its `fn`, or on its inputs and weights."""
    original, function = task["Model"], getattr(extension, "forward", None)
    takes_function = "fn" in inspect.signature(original.forward).parameters
    if hasattr(extension, "backward"):
        if BACKWARD_CLASS in task:
            function = _with_backward(task[BACKWARD_CLASS], extension)
        elif function is None:
            raise TypeError(f"A pybind backward needs a task with an {BACKWARD_CLASS}, as robust-kbench's have.")
    if function is None:
        raise TypeError("The extension defines no forward.")

    def forward(self: Any, *inputs: object) -> Any:
        return original.forward(self, *inputs, fn=function) if takes_function else function(*inputs, *self.parameters())

    return type("ModelNew", (original,), {"forward": forward})


def _with_backward(autograd_function: Any, extension: Any) -> Any:
    autograd_function.backward_fn = extension.backward

    def function(*arguments: object) -> Any:
        is_inference = hasattr(extension, "forward") and not torch.is_grad_enabled()
        return (extension.forward if is_inference else autograd_function.apply)(*arguments)

    return function
