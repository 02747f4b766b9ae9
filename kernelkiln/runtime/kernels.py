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
from .workspaces import MAX_COUNT

_GPU = GpuBackend()
_backend: Backend = _GPU


class Diversion:
    """Takes the backend's place while a launcher is traced. As it is, it drops the launches."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def launch(self, describe: Callable[[], Launch]) -> None:
        pass

    def workspace(self, source: Source, count: int) -> torch.Tensor:
        return torch.empty(count, dtype=torch.int32, device=self._device)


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
    """Hands `diversion` each launch of this thread, which is then not made, and each request for a workspace."""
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
        dependent: bool = False,
    ) -> None:
        """Launches on torch's current device and stream. An empty grid launches nothing.

        `kernel` is a C++ name with its template arguments, and `shared` is dynamic shared memory in bytes.
        A `dependent` kernel may start early, and must call kiln::wait_for_previous_kernel() before it uses its tensors.
        A Tile kernel takes only `grid`, since its compiler chooses the rest.
        """
        key, config = None, (grid, block, shared, cluster, cooperative, dependent)
        if (diversion := _diversion.get()) is not None:
            return diversion.launch(functools.partial(self._described, kernel, arguments, *config))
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

    def workspace(self, count: int) -> torch.Tensor:
        """Gives at least `count` int32 counters for this call. They are zero, or as this file's kernels left them."""
        if not 0 <= (count := operator.index(count)) <= MAX_COUNT:
            raise LaunchError(f"A workspace holds up to {MAX_COUNT} counters, not {count}. Use torch.empty for data.")
        return (_diversion.get() or _backend).workspace(self._source, count)

    def _described(
        self,
        kernel: str,
        arguments: Sequence[object],
        grid: int | Sequence[int],
        block: int | Sequence[int] | None,
        shared: int,
        cluster: int | Sequence[int] | None,
        cooperative: bool,
        dependent: bool,
    ) -> Launch:
        if block is None and not self._source.is_tile:
            raise LaunchError(f"Cannot launch {kernel}: give block=, its number of threads.")
        blocks, threads = to_dims("grid", grid), to_dims("block", 1 if block is None else block)
        cluster_dims = None if cluster is None else to_dims("cluster", cluster)
        options = operator.index(shared), cluster_dims, bool(cooperative), bool(dependent)
        return Launch(self._source, kernel, arguments, blocks, threads, *options)


def device_facts() -> DeviceFacts:
    """Describes torch's current GPU."""
    return _backend.device_facts()
