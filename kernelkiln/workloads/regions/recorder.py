"""Traces a workload with symbolic sizes, and keeps real inputs of each distinct region at each magnitude of size."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Interpreter, Node

from kernelkiln.exporter.export_runtime.graph_nodes import tensors_of, value_of
from kernelkiln.exporter.export_runtime.graph_normal_form import normalise
from kernelkiln.exporter.export_runtime.graph_regions import GraphRegion, is_parameter, regions_of
from kernelkiln.exporter.export_runtime.model_calls import compiled_call, phase_key
from kernelkiln.exporter.export_runtime.reference import current_autocast
from kernelkiln.runtime.strides import clone_with_strides
from kernelkiln.runtime.torch_compat import graph_break_reasons, tracing_all_sizes, tree_map_only, write_count
from kernelkiln.workloads.entry_points import intercept_outermost
from kernelkiln.workloads.snapshot import LoadedWorkload

# Each size of 1, and each state of a cache, needs a graph of its own. Dynamo's default is 8.
MAX_GRAPHS = 64


class TracedGraph:
    def __init__(self, module: GraphModule) -> None:
        normalise(module.graph)
        module.recompile()
        self.module, self.regions = module, regions_of(module.graph)
        self.first_equal: dict[GraphRegion, GraphRegion] = {}
        """For each region, the graph's first that computes the same at the same sizes."""
        firsts: dict[object, GraphRegion] = {}
        for region in self.regions:
            self.first_equal[region] = firsts.setdefault((region.fingerprint, str(region.integers())), region)
        given = enumerate(map(value_of, module.graph.find_nodes(op="placeholder")))
        self.symbols = {own.node.expr: place for place, own in given if isinstance(own, torch.SymInt)}
        self.sampled = {node for first in firsts.values() for node in first.inputs}


@dataclass(eq=False)
class GraphCalls:
    """A graph's calls in one phase, at sizes within the same powers of two. The values are those of the first."""

    graph: TracedGraph
    phase: str
    steady: dict[object, int]
    """The value of each symbolic size that was the same in all these calls."""
    count: int = 0
    shapes: dict[Node, Any] = field(default_factory=dict)
    """Each node's result, with meta tensors for its tensors."""
    samples: dict[Node, torch.Tensor] = field(default_factory=dict)
    autocast: dict[Node, str | None] = field(default_factory=dict)


class _RecordingInterpreter(Interpreter):
    def __init__(self, calls: GraphCalls, device: torch.device) -> None:
        super().__init__(calls.graph.module)
        self.extra_traceback, self._calls, self._device = False, calls, device.type

    def run_node(self, n: Node) -> Any:
        result, calls = super().run_node(n), self._calls
        calls.shapes[n] = result if isinstance(result, torch.Size) else tree_map_only(torch.Tensor, _on_meta, result)
        calls.autocast[n] = current_autocast(self._device)
        if n in calls.graph.sampled and torch.is_tensor(result) and result.layout == torch.strided:
            calls.samples[n] = result if is_parameter(n) else clone_with_strides(result.detach())
        return result


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.layout != torch.strided:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


@dataclass(eq=False)
class RegionCall:
    """A region with the real inputs of one call."""

    region: GraphRegion
    calls: GraphCalls

    @cached_property
    def integers(self) -> list[int | None]:
        return self.region.integers(self.calls.shapes.get)

    @property
    def autocast(self) -> str | None:
        return self.calls.autocast[self.region.body[0]]

    @property
    def device(self) -> torch.device:
        return self.calls.samples[self.region.inputs[0]].device

    def under_autocast(self) -> contextlib.AbstractContextManager[Any]:
        if not self.autocast:
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, getattr(torch, self.autocast))

    def new_inputs(self) -> list[torch.Tensor]:
        """Copies the inputs, so that the region may write them. They need no gradients."""
        return [clone_with_strides(self.calls.samples[node].detach()) for node in self.region.inputs]

    @cached_property
    def function(self) -> GraphModule:
        """The region alone, at this call's sizes."""
        graph = Graph()
        copies = {node: graph.placeholder(f"input_{place}") for place, node in enumerate(self.region.inputs)}
        for node in self.region.body:
            args, kwargs = self.region.arguments(
                node, self.calls.shapes.get, lambda own: copies[own] if isinstance(own, Node) else own
            )
            copies[node] = graph.create_node(node.op, node.target, args, kwargs)
        graph.output(tuple(copies[node] for node in self.region.outputs))
        return GraphModule({}, graph)

    @cached_property
    def written(self) -> list[Node]:
        """The inputs that it writes. Batch norm updates its statistics without raising their version counters."""
        inputs, written = self.new_inputs(), []
        before = list(map(write_count, inputs))
        with self.under_autocast():
            self.function(*inputs)
        for node, own, count in zip(self.region.inputs, inputs, before, strict=True):
            sample = self.calls.samples[node]
            has_changed = own.element_size() > 1 and bool(((own != sample) & (sample == sample)).any())
            written += [node] if has_changed or write_count(own) > count else []
        return written

    @cached_property
    def weights(self) -> list[Node]:
        """The inputs that a task's module holds: parameters, and in training the buffers that the region updates."""
        updated = self.written if self.region.needs_gradients else ()
        buffers = [node for node in updated if node.op == "placeholder" and not value_of(node).requires_grad]
        return [node for node in self.region.inputs if is_parameter(node) or node in buffers]


class GraphRecorder:
    def __init__(self, workload: LoadedWorkload, entry_points: Sequence[str]) -> None:
        """Runs the workload once. `calls` and `graph_breaks` then hold what it did."""
        self._device, self._phase = workload.device, ""
        self._calls: dict[object, GraphCalls] = {}
        self._places: dict[str, None] = {}
        modules = {path: workload.model.get_submodule(path) for path in entry_points}
        compiled = {path: (own, compiled_call(own, self._backend, dynamic=True)) for path, own in modules.items()}
        intercept_outermost(compiled, self._call)
        with tracing_all_sizes(MAX_GRAPHS):
            workload.run()
        self.calls = list(self._calls.values())
        reasons = "; ".join(dict.fromkeys(own.strip().partition("\n")[0].rstrip(".") for own in graph_break_reasons()))
        places = f" at {', '.join(self._places)}" if self._places else ""
        self.graph_breaks = (
            [f"The graph breaks{places}, and that code is left to PyTorch: {reasons}."] if reasons else []
        )

    def _call(self, path: str, call: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        self._phase = phase_key(path, args, kwargs)
        return call(*args, **kwargs)

    def _backend(self, module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        graph, ending = TracedGraph(module), getattr(module, "compile_subgraph_reason", None)
        if ending and ending.graph_break and ending.user_stack:
            frame = ending.user_stack[-1]
            self._places[f"{Path(frame.filename).name} line {frame.lineno}"] = None

        def run(*inputs: Any) -> Any:
            sizes = {symbol: inputs[place] for symbol, place in graph.symbols.items()}
            key = graph, self._phase, *(size.bit_length() for size in sizes.values())
            calls = self._calls.setdefault(key, GraphCalls(graph, self._phase, sizes))
            calls.count, calls.steady = calls.count + 1, dict(calls.steady.items() & sizes.items())
            return module(*inputs) if calls.count > 1 else _RecordingInterpreter(calls, self._device).run(*inputs)

        return run


def result_tensors(calls: GraphCalls, nodes: Sequence[Node]) -> list[torch.Tensor]:
    return tensors_of([calls.shapes[node] for node in nodes])
