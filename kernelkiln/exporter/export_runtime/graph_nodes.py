"""Says what each node of a Dynamo graph does: makes a tensor, views one, returns its argument or computes a size."""

import enum
import functools
import operator
import re
from typing import Any

import torch
from torch.fx import Graph, Node

from kernelkiln.runtime.torch_compat import ASSERTIONS, TRACED_PAD, tree_leaves

NAMESPACES = ("torch.nn.functional", "torch", "torch.linalg", "torch.special", "torch.fft")
# A node with one of these names changes nothing if its result shares its argument's memory.
VIEWS = {
    "view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "expand_as",
    "broadcast_to", "transpose", "swapaxes", "permute", "movedim", "t", "getitem", "getattr", "select", "narrow",
    "split", "split_with_sizes", "tensor_split", "chunk", "unbind", "unfold", "diagonal", "detach", "view_as_real",
    "view_as_complex",
}  # fmt: skip
# These change a tensor's shape or autograd state, which a kernel's call cannot do, or read its values on the host.
UNSUPPORTED = {
    "transpose_", "t_", "squeeze_", "unsqueeze_", "resize_", "as_strided_", "set_", "detach_", "requires_grad_",
    "item", "tolist", "cpu", "backward",
}  # fmt: skip
# Inductor leaves calls with these words in their names to cuBLAS, cuDNN or an attention library, and fuses the rest.
LIBRARY_WORDS = {
    "linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "attention", "conv1d", "conv2d", "conv3d",
    "transpose1d", "transpose2d", "transpose3d", "convolution",
}  # fmt: skip
WRITE = re.compile(r"(?!and_|or_)\w*[a-z]_|setitem|iadd|isub|imul|itruediv")
SIZE_TYPES = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool, torch.Size)


class NodeRole(enum.Enum):
    INPUT = enum.auto()
    NEW = enum.auto()
    """It makes new tensors."""
    VIEW = enum.auto()
    SAME = enum.auto()
    """It writes its first tensor in place, or returns it as it is, as a cast to its own dtype does."""
    SIZE = enum.auto()
    ASSERTION = enum.auto()
    OTHER = enum.auto()
    """No region may hold it: a switch of autocast, a custom operator, or a size that depends on values."""


def value_of(node: Node) -> Any:
    """Gives the fake tensor or symbolic size that Dynamo computed for a node."""
    return node.meta.get("example_value")


def tensors_of(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def storage_of(node: Node) -> object:
    is_dense = torch.is_tensor(tensor := value_of(node)) and tensor.layout == torch.strided
    return tensor.untyped_storage() if is_dense else None


def first_tensor(node: Node) -> Node | None:
    return next((argument for argument in node.all_input_nodes if tensors_of(value_of(argument))), None)


def short_name(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def public_name(node: Node) -> str | None:
    """Names a node's function as source code would, or gives None if it is neither torch's nor Python's."""
    if node.op == "call_method":
        return f".{node.target}"
    if getattr(node.target, "namespace", None) == "aten":
        return f"torch.ops.{node.target}"
    return _function_names().get(id(node.target)) if node.op == "call_function" else None


@functools.cache
def _function_names() -> dict[int, str]:
    names = {id(getattr): "getattr", id(TRACED_PAD): "torch.nn.functional.pad"}
    for path in ("operator", *NAMESPACES):
        namespace = operator if path == "operator" else functools.reduce(getattr, path.split(".")[1:], torch)
        functions = {name: found for name, found in vars(namespace).items() if callable(found) and name[:2] != "__"}
        for name in sorted(functions, key=lambda name: (name != getattr(functions[name], "__name__", ""), name)):
            if not isinstance(functions[name], type):
                names.setdefault(id(functions[name]), f"{path}.{name}")
    return names


def is_library_call(node: Node) -> bool:
    return not LIBRARY_WORDS.isdisjoint(short_name(node).split("_"))


def roles_in(graph: Graph) -> dict[Node, NodeRole]:
    roles: dict[Node, NodeRole] = {}
    for node in graph.nodes:
        roles[node] = _role(node, roles)
    return roles


def _role(node: Node, roles: dict[Node, NodeRole]) -> NodeRole:
    value, name, source = value_of(node), short_name(node), first_tensor(node)
    if node.op == "placeholder":
        return NodeRole.INPUT
    if name in ASSERTIONS and source is None:
        return NodeRole.ASSERTION
    if name in UNSUPPORTED or "out" in node.kwargs or not all(map(_is_plain, map(value_of, node.all_input_nodes))):
        return NodeRole.OTHER
    if isinstance(value, SIZE_TYPES) and _is_plain(value):
        return NodeRole.SIZE
    if node.target is operator.setitem:
        return NodeRole.SAME
    if not (tensors_of(value) and _is_plain(value) and public_name(node)):
        return NodeRole.OTHER
    if source and isinstance(value_of(source), tuple | list):
        return roles[source] if node.target is operator.getitem else NodeRole.OTHER
    given = {tensor.untyped_storage() for argument in node.all_input_nodes for tensor in tensors_of(value_of(argument))}
    made = [tensor.untyped_storage() for tensor in tensors_of(value)]
    if given.isdisjoint(made):
        return NodeRole.NEW if len(set(made)) == len(made) else NodeRole.OTHER
    if name in VIEWS:
        return NodeRole.VIEW
    return NodeRole.SAME if source and value is value_of(source) else NodeRole.OTHER


def _is_plain(value: Any) -> bool:
    """Whether a value's tensors are dense, and its sizes do not depend on a tensor's values."""
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    leaves = [leaf for leaf in tree_leaves(value) if isinstance(leaf, (torch.Tensor, *SIZE_TYPES))]
    is_dense = all(tensor.layout == torch.strided and hasattr(tensor, "fake_mode") for tensor in tensors_of(value))
    return bool(leaves) and is_dense and not free_unbacked_symbols(leaves)


def written_inputs(graph: Graph) -> list[Node]:
    """Finds the inputs that a graph writes in place, such as a cache."""
    writes = (node for node in graph.nodes if WRITE.fullmatch(short_name(node)) and node.all_input_nodes)
    written = {storage_of(node.all_input_nodes[0]) for node in writes if node.op != "placeholder"} - {None}
    return [node for node in graph.find_nodes(op="placeholder") if storage_of(node) in written]
