"""Measures a workload's wall time, and divides it into the model's calls, other GPU work, and idle gaps."""

import collections
import contextlib
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile, record_function

from kernelkiln.evaluator.timing.timer import TRACE_EDGE_SECONDS
from kernelkiln.exporter.export_runtime.model_calls import phase_key
from kernelkiln.exporter.export_runtime.model_swaps import swapped_calls
from kernelkiln.numerics.trace import covered_ns
from kernelkiln.runtime.torch_compat import trace_readers
from kernelkiln.workloads.entry_points import intercept_outermost
from kernelkiln.workloads.interfaces import BusyTimes, PhaseTimes
from kernelkiln.workloads.snapshot import LoadedWorkload

# The first run compiles, and CUDA graphs are recorded in the next two.
WARM_RUNS, TIMED_RUNS = 3, 5
ANNOTATION = "kernelkiln phase "

Span = tuple[int, int]


def median_us(workload: LoadedWorkload) -> float:
    times = []
    for _ in range(TIMED_RUNS):
        began = time.perf_counter()
        workload.run()
        times.append((time.perf_counter() - began) * 1e6)
    return statistics.median(times)


def busy_times(workload: LoadedWorkload) -> BusyTimes:
    """Traces a compiled workload. The profiler slows the host, so the phases' wall times come from other runs."""
    clock, walls_us = _PhaseClock(workload), []
    for _ in range(TIMED_RUNS):
        walls_us.append(clock.run())
    activities, calls = _trace(clock.run, workload.device)
    busy_us = {key: sum(covered_ns(activities, *span) for span in spans) / 1e3 for key, spans in calls.items()}
    phases = {}
    for key, own_us in busy_us.items():
        wall_us = statistics.median(run[key] for run in walls_us)
        phases[key] = PhaseTimes(wall_us=wall_us, idle_us=max(0, wall_us - own_us))
    total_us = covered_ns(activities, -math.inf, math.inf) / 1e3
    return BusyTimes(total_us=total_us, outside_us=max(0, total_us - sum(busy_us.values())), phases=phases)


class _PhaseClock:
    """Times and annotates the model's calls. Each waits for the GPU, so that its work lies within it."""

    def __init__(self, workload: LoadedWorkload) -> None:
        self._workload, self._is_timing = workload, False
        self._last_with_gradients: str | None = None
        swapped = swapped_calls(workload.model)
        intercept_outermost({own.path: (module, own.call) for module, own in swapped.items()}, self._forward)

    def run(self) -> dict[str, float]:
        """Gives the wall time of each phase. A backward pass belongs to the last call that needed gradients."""
        self._walls_us = collections.defaultdict[str, float](float)
        passes: dict[str, Any] = {name: self._backward(getattr(torch.autograd, name)) for name in ("backward", "grad")}
        with mock.patch.multiple(torch.autograd, **passes):
            self._workload.run()
        return self._walls_us

    def _forward(self, path: str, call: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        key = phase_key(path, args, kwargs)
        if torch.is_grad_enabled():
            self._last_with_gradients = key
        with self._timing(key):
            return call(*args, **kwargs)

    def _backward(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            with self._timing(self._last_with_gradients):
                return function(*args, **kwargs)

        return timed

    @contextlib.contextmanager
    def _timing(self, key: str | None) -> Iterator[None]:
        if key is None or self._is_timing:
            yield
            return
        self._workload.synchronize()
        self._is_timing, began = True, time.perf_counter()
        try:
            with record_function(ANNOTATION + key):
                yield
                self._workload.synchronize()
        finally:
            self._is_timing = False
        self._walls_us[key] += (time.perf_counter() - began) * 1e6


def _trace(run: Callable[[], object], device: torch.device) -> tuple[list[Span], dict[str, list[Span]]]:
    """Gives the spans of the GPU's activities, and those of each phase's calls."""
    trace: Any
    with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * (device.type == "cuda")]) as trace:
        time.sleep(TRACE_EDGE_SECONDS)
        run()
        time.sleep(TRACE_EDGE_SECONDS)
    events, (device_of, is_annotation, start, duration, name) = trace_readers()
    activities, calls = [], collections.defaultdict(list)
    for event in events(trace.profiler.kineto_results):
        span = start(event), start(event) + duration(event)
        if device_of(event) == DeviceType.CUDA and not is_annotation(event):
            activities.append(span)
        elif device_of(event) == DeviceType.CPU and name(event).startswith(ANNOTATION):
            calls[name(event).removeprefix(ANNOTATION)].append(span)
    return activities, calls
