"""Runs a launcher without launching anything, to list the tensors that it allocates and the launches that it makes."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch.overrides import TorchFunctionMode

from . import hardware
from .gpu import ReadyLaunch
from .kernels import Diversion, diverting_launches
from .launch import Launch
from .sources import Source
from .torch_compat import SET_GRAD_MODE, WRITE_COUNT, function_name, tree_leaves

# All that a launcher may do with torch, if its work is to follow from its arguments' layouts and addresses alone.
READS_LAYOUT = {
    *("shape", "size", "numel", "nelement", "dim", "ndim", "__len__", "stride", "is_contiguous", "layout"),
    *("dtype", "element_size", "itemsize", "nbytes", "is_floating_point", "is_complex"),
    *("device", "get_device", "is_cuda", SET_GRAD_MODE),
}
# It may read these of its own tensors, which stay the same. Those of an argument vary from call to call.
READS_OWN = {"data_ptr", "requires_grad", "is_inference", WRITE_COUNT}
ALLOCATES = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
ALLOCATES_ZEROS = {"zeros", "zeros_like", "new_zeros"}
# Some of these copy where they must, which ends the dry run.
VIEWS = {
    *("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze", "expand"),
    *("transpose", "permute", "movedim", "t", "T", "mT", "narrow", "select", "__getitem__", "chunk", "split", "unbind"),
    *("detach", "data", "contiguous", "to", "float", "half", "bfloat16", "int", "long"),
}
PLACE = "_kiln_place"


class NotRepeatable(BaseException):
    """The launcher does more than allocate and launch. It is no Exception, so that a launcher's handlers let it by."""


class Place(NamedTuple):
    """Where a tensor starts: in which of a call's tensors, and how many bytes in. Allocations follow the arguments."""

    tensor: int
    offset: int


class Allocation(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    is_zeroed: bool


class WorkspaceRequest(NamedTuple):
    source: Source
    counters: int


class PackedLaunch(NamedTuple):
    ready: ReadyLaunch
    parameters: bytes


class ResultView(NamedTuple):
    """A result that is a view of an argument or an allocation. The offset is in elements."""

    tensor: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class DryRun(TorchFunctionMode, Diversion):
    """One such run. Raises NotRepeatable before the launcher would write a tensor or read its values."""

    def __init__(self, device: torch.device, address_of: Callable[[int, int], int]) -> None:
        """`address_of` gives the address that the launcher sees, from a tensor's number and its real address."""
        self._device, self._address_of = device, address_of
        self.steps: list[Allocation | WorkspaceRequest | PackedLaunch] = []
        self.addresses: list[int] = []
        self.result: object = None
        """What the launcher returned, with a Place or a ResultView for each tensor."""
        self._layouts: list[tuple[object, ...]] = []
        self._allocated: list[weakref.ref[Any]] = []
        self._was_refused = False
        self._unreturned: dict[int, int] = {}
        """For each allocation that no result has named yet, by its number, its index among the steps."""

    def run(self, function: Callable[..., Any], arguments: Sequence[Any]) -> "DryRun":
        # Each argument becomes a tensor of its own, since one tensor may be given twice.
        given = [self._add(x.detach() if isinstance(x, torch.Tensor) else x) for x in arguments]
        with diverting_launches(self), self:
            returned = function(*given)
        if self._was_refused:
            raise NotRepeatable
        self.result = self._described(returned)
        return self

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, named = function_name(func), kwargs or {}
        if name == "data_ptr" and (place := getattr(args[0], PLACE, None)):
            return self.addresses[place.tensor] + place.offset
        if name in READS_LAYOUT or (name in READS_OWN and not hasattr(args[0], PLACE)):
            return func(*args, **named)
        if name in ALLOCATES | ALLOCATES_ZEROS and "out" not in named:
            return self._allocate(func(*args, **named), name in ALLOCATES_ZEROS)
        tensors = [value for value in tree_leaves((args, named)) if isinstance(value, torch.Tensor)]
        if name not in VIEWS or not tensors or (name == "__getitem__" and tensors[1:]):
            raise self._refusal()
        returned = func(*args, **named)
        for view in tree_leaves(returned):
            self._follow(view, tensors[0])
        return returned

    def _refusal(self) -> NotRepeatable:
        self._was_refused = True
        return NotRepeatable()

    def _add(self, value: Any) -> Any:
        is_tensor, number = isinstance(value, torch.Tensor), len(self.addresses)
        self.addresses.append(self._address_of(number, value.data_ptr()) if is_tensor else 0)
        self._layouts.append(_layout(value) if is_tensor else ())
        if is_tensor:
            setattr(value, PLACE, Place(number, 0))
        return value

    def _allocate(self, tensor: torch.Tensor, is_zeroed: bool) -> torch.Tensor:
        # A replay holds all its allocations to the end, so it would need more memory than a launcher that frees some.
        if tensor.device != self._device or any(storage() is None for storage in self._allocated):
            raise self._refusal()
        self._allocated.append(weakref.ref(tensor.untyped_storage()))
        self._unreturned[len(self.addresses)] = len(self.steps)
        self.steps.append(Allocation(tuple(tensor.shape), tensor.stride(), tensor.dtype, is_zeroed))
        return self._add(tensor)  # type: ignore[no-any-return]

    def _follow(self, view: torch.Tensor, base: torch.Tensor) -> None:
        if view.untyped_storage() is not base.untyped_storage():
            raise self._refusal()
        if place := getattr(base, PLACE, None):
            offset = view.storage_offset() * view.itemsize - base.storage_offset() * base.itemsize
            setattr(view, PLACE, Place(place.tensor, place.offset + int(offset)))

    def workspace(self, source: Source, count: int) -> torch.Tensor:
        """Stands in for a workspace, which a replay takes afresh, since it differs between streams."""
        stand_in = super().workspace(source, count)
        self.steps[-1] = WorkspaceRequest(source, count)
        del self._allocated[-1], self._unreturned[len(self.addresses) - 1]
        return stand_in

    def launch(self, describe: Callable[[], Launch]) -> None:
        ready = hardware.ready_launch(launch := describe())
        self.steps.append(PackedLaunch(ready, ready.packed(launch.arguments)))

    def _described(self, value: Any) -> object:
        if isinstance(value, tuple | list):
            return list(map(self._described, value))
        if type(value) is dict and all(type(key) is str for key in value):
            return {key: self._described(inner) for key, inner in value.items()}
        if value is None:
            return None
        if not (place := getattr(value, PLACE, None)) or value.dtype != self._layouts[place.tensor][0]:
            raise NotRepeatable
        step = self._unreturned.pop(place.tensor, None)
        if step is not None and value.is_contiguous() and value.nbytes == value.untyped_storage().nbytes():
            # A reshape of a whole allocation is allocated in that shape, which saves the time of a view.
            allocation = cast(Allocation, self.steps[step])
            self.steps[step] = allocation._replace(shape=tuple(value.shape), strides=value.stride())
            self._layouts[place.tensor] = _layout(value)
        if not place.offset and _layout(value) == self._layouts[place.tensor]:
            return place
        return ResultView(place.tensor, tuple(value.shape), value.stride(), place.offset // value.itemsize)


def _layout(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.shape, tensor.stride()
