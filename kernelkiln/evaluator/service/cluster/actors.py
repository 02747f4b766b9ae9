"""Defines the two kinds of actor that run on a cluster's nodes."""

import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path

from kernelkiln import errors
from kernelkiln.evaluator.building.build_queue import BuildArtifacts, BuildQueue
from kernelkiln.evaluator.evaluator import Evaluator
from kernelkiln.evaluator.interfaces import HardwareFactory, new_gpu_hardware
from kernelkiln.evaluator.service import Machine, machine_of
from kernelkiln.evaluator.service.devices import NO_DEVICE, WITHOUT_GPU, choose_devices
from kernelkiln.evaluator.service.jobs import Job, JobResult, Prepare, kernels_of, perform
from kernelkiln.evaluator.workers.client import ForkServer
from kernelkiln.evaluator.workers.limits import Limits
from kernelkiln.records import Gpu, Record
from kernelkiln.tasks import data_files

JUDGING_PARTS = ("evaluator", "numerics", "records", "runtime", "tasks")
SOURCE_SUFFIXES = (".py", ".h", ".cu", ".cpp")


class ActorInfo(Record):
    machine: Machine
    toolchain: str
    is_shared: bool = False
    """Whether a process from outside Ray uses the GPU."""


@functools.cache
def code_digest() -> str:
    """A hash of the code that judges, since installs from two commits can have one version number."""
    package = Path(errors.__file__).parent
    files = sorted(file for part in JUDGING_PARTS for file in (package / part).rglob("*"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files if file.suffix in SOURCE_SUFFIXES)).hexdigest()


class Actor:
    def code(self) -> str:
        """Returns the hash of this node's kernelkiln. Callers also use it to see that the actor is alive."""
        return code_digest()

    def keep_data(self, content: bytes) -> None:
        """Takes one of a task's data files, which jobs name only by its digest."""
        data_files.offer(data_files.describe(content), Actor, lambda: content)

    def close(self) -> None:
        """Aborts the work that is under way."""


class GpuActor(Actor):
    """Does jobs on one GPU, which Ray names in CUDA_VISIBLE_DEVICES."""

    hardware: HardwareFactory = staticmethod(new_gpu_hardware)
    _evaluator: Evaluator

    def open(self, target: Gpu, has_gpu: bool) -> ActorInfo:
        choice = choose_devices() if has_gpu else WITHOUT_GPU
        is_shared = bool(choice.notes)
        self._evaluator = evaluator = Evaluator(target, hardware=self.hardware, device=choice.devices[0])
        return ActorInfo(machine=machine_of(evaluator), toolchain=evaluator.builds.toolchain, is_shared=is_shared)

    def perform(self, job: Job, built: Sequence[BuildArtifacts | None]) -> tuple[JobResult, bool]:
        """Returns the result, and whether a worker was killed during the job, as when its node is going down."""
        if not isinstance(job, Prepare):
            self._evaluator.builds.cubin_store.put(job.cubins)
            for kernel, artifacts in zip(kernels_of(job), built, strict=False):
                if artifacts:
                    self._evaluator.builds.unpack(job.task, kernel, job.timeout, artifacts)
        return perform(self._evaluator, job), self._evaluator.lost_a_worker

    def close(self) -> None:
        if "_evaluator" in vars(self):
            self._evaluator.__exit__()


class BuildActor(Actor):
    """Builds several kernels at once on one node's CPUs, and sees no GPU."""

    _builds: BuildQueue

    def __init__(self) -> None:
        self._server = ForkServer(Limits(), NO_DEVICE)

    def open(self, gpu: Gpu, has_gpu: bool) -> str:
        self._builds = BuildQueue(self._server, gpu, has_gpu)
        return self._builds.toolchain

    def build(self, job: Job) -> list[BuildArtifacts | None]:
        assert not isinstance(job, Prepare)
        self._builds.cubin_store.put(job.cubins)
        return [self._builds.pack(job.task, job.facts, kernel, job.timeout) for kernel in kernels_of(job)]

    def close(self) -> None:
        self._server.close()
