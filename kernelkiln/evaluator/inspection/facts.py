"""One shape's inputs, parameters, outputs and costs."""

import ast
import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from kernelkiln.evaluator.building.fake_cuda import META, CudaRedirect
from kernelkiln.evaluator.faults import Fault
from kernelkiln.evaluator.gpu import tf32_flags
from kernelkiln.evaluator.inspection.costs import Costs
from kernelkiln.evaluator.inspection.writes import Writes
from kernelkiln.evaluator.loading import construct, dtype_name, load_task, make_inputs
from kernelkiln.records import OWN_WEIGHT, TASK_MODULE, Argument, Gradients, Shape, ShapeFacts, Task, TensorFacts
from kernelkiln.runtime.gradients import as_outputs, by_autograd
from kernelkiln.tasks.source import unused_name
from kernelkiln.tasks.text import suggest

# Narrowest first.
FLOATING_TYPES = ("bfloat16", "float16", "float32", "float64")


def shape_facts(
    task: Task, shape: Shape, mode: CudaRedirect, built_on: torch.device, run_on: torch.device
) -> ShapeFacts:
    """The process must have run no other task, since this one's TF32 settings are read from it."""
    tf32_flags.reset_defaults()
    mode.device = built_on
    module = load_task(task, shape, built_on)
    with built_on:
        constructor_arguments = repr(list(module.get_init_inputs()))
    model = construct(module.Model, module, task, built_on)
    if built_on != run_on:  # a scalar, such as an epsilon, may be read in Python, and mixes with any device
        model._apply(lambda tensor: tensor.to(run_on) if tensor.ndim else tensor)
    mode.device = run_on
    values = make_inputs(module, task, run_on, keep_marks=shape.backward)
    names = _argument_names(model, len(values))
    for unknown in sorted(task.domains.keys() - set(names)):
        raise Fault("bad_task", f"task.toml gives a domain for {unknown}, which is no input.{suggest(unknown, names)}")
    inputs = tuple(_argument(name, value) for name, value in zip(names, values, strict=True))
    writes = Writes(model, dict(zip(names, values, strict=True)))
    with writes, Costs() as costs, FlopCounterMode(display=False) as counter:
        returned = model(*(value.detach() if isinstance(value, torch.Tensor) else value for value in values))
    outputs, written = as_outputs(returned), writes.tensors()
    if not outputs or not all(isinstance(output, torch.Tensor) for output in outputs):
        raise Fault("bad_task", "forward must return a tensor, or a flat tuple of tensors.")
    if any(output.is_complex() for output in outputs):
        raise Fault("bad_task", "Complex outputs are not supported; return torch.view_as_real of them.")
    if run_on != META and _shapes(as_outputs(model(*make_inputs(module, task, run_on)))) != _shapes(outputs):
        raise Fault("bad_task", "The shape of its output depends on its inputs' values, which is not supported.")
    facts = ShapeFacts(
        name=shape.name,
        constructor_arguments=constructor_arguments,
        inputs=inputs,
        state={name: _tensor_facts(tensor) for name, tensor in model.state_dict().items()},
        outputs=tuple(map(_tensor_facts, outputs)),
        returns_tensor=isinstance(returned, torch.Tensor),
        has_modes="training" in task.source or any(map(_reads_its_mode, model.modules())),
        container="tuple" if isinstance(returned, torch.Tensor) else type(returned).__name__,
        has_side_effects=bool(written),
        writes={name: _tensor_facts(tensor) for name, tensor in written.items()},
        tf32=tf32_flags.tf32_settings(),
        flops=counter.get_total_flops(),
        other_flops=costs.flops,
        peak_bytes=costs.peak_bytes,
        precision=_precision(model, [*values, *outputs], map(str, counter.get_flop_counts().get("Global", ()))),
    )
    return _backward_facts(facts, model, dict(zip(names, values, strict=True))) if shape.backward else facts


