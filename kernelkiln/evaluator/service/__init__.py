"""Does the jobs of `eval` and `run` in a pool of GPUs. Jobs and results are values, so a pool can be anywhere."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Protocol

from kernelkiln.evaluator.confinement.protections import UNCONFINED_VARIABLE, describe_gaps, refuse_unless_allowed
from kernelkiln.evaluator.evaluator import Evaluator
from kernelkiln.evaluator.service.jobs import Job, JobResult
from kernelkiln.records import Environment, Gpu, Record


class Machine(Record):
    """Describes what a pool can do. All its GPUs have one environment."""

    environment: Environment | None
    gpu: Gpu
    """The GPU that kernels are built for."""
    slots: int = 1
    """How many jobs the pool works on at once."""
    can_build: bool = True
    has_sanitizer: bool = False
    notes: tuple[str, ...] = ()
    """Messages for the user. A pool whose machines come and go adds to them, and changes `slots`."""


class Pool(Protocol):
    @property
    def machine(self) -> Machine: ...

    def submit(self, job: Job) -> "Future[JobResult]":
        """Queues a job and returns at once. A job changes only caches, so a lost one can be done again."""


def machine_of(evaluator: Evaluator) -> Machine:
    """Describes an evaluator. Raises Unconfined now, before any request to a model is paid for."""
    refuse_unless_allowed(gaps := evaluator.confinement_gaps)
    notes = []
    if not evaluator.environment:
        untimed = f"No GPU here: kernels are compiled for {evaluator.gpu.name}, and are not timed."
        notes.append(evaluator.missing_compiler or untimed)
    if gaps:
        notes.append(f"{describe_gaps(gaps)} {UNCONFINED_VARIABLE} allows that.")
    return Machine(
        environment=evaluator.environment,
        gpu=evaluator.gpu,
        can_build=not evaluator.missing_compiler,
        has_sanitizer=evaluator.has_sanitizer,
        notes=tuple(notes),
    )


def choose_environment(found: Sequence[Environment | None], preferred: Environment | None) -> Environment | None:
    """Chooses `preferred`, or else the commonest environment, since times from two do not compare."""
    return max(found, key=lambda one: (one is not None, one == preferred, found.count(one)))
