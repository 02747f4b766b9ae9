"""Asks a module for its gradients. The judge and an export share this, so that both call a backward pass alike."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

# A backward method asks for the forward's output as `output`, or as `result` if an input already has that name.
OUTPUT_NAMES = ("output", "result")


def as_outputs(returned: object) -> list[Any]:
    return list(returned) if isinstance(returned, (tuple, list)) else [returned]


class BackwardMethod:
    """Calls `backward(self, grad_output, ...)`, whose other parameters name what it needs of the forward call."""

    def __init__(self, method: Callable[..., Any], input_names: Sequence[str]) -> None:
        """`method` is the unbound function, so its first parameter is `self`."""
        self._places: list[int | None] = []
        for name in list(inspect.signature(method).parameters)[2:]:
            if name not in (*input_names, *OUTPUT_NAMES):
                known = ", ".join([*input_names, "result" if "output" in input_names else "output"])
                raise TypeError(f"backward asks for {name}. After the output's gradient it can have: {known}.")
            self._places.append(input_names.index(name) if name in input_names else None)

    def arguments(
        self, inputs: Sequence[Any], outputs: Sequence[Any], grad_outputs: Sequence[Any], returns_tensor: bool
    ) -> list[Any]:
        output, grad_output = (outputs[0], grad_outputs[0]) if returns_tensor else (tuple(outputs), tuple(grad_outputs))
        return [grad_output, *[output if index is None else inputs[index] for index in self._places]]


def by_autograd(
    outputs: Sequence[Any], grad_outputs: Sequence[Any], leaves: Sequence[torch.Tensor], **options: bool
) -> list[torch.Tensor | None]:
    """Gives the leaves' gradients, with None for an unused leaf. Outputs whose gradient is None take no part."""
    pairs = [pair for pair in zip(outputs, grad_outputs, strict=True) if pair[1] is not None and pair[0].requires_grad]
    if not (pairs and leaves):
        return [None] * len(leaves)
    roots, grads = zip(*pairs, strict=True)
    with torch.autograd.set_multithreading_enabled(False):
        return list(torch.autograd.grad(roots, leaves, grads, allow_unused=True, **options))
