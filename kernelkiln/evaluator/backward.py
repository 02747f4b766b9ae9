"""Runs a backward pass as an ordinary call, whose arguments are the inputs, the outputs' gradients and the outputs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from kernelkiln.evaluator.faults import Fault
from kernelkiln.records import OWN_WEIGHT, Gradients, Kernel
from kernelkiln.runtime.gradients import BackwardMethod, as_outputs, by_autograd
from kernelkiln.runtime.module_tensors import named_tensors

Runner = Callable[..., Any]


class BackwardArguments(NamedTuple):
    inputs: list[Any]
    outputs: list[Any]
    grad_outputs: list[Any]
    """None for an output that has no gradient."""


def split(facts: Gradients, values: Sequence[Any]) -> BackwardArguments:
    """Splits a backward call's flat arguments into their three groups."""
    first, second = len(facts.inputs), len(facts.inputs) + len(facts.through)
    given = dict(zip(facts.through, values[first:second], strict=True))
    grad_outputs = [given.get(index) for index in range(facts.outputs)]
    return BackwardArguments(list(values[:first]), list(values[second:]), grad_outputs)


def joined(facts: Gradients, inputs: Sequence[Any], returned: object) -> list[Any]:
    """Returns the arguments of the backward call that follows a forward call, with random gradients."""
    outputs = [output.detach() for output in as_outputs(returned)]
    return [*inputs, *(torch.randn_like(outputs[index]) for index in facts.through), *outputs]


class Autograd:
    """Computes a module's gradients with torch's autograd. `run`, such as a compiled copy, replaces its forward."""

    def __init__(
        self,
        model: torch.nn.Module,
        facts: Gradients,
        paths: Mapping[str, str] | None = None,
        run: Runner | None = None,
    ) -> None:
        self._run, self._facts = model if run is None else run, facts
        tensors, names = named_tensors(model), (name.removeprefix(OWN_WEIGHT) for name in facts.weights)
        self._weights = [tensors.get((paths or {}).get(name, name)) for name in names]

    def __call__(self, *values: Any) -> tuple[torch.Tensor | None, ...]:
        return self.after_forward(values)()

    def after_forward(self, values: Sequence[Any], **options: bool) -> Callable[[], tuple[torch.Tensor | None, ...]]:
        """Runs the forward pass, and returns a function that runs the backward pass."""
        inputs, _, grad_outputs = split(self._facts, values)
        indices = [index for index, name in enumerate(self._facts.inputs) if name in self._facts.of]
        for index in indices:
            inputs[index] = inputs[index].detach().requires_grad_()
        with torch.enable_grad():
            outputs = as_outputs(self._run(*inputs))
        leaves = [*(inputs[index] for index in indices), *self._weights]
        live = {index: leaf for index, leaf in enumerate(leaves) if leaf is not None and leaf.requires_grad}

        def backward() -> tuple[torch.Tensor | None, ...]:
            found = dict(zip(live, by_autograd(outputs, grad_outputs, list(live.values()), **options), strict=True))
            return tuple(map(found.get, range(len(leaves))))

        return backward


def own_backward(model: Any, kernel: Kernel, facts: Gradients, paths: Mapping[str, str] | None = None) -> Runner:
    """Returns a kernel's backward pass. A method gets the reference's output, so it cannot rely on an earlier call."""
    if kernel.backward == "autograd":
        return Autograd(model, facts, paths)
    try:
        method = BackwardMethod(type(model).backward, facts.inputs)
    except (TypeError, AttributeError) as error:
        raise Fault("rejected", str(error)) from None

    def run(*values: Any) -> tuple[Any, ...]:
        inputs, outputs, grads = split(facts, values)
        output, grad = (outputs[0], grads[0]) if facts.returns_tensor else (tuple(outputs), tuple(grads))
        return tuple(as_outputs(model.backward(*method.arguments(inputs, output, grad, {}))))

    return run
