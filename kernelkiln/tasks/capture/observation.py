"""Watches the original run: which lines it executes, which inputs it reads, and what its integers index."""

import contextlib
import dis
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from kernelkiln.runtime.torch_compat import TO_COPY, TorchDispatchMode, named_arguments, tree_leaves, written_arguments
from kernelkiln.tasks.capture.nested import Location

UNWATCHED_PACKAGES = {"torch", "kernelkiln", *sys.stdlib_module_names}
DROPOUT_OPERATORS = (torch.ops.aten.bernoulli_.float, torch.ops.aten.bernoulli.p)
# Operators with these words in their names are tagged as random, for the dropout that they may include.
TAKE_A_DROPOUT_RATE = ("dropout", "attention", "rnn", "lstm", "gru")
# For each comparison, the side on which a length stands in `arange < length`. On the other stands a last position.
LENGTH_SIDES = {"lt": 1, "ge": 1, "gt": 0, "le": 0}


@dataclass
class Coverage:
    """The code that ran outside torch and the standard library, and its lines by file."""

    codes: dict[CodeType, None] = field(default_factory=dict)
    lines: defaultdict[str, set[int]] = field(default_factory=lambda: defaultdict(set))

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        def on_line(frame: FrameType, _: str, __: object) -> Any:
            self.lines[frame.f_code.co_filename].add(frame.f_lineno)
            return on_line

        def on_call(frame: FrameType, _: str, __: object) -> Any:
            if str(frame.f_globals.get("__name__")).partition(".")[0] in UNWATCHED_PACKAGES:
                return None
            self.codes[frame.f_code] = None
            return on_line

        before = sys.gettrace()
        sys.settrace(on_call)
        try:
            yield
        finally:
            sys.settrace(before)


def assigned_attributes(code: CodeType) -> set[str]:
    return {step.argval for step in dis.get_instructions(code) if step.opname in ("STORE_ATTR", "DELETE_ATTR")}


class IndexUse(NamedTuple):
    """How an integer input is used: as indices below `bound`, and whether values are stored at them."""

    bound: int
    dimension: tuple[Location, int] | None
    """The input's dimension that is indexed, if it is one."""
    stores: bool
    is_length: bool = False
    """Whether it says how many positions count, as in `arange(n) < length`. The bound is then `n + 1`."""


class InputUses(TorchDispatchMode):
    """Finds a call's operators, the inputs that it reads, and those that it uses as indices or lengths."""

    def __init__(self, inputs: Mapping[Location, torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.read, self.indices = set[Location](), dict[Location, IndexUse]()
        self.operations: Counter[str] = Counter()
        self.has_indexing = False
        self.draws: set[str] = set()
        """The random operators that ran, apart from dropout's."""
        self._inputs = inputs
        self._sources = {tensor.untyped_storage(): location for location, tensor in inputs.items()}
        self._counts: dict[torch.UntypedStorage, int] = {}
        """The length of each `arange` from 0."""

    def _source(self, value: object) -> Location | None:
        is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
        return self._sources.get(value.untyped_storage()) if is_dense else None  # type: ignore[attr-defined]

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = func.overloadpacket.__name__
        self.operations[name] += 1
        is_dropout = func in DROPOUT_OPERATORS or any(part in name for part in TAKE_A_DROPOUT_RATE)
        self.draws |= {name} if torch.Tag.nondeterministic_seeded in func.tags and not is_dropout else set()
        self.read.update(filter(None, map(self._source, tree_leaves((args, kwargs)))))
        for table, dimension, index in _indexings(func, named_arguments(func, args, kwargs)):
            self.has_indexing = True
            if (location := self._source(index)) and index.dtype != torch.bool and table.ndim:
                source, dimension = self._source(table), dimension % table.ndim
                is_whole = source and self._inputs[source].shape == table.shape
                stores = bool(written_arguments(func)) and "add" not in func.__name__
                use = IndexUse(table.shape[dimension], (source, dimension) if source and is_whole else None, stores)
                self._note(location, use)
        if name in LENGTH_SIDES:
            self._note_comparison(args[:2], LENGTH_SIDES[name])
        result = func(*args, **(kwargs or {}))
        if name == "arange" and tuple(args) in ((len(result),), (0, len(result)), (0, len(result), 1)):
            self._counts[result.untyped_storage()] = len(result)
        if func is TO_COPY and (location := self._source(args[0])) and not result.is_floating_point():
            self._sources[result.untyped_storage()] = location  # indices are often cast before they are used
        return result

    def _note_comparison(self, sides: Sequence[Any], length_side: int) -> None:
        for side, (own, other) in enumerate((sides, sides[::-1])):
            is_integer = self._source(own) and not own.is_floating_point() and own.dtype != torch.bool
            if is_integer and torch.is_tensor(other) and (count := self._counts.get(other.untyped_storage())):
                is_length = side == length_side
                self._note(self._sources[own.untyped_storage()], IndexUse(count + is_length, None, False, is_length))

    def _note(self, location: Location, use: IndexUse) -> None:
        """Keeps the narrowest use of an input, and of equal ones a store."""
        self.indices[location] = min(self.indices.get(location, use), use, key=lambda own: (own.bound, not own.stores))


def _indexings(func: Any, given: dict[str, Any]) -> Iterator[tuple[torch.Tensor, int, torch.Tensor]]:
    """Yields each tensor that an operator indexes, with the dimension and the indices."""
    name = func.overloadpacket.__name__
    if name == "embedding":
        yield given["weight"], 0, given["indices"]
    elif name == "nll_loss_forward":
        yield given["self"], -1, given["target"]
    elif isinstance(given.get("indices"), list | tuple):
        yield from ((given["self"], at, index) for at, index in enumerate(given["indices"]) if index is not None)
    elif isinstance(given.get("index"), torch.Tensor) and isinstance(given.get("dim"), int) and "self" in given:
        yield given["self"], given["dim"], given["index"]
