"""Finds the modules that a workload calls directly, and its phases: the kinds of call that those get."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from kernelkiln.evaluator.faults import Fault
from kernelkiln.exporter.export_runtime.model_calls import intercept, leading_tensor, phase_key
from kernelkiln.runtime.torch_compat import EAGER_CALL
from kernelkiln.workloads.snapshot import LoadedWorkload

OnCall = Callable[[str, Callable[..., Any], Sequence[Any], Mapping[str, Any]], Any]
"""Makes a call, given the module's path, the function that runs it, and the arguments."""


@dataclass
class PhaseCalls:
    path: str
    needs_gradients: bool
    shapes: list[tuple[int, ...]] = field(default_factory=list)
    """The shape of the first tensor of each call."""

    @property
    def name(self) -> str:
        ends = dict.fromkeys("x".join(map(str, shape)) for shape in (min(self.shapes), max(self.shapes)))
        return f"{self.path or 'model'}({' to '.join(ends)})" + (", with gradients" if self.needs_gradients else "")


def intercept_outermost(calls: Mapping[str, tuple[torch.nn.Module, Callable[..., Any]]], on_call: OnCall) -> None:
    """Sends those calls of these modules to `on_call` that come from no other of them."""
    is_inside = False

    def intercepted(path: str, call: Callable[..., Any]) -> Callable[..., Any]:
        def outermost(*args: Any, **kwargs: Any) -> Any:
            nonlocal is_inside
            if is_inside:
                return call(*args, **kwargs)
            is_inside = True
            try:
                return on_call(path, call, args, kwargs)
            finally:
                is_inside = False

        return outermost

    for path, (module, call) in calls.items():
        intercept(module, intercepted(path, call))


def run_eagerly(workload: LoadedWorkload, on_call: OnCall) -> None:
    """Runs the workload with any torch.compile of its own turned off."""
    calls = {path: (module, getattr(module, EAGER_CALL)) for path, module in workload.model.named_modules()}
    intercept_outermost(calls, on_call)
    try:
        with torch.compiler.set_stance("force_eager"):
            workload.run()
    finally:
        for module, _ in calls.values():
            intercept(module, None)


def find_phases(workload: LoadedWorkload) -> dict[str, PhaseCalls]:
    """Gives the phases by `phase_key`, in the order of their first calls."""
    phases: dict[str, PhaseCalls] = {}

    def note(path: str, call: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        tensor = leading_tensor(args, kwargs)
        phase = phases.setdefault(phase_key(path, args, kwargs), PhaseCalls(path, torch.is_grad_enabled()))
        phase.shapes.append(() if tensor is None else tuple(tensor.shape))
        return call(*args, **kwargs)

    run_eagerly(workload, note)
    if not phases:
        raise Fault("bad_task", "run(model) never called the model, or any module in it. Call it as model(...).")
    return phases


def entry_points_of(phases: Mapping[str, PhaseCalls]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(phase.path for phase in phases.values()))
