"""Tells a module's quantised weights from its masks and tables, and varies them so that a kernel cannot ignore them."""

import re
import zlib
from collections.abc import Callable, Collection

import torch

from kernelkiln.evaluator.correctness.redzones import bits
from kernelkiln.numerics.storage_types import FLOAT4_PAIR, is_quantised_float, to_float8

PACKED_TYPES = (torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.uint32, torch.uint64)
WEIGHT_NAME = re.compile(r"weight|quant|packed|scale|zero|(^|_)q?wq?\d*(_|$)", re.IGNORECASE)
SCALE_NAME = re.compile(r"scale|zero|absmax", re.IGNORECASE)
# Integers below this may be indices, which have a structure to keep. Packed values use the high bits too.
MAX_INDEX = 2**27
# An integer buffer with another name is a weight if it has at least this many bytes, and they look random: compressed,
# a sample of them takes at least this share of what it takes once shuffled.
MIN_RANDOM_BYTES, SAMPLE_BYTES, RANDOM_SHARE = 2**9, 2**15, 0.9
# An exponent byte of 255 is NaN.
MAX_EXPONENT = 254


def is_weight(name: str, tensor: torch.Tensor) -> bool:
    """Whether a parameter or buffer holds quantised values. Masks, indices, counters and regular tables do not."""
    if not tensor.numel() or tensor.dtype not in PACKED_TYPES:
        return bool(tensor.numel()) and is_quantised_float(tensor.dtype)
    own_name, values = name.rpartition(".")[2], bits(tensor.detach())
    low, high = map(int, values.aminmax())
    is_named = bool(WEIGHT_NAME.search(own_name))
    is_declared = is_named or isinstance(tensor, torch.nn.Parameter)
    if low == high:  # a placeholder for a checkpoint's values
        return is_declared and (tensor.ndim > 1 or (is_named and tensor.dtype.itemsize == 1))
    may_be_indices = tensor.dtype.itemsize > 1 and low >= -1 and high < MAX_INDEX
    if may_be_indices or (low, high) == (0, 1):
        return is_named
    return is_declared or _looks_random(values)


def is_scale(name: str, quantised: Collection[str]) -> bool:
    """Whether a floating-point buffer holds the scales or zero points of a quantised weight in the same module."""
    module, _, own_name = name.rpartition(".")
    return bool(SCALE_NAME.search(own_name)) and any(other.rpartition(".")[0] == module for other in quantised)


def vary(name: str, tensor: torch.Tensor, add_noise: Callable[[torch.Tensor], None]) -> None:
    """Changes a quantised weight in place, to values that are as valid as its own."""
    codes = bits(tensor)
    is_constant = bool((codes == codes[(0,) * codes.ndim]).all())
    is_byte_scale = tensor.dtype == torch.uint8 and "scale" in name.rpartition(".")[2].lower()
    if tensor.dtype == torch.float8_e8m0fnu or (is_constant and is_byte_scale):
        codes.copy_((codes + torch.randint(-1, 2, codes.shape, device=codes.device)).clamp_(0, MAX_EXPONENT))
    elif is_quantised_float(tensor.dtype) and tensor.dtype != FLOAT4_PAIR:
        add_noise(values := tensor.float().nan_to_num_(0, 0, 0))
        tensor.copy_(to_float8(values, tensor.dtype))
    elif is_constant:
        drawn = torch.randint(256, (*codes.shape, codes.dtype.itemsize), dtype=torch.uint8, device=codes.device)
        codes.copy_(drawn.view(codes.dtype).squeeze(-1))
    else:  # moving whole rows keeps whatever layout a row has
        axis = next(axis for axis, size in enumerate(codes.shape) if size > 1)
        codes.copy_(codes.roll(int(torch.randint(1, codes.shape[axis], ())), axis))


def _looks_random(values: torch.Tensor) -> bool:
    if values.nbytes < MIN_RANDOM_BYTES:
        return False
    sample = values.flatten()[: SAMPLE_BYTES // values.dtype.itemsize].cpu()
    shuffled = sample[torch.randperm(len(sample), generator=torch.Generator().manual_seed(0), device="cpu")]
    own, steps, mixed = (len(zlib.compress(part.numpy().tobytes())) for part in (sample, sample.diff(), shuffled))
    return min(own, steps) >= RANDOM_SHARE * mixed
