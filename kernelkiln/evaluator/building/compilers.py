"""The worker that runs the compilers. A kernel's Python never runs in it, so its results can be shared."""

import contextlib
import copy
import hashlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch

from kernelkiln.errors import SetupError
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
from kernelkiln.runtime.torch_compat import skip_loading_extensions

# Builds give way to the processes that are being timed.
NICENESS = 10
KERNEL_IN_LOG = re.compile(r"Compiling entry function '([^']+)'")
NINJA_NOISE = re.compile(r"\[\d+/\d+\] |FAILED: |ninja: |ptxas info|\s+\d+ bytes stack frame|\S*(nvcc|c\+\+|g\+\+) ")
TORCH_INCLUDE = Path(torch.__file__).with_name("include")
LIGHT_HEADER = Path(__file__).with_name("light_torch.h")
SHADOWED = ("torch/extension.h", "torch/torch.h", "torch/all.h", "torch/types.h", "ATen/ATen.h")
# With these in a source, torch::'s functions and at::'s would both compile, and would differ.
NEEDS_REAL_HEADERS = re.compile(r"requires_grad|\btensor\s*\(")
BINDS = re.compile(r"PYBIND11|\bpy(bind11)?::")
# This header brings pybind11, the casters for tensors, and wrap_pybind_function.
BINDING = "#include <torch/csrc/Exceptions.h>\n"


class CompilerWorker:
    def cache_folder(self) -> Path:
        return cache_folder()

    def why_missing(self, tile_for: Gpu | None = None) -> str | None:
        """Returns why NVRTC cannot be used, if so; or with `tile_for`, why nvcc cannot compile Tile for that GPU."""
        try:
            check_toolchain(_arch(tile_for)) if tile_for else find_toolchain()
        except ToolchainError as error:
            return str(error)
        return None

    def nvrtc_fingerprint(self) -> str:
        return find_toolchain().fingerprint

    def extension_toolchain(self) -> tuple[str, str | None]:
        """Returns a key for the toolchain of extensions, and why it cannot build CUDA sources, if it cannot."""
        home = _cpp_extension().CUDA_HOME
        nvcc = home and shutil.which("nvcc", path=Path(home, "bin"))
        tools = [tool for tool in (nvcc, shutil.which(os.environ.get("CXX") or "c++")) if tool]
        versions = [subprocess.run([tool, "--version"], capture_output=True, text=True).stdout for tool in tools]
        ours = [Path(file).read_bytes() for file in (__file__, LIGHT_HEADER)]
        identity = repr([torch.__version__, torch.__file__, sys.version, *versions, *ours])
        problem = None
        if torch.version.cuda is None:
            problem = f"torch {torch.__version__} has no CUDA."
        elif len(tools) < 2:
            problem = "nvcc or a C++ compiler is missing. Install the CUDA toolkit and g++, or set CUDA_HOME."
        return hashlib.sha256(identity.encode()).hexdigest(), problem

    def fill_cache(self, wanted: list[WantedKernel], gpu: Gpu, cubin_folder: Path | None) -> list[str]:
        """Compiles native kernels side by side: Tile ones into `cubin_folder`, and others into the cache.

        Returns the keys in the cache. Errors are left for the dry run to report, since it knows the launcher's line.
        """
        arch, prebuilt_cubins.folders = _arch(gpu), [cubin_folder] if cubin_folder else []
        os.environ["CUDA_CACHE_DISABLE"] = "1"  # otherwise NVRTC starts the driver, for a cache that it cannot use
        keys = []

        def build(source: Source, kernel: str) -> None:
            if not (cubin_folder and source.is_tile):
                with contextlib.suppress(CompileError):
                    compile_kernel(source, kernel, arch)
                    keys.append(cache_key(source, kernel, arch))
            elif not prebuilt_cubins.find(source, kernel, arch):
                with contextlib.suppress(CompileError, ToolchainError):
                    prebuilt_cubins.save(cubin_folder, source, kernel, arch, compile_kernel(source, kernel, arch))

        try:
            with ThreadPoolExecutor(os.cpu_count()) as threads:
                list(threads.map(lambda one: build(Source(*one.source), one.function), wanted))
        except ToolchainError as error:
            raise SetupError(str(error)) from None
        return keys

    def write_cubins(self, wanted: list[WantedKernel], gpu: Gpu, cubin_folder: Path | None) -> str:
        """Writes cubins into the working folder, laid out as in an export. Returns NVRTC's version."""
        arch, prebuilt_cubins.folders = _arch(gpu), [cubin_folder] if cubin_folder else []
        for source, kernel in ((Source(*one.source), one.function) for one in wanted):
            with blame("compile_error"), contextlib.suppress(CompileError):
                prebuilt_cubins.save(Path(CUBINS), source, kernel, arch, compile_kernel(source, kernel, arch))
        return find_toolchain().version

    def library_name(self, extension: Extension, gpu: Gpu) -> str:
        return library_name(extension.options, extension.files, torch.__version__, _arch(gpu))

    def build_extension(self, extension: Extension, gpu: Gpu) -> ExtensionBuild:
        os.nice(NICENESS)
        suffix = "a" if _arch(gpu).endswith("a") else ""
        os.environ["TORCH_CUDA_ARCH_LIST"] = ".".join(map(str, gpu.capability)) + suffix
        os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")  # ninja's, in a venv that is not activated
        for name, text in extension.files.items():
            Path(Path(name).name).write_text(text, encoding="utf-8")
        _link_against_torchs_libraries()
        light = Path("light").resolve()
        if _write_light_headers(light, *_texts(extension)):
            built = _build(extension, Path("first").resolve(), [light])
            if built.library:
                return built
        return _build(extension, Path("second").resolve(), [])


