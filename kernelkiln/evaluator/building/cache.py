"""Folders in the cache of builds: naming them, and filling them whole."""

import contextlib
import hashlib
import os
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from kernelkiln.errors import SetupError
from kernelkiln.evaluator.workers.client import ForkServer

# One file, since a confined worker cannot list the cache's folders.
TRITON_ARCHIVE = "cache.zip"


def cache_folder(cache: Path, server: ForkServer, name: str) -> Path:
    """A cache that cannot be written gives way to a folder that lasts as long as the workers."""
    for folder in (cache / name, server.folder / name):
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            break
    return folder


def key_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@contextlib.contextmanager
def publishing(folder: Path) -> Iterator[Path]:
    """The folder appears whole or not at all, so there is no lock to go stale. Of two builders the first wins."""
    try:
        with tempfile.TemporaryDirectory(dir=folder.parent, suffix=".part") as parent:
            (draft := Path(parent, "draft")).mkdir()
            yield draft
            with contextlib.suppress(OSError):
                draft.rename(folder)
    except OSError as error:
        raise SetupError(f"Cannot write to the cache at {folder.parent}: {error.strerror}.") from None


def write_whole(file: Path, content: bytes) -> None:
    """Another build may be reading the folder."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=file.parent, suffix=".part", delete=False) as part:
        part.write(content)
    Path(part.name).replace(file)


def read_folder(folder: Path) -> dict[str, bytes]:
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def publish(folder: Path, files: Mapping[str, bytes]) -> None:
    with publishing(folder) as draft:
        for path, content in files.items():
            write_whole(draft / path, content)


def plain_files(folder: Path) -> list[Path]:
    """Of a folder that a confined worker wrote. A link there could lead the caller to what the worker cannot read."""
    found = (Path(inner, name) for inner, _, names in os.walk(folder) for name in names)
    return sorted(
        file for file in found if os.path.realpath(file) == str(file) and file.is_file() and os.access(file, os.R_OK)
    )


def archive(folder: Path, target: Path) -> None:
    with zipfile.ZipFile(target, "w", strict_timestamps=False) as packed:
        for file in plain_files(folder):
            packed.write(file, file.relative_to(folder))
