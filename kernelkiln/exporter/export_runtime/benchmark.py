"""Times each kernel on this GPU beside the eager reference."""

import functools
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from kernelkiln.exporter.export_runtime import examples, fallback
from kernelkiln.exporter.export_runtime.examples import BuiltCase, sized_cases
from kernelkiln.exporter.export_runtime.reference import under_autocast
from kernelkiln.numerics.trace import CLOSE, FLUSH, Activity, read_samples
from kernelkiln.runtime.gradients import by_autograd
from kernelkiln.runtime.torch_compat import spin_cycles

SAMPLES = 30
FLUSH_CACHES = 4
# The spin holds the stream for about two milliseconds, in which the host queues the whole call.
SPIN_CYCLES, SPIN_NAME = 4 * 10**6, "spin_kernel"
# A round has few enough calls that the driver's queue never makes the host wait.
HOST_CALLS, HOST_ROUNDS = 50, 25
TRACE_EDGE_SECONDS = 0.005

BoundCall = Callable[[], object]


class _ResettableCall:
    """A forward call whose arguments are nested beforehand, and which can be made to start from the same state."""

    def __init__(self, example: BuiltCase, model: Any, inputs: list[Any]) -> None:
        self._example, self._model, self._inputs, self._held = example, model, inputs, example.writable(inputs)
        assert example.form
        self._nesting = example.form.nesting
        self.changes_state = bool(example.form.spec.written or self._nesting.structure.assignments)
        self.reset()

    def __call__(self) -> object:
        return self._model(*self._args, **self._kwargs)

    def reset(self) -> None:
        self._example.reset(self._model)
        for held, before in zip(*map(self._example.written_inputs, (self._held, self._inputs)), strict=True):
            held.copy_(before)
        self._args, self._kwargs = self._nesting.split(self._nesting.arguments(self._held, examples.DEVICE))


def _reset(call: BoundCall) -> bool:
    """Puts back what a call changes. Gives whether there is any such thing."""
    if not (isinstance(call, _ResettableCall) and call.changes_state):
        return False
    call.reset()
    return True


def run(models: Sequence[Any]) -> bool:
    fallback.set_strict()
    print(f"{torch.cuda.get_device_name()}. Medians in µs; device time is with a cold L2 cache.")
    print(f"{'':<44}{'device':>10}{'eager':>10}{'speedup':>9}{'host':>9}{'eager':>9}")
    for model in models:
        for name, case, sizes in sized_cases(model._kiln):
            for suffix, exported, eager in passes(BuiltCase(model, case, sizes)):
                kernel_us, eager_us = device_us(exported), device_us(eager)
                device = f"{kernel_us:>10.2f}{eager_us:>10.2f}{eager_us / kernel_us:>8.2f}x" if kernel_us else "no work"
                host = "".join(f"{us:>9.1f}" for us in host_us(exported, eager))
                print(f"{model._kiln.spec.name}, {name}{suffix}".ljust(44) + f"{device:>29}{host}", flush=True)
    return True


def passes(example: BuiltCase) -> Iterator[tuple[str, BoundCall, BoundCall]]:
    """Yields a label, the exported module's call and the reference's call, for each pass that has a kernel."""
    inputs = example.inputs()

    def forward(model: Any) -> BoundCall:
        return _ResettableCall(example, model, inputs) if example.form else functools.partial(model, *inputs)

    def backward(model: Any) -> BoundCall:
        given, leaves = example.with_gradients(model, inputs)
        outputs = example.outputs(model, given)
        grads = [torch.randn_like(output) if output.requires_grad else None for output in outputs]
        return functools.partial(by_autograd, outputs, grads, leaves, retain_graph=True)

    if example.case.forward is not None:
        with torch.no_grad(), under_autocast(example.case.autocast, examples.DEVICE.type):
            yield "", forward(example.model), forward(example.reference)
    if example.case.backward is not None:
        yield ", backward", backward(example.model), backward(example.reference)


def device_us(call: BoundCall) -> float:
    """Gives the median time from the start of a call's first kernel, copy or fill to the end of its last."""
    flush = torch.zeros(FLUSH_CACHES * torch.cuda.get_device_properties().L2_cache_size // 4, device=examples.DEVICE)
    _reset(call)
    call()
    with warnings.catch_warnings(action="ignore"), profile(activities=[ProfilerActivity.CUDA]) as trace:
        time.sleep(TRACE_EDGE_SECONDS)
        for _ in range(SAMPLES):
            _reset(call)
            flush.sum()
            spin_cycles(SPIN_CYCLES)
            call()
            spin_cycles(0)
            torch.cuda.synchronize()
        time.sleep(TRACE_EDGE_SECONDS)
    events: Any = trace.events()
    samples = read_samples(_activity(event) for event in events if event.device_type == DeviceType.CUDA)
    return statistics.median([sample.time_us for sample in samples] or [0])


def _activity(event: Any) -> Activity:
    """Converts a trace event. torch's spin kernel is both markers: a long spin opens a call, a short one ends it."""
    name, span = event.name, event.time_range
    if SPIN_NAME in name:
        name = FLUSH if span.elapsed_us() > SPIN_CYCLES / 1e4 else CLOSE  # true at any clock rate
    return Activity(round(span.start * 1000), round(span.end * 1000), name)


def host_us(*calls: BoundCall) -> list[float]:
    """Gives each call's median host time. The rounds are interleaved, since a host's speed drifts."""
    rounds: list[list[float]] = [[] for _ in calls]
    for _ in range(HOST_ROUNDS):
        for call, times in zip(calls, rounds, strict=True):
            count = 1 if _reset(call) else HOST_CALLS
            torch.cuda.synchronize()
            began = time.perf_counter()
            for _ in range(count):
                call()
            times.append((time.perf_counter() - began) / count * 1e6)
    return list(map(statistics.median, rounds))
