"""Compiles CUDA device code with NVRTC, or CUDA Tile C++ with nvcc, and launches it on torch tensors.

This package imports nothing else of kernelkiln's, so that each export can hold a copy of it.
"""

from .dropout import dropout_mask, philox_state
from .errors import CompileError, DriverError, LaunchError, ToolchainError
from .gradients import save_for_backward
from .kernels import Kernels, device_facts
from .launch import DeviceFacts
from .tensor_map import TensorMap
from .tuning import Tuned, tune

__all__ = [
    "CompileError",
    "DeviceFacts",
    "DriverError",
    "Kernels",
    "LaunchError",
    "TensorMap",
    "ToolchainError",
    "Tuned",
    "device_facts",
    "dropout_mask",
    "philox_state",
    "save_for_backward",
    "tune",
]
