"""Measures a workload's wall time, eager and compiled, and finds the gaps in which the GPU does nothing."""

import collections
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch.profiler import DeviceType, ProfilerActivity, profile, record_function

from kernelkiln.evaluator.pytorch_baselines import whole_model_options
from kernelkiln.exporter.export_runtime.model_calls import phase_key
from kernelkiln.exporter.export_runtime.model_swaps import SwapPlan, apply_plan, swapped_calls
from kernelkiln.records import WorkloadTimes
from kernelkiln.workloads.entry_points import intercept_outermost
from kernelkiln.workloads.snapshot import LoadedWorkload

# The first run compiles, and CUDA graphs are recorded in the next two.
WARM_RUNS, TIMED_RUNS = 3, 5
ANNOTATION = "kernelkiln phase "

Span = tuple[float, float]


class PhaseTimes(NamedTuple):
    wall_us: float
    idle_us: float


def measure(workload: LoadedWorkload, entry_points: Sequence[str]) -> tuple[WorkloadTimes, dict[str, PhaseTimes]]:
    """Gives the times of the whole, and of the compiled model's calls by `phase_key`."""
    eager_us = _median_us(workload)
    apply_plan("", SwapPlan(entry_points, whole_model_options("compile")), workload.model)
    compiled_us = _median_us(workload)
    activities, calls = _traced_run(workload)
    phases = {}
    for key, spans in calls.items():
        wall_us = sum(end - start for start, end in spans)
        phases[key] = PhaseTimes(wall_us, max(0, wall_us - sum(busy_us(activities, span) for span in spans)))
    idle_us = max(0, compiled_us - busy_us(activities, (-float("inf"), float("inf"))))
    return WorkloadTimes(eager_us=eager_us, compiled_us=compiled_us, idle_us=idle_us), phases


def _median_us(workload: LoadedWorkload) -> float:
    times = []
    for _ in range(WARM_RUNS + TIMED_RUNS):
        began = time.perf_counter()
        workload.run()
        times.append((time.perf_counter() - began) * 1e6)
    return statistics.median(times[WARM_RUNS:])


def _traced_run(workload: LoadedWorkload) -> tuple[list[Span], dict[str, list[Span]]]:
    """Gives the GPU's activities, and each phase's calls. A call waits for the GPU, so that its work lies within it."""

    def annotated(path: str, call: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        workload.synchronize()
        with record_function(ANNOTATION + phase_key(path, args, kwargs)):
            result = call(*args, **kwargs)
            workload.synchronize()
        return result

    swapped = swapped_calls(workload.model)
    intercept_outermost({own.path: (module, own.call) for module, own in swapped.items()}, annotated)
    kinds = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if workload.device.type == "cuda" else [])]
    with profile(activities=kinds) as trace:
        workload.run()
    activities, calls = [], collections.defaultdict(list)
    for event in trace.events() or ():
        span = event.time_range.start, event.time_range.end
        if event.device_type == DeviceType.CUDA and not event.is_user_annotation:
            activities.append(span)
        elif event.device_type == DeviceType.CPU and event.name.startswith(ANNOTATION):
            calls[event.name.removeprefix(ANNOTATION)].append(span)
    return activities, calls


def busy_us(activities: Iterable[Span], within: Span) -> float:
    """Gives the time within a span in which at least one activity runs."""
    total, covered = 0.0, within[0]
    for start, end in sorted(own for own in activities if own[1] > within[0] and own[0] < within[1]):
        total += max(0, min(end, within[1]) - max(start, covered))
        covered = max(covered, end)
    return total
