"""Times calls on the GPU: device time through CUPTI with a cold L2, and wall time without tracing."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from kernelkiln.errors import SetupError
from kernelkiln.evaluator.timing.trace import CLOSE, FLUSH, SPIN, Activity, device_times_us
from kernelkiln.runtime.compiler import Source
from kernelkiln.runtime.gpu import GpuBackend
from kernelkiln.runtime.launch import Launch

Result = TypeVar("Result")

# The cache's replacement is not strictly oldest first, so one cache's worth would leave survivors.
FLUSH_CACHES = 4
FLUSH_THREADS = 512
# The spin holds the stream until the host has queued the whole call, so gaps between launches do not
# count. Tracing and a cold host slow the launches, hence the margin over the untraced time.
SPIN_MARGIN = 4
MIN_SPIN_SECONDS = 1e-3
MAX_SPIN_SECONDS = 0.1
WALL_SECONDS = 0.01
MAX_WALL_CALLS = 100
# The profiler drops activities that seem to lie outside its window, and its two clocks differ a little.
TRACE_EDGE_SECONDS = 0.005


class Stopwatch:
    def __init__(self) -> None:
        self._source = Source("stopwatch.cu", Path(__file__).with_suffix(".cu").read_text())
        self._backend = GpuBackend()  # its own, so that markers do not count as the kernel's launches
        self._facts = self._backend.device_facts()
        self._zeros = torch.zeros(FLUSH_CACHES * self._facts.l2_bytes // 16, 4, dtype=torch.int32, device="cuda")
        self._synchronize = torch._C._cuda_synchronize
        self._spin_seconds = MIN_SPIN_SECONDS
        self._profile: profile | None = None
        self.time(lambda: None)  # compiles and loads the markers

    def wall_us(self, call: Callable[[], object]) -> float:
        """The mean over back-to-back calls. It also sizes the spin for the traced calls that follow."""
        _, once = self._run(call, 1)
        calls = min(MAX_WALL_CALLS, math.ceil(WALL_SECONDS / once))
        queued, finished = self._run(call, calls)
        self._spin_seconds = min(MAX_SPIN_SECONDS, MIN_SPIN_SECONDS + SPIN_MARGIN * queued / calls)
        return finished / calls * 1e6

    def start_trace(self) -> None:
        self._profile = profile(activities=[ProfilerActivity.CUDA])
        self._profile.start()
        time.sleep(TRACE_EDGE_SECONDS)

    def time(self, call: Callable[[], Result]) -> Result:
        blocks = self._facts.sm_count * (self._facts.max_threads_per_sm // FLUSH_THREADS)
        self._mark(FLUSH, self._zeros, len(self._zeros), blocks=blocks, threads=FLUSH_THREADS)
        self._synchronize()  # or work on another stream could hide under the flush
        self._mark(SPIN, round(self._spin_seconds * 1e9))
        result = call()
        self._synchronize()
        self._mark(CLOSE)
        self._synchronize()
        return result

    def finish_trace(self) -> list[float]:
        assert self._profile
        time.sleep(TRACE_EDGE_SECONDS)
        self._profile.stop()
        events = self._profile.profiler.kineto_results.events()  # type: ignore[union-attr]
        activities = [
            Activity(event.start_ns(), event.start_ns() + event.duration_ns(), event.name())
            for event in events
            if event.device_type() == DeviceType.CUDA and not event.is_user_annotation()
        ]
        if not activities:
            raise SetupError(
                "CUPTI, the GPU profiler, recorded nothing. It takes one user at a time: leave Nsight or "
                "compute-sanitizer, and check that the driver allows profiling."
            )
        return device_times_us(activities)

    def _run(self, call: Callable[[], object], calls: int) -> tuple[float, float]:
        """Seconds until the calls were queued, and until they had finished."""
        self._synchronize()
        began = time.perf_counter()
        for _ in range(calls):
            call()
        queued = time.perf_counter()
        self._synchronize()
        return queued - began, time.perf_counter() - began

    def _mark(self, kernel: str, *arguments: object, blocks: int = 1, threads: int = 1) -> None:
        self._backend.launch(Launch(self._source, kernel, arguments, (blocks, 1, 1), (threads, 1, 1), 0, None, False))
