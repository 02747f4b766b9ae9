"""Puts an export's files in a folder: all of them or none, and with no loss of anything that is not an export's."""

import contextlib
import glob
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

from kernelkiln.errors import InputError, SetupError
from kernelkiln.exporter.contents import Files, as_bytes

MANIFEST = ".exported"
"""A line for each file: its SHA-256, two spaces and its path. Earlier versions wrote only the path."""
MANIFEST_LINE = re.compile(r"(?:([0-9a-f]{64})  )?(.+)")
# Relative, with no step upwards, on any system.
PLAIN_PATH = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*", re.ASCII)


def check_room(folder: Path, names: Collection[str], overwrite: bool) -> None:
    for name in names:
        if not PLAIN_PATH.fullmatch(name):
            raise InputError(f"Nothing was exported: the run asks for a file named {name!r}, so it is damaged.")
    for path in (folder / name for name in (*names, MANIFEST)):
        if path.is_dir() or any(os.path.lexists(parent) and not parent.is_dir() for parent in path.parents):
            raise InputError(f"Cannot export to {folder}: a file or folder is in the way of {path}.")
        if not _is_inside(path, folder):
            raise InputError(f"Cannot export to {folder}: a link leads {path} out of it. Remove the link.")
        if os.path.lexists(path) and not overwrite:
            raise InputError(
                f"{path} exists, and export overwrites nothing unasked. Name a new folder, or add --overwrite."
            )


def write(folder: Path, files: Files, overwrite: bool = False) -> None:
    """Over an earlier export, it also removes those of its files that this one lacks."""
    check_room(folder, files, overwrite)
    contents = {name: as_bytes(content) for name, content in files.items()}
    contents[MANIFEST] = "".join(f"{_digest(contents[name])}  {name}\n" for name in sorted(files)).encode()
    try:
        stale = list(_stale_files(folder, files))
        # Python takes these for current if the source's size and second are the same.
        compiled = [own for file in (*stale, *(folder / name for name in files)) for own in _compiled(file, folder)]
        _replace(folder, contents, [*stale, *compiled])
    except OSError as error:
        raise SetupError(f"Cannot write to {folder}: {error.strerror}.") from None
    for file in (*compiled, *stale):  # Python would import an empty folder as a package
        _remove_if_empty(file.parent, folder)


def _stale_files(folder: Path, files: Files) -> Iterator[Path]:
    manifest = folder / MANIFEST
    lines = manifest.read_text(encoding="utf-8", errors="replace").splitlines() if manifest.exists() else []
    listed = {line[2]: line[1] for line in map(MANIFEST_LINE.fullmatch, lines) if line}
    for name, digest in listed.items():
        file = folder / name
        if name not in files and PLAIN_PATH.fullmatch(name) and file.is_file() and _is_inside(file, folder):
            if digest and _digest(file.read_bytes()) != digest:
                raise InputError(
                    f"{file} was edited after it was exported, and this export would remove it. "
                    "Move or delete it, or name a new folder."
                )
            yield file


def _compiled(file: Path, folder: Path) -> list[Path]:
    found = file.parent.glob(f"__pycache__/{glob.escape(file.stem)}.*.pyc") if file.suffix == ".py" else ()
    return [own for own in found if own.is_file() and _is_inside(own, folder)]


def _replace(folder: Path, contents: dict[str, bytes], unwanted: list[Path]) -> None:
    """All is written before anything moves, and each move is undone if a later one fails or is interrupted."""
    with contextlib.ExitStack() as undo:
        _make_folder(folder, undo)
        staging = Path(tempfile.mkdtemp(prefix=".exporting-", dir=folder))
        # Not by rmtree: if a move cannot be undone, the earlier file is still in there.
        undo.callback(_remove_if_empty, staging, folder)
        drafts = {folder / name: staging / f"new-{place}" for place, name in enumerate(contents)}
        for draft, content in zip(drafts.values(), contents.values(), strict=True):
            undo.callback(draft.unlink, missing_ok=True)
            draft.write_bytes(content)
        for place, file in enumerate((*unwanted, *drafts)):
            if os.path.lexists(file):
                _move(file, staging / f"old-{place}-{file.name}", undo)
        for file, draft in drafts.items():
            _make_folder(file.parent, undo)
            _move(draft, file, undo)
        undo.pop_all()
    shutil.rmtree(staging, ignore_errors=True)


def _move(source: Path, target: Path, undo: contextlib.ExitStack) -> None:
    undo.callback(lambda: os.path.lexists(source) or target.replace(source))
    source.replace(target)


def _make_folder(folder: Path, undo: contextlib.ExitStack) -> None:
    for missing in (own for own in (*reversed(folder.parents), folder) if not own.is_dir()):
        missing.mkdir()
        undo.callback(missing.rmdir)


def _remove_if_empty(inner: Path, folder: Path) -> None:
    """And its parents that this leaves empty, below `folder`."""
    with contextlib.suppress(OSError):
        while inner != folder:
            inner.rmdir()
            inner = inner.parent


def _is_inside(path: Path, folder: Path) -> bool:
    """The path itself may be a link, since it is replaced and not written through."""
    return Path(os.path.realpath(path.parent)).is_relative_to(os.path.realpath(folder))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
