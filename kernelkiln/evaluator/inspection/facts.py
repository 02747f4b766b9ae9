"""Runs a task at one shape to find its inputs, parameters, outputs, in-place writes and costs."""

import ast
import inspect
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode, flop_registry

from kernelkiln.evaluator.building.fake_cuda import META, CudaRedirect
from kernelkiln.evaluator.faults import Fault
from kernelkiln.evaluator.gpu import tf32_flags
from kernelkiln.evaluator.loading import construct, dtype_name, make_inputs
from kernelkiln.evaluator.task_source import load_task
from kernelkiln.records import OWN_WEIGHT, TASK_MODULE, Argument, Gradients, Shape, ShapeFacts, Task, TensorFacts
from kernelkiln.runtime.gradients import as_outputs, by_autograd
from kernelkiln.runtime.module_tensors import named_tensors
from kernelkiln.runtime.torch_compat import (
    PRIVATE_COPY_OPERATORS,
    TorchDispatchMode,
    map_tensors,
    named_arguments,
    tree_leaves,
    written_arguments,
)
from kernelkiln.tasks.source import unused_name
from kernelkiln.tasks.text import suggest

# These are in order of precision, the narrowest first.
FLOATING_TYPES = ("bfloat16", "float16", "float32", "float64")
COPY_OPERATORS = {"clone", "copy_", "cat", "stack", "embedding", "index", "gather", "repeat", *PRIVATE_COPY_OPERATORS}
FACTORY_PREFIXES = ("new_", "empty", "zeros", "ones", "full", "rand")
# Batch norm's operators update these in training, and their schemas do not say so.
RUNNING_STATISTICS = ("running_mean", "running_var")


