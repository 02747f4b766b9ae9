"""Chooses the names of an exported package, its modules and its functions' parameters."""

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
from kernelkiln.exporter.rewriting import KILN_FOLDER

SUMMARY = "CUDA kernels exported by kernelkiln"
# An export may import these modules where it is installed, whether or not they are installed here.
NEEDED_MODULES = {
    *("torch", "cuda", "nvidia", "numpy", "triton", "einops", "safetensors", "ninja", "setuptools", "kernelkiln"),
    *sys.stdlib_module_names,
}
# These folders lie beside the package, and hold the other formats and pip's builds.
OWN_FOLDERS = ("formats", "build", "dist")
PACKAGE_NAMES = ("explain", "refresh_weights", "set_strict")
# Windows has no file or folder of these names.
DEVICES = re.compile(r"con|prn|aux|nul|(com|lpt)\d")
# File systems allow 255 bytes, and Python's and pip's caches add to a name.
MAX_MODULE_NAME = 120
DIGEST_CHARACTERS = 8


def package_name(folder: Path) -> str:
    """Gives the folder's name, with a suffix if installing the package would hide or replace something else."""
    name = _identifier(folder.resolve().name, "kernels")
    while name in (*NEEDED_MODULES, *OWN_FOLDERS) or _is_other_module(name, folder) or _is_other_distribution(name):
        name += "_kernels"
    return name


def check_folder_name(folder: Path) -> None:
    """Refuses a folder that would hide a module, since Python imports any folder on its path as an empty package."""
    whole = folder.resolve()
    on_path = {Path(entry).resolve() for entry in ("", *sys.path)}
    for level in (level for level in (whole, *whole.parents) if level.parent in on_path and level.name.isidentifier()):
        if level != whole and level.exists():
            continue
        found = importlib.machinery.PathFinder.find_spec(level.name)
        is_found_first = bool(found and _is_other_module(level.name, level)) or level.name in sys.builtin_module_names
        if not is_found_first and (level.name in NEEDED_MODULES or _is_editable(level.name)):
            raise InputError(
                f"Python would import the folder {level} in place of the module {level.name}. Give --out another name."
            )


def module_names(tasks: Iterable[str]) -> dict[str, str]:
    """Names a module for every task of the runs, exported or not, so that no name depends on the selection.

    Where several would share a name, only a task of exactly that name keeps it. The others get a digest as a suffix.
    """
    plain = {task: unused(_identifier(task, "task"), PACKAGE_NAMES) for task in sorted(set(tasks))}
    counts = Counter(plain.values())
    names = {task: name for task, name in plain.items() if counts[name] == 1 or name == task}
    for task in (task for task in plain if task not in names):
        digest = hashlib.sha256(task.encode()).hexdigest()[:DIGEST_CHARACTERS]
        names[task] = unused(f"{plain[task]}_{digest}", {*counts, *names.values()})
    return names


def script_name(module: str) -> str:
    """Names a file that lies alone in a folder, so that it hides no module if Python is started there."""
    return f"{unused(module, NEEDED_MODULES)}.py"


def parameter_name(wanted: str, taken: Collection[str]) -> str:
    """Makes an unused identifier. Python reads names in NFKC form, so two that differ only outside it would clash."""
    name = "".join(char if f"_{char}".isidentifier() else "_" for char in unicodedata.normalize("NFKC", wanted))
    return unused(name if name.isidentifier() else f"_{name}", {*taken, "__debug__"})


def unused(name: str, taken: Collection[str]) -> str:
    while name in taken or keyword.iskeyword(name):
        name += "_"
    return name


def _identifier(name: str, prefix: str) -> str:
    """Makes a lower-case ASCII identifier, so that names which differ do so on every file system."""
    text = re.sub(r"[^a-z0-9_]+", "_", name.lower()).strip("_")[:MAX_MODULE_NAME].rstrip("_")
    is_usable = text.isidentifier() and not keyword.iskeyword(text) and not DEVICES.fullmatch(text)
    return text if is_usable else f"{prefix}_{text}".rstrip("_")


def _is_other_module(name: str, folder: Path) -> bool:
    """Whether the name is taken, other than by an earlier export or a plain folder here. This imports nothing."""
    try:
        found = importlib.util.find_spec(name)
    except ValueError:  # the module was made in memory, and has no spec
        return True
    if not (found and found.submodule_search_locations):
        return bool(found)
    places = [Path(place).resolve() for place in found.submodule_search_locations]
    if found.origin:
        return not (places[0] / KILN_FOLDER).is_dir()
    return any(place != folder.resolve() and place.parent != Path.cwd() for place in places)


def _is_editable(name: str) -> bool:
    """Whether a hook that Python asks after searching its path finds the name, as for an editable install."""
    later = sys.meta_path[sys.meta_path.index(importlib.machinery.PathFinder) + 1 :]
    places = (finder.find_spec(name, None) for finder in later)
    return any(found and not Path(found.origin or "").with_name(KILN_FOLDER).is_dir() for found in places)


def _is_other_distribution(name: str) -> bool:
    """Whether something other than an export is installed under this name, which pip would uninstall."""
    return any(dist.metadata.get_all("Summary") != [SUMMARY] for dist in importlib.metadata.distributions(name=name))
