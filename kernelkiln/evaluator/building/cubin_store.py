"""Where workers find Tile kernels' cubins, whether they were compiled here or came with a run."""

import re
from collections.abc import Iterable
from pathlib import Path

from kernelkiln.errors import SetupError
from kernelkiln.evaluator.building.cache import plain_files, write_whole
from kernelkiln.records import Cubins, Kernel
from kernelkiln.records.cubins import CUBIN_PATH


class CubinStore:
    """It lasts as long as the workers, so that what a run brings never reaches the cache that other runs share."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def folder(self, kernel: Kernel) -> Path:
        """Kernels that differ only in their launchers share one."""
        (folder := self._root / kernel.cuda_digest).mkdir(parents=True, exist_ok=True)
        return folder

    def put(self, carried: Iterable[Cubins]) -> None:
        try:
            for cubins in carried:
                for path, content in cubins.files.items():
                    if not (file := self._root / cubins.source / path).exists():
                        write_whole(file, content)
        except OSError as error:
            raise SetupError(f"Cannot write to {self._root}: {error.strerror}.") from None

    def take(self, kernel: Kernel, known: Iterable[Cubins] = ()) -> tuple[Cubins, ...]:
        """Its cubins, other than those that the caller has."""
        if kernel.language != "tile":
            return ()
        folder = self.folder(kernel)
        had = {(path, content) for cubins in known for path, content in cubins.files.items()}
        paths = (file.relative_to(folder).as_posix() for file in plain_files(folder))
        found = ((path, (folder / path).read_bytes()) for path in paths if re.fullmatch(CUBIN_PATH, path))
        files = dict(pair for pair in found if pair not in had)
        return (Cubins(source=kernel.cuda_digest, files=files),) if files else ()
