"""One shape's inputs, parameters, outputs and costs."""

import ast
import inspect
from collections.abc import Iterable

import torch
from torch.utils.flop_counter import FlopCounterMode

from kernelkiln.evaluator import loading
from kernelkiln.evaluator.faults import Refusal
from kernelkiln.evaluator.inspection.costs import Costs
from kernelkiln.evaluator.loading import as_outputs, construct, dtype_name, load_task, make_inputs
from kernelkiln.evaluator.pretend import META, InPlaceOfCuda
from kernelkiln.records import Argument, Shape, ShapeFacts, Task, TensorFacts
from kernelkiln.tasks.text import suggest

# Narrowest first.
FLOATING_TYPES = ("bfloat16", "float16", "float32", "float64")


def shape_facts(
    task: Task, shape: Shape, mode: InPlaceOfCuda, built_on: torch.device, run_on: torch.device
) -> ShapeFacts:
    loading.set_precision(task)
    mode.device = built_on
    module = load_task(task, shape, built_on)
    with built_on:
        constructor_arguments = repr(list(module.get_init_inputs()))
    model = construct(module.Model, module, task, built_on)
    if built_on != run_on:  # a scalar, such as an epsilon, may be read in Python, and mixes with any device
        model._apply(lambda tensor: tensor.to(run_on) if tensor.ndim else tensor)
    mode.device = run_on
    values = make_inputs(module, task, run_on)
    names = _argument_names(model, len(values))
    for unknown in sorted(task.domains.keys() - set(names)):
        raise Refusal(
            "bad_task", f"task.toml gives a domain for {unknown}, which is no input.{suggest(unknown, names)}"
        )
    inputs = tuple(_argument(name, value) for name, value in zip(names, values, strict=True))
    with Costs() as costs, FlopCounterMode(display=False) as counter:
        returned = model(*values)
    outputs = as_outputs(returned)
    if not outputs or not all(isinstance(output, torch.Tensor) for output in outputs):
        raise Refusal("bad_task", "forward must return a tensor, or a flat tuple of tensors.")
    if any(output.is_complex() for output in outputs):
        raise Refusal("bad_task", "Complex outputs are not supported; return torch.view_as_real of them.")
    if run_on != META and _shapes(as_outputs(model(*make_inputs(module, task, run_on)))) != _shapes(outputs):
        raise Refusal("bad_task", "The shape of its output depends on its inputs' values, which is not supported.")
    return ShapeFacts(
        name=shape.name,
        constructor_arguments=constructor_arguments,
        inputs=inputs,
        state={name: _tensor_facts(tensor) for name, tensor in model.state_dict().items()},
        outputs=tuple(map(_tensor_facts, outputs)),
        returns_tensor=isinstance(returned, torch.Tensor),
        has_modes=bool(list(model.children())) or "training" in task.source,
        flops=counter.get_total_flops(),
        other_flops=costs.flops,
        peak_bytes=costs.peak_bytes,
        precision=_precision(model, [*values, *outputs], map(str, counter.get_flop_counts().get("Global", ()))),
    )


def _shapes(tensors: list[torch.Tensor]) -> list[torch.Size]:
    return [tensor.shape for tensor in tensors]


def _precision(model: torch.nn.Module, values: list[object], operations: Iterable[str]) -> str:
    tensors = [value for value in (*values, *model.state_dict().values()) if isinstance(value, torch.Tensor)]
    present = {dtype_name(tensor.dtype) for tensor in tensors}
    narrowest = next((name for name in FLOATING_TYPES if name in present), "float32")
    in_products, in_cudnn = loading.tf32_settings()
    is_recurrent = any(isinstance(inner, torch.nn.RNNBase) for inner in model.modules())
    allowed = any(
        in_cudnn if "convolution" in name else in_products or (in_cudnn and is_recurrent) for name in operations
    )
    return "tf32" if narrowest == "float32" and allowed else narrowest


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
