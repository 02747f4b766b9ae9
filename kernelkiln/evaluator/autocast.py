"""Runs code under CUDA's autocast, which it imitates on meta and CPU tensors, since torch casts only those on a GPU."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from kernelkiln.runtime.torch_compat import SPARE_AUTOCAST_KEY, cuda_autocast_operators, spare_autocast, tree_map_only

# Of the operators that autocast treats, these run in its 16-bit type, and these in the widest type among their
# arguments. The rest run in float32. The groups are those of "CUDA Op-Specific Behavior" in torch.amp's manual.
NARROWED_PARTS = ("conv", "matmul", "_cell", "attention", "linalg_multi_dot", "linalg_vecdot")
NARROWED = {"addbmm", "addmm", "addmv", "addr", "baddbmm", "bmm", "einsum", "linear", "mm", "mv", "prelu"}
PROMOTED = {
    *("addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "vdot"),
    *("grid_sampler", "index_put", "scatter_add", "tensordot"),
}


@contextlib.contextmanager
def autocast(dtype: str | None, device: torch.device) -> Iterator[None]:
    """Without a `dtype`, only the code's own blocks cast. No cast is cached, so every call pays for its own."""
    if device.type == "cuda":
        with torch.autocast("cuda", getattr(torch, dtype), cache_enabled=False) if dtype else contextlib.nullcontext():
            yield
    else:
        with own_blocks_imitated(device), _imitated(getattr(torch, dtype)) if dtype else contextlib.nullcontext():
            yield


@contextlib.contextmanager
def own_blocks_imitated(device: torch.device) -> Iterator[None]:
    """Has the `torch.autocast("cuda")` blocks and decorators of the code inside cast as they do on a GPU."""
    if device.type == "cuda":
        yield
        return
    kind: Any = torch.autocast
    construct, enter, leave = kind.__init__, kind.__enter__, kind.__exit__
    imitations = defaultdict[object, list[contextlib.ExitStack]](list)

    def construct_as_with_a_gpu(block: Any, *args: Any, **kwargs: Any) -> None:
        with mock.patch.multiple(torch.cuda, is_available=lambda: True, is_bf16_supported=lambda: True):
            construct(block, *args, **kwargs)

    def enter_imitation(block: Any) -> Any:
        imitations[block].append(stack := contextlib.ExitStack())
        enter(block)
        if block.device == "cuda" and torch.is_autocast_enabled("cuda"):
            stack.enter_context(_imitated(torch.get_autocast_dtype("cuda")))
        return block

    def leave_imitation(block: Any, *error: Any) -> Any:
        imitations[block].pop().close()
        return leave(block, *error)

    with mock.patch.multiple(
        kind, __init__=construct_as_with_a_gpu, __enter__=enter_imitation, __exit__=leave_imitation
    ):
        yield


@contextlib.contextmanager
def _imitated(dtype: torch.dtype) -> Iterator[None]:
    _register_imitation()
    before = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
    _set_cuda_autocast(True, dtype)
    try:
        # A task may turn autocast off by its tensors' device type, which is "cpu" under emulation.
        with torch.autocast("cpu", dtype, cache_enabled=False), spare_autocast(True):
            yield
    finally:
        _set_cuda_autocast(*before)


def _set_cuda_autocast(enabled: bool, dtype: torch.dtype) -> None:
    torch.set_autocast_enabled("cuda", enabled)
    torch.set_autocast_dtype("cuda", dtype)


@functools.cache
def _register_imitation() -> list[torch.library.Library]:
    """Returns the libraries, since their kernels last only as long as they do."""
    others, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, SPARE_AUTOCAST_KEY)
    for qualified in cuda_autocast_operators():
        namespace, _, full_name = qualified.partition("::")
        name, _, overload = full_name.partition(".")
        if namespace == "aten":
            operator = getattr(getattr(torch.ops.aten, name), overload or "default")
            aten.impl(full_name, functools.partial(_cast_and_call, operator, name), SPARE_AUTOCAST_KEY)
    return [others, aten]


def _cast_and_call(operator: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    dtype = torch.get_autocast_dtype("cuda")
    if name in PROMOTED:
        is_wide = any(isinstance(value, torch.Tensor) and value.dtype == torch.float32 for value in args)
        dtype = torch.float32 if is_wide else dtype
    elif not (name in NARROWED or any(part in name for part in NARROWED_PARTS)):
        dtype = torch.float32

    def cast(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype != torch.float64 else tensor

    is_enabled = torch.is_autocast_enabled("cuda") and torch.is_autocast_enabled("cpu")
    with spare_autocast(False), torch.autocast("cpu", enabled=False):
        args, kwargs = tree_map_only(torch.Tensor, cast, (args, kwargs)) if is_enabled else (args, kwargs)
        return operator(*args, **kwargs)
