"""All that the referee and a contestant need of the hardware."""

import ctypes
import functools
import importlib.metadata
import statistics
from types import SimpleNamespace
from typing import Any

import torch

from kernelkiln.evaluator.exchange import Window
from kernelkiln.evaluator.timing.stopwatch import Stopwatch
from kernelkiln.records import Environment, Gpu
from kernelkiln.runtime.driver import check
from kernelkiln.runtime.gpu import GpuBackend
from kernelkiln.runtime.launch import Backend
from kernelkiln.runtime.toolchain import find_toolchain

IPC_HANDLE_BYTES = 64
# Many times any L2, and long enough that the launch does not count.
COPY_BYTES = 2**30
COPY_SAMPLES = 9


class GpuBench:
    device = torch.device("cuda", 0)

    def __init__(self) -> None:
        self.backend: Backend = GpuBackend()
        self._shared: Any = None

    def environment(self) -> Environment | None:
        """None where torch sees no GPU."""
        if not torch.cuda.is_available():
            return None
        nvrtc = find_toolchain().version
        major, minor = divmod(check(self._driver.cuDriverGetVersion()) // 10, 100)
        try:
            triton = importlib.metadata.version("triton")
        except importlib.metadata.PackageNotFoundError:
            triton = None
        gpu = Gpu(**vars(self.backend.device_facts()))
        return Environment(gpu=gpu, torch=torch.__version__, triton=triton, nvrtc=nvrtc, driver_cuda=f"{major}.{minor}")

    def share(self, size: int) -> tuple[str, Window]:
        """A buffer that another process can open, in place of the last one.

        It comes from the driver: torch would share a whole block of its allocator, answers and all.
        """
        torch.cuda.empty_cache()
        if self._shared is not None:
            check(self._driver.cuMemFree(self._shared))
            self._shared = None
        self._shared = check(self._driver.cuMemAlloc(size))
        handle = check(self._driver.cuIpcGetMemHandle(self._shared))
        return ctypes.string_at(handle.getPtr(), IPC_HANDLE_BYTES).hex(), self._window(int(self._shared))

    def open_shared(self, name: str) -> Window:
        handle = self._driver.CUipcMemHandle()
        ctypes.memmove(handle.getPtr(), bytes.fromhex(name), IPC_HANDLE_BYTES)
        flags = self._driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS.value
        return self._window(int(check(self._driver.cuIpcOpenMemHandle(handle, flags))))

    def stopwatch(self) -> Stopwatch:
        return Stopwatch()

    def synchronize(self) -> None:
        torch._C._cuda_synchronize()

    def copy_gb_per_s(self) -> float:
        """Bytes read plus bytes written."""
        source = torch.rand(COPY_BYTES // 4, device=self.device)
        target = torch.empty_like(source)
        marks: list[Any] = [torch.cuda.Event(enable_timing=True) for _ in range(COPY_SAMPLES + 1)]
        for mark in marks:
            target.copy_(source)
            mark.record()
        self.synchronize()
        milliseconds: float = statistics.median(map(torch.cuda.Event.elapsed_time, marks, marks[1:]))
        return 2 * COPY_BYTES / milliseconds / 1e6

    @functools.cached_property
    def _driver(self) -> Any:
        from cuda.bindings import driver

        torch.zeros(1, device=self.device)  # makes torch's context current, which the driver's calls need
        return driver

    def _window(self, address: int) -> Window:
        def window(offset: int, size: int) -> torch.Tensor:
            interface = {"shape": (size,), "typestr": "|u1", "data": (address + offset, False), "version": 2}
            return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=self.device)

        return window
