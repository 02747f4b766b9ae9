"""Names a region's open sizes after the dimensions that have them, and writes its integers as formulas of those."""

from collections.abc import Sequence
from typing import Any

import sympy

from kernelkiln.exporter.export_runtime.graph_nodes import value_of
from kernelkiln.records import RegionPattern
from kernelkiln.workloads.regions.recorder import RegionCall

SIGNS = {"FloorDiv": "//", "CleanDiv": "//", "Mod": "%", "PythonMod": "%"}


class NoTask(Exception):
    """A region cannot be written as a task. The message says why, and starts with "it"."""


def pattern_of(call: RegionCall, inputs: Sequence[str]) -> RegionPattern:
    """`inputs` names the region's inputs. A size that no shape gives is fixed, if it never changed."""
    region, twins = call.region, _twin_sizes(call)
    integers = [_expression(value).xreplace(twins) for value in region.integers()]
    unknown = set().union(*(integer.free_symbols for integer in integers))
    dims = [
        f"{name}_dim{dim}"
        for name, node in zip(inputs, region.inputs, strict=True)
        for dim in range(value_of(node).ndim)
    ]
    sizes: dict[str, int] = {}
    for place in sorted(range(len(dims)), key=lambda place: sympy.count_ops(integers[place])):
        known, rest = integers[place].as_independent(*unknown, as_Add=True)
        if rest.free_symbols & unknown:
            sizes[dims[place]], size = place, sympy.Symbol(dims[place], integer=True, positive=True)
            integers = [integer.subs(rest, size - known) for integer in integers]
    steady = {symbol: sympy.Integer(size) for symbol, size in call.calls.steady.items() if symbol in unknown}
    integers = [integer.xreplace(steady) for integer in integers]
    if any(integer.free_symbols & unknown for integer in integers):
        raise NoTask("it uses a size that changes from call to call, and that its inputs' shapes do not give")
    formulas = tuple(_written(sympy.expand(integer)) for integer in integers)
    in_order = dict(sorted(sizes.items(), key=lambda item: item[1]))
    return RegionPattern(fingerprint=region.fingerprint, formulas=formulas, sizes=in_order, inputs=tuple(inputs))


def _twin_sizes(call: RegionCall) -> dict[Any, Any]:
    """Gives inputs of one shape, such as keys and values, the same sizes. Tracing does not always tie them."""
    first: dict[object, list[Any]] = {}
    twins: dict[Any, Any] = {}
    for node in call.region.inputs:
        sizes = [_expression(size).xreplace(twins) for size in value_of(node).shape]
        pairs = zip(sizes, first.setdefault(call.calls.shapes[node].shape, sizes), strict=True)
        twins |= {own: other for own, other in pairs if own.is_Symbol and other.is_Symbol}
    return twins


def _expression(value: Any) -> Any:
    return sympy.Integer(value or 0) if isinstance(value, int | None) else value.node.expr


def _written(expression: Any) -> str:
    kind, parts = type(expression).__name__, expression.args
    if expression.is_Integer or expression.is_Symbol:
        return str(expression)
    if expression.is_Add:
        return " + ".join(map(_written, expression.as_ordered_terms())).replace("+ -", "- ")
    if expression.is_Mul:
        return " * ".join(map(_operand, parts))
    if expression.is_Pow and parts[1].is_Integer and parts[1] > 0:
        return " * ".join([_operand(parts[0])] * int(parts[1]))
    if kind in SIGNS:
        return f"({_operand(parts[0])} {SIGNS[kind]} {_operand(parts[1])})"
    if kind == "Max" and len(parts) == 2 and parts[0] == 1:  # the stride beside a dimension that could be empty
        return f"({_written(parts[1])})"
    raise NoTask(f"it computes a size with {kind}")


def _operand(expression: Any) -> str:
    return (
        f"({_written(expression)})"
        if expression.is_Add or expression.is_Mul or expression.is_Pow
        else _written(expression)
    )
