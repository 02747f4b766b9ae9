"""Names the folders in the cache of builds and fills them atomically. Also holds the store of Tile cubins."""

import contextlib
import hashlib
import os
import re
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from kernelkiln.errors import SetupError
from kernelkiln.evaluator.workers.client import ForkServer
from kernelkiln.records import Cubins, Kernel
from kernelkiln.records.cubins import CUBIN_PATH

# Triton's cache is kept as one file, since a confined worker cannot list the cache's folders.
TRITON_ARCHIVE = "cache.zip"


def cache_folder(cache: Path, server: ForkServer, name: str) -> Path:
    """Returns a folder of the cache, or if that cannot be written, one that lasts as long as the workers."""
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
    """Yields a draft that becomes `folder` atomically, so there is no lock to go stale. Of two, the first wins."""
    try:
        with tempfile.TemporaryDirectory(dir=folder.parent, suffix=".part") as parent:
            (draft := Path(parent, "draft")).mkdir()
            yield draft
            with contextlib.suppress(OSError):
                draft.rename(folder)
    except OSError as error:
        raise SetupError(f"Cannot write to the cache at {folder.parent}: {error.strerror}.") from None


def write_whole(file: Path, content: bytes) -> None:
    """Writes a file atomically, since another build may be reading its folder."""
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
    """Lists the files that a confined worker wrote, without links, which could lead to what it may not read."""
    found = (Path(inner, name) for inner, _, names in os.walk(folder) for name in names)
    return sorted(
        file for file in found if os.path.realpath(file) == str(file) and file.is_file() and os.access(file, os.R_OK)
    )


def archive(folder: Path, target: Path) -> None:
    with zipfile.ZipFile(target, "w", strict_timestamps=False) as packed:
        for file in plain_files(folder):
            packed.write(file, file.relative_to(folder))


class CubinStore:
    """Holds Tile cubins, compiled here or brought by a run. It is temporary, to keep a run's out of the cache."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def folder(self, kernel: Kernel) -> Path:
        """Returns the folder of a kernel's cubins. Kernels that differ only in their launchers share one."""
        (folder := self._root / kernel.cuda_digest).mkdir(parents=True, exist_ok=True)
        return folder

    def put(self, stored: Iterable[Cubins]) -> None:
        try:
            for cubins in stored:
                for path, content in cubins.files.items():
                    if not (file := self._root / cubins.source / path).exists():
                        write_whole(file, content)
        except OSError as error:
            raise SetupError(f"Cannot write to {self._root}: {error.strerror}.") from None

    def take(self, kernel: Kernel, known: Iterable[Cubins] = ()) -> tuple[Cubins, ...]:
        """Returns the kernel's cubins, less those that are `known`."""
        folder = self.folder(kernel)
        had = {(path, content) for cubins in known for path, content in cubins.files.items()}
        paths = (file.relative_to(folder).as_posix() for file in plain_files(folder))
        found = ((path, (folder / path).read_bytes()) for path in paths if re.fullmatch(CUBIN_PATH, path))
        files = dict(pair for pair in found if pair not in had)
        return (Cubins(source=kernel.cuda_digest, files=files),) if files else ()
