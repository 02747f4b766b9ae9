"""Keeps the zeroed GPU memory in which kernels count their blocks and tiles, from one launch to the next.

It comes from the driver and is never freed. So a CUDA graph's addresses stay valid, no replay has to clear it, and it
stays out of the memory pools of torch's graphs, which allow nothing to outlast a call.

One-file exports paste this file, so it calls the driver through ctypes, and imports nothing of the runtime.
"""

import ctypes
import functools
import threading
import types

import torch

# It is for counters, and each stream, thread and captured graph keeps its own for good.
MAX_COUNT, MIN_COUNT = 2**18, 64
RELAXED_CAPTURE_MODE, NON_BLOCKING_STREAM = 2, 1

_workspaces: dict[tuple[object, ...], torch.Tensor] = {}


def workspace(owner: object, count: int) -> torch.Tensor:
    """Gives at least `count` int32 values, which no launch that could run at the same time has too."""
    stream = torch.cuda.current_stream()
    capture = _capture_id(stream.cuda_stream) if torch.cuda.is_current_stream_capturing() else None
    key = (owner, stream.device_index, stream.cuda_stream, capture, threading.get_ident())
    if (found := _workspaces.get(key)) is None or len(found) < count:
        found = _workspaces[key] = _zeros(1 << (max(count, MIN_COUNT) - 1).bit_length(), stream.device_index)
    return found


@functools.cache
def _driver_library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_driver_library(), name)(*arguments):
        raise RuntimeError(f"Could not get a workspace: {name} failed with code {status}.")


def _capture_id(stream: int) -> int:
    status, number = ctypes.c_int(), ctypes.c_uint64()
    _call("cuStreamGetCaptureInfo_v2", ctypes.c_void_p(stream), *map(ctypes.byref, (status, number)), None, None, None)
    return number.value


def _zeros(count: int, device_index: int) -> torch.Tensor:
    """Allocates and clears on a stream of its own, which a capture allows only in the relaxed mode."""
    mode, device, address = ctypes.c_int(RELAXED_CAPTURE_MODE), ctypes.c_int(), ctypes.c_uint64()
    context, stream = ctypes.c_void_p(), ctypes.c_void_p()
    _call("cuDeviceGet", ctypes.byref(device), device_index)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    _call("cuCtxSetCurrent", context)
    _call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
    try:
        _call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(4 * count))
        _call("cuStreamCreate", ctypes.byref(stream), NON_BLOCKING_STREAM)
        _call("cuMemsetD32Async", address, 0, ctypes.c_size_t(count), stream)
        _call("cuStreamSynchronize", stream)
        _call("cuStreamDestroy_v2", stream)
        interface = {"shape": (count,), "typestr": "<i4", "data": (address.value, False), "version": 2}
        with torch.inference_mode(False):
            return torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=interface), device=device_index)
    finally:
        _call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
