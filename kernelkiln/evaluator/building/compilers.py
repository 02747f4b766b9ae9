"""The worker that runs compilers. A kernel's Python never runs in it, so its results can be shared."""

import contextlib
import copy
import hashlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch

from kernelkiln.errors import SetupError
from kernelkiln.evaluator.building import light_headers
from kernelkiln.evaluator.building.build_queue import CUBINS
from kernelkiln.evaluator.building.extensions import Extension, ExtensionBuild, Library
from kernelkiln.evaluator.building.interfaces import WantedKernel
from kernelkiln.evaluator.building.libraries import cuda_flags, library_name
from kernelkiln.evaluator.faults import blame
from kernelkiln.records import Gpu
from kernelkiln.runtime import CompileError, DeviceFacts, ToolchainError, prebuilt_cubins
from kernelkiln.runtime.cache import cache_folder
from kernelkiln.runtime.compiler import cache_key, compile_kernel
from kernelkiln.runtime.sources import Source
from kernelkiln.runtime.tile import check_toolchain
from kernelkiln.runtime.toolchain import find_toolchain

# Builds give way to the processes that are being timed.
NICENESS = 10
KERNEL_IN_LOG = re.compile(r"Compiling entry function '([^']+)'")
NINJA_NOISE = re.compile(r"\[\d+/\d+\] |FAILED: |ninja: |ptxas info|\s+\d+ bytes stack frame|\S*(nvcc|c\+\+|g\+\+) ")


class CompilerWorker:
    def cache_folder(self) -> Path:
        return cache_folder()

    def find_nvrtc(self) -> str | None:
        """None, or what is wrong with it."""
        try:
            find_toolchain()
        except ToolchainError as error:
            return str(error)
        return None

    def nvrtc_fingerprint(self) -> str:
        return find_toolchain().fingerprint

    def extension_toolchain(self) -> tuple[str, str | None]:
        """What differs between toolchains that build differently, and why CUDA sources cannot be built, if so."""
        home = _cpp_extension().CUDA_HOME
        nvcc = home and shutil.which("nvcc", path=Path(home, "bin"))
        tools = [tool for tool in (nvcc, shutil.which(os.environ.get("CXX") or "c++")) if tool]
        versions = [subprocess.run([tool, "--version"], capture_output=True, text=True).stdout for tool in tools]
        ours = [Path(file).read_bytes() for file in (__file__, light_headers.__file__, light_headers.LIGHT_HEADER)]
        identity = repr([torch.__version__, torch.__file__, sys.version, *versions, *ours])
        problem = None
        if torch.version.cuda is None:
            problem = f"torch {torch.__version__} has no CUDA."
        elif len(tools) < 2:
            problem = "nvcc or a C++ compiler is missing. Install the CUDA toolkit and g++, or set CUDA_HOME."
        return hashlib.sha256(identity.encode()).hexdigest(), problem

    def find_nvcc(self, gpu: Gpu) -> str | None:
        """None, or why Tile kernels cannot be compiled here for that GPU."""
        try:
            check_toolchain(DeviceFacts(**gpu.model_dump()).arch)
        except ToolchainError as error:
            return str(error)
        return None

    def fill_cache(self, wanted: list[WantedKernel], gpu: Gpu, shelf: Path | None) -> list[str]:
        """Compiles native kernels side by side. Their errors are left for the builder, which knows the place.

        Tile kernels go on the shelf too, unless they are there. It is the builder that says if one is missing.
        Gives the others' keys in the cache.
        """
        arch, prebuilt_cubins.folders = DeviceFacts(**gpu.model_dump()).arch, [shelf] if shelf else []
        os.environ["CUDA_CACHE_DISABLE"] = "1"  # or NVRTC starts the driver, for a cache that it cannot write to

        keys = []

        def build(source: Source, kernel: str) -> None:
            if not (shelf and source.is_tile):
                with contextlib.suppress(CompileError):
                    compile_kernel(source, kernel, arch)
                    keys.append(cache_key(source, kernel, arch))
            elif not prebuilt_cubins.find(source, kernel, arch):
                with contextlib.suppress(CompileError, ToolchainError):
                    prebuilt_cubins.keep(shelf, source, kernel, arch, compile_kernel(source, kernel, arch))

        try:
            with ThreadPoolExecutor(os.cpu_count()) as threads:
                list(threads.map(lambda one: build(Source(*one.source), one.function), wanted))
        except ToolchainError as error:
            raise SetupError(str(error)) from None
        return keys

    def write_cubins(self, wanted: list[WantedKernel], gpu: Gpu, shelf: Path | None) -> str:
        """Into the working folder, as an export carries them. Gives the version of NVRTC."""
        arch, prebuilt_cubins.folders = DeviceFacts(**gpu.model_dump()).arch, [shelf] if shelf else []
        for source, kernel in ((Source(*one.source), one.function) for one in wanted):
            with blame("compile_error"), contextlib.suppress(CompileError):
                prebuilt_cubins.keep(Path(CUBINS), source, kernel, arch, compile_kernel(source, kernel, arch))
        return find_toolchain().version

    def library_name(self, extension: Extension, gpu: Gpu) -> str:
        return library_name(extension.options, extension.files, torch.__version__, DeviceFacts(**gpu.model_dump()).arch)

    def build_extension(self, extension: Extension, gpu: Gpu) -> ExtensionBuild:
        os.nice(NICENESS)
        suffix = "a" * DeviceFacts(**gpu.model_dump()).arch.endswith("a")
        os.environ["TORCH_CUDA_ARCH_LIST"] = ".".join(map(str, gpu.capability)) + suffix
        os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")  # ninja's, in a venv that is not activated
        for name, text in extension.files.items():
            Path(Path(name).name).write_text(text, encoding="utf-8")
        _offer_torchs_libraries()
        light = Path("light").resolve()
        if light_headers.write_light_headers(light, Path(torch.__file__).with_name("include"), *_texts(extension)):
            built = _build(extension, Path("first").resolve(), [light])
            if built.library:
                return built
        return _build(extension, Path("second").resolve(), [])


