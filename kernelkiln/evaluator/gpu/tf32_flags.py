"""Reads and sets torch's process-wide TF32 switches, which have an old and a new API that must be kept in step."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from kernelkiln.records import Tf32

_backends: Any = torch.backends


def tf32_settings() -> Tf32:
    """Reads the switches through the new API, which follows inherited settings and, unlike the old, never raises."""
    return Tf32(_backends.cuda.matmul.fp32_precision == "tf32", _backends.cudnn.conv.fp32_precision == "tf32")


def set_tf32(settings: Tf32) -> None:
    """Sets the switches, overriding whatever was set before through either API."""
    # `allow_tf32 = False` leaves cuDNN inheriting from these.
    _backends.fp32_precision = _backends.cudnn.fp32_precision = "none"
    torch.set_float32_matmul_precision("highest")
    _backends.cuda.matmul.allow_tf32, _backends.cudnn.allow_tf32 = settings


@contextlib.contextmanager
def tf32_set_to(allowed: bool) -> Iterator[None]:
    before = tf32_settings()
    set_tf32(Tf32(allowed, allowed))
    try:
        yield
    finally:
        set_tf32(before)


@contextlib.contextmanager
def without_cudnn() -> Iterator[None]:
    """Turns cuDNN off. torch's own `cudnn.flags` would set TF32 too."""
    before, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before


def reset_defaults() -> None:
    """Undoes the other process-wide settings that a task's source may have changed."""
    torch.set_default_dtype(torch.float32)
    cudnn = torch.backends.cudnn
    cudnn.enabled, cudnn.benchmark, cudnn.deterministic = True, False, False
