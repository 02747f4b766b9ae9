"""Finds NVRTC and the CUDA headers."""

import functools
import hashlib
from dataclasses import dataclass
from pathlib import Path

from .errors import ToolchainError

INCLUDE_FOLDER = Path(__file__).with_name("include")
REMEDY = "On Linux, install it with: pip install 'cuda-toolkit[cccl,crt,cudart,nvrtc]==13.*' cuda-bindings"

# Each header package, with a file that changes in each of its releases.
HEADER_PACKAGES = {"cudart": "cuda_runtime_api.h", "cccl": "cuda/std/__cccl/version.h", "nvcc": "crt/host_config.h"}


@dataclass(frozen=True)
class Toolchain:
    version: str
    include_dirs: tuple[Path, ...]
    fingerprint: str
    """The fingerprint differs between any two toolchains that could compile the same source differently."""


@functools.cache
def find_toolchain() -> Toolchain:
    try:
        from cuda import pathfinder
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
        library = Path(pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path)
    except (ImportError, RuntimeError, OSError) as error:
        raise ToolchainError(f"NVRTC, the CUDA compiler library, is missing. {REMEDY}") from error

    # Patch releases share a version number and a file name, but hardly a size.
    digest = hashlib.sha256(f"{major}.{minor} {library.stat().st_size}".encode())
    folders: list[Path] = []
    for package, header in HEADER_PACKAGES.items():
        # The wheels put crt/ beside cudart's headers, and those must win over a system toolkit's.
        folder = next((known for known in folders if (known / header).exists()), None)
        if folder is None:
            found = pathfinder.find_nvidia_header_directory(package)
            if found is None or not Path(found, header).exists():
                raise ToolchainError(f"The CUDA header {header} is missing. {REMEDY}")
            folders.append(folder := Path(found))
        digest.update((folder / header).read_bytes())
    for shim in sorted(INCLUDE_FOLDER.iterdir()):
        digest.update(shim.name.encode() + shim.read_bytes())
    return Toolchain(f"{major}.{minor}", (INCLUDE_FOLDER, *folders), digest.hexdigest())
