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
from kernelkiln.evaluator.emulation.translation import STAND_INS, translate, what_is_lacking
from kernelkiln.runtime import DeviceFacts
from kernelkiln.runtime.launch import Dims
from kernelkiln.runtime.signature import decode_parameter
from kernelkiln.runtime.sources import Source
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
SHARED_SYMBOL = re.compile(r"^ *\d+: (\w+) +(\w+) TLS +\w+ +\w+ +\w+ (.+)$", re.MULTILINE)
# What g++ keeps beside a variable that has a constructor.
GUARDS = ("guard variable", "__tls_guard")
# As in machine.h. A GPU allows 32 KB of arguments.
MAX_ARGUMENTS = 256


class NotEmulated(Exception):
    """The emulator cannot do this. The message is a noun phrase."""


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
    DOUBT = enum.auto()
    BEYOND = enum.auto()
    OUT_OF_WORK = enum.auto()


@dataclass(frozen=True)
class Region:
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
        ("harsh", ctypes.c_bool),
        ("shared_byte", ctypes.c_ubyte),
        ("steps", ctypes.c_int64),
    ]


class Report(ctypes.Structure):
    _fields_ = [
        ("why", _Int),
        ("words", ctypes.c_char_p),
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
        _run(COMPILER, *COMMON_FLAGS, *KERNEL_FLAGS, *defines, *includes, "-c", text, "-o", built, source=source.text)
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
            raise NotEmulated(f"more than {MAX_ARGUMENTS} arguments")
        self._static_shared = self._find_shared()

    def shared_regions(self, dynamic_bytes: int) -> list[Region]:
        start = self._library.kiln_dynamic_shared()
        dynamic = Region("dynamic shared memory", range(start, start + dynamic_bytes), shared=True)
        return [*self._static_shared, dynamic]

    def run(
        self,
        grid: Dims,
        block: Dims,
        arguments: Sequence[bytes],
        regions: Sequence[Region],
        harsh: bool,
        shared_byte: int,
        steps: int,
    ) -> tuple[Report, Report, int]:
        """Gives why it stopped, what it doubted on the way, and the steps that are left.

        A `harsh` run takes blocks and threads in reverse, and gives NaN for a shuffle from an absent lane.
        Each block's shared memory starts filled with `shared_byte`.
        """
        request = _CLaunch(
            _Dims(*grid),
            _Dims(*block),
            (_CRegion * len(regions))(
                *(_CRegion(found.span.start, len(found.span), found.shared) for found in regions)
            ),
            len(regions),
            len(arguments),
            (ctypes.c_char_p * len(arguments))(*arguments),
            (_Size * len(arguments))(*map(len, arguments)),
            harsh,
            shared_byte,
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
        variables = [(name, int(offset, 16), int(size, 0)) for offset, size, name in symbols]
        base = self._library.kiln_shared_anchor() - next(at for name, at, _ in variables if "kiln_anchor" in name)
        return [
            Region(
                f"the shared variable {name.rpartition('::')[2]}",
                range(base + offset, base + offset + size),
                shared=not name.startswith(GUARDS),
            )
            for name, offset, size in variables
            if size and "kiln_anchor" not in name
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


def _run(*command: str | Path, source: str = "") -> str:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=os.environ | {"LC_ALL": "C"})
    if done.returncode:
        raise NotEmulated(what_is_lacking(done.stderr, source))
    return done.stdout
