"""The two kinds of actor, as they run on a cluster's nodes."""

import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path

from kernelkiln import errors
from kernelkiln.evaluator.building import artifacts
from kernelkiln.evaluator.building.artifacts import BuildArtifacts
from kernelkiln.evaluator.building.build_queue import BuildQueue
from kernelkiln.evaluator.evaluator import Evaluator
from kernelkiln.evaluator.interfaces import HardwareFactory, new_gpu_hardware
from kernelkiln.evaluator.service import Machine
from kernelkiln.evaluator.service.devices import NO_DEVICE, WITHOUT_GPU, choose_devices
from kernelkiln.evaluator.service.environment_match import machine_of
from kernelkiln.evaluator.service.executor import perform
from kernelkiln.evaluator.service.jobs import Job, JobResult, Prepare, kernels_of
from kernelkiln.evaluator.workers.client import ForkServer
from kernelkiln.evaluator.workers.limits import Limits
from kernelkiln.records import Gpu, Record

JUDGING_PARTS, SOURCE_SUFFIXES = ("evaluator", "records", "runtime", "tasks"), (".py", ".h", ".cu", ".cpp")


class ActorInfo(Record):
    machine: Machine
    toolchain: str
    is_shared: bool = False
    """A process from outside Ray uses the GPU."""


@functools.cache
def code_digest() -> str:
    """Installs from two commits can have one version number."""
    package = Path(errors.__file__).parent
    files = sorted(file for part in JUDGING_PARTS for file in (package / part).rglob("*"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files if file.suffix in SOURCE_SUFFIXES)).hexdigest()


class Actor:
    def code(self) -> str:
        """Also the sign of life."""
        return code_digest()

    def close(self) -> None:
        """Breaks off what is under way."""


class GpuActor(Actor):
    """Has one GPU, which Ray names in CUDA_VISIBLE_DEVICES."""

    hardware: HardwareFactory = staticmethod(new_gpu_hardware)
    _evaluator: Evaluator

    def open(self, target: Gpu, has_gpu: bool) -> ActorInfo:
        choice = choose_devices() if has_gpu else WITHOUT_GPU
        self._evaluator = evaluator = Evaluator(target, hardware=self.hardware, device=choice.devices[0])
        return ActorInfo(
            machine=machine_of(evaluator), toolchain=evaluator.builds.toolchain, is_shared=bool(choice.notes)
        )

    def perform(self, job: Job, built: Sequence[BuildArtifacts | None]) -> tuple[JobResult, bool]:
        """The result, and whether a worker was killed during the job, as when its node is going down."""
        if not isinstance(job, Prepare):
            self._evaluator.builds.shelf.put(job.cubins)
            for kernel, parcel in zip(kernels_of(job), built, strict=False):
                if parcel:
                    artifacts.unpack(self._evaluator.builds, job.task, kernel, job.timeout, parcel)
        return perform(self._evaluator, job), "killed" in self._evaluator.fault_codes

    def close(self) -> None:
        if "_evaluator" in vars(self):
            self._evaluator.__exit__()


class BuildActor(Actor):
    """Builds several kernels at once on one node's CPUs, and sees no GPU."""

    _builds: BuildQueue

    def __init__(self) -> None:
        self._server = ForkServer(Limits(), NO_DEVICE)

    def open(self, gpu: Gpu, for_real: bool) -> str:
        self._builds = BuildQueue(self._server, gpu, for_real)
        return self._builds.toolchain

    def build(self, job: Job) -> list[BuildArtifacts | None]:
        assert not isinstance(job, Prepare)
        self._builds.shelf.put(job.cubins)
        return [artifacts.pack(self._builds, job.task, job.facts, kernel, job.timeout) for kernel in kernels_of(job)]

    def close(self) -> None:
        self._server.close()
