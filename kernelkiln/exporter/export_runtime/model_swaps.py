"""Implements an export's `apply` and `remove`: compiles a model as it was measured, with kernels for its regions."""

import collections
import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from kernelkiln.exporter.export_runtime.cuda_graph_results import ResultCopier
from kernelkiln.exporter.export_runtime.fallback import fall_back
from kernelkiln.exporter.export_runtime.graph_nodes import written_inputs
from kernelkiln.exporter.export_runtime.graph_rewriting import Swap, rewrite
from kernelkiln.exporter.export_runtime.model_calls import compiled_call, intercept, leading_tensor, phase_key
from kernelkiln.runtime.torch_compat import COMPILED_CALL, COMPILED_MODULE, compile_with_inductor, mark_static_input

AnyModule = TypeVar("AnyModule", bound=torch.nn.Module)
CUDA_GRAPHS = "triton.cudagraphs"


class SwapPlan(NamedTuple):
    entry_points: Sequence[str]
    options: Mapping[str, Any] | None
    """Inductor's options. With None, the graph runs eagerly."""
    swaps: Sequence[Swap] = ()
    replacements: Mapping[str, Mapping[str, int]] = {}
    """By `phase_key`, how often each swap ran in one call of the model that was judged."""


class SwappedCall:
    """Runs one entry point's calls. It counts the replacements in the first call of each kind, and reports a lack."""

    def __init__(self, package: str, plan: SwapPlan, path: str, module: torch.nn.Module) -> None:
        self._package, self._plan, self.path = package, plan, path
        self._operations = [
            (swap, importlib.import_module(f"{package}.{swap.operation}").Model._kiln) for swap in plan.swaps
        ]
        self._call, self.previous = compiled_call(module, self._backend), getattr(module, COMPILED_CALL)
        self.replacements: dict[str, collections.Counter[str]] = {}
        self.total = collections.Counter[str]()
        """The replacements that have run in all calls."""

    def call(self, *args: Any, **kwargs: Any) -> Any:
        key, before = phase_key(self.path, args, kwargs), None
        if key not in self.replacements:
            before = self.total.copy()
        result = self._call(*args, **kwargs)
        if before is not None:
            self.replacements[key] = self.total - before
            self._report(key, leading_tensor(args, kwargs))
        return result

    def _report(self, key: str, tensor: torch.Tensor | None) -> None:
        found, expected = self.replacements[key], self._plan.replacements.get(key)
        shape = "" if tensor is None else f" with the shape {[*tensor.shape]}"
        call = f"a call of {self.path or 'the model'}{shape}"
        causes = "The model, its dtype, its mode or a size differs from what was verified"
        for swap in self._plan.swaps if self._plan.replacements else ():
            name = f"{self._package}.{swap.operation}"
            if expected is None and not found:
                fall_back(name, f"it matches no region in {call}. {causes}")
            elif expected and found[swap.operation] < (count := expected.get(swap.operation, 0)):
                fall_back(name, f"it matches {found[swap.operation]} regions in {call}, and not {count}. {causes}")

    def _backend(self, graph: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        options, copy_results = self._plan.options, None
        if options and options.get(CUDA_GRAPHS):
            if (copier := ResultCopier(graph.graph)).is_possible:
                copy_results = copier
                for node in written_inputs(graph.graph):  # or Inductor would use no CUDA graph for a step with a cache
                    mark_static_input(node)
            else:
                options = {**options, CUDA_GRAPHS: False}
        counts = rewrite(graph, self._operations)
        compiled = graph.forward if options is None else compile_with_inductor(graph, example_inputs, options)

        def run(*inputs: Any) -> Any:
            self.total.update(counts)
            outputs = compiled(*inputs)
            return copy_results(outputs) if copy_results else outputs

        return run


def swapped_calls(model: torch.nn.Module) -> dict[torch.nn.Module, Any]:
    """Finds the SwappedCall of each module that has one, from this package or any other export."""
    calls = {module: getattr(module, COMPILED_CALL) for module in model.modules()}
    return {module: call._kiln_swaps for module, call in calls.items() if hasattr(call, "_kiln_swaps")}


def apply_plan(package: str, plan: SwapPlan, model: AnyModule) -> AnyModule:
    remove_swaps(model)
    root = getattr(model, COMPILED_MODULE, model)
    modules = dict(root.named_modules(remove_duplicate=False))
    if missing := [path for path in plan.entry_points if path not in modules]:
        fall_back(package, f"this model has no module {missing[0]}, which the profiled one had")
    for path in (path for path in plan.entry_points if path in modules):
        swapped = SwappedCall(package, plan, path, modules[path])
        intercept(modules[path], swapped.call)
        getattr(modules[path], COMPILED_CALL)._kiln_swaps = swapped
    return model


def remove_swaps(model: AnyModule) -> AnyModule:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"Give an nn.Module, not a {type(model).__name__}.")
    for module, swapped in swapped_calls(model).items():
        setattr(module, COMPILED_CALL, swapped.previous)
    return model
