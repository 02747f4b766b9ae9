"""Times calls on the GPU with a cold L2. Timers bind what they call before a kernel's code loads and can patch it."""

import abc
import time
import warnings
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from kernelkiln.numerics.trace import CLOSE, FLUSH, JOIN, SPIN, Activity, Sample, read_samples
from kernelkiln.runtime import torch_compat
from kernelkiln.runtime.gpu import GpuBackend
from kernelkiln.runtime.launch import Launch
from kernelkiln.runtime.sources import Source

Result = TypeVar("Result")

# The cache's replacement is not strictly oldest first, so one cache's worth would leave survivors.
FLUSH_CACHES = 4
FLUSH_THREADS = 512
# The spin holds the stream until the host has queued the whole call, so gaps between launches do not
# count. Tracing and a cold host slow the launches, hence the margin over the untraced time.
SPIN_MARGIN = 4
MIN_SPIN_SECONDS = 1e-3
MAX_SPIN_SECONDS = 0.1
# The profiler drops activities that seem to lie outside its window, and its two clocks differ a little.
TRACE_EDGE_SECONDS = 0.005


class Timer(abc.ABC):
    """Takes samples: `start`, then `time` for each call, then `finish`. Each call follows an L2 flush and a spin."""

    def __init__(self) -> None:
        self._source = Source("timer.cu", Path(__file__).with_suffix(".cu").read_text(encoding="utf-8"))
        self._backend = GpuBackend()  # a separate backend, so that markers do not count as the kernel's launches
        self._facts = self._backend.device_facts()
        self._zeros = torch.zeros(FLUSH_CACHES * self._facts.l2_bytes // 16, 4, dtype=torch.int32, device="cuda")
        self._synchronize = torch_compat.synchronize
        self._spin_seconds = MIN_SPIN_SECONDS

    @abc.abstractmethod
    def start(self) -> None: ...

    @abc.abstractmethod
    def time(self, call: Callable[[], Result]) -> Result: ...

    @abc.abstractmethod
    def finish(self, own_symbols: Collection[str]) -> list[Sample]: ...

    def untimed(self, call: Callable[[], Result]) -> Result:
        """Runs what has to come just before a timed call, such as the forward pass before a backward pass."""
        return call()

    def expect(self, host_seconds: float) -> None:
        """Sizes the spin for calls that take this long to queue."""
        self._spin_seconds = min(MAX_SPIN_SECONDS, MIN_SPIN_SECONDS + SPIN_MARGIN * host_seconds)

    def hold(self, seconds: float) -> None:
        """Blocks the current stream for this long with a spinning kernel."""
        self._launch_marker(SPIN, round(seconds * 1e9))

    def _flush_and_spin(self) -> None:
        blocks = self._facts.sm_count * (self._facts.max_threads_per_sm // FLUSH_THREADS)
        self._launch_marker(FLUSH, self._zeros, len(self._zeros), blocks=blocks, threads=FLUSH_THREADS)
        self._synchronize()  # or work on another stream could hide under the flush
        self.hold(self._spin_seconds)

    def _launch_marker(self, kernel: str, *arguments: object, blocks: int = 1, threads: int = 1) -> None:
        self._backend.launch(Launch(self._source, kernel, arguments, (blocks, 1, 1), (threads, 1, 1), 0, None, False))


class CuptiTimer(Timer):
    """Reads device times from a CUPTI trace, which sees every stream. `works` says whether CUPTI is available."""

    def __init__(self) -> None:
        super().__init__()
        self._events, self._readers = torch_compat.trace_readers()
        self._demangle, self._read_samples = torch_compat.demangle, read_samples
        self._profile: Any = None
        self._calls = 0
        self.time(lambda: None)  # compiles and loads the markers
        try:
            self.start()
            self.time(self._zeros[:1].zero_)
            self.works = bool(self.finish(()))
        except RuntimeError:
            self.works = False

    def start(self) -> None:
        self._profile, self._calls = profile(activities=[ProfilerActivity.CUDA]), 0
        with warnings.catch_warnings(action="ignore"):  # torch's warning would pass for the kernel's own output
            self._profile.start()
        time.sleep(TRACE_EDGE_SECONDS)

    def time(self, call: Callable[[], Result]) -> Result:
        self._calls += 1
        self._flush_and_spin()
        result = call()
        self._launch_marker(JOIN)
        self._synchronize()
        self._launch_marker(CLOSE)
        self._synchronize()
        return result

    def untimed(self, call: Callable[[], Result]) -> Result:
        """Runs a call after a FLUSH and with no CLOSE, so that the next call's FLUSH discards its activities."""
        self._calls += 1
        self.hold(0)  # each marker comes once a call, so that no kernel can hide under its name
        self._launch_marker(JOIN)
        self._launch_marker(CLOSE)
        self._launch_marker(FLUSH, self._zeros, 1)
        self._synchronize()
        result = call()
        self._synchronize()
        return result

    def finish(self, own_symbols: Collection[str]) -> list[Sample]:
        time.sleep(TRACE_EDGE_SECONDS)
        self._profile.stop()
        device, is_annotation, start, duration, name = self._readers
        activities = [
            Activity(start(event), start(event) + duration(event), name(event))
            for event in self._events(self._profile.profiler.kineto_results)
            if device(event) == DeviceType.CUDA and not is_annotation(event)
        ]
        return self._read_samples(activities, self._calls, {*own_symbols, *map(self._demangle, own_symbols)})


class EventTimer(Timer):
    """The fallback without CUPTI. CUDA events add microseconds of their own, and see only the current stream."""

    def __init__(self) -> None:
        super().__init__()
        self._event: Any = torch_compat.cuda_event
        self._pairs: list[tuple[Any, Any]] = []

    def start(self) -> None:
        self._pairs = []

    def time(self, call: Callable[[], Result]) -> Result:
        """Returns without waiting, so that a result which another stream has yet to write is read wrong."""
        stream = torch.cuda.current_stream()
        self._pairs.append(pair := (self._event(enable_timing=True), self._event(enable_timing=True)))
        self._flush_and_spin()
        pair[0].record(stream)
        result = call()
        pair[1].record(stream)
        return result

    def finish(self, own_symbols: Collection[str]) -> list[Sample]:
        self._synchronize()
        return [Sample(time_us=1000 * first.elapsed_time(last)) for first, last in self._pairs]
