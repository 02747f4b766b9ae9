"""Reads kernels, and lists of task and kernel pairs."""

from pathlib import Path

from kernelkiln.errors import InputError
from kernelkiln.records import CUDA_FILE, LAUNCHER_FILE, Kernel, Seed
from kernelkiln.tasks.text import FENCE_LINE, read_code, read_text, resolve_path

NATIVE_FILES = (CUDA_FILE, LAUNCHER_FILE)
FILE_SUFFIXES = (".py", ".cu")
FORMS = f"a folder with {CUDA_FILE} and {LAUNCHER_FILE}, a .py file with ModelNew, or a .cu file with PYBIND11_MODULE"


def read_kernel(path: Path) -> Kernel:
    """Reads a kernel in any of the `FORMS`. Either file of a kernel's folder stands for that folder."""
    if not path.exists():
        raise InputError(f"There is no kernel at {path}.")
    if folder := _native_folder(path):
        return Kernel(files={name: read_code(folder / name) for name in NATIVE_FILES})
    if path.is_file() and path.suffix.lower() == ".py":
        return Kernel(form="module", files={LAUNCHER_FILE: read_code(path)})
    if path.is_file() and path.suffix.lower() == ".cu" and "PYBIND11_MODULE" in (text := read_code(path)):
        return Kernel(form="pybind", files={CUDA_FILE: text})
    raise InputError(f"{path} is not a kernel. Give {FORMS}.")


def read_seed(path: Path) -> Seed:
    folder = _native_folder(path)
    return Seed(kernel=read_kernel(path), name=folder.resolve().name if folder else path.stem)


def _native_folder(path: Path) -> Path | None:
    folder = path.parent if path.name in NATIVE_FILES else path
    return folder if all((folder / name).is_file() for name in NATIVE_FILES) else None


def read_pairs(path: Path) -> list[tuple[Path, Path]]:
    """Reads lines of TASK<tab>KERNEL. A header may name those two columns, in either order."""
    pairs: list[tuple[Path, Path]] = []
    columns = ["task", "kernel"]
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        cells = [cell.strip().strip('"') for cell in line.split("\t") if cell.strip()]
        if not cells or cells[0].startswith("#") or FENCE_LINE.fullmatch(line):
            continue
        if len(cells) != 2:
            raise InputError(f"{path}, line {number}: expected TASK<tab>KERNEL, found {line[:80]!r}.")
        if not pairs and {cell.lower() for cell in cells} == set(columns):
            columns = [cell.lower() for cell in cells]
        else:
            pairs.append(
                (resolve_path(path, cells[columns.index("task")]), resolve_path(path, cells[columns.index("kernel")]))
            )
    if not pairs:
        raise InputError(f"{path} lists no pairs.")
    return pairs
