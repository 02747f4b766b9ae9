"""What a newly forked worker does to confine itself: its folders, its variables, its limits and its sandbox."""

import contextlib
import os
import resource
import sys
import tempfile
from pathlib import Path

from kernelkiln.evaluator.confinement.imports import link_modules
from kernelkiln.evaluator.confinement.installed import devices
from kernelkiln.evaluator.confinement.landlock import FileAccess
from kernelkiln.evaluator.workers.client import Confinement
from kernelkiln.evaluator.workers.limits import Limits
from kernelkiln.runtime.cache import cache_folder

# Relative, because Triton's cache records its own paths and is handed from one worker to the next.
TRITON_CACHE = {"TRITON_CACHE_DIR": "triton"}
SCRATCH_FOLDERS = ("TMPDIR", "TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "PYTORCH_KERNEL_CACHE_PATH")
COMPILE_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "PYTORCH_KERNEL_CACHE_PATH", "CUDA_CACHE_PATH")
# Their files are named by a hash of their source, so a worker that cannot list them finds only its own kernel's.
BUILD_CACHES = ("cubins", "extensions", "triton")


def confine(confinement: Confinement, installed: FileAccess, server_folder: Path) -> None:
    """The working folder must be the worker's scratch folder."""
    scratch = Path.cwd()
    os.environ.update(TRITON_CACHE | dict.fromkeys(SCRATCH_FOLDERS, str(scratch)))
    tempfile.tempdir = None
    if confinement.limits:
        _limit(confinement.limits)

    link_modules(confinement.modules, links := scratch.with_name("modules"))
    for entry in sys.path:  # or Python would still find modules there that can no longer be read
        sys.path_importer_cache.pop(entry, None)
    sys.path.insert(0, str(links))
    os.environ["PYTHONPATH"] = os.pathsep.join([str(links), os.environ["PYTHONPATH"]])

    own = FileAccess(
        writable=(scratch, *(_keep_compiled_graphs() if confinement.keeps_compiled_graphs else ())),
        readable=(links, _made(server_folder / "tile")),
        readable_by_name=tuple(_made(root / name) for root in (cache_folder(), server_folder) for name in BUILD_CACHES),
    )
    sandbox = confinement.sandbox
    access = sandbox.access | confinement.modules.access | installed | devices() | own
    sandbox.model_copy(update={"access": access}).enter()


def _limit(limits: Limits) -> None:
    # One write can outrun the server's next look.
    for limit, size in ((resource.RLIMIT_FSIZE, 2 * limits.scratch_bytes), (resource.RLIMIT_CORE, 0)):
        with contextlib.suppress(ValueError):  # it is lower already
            resource.setrlimit(limit, (size, size))
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def _keep_compiled_graphs() -> list[Path]:
    """Not in torch's own cache: that holds code, which the user's programs would load unconfined."""
    if not os.access(folder := _made(cache_folder() / "torch_compile"), os.W_OK):
        return []
    os.environ.update(dict.fromkeys(COMPILE_CACHES, str(folder)))
    return [folder]


def _made(folder: Path) -> Path:
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder
