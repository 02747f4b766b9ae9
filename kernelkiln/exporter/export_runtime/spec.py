"""Describes what the judge verified for an operation, and matches a call against it. It needs no torch."""

import ast
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

ArgumentKind = Literal["tensor", "number", "text"]
"""How an argument crosses torch's dispatcher. A literal that is no number goes as the text of its `repr`."""

# torch's schemas take at most 64 arguments, and an operator has some of its own beside the task's.
MAX_OPERATOR_VALUES = 54
CONFIG_PLACEHOLDER = "<config {}>"
"""Stands for a constructor's argument that is no literal, by its index in `OperationSpec.configs`."""
PYTORCH_IS_FASTER = "PyTorch was measured to be faster"
SYMBOLIC_TYPES = {"SymInt": int, "SymFloat": float, "SymBool": bool}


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


def evaluated(numbers: Iterable[int | SizeFormula], sizes: Mapping[str, int]) -> list[int]:
    return [number.at(sizes) if isinstance(number, SizeFormula) else number for number in numbers]


@dataclass(frozen=True)
class TensorSpec:
    dtype: str
    shape: tuple[int | SizeFormula, ...]
    order: tuple[int, ...]  # the dimensions from outermost to innermost in memory
    strides: tuple[int | SizeFormula, ...] | None = None  # None if it is dense in that order
    offset: int | SizeFormula = 0  # of an output that is a view, from the first element of the tensor that it views

    def strides_at(self, sizes: Mapping[str, int]) -> list[int]:
        if self.strides is None:
            return dense_strides(evaluated(self.shape, sizes), self.order)
        return evaluated(self.strides, sizes)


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
    recordable: bool = False  # whether a dry run sees all that its launcher does
    capturable: bool = True  # whether the judge could capture it in a CUDA graph
    backward: Literal["method", "autograd"] | None = None
    backward_needs: tuple[str, ...] = ()
    renamed: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class FormSpec:
    """What the shapes that share an operator have in common: the call's nesting, its writes and its views.

    A call's values are its inputs, which are the leaves of its arguments, and then the weights.
    """

    arguments: tuple[str, ...]
    structure: str | None  # as in ShapeFacts
    inputs: tuple[str, ...]
    kinds: tuple[ArgumentKind, ...]
    written: tuple[int, ...]  # indices of values
    views: tuple[int | None, ...]  # for each output, the index of the value that it is a view of


@dataclass(frozen=True)
class FloatBounds:
    """Stands in a pattern for a float argument that was verified over a range."""

    low: float
    high: float


CallMode = Literal["eager", "training", "graph"]
"""A plain call, one that autograd records, and one that a CUDA graph captures. Host time counts in the first two."""


@dataclass(frozen=True)
class TimedSize:
    """What the run measured at one size, which also decides for the sizes nearest to it."""

    name: str
    sizes: Mapping[str, int]  # of the ranges, or none for a named shape's own case
    kernel: int  # the fastest, as an index into OperationSpec.kernels
    slower: Mapping[CallMode, str]  # where PyTorch is faster, the reason to give
    copy_share: float  # of the inputs' bytes, that a call can copy and still beat eager PyTorch
    loses_above: bool = False  # PyTorch runs from here to the next timed size, where device time comes to decide

    @property
    def work(self) -> int:
        return math.prod(self.sizes.values())

    def distance(self, sizes: Mapping[str, int]) -> float:
        """Compares the amounts of work first, and then the sizes one by one, all on a logarithmic scale."""
        logs = [math.log(max(sizes[name], 1) / max(own, 1)) for name, own in self.sizes.items()]
        return 2 * abs(sum(logs)) + sum(map(abs, logs))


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
    timed: tuple[TimedSize, ...] = ()
    form: int = 0  # an index into OperationSpec.forms; this and the fields below are set only where there are any
    outputs: tuple[TensorSpec, ...] = ()
    autocast: str | None = None
    has_matmuls: bool = False
    has_dropout: bool = False

    def holds(self, pattern: object, given: object) -> bool:
        return self.sizes_for(pattern, given) is not None

    def sizes_for(self, pattern: object, given: object) -> dict[str, int] | None:
        """Finds the sizes within this case's ranges at which its `pattern` is `given`, if there are any.

        Comparing a symbolic number adds a guard to the graph that is being traced, so those are compared last.
        """
        pairs = sorted(_leaves(pattern, given), key=lambda pair: type(pair[1]).__name__ in SYMBOLIC_TYPES)
        sized = [(size, value) for size, value in pairs if isinstance(size, SizeFormula)]
        if any(_plain_type(value) is not int for _, value in sized):
            return None
        if not all(_matches(a, b) for a, b in pairs if not isinstance(a, SizeFormula)):
            return None
        invertible = (pair for pair in reversed(sized) if pair[0].is_invertible)
        sizes = {size.names[0]: (value - size.offset) // size.factor for size, value in invertible}
        for name, (low, high, step) in self.ranges.items():
            if not low <= sizes[name] <= high or (sizes[name] - low) % step != 0:
                return None
        return sizes if all(size.at(sizes) == value for size, value in sized) else None


def _matches(verified: Any, value: Any) -> bool:
    if isinstance(verified, FloatBounds):
        return _plain_type(value) is float and bool(verified.low <= value <= verified.high)
    return type(verified) is _plain_type(value) and bool(verified == value)


def _plain_type(value: object) -> type:
    return SYMBOLIC_TYPES.get(type(value).__name__, type(value))


@dataclass(frozen=True)
class ToleranceSpec:
    rtol: float
    atol: float | None


@dataclass(frozen=True)
class OperationSpec:
    """All that an exported operation dispatches by. The exporter writes one into each task's verified.py."""

    name: str
    fingerprint: str
    inputs: tuple[str, ...]  # the names of forward's arguments at the main shape
    weights: tuple[str, ...]  # the state_dict, then any other tensor of the module's that a call writes or returns
    container: str | None  # the name of the type that holds the outputs, or None for a single tensor
    state_changes: StateChanges
    training: bool
    has_modes: bool
    tolerance: ToleranceSpec | None
    kernels: tuple[KernelSpec, ...]
    cases: tuple[VerifiedCase, ...]  # the first is the task's main shape
    load_sizes: Mapping[str, Any]  # the sizes that a module or pybind kernel sees among the task's globals
    kinds: tuple[ArgumentKind, ...] = ()  # of the inputs, if there are no forms
    forms: tuple[FormSpec, ...] = ()  # none for a pure function of flat, dense arguments, which has a faster path
    updated: tuple[str, ...] = ()  # the weights that a call writes
    outside_state_dict: tuple[str, ...] = ()  # the weights that are not in it
    configs: tuple[str, ...] = ()  # each a CallStructure's JSON, whose one argument is one of the constructor's
    floats: Mapping[str, FloatBounds] = field(default_factory=dict)  # by a parameter of the constructor or forward
    neighbours: tuple[str, ...] = ()  # the top-level names of the modules that were beside the task's file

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


def dense_strides(shape: Sequence[int], order: tuple[int, ...]) -> list[int]:
    """Gives the strides for this order of dimensions, or row-major ones if the order is for another rank."""
    strides, step = [0] * len(shape), 1
    for dimension in reversed(order if len(order) == len(shape) else range(len(shape))):
        strides[dimension] = step
        step = step * max(shape[dimension], 1)
    return strides


def operator_groups(form: FormSpec, weights: int) -> list[int | list[int]]:
    """Gives, for each of an operator's arguments, the index of the value that it is, or those of a list of tensors.

    Where the values are too many, each argument's written tensors become a list, and so do its others.
    """
    kinds, written = (*form.kinds, *["tensor"] * weights), set(form.written)
    if len(kinds) <= MAX_OPERATOR_VALUES:
        return list(range(len(kinds)))
    for owners in ([re.split(r"[.\[]", name)[0] for name in form.inputs], [""] * len(form.inputs)):
        groups: dict[object, list[int]] = {}
        for index, (kind, owner) in enumerate(zip(kinds, [*owners, *["self"] * weights], strict=True)):
            groups.setdefault((owner, index in written) if kind == "tensor" else index, []).append(index)
        if len(groups) <= MAX_OPERATOR_VALUES:
            break
    return [group if len(group) > 1 else group[0] for group in groups.values()]
