"""Lets several copies of a model compile at once, each in its worker. Nothing is timed until all have finished."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

Result = TypeVar("Result")

GB = 2**30
MAX_COPIES = 6
# CUDA graphs keep a pool of their own, beside the memory of an eager run. The rest is a process's own.
GPU_FACTOR, GPU_BYTES_PER_PROCESS, HOST_BYTES_PER_PROCESS = 2, 2 * GB, 8 * GB
CORES_PER_COPY = 2


def copies_that_fit(eager_bytes: int, free_gpu_bytes: int, free_host_bytes: int) -> int:
    """Says how many compiled copies of a model may exist at once, given the GPU memory that an eager run takes."""
    by_gpu = free_gpu_bytes // (GPU_FACTOR * eager_bytes + GPU_BYTES_PER_PROCESS)
    by_cores = (os.cpu_count() or 1) // CORES_PER_COPY
    return max(1, min(by_gpu, free_host_bytes // HOST_BYTES_PER_PROCESS, by_cores, MAX_COPIES))


def run_together(calls: Sequence[Callable[[], Result]]) -> list[Future[Result]]:
    """Makes calls to workers at the same time, and waits for all of them."""
    threads = ThreadPoolExecutor(len(calls))
    try:
        wait(futures := [threads.submit(call) for call in calls])
    finally:
        threads.shutdown(wait=False)  # after Ctrl-C, a thread ends when its worker is closed
    return futures
