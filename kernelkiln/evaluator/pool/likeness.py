"""What an evaluator can do, and which of several unlike ones a pool keeps."""

from collections.abc import Sequence

from kernelkiln.evaluator.evaluator import Evaluator
from kernelkiln.evaluator.pool import Machine
from kernelkiln.evaluator.workers import sandbox
from kernelkiln.records import Environment


def machine_of(evaluator: Evaluator) -> Machine:
    notes = []
    if not evaluator.environment:
        notes.append(evaluator.missing_compiler or "No GPU here: kernels are built, and emulated on the CPU.")
    if gaps := sandbox.gaps():
        notes.append(f"This system cannot keep a kernel's code from {', '.join(gaps)}.")
    return Machine(
        environment=evaluator.environment,
        gpu=evaluator.gpu,
        can_build=not evaluator.missing_compiler,
        has_sanitizer=evaluator.has_sanitizer,
        notes=tuple(notes),
    )


def choose_environment(found: Sequence[Environment | None], preferred: Environment | None) -> Environment | None:
    """The run's own, or else the commonest. Times from two environments do not compare."""
    return max(found, key=lambda one: (one is not None, one == preferred, found.count(one)))
