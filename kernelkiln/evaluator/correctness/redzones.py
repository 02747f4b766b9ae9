"""Puts a red zone on both sides of each tensor that a checked call allocates, and poisons uninitialised tensors."""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from kernelkiln.evaluator.faults import Fault
from kernelkiln.runtime.torch_compat import TorchDispatchMode, dispatch_keys, returns_alias, tree_leaves, tree_map_only

# A multiple of the allocator's alignment, and longer than the stride of most overruns.
REDZONE_BYTES = 2**14
REDZONE = 0xA5
# As any floating-point type, these bytes are a NaN that no arithmetic produces.
POISON = 0xFF
# Integers get another poison, because all ones is a common answer.
INTEGER_POISON = 0x7F
UNINITIALISED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_guarded_on_cpu: "weakref.WeakSet[torch.UntypedStorage]" = weakref.WeakSet()


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """Views a tensor's memory as integers."""
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return real.view(INTEGERS[real.dtype.itemsize])


def is_poison(tensor: torch.Tensor) -> torch.Tensor:
    return bits(tensor) == _pattern(tensor)


def poison(tensor: torch.Tensor) -> None:
    bits(tensor).copy_(_pattern(tensor))


def allocation_of(tensor: torch.Tensor) -> range:
    """Returns the addresses of a CPU tensor's storage, without its red zones."""
    start, size = (storage := tensor.untyped_storage()).data_ptr(), storage.nbytes()
    redzone = bytes([REDZONE]) * REDZONE_BYTES
    sides = (start, start + size - REDZONE_BYTES)
    # The bytes alone prove nothing, since an uninitialised tensor can reuse the memory of old red zones.
    is_guarded = storage in _guarded_on_cpu and all(ctypes.string_at(side, REDZONE_BYTES) == redzone for side in sides)
    return range(start + REDZONE_BYTES, start + size - REDZONE_BYTES) if is_guarded else range(start, start + size)


def _pattern(tensor: torch.Tensor) -> torch.Tensor:
    pattern = torch.full([tensor.dtype.itemsize], _poison_for(tensor), dtype=torch.uint8, device=tensor.device)
    return pattern.view(INTEGERS[tensor.dtype.itemsize])[0]


def _poison_for(tensor: torch.Tensor) -> int:
    return POISON if tensor.is_floating_point() or tensor.is_complex() else INTEGER_POISON


class _GuardedTensor(NamedTuple):
    buffer: torch.Tensor
    tensor: torch.Tensor
    size: int


class RedZones(TorchDispatchMode):
    """Guards every allocation made through torch's dispatcher, which includes those of C++ extensions.

    Guarded tensors live until the call ends. A deep network's would not all fit, so those past `max_bytes` go
    unguarded. `after_each` is called after each allocation.
    """

    def __init__(self, device: torch.device, max_bytes: int, after_each: Callable[[], None] | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device, self._guarded, self._bytes_left = device, list[_GuardedTensor](), max_bytes
        self._after_each = after_each

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func.namespace != "aten":
            return self._enter_operator(func, args, kwargs or {})
        result = func(*args, **(kwargs or {}))
        if returns_alias(func):
            return result
        skipped = {0, *(_address(value) for value in tree_leaves((args, kwargs)) if isinstance(value, torch.Tensor))}
        is_uninitialised = func.overloadpacket.__name__ in UNINITIALISED
        result = tree_map_only(torch.Tensor, lambda new: self._with_redzones(new, is_uninitialised, skipped), result)
        if self._after_each:
            self._after_each()
        return result

    def _with_redzones(self, tensor: torch.Tensor, is_uninitialised: bool, skipped: set[int]) -> torch.Tensor:
        """Copies a new tensor between red zones, or poisons the copy. `skipped` has the inputs' addresses, and null."""
        if _address(tensor) in skipped or tensor.device != self._device or tensor.is_quantized or tensor.requires_grad:
            return tensor
        size = tensor.untyped_storage().nbytes()
        is_capturing = tensor.is_cuda and torch.cuda.is_current_stream_capturing()
        if is_capturing or (size > self._bytes_left and not is_uninitialised):
            return tensor
        buffer = torch.full([size + 2 * REDZONE_BYTES], REDZONE, dtype=torch.uint8, device=self._device)
        if buffer.is_cpu:
            _guarded_on_cpu.add(buffer.untyped_storage())
        inside = buffer[REDZONE_BYTES : REDZONE_BYTES + size]
        if is_uninitialised:
            inside.fill_(_poison_for(tensor))
        else:
            inside.copy_(buffer.new_empty(0).set_(tensor.untyped_storage()))
        offset = REDZONE_BYTES // tensor.dtype.itemsize + tensor.storage_offset()
        moved = tensor.new_empty(0).set_(buffer.untyped_storage(), offset, tensor.shape, tensor.stride())
        if size <= self._bytes_left:
            self._bytes_left -= size
            self._guarded.append(_GuardedTensor(buffer, moved, moved.nbytes))
        return moved

    def tensors(self) -> list[torch.Tensor]:
        """The tensors that have been guarded so far."""
        return [entry.tensor for entry in self._guarded]

    def check_redzones(self) -> None:
        """Raises Fault if a red zone was written. Resized tensors are skipped, as they may rightly have grown."""
        guarded = [entry for entry in self._guarded if entry.tensor.nbytes == entry.size]
        self._guarded = []
        if not guarded:
            return
        sides = [side for entry in guarded for side in (entry.buffer[:REDZONE_BYTES], entry.buffer[-REDZONE_BYTES:])]
        damaged = (torch.stack(sides) != REDZONE).nonzero()
        if len(damaged):
            side = int(damaged[0, 0])
            tensor, offsets = guarded[side // 2].tensor, damaged[damaged[:, 0] == side, 1]
            reach = int(offsets.max()) + 1 if side % 2 else REDZONE_BYTES - int(offsets.min())
            where = "past the end" if side % 2 else "before the start"
            kind = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
            raise Fault("incorrect", f"It wrote out of bounds, up to {reach} bytes {where} of a {kind} that it made.")

    def _enter_operator(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Keeps this mode on inside a kernel's custom operator, which allocates where torch would turn it off."""
        tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, torch.Tensor)]
        if not any(tensor.device == self._device for tensor in tensors):
            return func(*args, **kwargs)
        with self:
            return func.redispatch(dispatch_keys(self._device), *args, **kwargs)


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided and not tensor.is_nested else 0
