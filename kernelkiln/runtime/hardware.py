"""Asks torch about the current GPU and stream. Tests replace these functions to run an export on the CPU."""

import contextlib
import functools
from collections.abc import Iterator

import torch

from . import gpu, torch_compat, workspaces

current_device, current_stream = torch_compat.current_device, torch_compat.current_raw_stream
is_capturing, empty_strided = torch_compat.is_capturing, torch_compat.empty_on_the_current_gpu
ready_launch, workspace, name = gpu.ready_launch, workspaces.workspace, torch.cuda.get_device_name


@functools.cache
def capability(device: torch.device) -> tuple[int, int] | None:
    """Gives the compute capability, or None for any device but an NVIDIA GPU."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" and torch.version.cuda else None


@contextlib.contextmanager
def on_the_default_stream() -> Iterator[None]:
    """Runs the block on the default stream, in order with the current one. Its results need `record_stream`."""
    current, default = torch.cuda.current_stream(), torch.cuda.default_stream()
    default.wait_stream(current)
    try:
        with torch.cuda.stream(default):
            yield
    finally:
        current.wait_stream(default)
