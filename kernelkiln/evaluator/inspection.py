"""The worker that finds a task's inputs, parameters and outputs at each shape, without allocating them."""

import ast
import contextlib
import inspect
import random
from collections.abc import Iterable, Iterator

import torch
from torch.utils.flop_counter import FlopCounterMode

from kernelkiln.evaluator import loading
from kernelkiln.evaluator.building.pretend import META, comes_from_pretence, pretend_to_have
from kernelkiln.evaluator.correctness.rules import at_shape
from kernelkiln.evaluator.correctness.sizes import neighbours, shapes_in_range
from kernelkiln.evaluator.faults import Refusal, blame
from kernelkiln.evaluator.loading import as_outputs, construct, dtype_name, load_task, make_inputs
from kernelkiln.records import Argument, Case, Gpu, Shape, ShapeFacts, Task, TaskFacts, TensorFacts
from kernelkiln.tasks.source import size_names
from kernelkiln.tasks.text import suggest

NEEDS_VALUES = "Tasks are inspected on tensors without values, so one that reads a value in Python is not supported."
# Narrowest first.
FLOATING_TYPES = ("bfloat16", "float16", "float32", "float64")


class Inspector:
    def inspect(self, task: Task, gpu: Gpu) -> TaskFacts:
        pretend_to_have(gpu)
        try:
            declared = [_case(task, shape) for shape in task.shapes]
            in_range = [_case(task, shape) for shape in shapes_in_range(task, random.SystemRandom())]
        except Refusal as refusal:
            if comes_from_pretence(refusal.reason):
                raise Refusal("bad_task", f"{NEEDS_VALUES} {refusal.reason}") from None
            raise
        return TaskFacts(
            shapes={case.name: case.facts for case in declared},
            in_range=tuple(in_range),
            neighbours=tuple(_neighbours(task)),
        )


def _case(task: Task, shape: Shape) -> Case:
    with at_shape(shape.name), blame("bad_task"), torch.no_grad():
        return Case(shape=shape, facts=_inspect_shape(task, shape))


def _neighbours(task: Task) -> Iterator[Case]:
    """Those at which the task itself runs."""
    values = vars(load_task(task, base := task.main_shape, META))
    sizes = {name: values.get(name) for name in sorted(size_names(ast.parse(task.source)) - task.ranges.keys())}
    whole = {name: size for name, size in sizes.items() if type(size) is int}
    usual = _input_shapes(task, base.sizes)
    shaping = {
        name: size
        for name, size in whole.items()
        if _input_shapes(task, base.sizes | {name: size + 1}) not in (usual, None)
    }
    for shape in neighbours(base, shaping):
        with contextlib.suppress(Refusal):
            yield _case(task, shape)


def _input_shapes(task: Task, sizes: dict[str, int]) -> list[object] | None:
    with contextlib.suppress(Exception):
        inputs = make_inputs(load_task(task, Shape(name="", sizes=sizes), META), META)
        return [getattr(value, "shape", None) for value in inputs]
    return None


def _inspect_shape(task: Task, shape: Shape) -> ShapeFacts:
    loading.set_precision(task)
    module = load_task(task, shape, META)
    with META:
        constructor_arguments = repr(list(module.get_init_inputs()))
    model = construct(module.Model, module, task, META)
    values = make_inputs(module, META)
    names = _argument_names(model, len(values))
    for unknown in sorted(task.domains.keys() - set(names)):
        raise Refusal(
            "bad_task", f"task.toml gives a domain for {unknown}, which is no input.{suggest(unknown, names)}"
        )
    inputs = tuple(_argument(name, value) for name, value in zip(names, values, strict=True))
    with FlopCounterMode(display=False) as counter:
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
        flops=counter.get_total_flops(),
        precision=_precision(model, [*values, *outputs], map(str, counter.get_flop_counts().get("Global", ()))),
    )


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
