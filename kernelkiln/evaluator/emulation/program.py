"""Translates one kernel of a CUDA source for the host compiler, builds it into a library, and runs its grids."""

import ctypes
import enum
import functools
import itertools
import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from kernelkiln.evaluator.emulation.interface import COMPILER
from kernelkiln.runtime import DeviceFacts
from kernelkiln.runtime.headers import LIBCUDACXX
from kernelkiln.runtime.launch import Launch
from kernelkiln.runtime.signature import decode_parameter
from kernelkiln.runtime.sources import Source
from kernelkiln.runtime.toolchain import INCLUDE_FOLDER

HERE = Path(__file__).parent
COMMON_FLAGS = ("-std=gnu++20", "-fPIC", "-fvisibility=hidden", "-fno-exceptions", "-fcf-protection=none", "-w")
KERNEL_FLAGS = (
    *("-O1", "-g1", "-fwhole-program", "-fwrapv", "-fno-strict-aliasing", "-fno-threadsafe-statics"),
    *("-fpermissive", "-Wno-narrowing", "-fsigned-char", "-ffp-contract=off", "-U_FORTIFY_SOURCE"),
    # These optimisations load shared variables earlier than the source does, which would look like a race.
    *("-fno-tree-loop-im", "-fno-hoist-adjacent-loads", "-fno-tree-ch"),
    "-fsanitize=thread,alignment,shift-exponent,float-cast-overflow,integer-divide-by-zero,return",
    *("--param=tsan-distinguish-volatile=1", "--param=tsan-instrument-func-entry-exit=0"),
    "-fsanitize-coverage=trace-pc",
)
SHARED_SYMBOL = re.compile(r"^ *\d+: (\w+) +(\w+) TLS +\w+ +\w+ +\w+ (.+)$", re.MULTILINE)
# g++ keeps these symbols beside a variable that has a constructor.
GUARDS = ("guard variable", "__tls_guard")
# This is kMaxArguments in machine.h. A GPU allows 32 KB of arguments.
MAX_ARGUMENTS = 256
UNSUPPORTED_HEADERS = {
    "mma.h": "tensor cores",
    "cooperative_groups.h": "cooperative groups",
    "cooperative_groups/reduce.h": "cooperative groups",
    "cuda_pipeline.h": "asynchronous copies",
    "cuda_fp8.h": "float8",
}
# device.h declares all that the empty stubs would. Unsupported headers exist for sources that never use them.
STUB_HEADERS = {
    **dict.fromkeys(("cuda_fp16.h", "cuda_bf16.h"), "#include <halves.h>\n"),
    **dict.fromkeys(("cuda.h", "cuda_runtime.h", "cuda_runtime_api.h", "device_launch_parameters.h"), ""),
    **dict.fromkeys(("vector_types.h", "vector_functions.h", "assert.h", "cassert"), ""),
    **dict.fromkeys(UNSUPPORTED_HEADERS, "namespace nvcuda::wmma {}\nnamespace cooperative_groups {}\n"),
    **{
        f"cuda/std/{name}": f"#include <{name}>\nnamespace cuda {{ namespace std = ::std; }}\n"
        for name in (*LIBCUDACXX, "algorithm")
    },
}
UNSUPPORTED_NAMES = {
    "kernelkiln_shared.h": "the device library",
    "cub/": "CUB",
    "CUtensorMap": "TMA",
    "__cluster": "clusters",
}
MAX_PROBLEM_CHARACTERS = 160

COMMENT_OR_STRING = re.compile(r'//.*|/\*[\s\S]*?\*/|("(?:\\.|[^"\\\n])*")')
INLINE_PTX = re.compile(r"\b(?:asm|__asm__)\s*(?:volatile|__volatile__)?\s*\(")
DYNAMIC_SHARED = re.compile(r"\b(?:extern\b([^;{}#]*?)__shared__|__shared__\s+extern\b)([^;=]*?\[\s*\][^;]*);")
ALIGNMENT = r"\b(?:__align__|alignas)\s*\((?:[^()]|\([^()]*\))*\)"
# A source's own typedefs of these names are removed: NVRTC and g++ use different types of the same width.
OWN_TYPEDEF = re.compile(r"\btypedef[\w \t]+\b(?:u?int(?:8|16|32|64|ptr)_t|size_t)[ \t]*;")


class NotEmulated(Exception):
    """The emulator lacks a feature. The message names it, as a noun phrase."""


