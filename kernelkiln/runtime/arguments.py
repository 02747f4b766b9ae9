"""Converts Python values to a kernel's parameters, and refuses any that the kernel would misread."""

import ctypes
import numbers
import struct
from collections.abc import Sequence
from typing import Any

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
TENSORS = (torch.Tensor, torch.nn.Parameter)
ALL_DTYPES = frozenset(value for value in vars(torch).values() if isinstance(value, torch.dtype))
# For Packer: each number's `struct` format, which checks the range, and the Python types that need no other check.
NUMBERS: dict[tuple[ParameterKind, int], tuple[str, tuple[type, ...]]] = {
    (ParameterKind.SIGNED, 4): ("i", (int, bool)),
    (ParameterKind.SIGNED, 8): ("q", (int, bool)),
    (ParameterKind.UNSIGNED, 4): ("I", (int, bool)),
    (ParameterKind.UNSIGNED, 8): ("Q", (int, bool)),
    (ParameterKind.FLOAT, 4): ("f", (float, int)),
    (ParameterKind.FLOAT, 8): ("d", (float, int)),
    (ParameterKind.BOOL, 1): ("?", (bool,)),
}


class _BadArgument(Exception):
    """A value does not fit its parameter. The message describes the value."""


def convert(kernel: str, parameters: Sequence[Parameter], values: Sequence[object]) -> list[bytes | TensorMap]:
    """Gives each value's bytes. Tensor maps are left for the backend, since encoding one takes a driver."""
    if len(values) != len(parameters):
        listed = ", ".join(map(str, parameters))
        raise LaunchError(f"{kernel} takes {len(parameters)} arguments ({listed}), but got {len(values)}.")
    converted = []
    for index, (parameter, value) in enumerate(zip(parameters, values, strict=True), start=1):
        try:
            converted.append(_pointer(parameter, value) if parameter.is_pointer else _value(parameter, value))
        except _BadArgument as mismatch:
            raise LaunchError(f"Argument {index} of {kernel} is {parameter}, but got {mismatch}.") from None
    return converted


def _pointer(parameter: Parameter, value: object) -> bytes:
    if value is None:
        return bytes(POINTER_BYTES)
    if not isinstance(value, torch.Tensor):
        raise _BadArgument(f"{_describe(value)}; pass the tensor itself, or None for a null pointer")
    if not value.is_cuda:
        raise _BadArgument("a tensor that is not on the GPU")
    if not may_point_to(parameter, value.dtype):
        raise _BadArgument(f"a {value.dtype} tensor; to reinterpret its bits, pass tensor.view(dtype)")
    address = value.data_ptr()
    if address % parameter.alignment:
        raise _BadArgument(f"a tensor whose address is no multiple of {parameter.alignment} bytes")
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
        raise _BadArgument(_describe(value))
    if parameter.kind in (ParameterKind.FLOAT, ParameterKind.BFLOAT):
        return _float(parameter, value)
    if not isinstance(value, numbers.Integral):
        raise _BadArgument(_describe(value))
    if parameter.kind is ParameterKind.BOOL and int(value) not in (0, 1):
        raise _BadArgument(_describe(value))
    try:
        return int(value).to_bytes(parameter.size, "little", signed=parameter.kind is ParameterKind.SIGNED)
    except OverflowError:
        raise _BadArgument(f"{value}, which does not fit") from None


def _float(parameter: Parameter, value: numbers.Real) -> bytes:
    try:
        if parameter.kind is ParameterKind.BFLOAT:
            (bits,) = struct.unpack("<I", struct.pack("<f", value))
            to_nearest_even = 0x7FFF + ((bits >> 16) & 1)
            return int((bits + to_nearest_even) >> 16).to_bytes(2, "little")
        return struct.pack(f"<{FLOAT_FORMATS[parameter.size]}", value)
    except (OverflowError, struct.error):
        raise _BadArgument(f"{value}, which does not fit") from None


def _struct(parameter: Parameter, value: object) -> bytes | TensorMap:
    if isinstance(value, TensorMap) and parameter.size == DESCRIPTOR_BYTES:
        return value
    if not isinstance(value, bytes | ctypes.Structure | ctypes.Array):
        raise _BadArgument(f"{_describe(value)}; pass a ctypes.Structure or bytes")
    content = bytes(value)
    if len(content) != parameter.size:
        raise _BadArgument(f"{len(content)} bytes")
    return content


def _describe(value: object) -> str:
    kind = type(value).__name__
    return f"the {kind} {value!r}" if isinstance(value, numbers.Number) else f"a {kind}"


class Packer:
    """The fast path: packs tensors and plain numbers in one step. `convert` has the rules, and takes all the rest."""

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self.sizes = [POINTER_BYTES if parameter.is_pointer else parameter.size for parameter in parameters]
        self._pointers: list[tuple[int, frozenset[torch.dtype], int]] = []
        self._numbers: list[tuple[int, tuple[type, ...]]] = []
        formats = "<"
        for index, parameter in enumerate(parameters):
            if parameter.is_pointer:
                dtypes = frozenset(dtype for dtype in ALL_DTYPES if may_point_to(parameter, dtype))
                self._pointers.append((index, dtypes, parameter.alignment))
                formats += "Q"
            else:
                code, types = NUMBERS.get((parameter.kind, parameter.size), ("", ()))
                self._numbers.append((index, types))
                formats += code
        self._count, self._pack = len(parameters), struct.Struct(formats).pack

    def pack(self, arguments: Sequence[Any], device: int) -> bytes | None:
        """Gives the arguments' bytes, or None if one is unusual or wrong."""
        if len(arguments) != self._count:
            return None
        values = list(arguments)
        for index, dtypes, alignment in self._pointers:
            value = values[index]
            if value is None:
                values[index] = 0
            elif type(value) in TENSORS and value.dtype in dtypes and value.get_device() == device:
                address = values[index] = value.data_ptr()
                if address % alignment:
                    return None
            else:
                return None
        for index, types in self._numbers:
            if type(values[index]) not in types:
                return None
        try:
            return self._pack(*values)
        except (struct.error, OverflowError):
            return None
