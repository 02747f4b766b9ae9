"""What an evaluator can do, and which of several unlike ones a pool keeps."""

from collections.abc import Sequence

from kernelkiln.evaluator.confinement.protections import ALLOWING, gap_words, refuse_unless_allowed
from kernelkiln.evaluator.evaluator import Evaluator
from kernelkiln.evaluator.service import Machine
from kernelkiln.records import Environment


def machine_of(evaluator: Evaluator) -> Machine:
    """Raises Unconfined now, before a request is paid for."""
    refuse_unless_allowed(gaps := evaluator.confinement_gaps)
    notes = []
    if not evaluator.environment:
        notes.append(evaluator.missing_compiler or "No GPU here: kernels are built, and emulated on the CPU.")
    if gaps:
        notes.append(f"{gap_words(gaps)} {ALLOWING} allows that.")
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
