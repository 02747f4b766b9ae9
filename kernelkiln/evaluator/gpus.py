"""GPUs that a kernel can be built for when none is present. The figures are those of the SXM parts."""

from kernelkiln.errors import InputError
from kernelkiln.records import Gpu
from kernelkiln.tasks.text import suggest

DEFAULT_GPU = "H100"

# Compute capability, SMs, threads an SM, KB of shared memory a block, MB of L2, GB of memory.
KNOWN_GPUS = {
    "A100": ((8, 0), 108, 2048, 163, 40, 80),
    "L40S": ((8, 9), 142, 1536, 99, 96, 48),
    "RTX4090": ((8, 9), 128, 1536, 99, 72, 24),
    "H100": ((9, 0), 132, 2048, 227, 50, 80),
    "H200": ((9, 0), 132, 2048, 227, 60, 140),
    "B200": ((10, 0), 148, 2048, 227, 126, 180),
}


def known_memory(gpu: Gpu) -> int | None:
    figures = KNOWN_GPUS.get(gpu.name.removeprefix("NVIDIA "))
    return figures[-1] * 2**30 if figures else None


def known_gpu(name: str) -> Gpu:
    key = name.upper().removeprefix("NVIDIA").replace(" ", "")
    if key not in KNOWN_GPUS:
        raise InputError(f"Unknown GPU {name}.{suggest('', KNOWN_GPUS)}")
    capability, sm_count, threads, shared_kb, l2_mb, _ = KNOWN_GPUS[key]
    return Gpu(
        name=f"NVIDIA {key}",
        capability=capability,
        sm_count=sm_count,
        max_threads_per_sm=threads,
        max_shared_bytes_per_block=shared_kb * 2**10,
        l2_bytes=l2_mb * 2**20,
    )
