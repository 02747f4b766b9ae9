"""Modules that are imported from outside Python's own folders, as after `pip install -e` or through PYTHONPATH.

Such a folder is often a checkout, with secrets in it. So a worker may read only the code of the modules that its task
imports. It cannot list the folder either, so it finds them through links in a folder of its own.
"""

import contextlib
import functools
import importlib.util
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from kernelkiln.evaluator.confinement.installed import library_folders
from kernelkiln.evaluator.confinement.landlock import FileAccess
from kernelkiln.records import Record

# Read whole, since they carry headers and programs.
HARNESS = ("kernelkiln", "torch", "triton")
IMPORT = re.compile(r"(?:^|[:;])[ \t]*(?:from[ \t]+(\w+)[\w.]*[ \t]+import\b|import[ \t]+([\w., \t]+))", re.MULTILINE)
CODE = re.compile(r"[^.].*\.(py|so(\.\d+)*)")


class Modules(Record):
    places: tuple[Path, ...]
    """Each one's file or folder."""
    access: FileAccess


@functools.lru_cache
def modules_for(source: str) -> Modules:
    """Those that the harness and a task with this source import, and those that they import in turn."""
    whole = [place for name in HARNESS if (place := _place(name))]
    seen, pending = set(HARNESS), list(imported_names(source))
    places: list[Path] = []
    code: list[Path] = []
    while pending:
        if (name := pending.pop()) not in seen and (place := _place(name)):
            places.append(place)
            code += (files := list(_code_files(place)))
            pending += _imported_by(file for file in files if file.suffix == ".py")
        seen.add(name)
    return Modules(places=(*whole, *places), access=FileAccess(readable=(*whole, *code), listable=tuple(places)))


def imported_names(source: str) -> Iterator[str]:
    """The top-level ones. Parsing would take too long for a large package."""
    for found in IMPORT.finditer(source):
        yield from (name[0] for part in (found[1] or found[2]).split(",") if (name := re.findall(r"\w+", part)))


def link_modules(modules: Modules, folder: Path) -> None:
    folder.mkdir()
    for place in modules.places:
        with contextlib.suppress(FileExistsError):
            (folder / place.name).symlink_to(place)


def _place(name: str) -> Path | None:
    """None for a module that is missing, built in, or in a folder that workers can read anyway."""
    with contextlib.suppress(ValueError, ImportError):
        if name != "__main__" and (spec := importlib.util.find_spec(name)):
            found = next(iter(spec.submodule_search_locations or ()), spec.origin if spec.has_location else None)
            if found and not any(Path(found).resolve().is_relative_to(folder) for folder in library_folders()):
                return Path(found).absolute()
    return None


def _code_files(place: Path) -> Iterator[Path]:
    if place.is_file():
        yield place
    for folder, inner, names in os.walk(place):
        inner[:] = filter(str.isidentifier, inner)
        yield from (Path(folder, name) for name in names if CODE.fullmatch(name))


def _imported_by(files: Iterable[Path]) -> set[str]:
    names: set[str] = set()
    for file in files:
        with contextlib.suppress(OSError):
            names.update(imported_names(file.read_text(encoding="utf-8", errors="replace")))
    return names
