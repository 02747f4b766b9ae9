"""Everything that the referee and a candidate worker ask of the GPU. The emulator and tests replace this class."""

import contextlib
import ctypes
import functools
import importlib.metadata
import math
import os
import shutil
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from kernelkiln.evaluator.gpu.cuda_graphs import CudaGraph, Graph
from kernelkiln.evaluator.gpu.device_memory import DeviceMemory
from kernelkiln.evaluator.gpu.memory import KERNELS_SHARE_OF_MEMORY
from kernelkiln.evaluator.gpu.tf32_flags import tf32_set_to
from kernelkiln.evaluator.timing.timer import CuptiTimer, EventTimer, Timer
from kernelkiln.records import JUDGE_VERSION, Environment, Gpu, LaunchFacts
from kernelkiln.records.findings import MAX_KERNEL_NAME
from kernelkiln.runtime.driver import check
from kernelkiln.runtime.gpu import GpuBackend
from kernelkiln.runtime.launch import Backend, Launch
from kernelkiln.runtime.sources import Source
from kernelkiln.runtime.toolchain import find_toolchain
from kernelkiln.runtime.torch_compat import SCALED_MATMULS

# The copy that measures bandwidth is many times any L2, and long enough that the launch does not count.
COPY_BYTES = 2**30
MATMUL_SIDE = 8192
RATE_SAMPLES = 9
EVICTING_BYTES = 256 * 2**20
# A capture holds a call's tensors for the default stream, the capturing stream, the graph and the previous graph.
GRAPH_COPIES = 4
FILL_SOURCE = Source("shared_memory.cu", Path(__file__).with_name("shared_memory.cu").read_text(encoding="utf-8"))
# A fill's block takes all of an SM's shared memory, so one for each SM would do if they were scheduled evenly.
FILL_BLOCKS_PER_SM, FILL_THREADS = 2, 1024
LATE_SOURCE = Source("late_writer.cu", Path(__file__).with_name("late_writer.cu").read_text(encoding="utf-8"))
# The writer leaves most SMs to the dependent kernel, and waits for longer than the host takes to launch that.
LATE_GRID, LATE_BLOCK, LATE_NANOSECONDS = (8, 1, 1), (512, 1, 1), 20_000_000


