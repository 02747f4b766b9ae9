"""Describes what the judge verified for an operation, and matches a call against it. It needs no torch."""

import ast
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

ArgumentKind = Literal["tensor", "number", "text"]
"""How an argument crosses torch's dispatcher. A literal that is no number goes as the text of its `repr`."""


@dataclass(frozen=True)
class SizeFormula:
    """A number that depends on ranged sizes: (factor * the product of the named sizes + offset) // divisor."""

    names: tuple[str, ...]
    factor: int = 1
    offset: int = 0
    divisor: int = 1

    def at(self, sizes: Mapping[str, int]) -> int:
        return (self.factor * math.prod(sizes[name] for name in self.names) + self.offset) // self.divisor

    @property
    def is_invertible(self) -> bool:
        return len(self.names) == 1 and self.divisor == 1


@dataclass(frozen=True)
class TensorSpec:
    dtype: str
    shape: tuple[int | SizeFormula, ...]
    order: tuple[int, ...]  # the dimensions from outermost to innermost in memory; the tensor is dense


class StateChanges(NamedTuple):
    """The global settings that a task or launcher may change, as the arguments of `GlobalState`."""

    names: tuple[str, ...] = ()
    in_calls: tuple[str, ...] = ()
    tf32: bool | None = None


@dataclass(frozen=True)
class KernelSpec:
    folder: str
    form: str
    alignment: int
    state_changes: StateChanges  # made by the launcher and the task together
    keeps_state: bool
    keeps_globals: bool = False  # whether some of that state may lie outside the ModelNew instance
    follows_the_stream: bool = True
    capturable: bool = True  # whether the judge could capture it in a CUDA graph
    backward: Literal["method", "autograd"] | None = None
    backward_needs: tuple[str, ...] = ()
    renamed: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class VerifiedCase:
    """One shape, or one range of shapes, on which the judge passed a kernel."""

    name: str
    capability: tuple[int, int]
    sizes: Mapping[str, Any]
    init: list[Any]
    values: tuple[Any, ...]  # the inputs, then the weights
    output_orders: tuple[tuple[int, ...], ...]
    forward: int | None  # an index into OperationSpec.kernels, as `backward` is
    backward: int | None = None
    gradients: tuple[int, ...] = ()  # indices of the values whose gradients the backward kernel gives
    unused: tuple[int, ...] = ()  # indices of the values whose gradients are zero
    through: tuple[int, ...] = ()  # indices of the outputs that have a gradient
    ranges: Mapping[str, tuple[int, int, int]] = field(default_factory=dict)  # each size's minimum, maximum and step
    cast: str | None = None
    tf32: bool = False

    def holds(self, pattern: object, given: object) -> bool:
        """Whether `given` is this case's `pattern`, for some sizes within its ranges."""
        pairs = list(_leaves(pattern, given))
        sized = [(size, value) for size, value in pairs if isinstance(size, SizeFormula)]
        if any(type(value) is not int for _, value in sized):
            return False
        if any((type(a), a) != (type(b), b) for a, b in pairs if not isinstance(a, SizeFormula)):
            return False
        sizes = {size.names[0]: (value - size.offset) // size.factor for size, value in sized if size.is_invertible}
        inside = all(sizes[name] in range(low, high + 1, step) for name, (low, high, step) in self.ranges.items())
        return inside and all(size.at(sizes) == value for size, value in sized)


@dataclass(frozen=True)
class ToleranceSpec:
    rtol: float
    atol: float | None


@dataclass(frozen=True)
class OperationSpec:
    """All that an exported operation dispatches by. The exporter writes one into each task's verified.py."""

    name: str
    fingerprint: str
    inputs: tuple[str, ...]
    kinds: tuple[ArgumentKind, ...]
    weights: tuple[str, ...]
    container: str | None  # the name of the type that holds the outputs, or None for a single tensor
    state_changes: StateChanges
    training: bool
    has_modes: bool
    tolerance: ToleranceSpec | None
    kernels: tuple[KernelSpec, ...]
    cases: tuple[VerifiedCase, ...]  # the first is the task's main shape
    load_sizes: Mapping[str, Any]  # the sizes that a module or pybind kernel sees among the task's globals

    @property
    def returns_tensor(self) -> bool:
        return self.container is None


def _leaves(pattern: Any, given: Any) -> Iterator[tuple[Any, Any]]:
    """Pairs up the leaves of two nested values. Parts whose structure differs are paired whole, and so are unequal."""
    if type(pattern) is type(given) and isinstance(pattern, tuple | list) and len(pattern) == len(given):
        for pair in zip(pattern, given, strict=True):
            yield from _leaves(*pair)
    elif isinstance(pattern, dict) and isinstance(given, dict) and pattern.keys() == given.keys():
        yield from _leaves(list(pattern.values()), [given[key] for key in pattern])
    else:
        yield pattern, given


def read_literal(text: str, named: Callable[[str], Any]) -> Any:
    """Does as `ast.literal_eval`, with `named(NAME)` for `inf`, `torch.float32` and the like. Raises ValueError."""

    class Names(ast.NodeTransformer):
        def visit(self, node: Any) -> Any:
            is_negated = isinstance(node, ast.UnaryOp) and isinstance(node.operand, ast.Name)
            if not (is_negated or isinstance(node, ast.Name | ast.Attribute)):
                return self.generic_visit(node)
            name = ast.unparse(node)
            if name not in ("inf", "-inf") and name.rpartition(".")[0] != "torch":
                raise ValueError(f"{name} is not a literal")
            return ast.Constant(named(name))

    try:
        return ast.literal_eval(Names().visit(ast.parse(text, mode="eval")))
    except (SyntaxError, TypeError) as error:
        raise ValueError(str(error)) from None


def dense_strides(shape: tuple[int, ...], order: tuple[int, ...]) -> list[int]:
    """Gives the strides for this order of dimensions, or row-major ones if the order is for another rank."""
    strides, step = [0] * len(shape), 1
    for dimension in reversed(order if len(order) == len(shape) else range(len(shape))):
        strides[dimension] = step
        step *= max(shape[dimension], 1)
    return strides
