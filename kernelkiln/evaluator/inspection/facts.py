"""Runs a task at one shape to find its inputs, parameters, outputs, in-place writes and costs."""

import contextlib
import inspect
from collections.abc import Collection, Iterator
from types import ModuleType
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from kernelkiln.evaluator.autocast import autocast
from kernelkiln.evaluator.building.fake_cuda import CPU, META, CudaRedirect
from kernelkiln.evaluator.faults import Fault
from kernelkiln.evaluator.gpu import tf32_flags
from kernelkiln.evaluator.inspection.costs import CostCounter, FusedAttention, MatmulCounter
from kernelkiln.evaluator.inspection.effects import (
    AssignmentTracker,
    DropoutRecorder,
    WriteTracker,
    find_aliases,
    is_strided,
    separated,
)
from kernelkiln.evaluator.inspection.outline import outline
from kernelkiln.evaluator.loading import construct, draw_arguments, dtype_name, flat_forward, overlaps_itself
from kernelkiln.evaluator.task_source import load_task
from kernelkiln.records import (
    OWN_WEIGHT,
    TASK_MODULE,
    Alias,
    Argument,
    DropoutDraw,
    Gradients,
    Shape,
    ShapeFacts,
    Task,
    TensorFacts,
)
from kernelkiln.runtime.call_structure import LEAF, CallStructure, StructureError, describe_value, is_literal
from kernelkiln.runtime.gradients import as_outputs, by_autograd
from kernelkiln.runtime.module_tensors import named_tensors
from kernelkiln.runtime.strides import distinct
from kernelkiln.runtime.torch_compat import map_tensors
from kernelkiln.tasks.source import unused_name
from kernelkiln.tasks.text import suggest

# These are in order of precision, the narrowest first.
FLOATING_TYPES = ("bfloat16", "float16", "float32", "float64")
HIDDEN_STATE = (
    "forward writes a tensor that is neither an argument nor the module's own, such as a global, or the state of an "
    "optimiser or a cache object in an attribute. Take it as an argument, or register it as a buffer."
)