class GpuHardware(DeviceMemory):
    backend: Backend = GpuBackend()

    def environment(self) -> Environment | None:
        """Describes the GPU and its software. None where torch sees no GPU."""
        if not torch.cuda.is_available():
            return None
        nvrtc = find_toolchain().version
        major, minor = divmod(check(self._driver.cuDriverGetVersion()) // 10, 100)
        triton = next((package.version for package in importlib.metadata.distributions(name="triton")), None)
        self.fill_shared_memory(0)  # compiles it into the cache, which confined workers cannot write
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

    def timer(self, kind: str) -> Timer:
        return CuptiTimer() if kind == "cupti" else EventTimer()

    def launch_facts(self, launch: Launch, count: int) -> LaunchFacts | None:
        backend, threads = GpuBackend(), None if launch.source.is_tile else math.prod(launch.block)
        registers, local_bytes, static_bytes = backend.resources(launch.source, launch.kernel)
        resident = None
        if threads:
            resident = max(1, backend.blocks_per_sm(launch.source, launch.kernel, threads, launch.shared_bytes))
        return LaunchFacts(
            kernel=" ".join(launch.kernel.split())[:MAX_KERNEL_NAME],
            count=count,
            blocks=math.prod(launch.grid),
            threads=threads,
            registers=registers,
            local_bytes=local_bytes,
            shared_bytes=static_bytes + launch.shared_bytes,
            blocks_per_sm=resident,
        )

    def failed_launch(self) -> str | None:
        """Returns the error of a <<<...>>> launch that nothing checked, if there is one."""
        code = self._runtime.cudaGetLastError()
        return self._runtime.cudaGetErrorString(code).decode() if code else None

    def find_tool(self, name: str) -> str | None:
        """Returns the path of one of the CUDA toolkit's programs."""
        homes = (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda")
        folders = [os.environ.get("PATH", ""), *(f"{home}/bin" for home in homes if home)]
        return shutil.which(name, path=os.pathsep.join(folders))

    def count_processes(self) -> int | None:
        """Counts the processes on this GPU. NVML's process ids are the host's, and mean nothing in a container."""
        import pynvml

        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(self.device).uuid}")
            return len(pynvml.nvmlDeviceGetComputeRunningProcesses(handle))
        return None

    def on_another_stream(self) -> contextlib.AbstractContextManager[object]:
        return torch.cuda.stream(torch.cuda.Stream())

    def fill_shared_memory(self, byte: int) -> None:
        """Poisons every SM's shared memory, in stream order. Otherwise an uninitialised read mostly finds zeros."""
        facts = self.backend.device_facts()
        size, grid = facts.max_shared_bytes_per_block, (FILL_BLOCKS_PER_SM * facts.sm_count, 1, 1)
        arguments, block = (byte * 0x01010101, size // 4), (FILL_THREADS, 1, 1)
        self.backend.launch(Launch(FILL_SOURCE, "kernelkiln_fill_shared", arguments, grid, block, size, None, False))

    def write_late(self, spans: Sequence[torch.Tensor]) -> None:
        """Zeroes dense tensors, and has a kernel put their values back well after it has let a dependent one start."""
        copies = [span.clone() for span in spans]
        rows = [(span.data_ptr(), copy.data_ptr(), span.nbytes) for span, copy in zip(spans, copies, strict=True)]
        table = torch.tensor(rows, dtype=torch.int64, device=self.device)
        for span in spans:
            span.zero_()
        arguments = table, len(rows), LATE_NANOSECONDS
        self.backend.launch(
            Launch(LATE_SOURCE, "kernelkiln_write_late", arguments, LATE_GRID, LATE_BLOCK, 0, None, False)
        )

    def graph(self, backend: Backend) -> Graph:
        """Makes a CUDA graph. It cannot use torch's cached memory, so that is freed first if there is much of it."""
        if torch.cuda.memory_reserved() > KERNELS_SHARE_OF_MEMORY * self.memory_bytes() / GRAPH_COPIES:
            with self._freeing():
                torch.cuda.empty_cache()
        return CudaGraph()

    def cold_event_times_ms(self, call: Callable[[], object], count: int) -> list[float]:
        """Times calls as KernelBench does: between two events, after a fill that pushes the inputs out of L2."""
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
        """Measures a large copy's bandwidth, counting bytes read plus bytes written."""
        source = torch.rand(COPY_BYTES // 4, device=self.device)
        target = torch.empty_like(source)
        return 2 * COPY_BYTES / self._median_seconds(lambda: target.copy_(source)) / 1e9

    def tflop_per_s(self, precision: str) -> float:
        """Measures cuBLAS on a large matmul of random values."""
        dtype = torch.float32 if precision == "tf32" else getattr(torch, precision)
        square = torch.randn(MATMUL_SIDE, MATMUL_SIDE, device=self.device).to(dtype)
        matmul = functools.partial(torch.mm, square, square)
        if dtype.itemsize == 1:
            one, fastest = torch.ones((), device=self.device), {"out_dtype": torch.bfloat16, "use_fast_accum": True}
            matmul = functools.partial(SCALED_MATMULS[0], square, square.T, one, one, **fastest)
        with tf32_set_to(precision == "tf32"):
            return 2 * MATMUL_SIDE**3 / self._median_seconds(matmul) / 1e12

    def _median_seconds(self, work: Callable[[], object]) -> float:
        events: list[Any] = [torch.cuda.Event(enable_timing=True) for _ in range(RATE_SAMPLES + 1)]
        self.wait_for_scrub()
        for event in events:
            work()
            event.record()
        self.synchronize()
        return float(statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:]))) / 1e3

    @functools.cached_property
    def _runtime(self) -> Any:
        """The copy of the CUDA runtime that torch loaded, and that extensions link to."""
        runtime = ctypes.CDLL(f"libcudart.so.{str(torch.version.cuda).partition('.')[0]}")
        runtime.cudaGetErrorString.restype = ctypes.c_char_p
        return runtime
