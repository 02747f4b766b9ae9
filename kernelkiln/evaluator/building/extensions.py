"""Replaces torch's `load_inline` and `load` in a kernel's process, so that builds happen in another process."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from kernelkiln.evaluator.building import libraries
from kernelkiln.evaluator.faults import Fault
from kernelkiln.records import FaultCode, Record

HEADER_SUFFIXES = (".h", ".hpp", ".cuh")


class Extension(Record):
    function: Literal["load_inline", "load"]
    options: dict[str, Any]
    files: dict[str, str] = {}

    @property
    def name(self) -> str:
        return str(self.options.get("name"))

    @property
    def has_cuda(self) -> bool:
        has_file = any(name.endswith(".cu") for name in self.files)
        return has_file or bool(self.options.get("cuda_sources") or self.options.get("with_cuda"))


class Library(Record):
    file: Path
    symbols: tuple[str, ...]
    """The mangled names of the library's GPU kernels."""


class ExtensionBuild(Record):
    library: Library | None = None
    error: str | None = None
    code: FaultCode | None = None
    obstacle: str | None = None
    """Why this machine cannot build the extension, which is no fault of the source."""


class BuildFailed(Fault, RuntimeError):
    """An extension did not build. It is a RuntimeError, like torch's, since a kernel may catch that and retry."""


def intercept(obtain: Callable[[Extension], object]) -> None:
    from torch.utils import cpp_extension

    def replacement(function: Literal["load_inline", "load"]) -> Callable[..., object]:
        original = getattr(cpp_extension, function)

        @functools.wraps(original)  # a second replacement reads the signature from this one
        def build(*args: object, **kwargs: object) -> object:
            options = libraries.options_of(original, *args, **kwargs)
            return obtain(_from_files(options) if function == "load" else Extension(function=function, options=options))

        return build

    cpp_extension.load_inline, cpp_extension.load = replacement("load_inline"), replacement("load")


def from_pybind_file(name: str, text: str) -> Extension:
    return Extension(function="load", options=libraries.pybind_options(name, text), files={name: text})


def _from_files(options: dict[str, Any]) -> Extension:
    listed = options["sources"]
    sources = [Path(source) for source in ([listed] if isinstance(listed, str | Path) else listed)]
    headers = [file for source in sources for file in source.parent.iterdir() if file.suffix in HEADER_SUFFIXES]
    files = {file.name: file.read_text(encoding="utf-8") for file in (*headers, *sources)}
    return Extension(function="load", options=options | {"sources": [file.name for file in sources]}, files=files)
