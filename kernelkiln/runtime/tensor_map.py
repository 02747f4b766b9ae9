"""Checks and encodes descriptors for the tensor memory accelerator (TMA)."""

import ctypes
from collections.abc import Sequence

import torch

from .driver import check
from .errors import LaunchError

# The limits of cuTensorMapEncodeTiled.
MAX_RANK = 5
MAX_BOX_SIDE = 256
ALIGNMENT = 16
SWIZZLES = {0: "NONE", 32: "32B", 64: "64B", 128: "128B"}
DESCRIPTOR_BYTES = 128

FLOAT_TYPES = {torch.float16: "FLOAT16", torch.bfloat16: "BFLOAT16", torch.float32: "FLOAT32", torch.float64: "FLOAT64"}


class TensorMap:
    """The argument for a `const __grid_constant__ CUtensorMap` parameter.

    `box` is the tile's shape in torch's order, while the kernel's coordinates go innermost first.
    `swizzle` is in bytes. Reads outside the tensor give zeros.
    """

    def __init__(self, tensor: torch.Tensor, box: Sequence[int], swizzle: int = 0) -> None:
        self.tensor, self.box, self.swizzle = tensor, tuple(box), swizzle
        if problem := self._problem():
            raise LaunchError(f"TensorMap of shape {tuple(tensor.shape)} with box {self.box}: {problem}.")

    def _problem(self) -> str | None:
        tensor, item = self.tensor, self.tensor.element_size()
        if not tensor.is_cuda:
            return "the tensor must be on the GPU"
        if not 1 <= tensor.dim() <= MAX_RANK or len(self.box) != tensor.dim():
            return f"tensor and box must have the same number of dimensions, from 1 to {MAX_RANK}"
        if not all(1 <= side <= MAX_BOX_SIDE for side in self.box):
            return f"each side of the box must be from 1 to {MAX_BOX_SIDE}"
        if tensor.stride(-1) != 1:
            return "the last dimension must be contiguous"
        spans = [tensor.data_ptr(), self.box[-1] * item, *(stride * item for stride in tensor.stride()[:-1])]
        if any(span % ALIGNMENT for span in spans):
            return f"the address, the strides and the box's row must be multiples of {ALIGNMENT} bytes"
        if self.swizzle not in SWIZZLES:
            return f"swizzle must be one of {list(SWIZZLES)}"
        if self.swizzle and self.box[-1] * item > self.swizzle:
            return "the box's row must be no longer than the swizzle"
        return None

    def encode(self) -> bytes:
        from cuda.bindings import driver

        tensor, item = self.tensor, self.tensor.element_size()
        dtype = FLOAT_TYPES.get(tensor.dtype, f"UINT{8 * item}")
        descriptor = check(
            driver.cuTensorMapEncodeTiled(
                getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{dtype}"),
                tensor.dim(),
                tensor.data_ptr(),
                [driver.cuuint64_t(size) for size in reversed(tensor.shape)],
                [driver.cuuint64_t(stride * item) for stride in reversed(tensor.stride()[:-1])]
                or [driver.cuuint64_t(0)],
                [driver.cuuint32_t(side) for side in reversed(self.box)],
                [driver.cuuint32_t(1)] * tensor.dim(),
                driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{SWIZZLES[self.swizzle]}"),
                driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        )
        return ctypes.string_at(descriptor.getPtr(), DESCRIPTOR_BYTES)
