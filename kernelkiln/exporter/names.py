"""The names of an exported package, its modules and its functions' parameters."""

import hashlib
import importlib.machinery
import importlib.metadata
import importlib.util
import keyword
import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path

from kernelkiln.errors import InputError
from kernelkiln.exporter.imports import CARRIED

SUMMARY = "CUDA kernels exported by kernelkiln"
# What an export may import where it is installed, whether or not it is installed here.
NEEDED_MODULES = {
    *("torch", "cuda", "nvidia", "numpy", "triton", "einops", "ninja", "setuptools", "kernelkiln"),
    *sys.stdlib_module_names,
}
# Beside the package: the other formats, and what pip builds.
OWN_FOLDERS = ("formats", "build", "dist")
PACKAGE_NAMES = ("refresh_weights", "set_strict")
# Windows has no file or folder of these names.
DEVICES = re.compile(r"con|prn|aux|nul|(com|lpt)\d")
# File systems allow 255 bytes, and Python's and pip's caches add to a name.
MAX_MODULE_NAME = 120
DIGEST_CHARACTERS = 8


def package_name(folder: Path) -> str:
    """The folder's, with a suffix if installing the package would hide or replace something else."""
    name = _identifier(folder.resolve().name, "kernels")
    while name in (*NEEDED_MODULES, *OWN_FOLDERS) or _is_other_module(name, folder) or _is_other_distribution(name):
        name += "_kernels"
    return name


def check_folder_name(folder: Path) -> None:
    """Python imports any folder on its path as an empty package, unless the path also holds a module of that name."""
    whole = folder.resolve()
    on_path = {Path(entry).resolve() for entry in ("", *sys.path)}
    for own in (own for own in (whole, *whole.parents) if own.parent in on_path and own.name.isidentifier()):
        if own != whole and own.exists():
            continue
        found = importlib.machinery.PathFinder.find_spec(own.name)
        is_found_first = bool(found and _is_other_module(own.name, own)) or own.name in sys.builtin_module_names
        if not is_found_first and (own.name in NEEDED_MODULES or _is_editable(own.name)):
            raise InputError(
                f"Python would import the folder {own} in place of the module {own.name}. Give --out another name."
            )


def module_names(tasks: Iterable[str]) -> dict[str, str]:
    """For all the tasks of the runs, exported or not. Where several would get one name, only a task of just that
    name keeps it, and the others get a digest of their own names after it."""
    plain = {task: unused(_identifier(task, "task"), PACKAGE_NAMES) for task in sorted(set(tasks))}
    counts = Counter(plain.values())
    names = {task: name for task, name in plain.items() if counts[name] == 1 or name == task}
    for task in (task for task in plain if task not in names):
        digest = hashlib.sha256(task.encode()).hexdigest()[:DIGEST_CHARACTERS]
        names[task] = unused(f"{plain[task]}_{digest}", {*counts, *names.values()})
    return names


def script_name(module: str) -> str:
    """For a file that lies alone in a folder, where Python may be started."""
    return f"{unused(module, NEEDED_MODULES)}.py"


def parameter_name(wanted: str, taken: Collection[str]) -> str:
    """Python reads names in this normal form, so two that differ only outside it would be one."""
    name = "".join(own if f"_{own}".isidentifier() else "_" for own in unicodedata.normalize("NFKC", wanted))
    return unused(name if name.isidentifier() else f"_{name}", {*taken, "__debug__"})


def unused(name: str, taken: Collection[str]) -> str:
    while name in taken or keyword.iskeyword(name):
        name += "_"
    return name


def _identifier(name: str, prefix: str) -> str:
    """In lower-case ASCII, so that names which differ do so on every file system."""
    text = re.sub(r"[^a-z0-9_]+", "_", name.lower()).strip("_")[:MAX_MODULE_NAME].rstrip("_")
    is_usable = text.isidentifier() and not keyword.iskeyword(text) and not DEVICES.fullmatch(text)
    return text if is_usable else f"{prefix}_{text}".rstrip("_")


def _is_other_module(name: str, folder: Path) -> bool:
    """An earlier export is not, nor is a mere folder in the current one. This imports nothing."""
    try:
        found = importlib.util.find_spec(name)
    except ValueError:  # it was made in memory
        return True
    if not (found and found.submodule_search_locations):
        return bool(found)
    places = [Path(place).resolve() for place in found.submodule_search_locations]
    if found.origin:
        return not (places[0] / CARRIED).is_dir()
    return any(place != folder.resolve() and place.parent != Path.cwd() for place in places)


def _is_editable(name: str) -> bool:
    """Whether it is found by a hook that Python asks after its path, as an editable install is."""
    later = sys.meta_path[sys.meta_path.index(importlib.machinery.PathFinder) + 1 :]
    places = (finder.find_spec(name, None) for finder in later)
    return any(found and not Path(found.origin or "").with_name(CARRIED).is_dir() for found in places)


def _is_other_distribution(name: str) -> bool:
    """pip would uninstall it."""
    return any(own.metadata.get_all("Summary") != [SUMMARY] for own in importlib.metadata.distributions(name=name))
