"""Converts Python values to a kernel's parameters, refusing any that would be misread."""

import ctypes
import numbers
import struct
from collections.abc import Sequence

import torch

from .errors import LaunchError
from .signature import Parameter, ParameterKind
from .tensor_map import DESCRIPTOR_BYTES, TensorMap

POINTER_BYTES = 8
FLOAT_FORMATS = {2: "e", 4: "f", 8: "d"}
DTYPES = {
    (ParameterKind.FLOAT, 2): torch.float16,
    (ParameterKind.FLOAT, 4): torch.float32,
    (ParameterKind.FLOAT, 8): torch.float64,
    (ParameterKind.BFLOAT, 2): torch.bfloat16,
    (ParameterKind.SIGNED, 2): torch.int16,
    (ParameterKind.SIGNED, 4): torch.int32,
    (ParameterKind.SIGNED, 8): torch.int64,
    (ParameterKind.BOOL, 1): torch.bool,
}


class _Mismatch(Exception):
    pass


def convert(kernel: str, parameters: Sequence[Parameter], values: Sequence[object]) -> list[bytes | TensorMap]:
    """Each value's bytes. Tensor maps are left for the backend, since encoding one takes a driver."""
    if len(values) != len(parameters):
        listed = ", ".join(map(str, parameters))
        raise LaunchError(f"{kernel} takes {len(parameters)} arguments ({listed}), but got {len(values)}.")
    converted = []
    for place, (parameter, value) in enumerate(zip(parameters, values, strict=True), start=1):
        try:
            converted.append(_pointer(parameter, value) if parameter.is_pointer else _value(parameter, value))
        except _Mismatch as mismatch:
            raise LaunchError(f"Argument {place} of {kernel} is {parameter}, but got {mismatch}.") from None
    return converted


def _pointer(parameter: Parameter, value: object) -> bytes:
    if value is None:
        return bytes(POINTER_BYTES)
    if not isinstance(value, torch.Tensor):
        raise _Mismatch(f"{_describe(value)}; pass the tensor itself, or None for a null pointer")
    if not value.is_cuda:
        raise _Mismatch("a tensor that is not on the GPU")
    if not may_point_to(parameter, value.dtype):
        raise _Mismatch(f"a {value.dtype} tensor; to reinterpret its bits, pass tensor.view(dtype)")
    address = value.data_ptr()
    if address % parameter.alignment:
        raise _Mismatch(f"a tensor whose address is no multiple of {parameter.alignment} bytes")
    return address.to_bytes(POINTER_BYTES, "little")


def may_point_to(parameter: Parameter, dtype: torch.dtype) -> bool:
    if expected := DTYPES.get((parameter.kind, parameter.size)):
        return dtype == expected
    if parameter.kind is ParameterKind.UNSIGNED and parameter.size > 1:
        # Unsigned words are how kernels take raw bits, packed pairs of halves among them.
        return dtype.itemsize == parameter.size or (dtype.is_floating_point and dtype.itemsize < parameter.size)
    return True  # void, bytes, vector types and structs


def _value(parameter: Parameter, value: object) -> bytes | TensorMap:
    if parameter.kind is ParameterKind.OPAQUE:
        return _struct(parameter, value)
    if isinstance(value, torch.Tensor) or not isinstance(value, numbers.Real):
        raise _Mismatch(_describe(value))
    if parameter.kind in (ParameterKind.FLOAT, ParameterKind.BFLOAT):
        return _float(parameter, value)
    if not isinstance(value, numbers.Integral):
        raise _Mismatch(_describe(value))
    if parameter.kind is ParameterKind.BOOL and int(value) not in (0, 1):
        raise _Mismatch(_describe(value))
    try:
        return int(value).to_bytes(parameter.size, "little", signed=parameter.kind is ParameterKind.SIGNED)
    except OverflowError:
        raise _Mismatch(f"{value}, which does not fit") from None


def _float(parameter: Parameter, value: numbers.Real) -> bytes:
    try:
        if parameter.kind is ParameterKind.BFLOAT:
            (bits,) = struct.unpack("<I", struct.pack("<f", value))
            to_nearest_even = 0x7FFF + ((bits >> 16) & 1)
            return int((bits + to_nearest_even) >> 16).to_bytes(2, "little")
        return struct.pack(f"<{FLOAT_FORMATS[parameter.size]}", value)
    except (OverflowError, struct.error):
        raise _Mismatch(f"{value}, which does not fit") from None


def _struct(parameter: Parameter, value: object) -> bytes | TensorMap:
    if isinstance(value, TensorMap) and parameter.size == DESCRIPTOR_BYTES:
        return value
    if not isinstance(value, bytes | ctypes.Structure | ctypes.Array):
        raise _Mismatch(f"{_describe(value)}; pass a ctypes.Structure or bytes")
    content = bytes(value)
    if len(content) != parameter.size:
        raise _Mismatch(f"{len(content)} bytes")
    return content


def _describe(value: object) -> str:
    kind = type(value).__name__
    return f"the {kind} {value!r}" if isinstance(value, numbers.Number) else f"a {kind}"
