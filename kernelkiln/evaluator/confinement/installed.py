"""The files that every worker may read: Python, its libraries, the toolchain and the GPU's devices.

No folder is taken whole because it is on a search path. PATH and sys.path often hold the home folder's scripts or a
checkout, and a Python environment keeps credentials in pip.conf and in its activation scripts.
"""

import os
import shutil
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil

from kernelkiln.evaluator.confinement.landlock import FileAccess

# Not all of /usr, since containers keep the user's project in /usr/src or /usr/share.
SYSTEM = (
    "/bin", "/sbin", "/lib*", "/usr/bin", "/usr/sbin", "/usr/lib*", "/usr/include", "/nix/store",
    "/usr/share/locale", "/usr/share/zoneinfo", "/usr/share/file", "/usr/share/misc", "/usr/share/nvidia*",
    "/usr/local/lib*", "/usr/local/include", "/usr/local/cuda*", "/usr/local/nvidia", "/usr/local/NVIDIA-*",
    "/opt/nvidia/nsight-*", "/run/nvidia/driver/usr/lib*",
    "/etc/ld.so.*", "/etc/localtime", "/etc/nsswitch.conf", "/etc/passwd", "/etc/os-release", "/etc/python3*",
    "/etc/magic", "/etc/mime.types", "/etc/ssl/openssl.cnf", "/etc/nvidia", "/etc/nvcc.profile",
    "/proc/cpuinfo", "/proc/meminfo", "/proc/stat", "/proc/version", "/proc/devices", "/proc/modules",
    "/proc/filesystems", "/proc/driver", "/proc/sys/vm", "/proc/sys/kernel",
    "/sys/devices", "/sys/bus", "/sys/class", "/sys/module", "/sys/fs/cgroup", "/sys/kernel/mm",
    "/dev/random", "/dev/urandom",
)  # fmt: skip
# The second is the GPU under WSL.
DEVICES = ("/dev/nvidia*", "/dev/dxg", "/dev/null", "/dev/zero")
TOOLS = ("cc", "c++", "gcc", "g++", "clang", "as", "ld", "ninja", "nvcc", "ptxas", "compute-sanitizer", "ncu")
TOOL_VARIABLES = ("CC", "CXX", "KERNELKILN_NVCC", "TRITON_PTXAS_PATH")
TOOLKIT_VARIABLES = ("CUDA_HOME", "CUDA_PATH", "CUDA_ROOT", "CONDA_PREFIX")
# The parts of an installation of Python, a compiler or the CUDA toolkit, beside its programs.
PARTS = (
    "lib", "lib64", "libexec", "include", "targets", "nvvm", "extras", "*-linux-gnu", "compute-sanitizer",
    "nsight-compute*", "pyvenv.cfg", "share/kernelkiln",
)  # fmt: skip


def installed_files(project: Path) -> FileAccess:
    """`project` is the folder that the user works in. Call it in a process that has imported torch."""
    private = (Path.home().resolve(), project)

    def public(paths: Iterable[Path]) -> list[Path]:
        return [path for path in _existing(paths) if not any(own.is_relative_to(path) for own in private)]

    system = _existing(_matching(SYSTEM))
    tools = _tools()
    named = (Path(os.environ[name]) for name in TOOLKIT_VARIABLES if name in os.environ)
    bins = [tool.parent for tool in tools if tool.parent.name == "bin"]
    prefixes = _existing([Path(sys.prefix), Path(sys.base_prefix), *named, *(folder.parent for folder in bins)])
    shared = public(prefix for prefix in prefixes if prefix != private[0] / ".local")
    readable = [
        *tools,
        *public(tool.parent for tool in tools if tool.name == "ncu"),
        *(part for prefix in prefixes for pattern in PARTS for part in prefix.glob(pattern) if prefix not in private),
        *(program for prefix in shared for program in _programs(prefix, system)),
        *(private[0] / ".local/share/kernelkiln", Path(sys.prefix, "pyvenv.cfg")),
        *library_folders(),
        *public(Path(entry) for entry in sys.path if any(Path(entry).glob("*.dist-info"))),
        *public(_on_path("CPATH")),
        *_shared_libraries(system),
    ]
    return FileAccess(
        readable=_outermost([*system, *_existing(readable)]),
        # The toolkit's ncu is a script that looks for the newest Nsight Compute beside it.
        listable=(*(prefix for prefix in shared if (prefix / "bin/ncu").exists()), Path("/opt/nvidia")),
    )


def devices() -> FileAccess:
    """As they are now. The driver makes some, such as /dev/nvidia-uvm, only when CUDA is first used after a boot."""
    return FileAccess(writable=tuple(_matching(DEVICES)))


def library_folders() -> list[Path]:
    """The standard library, and wherever pip installs by default."""
    own = (sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib", "include"))
    return _existing(map(Path, (*own, *site.getsitepackages(), site.getusersitepackages())))


def _tools() -> list[Path]:
    homes = (f"{os.environ[name]}/bin" for name in TOOLKIT_VARIABLES if name in os.environ)
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts"), *homes])
    names = [*TOOLS, *(word for name in TOOL_VARIABLES for word in os.environ.get(name, "").split())]
    return _existing(Path(found) for name in (sys.executable, *names) if (found := shutil.which(name, path=path)))


def _programs(prefix: Path, system: list[Path]) -> Iterator[Path]:
    if not any(prefix.joinpath("bin").resolve().is_relative_to(folder) for folder in system):
        yield from (entry for entry in prefix.glob("bin/[!.]*") if "activate" not in entry.name.lower())


def _shared_libraries(system: list[Path]) -> Iterator[Path]:
    """Those on the linkers' search paths, and beside any that is loaded. Not the other files of those folders."""
    loaded = (Path(found.path) for found in psutil.Process().memory_maps() if ".so" in found.path)
    folders = [*_on_path("LD_LIBRARY_PATH"), *_on_path("LIBRARY_PATH"), *(file.parent for file in loaded)]
    covered = [*system, *library_folders()]
    for folder in _existing(folders):
        if not any(folder.is_relative_to(whole) for whole in covered):
            yield from (file for pattern in ("*.so", "*.so.*", "*.a") for file in folder.glob(pattern))


def _matching(patterns: Iterable[str]) -> list[Path]:
    return [found for pattern in patterns for found in Path("/").glob(pattern.removeprefix("/"))]


def _on_path(variable: str) -> list[Path]:
    return [Path(entry) for entry in os.environ.get(variable, "").split(os.pathsep)]


def _existing(paths: Iterable[Path]) -> list[Path]:
    """Each once, with links followed."""
    return list(dict.fromkeys(path.resolve() for path in paths if path.is_absolute() and os.access(path, os.F_OK)))


def _outermost(paths: list[Path]) -> tuple[Path, ...]:
    among = set(paths)
    return tuple(path for path in dict.fromkeys(paths) if among.isdisjoint(path.parents))
