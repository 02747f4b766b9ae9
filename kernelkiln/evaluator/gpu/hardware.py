"""All that the referee and a contestant need of the hardware."""

import contextlib
import ctypes
import functools
import importlib.metadata
import math
import os
import shutil
import statistics
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch

from kernelkiln.errors import SetupError
from kernelkiln.evaluator.correctness.shared_memory import fill_shared_memory
from kernelkiln.evaluator.faults import code_of
from kernelkiln.evaluator.gpu.cuda_graphs import CudaGraph, Graph
from kernelkiln.evaluator.gpu.memory import KERNELS_SHARE_OF_MEMORY
from kernelkiln.evaluator.gpu.shared_buffer import BufferSlicer
from kernelkiln.evaluator.gpu.tf32_flags import tf32_set_to
from kernelkiln.evaluator.timing.memory_scrub import MemoryScrub
from kernelkiln.evaluator.timing.timer import CuptiTimer, EventTimer, Timer
from kernelkiln.records import JUDGE_VERSION, Environment, Gpu, LaunchFacts
from kernelkiln.records.findings import MAX_KERNEL_NAME
from kernelkiln.runtime import DriverError
from kernelkiln.runtime.driver import check
from kernelkiln.runtime.gpu import GpuBackend
from kernelkiln.runtime.launch import Backend, Launch
from kernelkiln.runtime.toolchain import find_toolchain

IPC_HANDLE_BYTES = 64
# Many times any L2, and long enough that the launch does not count.
COPY_BYTES = 2**30
PRODUCT_SIDE = 8192
RATE_SAMPLES = 9
EVICTING_BYTES = 256 * 2**20
# Of a call's tensors: for the default stream, the capturing stream, the graph, and the graph before it.
GRAPH_COPIES = 4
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


