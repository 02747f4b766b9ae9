"""A backward shape as a call like any other: its inputs are the forward's, the outputs' gradients and the outputs."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from kernelkiln.evaluator.faults import Fault
from kernelkiln.records import OWN_WEIGHT, Gradients, Kernel
from kernelkiln.runtime.gradients import BackwardMethod, as_outputs, by_autograd
from kernelkiln.runtime.module_tensors import holdings

Call = Callable[..., Any]


class Parts(NamedTuple):
    inputs: list[Any]
    outputs: list[Any]
    grad_outputs: list[Any]
    """None for an output that has no gradient."""


def split(wanted: Gradients, values: Sequence[Any]) -> Parts:
    first, second = len(wanted.inputs), len(wanted.inputs) + len(wanted.through)
    given = dict(zip(wanted.through, values[first:second], strict=True))
    return Parts(list(values[:first]), list(values[second:]), [given.get(place) for place in range(wanted.outputs)])


def joined(wanted: Gradients, inputs: Sequence[Any], returned: object) -> list[Any]:
    """The inputs of a backward call that follows this forward call, with random gradients."""
    outputs = [output.detach() for output in as_outputs(returned)]
    return [*inputs, *(torch.randn_like(outputs[place]) for place in wanted.through), *outputs]


class Autograd:
    """A module's gradients by torch's autograd. `run` stands in for the module, as a compiled copy does."""

    def __init__(
        self, model: torch.nn.Module, wanted: Gradients, paths: Mapping[str, str] | None = None, run: Call | None = None
    ) -> None:
        self._run, self._wanted = model if run is None else run, wanted
        held, names = holdings(model), (name.removeprefix(OWN_WEIGHT) for name in wanted.weights)
        self._weights = [held.get((paths or {}).get(name, name)) for name in names]

    def __call__(self, *values: Any) -> tuple[torch.Tensor | None, ...]:
        return self.after_forward(values)()

    def after_forward(self, values: Sequence[Any], **options: bool) -> Callable[[], tuple[torch.Tensor | None, ...]]:
        """Runs the forward pass, and gives the call that runs the backward one."""
        inputs, _, grad_outputs = split(self._wanted, values)
        places = [place for place, name in enumerate(self._wanted.inputs) if name in self._wanted.of]
        for place in places:
            inputs[place] = inputs[place].detach().requires_grad_()
        with torch.enable_grad():
            outputs = as_outputs(self._run(*inputs))
        leaves = [*(inputs[place] for place in places), *self._weights]
        live = {place: leaf for place, leaf in enumerate(leaves) if leaf is not None and leaf.requires_grad}

        def backward() -> tuple[torch.Tensor | None, ...]:
            found = dict(zip(live, by_autograd(outputs, grad_outputs, list(live.values()), **options), strict=True))
            return tuple(map(found.get, range(len(leaves))))

        return backward


def own_backward(model: Any, kernel: Kernel, wanted: Gradients, paths: Mapping[str, str] | None = None) -> Call:
    """For a kernel that has one. A method gets the reference's output, so it cannot lean on an earlier call."""
    if kernel.backward == "autograd":
        return Autograd(model, wanted, paths)
    try:
        method = BackwardMethod(type(model).backward, wanted.inputs)
    except (TypeError, AttributeError) as error:
        raise Fault("rejected", str(error)) from None
    return functools.partial(_by_method, model, method, wanted)


def _by_method(model: Any, method: BackwardMethod, wanted: Gradients, *values: Any) -> tuple[Any, ...]:
    return tuple(as_outputs(model.backward(*method.arguments(*split(wanted, values), wanted.returns_tensor))))
