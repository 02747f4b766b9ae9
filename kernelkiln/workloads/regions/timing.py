"""Compiles a region alone, and times it with the GPU's caches as they are in the model.

There, a region's activations have just been written and its code has just run for another layer, so both are in L2.
Its weights and caches were last read a whole step ago, and are not.
"""

import itertools
import statistics
import time
from collections.abc import Callable

import torch

from kernelkiln.evaluator.timing.timer import Timer
from kernelkiln.exporter.export_runtime.graph_nodes import storage_of, value_of
from kernelkiln.runtime.strides import clone_with_strides
from kernelkiln.workloads.regions.recorder import RegionCall

SAMPLES = 5
# A sample is this many calls in a row, of which only the first finds its activations and its code cold.
CALLS_PER_SAMPLE = 8
# Weights of this size are several times any L2, so calls can share them and still read them from memory.
SELF_EVICTING_BYTES = 256 * 2**20


class CompiledRegion:
    """Holds no inputs between its methods, since those of all regions might not fit in memory together."""

    def __init__(self, call: RegionCall) -> None:
        self._call, inputs = call, call.region.inputs
        self._compiled = torch.compile(call.function.forward, dynamic=False)
        needed = call.region.needs_gradients
        self._differentiated = [place for place, node in enumerate(inputs) if needed and value_of(node).requires_grad]
        # Autograd lets no one write a leaf.
        self._copied = {place for place in self._differentiated if inputs[place] in call.written}
        # A cache's length must start each call as it did in the model, or the call would write past the cache's end.
        self._counters = {inputs.index(node) for node in call.written if not value_of(node).is_floating_point()}
        held = {storage_of(node) for node in call.calls.graph.module.graph.find_nodes(op="placeholder")}
        self._cold = {place for place, node in enumerate(inputs) if storage_of(node) in held}
        self._passes(call.new_inputs(), [])()

    def time_us(self, timer: Timer) -> float:
        """Gives the time in which the GPU is busy with one call, and so none of the gaps between its kernels."""
        shared, gradients = self._call.new_inputs(), list[torch.Tensor]()
        cold = self._cold if sum(shared[place].nbytes for place in self._cold) < SELF_EVICTING_BYTES else set()
        renewed = cold | self._counters
        inputs = [
            [clone_with_strides(own) if place in renewed else own for place, own in enumerate(shared)]
            for _ in range(CALLS_PER_SAMPLE)
        ]
        calls = [self._passes(own, gradients) for own in inputs]

        def in_a_row() -> None:
            for call in calls:
                call()

        began = time.perf_counter()
        in_a_row()
        timer.expect(time.perf_counter() - began)
        timer.start()
        for _ in range(SAMPLES):
            for own, place in itertools.product(inputs, self._counters):
                own[place].copy_(shared[place])
            timer.time(in_a_row)
        times_us = [sample.busy_us or sample.time_us for sample in timer.finish(())]
        # A region that Inductor reduces to views launches nothing, and so gives no sample.
        return statistics.median(times_us or [0]) / CALLS_PER_SAMPLE

    def _passes(self, inputs: list[torch.Tensor], gradients: list[torch.Tensor]) -> Callable[[], object]:
        """Gives a call of both passes. The first call fills `gradients`, for the outputs."""
        wanted = [inputs[place].requires_grad_() for place in self._differentiated]

        def passes() -> object:
            with self._call.under_autocast(), torch.set_grad_enabled(bool(wanted)):
                outputs = self._compiled(*(own.clone() if at in self._copied else own for at, own in enumerate(inputs)))
            if not (through := [output for output in outputs if output.requires_grad]):
                return outputs
            gradients[:] = gradients or map(torch.ones_like, through)
            return torch.autograd.grad(through, wanted, gradients, allow_unused=True)

        return passes