def shape_facts(
    task: Task, shape: Shape, mode: CudaRedirect, built_on: torch.device, run_on: torch.device
) -> ShapeFacts:
    """Inspects one shape. The process must have run no other task, since TF32 settings are read from torch."""
    tf32_flags.reset_defaults()
    mode.device = built_on
    module = load_task(task, shape, built_on)
    with built_on:
        init = list(module.get_init_inputs())
    model = construct(module.Model, module, task, built_on)
    if built_on != run_on:  # a scalar, such as an epsilon, may be read in Python, and mixes with any device
        map_tensors(model, lambda tensor: tensor.to(run_on) if tensor.ndim else tensor)
    mode.device = run_on
    structure, values = draw_arguments(module, task, run_on, model, keep_marks=shape.backward)
    names, values = structure.input_names, separated(values)
    inputs = tuple(_argument(name, value) for name, value in zip(names, values, strict=True))
    for unknown in sorted(path for path in task.domains if not any(given.is_within(path) for given in inputs)):
        known = [given.group for given in inputs]
        raise Fault("bad_task", f"task.toml gives a domain for {unknown}, which is no input.{suggest(unknown, known)}")
    given = dict(zip(names, values, strict=True))
    held = {OWN_WEIGHT + name: tensor for name, tensor in named_tensors(model).items()}
    writes, counter = WriteTracker(model, given), FlopCounterMode(display=False)
    attention = FusedAttention(counter.get_total_flops, costs := CostCounter())
    with _frozen(model), writes, costs, counter, DropoutRecorder() as dropout, attention:
        structure, returned, outputs = _call(model, structure, values, task, run_on)
    _check_recurrent_dropout(model)
    written, aliases = writes.tensors(), find_aliases(outputs, given | held)
    again = _draw_again(module, model, task, run_on, inputs)
    if elsewhere := writes.elsewhere(outputs):  # a table that the first call builds is not written by the next
        with WriteTracker(model, {}) as later:
            _call(model, *draw_arguments(module, task, run_on, model), task, run_on)
        if elsewhere & later.elsewhere([]):
            raise Fault("bad_task", HIDDEN_STATE)
    if not (outputs or written):
        raise Fault("bad_task", "forward returns no tensor and writes none, so a kernel would have nothing to do.")
    if any(output.is_complex() for output in outputs):
        raise Fault("bad_task", "Complex outputs are not supported; return torch.view_as_real of them.")
    if run_on != META:
        aliases = _check_another_draw(again, model, task, (structure, outputs, aliases), held)
    is_flat = _is_flat(structure)
    facts = ShapeFacts(
        name=shape.name,
        constructor_arguments=repr(init),
        constructor_structure=_constructor_structure(init),
        inputs=inputs,
        state={name: _tensor_facts(tensor) for name, tensor in model.state_dict().items()},
        outputs=tuple(map(_tensor_facts, outputs)),
        returns_tensor=structure.returns_tensor,
        has_modes=any("training" in text for text in (task.source, *task.files.values()))
        or any(map(_reads_its_mode, model.modules())),
        container=type(returned).__name__ if isinstance(returned, tuple | list) else "tuple",
        has_side_effects=bool(written),
        writes={name: _tensor_facts(tensor) for name, tensor in written.items()},
        tf32=tf32_flags.tf32_settings(),
        flops=counter.get_total_flops() - attention.skipped_flops,
        other_flops=costs.flops,
        peak_bytes=costs.peak_bytes,
        precision=(task.autocast if counter.get_total_flops() else None)
        or _precision(model, [*values, *outputs], list(map(str, counter.get_flop_counts().get("Global", ())))),
        structure=None if is_flat else structure.to_json(),
        output_names=() if is_flat else tuple(structure.output_names),
        outline=() if is_flat else outline(structure),
        aliases=aliases,
        dropouts=tuple(DropoutDraw(shape=shape, p=p) for shape, p in dropout.draws),
        autocast=task.autocast,
    )
    if shape.backward and structure.assignments:
        raise Fault(
            "bad_task", f"The reference assigns to {structure.assignments[0].name}, so it can have no backward."
        )
    return _backward_facts(facts, model, given, run_on) if shape.backward else facts


@contextlib.contextmanager
def _frozen(model: torch.nn.Module) -> Iterator[None]:
    """Torch's FLOP counter fails if a module takes or returns a view of a trainable weight while autograd is off."""
    trainable = [weight.requires_grad_(False) for weight in model.parameters() if weight.requires_grad]
    yield
    for weight in trainable:
        weight.requires_grad_()


def _check_recurrent_dropout(model: torch.nn.Module) -> None:
    for name, inner in model.named_modules():
        if isinstance(inner, torch.nn.RNNBase) and inner.training and inner.dropout and inner.num_layers > 1:
            reason = f"{OWN_WEIGHT + name if name else 'Model'} has dropout between its layers, whose masks cuDNN draws"
            raise Fault("bad_task", f"{reason}. Use single layers with nn.Dropout between them.")


def _constructor_structure(values: list[Any]) -> str | None:
    tensors: list[Any] = []
    try:
        nodes = tuple(describe_value(value, "init", tensors) for value in values)
    except StructureError:
        return None
    return None if tensors or is_literal(values) else CallStructure(("",) * len(nodes), nodes, len(nodes)).to_json()


def _call(
    model: torch.nn.Module, structure: CallStructure, values: list[Any], task: Task, device: torch.device
) -> tuple[CallStructure, Any, list[torch.Tensor]]:
    """Runs the reference. Gives the structure with its results added, what it returned, and the outputs."""
    arguments = structure.build_arguments(
        [value.detach() if torch.is_tensor(value) else value for value in values], device
    )
    _check_signature(model, structure)
    assigned, outputs = AssignmentTracker(structure, arguments), list[torch.Tensor]()
    with autocast(task.autocast, device):
        returned = structure.call(model, arguments)
    try:
        returns = describe_value(returned, "output", outputs)
        return structure._replace(returns=returns, assignments=assigned.assignments(outputs)), returned, outputs
    except StructureError as error:
        raise Fault("bad_task", f"After forward, {error}") from None


