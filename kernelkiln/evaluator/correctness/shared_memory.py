"""Poisons the GPU's shared memory, where a kernel that reads what it has not written would mostly find zeros."""

import functools
from pathlib import Path

from kernelkiln.runtime.gpu import GpuBackend
from kernelkiln.runtime.launch import Launch
from kernelkiln.runtime.sources import Source

THREADS = 1024
# A block takes all of an SM's shared memory, so one for each would do if the scheduler dealt them out evenly.
BLOCKS_PER_SM = 2


def fill_shared_memory(byte: int) -> None:
    """On every SM, in the current stream's order."""
    backend = GpuBackend()
    facts = backend.device_facts()
    size, grid = facts.max_shared_bytes_per_block, (BLOCKS_PER_SM * facts.sm_count, 1, 1)
    arguments = (byte * 0x01010101, size // 4)
    backend.launch(Launch(_source(), "kernelkiln_fill_shared", arguments, grid, (THREADS, 1, 1), size, None, False))


@functools.cache
def _source() -> Source:
    file = Path(__file__).with_suffix(".cu")
    return Source(file.name, file.read_text(encoding="utf-8"))