class GpuHardware:
    device = torch.device("cuda", 0)

    def __init__(self) -> None:
        self.backend: Backend = GpuBackend()
        self._shared: Any = None
        self._opened: Any = None
        self._clearing = MemoryScrub()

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
        self.fill_shared_memory(0)  # compiles it into the cache, which a contestant cannot write
        gpu = Gpu(**vars(self.backend.device_facts()))
        return Environment(
            gpu=gpu,
            torch=torch.__version__,
            triton=triton,
            nvrtc=nvrtc,
            driver_cuda=f"{major}.{minor}",
            timer="cupti" if CuptiTimer().works else "events",
            judge=JUDGE_VERSION,
        )

    def _check_compute_mode(self) -> None:
        """Starts no context, which another process may hold."""
        from cuda.bindings import driver

        check(driver.cuInit(0))
        if check(driver.cuDeviceGetAttribute(driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, 0)):
            raise SetupError(EXCLUSIVE_MODE)

    def share(self, size: int) -> tuple[str, BufferSlicer]:
        """A buffer that another process can open, in place of the last one.

        It comes from the driver: torch would share a whole block of its allocator, answers and all.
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
        return ctypes.string_at(handle.getPtr(), IPC_HANDLE_BYTES).hex(), self._window(int(self._shared))

    def open_shared(self, name: str) -> BufferSlicer:
        handle = self._driver.CUipcMemHandle()
        ctypes.memmove(handle.getPtr(), bytes.fromhex(name), IPC_HANDLE_BYTES)
        flags = self._driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS.value
        with _needing_ipc():
            self._opened = check(self._driver.cuIpcOpenMemHandle(handle, flags))
        return self._window(int(self._opened))

    def close_shared(self) -> None:
        self.synchronize()
        with self._freeing():
            check(self._driver.cuIpcCloseMemHandle(self._opened))
            torch.cuda.empty_cache()
        self.settle()  # since what is timed next may be in another process

    def timer(self, kind: str) -> Timer:
        return CuptiTimer() if kind == "cupti" else EventTimer()

    def memory_bytes(self) -> int:
        return int(torch.cuda.mem_get_info()[1])

    def free_bytes(self) -> int:
        return int(torch.cuda.mem_get_info()[0])

    def launch_facts(self, launch: Launch, count: int) -> LaunchFacts | None:
        backend, threads = GpuBackend(), None if launch.source.is_tile else math.prod(launch.block)
        registers, local_bytes, static_bytes = backend.resources(launch.source, launch.kernel)
        return LaunchFacts(
            kernel=" ".join(launch.kernel.split())[:MAX_KERNEL_NAME],
            count=count,
            blocks=math.prod(launch.grid),
            threads=threads,
            registers=registers,
            local_bytes=local_bytes,
            shared_bytes=static_bytes + launch.shared_bytes,
            blocks_per_sm=threads
            and max(1, backend.blocks_per_sm(launch.source, launch.kernel, threads, launch.shared_bytes)),
        )

    def limit_memory(self) -> int:
        """Leaves the rest to the referee. Gives the bytes that torch may then take in this process."""
        torch.cuda.set_per_process_memory_fraction(KERNELS_SHARE_OF_MEMORY)
        return int(KERNELS_SHARE_OF_MEMORY * self.memory_bytes())

    def spare_memory(self) -> None:
        """Gives back what torch has cached, if another process might lack it."""
        free, total = torch.cuda.mem_get_info()
        if free < total / 2:
            with self._freeing():
                torch.cuda.empty_cache()

    def settle(self) -> None:
        """Waits until the memory that this process gave back no longer slows the GPU."""
        self._clearing.wait()

    def failed_launch(self) -> str | None:
        """The error that a <<<...>>> launch left behind for a check that never came."""
        code = self._runtime.cudaGetLastError()
        return self._runtime.cudaGetErrorString(code).decode() if code else None

    def find_tool(self, name: str) -> str | None:
        """One of the CUDA toolkit's programs."""
        homes = (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda")
        folders = [os.environ.get("PATH", ""), *(f"{home}/bin" for home in homes if home)]
        return shutil.which(name, path=os.pathsep.join(folders))

    def count_processes(self) -> int | None:
        """Those with a context on this GPU. Their ids would be the host's, which mean nothing in a container."""
        import pynvml

        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(self.device).uuid}")
            return len(pynvml.nvmlDeviceGetComputeRunningProcesses(handle))
        return None

    def on_another_stream(self) -> contextlib.AbstractContextManager[object]:
        return torch.cuda.stream(torch.cuda.Stream())

    def fill_shared_memory(self, byte: int) -> None:
        fill_shared_memory(byte)

    def graph(self, backend: Backend) -> Graph:
        """A graph has a pool and a stream of its own, so it cannot use what torch has cached."""
        if torch.cuda.memory_reserved() > KERNELS_SHARE_OF_MEMORY * self.memory_bytes() / GRAPH_COPIES:
            with self._freeing():
                torch.cuda.empty_cache()
        return CudaGraph()

    def synchronize(self) -> None:
        torch._C._cuda_synchronize()

    def cold_event_times_ms(self, call: Callable[[], object], count: int) -> list[float]:
        """KernelBench's timer: two events on the current stream, after a fill that pushes the inputs out of L2."""
        torch.cuda.empty_cache()
        times_ms = []
        for _ in range(count):
            self.synchronize()
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.empty(EVICTING_BYTES // 8, dtype=torch.int64, device=self.device).fill_(1)
            start.record()
            _held = call()
            end.record()
            self.synchronize()
            times_ms.append(start.elapsed_time(end))
        return times_ms

    def copy_gb_per_s(self) -> float:
        """Bytes read plus bytes written."""
        source = torch.rand(COPY_BYTES // 4, device=self.device)
        target = torch.empty_like(source)
        return 2 * COPY_BYTES / self._seconds(lambda: target.copy_(source)) / 1e9

    def tflop_per_s(self, precision: str) -> float:
        """Of cuBLAS on a large product of random values."""
        dtype = torch.float32 if precision == "tf32" else getattr(torch, precision)
        square = torch.randn(PRODUCT_SIDE, PRODUCT_SIDE, dtype=dtype, device=self.device)
        with tf32_set_to(precision == "tf32"):
            return 2 * PRODUCT_SIDE**3 / self._seconds(lambda: square @ square) / 1e12

    @contextlib.contextmanager
    def _freeing(self) -> Iterator[None]:
        before = self.free_bytes()
        yield
        self._clearing.begin(self.free_bytes() - before)

    def _seconds(self, work: Callable[[], object]) -> float:
        marks: list[Any] = [torch.cuda.Event(enable_timing=True) for _ in range(RATE_SAMPLES + 1)]
        self.settle()
        for mark in marks:
            work()
            mark.record()
        self.synchronize()
        return float(statistics.median(map(torch.cuda.Event.elapsed_time, marks, marks[1:]))) / 1e3

    @functools.cached_property
    def _runtime(self) -> Any:
        """The copy of the CUDA runtime that torch loaded, and that extensions link to."""
        runtime = ctypes.CDLL(f"libcudart.so.{str(torch.version.cuda).partition('.')[0]}")
        runtime.cudaGetErrorString.restype = ctypes.c_char_p
        return runtime

    @functools.cached_property
    def _driver(self) -> Any:
        from cuda.bindings import driver

        torch.zeros(1, device=self.device)  # makes torch's context current, which the driver's calls need
        return driver

    def _window(self, address: int) -> BufferSlicer:
        def window(offset: int, size: int) -> torch.Tensor:
            interface = {"shape": (size,), "typestr": "|u1", "data": (address + offset, False), "version": 2}
            return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=self.device)

        return window