def _check_signature(model: torch.nn.Module, structure: CallStructure) -> None:
    signature = inspect.signature(model.forward, follow_wrapped=False)
    try:
        structure.call(signature.bind, dict.fromkeys(structure.names))
    except TypeError as error:
        reason = f"get_inputs() does not fit forward({', '.join(signature.parameters)}): {error}"
        remedy = "Return one list of the arguments in order, or one dict of them all by name"
        raise Fault("bad_task", f"{reason}. {remedy}.") from None


def _draw_again(
    module: ModuleType, model: torch.nn.Module, task: Task, device: torch.device, first: tuple[Argument, ...]
) -> tuple[CallStructure, list[Any]]:
    """Draws the arguments a second time, and refuses a task whose tensors then have other shapes."""
    structure, values = draw_arguments(module, task, device, model)
    before = {given.name: given.tensor.shape for given in first if given.tensor}
    pairs = zip(structure.input_names, values, strict=True)
    after = {name: tuple(value.shape) for name, value in pairs if torch.is_tensor(value)}
    for name in (name for name in before | after if before.get(name) != after.get(name)):
        remedy = "Give it a fixed shape: pad or concatenate ragged data, and pass the lengths as a tensor."
        raise Fault("bad_task", f"get_inputs() gives {name} another shape each time. {remedy}")
    return structure, separated(values)


def _check_another_draw(
    drawn: tuple[CallStructure, list[Any]],
    model: torch.nn.Module,
    task: Task,
    first: tuple[CallStructure, list[torch.Tensor], dict[int, Alias]],
    held: dict[str, torch.Tensor],
) -> dict[int, Alias]:
    """Refuses a task whose results are of another form on other values. Gives the aliases that stay as they were."""
    structure, values = drawn
    structure, _, outputs = _call(model, structure, values, task, CPU)
    if [output.shape for output in outputs] != [output.shape for output in first[1]]:
        raise Fault("bad_task", "The shape of its output depends on its inputs' values, which is not supported.")
    if structure != first[0]:
        raise Fault("bad_task", "A Python value among its inputs or results changes between calls. Make it a tensor.")
    again = find_aliases(outputs, dict(zip(structure.input_names, values, strict=True)) | held)
    return {place: alias for place, alias in first[2].items() if again.get(place) == alias}


def _is_flat(structure: CallStructure) -> bool:
    """Whether the arguments are positional leaves, and the result is a tensor or a sequence of them."""
    returns = structure.returns
    is_sequence = returns.keys == tuple(range(len(returns.keys))) and set(returns.children) == {LEAF}
    is_positional = structure.positional == len(structure.names) and set(structure.arguments) <= {LEAF}
    is_dict = returns.text.lower().endswith("dict")
    return is_positional and not structure.assignments and (returns == LEAF or (is_sequence and not is_dict))


