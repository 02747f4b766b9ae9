"""Names and opens the shared library of an extension. An export holds a copy of this file."""

import hashlib
import importlib.util
import inspect
import json
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

# These options of torch's do not change what is built.
IGNORED_OPTIONS = ("build_directory", "verbose", "keep_intermediates", "use_pch")
# The build is for the GPU at hand, whatever the source's author had.
ARCHITECTURE_FLAG = re.compile(r"(?<!\S)(-gencode|--generate-code|--?arch|--gpu-architecture|-code|--gpu-code)[= ]\S+")


def options_of(function: Callable[..., object], *args: object, **kwargs: object) -> dict[str, Any]:
    given = inspect.signature(function).bind(*args, **kwargs).arguments
    return {name: value for name, value in given.items() if name not in IGNORED_OPTIONS}


def pybind_options(name: str, text: str) -> dict[str, Any]:
    named = re.search(r"^\s*PYBIND11_MODULE\s*\(\s*(?!TORCH_EXTENSION_NAME\b)(\w+)", text, re.MULTILINE)
    return {"name": named[1] if named else "kernel", "sources": [name], "extra_cuda_cflags": ["-O3"]}


def cuda_flags(options: Mapping[str, Any]) -> str:
    return ARCHITECTURE_FLAG.sub("", " ".join(options.get("extra_cuda_cflags") or []))


def library_name(options: Mapping[str, Any], files: Mapping[str, str], torch_version: str, arch: str) -> str:
    """Names a library by its source, its GPU architecture, and the one release of torch and Python that it fits."""
    source = hashlib.sha256(json.dumps([options, files], sort_keys=True, default=str).encode()).hexdigest()[:16]
    return f"{source}-{arch}-torch{torch_version}-{sys.implementation.cache_tag}.so"


def open_library(options: Mapping[str, Any], file: Path) -> object:
    import torch

    if not options.get("is_python_module", True):
        torch.ops.load_library(str(file))
        return str(file)
    spec = importlib.util.spec_from_file_location(str(options.get("name")), file)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
