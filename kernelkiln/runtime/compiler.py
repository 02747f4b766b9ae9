"""Compiles one kernel of a source to a cubin. Needs no GPU."""

import functools
import hashlib
import json
import re
from collections.abc import Sequence
from itertools import pairwise

from . import cache, prebuilt_cubins, tile
from .errors import CompileError, ToolchainError
from .headers import STAND_INS, unusable_headers
from .nvcc import find_nvcc
from .signature import probe_expression, read_parameters
from .sources import Binary, Source
from .toolchain import INCLUDE_FOLDER, Toolchain, find_toolchain

# cuda.h and most pasted helpers declare functions with no __device__, which NVRTC otherwise refuses.
BASE_FLAGS = (
    "--device-as-default-execution-space",
    "--generate-line-info",
    "--pre-include=kernelkiln_prelude.h",
    "--pre-include=kernelkiln_signature.h",
)
DEFAULT_STANDARD = "--std=c++20"

# nvcc users pass these by habit. NVRTC always optimises, and refuses them.
IGNORED_FLAGS = re.compile(r"-O[0-3]|--?expt-(relaxed-constexpr|extended-lambda)")
PTXAS_FLAGS = ("-Xptxas", "--ptxas-options")
# Include flags would read files that the cache key does not cover, and architecture flags would contradict it.
REFUSED_FLAGS = re.compile(r"(-I|--include-path|--pre-include|-include)|(-arch|--gpu-architecture|-gencode)")


@functools.cache
def compile_kernel(source: Source, kernel: str, arch: str) -> Binary:
    """Compiles a kernel, or finds it prebuilt or cached. `kernel` is a C++ name, such as `ns::softmax<256, float>`."""
    if found := prebuilt_cubins.find(source, kernel, arch):
        return found
    built = cache.load(key := cache_key(source, kernel, arch))
    if built is None:
        run = tile.run_nvcc if source.is_tile else _run_nvrtc
        built = b"\n".join(run(source, kernel, _flags_of(source), arch))
        cache.save(key, built)
    symbol, probe, cubin = built.split(b"\n", 2)
    if not cubin:
        raise CompileError(f"The flags {' '.join(source.flags)} give no machine code. Remove -dlto and its like.")
    return Binary(cubin, symbol.decode(), read_parameters(probe.decode()))


def cache_key(source: Source, kernel: str, arch: str) -> str:
    flags = _flags_of(source)
    if source.is_tile:
        header = (INCLUDE_FOLDER / tile.SIGNATURE_FILE).read_text(encoding="utf-8")
        tools: list[object] = [find_nvcc().version, tile.OPTIONS, tile.MAIN, header]
    else:
        tools = [find_toolchain().fingerprint, STAND_INS]
    return hashlib.sha256(json.dumps([source.name, source.text, kernel, flags, arch, *tools]).encode()).hexdigest()


def _flags_of(source: Source) -> Sequence[str]:
    return tile.checked_flags(source.flags) if source.is_tile else _checked_flags(source.flags)


def _checked_flags(flags: tuple[str, ...]) -> list[str]:
    for flag in flags:
        if REFUSED_FLAGS.match(flag):
            raise CompileError(f"Remove the flag {flag}: the runtime sets the architecture and include paths.")
    names_standard = any(flag.lstrip("-").startswith("std") for flag in flags)
    # In "-Xptxas -O3", the -O3 is for ptxas and must stay.
    pairs = pairwise(("", *flags))
    kept = [flag for before, flag in pairs if before in PTXAS_FLAGS or not IGNORED_FLAGS.fullmatch(flag)]
    return [*BASE_FLAGS, *([] if names_standard else [DEFAULT_STANDARD]), *kept]


def _run_nvrtc(source: Source, kernel: str, flags: Sequence[str], arch: str) -> tuple[bytes, bytes, bytes]:
    """Gives the kernel's mangled name, the signature probe's mangled name, and the cubin."""
    from cuda.bindings import nvrtc

    toolchain = find_toolchain()
    _, supported = nvrtc.nvrtcGetSupportedArchs()
    if int(arch.removeprefix("sm_").rstrip("a")) not in supported:
        raise ToolchainError(f"NVRTC {toolchain.version} cannot compile for this GPU's architecture, {arch}.")
    # The launcher's flags go last, or one that lacks its value would take an include path as its value.
    options = [f"--gpu-architecture={arch}", *(f"-I{folder}" for folder in toolchain.include_dirs), *flags]
    names, texts = ([text.encode() for text in column] for column in (STAND_INS, STAND_INS.values()))
    expressions = [kernel.encode(), probe_expression(kernel).encode()]

    _, program = nvrtc.nvrtcCreateProgram(source.text.encode(), source.name.encode(), len(names), texts, names)
    try:
        for expression in expressions:
            nvrtc.nvrtcAddNameExpression(program, expression)
        (result,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if result != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
            nvrtc.nvrtcGetProgramLog(program, log)
            text = log.rstrip(b"\0").decode(errors="replace").strip() or result.name
            if result == nvrtc.nvrtcResult.NVRTC_ERROR_BUILTIN_OPERATION_FAILURE:
                raise ToolchainError(f"NVRTC is not installed whole: {text}")
            raise CompileError(_explain(text, source, kernel, toolchain))
        symbol, probe = (bytes(nvrtc.nvrtcGetLoweredName(program, name)[1]) for name in expressions)
        cubin = b" " * nvrtc.nvrtcGetCUBINSize(program)[1]
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return symbol, probe, cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _explain(log: str, source: Source, kernel: str, toolchain: Toolchain) -> str:
    """Gives the compiler's log with advice, less this machine's paths and the probe's repeats of each error."""
    for folder in sorted(map(str, toolchain.include_dirs), key=len, reverse=True):
        log = log.replace(f"{folder}/", "")
    messages = [text for text in log.split("\n\n") if "kernelkiln_signature::" not in text]
    log = "\n\n".join(messages or [log])
    advice = unusable_headers(source.text)
    if "__nv_name_map" in log:
        log = re.sub(r"__nv_name_map\(\d+\)", "the launched name", log)
        log = re.sub(r"#pragma nv_mangled_name ", " " * len("#pragma nv_mangled_name "), log)
        if f"{source.name}(" not in log:
            advice.append(f"{kernel!r} must name one __global__ function, with all its template arguments.")
    return "\n".join([*advice, log])
