"""Follows values through torch's operators, to find which draws reach an input, and how a call uses its inputs."""

import contextlib
import functools
import operator
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from kernelkiln.runtime.strides import distinct
from kernelkiln.runtime.torch_compat import TorchDispatchMode, named_arguments, tree_leaves, written_arguments

# These methods hand a tensor's values to Python without an operator.
HOST_READS = ("tolist", "numpy", "__array__")
INDEX_ARGUMENTS = ("index", "indices", "offsets", "offs", "repeats", "target", "targets", "cum_seq_q", "cum_seq_k")
# These operators need values whose gradient is zero.
SELECTING = (
    "max", "min", "amax", "amin", "aminmax", "argmax", "argmin", "topk", "sort", "kthvalue", "median", "cummax",
    "cummin", "scatter_reduce", "index_reduce", "segment_reduce", "round", "floor", "ceil", "trunc", "sign",
)  # fmt: skip
# An additive mask holds -inf, the type's least value, or a stand-in such as -1e4, which bfloat16 rounds to -9984.
MASKED_BELOW = -9000


def tensors_in(*values: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided]


def is_integer(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


def is_additive_mask(tensor: torch.Tensor) -> bool:
    is_comparable = tensor.is_floating_point() and tensor.dtype.itemsize > 1
    return is_comparable and _holds_only_zeros_and(tensor, lambda values: values < MASKED_BELOW)


def is_mask(tensor: torch.Tensor) -> bool:
    """Whether a tensor is boolean, holds only zeros and ones, or is a mask that is added to scores."""
    if tensor.dtype == torch.bool:
        return True
    is_comparable = not tensor.is_complex() and (tensor.dtype.itemsize > 1 or not tensor.is_floating_point())
    return is_comparable and _holds_only_zeros_and(
        tensor, lambda values: values == 1 if is_integer(values) else (values == 1) | (values < MASKED_BELOW)
    )


def _holds_only_zeros_and(tensor: torch.Tensor, is_other: Callable[[torch.Tensor], torch.Tensor]) -> bool:
    values = distinct(tensor.detach())
    zeros = values == 0
    return bool(zeros.any()) and not bool(zeros.all()) and bool((zeros | is_other(values)).all())


def reads_values(func: Any) -> bool:
    """False for operators that make a view, or need only their arguments' shapes."""
    name = func.overloadpacket.__name__
    is_view = func.is_view or torch.Tag.inplace_view in func.tags or name.endswith("unsafe_view")
    return not (is_view or name.endswith("_like") or name.startswith(("new_", "sym_", "is_same_size")))


class DataFlow(TorchDispatchMode):
    """Gives each storage the origins of its values. A set of origins is an integer, with one bit for each."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._origins = weakref.WeakKeyDictionary[torch.UntypedStorage, int]()

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        with _HostReads(self._note_host_read), self:
            yield

    def origins(self, *values: object) -> int:
        found = (self._origins.get(tensor.untyped_storage(), 0) for tensor in tensors_in(values))
        return functools.reduce(operator.or_, found, 0)

    def add_origins(self, tensor: torch.Tensor, origins: int) -> None:
        storage = tensor.untyped_storage()
        self._origins[storage] = self._origins.get(storage, 0) | origins

    def _note_host_read(self, tensor: torch.Tensor) -> None:
        """Is told of each tensor whose values Python reads."""

    def _note_operator(self, func: Any, arguments: Mapping[str, Any], results: list[torch.Tensor]) -> int:
        """Is told of each operator. Returns the origins that its results have beside those of its arguments."""
        return 0

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        returned, arguments = func(*args, **(kwargs or {})), named_arguments(func, args, kwargs)
        results = tensors_in(returned, [arguments[name] for name in written_arguments(func)])
        origins = self._note_operator(func, arguments, results)
        if reads_values(func):
            origins |= self.origins(arguments)
        if torch.Tag.data_dependent_output in func.tags:
            for tensor in tensors_in(arguments):
                self._note_host_read(tensor)
        for tensor in results if origins else ():
            self.add_origins(tensor, origins)
        return returned


class _HostReads(TorchFunctionMode):
    def __init__(self, note: Callable[[torch.Tensor], None]) -> None:
        super().__init__()
        self._note = note

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if getattr(func, "__name__", "") in HOST_READS:
            self._note(args[0])
        return func(*args, **(kwargs or {}))


class TensorUses(DataFlow):
    """Finds which of a call's named tensors steer it, and which go through an operator that selects among values.

    A tensor steers a call if Python reads it, or if integers that come from it are compared or used as indices.
    """

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self._names, self._steering, self._selected = list(tensors), 0, 0
        for place, tensor in enumerate(tensors.values()):
            self.add_origins(tensor, 1 << place)

    @property
    def steering(self) -> set[str]:
        return self._named(self._steering)

    @property
    def selected(self) -> set[str]:
        return self._named(self._selected)

    def _named(self, origins: int) -> set[str]:
        return {name for place, name in enumerate(self._names) if origins >> place & 1}

    def _note_host_read(self, tensor: torch.Tensor) -> None:
        self._steering |= self.origins(tensor)

    def _note_operator(self, func: Any, arguments: Mapping[str, Any], results: list[torch.Tensor]) -> int:
        if not reads_values(func):
            return 0
        name = func.overloadpacket.__name__.rstrip("_")
        # What an operator from another library does with its integers is not known.
        takes_any = func.namespace != "aten" or any(result.dtype == torch.bool for result in results)
        used = [value for key, value in arguments.items() if takes_any or key in INDEX_ARGUMENTS or "lengths" in key]
        self._steering |= self.origins([tensor for tensor in tensors_in(used) if is_integer(tensor)])
        if name in SELECTING or "max_pool" in name:
            self._selected |= self.origins(arguments)
        return 0
