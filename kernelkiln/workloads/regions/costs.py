"""Gives each region's time in the compiled model, and its floor.

Inductor fuses within a span and never across a library call, so a graph's time is the sum over those two kinds of
region, each compiled alone. A module's time is that of the spans and calls in it, with a share of any that it cuts.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.utils.flop_counter import FlopCounterMode

from kernelkiln.evaluator.gpu.tf32_flags import tf32_settings
from kernelkiln.exporter.export_runtime.graph_nodes import is_library_call, short_name
from kernelkiln.exporter.export_runtime.graph_regions import COMPUTING, GraphRegion
from kernelkiln.records import Environment
from kernelkiln.records.measurements import LAUNCH_US
from kernelkiln.runtime.strides import distinct
from kernelkiln.tasks.capture.checks import first_line
from kernelkiln.workloads.regions.forward_source import common_path
from kernelkiln.workloads.regions.recorder import GraphCalls, RegionCall, result_tensors
from kernelkiln.workloads.regions.timing import CompiledRegion

ESTIMATED_GPU = "NVIDIA H100"
# The H100 SXM's data sheet: bandwidth, and dense TFLOP/s.
ESTIMATED_GB_PER_S = 3350.0
ESTIMATED_TFLOP_PER_S = {"float16": 989.0, "bfloat16": 989.0, "tf32": 495.0, "float32": 67.0, "float64": 67.0}
# A backward pass has two matmuls for each forward one, and moves about twice the bytes.
BOTH_PASSES = 3
# These read or write only as much of their table as their result, or their source, holds.
GATHERS = ("embedding", "index_select", "gather", "getitem")


class Cost(NamedTuple):
    time_us: float
    floor_us: float


class RegionCosts:
    """Measures with `hardware`, or estimates if there is no `environment`."""

    def __init__(self, graphs: Sequence[GraphCalls], hardware: Any, environment: Environment | None) -> None:
        """Compiles the regions. Call `measure` next."""
        self._hardware, self._environment = hardware, environment
        self._gb_per_s = ESTIMATED_GB_PER_S
        self._tflop_per_s = functools.cache(hardware.tflop_per_s) if environment else ESTIMATED_TFLOP_PER_S.__getitem__
        self._node_times = functools.cache(self._share_out)
        self._matmul_us = functools.cache(self._matmul_time)
        self._distinct: dict[object, RegionCall] = {}
        for calls in graphs:
            for _, key, call in _timed_parts(calls):
                self._distinct.setdefault(key, call)
        self._compiled: dict[object, CompiledRegion] = {}
        self.notes: list[str] = []
        for key, call in self._distinct.items():
            if environment and not call.region.why_not_replaceable:
                try:
                    self._compiled[key] = CompiledRegion(call)
                except Exception as error:  # one odd operator must not cost the whole profile
                    self.notes.append(f"The time of {_described(call.region)} is an estimate: {first_line(error)}")

    def measure(self) -> None:
        """Does all that needs the GPU to itself."""
        measured = {}
        if self._environment:
            timer, self._gb_per_s = self._hardware.timer(self._environment.timer), self._hardware.copy_gb_per_s()
            measured = {key: compiled.time_us(timer) for key, compiled in self._compiled.items()}
        # Estimating every region also measures the matmul rates now, which the floors need later.
        self._times = {key: self._estimated_us(own.region, own.calls) for key, own in self._distinct.items()} | measured

    def of(self, region: GraphRegion, calls: GraphCalls) -> Cost:
        shares = self._node_times(calls)
        return Cost(sum(shares.get(node, 0) for node in region.body), self._floor_us(region, calls))

    def graph_us(self, calls: GraphCalls) -> float:
        return sum(self._node_times(calls).values())

    def _share_out(self, calls: GraphCalls) -> dict[Node, float]:
        shares: dict[Node, float] = {}
        for region, key, _ in _timed_parts(calls):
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


def _timed_parts(calls: GraphCalls) -> Iterator[tuple[GraphRegion, object, RegionCall]]:
    """Yields each library call and span, with a key and a call that it shares with all that take the same time."""
    for region in (own for own in calls.graph.regions if own.kind != "module"):
        call = RegionCall(calls.graph.first_equal[region], calls)
        yield region, (region.fingerprint, *call.integers), call


def _described(region: GraphRegion) -> str:
    return f"{short_name(region.body[-1])} in {common_path(region.body) or 'the model'}"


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
