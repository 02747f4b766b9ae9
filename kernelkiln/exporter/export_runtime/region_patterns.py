"""Matches a region's integers with a task's formulas. A region with the task's fingerprint then computes the task."""

import ast
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}


def formula_value(formula: str, sizes: Mapping[str, Any]) -> Any:
    """Evaluates integer arithmetic on named sizes, which may be symbolic. Raises ValueError for any other text."""

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.Name(name) if name in sizes:
                return sizes[name]
            case ast.UnaryOp(ast.USub(), operand):
                return -value(operand)
            case ast.BinOp(left, sign, right) if type(sign) in ARITHMETIC:
                return ARITHMETIC[type(sign)](value(left), value(right))
        raise ValueError(f"{formula!r} is not arithmetic on the sizes {list(sizes)}")

    return value(_parsed(formula))


@functools.cache
def _parsed(formula: str) -> ast.expr:
    try:
        return ast.parse(formula, mode="eval").body
    except SyntaxError:
        raise ValueError(f"{formula!r} is not arithmetic") from None


def matched_sizes(places: Mapping[str, int], formulas: Sequence[str], integers: Sequence[Any]) -> dict[str, Any] | None:
    """Gives the sizes at which the formulas are these integers, if any. Symbolic ones get a guard for each test."""
    if len(formulas) != len(integers):
        return None
    sizes = {name: integers[place] for name, place in places.items()}
    pairs = [
        (formula_value(own, sizes), found) for own, found in zip(formulas, integers, strict=True) if found is not None
    ]
    pairs.sort(key=lambda pair: not all(type(side) is int for side in pair))  # a plain mismatch adds no guard
    return sizes if all(expected == found for expected, found in pairs) else None
