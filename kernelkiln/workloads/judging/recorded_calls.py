"""Records some calls of a model, and makes them again. Free-running generation would diverge on any rounding."""

import collections
import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from kernelkiln.exporter.export_runtime.model_calls import phase_key
from kernelkiln.exporter.export_runtime.reference import current_autocast
from kernelkiln.workloads import snapshot
from kernelkiln.workloads.entry_points import find_phases, run_eagerly
from kernelkiln.workloads.snapshot import LoadedWorkload

# The first and the last call of each phase are recorded, for this many phases of each entry point.
MAX_PHASES = 8
# Of a larger tensor, this many evenly spaced values are compared.
MAX_COMPARED = 2**22
MAX_DEPTH = 8

Results = dict[str, torch.Tensor]


@dataclass
class RecordedCall:
    name: str
    path: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    training: list[bool]
    """The mode of each of the model's modules."""
    grad_enabled: bool
    inference_mode: bool
    autocast: str | None


def record_calls(load: Callable[[], LoadedWorkload], folder: Path) -> tuple[str, ...]:
    """Gives the key of every phase."""
    phases, workload, seen = find_phases(load()), load(), collections.Counter[str]()
    kept: set[str] = set()
    for path in {phase.path for phase in phases.values()}:
        own = [key for key, phase in phases.items() if phase.path == path]
        kept.update(own[: MAX_PHASES // 2], own[-MAX_PHASES // 2 :])

    def record(path: str, call: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        seen[key := phase_key(path, args, kwargs)] += 1
        if key in kept and seen[key] in (1, len(phases[key].shapes)):
            modes = [module.training for module in workload.model.modules()]
            autocast = current_autocast(workload.device.type)
            grad_modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
            recorded = RecordedCall(
                f"call {seen[key]} of {phases[key].name}", path, args, kwargs, modes, *grad_modes, autocast
            )
            snapshot.save(recorded, folder / f"{seen.total():09}.pt")
        return call(*args, **kwargs)

    folder.mkdir()
    run_eagerly(workload, record)
    return tuple(phases)


def replay(workload: LoadedWorkload, folder: Path, seed: int, widened: torch.dtype | None = None) -> Results:
    """Gives each recorded call's outputs, its arguments and the buffers after it, and the gradients.

    With `widened`, the model and the arguments are cast to that type, and autocast is off.
    """
    model, results = workload.model, Results()
    before = [module.training for module in model.modules()]
    _widen(model, widened)
    torch.manual_seed(seed)
    for file in sorted(folder.iterdir()):
        call: RecordedCall = snapshot.load(file, workload.device)
        _widen((call.args, call.kwargs), widened)
        _set_modes(model, call.training)
        with contextlib.ExitStack() as modes:
            modes.enter_context(torch.inference_mode(call.inference_mode))
            modes.enter_context(torch.set_grad_enabled(call.grad_enabled))
            if call.autocast and not widened:
                modes.enter_context(torch.autocast(workload.device.type, getattr(torch, call.autocast)))
            output = model.get_submodule(call.path)(*call.args, **call.kwargs)
        outputs, arguments = dict(tensors_in(output, "output")), dict(tensors_in(call.args, "argument"))
        arguments.update(found for name, value in call.kwargs.items() for found in tensors_in(value, name))
        found = arguments | outputs | {f"the buffer {name}": own for name, own in model.named_buffers()}
        results |= {f"{name} in {call.name}": _sampled(tensor) for name, tensor in found.items()}
        gradients = _gradients(list(outputs.values()), arguments | dict(model.named_parameters()))
        results |= {f"the gradient of {name} in {call.name}": _sampled(own) for name, own in gradients.items()}
    _set_modes(model, before)
    return results


def _set_modes(model: torch.nn.Module, modes: Sequence[bool]) -> None:
    for module, training in zip(model.modules(), modes, strict=True):
        module.training = training


def _widen(value: object, dtype: torch.dtype | None) -> None:
    for _, tensor in tensors_in(value, "", into_modules=True) if dtype else ():
        if tensor.is_floating_point() and tensor.element_size() > 1:  # 8-bit floats are quantised, and stay so
            tensor.data = tensor.data.to(dtype)


def _gradients(outputs: Sequence[torch.Tensor], tensors: Mapping[str, torch.Tensor]) -> Results:
    """Differentiates the scalar outputs, such as a loss, or else all outputs with fixed random weights."""
    through = [output for output in outputs if output.grad_fn]
    through = [output for output in through if not output.ndim] or through
    wanted = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad and tensor.is_leaf}
    if not (through and wanted):
        return {}
    drawn = functools.partial(
        torch.randn, generator=torch.Generator().manual_seed(0), device="cpu", dtype=torch.float32
    )
    weights = [drawn(output.shape).bfloat16().to(output) if output.ndim else None for output in through]
    found = torch.autograd.grad(through, list(wanted.values()), weights, materialize_grads=True)
    return dict(zip(wanted, found, strict=True))


def _sampled(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach().to_dense()
    values = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).flatten()
    return values[:: values.numel() // MAX_COMPARED | 1].to("cpu", copy=True).contiguous()


def tensors_in(value: object, name: str, into_modules: bool = False) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields the tensors in containers and plain objects, such as a cache, with their paths."""
    visiting: set[int] = set()

    def visit(own: object, path: str, depth: int) -> Iterator[tuple[str, torch.Tensor]]:
        if isinstance(own, torch.Tensor):
            yield path, own
            return
        is_module = isinstance(own, torch.nn.Module)
        if id(own) in visiting or isinstance(own, type | types.ModuleType) or (is_module and not into_modules):
            return
        if isinstance(own, Mapping):
            parts = [(f"{path}[{key!r}]", inner) for key, inner in own.items()]
        elif isinstance(own, list | tuple):
            parts = [(f"{path}[{place}]", inner) for place, inner in enumerate(own)]
        else:
            parts = [(f"{path}.{key}", inner) for key, inner in getattr(own, "__dict__", {}).items()]
        visiting.add(id(own))
        for inner_path, inner in parts if depth < MAX_DEPTH else ():
            yield from visit(inner, inner_path, 0 if is_module else depth + 1)
        visiting.discard(id(own))

    return visit(value, name, 0)
