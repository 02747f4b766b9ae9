"""Defines `Kernels` and `device_facts`, by which a launcher runs its CUDA file and asks about the GPU."""

import contextlib
import contextvars
import functools
import math
import operator
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from .errors import LaunchError
from .gpu import MAX_READY_LAUNCHES, GpuBackend, ReadyLaunch
from .launch import Backend, DeviceFacts, Launch, to_dims
from .sources import Source

_GPU = GpuBackend()
_backend: Backend = _GPU
Diversion = Callable[[Callable[[], Launch]], None]
_diversion = contextvars.ContextVar[Diversion | None]("diversion", default=None)


@functools.cache
def _ready_launches(_: Source) -> dict[tuple[object, ...], ReadyLaunch]:
    """Caches a source's launches by their unchecked configuration, so that a repeated launch skips its checks."""
    return {}


def replace_backend(backend: Backend) -> None:
    """Sends every later launch of this process to `backend`. The evaluator counts and simulates launches this way."""
    global _backend
    _backend = backend


@contextlib.contextmanager
def diverting_launches(diversion: Diversion) -> Iterator[None]:
    """Calls `diversion` in place of each launch of this thread, with a function that describes the launch."""
    before = _diversion.set(diversion)
    try:
        yield
    finally:
        _diversion.reset(before)


class Kernels:
    """The kernels of one CUDA file. Each is compiled at its first launch, and cached on disk.

    A relative `path` starts at the folder of the calling file. `flags` go to the compiler.
    """

    def __init__(self, path: str | os.PathLike[str], flags: Sequence[str] = ()) -> None:
        caller = sys._getframe(1).f_globals.get("__file__")
        file = Path(caller).parent / path if caller else Path(path)
        listed = flags.split() if isinstance(flags, str) else flags
        self._source = Source(file.name, file.read_text(encoding="utf-8-sig"), tuple(listed))
        self._ready = _ready_launches(self._source)

    def launch(
        self,
        kernel: str,
        *arguments: object,
        grid: int | Sequence[int],
        block: int | Sequence[int] | None = None,
        shared: int = 0,
        cluster: int | Sequence[int] | None = None,
        cooperative: bool = False,
    ) -> None:
        """Launches on torch's current device and stream. An empty grid launches nothing.

        `kernel` is a C++ name with its template arguments, and `shared` is dynamic shared memory in bytes.
        A Tile kernel takes only `grid`, since its compiler chooses the rest.
        """
        key, config = None, (grid, block, shared, cluster, cooperative)
        if (diversion := _diversion.get()) is not None:
            return diversion(functools.partial(self._described, kernel, arguments, *config))
        if _backend is _GPU:
            key = (torch.cuda.current_device(), kernel, config)
            try:
                ready = self._ready.get(key)
            except TypeError:  # a dimension was given as a list, which cannot be a key
                ready = key = None
            if ready is not None:
                return ready(arguments)
        launch = self._described(kernel, arguments, *config)
        if key is None:
            return _backend.launch(launch)
        if len(self._ready) >= MAX_READY_LAUNCHES:
            self._ready.clear()
        ready = self._ready[key] = ReadyLaunch(launch, key[0])
        return ready(arguments)

    def blocks_per_sm(self, kernel: str, *, block: int | Sequence[int], shared: int = 0) -> int:
        """Gives how many such blocks fit on one SM at once, for sizing a persistent or cooperative grid."""
        if self._source.is_tile:
            raise LaunchError("blocks_per_sm is not for Tile kernels. Size the grid by device_facts().sm_count.")
        return _backend.blocks_per_sm(self._source, kernel, math.prod(to_dims("block", block)), shared)

    def _described(
        self,
        kernel: str,
        arguments: Sequence[object],
        grid: int | Sequence[int],
        block: int | Sequence[int] | None,
        shared: int,
        cluster: int | Sequence[int] | None,
        cooperative: bool,
    ) -> Launch:
        if block is None and not self._source.is_tile:
            raise LaunchError(f"Cannot launch {kernel}: give block=, its number of threads.")
        dims = to_dims("grid", grid), to_dims("block", 1 if block is None else block)
        cluster_dims = None if cluster is None else to_dims("cluster", cluster)
        return Launch(self._source, kernel, arguments, *dims, operator.index(shared), cluster_dims, cooperative)


def device_facts() -> DeviceFacts:
    """Describes torch's current GPU."""
    return _backend.device_facts()
