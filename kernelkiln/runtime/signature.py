"""Decodes a kernel's parameter types, as include/kernelkiln_signature.h reports them."""

import enum
import re
from dataclasses import dataclass

POINTER_BIT = 1 << 7


class ParameterKind(enum.IntEnum):
    OPAQUE = 0
    SIGNED = 1
    UNSIGNED = 2
    FLOAT = 3
    BFLOAT = 4
    BOOL = 5


@dataclass(frozen=True)
class Parameter:
    """A kernel parameter's type. For a pointer, the kind, size and alignment are those of what it points to."""

    kind: ParameterKind
    size: int
    alignment: int
    is_pointer: bool

    def __str__(self) -> str:
        bits = 8 * self.size
        name = {
            ParameterKind.OPAQUE: f"{self.size}-byte struct",
            ParameterKind.SIGNED: f"int{bits}",
            ParameterKind.UNSIGNED: f"uint{bits}",
            ParameterKind.FLOAT: f"float{bits}",
            ParameterKind.BFLOAT: "bfloat16",
            ParameterKind.BOOL: "bool",
        }[self.kind]
        return f"{name}*" if self.is_pointer else name


def probe_expression(kernel: str) -> str:
    return f"kernelkiln_signature::report<decltype(kernelkiln_signature::describe(&{kernel}))>"


def read_parameters(mangled_probe: str) -> tuple[Parameter, ...]:
    # The Itanium ABI writes an unsigned long long template argument as Ly<decimal>E.
    return tuple(decode_parameter(int(digits)) for digits in re.findall(r"Ly(\d+)E", mangled_probe))


def decode_parameter(code: int) -> Parameter:
    return Parameter(ParameterKind(code % POINTER_BIT), code >> 24, (code >> 8) & 0xFFFF, bool(code & POINTER_BIT))
