"""Explains a kernel's time at a shape: what bounds it, and how well its launches fill the GPU."""

import math
from collections.abc import Iterator

from kernelkiln.records import Baselines, Gpu, LaunchFacts, ShapeFacts, ShapeResult, Work
from kernelkiln.records.measurements import LAUNCH_US

WARP = 32
# The same on every GPU that CUDA 13 supports. A warp gets its registers in units of 8 a thread.
REGISTERS_PER_SM, REGISTER_UNIT = 65536, 8
RESERVED_SHARED_BYTES = 1024
# A kernel at this share of the hardware's limit has little left to gain. The best seed kernels reach it.
NEAR_LIMIT = 0.97
# A call that needs under this share of its tensors' bytes is told so.
MOST_BYTES = 0.9
LOW_OCCUPANCY = 0.5
# Past a few waves, a last one that is part empty costs little.
FEW_WAVES, WASTEFUL_TAIL = 4, 0.2


def diagnose(result: ShapeResult, facts: ShapeFacts, baselines: Baselines) -> tuple[str, ...]:
    is_small = result.floor_us < LAUNCH_US
    has_room = not is_small and (result.share_of_limit < NEAR_LIMIT or _loses_to_baseline(result))
    gpu = baselines.environment.gpu
    # Tensor cores are kept busy by a few warps with many registers, so low occupancy is no fault there.
    needs_warps = facts.precision == "float32" or not _is_bound_by_arithmetic(result, facts, baselines)
    launches = (" ".join(_describe_launch(launch, gpu, has_room, needs_warps)) for launch in result.launches)
    return (_describe_bound(result, facts, baselines, is_small), *launches)


def _loses_to_baseline(result: ShapeResult) -> bool:
    baseline = result.fastest_baseline
    return baseline is not None and baseline.interval_us.beats(result.timing.interval_us)


def _is_bound_by_arithmetic(result: ShapeResult, facts: ShapeFacts, baselines: Baselines) -> bool:
    work = baselines.work_of(facts)
    moving_us = work.bytes_moved / baselines.copy_gb_per_s / 1e3
    return bool(work.flops) and not math.isclose(result.floor_us, moving_us, rel_tol=0.05)


def _describe_bound(result: ShapeResult, facts: ShapeFacts, baselines: Baselines, is_small: bool) -> str:
    time_us, count = result.timing.median_us, sum(launch.count for launch in result.launches)
    several = f" It makes {count} launches, each of which adds a microsecond or more." if count > 1 else ""
    if is_small:
        return f"Latency bounds this shape: one short kernel takes about {LAUNCH_US:g} µs.{several}"
    work = baselines.work_of(facts)
    if baselines.has_soft_floor(facts):
        return (
            f"Float32 matmuls bound this shape. It reaches {work.flops / time_us / 1e6:.0f} TFLOP/s, and cuBLAS "
            f"{baselines.tflop_per_s['float32']:.0f} without tensor cores, which is no limit for a kernel.{several}"
        )
    if result.less_work:
        return f"It does less work than the reference, so the floor says nothing of it.{several}"
    if _is_bound_by_arithmetic(result, facts, baselines):
        rate = f"Arithmetic bounds this shape. It reaches {work.flops / time_us / 1e6:.0f} TFLOP/s"
    else:
        rate = (
            f"Memory bounds this shape. It moves {_bytes(work, facts)} at {work.bytes_moved / time_us / 1e3:.0f} GB/s"
        )
    conclusion = "so little is left to gain" if result.share_of_limit >= NEAR_LIMIT else "so there is room"
    if result.share_of_limit >= NEAR_LIMIT and _loses_to_baseline(result):
        conclusion = "but PyTorch is faster, so there is room"
    return f"{rate}, {result.share_of_limit:.0%} of the limit, {conclusion}.{several}"


def _bytes(work: Work, facts: ShapeFacts) -> str:
    if work.bytes_moved > MOST_BYTES * facts.bytes_moved:
        return "the task's bytes"
    return (
        f"the bytes that it needs, {work.bytes_moved / 1e6:.3g} MB of the tensors' {facts.bytes_moved / 1e6:,.0f} MB,"
    )


def _describe_launch(launch: LaunchFacts, gpu: Gpu, has_room: bool, needs_warps: bool) -> Iterator[str]:
    shared = f", {launch.shared_bytes / 1024:.3g} KB of shared memory a block" if launch.shared_bytes else ""
    resources = f"{launch.registers} registers a thread{shared}"
    if launch.threads and launch.blocks_per_sm:
        occupancy = _occupancy(launch.threads, launch.blocks_per_sm, gpu)
        yield (
            f"`{launch.kernel}`: {launch.blocks} blocks of {launch.threads} threads, {resources}; "
            f"an SM holds {launch.blocks_per_sm}, which is {occupancy:.0%} occupancy."
        )
    else:
        yield f"`{launch.kernel}`: {launch.blocks} blocks, {resources}."
    if launch.local_bytes:
        yield (
            f"Each thread has {launch.local_bytes} bytes of local memory: registers spill, "
            "or an array is indexed by a value that the compiler does not know."
        )
    if not has_room:
        return
    if launch.threads and launch.threads % WARP:
        yield "The block is no whole number of warps, so some lanes idle."
    if launch.blocks < gpu.sm_count:
        yield f"The grid leaves {gpu.sm_count - launch.blocks} of {gpu.sm_count} SMs idle."
    elif launch.threads and launch.blocks_per_sm:
        waves = launch.blocks / (launch.blocks_per_sm * gpu.sm_count)
        if needs_warps:
            yield from _describe_occupancy(launch, launch.threads, launch.blocks_per_sm, waves, gpu)
        if 1 < waves < FEW_WAVES and 1 - waves / math.ceil(waves) > WASTEFUL_TAIL:
            yield f"The grid is {waves:.2f} waves, so the last runs part empty."


def _describe_occupancy(launch: LaunchFacts, threads: int, blocks_per_sm: int, waves: float, gpu: Gpu) -> Iterator[str]:
    occupancy = _occupancy(threads, blocks_per_sm, gpu)
    if waves * occupancy < LOW_OCCUPANCY and waves < 1:
        yield f"The grid fills only {waves * occupancy:.0%} of the GPU's thread slots."
    elif occupancy < LOW_OCCUPANCY:
        yield f"Occupancy is held down by {_occupancy_limiter(launch, gpu, _padded(threads), blocks_per_sm)}."


def _padded(threads: int) -> int:
    return WARP * math.ceil(threads / WARP)


def _occupancy(threads: int, blocks_per_sm: int, gpu: Gpu) -> float:
    return blocks_per_sm * _padded(threads) / gpu.max_threads_per_sm


def _occupancy_limiter(launch: LaunchFacts, gpu: Gpu, padded_threads: int, blocks_per_sm: int) -> str:
    registers = REGISTER_UNIT * max(1, math.ceil(launch.registers / REGISTER_UNIT)) * padded_threads
    shared_per_sm = gpu.max_shared_bytes_per_block + RESERVED_SHARED_BYTES
    blocks_allowed = {
        "registers": REGISTERS_PER_SM // registers,
        "shared memory": shared_per_sm // (launch.shared_bytes + RESERVED_SHARED_BYTES),
    }
    # The driver rounds each of these in its own way, hence the margin.
    limit = min(blocks_allowed, key=lambda name: blocks_allowed[name])
    return limit if blocks_allowed[limit] <= 1.25 * blocks_per_sm + 1 else "blocks this small"
