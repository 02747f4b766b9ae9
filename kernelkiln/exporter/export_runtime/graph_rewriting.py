"""Replaces the regions of a Dynamo graph that an exported operation computes, at the sizes that were verified."""

import collections
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from kernelkiln.exporter.export_runtime.graph_nodes import NodeRole, tensors_of, value_of
from kernelkiln.exporter.export_runtime.graph_normal_form import normalise
from kernelkiln.exporter.export_runtime.graph_regions import GraphRegion, regions_of
from kernelkiln.exporter.export_runtime.region_patterns import matched_sizes


class Swap(NamedTuple):
    """An operation of the package, and the pattern of the regions that it replaces."""

    operation: str
    fingerprint: str
    formulas: Sequence[str]
    sizes: Mapping[str, int]
    inputs: Sequence[str]
    shapes: Sequence[Mapping[str, int]]
    """The named shapes that were verified."""
    ranges: Mapping[str, Sequence[int]]
    """The least value, the greatest and the step of each size that was verified over a range."""

    def covers(self, region: GraphRegion) -> bool:
        if region.why_not_replaceable or region.fingerprint != self.fingerprint:
            return False
        if (sizes := matched_sizes(self.sizes, self.formulas, region.integers())) is None:
            return False
        in_ranges = all(
            low <= sizes[name] <= high and sizes[name] % step == 0 for name, (low, high, step) in self.ranges.items()
        )
        fixed = [name for name in sizes if not (in_ranges and name in self.ranges)]
        return any(all(sizes[name] == shape[name] for name in fixed) for shape in self.shapes)


def rewrite(graph: GraphModule, swaps: Sequence[tuple[Swap, Any]]) -> collections.Counter[str]:
    """Puts each swap's exported Operation in its regions' place, and counts them. An earlier swap takes precedence."""
    counts = collections.Counter[str]()
    if swaps:
        normalise(graph.graph)
        regions, taken, chosen = regions_of(graph.graph), set[Node](), []
        for swap, operation in swaps:
            for region in regions:
                if taken.isdisjoint(region.nodes) and swap.covers(region):
                    taken.update(region.nodes)
                    chosen.append((region, swap, operation))
                    counts[swap.operation] += 1
        # From the last, so that no region's inputs have been replaced before its own call is made.
        place = {node: index for index, node in enumerate(graph.graph.nodes)}
        for region, swap, operation in sorted(chosen, key=lambda own: -place[own[0].nodes[0]]):
            _replace(region, _as_call(region, swap, operation))
        graph.graph.lint()
        graph.recompile()
    return counts


def _as_call(region: GraphRegion, swap: Swap, operation: Any) -> Callable[..., tuple[torch.Tensor, ...]]:
    order = [list(swap.inputs).index(name) for name in (*operation.spec.inputs, *operation.spec.weights)]
    layouts = [_dimension_order(value_of(node)) for node in region.outputs]

    def call(*inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results = tensors_of(operation.function(tuple(inputs[place] for place in order), None))
        return tuple(_in_order(result, layout) for result, layout in zip(results, layouts, strict=True))

    call.__name__ = call.__qualname__ = swap.operation
    return call


def _dimension_order(tensor: torch.Tensor) -> list[int]:
    """Lists the dimensions from the outermost in memory, by the example's strides, which adds no guard."""
    strides = [step if isinstance(step, int) else step.node.hint for step in tensor.stride()]
    return sorted(range(tensor.ndim), key=lambda dim: -strides[dim])


def _in_order(tensor: torch.Tensor, order: list[int]) -> torch.Tensor:
    """Gives a result the layout that the rest of the graph was traced with, since its views depend on that."""
    if (permuted := tensor.permute(order)).is_contiguous():
        return tensor
    return permuted.contiguous().permute([order.index(dim) for dim in range(len(order))])


def _replace(region: GraphRegion, function: Callable[..., Any]) -> None:
    graph, following = region.nodes[0].graph, region.nodes[-1].next
    with graph.inserting_before(following):
        call = graph.call_function(function, tuple(region.inputs))
        call.meta["example_value"] = tuple(map(value_of, region.outputs))
        for place, output in enumerate(region.outputs):
            result = graph.call_function(operator.getitem, (call, place))
            output.replace_all_uses_with(result, propagate_meta=True)
    for node in region.stay:
        following.prepend(node)
    gone = [node for node in region.nodes if node not in region.stay]
    for node in reversed(gone):
        if region.roles[node] is NodeRole.SAME:
            node.replace_all_uses_with(node.all_input_nodes[0])
    for node in reversed(gone):
        graph.erase_node(node)
