"""What goes into the compiler, and what comes out."""

from dataclasses import dataclass

from .signature import Parameter


@dataclass(frozen=True)
class Source:
    name: str
    text: str
    flags: tuple[str, ...] = ()


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    symbol: str
    parameters: tuple[Parameter, ...]
