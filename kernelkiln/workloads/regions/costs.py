"""Gives each region's time in the compiled model, and its floor.

Inductor fuses within a span and never across a library call, so a graph's time is the sum over those two kinds of
region, each compiled alone. A module's time is that of the spans and calls in it, with a share of any that it cuts.
"""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.utils.flop_counter import FlopCounterMode

from kernelkiln.evaluator.gpu.tf32_flags import tf32_settings
from kernelkiln.exporter.export_runtime.graph_nodes import is_library_call, short_name, value_of
from kernelkiln.exporter.export_runtime.graph_regions import COMPUTING, GraphRegion
from kernelkiln.records import Environment
from kernelkiln.records.measurements import LAUNCH_US
from kernelkiln.runtime.strides import distinct
from kernelkiln.workloads.regions.recorder import GraphCalls, RegionCall, result_tensors

ESTIMATED_GPU = "NVIDIA H100"
# The H100 SXM's data sheet: bandwidth, and dense TFLOP/s.
ESTIMATED_GB_PER_S = 3350.0
ESTIMATED_TFLOP_PER_S = {"float16": 989.0, "bfloat16": 989.0, "tf32": 495.0, "float32": 67.0, "float64": 67.0}
# A backward pass has two matmuls for each forward one, and moves about twice the bytes.
BOTH_PASSES = 3
# These read or write only as much of their table as their result, or their source, holds.
GATHERS = ("embedding", "index_select", "gather", "getitem")
WARM_CALLS, TIMED_CALLS = 2, 9


class Cost(NamedTuple):
    time_us: float
    floor_us: float


class RegionCosts:
    """Measures with `hardware`, or estimates if there is no `environment`."""

    def __init__(self, hardware: Any, environment: Environment | None) -> None:
        self._hardware, self._timer = hardware, environment and hardware.timer(environment.timer)
        self._gb_per_s = hardware.copy_gb_per_s() if environment else ESTIMATED_GB_PER_S
        self._tflop_per_s = functools.cache(hardware.tflop_per_s) if environment else ESTIMATED_TFLOP_PER_S.__getitem__
        self._times: dict[object, float] = {}
        self._node_times = functools.cache(self._share_out)
        self._matmul_us = functools.cache(self._matmul_time)

    def of(self, region: GraphRegion, calls: GraphCalls) -> Cost:
        shares = self._node_times(calls)
        return Cost(sum(shares.get(node, 0) for node in region.body), self._floor_us(region, calls))

    def graph_us(self, calls: GraphCalls) -> float:
        return sum(self._node_times(calls).values())

    def _share_out(self, calls: GraphCalls) -> dict[Node, float]:
        shares: dict[Node, float] = {}
        for region in (own for own in calls.graph.regions if own.kind != "module"):
            call = RegionCall(calls.graph.first_equal[region], calls)
            if (key := (region.fingerprint, *call.integers)) not in self._times:
                is_timed = self._timer and not region.why_not_replaceable
                self._times[key] = self._measured_us(call) if is_timed else self._estimated_us(call.region, calls)
            working = [node for node in region.body if region.roles[node] in COMPUTING]
            shares |= dict.fromkeys(working, self._times[key] / len(working))
        return shares

    def _floor_us(self, region: GraphRegion, calls: GraphCalls) -> float:
        results = sum(tensor.nbytes for tensor in result_tensors(calls, region.outputs))
        moved = results + sum(_bytes_used(node, region, calls) for node in region.inputs)
        matmuls_us = sum(self._matmul_us(node, calls) for node in region.body if is_library_call(node))
        passes, launches = (BOTH_PASSES, 2) if region.needs_gradients else (1, 1)
        return launches * LAUNCH_US + passes * max(moved / self._gb_per_s / 1e3, matmuls_us)

    def _estimated_us(self, region: GraphRegion, calls: GraphCalls) -> float:
        """Takes each kernel to run at the floor. A span needs one kernel for each size among its results."""
        kernels = len({tensor.numel() for tensor in result_tensors(calls, region.outputs)}) or 1
        return self._floor_us(region, calls) + (kernels - 1) * LAUNCH_US

    def _matmul_time(self, node: Node, calls: GraphCalls) -> float:
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda own: _as_float32(calls.shapes[own]))
        function: Any = getattr(torch.Tensor, str(node.target)) if node.op == "call_method" else node.target
        with FlopCounterMode(display=False) as counter, contextlib.suppress(RuntimeError):  # it has no meta kernel
            function(*args, **kwargs)
        if not (flops := counter.get_total_flops()):
            return 0
        precision = str(result_tensors(calls, [node])[0].dtype).removeprefix("torch.")
        matmul_tf32, convolution_tf32 = tf32_settings()
        if precision == "float32" and (convolution_tf32 if "conv" in short_name(node) else matmul_tf32):
            precision = "tf32"
        return float(flops / self._tflop_per_s(precision if precision in ESTIMATED_TFLOP_PER_S else "bfloat16") / 1e6)

    def _measured_us(self, call: RegionCall) -> float:
        timed, timer = _compiled_passes(call), self._timer
        assert timer
        for _ in range(WARM_CALLS):
            began = time.perf_counter()
            timed()
        timer.expect(time.perf_counter() - began)
        timer.start()
        for _ in range(TIMED_CALLS):
            timer.time(timed)
        return float(statistics.median(sample.time_us for sample in timer.finish(())))


def _compiled_passes(call: RegionCall) -> Callable[[], object]:
    region, inputs = call.region, call.new_inputs()
    marked = [
        place for place, node in enumerate(region.inputs) if region.needs_gradients and value_of(node).requires_grad
    ]
    wanted = [inputs[place].requires_grad_() for place in marked]
    copied = {place for place in marked if region.inputs[place] in call.written}  # autograd lets no one write a leaf

    compiled, gradients = torch.compile(call.function, dynamic=False), list[torch.Tensor]()

    def passes() -> object:
        with call.under_autocast(), torch.set_grad_enabled(bool(wanted)):
            outputs = compiled(*(own.clone() if place in copied else own for place, own in enumerate(inputs)))
        if not (through := [output for output in outputs if output.requires_grad]):
            return outputs
        gradients[:] = gradients or map(torch.ones_like, through)
        return torch.autograd.grad(through, wanted, gradients, allow_unused=True)

    return passes


def _as_float32(value: Any) -> Any:
    """Makes the dtypes agree without autocast."""
    return value.float() if torch.is_tensor(value) and value.is_floating_point() else value


def _bytes_used(node: Node, region: GraphRegion, calls: GraphCalls) -> int:
    whole = sum(distinct(tensor).nbytes for tensor in result_tensors(calls, [node]))
    users = [user for user in node.users if user in region.body]
    if all(short_name(user) in GATHERS for user in users):
        return min(whole, sum(tensor.nbytes for tensor in result_tensors(calls, users)))
    if all(short_name(user) == "index_copy_" and user.args[0] is node for user in users):
        return min(
            whole, sum(tensor.nbytes for tensor in result_tensors(calls, [own.all_input_nodes[-1] for own in users]))
        )
    return whole
