"""Lists the files that a worker may read: Python, its libraries, the toolchain, the GPU's devices and a task's imports.

No folder is allowed whole because it is on a search path. PATH and sys.path often hold the home folder's scripts or a
checkout with secrets in it, and a Python environment keeps credentials in pip.conf and in its activation scripts. So of
a checkout, as after `pip install -e`, a worker may read only the code of the modules that its task imports. It cannot
list the checkout either, so it finds them through links in a folder of its own.
"""

import contextlib
import functools
import importlib.util
import os
import re
import shutil
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil

from kernelkiln.evaluator.confinement.landlock import FileAccess
from kernelkiln.records import Record

# /usr is not allowed whole, since containers keep the user's project in /usr/src or /usr/share.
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
# /dev/dxg is the GPU under WSL.
DEVICES = ("/dev/nvidia*", "/dev/dxg", "/dev/null", "/dev/zero")
TOOLS = ("cc", "c++", "gcc", "g++", "clang", "as", "ld", "ninja", "nvcc", "ptxas", "compute-sanitizer", "ncu")
TOOL_VARIABLES = ("CC", "CXX", "KERNELKILN_NVCC", "TRITON_PTXAS_PATH")
TOOLKIT_VARIABLES = ("CUDA_HOME", "CUDA_PATH", "CUDA_ROOT", "CONDA_PREFIX")
# The parts of an installation of Python, a compiler or the CUDA toolkit, beside its programs.
PARTS = (
    "lib", "lib64", "libexec", "include", "targets", "nvvm", "extras", "*-linux-gnu", "compute-sanitizer",
    "nsight-compute*", "pyvenv.cfg", "share/kernelkiln",
)  # fmt: skip
# These packages may be read whole, since they carry headers and programs.
HARNESS = ("kernelkiln", "torch", "triton")
IMPORT = re.compile(r"(?:^|[:;])[ \t]*(?:from[ \t]+(\w+)[\w.]*[ \t]+import\b|import[ \t]+([\w., \t]+))", re.MULTILINE)
CODE = re.compile(r"[^.].*\.(py|so(\.\d+)*)")


def installed_files(project: Path) -> FileAccess:
    """Lists what every worker may read, leaving out the user's `project` folder. Import torch before calling it."""
    private = (Path.home().resolve(), project)

    def public(paths: Iterable[Path]) -> list[Path]:
        return [path for path in _existing(paths) if not any(folder.is_relative_to(path) for folder in private)]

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
    """Lists the devices that exist now. The driver makes some, such as /dev/nvidia-uvm, only on CUDA's first use."""
    return FileAccess(writable=tuple(_matching(DEVICES)))


def library_folders() -> list[Path]:
    """Returns the standard library's folders, and those where pip installs by default."""
    standard = (sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib", "include"))
    return _existing(map(Path, (*standard, *site.getsitepackages(), site.getusersitepackages())))


def _tools() -> list[Path]:
    homes = (f"{os.environ[name]}/bin" for name in TOOLKIT_VARIABLES if name in os.environ)
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts"), *homes])
    names = [*TOOLS, *(word for name in TOOL_VARIABLES for word in os.environ.get(name, "").split())]
    return _existing(Path(found) for name in (sys.executable, *names) if (found := shutil.which(name, path=path)))


def _programs(prefix: Path, system: list[Path]) -> Iterator[Path]:
    if not any(prefix.joinpath("bin").resolve().is_relative_to(folder) for folder in system):
        yield from (entry for entry in prefix.glob("bin/[!.]*") if "activate" not in entry.name.lower())


def _shared_libraries(system: list[Path]) -> Iterator[Path]:
    """Yields the libraries, and no other files, on the linkers' search paths and beside any loaded library."""
    loaded = (Path(found.path) for found in psutil.Process().memory_maps() if ".so" in found.path)
    folders = [*_on_path("LD_LIBRARY_PATH"), *_on_path("LIBRARY_PATH"), *(file.parent for file in loaded)]
    covered = [*system, *library_folders()]
    for folder in _existing(folders):
        if not any(folder.is_relative_to(parent) for parent in covered):
            yield from (file for pattern in ("*.so", "*.so.*", "*.a") for file in folder.glob(pattern))


def _matching(patterns: Iterable[str]) -> list[Path]:
    return [found for pattern in patterns for found in Path("/").glob(pattern.removeprefix("/"))]


def _on_path(variable: str) -> list[Path]:
    return [Path(entry) for entry in os.environ.get(variable, "").split(os.pathsep)]


def _existing(paths: Iterable[Path]) -> list[Path]:
    """Returns the paths that exist, each once, with links resolved."""
    return list(dict.fromkeys(path.resolve() for path in paths if path.is_absolute() and os.access(path, os.F_OK)))


def _outermost(paths: list[Path]) -> tuple[Path, ...]:
    among = set(paths)
    return tuple(path for path in dict.fromkeys(paths) if among.isdisjoint(path.parents))


class TaskModules(Record):
    locations: tuple[Path, ...]
    """Each module's file or folder."""
    access: FileAccess
    task_folder: str | None = None
    """The name of the folder that holds the task's own files, if it has any."""


@functools.lru_cache
def modules_for(source: str, neighbours: tuple[str, ...] = ()) -> TaskModules:
    """Finds the modules outside Python's own folders that the judge and a task import, directly or in turn."""
    whole_folders = [location for name in HARNESS if (location := _locate(name))]
    seen, pending = {*HARNESS, *neighbours}, list(imported_names(source))
    locations: list[Path] = []
    code: list[Path] = []
    while pending:
        if (name := pending.pop()) not in seen and (location := _locate(name)):
            locations.append(location)
            code += (files := list(_code_files(location)))
            pending += _imported_by(file for file in files if file.suffix == ".py")
        seen.add(name)
    access = FileAccess(readable=(*whole_folders, *code), listable=tuple(locations))
    return TaskModules(locations=(*whole_folders, *locations), access=access)


def imported_names(source: str) -> Iterator[str]:
    """Yields the top-level modules that a source imports. It uses a pattern, as parsing a large package is slow."""
    for found in IMPORT.finditer(source):
        yield from (name[0] for part in (found[1] or found[2]).split(",") if (name := re.findall(r"\w+", part)))


def link_modules(modules: TaskModules, folder: Path) -> None:
    folder.mkdir()
    for location in modules.locations:
        with contextlib.suppress(FileExistsError):
            (folder / location.name).symlink_to(location)


def _locate(name: str) -> Path | None:
    """Returns a module's file or folder. None if it is missing, built in, or readable by every worker anyway."""
    with contextlib.suppress(ValueError, ImportError):
        if name != "__main__" and (spec := importlib.util.find_spec(name)):
            found = next(iter(spec.submodule_search_locations or ()), spec.origin if spec.has_location else None)
            if found and not any(Path(found).resolve().is_relative_to(folder) for folder in library_folders()):
                return Path(found).absolute()
    return None


def _code_files(location: Path) -> Iterator[Path]:
    if location.is_file():
        yield location
    for folder, inner, names in os.walk(location):
        inner[:] = filter(str.isidentifier, inner)
        yield from (Path(folder, name) for name in names if CODE.fullmatch(name))


def _imported_by(files: Iterable[Path]) -> set[str]:
    names: set[str] = set()
    for file in files:
        with contextlib.suppress(OSError):
            names.update(imported_names(file.read_text(encoding="utf-8", errors="replace")))
    return names
