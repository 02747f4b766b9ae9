"""Builds one kernel of a CUDA source into a library for this CPU, and runs grids of it."""

import ctypes
import enum
import functools
import itertools
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelkiln.evaluator.emulation.findings import COMPILER
from kernelkiln.runtime import DeviceFacts
from kernelkiln.runtime.compiler import Source
from kernelkiln.runtime.headers import LIBCUDACXX
from kernelkiln.runtime.launch import Dims
from kernelkiln.runtime.signature import decode_parameter
from kernelkiln.runtime.toolchain import SHIMS

HERE = Path(__file__).parent
COMMON_FLAGS = ("-std=gnu++20", "-fPIC", "-fvisibility=hidden", "-fno-exceptions", "-fcf-protection=none", "-w")
KERNEL_FLAGS = (
    *("-O1", "-g1", "-fwhole-program", "-fwrapv", "-fno-strict-aliasing", "-fno-threadsafe-statics"),
    *("-fpermissive", "-Wno-narrowing", "-fsigned-char", "-ffp-contract=off", "-U_FORTIFY_SOURCE"),
    # These load from shared variables ahead of the source, which would look like a race.
    *("-fno-tree-loop-im", "-fno-hoist-adjacent-loads", "-fno-tree-ch"),
    "-fsanitize=thread,alignment,shift-exponent,float-cast-overflow,integer-divide-by-zero,return",
    *("--param=tsan-distinguish-volatile=1", "--param=tsan-instrument-func-entry-exit=0"),
    "-fsanitize-coverage=trace-pc",
)
# device.h has declared all that the empty ones would.
STAND_INS = {
    **dict.fromkeys(("cuda_fp16.h", "cuda_bf16.h"), "#include <halves.h>\n"),
    **dict.fromkeys(("cuda.h", "cuda_runtime.h", "cuda_runtime_api.h", "device_launch_parameters.h"), ""),
    **dict.fromkeys(("vector_types.h", "vector_functions.h", "assert.h", "cassert"), ""),
    **{f"cuda/std/{name}": f"#include <{name}>\nnamespace cuda {{ namespace std = ::std; }}\n" for name in LIBCUDACXX},
    "math_constants.h": "#define CUDART_INF_F INFINITY\n#define CUDART_NAN_F NAN\n#define CUDART_PI_F float(M_PI)\n",
}
FEATURES = {
    "mma": "tensor cores",
    "cooperative_groups": "cooperative groups",
    "cub/": "CUB",
    "cuda_fp8": "float8",
    "CUtensorMap": "TMA",
    "__cluster": "clusters",
}
INLINE_PTX = re.compile(r"\b(?:asm|__asm__)\s*(?:volatile|__volatile__)?\s*\(")
DYNAMIC_SHARED = re.compile(r"(?:extern([^;{}]*?)__shared__|__shared__\s+extern)([^;=]*?)(\w+)\s*\[\s*\]([^;]*);")
SHARED_SYMBOL = re.compile(r"^ *\d+: (\w+) +(\w+) TLS +\w+ +\w+ +\w+ (.+)$", re.MULTILINE)
# As in machine.h. A GPU allows 32 KB of arguments.
MAX_ARGUMENTS = 256
MAX_PROBLEM_CHARACTERS = 160


class Beyond(Exception):
    """The emulator cannot do this. The message is a noun phrase."""


class Stop(enum.IntEnum):
    FINISHED = 0
    OUT_OF_BOUNDS = enum.auto()
    MISALIGNED = enum.auto()
    RACE = enum.auto()
    DIVERGENT_BARRIER = enum.auto()
    DEADLOCK = enum.auto()
    TRAP = enum.auto()
    DOUBT = enum.auto()
    BEYOND = enum.auto()
    OUT_OF_WORK = enum.auto()


@dataclass(frozen=True)
class Region:
    """Memory that a kernel may touch."""

    name: str
    span: range
    shared: bool = False


def _fields(**types: type) -> list[tuple[str, type]]:
    return list(types.items())


_Dims, _Address, _Int, _Size = ctypes.c_uint * 3, ctypes.c_size_t, ctypes.c_int, ctypes.c_size_t


class _Region(ctypes.Structure):
    _fields_ = _fields(begin=_Address, size=_Size, shared=ctypes.c_bool)


class _Request(ctypes.Structure):
    _fields_ = _fields(
        **dict.fromkeys(("grid", "block"), _Dims),
        regions=ctypes.POINTER(_Region),
        **dict.fromkeys(("region_count", "argument_count"), _Int),
        argument_values=ctypes.POINTER(ctypes.c_char_p),
        argument_sizes=ctypes.POINTER(_Size),
        harsh=ctypes.c_bool,
        steps=ctypes.c_int64,
    )


class Report(ctypes.Structure):
    _fields_ = _fields(
        why=_Int,
        words=ctypes.c_char_p,
        **dict.fromkeys(("place", "other_place", "address", "size"), _Address),
        writes=ctypes.c_bool,
        **dict.fromkeys(("line", "other_line", "thread", "other_thread"), _Int),
        block=_Dims,
    )


def translate(text: str) -> str:
    """Rewrites the two things that no macro can. Lines keep their numbers."""

    def as_pointer(found: re.Match[str]) -> str:
        before, kind, name, sides = (part or "" for part in found.groups())
        lost_lines = "\n" * (found[0].count("\n") - "".join((before, kind, sides)).count("\n"))
        kind = re.sub(r"\b(__align__|alignas)\s*\((?:[^()]|\([^()]*\))*\)", "", before + kind)
        return f"static {kind} (*const {name}){sides} = kiln::DynamicShared();{lost_lines}"

    text = INLINE_PTX.sub(lambda found: "KILN_PTX(" + "\n" * found[0].count("\n"), text)
    return DYNAMIC_SHARED.sub(as_pointer, text)


