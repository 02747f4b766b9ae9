"""Rewrites a Dynamo graph so that the same code gives the same nodes, however it was traced.

Under a default device, Dynamo records `x + y` as `x.add(y)` and `2 * x` as `x.mul(2)`. A model is profiled under one,
and the user's own program may have none.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from kernelkiln.exporter.export_runtime.graph_nodes import short_name, value_of

Operator = Callable[..., Any]

# The operator that each method is, when it has no further arguments. Those of `__name__` are found by that name.
OPERATORS: dict[str, Operator] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "pow", "matmul", "neg")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{"div": operator.truediv, "floor_divide": operator.floordiv, "remainder": operator.mod},
    **{"bitwise_and": operator.and_, "bitwise_or": operator.or_, "bitwise_xor": operator.xor},
    **{"bitwise_not": operator.invert, "positive": operator.pos},
    **{"add_": operator.iadd, "sub_": operator.isub, "mul_": operator.imul, "div_": operator.itruediv},
    **{"pow_": operator.ipow, "floor_divide_": operator.ifloordiv, "remainder_": operator.imod},
}
REFLECTED: dict[str, Operator] = {
    **{f"__r{name}__": getattr(operator, f"__{name}__") for name in ("add", "sub", "mul", "pow", "matmul", "mod")},
    **{f"__r{name}__": getattr(operator, f"__{name}__") for name in ("truediv", "floordiv", "and", "or", "xor")},
    "__rdiv__": operator.truediv,
}
FUNCTIONS: dict[object, Operator] = {
    getattr(torch, name): OPERATORS[name] for name in ("floor_divide", "remainder", "pow", "matmul")
}
# The operator that gives the same once a number and a tensor are exchanged.
EXCHANGED: dict[Operator, Operator] = {
    **{same: same for same in (operator.add, operator.mul, operator.eq, operator.ne)},
    **{same: same for same in (operator.and_, operator.or_, operator.xor)},
    **{operator.lt: operator.gt, operator.gt: operator.lt, operator.le: operator.ge, operator.ge: operator.le},
    operator.truediv: operator.mul,
}


def normalise(graph: Graph) -> None:
    for node in graph.nodes:
        _use_operator(node)
    _share_sizes(graph)


def _is_tensor(argument: Any) -> bool:
    return isinstance(argument, Node) and torch.is_tensor(value_of(argument))


def _use_operator(node: Node) -> None:
    if node.op == "call_function" and node.args and node.target is getattr(torch.Tensor, short_name(node), None):
        node.op, node.target = "call_method", short_name(node)
    if node.op == "call_function" and len(node.args) == 2 and not node.kwargs:
        if node.target is torch.rsub:
            node.target, node.args = operator.sub, node.args[::-1]
        node.target = FUNCTIONS.get(node.target, node.target)
    name = str(node.target)
    if node.op == "call_method" and _is_tensor(node.args[0]) and not node.kwargs:
        if name in REFLECTED:
            node.op, node.target, node.args = "call_function", REFLECTED[name], node.args[::-1]
        elif name in OPERATORS and len(node.args) <= 2:
            node.op, node.target = "call_function", OPERATORS[name]
        elif name.startswith("__") and callable(function := getattr(operator, name, None)):
            node.op, node.target = "call_function", function
    is_binary = node.op == "call_function" and len(node.args) == 2 and any(node.target is own for own in EXCHANGED)
    if is_binary and _is_tensor(node.args[1]) and not _is_tensor(node.args[0]):
        if node.target is operator.truediv:  # torch computes a number over a tensor in these two steps
            with node.graph.inserting_before(node):
                reciprocal = node.graph.call_method("reciprocal", node.args[1:])
            reciprocal.meta = node.meta | {"example_value": value_of(node).clone()}
            node.args = node.args[0], reciprocal
        node.target, node.args = EXCHANGED[node.target], node.args[::-1]  # type: ignore[index]


def _share_sizes(graph: Graph) -> None:
    """Has each size read from the first node that holds it, so that no tensor is needed only for its shape."""
    first: dict[object, Node] = {}
    for node in graph.nodes:
        if type(value := value_of(node)) not in (int, torch.SymInt):
            continue
        is_constant = type(value) is int or value.node.expr.is_Integer
        same = int(value) if is_constant else first.setdefault(value.node.expr, node)
        for user in [user for user in node.users if user.op != "output" and same is not node]:
            _replace_argument(user, node, same)
    for node in reversed(graph.nodes):
        if not node.users and node.op != "placeholder" and isinstance(value_of(node), int | torch.SymInt | torch.Size):
            graph.erase_node(node)


def _replace_argument(user: Node, old: Node, new: Node | int) -> None:
    user.args, user.kwargs = torch.fx.map_arg((user.args, user.kwargs), lambda own: new if own is old else own)
