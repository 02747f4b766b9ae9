"""Times each kernel on this GPU beside the eager reference."""

import functools
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from kernelkiln.exporter.export_runtime import fallback
from kernelkiln.exporter.export_runtime.examples import DEVICE, Example, sized_cases
from kernelkiln.runtime.gradients import as_outputs, by_autograd

SAMPLES = 30
FLUSH_CACHES = 4
# About two milliseconds, in which the host queues the whole call.
SPIN_CYCLES, SPIN_NAME = 4 * 10**6, "spin_kernel"
# Few enough that the driver's queue never makes the host wait.
HOST_CALLS, HOST_ROUNDS = 50, 25
TRACE_EDGE_SECONDS = 0.005

Call = Callable[[], object]


def run(models: Sequence[Any]) -> bool:
    fallback.set_strict()
    print(f"{torch.cuda.get_device_name()}. Medians in µs; device time is with a cold L2 cache.")
    print(f"{'':<44}{'device':>10}{'eager':>10}{'speedup':>9}{'host':>9}{'eager':>9}")
    for model in models:
        for name, case, sizes in sized_cases(model._kiln):
            for suffix, own, eager in passes(Example(model, case, sizes)):
                mine, theirs = device_us(own), device_us(eager)
                times = f"{mine:>10.2f}{theirs:>10.2f}{theirs / mine:>8.2f}x" if mine else f"{'no work':>29}"
                label = f"{model._kiln.spec.name}, {name}{suffix}"
                print(f"{label:<44}{times}{''.join(f'{us:>9.1f}' for us in host_us(own, eager))}", flush=True)
    return True


def passes(example: Example) -> Iterator[tuple[str, Call, Call]]:
    """For each pass that has a kernel: the exported module's call, and the reference's."""
    inputs = example.inputs()

    def backward(model: Any) -> Call:
        given, leaves = example.with_gradients(model, inputs)
        outputs = as_outputs(model(*given))
        seeds = [torch.randn_like(output) if output.requires_grad else None for output in outputs]
        return functools.partial(by_autograd, outputs, seeds, leaves, retain_graph=True)

    if example.case.forward is not None:
        with torch.no_grad():
            yield "", functools.partial(example.model, *inputs), functools.partial(example.reference, *inputs)
    if example.case.backward is not None:
        yield ", backward", backward(example.model), backward(example.reference)


def device_us(call: Call) -> float:
    """From the start of a call's first kernel, copy or fill to the end of its last."""
    flush = torch.zeros(FLUSH_CACHES * torch.cuda.get_device_properties().L2_cache_size // 4, device=DEVICE)
    call()
    with warnings.catch_warnings(action="ignore"), profile(activities=[ProfilerActivity.CUDA]) as trace:
        time.sleep(TRACE_EDGE_SECONDS)
        for _ in range(SAMPLES):
            flush.sum()
            torch.cuda._sleep(SPIN_CYCLES)
            call()
            torch.cuda._sleep(0)
            torch.cuda.synchronize()
        time.sleep(TRACE_EDGE_SECONDS)
    events: Any = trace.events()
    samples = []
    window: list[Any] | None = None
    for event in sorted(
        (own for own in events if own.device_type == DeviceType.CUDA), key=lambda own: own.time_range.start
    ):
        if SPIN_NAME not in event.name:
            window = None if window is None else [*window, event.time_range]
        elif event.time_range.elapsed_us() > SPIN_CYCLES / 1e4:  # the long one, at any clock rate
            window = []
        else:
            samples.append(max(span.end for span in window) - window[0].start if window else 0)
            window = None
    return float(statistics.median(samples or [0]))


def host_us(*calls: Call) -> list[float]:
    """They take turns, since a host's speed drifts."""
    rounds: list[list[float]] = [[] for _ in calls]
    for _ in range(HOST_ROUNDS):
        for call, own in zip(calls, rounds, strict=True):
            torch.cuda.synchronize()
            began = time.perf_counter()
            for _ in range(HOST_CALLS):
                call()
            own.append((time.perf_counter() - began) / HOST_CALLS * 1e6)
    return list(map(statistics.median, rounds))
