"""Wraps the runtime's backend in a candidate worker, to count launches and tell a listener of each."""

import contextlib
from collections.abc import Callable, Iterator

import torch

from kernelkiln.runtime import DeviceFacts
from kernelkiln.runtime.compiler import compile_kernel
from kernelkiln.runtime.launch import Backend, Launch
from kernelkiln.runtime.sources import Source


class LaunchCounter:
    def __init__(self, backend: Backend) -> None:
        self.backend, self.launches, self.saw_dependent = backend, 0, False
        self._kernels: set[tuple[Source, str]] = set()
        self._listener: Callable[[Launch], None] | None = None

    def device_facts(self) -> DeviceFacts:
        return self.backend.device_facts()

    def launch(self, launch: Launch) -> None:
        if self._listener and 0 not in launch.grid:
            self._listener(launch)
        self.backend.launch(launch)
        self.launches += 0 if 0 in launch.grid else 1
        self.saw_dependent |= launch.dependent
        self._kernels.add((launch.source, launch.kernel))

    def blocks_per_sm(self, source: Source, kernel: str, threads: int, shared_bytes: int) -> int:
        return self.backend.blocks_per_sm(source, kernel, threads, shared_bytes)

    def workspace(self, source: Source, count: int) -> torch.Tensor:
        return self.backend.workspace(source, count)

    @contextlib.contextmanager
    def before_each_launch(self, listener: Callable[[Launch], None]) -> Iterator[None]:
        self._listener = listener
        try:
            yield
        finally:
            self._listener = None

    def symbols(self) -> set[str]:
        return {compile_kernel(*kernel, self.device_facts().arch).symbol for kernel in self._kernels}