def shape_facts(
    task: Task, shape: Shape, mode: CudaRedirect, built_on: torch.device, run_on: torch.device
) -> ShapeFacts:
    """Inspects one shape. The process must have run no other task, since TF32 settings are read from torch."""
    tf32_flags.reset_defaults()
    mode.device = built_on
    module = load_task(task, shape, built_on)
    with built_on:
        constructor_arguments = repr(list(module.get_init_inputs()))
    model = construct(module.Model, module, task, built_on)
    if built_on != run_on:  # a scalar, such as an epsilon, may be read in Python, and mixes with any device
        map_tensors(model, lambda tensor: tensor.to(run_on) if tensor.ndim else tensor)
    mode.device = run_on
    values = make_inputs(module, task, run_on, keep_marks=shape.backward)
    names = _argument_names(model, len(values))
    for unknown in sorted(task.domains.keys() - set(names)):
        raise Fault("bad_task", f"task.toml gives a domain for {unknown}, which is no input.{suggest(unknown, names)}")
    inputs = tuple(_argument(name, value) for name, value in zip(names, values, strict=True))
    writes = WriteTracker(model, dict(zip(names, values, strict=True)))
    with writes, CostCounter() as costs, FlopCounterMode(display=False) as counter:
        returned = model(*(value.detach() if isinstance(value, torch.Tensor) else value for value in values))
    outputs, written = as_outputs(returned), writes.tensors()
    if not outputs or not all(isinstance(output, torch.Tensor) for output in outputs):
        raise Fault("bad_task", "forward must return a tensor, or a flat tuple of tensors.")
    if any(output.is_complex() for output in outputs):
        raise Fault("bad_task", "Complex outputs are not supported; return torch.view_as_real of them.")
    again = outputs if run_on == META else as_outputs(model(*make_inputs(module, task, run_on)))
    if [output.shape for output in again] != [output.shape for output in outputs]:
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
    """Inspects the backward pass. It covers the parameters, and the inputs with `requires_grad`, or else all inputs."""
    if forward.has_side_effects:
        raise Fault("bad_task", "The reference changes an input, a buffer or a parameter, so it can have no backward.")
    floating = {name: value for name, value in values.items() if torch.is_tensor(value) and value.is_floating_point()}
    marked = {name: value for name, value in floating.items() if value.requires_grad}
    leaves = {name: value.requires_grad_() for name, value in (marked or floating).items()}
    leaves |= {OWN_WEIGHT + name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    with CostCounter() as costs:
        with torch.enable_grad():
            outputs = as_outputs(model(*values.values()))
        seeds = [torch.empty_like(output) if output.requires_grad else None for output in outputs]
        costs.flops = 0
        with FlopCounterMode(display=False) as counter:
            found = dict(zip(leaves, by_autograd(outputs, seeds, list(leaves.values())), strict=True))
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
            "flops": counter.get_total_flops(),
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


def _precision(model: torch.nn.Module, values: list[object], operations: Iterable[str]) -> str:
    tensors = [value for value in (*values, *model.state_dict().values()) if isinstance(value, torch.Tensor)]
    present = {dtype_name(tensor.dtype) for tensor in tensors}
    narrowest = next((name for name in FLOATING_TYPES if name in present), "float32")
    in_matmuls, in_cudnn = tf32_flags.tf32_settings()
    is_recurrent = any(isinstance(inner, torch.nn.RNNBase) for inner in model.modules())
    allowed = any(
        in_cudnn if "convolution" in name else in_matmuls or (in_cudnn and is_recurrent) for name in operations
    )
    return "tf32" if narrowest == "float32" and allowed else narrowest


def _argument_names(model: torch.nn.Module, count: int) -> list[str]:
    parameters = inspect.signature(model.forward).parameters.values()
    named = [found.name for found in parameters if found.kind <= found.POSITIONAL_OR_KEYWORD]
    return [named[index] if index < len(named) else f"input{index}" for index in range(count)]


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


class CostCounter(TorchDispatchMode):
    """Counts peak memory, and the FLOPs that torch's counter omits: one per element, though a softmax takes several."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.flops = self.peak_bytes = self._live_bytes = 0

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.is_view:
            return result
        arguments, results = ([leaf for leaf in tree_leaves(tree) if _is_dense(leaf)] for tree in (args, result))
        name = func.overloadpacket.__name__
        is_arithmetic = not (name in COPY_OPERATORS or name.startswith(FACTORY_PREFIXES))
        if arguments and is_arithmetic and func.overloadpacket not in flop_registry:
            self.flops += max(tensor.numel() for tensor in (*arguments, *results))
        known = [tensor.untyped_storage() for tensor in arguments]
        for storage in (tensor.untyped_storage() for tensor in results):
            if not any(storage is other for other in known):
                self._change(storage.nbytes())
                weakref.finalize(storage, self._change, -storage.nbytes())
        return result

    def _change(self, size: int) -> None:
        self._live_bytes += size
        self.peak_bytes = max(self.peak_bytes, self._live_bytes)


class WriteTracker(TorchDispatchMode):
    """Finds the tensors that a call writes, by schema and storage, so that writes through views and `.data` count."""

    def __init__(self, model: torch.nn.Module, inputs: Mapping[str, object]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._model, self._written = model, list[torch.UntypedStorage]()
        self._inputs = {name: value for name, value in inputs.items() if isinstance(value, torch.Tensor)}
        self._held = named_tensors(model)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        arguments, names = named_arguments(func, args, kwargs), written_arguments(func)
        if arguments.get("training") or arguments.get("use_input_stats"):
            names += RUNNING_STATISTICS
        if torch.Tag.inplace_view not in func.tags:  # such as unsqueeze_, which changes no value
            self._written += [
                leaf.untyped_storage() for leaf in tree_leaves(list(map(arguments.get, names))) if _is_dense(leaf)
            ]
        return func(*args, **(kwargs or {}))

    def tensors(self) -> dict[str, torch.Tensor]:
        """Returns the written tensors after the call: inputs by their names, then the module's as `self.NAME`."""
        found = {name: tensor for name, tensor in self._inputs.items() if self._was_written(tensor)}
        registered = dict(self._model.named_parameters()) | dict(self._model.named_buffers())
        stored, seen = self._model.state_dict().keys(), set[int]()
        for name, before in self._held.items():
            after = registered.get(name, before)
            if (after.shape, after.dtype) != (before.shape, before.dtype):
                if name in stored:
                    raise Fault("bad_task", f"forward changes the shape or dtype of self.{name}. Give it a fixed size.")
            elif id(before) not in seen and (after is not before or self._was_written(before)):
                found[OWN_WEIGHT + name] = before
            seen.add(id(before))
        return found

    def _was_written(self, tensor: torch.Tensor) -> bool:
        return _is_dense(tensor) and any(tensor.untyped_storage() is storage for storage in self._written)


def _is_dense(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided
