"""The table of what was verified, and whether a call is in it. Needs no torch."""

import ast
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Kind = Literal["tensor", "number", "text"]
"""How an argument crosses torch's dispatcher. Any other literal goes as its `repr`."""


@dataclass(frozen=True)
class Size:
    """A number that follows a range: (factor * the product of the named sizes + offset) // divisor."""

    names: tuple[str, ...]
    factor: int = 1
    offset: int = 0
    divisor: int = 1

    def at(self, sizes: Mapping[str, int]) -> int:
        return (self.factor * math.prod(sizes[name] for name in self.names) + self.offset) // self.divisor


@dataclass(frozen=True)
class Tensor:
    dtype: str
    shape: tuple[int | Size, ...]
    order: tuple[int, ...]
    """Its dimensions from the outermost in memory. It has no gaps."""


class StateChanges(NamedTuple):
    """The global settings that some code may change, as `GlobalState` takes them."""

    names: tuple[str, ...] = ()
    in_calls: tuple[str, ...] = ()
    tf32: bool | None = None


@dataclass(frozen=True)
class Kernel:
    folder: str
    form: str
    alignment: int
    state_changes: StateChanges
    """By its launcher and its task."""
    keeps_state: bool
    keeps_globals: bool = False
    """Some of that state may lie outside the instance."""
    follows_the_stream: bool = True
    capturable: bool = True
    """Whether the judge could capture it in a CUDA graph."""
    backward: Literal["method", "autograd"] | None = None
    backward_needs: tuple[str, ...] = ()
    renamed: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Case:
    name: str
    capability: tuple[int, int]
    sizes: Mapping[str, Any]
    init: list[Any]
    values: tuple[Any, ...]
    """The inputs, then the weights."""
    output_orders: tuple[tuple[int, ...], ...]
    forward: int | None
    """A place in the table of kernels."""
    backward: int | None = None
    gradients: tuple[int, ...] = ()
    """The places among the values whose gradients `backward` gives."""
    unused: tuple[int, ...] = ()
    """Those whose gradients are zero."""
    through: tuple[int, ...] = ()
    """The outputs that have a gradient."""
    ranges: Mapping[str, tuple[int, int, int]] = field(default_factory=dict)
    """For each size: the least, the most and the step."""
    cast: str | None = None
    tf32: bool = False

    def holds(self, pattern: object, given: object) -> bool:
        """Whether `given` is this case's `pattern`, for some sizes within its ranges."""
        pairs = list(_leaves(pattern, given))
        sized = [(size, value) for size, value in pairs if isinstance(size, Size)]
        if any(type(value) is not int for _, value in sized):
            return False
        if not all(isinstance(own, Size) or (type(own), own) == (type(value), value) for own, value in pairs):
            return False
        sizes = {size.names[0]: (value - size.offset) // size.factor for size, value in sized if tells_its_size(size)}
        inside = all(sizes[name] in range(low, high + 1, step) for name, (low, high, step) in self.ranges.items())
        return inside and all(size.at(sizes) == value for size, value in sized)


@dataclass(frozen=True)
class Tolerance:
    rtol: float
    atol: float | None


@dataclass(frozen=True)
class Spec:
    name: str
    fingerprint: str
    inputs: tuple[str, ...]
    kinds: tuple[Kind, ...]
    weights: tuple[str, ...]
    container: str | None
    """The name of the type that holds the outputs; None for a lone tensor."""
    state_changes: StateChanges
    training: bool
    has_modes: bool
    tolerance: Tolerance | None
    kernels: tuple[Kernel, ...]
    cases: tuple[Case, ...]
    """The first is the task's main shape."""
    load_sizes: Mapping[str, Any]
    """The sizes that a one-file kernel sees among the task's names."""

    @property
    def returns_tensor(self) -> bool:
        return self.container is None


def tells_its_size(size: Size) -> bool:
    return len(size.names) == 1 and size.divisor == 1


def _leaves(pattern: Any, given: Any) -> Iterator[tuple[Any, Any]]:
    """Side by side. Parts that are built differently come whole, and so differ."""
    if type(pattern) is type(given) and isinstance(pattern, tuple | list) and len(pattern) == len(given):
        for pair in zip(pattern, given, strict=True):
            yield from _leaves(*pair)
    elif isinstance(pattern, dict) and isinstance(given, dict) and pattern.keys() == given.keys():
        yield from _leaves(list(pattern.values()), [given[key] for key in pattern])
    else:
        yield pattern, given


def read_literal(text: str, named: Callable[[str], Any]) -> Any:
    """As `ast.literal_eval`, with `named(NAME)` for `inf` and for names such as `torch.float32`.

    Raises ValueError for anything else.
    """

    class Names(ast.NodeTransformer):
        def visit(self, node: Any) -> Any:
            is_negated = isinstance(node, ast.UnaryOp) and isinstance(node.operand, ast.Name)
            if not (is_negated or isinstance(node, ast.Name | ast.Attribute)):
                return self.generic_visit(node)
            name = ast.unparse(node)
            if name not in ("inf", "-inf") and name.rpartition(".")[0] != "torch":
                raise ValueError(f"{name} is no literal")
            return ast.Constant(named(name))

    try:
        return ast.literal_eval(Names().visit(ast.parse(text, mode="eval")))
    except (SyntaxError, TypeError) as error:
        raise ValueError(str(error)) from None


def dense_strides(shape: tuple[int, ...], order: tuple[int, ...]) -> list[int]:
    """Row-major where the order is for another number of dimensions."""
    strides, step = [0] * len(shape), 1
    for dimension in reversed(order if len(order) == len(shape) else range(len(shape))):
        strides[dimension] = step
        step *= max(shape[dimension], 1)
    return strides