class StopCode(enum.IntEnum):
    FINISHED = 0
    OUT_OF_BOUNDS = enum.auto()
    MISALIGNED = enum.auto()
    RACE = enum.auto()
    DIVERGENT_BARRIER = enum.auto()
    DEADLOCK = enum.auto()
    TRAP = enum.auto()
    SKIPPED_BARRIER = enum.auto()
    GLOBAL_RACE = enum.auto()
    UNDEFINED = enum.auto()
    UNSUPPORTED = enum.auto()
    OUT_OF_STEPS = enum.auto()


@dataclass(frozen=True)
class MemoryRegion:
    """Memory that a kernel may touch."""

    name: str
    span: range
    shared: bool = False


_Dims, _Address, _Int, _Size = ctypes.c_uint * 3, ctypes.c_size_t, ctypes.c_int, ctypes.c_size_t


class _CRegion(ctypes.Structure):
    _fields_ = [("begin", _Address), ("size", _Size), ("shared", ctypes.c_bool)]


class _CLaunch(ctypes.Structure):
    _fields_ = [
        ("grid", _Dims),
        ("block", _Dims),
        ("regions", ctypes.POINTER(_CRegion)),
        ("region_count", _Int),
        ("argument_count", _Int),
        ("argument_values", ctypes.POINTER(ctypes.c_char_p)),
        ("argument_sizes", ctypes.POINTER(_Size)),
        ("reverse", ctypes.c_bool),
        ("shared_byte", ctypes.c_ubyte),
        ("steps", ctypes.c_int64),
    ]


class Report(ctypes.Structure):
    _fields_ = [
        ("why", _Int),
        ("text", ctypes.c_char_p),
        ("place", _Address),
        ("other_place", _Address),
        ("address", _Address),
        ("size", _Size),
        ("writes", ctypes.c_bool),
        ("line", _Int),
        ("other_line", _Int),
        ("thread", _Int),
        ("other_thread", _Int),
        ("block", _Dims),
    ]


class HostProgram:
    """One kernel, built for the CPU and loaded. Raises NotEmulated for a source that g++ cannot build."""

    def __init__(self, source: Source, kernel: str, facts: DeviceFacts) -> None:
        machine, stubs = _start_machine_build(), _stub_folder()
        self._name, folder = source.name, Path(tempfile.mkdtemp(dir=Path.cwd()))
        self._file, text, built = folder / "kernel.so", folder / "kernel.cpp", folder / "kernel.o"
        parts = ("#include <device.h>", f'#line 1 "{source.name}"', translate(source.text), "#include <entry.h>")
        text.write_text("\n".join(parts), encoding="utf-8")
        defines = [f"-D__CUDA_ARCH__={'{}{}0'.format(*facts.capability)}", f"-DKILN_KERNEL={kernel}"]
        defines += [flag for flag in source.flags if re.match(r"-[DU]\w", flag)]
        includes = [f"-I{found}" for found in (stubs, HERE / "include", INCLUDE_FOLDER)]
        _run(COMPILER, *COMMON_FLAGS, *KERNEL_FLAGS, *defines, *includes, "-c", text, "-o", built, source=source.text)
        machine.wait()
        _run(COMPILER, "-shared", "-Wl,-z,defs,-Bsymbolic", built, stubs / "machine.o", "-o", self._file)
        self.load()

    def load(self) -> None:
        """Loads a new copy of the library, in which the source's global variables have their initial values."""
        self._file = Path(shutil.copy(self._file, tempfile.mkdtemp(dir=Path.cwd())))
        self._library = ctypes.CDLL(str(self._file))
        self._library.kiln_signature.restype = ctypes.POINTER(ctypes.c_ulonglong)
        self._library.kiln_shared_anchor.restype = self._library.kiln_dynamic_shared.restype = _Address
        self.parameters = tuple(map(decode_parameter, itertools.takewhile(bool, self._library.kiln_signature())))
        if len(self.parameters) > MAX_ARGUMENTS:
            raise NotEmulated(f"more than {MAX_ARGUMENTS} arguments")
        self._static_shared = self._find_shared()

    def shared_regions(self, dynamic_bytes: int) -> list[MemoryRegion]:
        start = self._library.kiln_dynamic_shared()
        dynamic = MemoryRegion("dynamic shared memory", range(start, start + dynamic_bytes), shared=True)
        return [*self._static_shared, dynamic]

    def run(
        self,
        launch: Launch,
        arguments: list[bytes],
        regions: list[MemoryRegion],
        reverse: bool,
        shared_byte: int,
        steps: int,
    ) -> tuple[Report, Report, int]:
        """Runs a grid. Returns why it stopped, any undefined behaviour on the way, and the steps that are left.

        A `reverse` run takes blocks and threads in reverse order, and gives NaN for a shuffle from an absent lane. Each
        block's shared memory starts filled with `shared_byte`.
        """
        request = _CLaunch(
            _Dims(*launch.grid),
            _Dims(*launch.block),
            (_CRegion * len(regions))(*(_CRegion(one.span.start, len(one.span), one.shared) for one in regions)),
            len(regions),
            len(arguments),
            (ctypes.c_char_p * len(arguments))(*arguments),
            (_Size * len(arguments))(*map(len, arguments)),
            reverse,
            shared_byte,
            steps,
        )
        report, warning = Report(), Report()
        self._library.kiln_launch(*map(ctypes.byref, (request, report, warning)))
        return report, warning, request.steps

    def line_of(self, return_address: int) -> int | None:
        """Returns the innermost line of the kernel's own source at a return address."""
        maps = Path("/proc/self/maps").read_text(errors="replace").splitlines()
        base = next(int(line.partition("-")[0], 16) for line in maps if line.endswith(str(self._file)))
        frames = _run("addr2line", "--inlines", "--exe", self._file, hex(return_address - base - 1))
        found = re.search(rf"(?:^|/){re.escape(self._name)}:(\d+)", frames, re.MULTILINE)
        return int(found[1]) if found else None

    def _find_shared(self) -> list[MemoryRegion]:
        symbols = SHARED_SYMBOL.findall(_run("readelf", "--syms", "--wide", "--demangle", self._file))
        variables = [(name, int(offset, 16), int(size, 0)) for offset, size, name in symbols]
        base = self._library.kiln_shared_anchor() - next(at for name, at, _ in variables if "kiln_anchor" in name)
        return [
            MemoryRegion(
                f"the shared variable {name.rpartition('::')[2]}",
                range(base + offset, base + offset + size),
                shared=not name.startswith(GUARDS),
            )
            for name, offset, size in variables
            if size and "kiln_anchor" not in name
        ]