def _arch(gpu: Gpu) -> str:
    return DeviceFacts(**gpu.model_dump()).arch


def _cpp_extension() -> Any:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # importing cpp_extension would start CUDA
    from torch.utils import cpp_extension

    return cpp_extension


def _link_against_torchs_libraries() -> None:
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
    """Returns all the host compiler's source, and all that nvcc reads."""

    def joined(sources: object) -> str:
        return "\n".join(map(str, sources)) if isinstance(sources, list) else str(sources or "")

    files = joined(list(extension.files.values()))
    return joined(extension.options.get("cpp_sources")), joined(extension.options.get("cuda_sources")) + files


def _build(extension: Extension, folder: Path, include: list[Path]) -> ExtensionBuild:
    cpp_extension, options = _cpp_extension(), copy.deepcopy(extension.options)
    folder.mkdir()
    # Otherwise torch would take a second build in this process for a new version, and rename it.
    cpp_extension.JIT_EXTENSION_VERSIONER.entries.clear()
    skip_loading_extensions(cpp_extension)  # loading the library would run its code here
    failure = None
    with (log := folder / "log").open("wb") as file:
        os.dup2(file.fileno(), 1)  # ninja writes to this worker's stdout
        try:
            options["extra_cuda_cflags"] = [cuda_flags(options), "-lineinfo", "--resource-usage"]
            options["extra_include_paths"] = [*map(str, include), *(options.get("extra_include_paths") or [])]
            getattr(cpp_extension, extension.function)(**options, build_directory=str(folder), verbose=True)
        except Exception as error:
            failure = str(error)
    output = log.read_text(encoding="utf-8", errors="replace")
    if failure is not None:
        return ExtensionBuild(error=_compiler_errors(output, folder) or failure)
    symbols = tuple(dict.fromkeys(KERNEL_IN_LOG.findall(output)))
    return ExtensionBuild(library=Library(file=folder / f"{extension.name}.so", symbols=symbols))


def _compiler_errors(output: str, folder: Path) -> str:
    """Returns the output from the first failed step on, less ninja's own lines and this machine's paths."""
    lines = [line for line in output[max(0, output.find("FAILED: ")) :].splitlines() if not NINJA_NOISE.match(line)]
    text = "\n".join(lines) if "FAILED: " in output else ""
    for path in (folder, Path.cwd(), TORCH_INCLUDE):
        text = text.replace(f"{path}/", "")
    return text.strip()


def _write_light_headers(folder: Path, host_text: str, cuda_text: str) -> bool:
    """Shadows torch's umbrella headers with the few that a source uses, since parsing them is most of a build.

    Returns False if this source needs the real ones.
    """
    text = f"{host_text}\n{cuda_text}"
    if NEEDS_REAL_HEADERS.search(text):
        return False
    called = sorted(set(re.findall(r"\b(?:torch|at)::(\w+)", text)))
    needs = [f"ATen/ops/{name}.h" for name in called if (TORCH_INCLUDE / f"ATen/ops/{name}.h").is_file()]
    needs += ["torch/library.h"] if "TORCH_LIBRARY" in text else []
    light = f'#include "{LIGHT_HEADER.name}"\n'
    binding = BINDING if BINDS.search(cuda_text) else f"#ifndef __CUDACC__\n{BINDING}#endif\n"
    files = {
        **dict.fromkeys(SHADOWED, light),
        "torch/extension.h": light + binding,
        LIGHT_HEADER.name: LIGHT_HEADER.read_text(encoding="utf-8"),
        "light_torch_needs.h": "".join(f"#include <{header}>\n" for header in needs),
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content, encoding="utf-8")
    return True