def _backward_facts(
    forward: ShapeFacts, model: torch.nn.Module, values: dict[str, Any], device: torch.device
) -> ShapeFacts:
    """Inspects the backward pass. It covers the parameters, and the inputs with `requires_grad`, or else all inputs."""
    for name in (
        name
        for name in forward.writes
        if name in values or name.removeprefix(OWN_WEIGHT) in dict(model.named_parameters())
    ):
        reason = f"The reference changes {name}, an input or a parameter, so it can have no backward"
        raise Fault("bad_task", f"{reason}. Compute it out of place, as with inplace=False.")
    floating = {name: value for name, value in values.items() if torch.is_tensor(value) and value.is_floating_point()}
    marked = {name: value for name, value in floating.items() if value.requires_grad}
    leaves = {name: value.requires_grad_() for name, value in (marked or floating).items()}
    leaves |= {OWN_WEIGHT + name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    with CostCounter() as costs:
        with torch.enable_grad(), MatmulCounter() as matmuls, FusedAttention(lambda: matmuls.flops) as attention:
            outputs = as_outputs(flat_forward(model, forward, device)(*values.values()))
        seeds = [torch.empty_like(output) if output.requires_grad else None for output in outputs]
        costs.flops = 0
        with FlopCounterMode(display=False) as counter, DropoutRecorder() as dropout:
            found = dict(zip(leaves, by_autograd(outputs, seeds, list(leaves.values())), strict=True))
    if dropout.draws:
        reason = "The reference runs dropout again in its backward pass, as activation checkpointing does"
        raise Fault("bad_task", f"{reason}. Call the function without a checkpoint, which gives the same gradients.")
    if not (with_gradient := tuple(name for name, gradient in found.items() if gradient is not None)):
        raise Fault("bad_task", "The task asks for a backward, but its output has no gradient for any input or weight.")

    def argument(name: str, index: int) -> Argument:
        name = unused_name(name, values) + ("" if forward.returns_tensor else f"[{index}]")
        return Argument(name=name, tensor=forward.outputs[index])

    through = tuple(index for index, seed in enumerate(seeds) if seed is not None)
    added = [argument("grad_output", index) for index in through]
    added += [argument("result" if "output" in values else "output", index) for index in range(len(outputs))]
    return forward.model_copy(
        update={
            "inputs": (*forward.inputs, *added),
            "outputs": tuple(_tensor_facts(leaves[name]) for name in with_gradient),
            "returns_tensor": False,
            "aliases": {},
            "flops": counter.get_total_flops() - attention.skipped_backward_flops,
            "other_flops": costs.flops,
            "peak_bytes": costs.peak_bytes,
            "backward": Gradients(
                of=with_gradient,
                inputs=tuple(values),
                outputs=len(outputs),
                through=through,
                returns_tensor=forward.returns_tensor,
                unused=tuple(name for name in found if name not in with_gradient),
            ),
        }
    )


def _reads_its_mode(module: torch.nn.Module) -> bool:
    """Whether a module reads `training`, as dropout does. A class from another library is assumed to."""
    classes = [kind for kind in type(module).__mro__ if kind not in (torch.nn.Module, object)]
    if any(kind.__module__ != TASK_MODULE and not kind.__module__.startswith("torch.nn.") for kind in classes):
        return True
    functions = (
        inspect.unwrap(value) for kind in classes for value in vars(kind).values() if inspect.isfunction(value)
    )
    return any("training" in function.__code__.co_names for function in functions)


def _precision(model: torch.nn.Module, values: list[object], operations: Collection[str]) -> str:
    if any("scaled_mm" in name for name in operations):
        return "float8_e4m3fn"
    tensors = [value for value in (*values, *model.state_dict().values()) if isinstance(value, torch.Tensor)]
    present = {dtype_name(tensor.dtype) for tensor in tensors}
    narrowest = next((name for name in FLOATING_TYPES if name in present), "float32")
    in_matmuls, in_cudnn = tf32_flags.tf32_settings()
    is_recurrent = any(isinstance(inner, torch.nn.RNNBase) for inner in model.modules())
    allowed = any(
        in_cudnn if "convolution" in name else in_matmuls or (in_cudnn and is_recurrent) for name in operations
    )
    return "tf32" if narrowest == "float32" and allowed else narrowest


def _argument(name: str, value: object) -> Argument:
    if not isinstance(value, torch.Tensor):
        return Argument(name=name, literal=repr(value))
    if not is_strided(value):
        raise Fault("bad_task", f"The input {name} is sparse or nested. Pass its values and indices as tensors.")
    dense = _tensor_facts(value)
    real = dense.model_copy(update={"strides": value.stride(), "size_bytes": distinct(value).nbytes})
    return Argument(name=name, tensor=dense if overlaps_itself(value) or real.is_dense else real)


def _tensor_facts(tensor: torch.Tensor) -> TensorFacts:
    # empty_like keeps a permutation such as channels-last, and closes gaps and overlaps.
    dense = torch.empty_like(tensor, device=META)
    return TensorFacts(
        shape=tuple(dense.shape), strides=dense.stride(), dtype=dtype_name(dense.dtype), size_bytes=dense.nbytes
    )
