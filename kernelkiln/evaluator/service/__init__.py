"""Where a run's builds and GPU work are done. A job and its result are values, so a pool can be anywhere."""

from concurrent.futures import Future
from typing import Protocol

from kernelkiln.evaluator.service.jobs import Job, JobResult
from kernelkiln.records import Environment, Gpu, Record


class Machine(Record):
    """What a pool can do. All its GPUs have one environment."""

    environment: Environment | None
    gpu: Gpu
    """What kernels are built for."""
    slots: int = 1
    """Jobs that it works on at once."""
    can_build: bool = True
    has_sanitizer: bool = False
    notes: tuple[str, ...] = ()
    """A pool whose machines come and go adds to them, and changes its slots."""


class Pool(Protocol):
    @property
    def machine(self) -> Machine: ...

    def submit(self, job: Job) -> "Future[JobResult]":
        """Returns at once. A job changes nothing outside caches, so one that is lost can be done again."""