class Program:
    """Raises Beyond for a source that the host compiler cannot build."""

    def __init__(self, source: Source, kernel: str, facts: DeviceFacts) -> None:
        machine, stand_ins = _start_building_the_machine(), _stand_ins()
        self._name, folder = source.name, Path(tempfile.mkdtemp(dir=Path.cwd()))
        self._file, text, built = folder / "kernel.so", folder / "kernel.cpp", folder / "kernel.o"
        parts = ("#include <device.h>", f'#line 1 "{source.name}"', translate(source.text), "#include <entry.h>")
        text.write_text("\n".join(parts), encoding="utf-8")
        defines = [f"-D__CUDA_ARCH__={'{}{}0'.format(*facts.capability)}", f"-DKILN_KERNEL={kernel}"]
        defines += [flag for flag in source.flags if re.match(r"-[DU]\w", flag)]
        includes = [f"-I{found}" for found in (stand_ins, HERE / "include", SHIMS)]
        _run(COMPILER, *COMMON_FLAGS, *KERNEL_FLAGS, *defines, *includes, "-c", text, "-o", built)
        machine.wait()
        _run(COMPILER, "-shared", "-Wl,-z,defs,-Bsymbolic", built, stand_ins / "machine.o", "-o", self._file)

        self.load()

    def load(self) -> None:
        """A new copy, in which the source's global variables have their initial values."""
        self._file = Path(shutil.copy(self._file, tempfile.mkdtemp(dir=Path.cwd())))
        self._library = ctypes.CDLL(str(self._file))
        self._library.kiln_signature.restype = ctypes.POINTER(ctypes.c_ulonglong)
        self._library.kiln_shared_anchor.restype = self._library.kiln_dynamic_shared.restype = _Address
        self.parameters = tuple(map(decode_parameter, itertools.takewhile(bool, self._library.kiln_signature())))
        if len(self.parameters) > MAX_ARGUMENTS:
            raise Beyond(f"more than {MAX_ARGUMENTS} arguments")
        self._static_shared = self._find_shared()

    def shared_regions(self, dynamic_bytes: int) -> list[Region]:
        start = self._library.kiln_dynamic_shared()
        dynamic = Region("dynamic shared memory", range(start, start + dynamic_bytes), shared=True)
        return [*self._static_shared, dynamic]

    def run(
        self, grid: Dims, block: Dims, arguments: Sequence[bytes], regions: Sequence[Region], harsh: bool, steps: int
    ) -> tuple[Report, Report, int]:
        """Gives why it stopped, what it doubted on the way, and the steps that are left.

        A `harsh` run takes blocks and threads in reverse, and makes undefined values NaN rather than zero.
        """
        request = _Request(
            _Dims(*grid),
            _Dims(*block),
            (_Region * len(regions))(*(_Region(found.span.start, len(found.span), found.shared) for found in regions)),
            len(regions),
            len(arguments),
            (ctypes.c_char_p * len(arguments))(*arguments),
            (_Size * len(arguments))(*map(len, arguments)),
            harsh,
            steps,
        )
        report, doubt = Report(), Report()
        self._library.kiln_launch(*map(ctypes.byref, (request, report, doubt)))
        return report, doubt, request.steps

    def line_of(self, return_address: int) -> int | None:
        """The innermost line of the kernel's own source."""
        maps = Path("/proc/self/maps").read_text(errors="replace").splitlines()
        base = next(int(line.partition("-")[0], 16) for line in maps if line.endswith(str(self._file)))
        frames = _run("addr2line", "--inlines", "--exe", self._file, hex(return_address - base - 1))
        found = re.search(rf"(?:^|/){re.escape(self._name)}:(\d+)", frames, re.MULTILINE)
        return int(found[1]) if found else None

    def _find_shared(self) -> list[Region]:
        symbols = SHARED_SYMBOL.findall(_run("readelf", "--syms", "--wide", "--demangle", self._file))
        variables = [(name.rpartition("::")[2], int(offset, 16), int(size, 0)) for offset, size, name in symbols]
        base = self._library.kiln_shared_anchor() - next(at for name, at, _ in variables if name == "kiln_anchor")
        return [
            Region(f"the shared variable {name}", range(base + offset, base + offset + size), shared=True)
            for name, offset, size in variables
            if size and name != "kiln_anchor"
        ]


@functools.cache
def _stand_ins() -> Path:
    folder = Path(tempfile.mkdtemp(dir=Path.cwd()))
    for name, text in STAND_INS.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    return folder


@functools.cache
def _start_building_the_machine() -> "subprocess.Popen[bytes]":
    arguments = ("-O2", "-c", HERE / "machine.cpp", "-o", _stand_ins() / "machine.o")
    return subprocess.Popen([COMPILER, *COMMON_FLAGS, *arguments])


def _run(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=os.environ | {"LC_ALL": "C"})
    if done.returncode:
        raise Beyond(_what_is_lacking(done.stderr))
    return done.stdout


def _what_is_lacking(log: str) -> str:
    first = next((line for line in log.splitlines() if re.search("error|undefined reference", line)), log)
    if feature := next((name for sign, name in FEATURES.items() if sign in first), None):
        return feature
    place = re.search(r"([^/\s]+\.cu):(\d+)", first)
    where = f" ({place[1]}, line {place[2]})" if place else ""
    if name := re.search(r"'(\w+)' (?:was not declared|does not name|has not been)|(\S+): No such file", first):
        return f"{name[1] or name[2]}{where}"
    return f'code of which g++ says "{first.rpartition("error: ")[2][:MAX_PROBLEM_CHARACTERS]}"{where}'
