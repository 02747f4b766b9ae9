"""Writes the common kinds of argument in one step. `arguments.convert` has the rules, and takes all the rest."""

import struct
from collections.abc import Sequence
from typing import Any

import torch

from .arguments import POINTER_BYTES, may_point_to
from .signature import Parameter, ParameterKind

TENSORS = (torch.Tensor, torch.nn.Parameter)
ALL_DTYPES = frozenset(value for value in vars(torch).values() if isinstance(value, torch.dtype))
# The format for `struct`, which checks the range, and the Python types that need no other check.
NUMBERS: dict[tuple[ParameterKind, int], tuple[str, tuple[type, ...]]] = {
    (ParameterKind.SIGNED, 4): ("i", (int, bool)),
    (ParameterKind.SIGNED, 8): ("q", (int, bool)),
    (ParameterKind.UNSIGNED, 4): ("I", (int, bool)),
    (ParameterKind.UNSIGNED, 8): ("Q", (int, bool)),
    (ParameterKind.FLOAT, 4): ("f", (float, int)),
    (ParameterKind.FLOAT, 8): ("d", (float, int)),
    (ParameterKind.BOOL, 1): ("?", (bool,)),
}


class Packer:
    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self.sizes = [POINTER_BYTES if parameter.is_pointer else parameter.size for parameter in parameters]
        self._pointers: list[tuple[int, frozenset[torch.dtype], int]] = []
        self._numbers: list[tuple[int, tuple[type, ...]]] = []
        formats = "<"
        for place, parameter in enumerate(parameters):
            if parameter.is_pointer:
                dtypes = frozenset(dtype for dtype in ALL_DTYPES if may_point_to(parameter, dtype))
                self._pointers.append((place, dtypes, parameter.alignment))
                formats += "Q"
            else:
                code, types = NUMBERS.get((parameter.kind, parameter.size), ("", ()))
                self._numbers.append((place, types))
                formats += code
        self._count, self._pack_into = len(parameters), struct.Struct(formats).pack_into

    def pack(self, buffer: Any, arguments: Sequence[Any], device: int) -> bool:
        """False if some argument is unusual or wrong."""
        if len(arguments) != self._count:
            return False
        values = list(arguments)
        for place, dtypes, alignment in self._pointers:
            value = values[place]
            if value is None:
                values[place] = 0
            elif type(value) in TENSORS and value.dtype in dtypes and value.get_device() == device:
                address = values[place] = value.data_ptr()
                if address % alignment:
                    return False
            else:
                return False
        for place, types in self._numbers:
            if type(values[place]) not in types:
                return False
        try:
            self._pack_into(buffer, 0, *values)
        except (struct.error, OverflowError):
            return False
        return True
