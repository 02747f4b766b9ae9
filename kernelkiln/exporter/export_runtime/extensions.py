"""Gives a kernel's `load_inline` the library that the package carries, or builds one where that does not fit."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from kernelkiln.evaluator.building import libraries
from kernelkiln.runtime import device_facts
from kernelkiln.runtime.cache import cache_folder

_patching = threading.RLock()
_opened: dict[str, object] = {}


@contextlib.contextmanager
def intercepting(carried: Path) -> Iterator[None]:
    from torch.utils import cpp_extension

    with _patching:
        original = cpp_extension.load_inline

        @functools.wraps(original)
        def load_inline(*args: object, **kwargs: object) -> object:
            return _obtain(carried, original, libraries.options_of(original, *args, **kwargs), {})

        cpp_extension.load_inline = load_inline
        try:
            yield
        finally:
            cpp_extension.load_inline = original


def from_pybind_file(carried: Path, file: Path) -> object:
    def build(**options: Any) -> object:
        from torch.utils import cpp_extension

        return cpp_extension.load(**options | {"sources": [str(file)]})  # type: ignore[arg-type]

    text = file.read_text(encoding="utf-8")
    return _obtain(carried, build, libraries.pybind_options(file.name, text), {file.name: text})


def _obtain(carried: Path, build: Callable[..., object], options: dict[str, Any], files: Mapping[str, str]) -> object:
    arch = device_facts().arch
    name = libraries.library_name(options, files, torch.__version__, arch)
    if name not in _opened and (carried / name).is_file():
        with contextlib.suppress(ImportError, OSError):  # another system's C library, say
            _opened[name] = libraries.open_library(options, carried / name)
    if name not in _opened:
        # A folder of its own, since models give many extensions the same name.
        (folder := cache_folder() / "exported" / Path(name).stem).mkdir(parents=True, exist_ok=True)
        flags = [libraries.cuda_flags(options), f"-gencode=arch={arch.replace('sm', 'compute')},code={arch}"]
        _opened[name] = build(**options | {"extra_cuda_cflags": flags, "build_directory": str(folder)})
    return _opened[name]