def _backward_facts(forward: ShapeFacts, model: torch.nn.Module, values: dict[str, Any]) -> ShapeFacts:
    """Gradients are of the inputs that `get_inputs` marks, or else of all that can have one, and of the parameters."""
    if forward.has_side_effects:
        raise Fault(
            "bad_task", "Its reference changes an input, a buffer or a parameter, so it cannot have a backward."
        )
    floating = {name: value for name, value in values.items() if torch.is_tensor(value) and value.is_floating_point()}
    marked = {name: value for name, value in floating.items() if value.requires_grad}
    leaves = {name: value.requires_grad_() for name, value in (marked or floating).items()}
    leaves |= {OWN_WEIGHT + name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    with Costs() as costs:
        with torch.enable_grad():
            outputs = as_outputs(model(*values.values()))
        seeds = [torch.empty_like(output) if output.requires_grad else None for output in outputs]
        costs.flops = 0
        with FlopCounterMode(display=False) as counter:
            found = dict(zip(leaves, by_autograd(outputs, seeds, list(leaves.values())), strict=True))
    if not (wanted := tuple(name for name, gradient in found.items() if gradient is not None)):
        raise Fault("bad_task", "It asks for a backward, and its output has no gradient for any input or parameter.")

    def argument(name: str, place: int) -> Argument:
        name = unused_name(name, values) + ("" if forward.returns_tensor else f"[{place}]")
        return Argument(name=name, tensor=forward.outputs[place])

    through = tuple(place for place, seed in enumerate(seeds) if seed is not None)
    added = [argument("grad_output", place) for place in through]
    added += [argument("result" if "output" in values else "output", place) for place in range(len(outputs))]
    return forward.model_copy(
        update={
            "inputs": (*forward.inputs, *added),
            "outputs": tuple(_tensor_facts(leaves[name]) for name in wanted),
            "returns_tensor": False,
            "flops": counter.get_total_flops(),
            "other_flops": costs.flops,
            "peak_bytes": costs.peak_bytes,
            "backward": Gradients(
                of=wanted,
                inputs=tuple(values),
                outputs=len(outputs),
                through=through,
                returns_tensor=forward.returns_tensor,
                unused=tuple(name for name in found if name not in wanted),
            ),
        }
    )


def _reads_its_mode(module: torch.nn.Module) -> bool:
    """As dropout and batch norm do, and a linear layer does not. A class that is not torch's is taken to."""
    classes = [kind for kind in type(module).__mro__ if kind not in (torch.nn.Module, object)]
    if any(kind.__module__ != TASK_MODULE and not kind.__module__.startswith("torch.nn.") for kind in classes):
        return True
    functions = (
        inspect.unwrap(value) for kind in classes for value in vars(kind).values() if inspect.isfunction(value)
    )
    return any("training" in function.__code__.co_names for function in functions)


def _shapes(tensors: list[torch.Tensor]) -> list[torch.Size]:
    return [tensor.shape for tensor in tensors]


def _precision(model: torch.nn.Module, values: list[object], operations: Iterable[str]) -> str:
    tensors = [value for value in (*values, *model.state_dict().values()) if isinstance(value, torch.Tensor)]
    present = {dtype_name(tensor.dtype) for tensor in tensors}
    narrowest = next((name for name in FLOATING_TYPES if name in present), "float32")
    in_products, in_cudnn = tf32_flags.tf32_settings()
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
        raise Fault("bad_task", f"The input {name} is a {kind}; inputs must be tensors or literals.") from None
    return Argument(name=name, literal=repr(value))


def _tensor_facts(tensor: torch.Tensor) -> TensorFacts:
    # empty_like keeps a permutation such as channels-last, and closes gaps and overlaps.
    dense = torch.empty_like(tensor, device=META)
    return TensorFacts(
        shape=tuple(dense.shape), strides=dense.stride(), dtype=dtype_name(dense.dtype), size_bytes=dense.nbytes
    )