@functools.cache
def _stub_folder() -> Path:
    folder = Path(tempfile.mkdtemp(dir=Path.cwd()))
    for name, text in STUB_HEADERS.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    return folder


@functools.cache
def _start_machine_build() -> "subprocess.Popen[bytes]":
    arguments = ("-O2", "-c", HERE / "machine.cpp", "-o", _stub_folder() / "machine.o")
    return subprocess.Popen([COMPILER, *COMMON_FLAGS, *arguments])


def _run(*command: str | Path, source: str = "") -> str:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=os.environ | {"LC_ALL": "C"})
    if done.returncode:
        raise NotEmulated(unsupported_feature(done.stderr, source))
    return done.stdout


def translate(text: str) -> str:
    """Rewrites what no macro can: dynamic shared arrays, inline PTX and typedefs. Lines keep their numbers."""

    def lines_of(found: re.Match[str]) -> str:
        return "\n" * found[0].count("\n")

    def as_pointers(found: re.Match[str]) -> str:
        declared = re.sub(ALIGNMENT, "", f"{found[1] or ''} {found[2]}")
        pointers = re.sub(r"(\w+)\s*\[\s*\]((?:\s*\[[^]]+\])*)", r"(*const \1)\2 = kiln::DynamicShared()", declared)
        return f"static {' '.join(pointers.split())};{lines_of(found)}"

    text = COMMENT_OR_STRING.sub(lambda found: found[1] or f" {lines_of(found)}", text)
    text = INLINE_PTX.sub(lambda found: f"KILN_PTX({lines_of(found)}", OWN_TYPEDEF.sub("", text))
    text = DYNAMIC_SHARED.sub(as_pointers, text)
    return re.sub(rf"(__shared__\s+){ALIGNMENT}", r"\1", text)  # __shared__ is already aligned for anything


def has_early_return(text: str) -> bool:
    return bool(re.search(r"\breturn\s*;", text))


def unsupported_feature(log: str, text: str) -> str:
    """Names, from g++'s error log, the feature of the source that the emulator lacks."""
    first = next((line for line in log.splitlines() if re.search("error|undefined reference", line)), log)
    features = [name for marker, name in UNSUPPORTED_NAMES.items() if marker in first]
    features += [name for header, name in UNSUPPORTED_HEADERS.items() if re.search(rf'[<"]{header}[>"]', text)]
    if features:
        return features[0]
    location = re.search(r"([^/\s]+\.cu):(\d+)", first)
    where = f" ({location[1]}, line {location[2]})" if location else ""
    if name := re.search(r"'(\w+)' (?:was not declared|does not name|has not been)|(\S+): No such file", first):
        return f"{name[1] or name[2]}{where}"
    return f'code of which g++ says "{first.rpartition("error: ")[2][:MAX_PROBLEM_CHARACTERS]}"{where}'
