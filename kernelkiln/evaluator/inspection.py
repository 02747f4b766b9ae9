"""Finds a task's inputs, parameters and outputs at one shape, without allocating them."""

import ast
import inspect

import torch

from kernelkiln.evaluator.building.pretend import META
from kernelkiln.evaluator.faults import Refusal
from kernelkiln.evaluator.loading import as_outputs, construct, dtype_name, load_task, make_inputs
from kernelkiln.records import Argument, Shape, ShapeFacts, Task, TensorFacts
from kernelkiln.tasks.text import suggest


def inspect_shape(task: Task, shape: Shape) -> ShapeFacts:
    with META:
        module = load_task(task, shape)
        constructor_arguments = repr(list(module.get_init_inputs()))
    model = construct(module.Model, module, META)
    values = make_inputs(module, META)
    names = _argument_names(model, len(values))
    for unknown in sorted(task.domains.keys() - set(names)):
        raise Refusal(
            "bad_task", f"task.toml gives a domain for {unknown}, which is no input.{suggest(unknown, names)}"
        )
    inputs = tuple(_argument(name, value) for name, value in zip(names, values, strict=True))
    returned = model(*values)
    outputs = as_outputs(returned)
    if not outputs or not all(isinstance(output, torch.Tensor) for output in outputs):
        raise Refusal("bad_task", "forward must return a tensor, or a flat tuple of tensors.")
    if any(output.is_complex() for output in outputs):
        raise Refusal("bad_task", "Complex outputs are not supported; return torch.view_as_real of them.")
    return ShapeFacts(
        name=shape.name,
        constructor_arguments=constructor_arguments,
        inputs=inputs,
        state={name: _tensor_facts(tensor) for name, tensor in model.state_dict().items()},
        outputs=tuple(map(_tensor_facts, outputs)),
        returns_tensor=isinstance(returned, torch.Tensor),
        has_modes=bool(list(model.children())) or "training" in task.source,
    )


def _argument_names(model: torch.nn.Module, count: int) -> list[str]:
    parameters = inspect.signature(model.forward).parameters.values()
    named = [found.name for found in parameters if found.kind <= found.POSITIONAL_OR_KEYWORD]
    return [named[place] if place < len(named) else f"input{place}" for place in range(count)]


def _argument(name: str, value: object) -> Argument:
    if isinstance(value, torch.Tensor):
        return Argument(name=name, tensor=_tensor_facts(value))
    try:
        ast.literal_eval(repr(value))
    except (ValueError, SyntaxError):
        kind = type(value).__name__
        raise Refusal("bad_task", f"The input {name} is a {kind}; inputs must be tensors or literals.") from None
    return Argument(name=name, literal=repr(value))


def _tensor_facts(tensor: torch.Tensor) -> TensorFacts:
    # empty_like keeps a permutation such as channels-last, and closes gaps and overlaps.
    dense = torch.empty_like(tensor, device=META)
    return TensorFacts(
        shape=tuple(dense.shape), strides=dense.stride(), dtype=dtype_name(dense.dtype), size_bytes=dense.nbytes
    )
