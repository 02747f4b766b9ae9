"""Describes the GPUs that a kernel can be built for when none is present: by name, or by compute capability."""

import re

from kernelkiln.errors import InputError
from kernelkiln.records import Gpu

DEFAULT_GPU = "H100"

# Threads per SM, and KB of shared memory per block, as CCCL's arch_traits.h gives them.
LIMITS = {
    (7, 5): (1024, 64),
    (8, 0): (2048, 163),
    (8, 6): (1536, 99),
    (8, 7): (1536, 163),
    (8, 8): (1536, 99),
    (8, 9): (1536, 99),
    (9, 0): (2048, 227),
    (10, 0): (2048, 227),
    (10, 3): (2048, 227),
    (10, 7): (1024, 227),
    (11, 0): (1536, 227),
    (12, 0): (1536, 99),
    (12, 1): (1536, 99),
}
# Compute capability, SMs, MB of L2 and GB of memory. The figures are those of the SXM parts.
KNOWN_GPUS = {
    "A100": ((8, 0), 108, 40, 80),
    "L40S": ((8, 9), 142, 96, 48),
    "RTX4090": ((8, 9), 128, 72, 24),
    "H100": ((9, 0), 132, 50, 80),
    "H200": ((9, 0), 132, 60, 140),
    "B200": ((10, 0), 148, 126, 180),
}
# A compute capability does not fix these. Launchers are given them in a dry run, and prompts leave them out.
ASSUMED_SMS, ASSUMED_L2_MB = 64, 32
CAPABILITY = re.compile(r"(?:SM_?|COMPUTE_?)?([1-9][0-9]?)\.?([0-9])A?")


def known_memory(gpu: Gpu) -> int | None:
    figures = KNOWN_GPUS.get(gpu.name.removeprefix("NVIDIA "))
    return figures[-1] * 2**30 if figures else None


def known_gpu(name: str | float) -> Gpu:
    """Describes the GPU called `name`: one of KNOWN_GPUS, or a compute capability such as 8.6 or sm_86."""
    key = str(name).upper().removeprefix("NVIDIA").replace(" ", "")
    if key in KNOWN_GPUS:
        capability, sm_count, l2_mb, _ = KNOWN_GPUS[key]
        title = f"NVIDIA {key}"
    elif match := CAPABILITY.fullmatch(key):
        capability, sm_count, l2_mb = (int(match[1]), int(match[2])), ASSUMED_SMS, ASSUMED_L2_MB
        title = Gpu.generic_name(capability)
    else:
        raise InputError(
            f"Unknown GPU {name}. Choose from {', '.join(KNOWN_GPUS)}, or give its compute capability, such as 8.6. "
            "`nvidia-smi --query-gpu=compute_cap --format=csv` prints that."
        )
    threads, shared_kb = LIMITS.get(capability) or _limits_of_newer(capability)
    return Gpu(
        name=title,
        capability=capability,
        sm_count=sm_count,
        max_threads_per_sm=threads,
        max_shared_bytes_per_block=shared_kb * 2**10,
        l2_bytes=l2_mb * 2**20,
    )


def _limits_of_newer(capability: tuple[int, int]) -> tuple[int, int]:
    """Gives a capability that NVRTC supports and LIMITS lacks the lowest limits in that table."""
    if capability not in (supported := nvrtc_capabilities()):
        listed = ", ".join(f"{major}.{minor}" for major, minor in supported)
        raise InputError(f"NVRTC does not build for compute capability {capability[0]}.{capability[1]}. Use {listed}.")
    return min(LIMITS.values())


def nvrtc_capabilities() -> list[tuple[int, int]]:
    try:
        from cuda.bindings import nvrtc

        return [divmod(number, 10) for number in nvrtc.nvrtcGetSupportedArchs()[1]]
    except (ImportError, RuntimeError, OSError):  # without NVRTC, prompts can still be written
        return list(LIMITS)
