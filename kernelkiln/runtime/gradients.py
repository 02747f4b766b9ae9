"""Asks a module for its gradients. The judge and an export share this, so that both call a backward pass alike."""

import contextvars
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from .torch_compat import FakeTensor

# A backward method asks for the forward's output as `output`, or as `result` if an input already has that name.
OUTPUT_NAMES = ("output", "result")

_saved = contextvars.ContextVar[dict[str, torch.Tensor] | None]("saved", default=None)


def as_outputs(returned: object) -> list[Any]:
    return list(returned) if isinstance(returned, (tuple, list)) else [returned]


def reads_outputs(needs: Iterable[str], argument_names: Sequence[str]) -> bool:
    """Whether a backward method whose parameters are `needs` asks for the forward's result."""
    return any(name in OUTPUT_NAMES and name not in argument_names for name in needs)


def save_for_backward(**tensors: torch.Tensor) -> None:
    """Keeps tensors of this `forward` call. `backward` gets each through a parameter of the same name."""
    for name, tensor in tensors.items():
        if type(tensor) not in (torch.Tensor, FakeTensor):  # an export finds their shapes with fake ones
            raise TypeError(f"save_for_backward takes tensors, and {name} is a {type(tensor).__name__}.")
    if (saved := _saved.get()) is not None:
        saved.update(tensors)


def call_saving(forward: Callable[..., Any], *inputs: Any) -> tuple[Any, dict[str, torch.Tensor]]:
    """Calls a launcher's forward. Gives its result, and what it passed to `save_for_backward`."""
    saved: dict[str, torch.Tensor] = {}
    before = _saved.set(saved)
    try:
        return forward(*inputs), saved
    finally:
        _saved.reset(before)


class BackwardMethod:
    """Calls `backward(self, grad_output, ...)`, whose other parameters name what it needs of the forward call."""

    def __init__(self, method: Callable[..., Any], argument_names: Sequence[str]) -> None:
        """`method` is the unbound function, so its first parameter is `self`."""
        self._names, self._argument_names = list(inspect.signature(method).parameters)[2:], tuple(argument_names)
        self.saved_names = tuple(name for name in self._names if name not in (*argument_names, *OUTPUT_NAMES))
        """The parameters that `forward` has to save."""

    def arguments(
        self, arguments: Sequence[Any], output: Any, grad_output: Any, saved: Mapping[str, torch.Tensor]
    ) -> list[Any]:
        """Orders the method's arguments. `arguments` are the forward's; `grad_output` is nested as `output` is."""
        for name in self.saved_names:
            if name not in saved:
                output_name = "result" if "output" in self._argument_names else "output"
                known = ", ".join([*self._argument_names, output_name, *saved])
                raise TypeError(
                    f"backward asks for {name}. After the output's gradient it can have: {known}, "
                    "and any other tensor that forward passes to save_for_backward."
                )
        given = {**saved, "output": output, "result": output, **dict(zip(self._argument_names, arguments, strict=True))}
        return [grad_output, *[given[name] for name in self._names]]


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