def _cpp_extension() -> Any:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # importing it would start CUDA
    from torch.utils import cpp_extension

    return cpp_extension


def _offer_torchs_libraries() -> None:
    """A toolkit can lack cuBLAS and the like, or their names for the linker. torch's wheels then fill in."""
    mapped = [Path(found.path) for found in psutil.Process().memory_maps()] if torch.version.cuda else []
    libraries = {f"{file.name.partition('.')[0]}.so": file for file in mapped if file.name.startswith("libcu")}
    for name, file in libraries.items():
        Path(name).symlink_to(file)
    includes = {file.parent.with_name("include") for file in libraries.values() if file.parent.match("nvidia/*/lib")}
    for variable, folders in (("LIBRARY_PATH", [Path.cwd()]), ("CPLUS_INCLUDE_PATH", sorted(includes))):
        if paths := [*filter(None, [os.environ.get(variable)]), *map(str, folders)]:
            os.environ[variable] = os.pathsep.join(paths)


def _texts(extension: Extension) -> tuple[str, str]:
    """All the host's source, and all that nvcc reads."""

    def joined(sources: object) -> str:
        return "\n".join(map(str, sources)) if isinstance(sources, list) else str(sources or "")

    files = joined(list(extension.files.values()))
    return joined(extension.options.get("cpp_sources")), joined(extension.options.get("cuda_sources")) + files


def _build(extension: Extension, folder: Path, include: list[Path]) -> ExtensionBuild:
    cpp_extension, options = _cpp_extension(), copy.deepcopy(extension.options)
    folder.mkdir()
    # Or torch would take a second build in this process for a new version, and rename it.
    cpp_extension.JIT_EXTENSION_VERSIONER.entries.clear()
    cpp_extension._import_module_from_library = lambda *_: None  # loading it would run its code here
    failure = None
    with _output_to(log := folder / "log"):
        try:
            options["extra_cuda_cflags"] = [cuda_flags(options), "-lineinfo", "--resource-usage"]
            options["extra_include_paths"] = [*map(str, include), *(options.get("extra_include_paths") or [])]
            getattr(cpp_extension, extension.function)(**options, build_directory=str(folder), verbose=True)
        except Exception as error:
            failure = str(error)
    output = log.read_text(errors="replace")
    if failure is not None:
        return ExtensionBuild(error=_compilers_words(output, folder) or failure)
    symbols = tuple(dict.fromkeys(KERNEL_IN_LOG.findall(output)))
    return ExtensionBuild(library=Library(file=folder / f"{extension.name}.so", symbols=symbols))


def _compilers_words(output: str, folder: Path) -> str:
    """From the first failed step on, less ninja's own lines and this machine's paths."""
    lines = [line for line in output[max(0, output.find("FAILED: ")) :].splitlines() if not NINJA_NOISE.match(line)]
    text = "\n".join(lines) if "FAILED: " in output else ""
    for path in (folder, Path.cwd(), Path(torch.__file__).with_name("include")):
        text = text.replace(f"{path}/", "")
    return text.strip()


@contextlib.contextmanager
def _output_to(file: Path) -> Iterator[None]:
    saved = os.dup(1)
    with file.open("wb") as log:
        os.dup2(log.fileno(), 1)
    try:
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
