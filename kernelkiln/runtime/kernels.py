"""The launcher's API."""

import math
import operator
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from .compiler import Source
from .device import DeviceFacts
from .gpu import GpuBackend
from .launch import Backend, Launch, to_dims

_backend: Backend = GpuBackend()


def replace_backend(backend: Backend) -> None:
    """Sends every later launch of this process to `backend`. For the evaluator."""
    global _backend
    _backend = backend


class Kernels:
    """The kernels of one CUDA file. Each is compiled at its first launch, and cached on disk.

    A relative `path` starts at the folder of the calling file. `flags` go to NVRTC.
    """

    def __init__(self, path: str | os.PathLike[str], flags: Sequence[str] = ()) -> None:
        caller = sys._getframe(1).f_globals.get("__file__")
        file = Path(caller).parent / path if caller else Path(path)
        listed = flags.split() if isinstance(flags, str) else flags
        self._source = Source(file.name, file.read_text(encoding="utf-8-sig"), tuple(listed))

    def launch(
        self,
        kernel: str,
        *arguments: object,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        shared: int = 0,
        cluster: int | Sequence[int] | None = None,
        cooperative: bool = False,
    ) -> None:
        """Launches on torch's current device and stream. An empty grid launches nothing.

        `kernel` is a C++ name with its template arguments, and `shared` is dynamic shared memory in bytes.
        """
        _backend.launch(
            Launch(
                self._source,
                kernel,
                arguments,
                to_dims("grid", grid),
                to_dims("block", block),
                operator.index(shared),
                None if cluster is None else to_dims("cluster", cluster),
                cooperative,
            )
        )

    def blocks_per_sm(self, kernel: str, *, block: int | Sequence[int], shared: int = 0) -> int:
        """How many such blocks fit on one SM at once, for sizing a persistent or cooperative grid."""
        return _backend.blocks_per_sm(self._source, kernel, math.prod(to_dims("block", block)), shared)


def device_facts() -> DeviceFacts:
    """The facts of torch's current GPU."""
    return _backend.device_facts()
