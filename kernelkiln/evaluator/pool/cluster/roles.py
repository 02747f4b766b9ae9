"""The two kinds of actor, as they run on a cluster's nodes."""

import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path

from kernelkiln import errors
from kernelkiln.evaluator.building import parcels
from kernelkiln.evaluator.building.builds import Builds
from kernelkiln.evaluator.building.parcels import Parcel
from kernelkiln.evaluator.evaluator import GPU_BENCH, Evaluator
from kernelkiln.evaluator.pool import Machine
from kernelkiln.evaluator.pool.devices import NO_DEVICE, WITHOUT_GPU, choose_devices
from kernelkiln.evaluator.pool.jobs import Job, Prepare, Result, kernels_of
from kernelkiln.evaluator.pool.likeness import machine_of
from kernelkiln.evaluator.pool.perform import perform
from kernelkiln.evaluator.workers.client import ForkServer
from kernelkiln.evaluator.workers.limits import Limits
from kernelkiln.records import Gpu, Record

JUDGING_PARTS, SOURCE_SUFFIXES = ("evaluator", "records", "runtime", "tasks"), (".py", ".h", ".cu", ".cpp")


class Offer(Record):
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


class Role:
    def code(self) -> str:
        """Also the sign of life."""
        return code_digest()

    def close(self) -> None:
        """Breaks off what is under way."""


class Referee(Role):
    """Has one GPU, which Ray names in CUDA_VISIBLE_DEVICES."""

    bench = GPU_BENCH
    _evaluator: Evaluator

    def open(self, target: Gpu, has_gpu: bool) -> Offer:
        choice = choose_devices() if has_gpu else WITHOUT_GPU
        self._evaluator = evaluator = Evaluator(target, bench=self.bench, device=choice.devices[0])
        return Offer(machine=machine_of(evaluator), toolchain=evaluator.builds.toolchain, is_shared=bool(choice.notes))

    def perform(self, job: Job, built: Sequence[Parcel | None]) -> Result:
        if not isinstance(job, Prepare):
            self._evaluator.builds.shelf.put(job.cubins)
            for kernel, parcel in zip(kernels_of(job), built, strict=False):
                if parcel:
                    parcels.unpack(self._evaluator.builds, job.task, kernel, job.timeout, parcel)
        return perform(self._evaluator, job)

    def close(self) -> None:
        if "_evaluator" in vars(self):
            self._evaluator.__exit__()


class Workshop(Role):
    """Builds several kernels at once on one node's CPUs, and sees no GPU."""

    _builds: Builds

    def __init__(self) -> None:
        self._server = ForkServer(Limits(), NO_DEVICE)

    def open(self, gpu: Gpu, for_real: bool) -> str:
        self._builds = Builds(self._server, gpu, for_real)
        return self._builds.toolchain

    def build(self, job: Job) -> list[Parcel | None]:
        assert not isinstance(job, Prepare)
        self._builds.shelf.put(job.cubins)
        return [parcels.pack(self._builds, job.task, job.facts, kernel, job.timeout) for kernel in kernels_of(job)]

    def close(self) -> None:
        self._server.close()
