"""Holds the snapshot of a user's workload, and starts the workers that run it."""

import ast
import contextlib
import functools
import hashlib
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from kernelkiln.errors import InputError, SetupError
from kernelkiln.evaluator.confinement.allowlist import TaskModules
from kernelkiln.evaluator.confinement.landlock import FileAccess
from kernelkiln.evaluator.confinement.sandbox import SHARED_MEMORY
from kernelkiln.evaluator.faults import Fault
from kernelkiln.evaluator.interfaces import HardwareFactory, new_gpu_hardware
from kernelkiln.evaluator.workers.calls import import_name
from kernelkiln.evaluator.workers.client import ForkServer, Worker, WorkerLost, worker_environment
from kernelkiln.evaluator.workers.limits import MB, Limits
from kernelkiln.tasks.source import parse_source
from kernelkiln.tasks.text import read_code
from kernelkiln.workloads.interfaces import (
    ModelDevice,
    OwnCodeApi,
    VariantApi,
    new_own_code_worker,
    new_variant_worker,
)

# Downloading a model, or autotuning all of it, can take far longer than anything that a task does.
MODEL_SECONDS = 4 * 3600
# A worker's scratch folder holds Inductor's cache for a whole model, and the results of the recorded calls.
LIMITS = Limits(scratch_bytes=32 * 1024 * MB)
# Inductor's pool of processes keeps its locks in shared memory, and CUDA names each one's threads under /proc.
COMPILE_POOL = FileAccess(writable=(Path("/proc"),), writable_by_name=(SHARED_MEMORY,))
# These would change how the model is compiled or timed, so no worker gets them.
TORCH_VARIABLES = ("TORCH", "PYTORCH", "TRITON", "CUDA", "NVIDIA")


@dataclass(frozen=True)
class WorkloadFile:
    path: Path
    source: str

    @classmethod
    def read(cls, path: Path) -> Self:
        parse_source(source := read_code(path), path)
        return cls(path, source)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def digest(self) -> str:
        """A hash of the code, without its comments and layout."""
        return hashlib.sha256(ast.unparse(parse_source(self.source, self.path)).encode()).hexdigest()


@dataclass(frozen=True)
class LiveWorkload:
    model: Any
    run: Callable[..., object]

    @property
    def name(self) -> str:
        return type(self.model).__name__

    @property
    def digest(self) -> str:
        from kernelkiln.workloads.snapshot import architecture_digest

        return architecture_digest(self.model)


UserWorkload = WorkloadFile | LiveWorkload


@dataclass(frozen=True)
class WorkerKinds:
    """What makes the workers and their hardware. Tests replace these."""

    hardware: HardwareFactory = new_gpu_hardware
    own_code: Callable[[], OwnCodeApi] = new_own_code_worker
    variant: Callable[[], VariantApi] = new_variant_worker


class WorkloadSession(contextlib.AbstractContextManager["WorkloadSession"]):
    """The snapshot is taken at first need, in a private folder, and deleted when the session ends."""

    def __init__(
        self, workload: UserWorkload, device: str | None, kinds: WorkerKinds, deadline: float = math.inf
    ) -> None:
        self.workload, self._kinds, self._server = workload, kinds, ForkServer(LIMITS, device)
        self._server.deadline = deadline
        self.shared = self._server.folder / "model"
        """The folder that every variant may read."""
        self.shared.mkdir()

    def __exit__(self, *_: object) -> None:
        self._server.close()

    @contextlib.contextmanager
    def own_code(self) -> Iterator[tuple[OwnCodeApi, ModelDevice]]:
        """Starts a worker for the user's own code. That code's faults become InputErrors."""
        given = worker_environment()
        variables = {
            key: value for key, value in os.environ.items() if key not in given and not key.startswith(TORCH_VARIABLES)
        }
        with self._server.start(self._kinds.own_code) as worker, self.blaming_workload():
            worker.seconds = MODEL_SECONDS
            yield worker.api, worker.api.open(import_name(self._kinds.hardware), variables, Path.cwd())

    @contextlib.contextmanager
    def blaming_workload(self) -> Iterator[None]:
        try:
            yield
        except Fault as fault:
            raise (SetupError if fault.code else InputError)(f"{self.workload.name}: {fault.reason}") from None
        except WorkerLost as lost:
            raise SetupError(f"{self.workload.name}: Its process {lost.how}") from None

    @property
    def snapshot(self) -> Path:
        return self._taken[0]

    @functools.cached_property
    def _taken(self) -> tuple[Path, TaskModules]:
        """The snapshot's file, and the user's modules that loading it imports."""
        file = self.shared / "snapshot.pt"
        if isinstance(workload := self.workload, WorkloadFile):
            with self.own_code() as (worker, _):
                return file, worker.take_snapshot(workload.path.resolve(), workload.source, file)
        from kernelkiln.workloads.snapshot import save_workload

        with self.blaming_workload():
            return file, save_workload(workload.model, workload.run, file)

    @functools.cached_property
    def compile_cache(self) -> Path:
        """The folder in which baselines keep what torch.compile makes, so that a later judging finds it."""
        from kernelkiln.runtime.cache import cache_folder  # it loads torch, which a profile's caller does not need

        with contextlib.suppress(OSError):
            lasting = cache_folder().resolve() / "model_compile" / self.workload.digest
            lasting.mkdir(mode=0o700, parents=True, exist_ok=True)
            if os.access(lasting, os.W_OK):
                return lasting
        (temporary := self.shared / "compile").mkdir()
        return temporary

    def start_variant(self, has_kernels: bool) -> Worker[VariantApi]:
        """Only a baseline can write the compile cache, since other variants load code from it."""
        if has_kernels:
            access = FileAccess(readable=(self.shared, self.compile_cache))
        else:
            access = FileAccess(readable=(self.shared,), writable=(self.compile_cache,)) | COMPILE_POOL
        return self._server.start_for_model(self._kinds.variant, self._taken[1], access, has_limits=has_kernels)
