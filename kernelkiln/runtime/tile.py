"""Compiles one CUDA Tile C++ kernel with nvcc. Needs no GPU."""

import functools
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from .errors import CompileError, TileCompilerError
from .nvcc import Nvcc, find_nvcc
from .sources import Source
from .toolchain import INCLUDE_FOLDER
from .torch_compat import demangle

SOURCE_FILE, MAIN_FILE, CUBIN_FILE = "kernel.cu", "launched.cu", "kernel.cubin"
SIGNATURE_FILE, PROBE = "kernelkiln_signature.h", "kernelkiln_probe"
# Line numbers are left out: they would double each cubin, and put this machine's paths into it.
OPTIONS = ("-tilecubin", "--tile-only", "-std=c++20")
# nvcc hands its flags to a shell, and some of them name programs to run.
DEFINE = re.compile(r"-D\w+(=[\w.+-]*)?", re.ASCII)
IGNORED_FLAGS = re.compile(r"-O[0-3]|--?use_fast_math|--?std=c\+\+20")
# Taking a kernel's address instantiates it. The probe's mangled name holds the kernel's name and parameter types.
MAIN = f"""\
#include "{SOURCE_FILE}"
#include <{SIGNATURE_FILE}>
template <auto Kernel, class Codes> __tile_global__ void {PROBE}() {{}}
#define KERNELKILN_KEEP(...) (void*)&__VA_ARGS__, \\
    (void*)&{PROBE}<&__VA_ARGS__, decltype(kernelkiln_signature::describe(&__VA_ARGS__))>
"""
TEST_KERNEL = "#include <cuda_tile.h>\n__tile_global__ void trial(float* y) { cuda::tiles::store(y, 1.f); }"
MAX_PROBLEM_CHARACTERS = 300
# One error can list every overload, and would leave no room for the next.
MAX_MESSAGE_CHARACTERS = 1500


def checked_flags(flags: Sequence[str]) -> list[str]:
    for flag in flags:
        if not (DEFINE.fullmatch(flag) or IGNORED_FLAGS.fullmatch(flag)):
            raise CompileError(f"Remove the flag {flag}: a Tile kernel takes only -DNAME=VALUE, with a word or number.")
    return list(filter(DEFINE.fullmatch, flags))


def run_nvcc(source: Source, kernel: str, flags: Sequence[str], arch: str) -> tuple[bytes, bytes, bytes]:
    """Gives the kernel's mangled name, its parameters' codes in mangled form, and the cubin."""
    nvcc = find_nvcc()
    cubin, log = _run(nvcc, source, kernel, flags, arch)
    if not cubin:
        check_toolchain(arch)
        raise CompileError(_explain(log, kernel, nvcc))
    names = {name.decode(errors="replace") for name in re.findall(rb"(?<=\0)\.text\.([^\0]+)", cubin)}
    probe = next((name for name in names if PROBE in name), "")
    # Every kernel that is not a template is in the cubin, launched or not.
    meant, _, codes = demangle(probe).rpartition(", kernelkiln_signature::Codes")
    meant = re.sub(r"^\((.*)\)$", r"\1", meant.partition("<&")[2])
    for name in sorted(names - {probe}):
        # Either demangled name may lack its list of parameters.
        shorter, longer = sorted((meant, demangle(name)), key=len)
        if f"{longer}(".startswith(f"{shorter}("):
            return name.encode(), "".join(f"Ly{code}E" for code in re.findall(r"\d+", codes)).encode(), cubin
    raise CompileError(_misnamed(kernel))


@functools.cache
def check_toolchain(arch: str) -> Nvcc:
    """Raises ToolchainError unless a kernel that is known to be right compiles."""
    nvcc = find_nvcc()
    cubin, log = _run(nvcc, Source(SOURCE_FILE, TEST_KERNEL), "trial", (), arch)
    if not cubin:
        said = " ".join(log.split())[:MAX_PROBLEM_CHARACTERS]
        needs = "It needs g++, and a GPU of compute capability 8.0 or more."
        raise TileCompilerError(f"nvcc {nvcc.version} fails on a test kernel for {arch}. {needs} It said: {said}")
    return nvcc


def _run(nvcc: Nvcc, source: Source, kernel: str, flags: Sequence[str], arch: str) -> tuple[bytes, str]:
    """Runs nvcc, and gives the cubin and the log. The cubin is empty if nvcc failed."""
    command = [str(nvcc.program), *OPTIONS, f"-arch={arch.rstrip('a')}", "-I.", *flags, MAIN_FILE, "-o", CUBIN_FILE]
    files = {
        SOURCE_FILE: source.text + "\n",
        MAIN_FILE: f"{MAIN}void* kernelkiln_kept[] = {{KERNELKILN_KEEP({kernel})}};\n",
        SIGNATURE_FILE: (INCLUDE_FOLDER / SIGNATURE_FILE).read_text(encoding="utf-8"),
    }
    try:
        with tempfile.TemporaryDirectory() as folder:
            for name, text in files.items():
                Path(folder, name).write_text(text, encoding="utf-8")
            done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
            log = done.stdout.decode(errors="replace").replace(f"{folder}/", "").strip()
            cubin = b"" if done.returncode else Path(folder, CUBIN_FILE).read_bytes()
    except OSError as error:
        raise TileCompilerError(str(error)) from None
    return cubin, log or f"nvcc ended with status {done.returncode}."


def _explain(log: str, kernel: str, nvcc: Nvcc) -> str:
    """Gives the compiler's log, less this machine's paths and the repeats of each error from MAIN_FILE."""
    log = re.sub(rf"{re.escape(str(nvcc.program.parent))}/\S*?include/", "", log)
    noise = rf"(?m) at line \d+ of {MAIN_FILE}$|^\d+ errors? detected in .*|^In file included from {MAIN_FILE}.*"
    log = re.sub(noise, "", log)
    log = re.sub(r"(?m)^(crt/cuda_tile.h.*: note .*)\n .*\n +\^$", r"\1", log.replace("cuda::tiles::__1::", ""))
    messages = [text.strip()[:MAX_MESSAGE_CHARACTERS] for text in log.split("\n\n") if text.strip()]
    relevant = [text for text in messages if not (text.startswith(MAIN_FILE) or "<error-type>" in text)]
    if any("error" in text for text in relevant) or relevant == messages:
        return "\n\n".join(relevant)
    first = next(text for text in messages if text not in relevant)
    return f"{_misnamed(kernel)}\n{re.sub(rf'^{MAIN_FILE}[^ ]*', 'the launched name:', first.splitlines()[0])}"


def _misnamed(kernel: str) -> str:
    return f"{kernel!r} must name one __tile_global__ function, with all its template arguments."
