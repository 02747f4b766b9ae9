"""Runs a backward pass as an ordinary call, whose arguments are the inputs, the outputs' gradients and the outputs."""

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from kernelkiln.evaluator import loading
from kernelkiln.evaluator.faults import Fault
from kernelkiln.records import OWN_WEIGHT, Gradients, Kernel, ShapeFacts
from kernelkiln.runtime.call_structure import build
from kernelkiln.runtime.gradients import BackwardMethod, as_outputs, by_autograd, call_saving
from kernelkiln.runtime.module_tensors import named_tensors
from kernelkiln.runtime.torch_compat import tree_leaves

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


@dataclass(frozen=True)
class PendingCall:
    """The part of a call that is timed. At a backward shape, any forward pass that it needs has run."""

    run: Callable[[], Any]
    saved: Mapping[str, torch.Tensor] | None = None
    """What the launcher's forward saved and returned, if it ran."""


class GradientFunction(abc.ABC):
    """Gives the gradients for a backward shape's flat arguments."""

    def __call__(self, *values: Any) -> Any:
        return self.after_forward(values).run()

    @abc.abstractmethod
    def after_forward(self, values: Sequence[Any]) -> PendingCall: ...


class Autograd(GradientFunction):
    """Computes a module's gradients with torch's autograd. `forward` runs the module on flat inputs."""

    def __init__(
        self,
        model: torch.nn.Module,
        forward: Runner,
        facts: Gradients,
        paths: Mapping[str, str] | None = None,
        retain_graph: bool = False,
    ) -> None:
        self._forward, self._facts, self._retain_graph = forward, facts, retain_graph
        tensors, names = named_tensors(model), (name.removeprefix(OWN_WEIGHT) for name in facts.weights)
        self._weights = [tensors.get((paths or {}).get(name, name)) for name in names]

    def after_forward(self, values: Sequence[Any]) -> PendingCall:
        inputs, _, grad_outputs = split(self._facts, values)
        indices = [index for index, name in enumerate(self._facts.inputs) if name in self._facts.of]
        for index in indices:
            inputs[index] = inputs[index].detach().requires_grad_()
        with torch.enable_grad():
            outputs = as_outputs(self._forward(*inputs))
        leaves = [*(inputs[index] for index in indices), *self._weights]
        live = {index: leaf for index, leaf in enumerate(leaves) if leaf is not None and leaf.requires_grad}

        def backward() -> tuple[torch.Tensor | None, ...]:
            found = by_autograd(outputs, grad_outputs, list(live.values()), retain_graph=self._retain_graph)
            return tuple(map(dict(zip(live, found, strict=True)).get, range(len(leaves))))

        return PendingCall(backward)


class OwnBackward(GradientFunction):
    """Calls a launcher's `backward` method. It gets the reference's output, unless it needs its own forward."""

    def __init__(self, model: Any, facts: ShapeFacts, device: torch.device) -> None:
        assert facts.backward
        self._model, self._gradients, self._device = model, facts.backward, device
        self._structure = loading.parse_structure(facts.structure) if facts.structure else None
        self._forward = loading.flat_forward(model, facts, device)
        names = self._structure.names if self._structure else facts.backward.inputs
        try:
            self._method = BackwardMethod(type(model).backward, names)
        except (TypeError, AttributeError) as error:
            raise Fault("rejected", str(error)) from None
        # In training, the forward pass has always moved torch's generator on, and updated the buffers.
        self._needs_forward = bool(self._method.saved_names or facts.dropouts or facts.writes)

    def after_forward(self, values: Sequence[Any]) -> PendingCall:
        inputs, outputs, grad_outputs = split(self._gradients, values)
        saved, kept = dict[str, torch.Tensor](), None
        if self._needs_forward:
            returned, saved = call_saving(self._forward, *inputs)
            outputs = [own.reshape(given.shape) for own, given in zip(as_outputs(returned), outputs, strict=True)]
            kept = saved | {f"output {place}": output for place, output in enumerate(outputs)}
        if self._structure:
            inputs = list(self._structure.build_arguments(inputs, self._device).values())
        try:
            arguments = self._method.arguments(inputs, self._nested(outputs), self._nested(grad_outputs), saved)
        except TypeError as error:
            raise Fault("rejected", str(error)) from None
        return PendingCall(lambda: tuple(tree_leaves(self._model.backward(*arguments))), kept)

    def _nested(self, outputs: list[Any]) -> Any:
        if self._structure:
            return build(self._structure.returns, iter(outputs), self._device)
        return outputs[0] if self._gradients.returns_tensor else tuple(outputs)


def own_call(
    model: Any, kernel: Kernel, facts: ShapeFacts, device: torch.device, paths: Mapping[str, str] | None = None
) -> Runner:
    """Returns what a kernel runs at a shape, as a function of the shape's flat inputs."""
    if not facts.backward:
        return loading.flat_forward(model, facts, device)
    if kernel.backward == "autograd":
        return Autograd(model, loading.flat_forward(model, facts, device), facts.backward, paths)
    return OwnBackward(model, facts, device)
