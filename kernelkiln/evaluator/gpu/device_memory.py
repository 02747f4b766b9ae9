"""Manages a worker's GPU memory: the buffer shared over CUDA IPC, torch's cache, and the wait after freeing."""

import contextlib
import ctypes
import functools
import gc
import time
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from kernelkiln.errors import SetupError
from kernelkiln.evaluator.faults import code_of
from kernelkiln.evaluator.gpu.memory import KERNELS_SHARE_OF_MEMORY
from kernelkiln.evaluator.gpu.shared_buffer import BufferSlicer
from kernelkiln.runtime import DriverError, torch_compat
from kernelkiln.runtime.driver import check

IPC_HANDLE_BYTES = 64
# The driver scrubs freed memory in the background. On an H200 it did 460 GB/s, and took a tenth of the bandwidth.
SCRUBBED_BYTES_PER_SECOND = 300e9
EXCLUSIVE_MODE = (
    "The GPU's compute mode allows at most one process, and judging takes three. Have its administrator run "
    "`nvidia-smi -c DEFAULT`, or ask your job scheduler for a GPU in shared mode."
)
NO_IPC = (
    "CUDA could not share a buffer between two processes, which judging needs: {} WSL may lack that, and a container "
    "needs a writable /dev/shm. Copy the run's folder to a Linux machine with a GPU."
)


@contextlib.contextmanager
def _needing_ipc() -> Iterator[None]:
    try:
        yield
    except DriverError as error:
        if code_of(error) == "out_of_memory":
            raise
        raise SetupError(NO_IPC.format(error)) from None


@dataclass
class MemoryUse:
    """What some code allocated: the most at once, and what is left after it. Both are set when the code ends."""

    peak_bytes: int = 0
    kept_bytes: int = 0


class DeviceMemory:
    device = torch.device("cuda", 0)
    _shared: Any = None
    _opened: Any = None
    _scrub_ends_at = 0.0

    def _check_compute_mode(self) -> None:
        """Refuses a GPU in exclusive mode. It starts no context, since another process may hold the only one."""
        from cuda.bindings import driver

        check(driver.cuInit(0))
        if check(driver.cuDeviceGetAttribute(driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, 0)):
            raise SetupError(EXCLUSIVE_MODE)

    def share(self, size: int) -> tuple[str, BufferSlicer]:
        """Allocates a buffer that another process can open, in place of the last one. Returns its name and a slicer.

        It comes from the driver, because torch would share a whole block of its allocator, with the answers in it.
        """
        self._check_compute_mode()
        with self._freeing():
            torch.cuda.empty_cache()
            if self._shared is not None:
                check(self._driver.cuMemFree(self._shared))
                self._shared = None
        self._shared = check(self._driver.cuMemAlloc(size))
        with _needing_ipc():
            handle = check(self._driver.cuIpcGetMemHandle(self._shared))
        return ctypes.string_at(handle.getPtr(), IPC_HANDLE_BYTES).hex(), self._slicer(int(self._shared))

    def open_shared(self, name: str) -> BufferSlicer:
        handle = self._driver.CUipcMemHandle()
        ctypes.memmove(handle.getPtr(), bytes.fromhex(name), IPC_HANDLE_BYTES)
        flags = self._driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS.value
        with _needing_ipc():
            self._opened = check(self._driver.cuIpcOpenMemHandle(handle, flags))
        return self._slicer(int(self._opened))

    def close_shared(self) -> None:
        self.synchronize()
        with self._freeing():
            check(self._driver.cuIpcCloseMemHandle(self._opened))
            torch.cuda.empty_cache()
        self.wait_for_scrub()  # the next timed call may be in another process

    def memory_bytes(self) -> int:
        return int(torch.cuda.mem_get_info()[1])

    def free_bytes(self) -> int:
        return int(torch.cuda.mem_get_info()[0])

    def limit_memory(self) -> int:
        """Caps this process's memory, to leave the rest to the referee. Returns the cap in bytes."""
        torch.cuda.set_per_process_memory_fraction(KERNELS_SHARE_OF_MEMORY)
        return int(KERNELS_SHARE_OF_MEMORY * self.memory_bytes())

    @contextlib.contextmanager
    def watch_memory(self) -> Iterator[MemoryUse]:
        """Watches torch's allocator. It counts bytes as asked for, since a block's size depends on earlier calls."""
        kind = "requested_bytes" if torch.cuda.get_allocator_backend() == "native" else "allocated_bytes"

        def settled() -> dict[str, int]:
            gc.collect()
            self.synchronize()
            return {when: torch.cuda.memory_stats()[f"{kind}.all.{when}"] for when in ("current", "peak")}

        before, use = settled()["current"], MemoryUse()
        torch.cuda.reset_peak_memory_stats()
        yield use
        after = settled()
        use.peak_bytes, use.kept_bytes = (max(0, after[when] - before) for when in ("peak", "current"))

    def release_cached_memory(self) -> None:
        """Frees torch's cached memory if the GPU is more than half full, since another process may need it."""
        free, total = torch.cuda.mem_get_info()
        if free < total / 2:
            with self._freeing():
                torch.cuda.empty_cache()

    def wait_for_scrub(self) -> None:
        """Waits until the driver has scrubbed the memory that this process freed, which slows the GPU meanwhile."""
        if (seconds := self._scrub_ends_at - time.monotonic()) > 0:
            time.sleep(seconds)

    def synchronize(self) -> None:
        torch_compat.synchronize()

    @contextlib.contextmanager
    def _freeing(self) -> Iterator[None]:
        before = self.free_bytes()
        yield
        scrub_seconds = max(0, self.free_bytes() - before) / SCRUBBED_BYTES_PER_SECOND
        self._scrub_ends_at = max(self._scrub_ends_at, time.monotonic()) + scrub_seconds

    @functools.cached_property
    def _driver(self) -> Any:
        from cuda.bindings import driver

        torch.zeros(1, device=self.device)  # makes torch's context current, which the driver's calls need
        return driver

    def _slicer(self, address: int) -> BufferSlicer:
        def slicer(offset: int, size: int) -> torch.Tensor:
            interface = {"shape": (size,), "typestr": "|u1", "data": (address + offset, False), "version": 2}
            return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=self.device)

        return slicer
