"""Finds the regions of a Dynamo graph that one call could replace: modules' calls, and spans between library calls."""

import hashlib
import itertools
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, Literal

import torch
from torch.fx import Graph, Node

from kernelkiln.exporter.export_runtime.graph_nodes import (
    NodeRole,
    first_tensor,
    is_library_call,
    public_name,
    roles_in,
    short_name,
    storage_of,
    tensors_of,
    value_of,
)

RegionKind = Literal["module", "span", "library"]
Roles = dict[Node, NodeRole]
Values = Callable[[Node], Any]
"""Gives a node's value: Dynamo's fake one, or that of a real call."""

# A decoder layer has about a hundred nodes. No single reply could do many times that.
MAX_NODES = 400
COMPUTING = (NodeRole.NEW, NodeRole.SAME)
RESHAPES = ("view", "reshape")


class GraphRegion:
    """Consecutive nodes of a graph, seen as a function whose results are new tensors.

    Views, sizes and counters that the rest of the graph needs are not among its results. They `stay` in the graph.
    """

    def __init__(self, nodes: Sequence[Node], roles: Roles, kind: RegionKind, title: str = "") -> None:
        self.nodes, self.roles, self.kind, self.title = nodes, roles, kind, title
        inside = set(nodes)
        apart = {node for node in nodes if roles[node] is NodeRole.ASSERTION or self._is_counter_update(node)}
        needed = {node for node in nodes if not inside.issuperset(node.users)} - apart
        used: set[Node] = set()
        for node in reversed(nodes):
            if node in apart or (node in needed and roles[node] in (NodeRole.VIEW, NodeRole.SIZE)):
                needed.update(node.all_input_nodes)
            elif node in needed and roles[node] is NodeRole.SAME:
                needed.add(node.all_input_nodes[0])
            is_computed = roles[node] in (*COMPUTING, NodeRole.OTHER) and node not in apart
            if is_computed or (roles[node] is NodeRole.VIEW and node in used):
                used.update((node, *node.all_input_nodes))
        self.body = [node for node in nodes if node in used and roles[node] is not NodeRole.SIZE]
        self.outputs = [own for own in self.body if own in needed and roles[own] in (NodeRole.NEW, NodeRole.OTHER)]
        self.stay = [node for node in nodes if node in apart or (node in needed and roles[node] not in COMPUTING)]
        arguments = (own for node in self.body for own in node.all_input_nodes if own not in inside)
        self.inputs = [node for node in dict.fromkeys(arguments) if not _is_number(node)]

    def _is_counter_update(self, node: Node) -> bool:
        """Whether a node adds a constant to an integer, such as a cache's length, that the region does not read again.

        Inside a custom operator, Inductor may do that write before it computes a mask from the old value.
        """
        if short_name(node) not in ("add_", "iadd") or self.roles[node] is not NodeRole.SAME:
            return False
        counter, *others = node.all_input_nodes
        if counter.op != "placeholder" or value_of(node).is_floating_point() or not all(map(_is_number, others)):
            return False
        readers = {user for own in self.nodes if storage_of(own) is storage_of(node) for user in own.users}
        return (readers | set(counter.users)).isdisjoint(self.nodes[self.nodes.index(node) + 1 :])

    @cached_property
    def why_not_replaceable(self) -> str | None:
        if other := next((node for node in self.nodes if self.roles[node] is NodeRole.OTHER), None):
            return f"it calls {short_name(other)}, which no task can hold"
        if not self.inputs or not all(torch.is_tensor(value_of(node)) for node in (*self.inputs, *self.outputs)):
            return "it does not take and return plain tensors"
        if len({tensor.device for tensor in tensors_of(list(map(value_of, (*self.inputs, *self.body))))}) > 1:
            return "it uses tensors on several devices"
        storages = [storage_of(node) for node in self.inputs]
        written = {storage_of(node.all_input_nodes[0]) for node in self.body if self.roles[node] is NodeRole.SAME}
        if any(storages.count(storage) > 1 for storage in written):
            return "it may write a tensor that shares memory with another of its inputs"
        return None

    @cached_property
    def needs_gradients(self) -> bool:
        return any(getattr(value_of(node), "requires_grad", False) for node in self.outputs)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of all that the region computes, apart from its integers. It is the same for symbolic sizes."""
        place = {node: index for index, node in enumerate((*self.inputs, *self.body))}

        def text(value: Any) -> str:
            if isinstance(value, Node):
                return f"%{place.get(value)}"
            return "#" if is_integer(value) else "device" if isinstance(value, torch.device) else repr(value)

        inputs = [
            (tensor.dtype, tensor.ndim, is_parameter(node), self.needs_gradients and tensor.requires_grad)
            for node in self.inputs
            if torch.is_tensor(tensor := value_of(node))
        ]
        steps = [
            (public_name(node), self.arguments(node, value_of, text), getattr(value_of(node), "dtype", None))
            for node in self.body
        ]
        described = inputs, steps, [place[node] for node in self.outputs], self.needs_gradients
        return hashlib.sha256(repr(described).encode()).hexdigest()[:16]

    def integers(self, values: Values = value_of) -> list[Any]:
        """Lists the inputs' sizes, their strides, then the integers among the arguments. A size of 1 has no stride."""
        tensors = [tensor for node in self.inputs if torch.is_tensor(tensor := values(node))]
        found: list[Any] = [size for tensor in tensors for size in tensor.shape]
        for tensor in tensors:
            found += (None if _is_one(size) else step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
        for node in self.body:
            self.arguments(node, values, lambda value: found.append(value) if is_integer(value) else None)
        return found

    def arguments(self, node: Node, values: Values, convert: Callable[[Any], Any]) -> tuple[Any, dict[str, Any]]:
        """Gives a node's arguments with `convert` applied to each leaf, after sizes are replaced by their values."""

        def converted(value: Any) -> Any:
            if isinstance(value, Node) and _is_number(value):
                return converted(values(value))
            if isinstance(value, slice):
                return slice(*map(converted, (value.start, value.stop, value.step)))
            if isinstance(value, tuple | list):
                return (list if isinstance(value, list) else tuple)(map(converted, value))
            return convert(value)

        return converted(node.args), {name: converted(value) for name, value in node.kwargs.items()}


def is_parameter(node: Node) -> bool:
    return node.op == "placeholder" and isinstance(value_of(node), torch.nn.Parameter)


def _is_number(node: Node) -> bool:
    return isinstance(value_of(node), int | float | torch.SymInt | torch.SymFloat | torch.SymBool | torch.Size)


def is_integer(value: object) -> bool:
    return type(value) in (int, torch.SymInt)


def _is_one(size: Any) -> bool:
    return bool((size if isinstance(size, int) else size.node.expr) == 1)


def module_path(node: Node) -> str:
    """Gives the path of the innermost module whose call made a node, such as `layers.0.mlp`."""
    sources = [source for source, _ in node.meta.get("nn_module_stack", {}).values()]
    source = next((own for own in reversed(sources) if own.startswith(sources[0])), "")
    words = re.findall(r"\w+", source, re.ASCII)[2:]
    return ".".join(word for word in words if word[0] != "_" and word not in ("getattr", "slice", "None"))


def regions_of(graph: Graph) -> list[GraphRegion]:
    """Lists the modules' calls, outermost first, then the library calls and spans, which do not overlap each other."""
    roles = roles_in(graph)
    nodes = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    found = [GraphRegion(own, roles, "module", title) for title, own in _module_calls(nodes) if len(own) <= MAX_NODES]
    found += (GraphRegion(own, roles, kind) for kind, own in _segments(nodes, roles))
    return [region for region in found if region.body]


def _module_calls(nodes: list[Node], depth: int = 0, title: str = "") -> Iterator[tuple[str, list[Node]]]:
    def call_at_depth(node: Node) -> tuple[str, str] | None:
        stack = list(node.meta.get("nn_module_stack", {}).items())
        return (stack[depth][0], getattr(stack[depth][1][1], "__name__", "module")) if depth < len(stack) else None

    yield title, nodes
    for call, inner in itertools.groupby(nodes, call_at_depth):
        if call:
            yield from _module_calls(list(inner), depth + 1, call[1])


def _segments(nodes: list[Node], roles: Roles) -> Iterator[tuple[RegionKind, list[Node]]]:
    def call_of(node: Node) -> Node | None:
        """Gives the library call, or the node that no region may hold, that a node is or takes an element of."""
        source = first_tensor(node) if node.target is operator.getitem else None
        node = source if source and isinstance(value_of(source), tuple | list) else node
        return node if roles[node] is NodeRole.OTHER or is_library_call(node) else None

    def only_reshapes(node: Node) -> bool:
        return roles[node] is NodeRole.SIZE or (roles[node] is NodeRole.VIEW and short_name(node) in RESHAPES)

    for call, group in itertools.groupby(nodes, call_of):
        if call is None:  # a leading reshape can use sizes that its input's shape does not show
            yield "span", list(itertools.dropwhile(only_reshapes, group))
        elif roles[call] is not NodeRole.OTHER:
            yield "library", list(group)
