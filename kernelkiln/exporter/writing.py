"""Writes an export's files to a folder, all or none, and never loses a file that no export wrote."""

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
from kernelkiln.tasks.exportability import PLAIN_PATH

MANIFEST = ".exported"
"""The manifest has a line for each file: its SHA-256, two spaces and its path. Earlier versions wrote only the path."""
MANIFEST_LINE = re.compile(r"(?:([0-9a-f]{64})  )?(.+)")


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
    """Writes the files. Over an earlier export, it also removes the files that only that export had."""
    check_room(folder, files, overwrite)
    contents = {name: as_bytes(content) for name, content in files.items()}
    contents[MANIFEST] = "".join(f"{_digest(contents[name])}  {name}\n" for name in sorted(files)).encode()
    try:
        stale = list(_stale_files(folder, files))
        # Python would reuse a .pyc file if the new source had the same size and was written in the same second.
        compiled = [pyc for file in (*stale, *(folder / name for name in files)) for pyc in _compiled(file, folder)]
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
    return [pyc for pyc in found if pyc.is_file() and _is_inside(pyc, folder)]


def _replace(folder: Path, contents: dict[str, bytes], unwanted: list[Path]) -> None:
    """Stages every file before any moves, and undoes each move if a later one fails or is interrupted."""
    with contextlib.ExitStack() as undo:
        _make_folder(folder, undo)
        staging = Path(tempfile.mkdtemp(prefix=".exporting-", dir=folder))
        # rmtree would be wrong here: if a move cannot be undone, the earlier file is still in the staging folder.
        undo.callback(_remove_if_empty, staging, folder)
        drafts = {folder / name: staging / f"new-{index}" for index, name in enumerate(contents)}
        for draft, content in zip(drafts.values(), contents.values(), strict=True):
            undo.callback(draft.unlink, missing_ok=True)
            draft.write_bytes(content)
        for index, file in enumerate((*unwanted, *drafts)):
            if os.path.lexists(file):
                _move(file, staging / f"old-{index}-{file.name}", undo)
        for file, draft in drafts.items():
            _make_folder(file.parent, undo)
            _move(draft, file, undo)
        undo.pop_all()
    shutil.rmtree(staging, ignore_errors=True)


def _move(source: Path, target: Path, undo: contextlib.ExitStack) -> None:
    undo.callback(lambda: os.path.lexists(source) or target.replace(source))
    source.replace(target)


def _make_folder(folder: Path, undo: contextlib.ExitStack) -> None:
    for missing in (level for level in (*reversed(folder.parents), folder) if not level.is_dir()):
        missing.mkdir()
        undo.callback(missing.rmdir)


def _remove_if_empty(inner: Path, folder: Path) -> None:
    """Removes an empty folder, and those of its parents below `folder` that this leaves empty."""
    with contextlib.suppress(OSError):
        while inner != folder:
            inner.rmdir()
            inner = inner.parent


def _is_inside(path: Path, folder: Path) -> bool:
    """Whether `path` is in `folder`. Only its parent is resolved, since a link is replaced, not written through."""
    return Path(os.path.realpath(path.parent)).is_relative_to(os.path.realpath(folder))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
