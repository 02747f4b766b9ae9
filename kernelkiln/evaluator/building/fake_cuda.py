"""Makes tensors without storage, or on the CPU, pass for tensors on a GPU, so that code can run where there is none."""

import contextlib
import os
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from kernelkiln.records import Gpu
from kernelkiln.runtime.torch_compat import NO_CUDA_FUNCTION

META = torch.device("meta")
CPU = torch.device("cpu")
CUDA = torch.device("cuda", 0)
FAKE_ATTRIBUTES = {"is_cuda": True, "is_meta": False, "is_cpu": False, "device": CUDA, "get_device": 0}

RECURRENCES, RECURRENCE_ARGUMENTS = ("lstm", "gru", "rnn_tanh", "rnn_relu"), 9

# What torch says when code asks for values, or for a part of CUDA that is not faked here.
NO_GPU_MESSAGES = (
    "meta tensor",
    "meta backend",
    "'meta' backend",
    "device meta",
    "data-independent",
    "not compiled with cuda",
    "requires cuda support",
    "cuda error",
    "no cuda gpus",
    "no nvidia driver",
    "dummy base class",
    NO_CUDA_FUNCTION.lower(),
    "fakedeviceproperties",
    "pin_memory",
    "no module named 'triton",
    "'types.simplenamespace' object",
)


class FakeDeviceProperties(SimpleNamespace):
    pass


class CudaRedirect(TorchFunctionMode):
    """Puts on `device` every tensor that is meant for a GPU."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def hold(self) -> None:
        """Enters this mode for the rest of the process."""
        self.__enter__()  # type: ignore[no-untyped-call]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if getattr(func, "__name__", "") == "cuda":
            return args[0].to(self.device)
        if func is torch.device:
            return func(*args, **(kwargs or {}))
        return func(*map(self._moved, args), **{key: self._moved(value) for key, value in (kwargs or {}).items()})

    def _moved(self, value: object) -> object:
        names_cuda = isinstance(value, torch.device | str) and str(value).partition(":")[0] == "cuda"
        return self.device if names_cuda else value


class FakeCudaTensors(CudaRedirect):
    """Also makes tensors on `device` claim to be on a GPU. `on_address` gets each whose `data_ptr` is read."""

    def __init__(self, device: torch.device, on_address: Callable[[torch.Tensor], None] = lambda _: None) -> None:
        super().__init__(device)
        self._on_address = on_address

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")  # type: ignore[attr-defined]
        if name in FAKE_ATTRIBUTES and args and isinstance(args[0], torch.Tensor) and args[0].device == self.device:
            return FAKE_ATTRIBUTES[name]
        if name == "data_ptr":
            self._on_address(args[0])
        if name in RECURRENCES and len(args) == RECURRENCE_ARGUMENTS and isinstance(args[3], bool) and args[0].is_meta:
            return _recurrence(*args)
        return super().__torch_function__(func, types, args, kwargs)


def _recurrence(sequence: torch.Tensor, state: Any, weights: list[torch.Tensor], *options: Any) -> Any:
    """Does an RNN's steps all at once, with the same matmuls. One by one they take torch half a minute."""
    first, second = sequence.shape[:2]
    for weight in (weight for weight in weights if weight.ndim == 2):
        torch.mm(sequence.new_empty(first * second, weight.shape[1]), weight.T)
    states, (*_, bidirectional, _) = [state] if isinstance(state, torch.Tensor) else state, options
    return sequence.new_empty(first, second, (1 + bidirectional) * states[0].shape[-1]), *map(torch.empty_like, states)


def fake_device_queries(gpu: Gpu) -> None:
    """Makes torch.cuda describe `gpu` for the rest of the process, which must not have started CUDA."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    properties = FakeDeviceProperties(
        name=gpu.name,
        major=gpu.capability[0],
        minor=gpu.capability[1],
        multi_processor_count=gpu.sm_count,
        max_threads_per_multi_processor=gpu.max_threads_per_sm,
        shared_memory_per_block_optin=gpu.max_shared_bytes_per_block,
        L2_cache_size=gpu.l2_bytes,
        warp_size=32,
    )
    answers = {
        "current_device": 0,
        "device": contextlib.nullcontext(),
        "device_count": 1,
        "get_device_capability": gpu.capability,
        "get_device_name": gpu.name,
        "get_device_properties": properties,
        "is_available": True,
        "is_current_stream_capturing": False,
        "set_device": None,
        "synchronize": None,
    }
    for name, answer in answers.items():
        mock.patch.object(torch.cuda, name, return_value=answer).start()


def needs_real_gpu(error: BaseException | None) -> bool:
    """Whether torch raised this only because the GPU is faked. It has no exception class for that."""
    if error is None:
        return False
    frames, message = traceback.extract_tb(error.__traceback__), f"{error} {error.__cause__}".lower()
    in_torch_cuda = bool(frames) and Path(frames[-1].filename).match("torch/cuda/*.py")
    return in_torch_cuda or any(sign in message for sign in NO_GPU_MESSAGES)
