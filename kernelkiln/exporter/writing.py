"""Puts an export's files in a folder, and overwrites nothing unasked."""

import contextlib
import os
from pathlib import Path

from kernelkiln.errors import InputError, SetupError
from kernelkiln.exporter.contents import Files

MANIFEST = ".exported"


def check_room(folder: Path, names: list[str], overwrite: bool) -> None:
    for path in (folder / name for name in (*names, MANIFEST)):
        if path.is_dir() or any(parent.exists() and not parent.is_dir() for parent in path.parents):
            raise InputError(f"Cannot export to {folder}: a file or folder is in the way of {path}.")
        if os.path.lexists(path) and not overwrite:
            raise InputError(
                f"{path} exists, and export overwrites nothing unasked. Name a new folder, or add --overwrite."
            )


def write(folder: Path, files: Files, overwrite: bool = False) -> None:
    """Over an earlier export, it also removes those of its files that this one lacks."""
    check_room(folder, list(files), overwrite)
    drafts: dict[Path, Path] = {}
    try:
        earlier = (folder / MANIFEST).read_text(encoding="utf-8").splitlines() if (folder / MANIFEST).exists() else []
        # All are written before any takes its name, so that a full disk leaves what was there.
        for name, content in (files | {MANIFEST: "".join(f"{name}\n" for name in sorted(files))}).items():
            (file := folder / name).parent.mkdir(parents=True, exist_ok=True)
            drafts[file] = file.with_name(f".{file.name}.{os.getpid()}.part")
            drafts[file].write_bytes(content.encode() if isinstance(content, str) else content)
        for file, draft in drafts.items():
            draft.replace(file)
        for stale in (folder / name for name in earlier if name not in files):
            if stale.is_file() and folder.resolve() in stale.resolve().parents:
                stale.unlink()
                with contextlib.suppress(OSError):
                    os.removedirs(stale.parent)
    except OSError as error:
        for draft in drafts.values():
            with contextlib.suppress(OSError):
                draft.unlink()
        raise SetupError(f"Cannot write to {folder}: {error.strerror}.") from None
