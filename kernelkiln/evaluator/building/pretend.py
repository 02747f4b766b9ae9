"""Makes tensors without storage pass for tensors on a GPU, so that a launcher can run where there is none."""

import contextlib
import os
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from kernelkiln.records import Gpu

META = torch.device("meta")
CUDA = torch.device("cuda", 0)
PRETENDED = {"is_cuda": True, "is_meta": False, "device": CUDA, "get_device": 0}

# What torch says when code asks for values, or for more of a GPU than is pretended here.
SIGNS_OF_PRETENCE = (
    "meta tensor",
    "meta backend",
    "'meta' backend",
    "device meta",
    "data-independent",
    "not compiled with cuda",
    "no cuda gpus",
    "no nvidia driver",
    "dummy base class",
    "pretendedproperties",
    "pin_memory",
    "no module named 'triton",
    "'types.simplenamespace' object",
)


class PretendedProperties(SimpleNamespace):
    pass


class _MetaAsCuda(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")  # type: ignore[attr-defined]
        if name in PRETENDED and args and isinstance(args[0], torch.Tensor) and args[0].is_meta:
            return PRETENDED[name]
        if name == "cuda":
            return args[0].to(META)
        if func is torch.device:
            return func(*args, **(kwargs or {}))
        return func(*map(_to_meta, args), **{key: _to_meta(value) for key, value in (kwargs or {}).items()})


def _to_meta(value: object) -> object:
    names_cuda = isinstance(value, torch.device | str) and str(value).partition(":")[0] == "cuda"
    return META if names_cuda else value


def pretend_to_have(gpu: Gpu) -> None:
    """Holds for the rest of the process, which must not have started CUDA."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    properties = PretendedProperties(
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
        "synchronize": None,
    }
    for name, answer in answers.items():
        mock.patch.object(torch.cuda, name, return_value=answer).start()
    _MetaAsCuda().__enter__()  # type: ignore[no-untyped-call]


def comes_from_pretence(reason: str) -> bool:
    return any(sign in reason.partition("\n  at ")[0].lower() for sign in SIGNS_OF_PRETENCE)
