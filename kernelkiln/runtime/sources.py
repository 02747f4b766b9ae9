"""Defines the compiler's input, a CUDA source with its flags, and its output, one kernel's cubin."""

import functools
import re
from dataclasses import dataclass

from .signature import Parameter

COMMENTS = re.compile(r"//.*|/\*[\s\S]*?(?:\*/|\Z)")


@dataclass(frozen=True)
class Source:
    name: str
    text: str
    flags: tuple[str, ...] = ()

    @functools.cached_property
    def is_tile(self) -> bool:
        """Whether the source is CUDA Tile C++."""
        return "__tile_global__" in self.text and "__tile_global__" in COMMENTS.sub("", self.text)


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    symbol: str
    parameters: tuple[Parameter, ...]
