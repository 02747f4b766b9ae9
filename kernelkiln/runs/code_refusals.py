"""Extends a refusal from one attempt to the others that hold the same faulty code."""

from collections.abc import Iterable

from kernelkiln.records import CUDA_FILE, Attempt, Verdict
from kernelkiln.records.fingerprint import device_fingerprint, fingerprint

# These tools find faults of the device code. What the others find, a launcher can cause by a wrong size or no zeroing.
DEVICE_CODE_TOOLS = ("racecheck", "synccheck")


def inherited_refusal(attempt: Attempt, refused: Iterable[Attempt]) -> Verdict | None:
    """Returns the first verdict among its task's `refused` attempts that also holds for this attempt's code."""
    if not attempt.kernel or (attempt.verdict and attempt.verdict.refused):
        return None
    for other, verdict in ((other, other.verdict) for other in refused if other.verdict):
        if other.id in (attempt.id, attempt.same_as):
            if verdict.sanitizer_tool:  # the judge would pass it again, on any GPU
                return verdict
        elif shared := _shared_code(attempt, other, verdict.sanitizer_tool):
            reason = f"{shared}, which was refused. {verdict.reason}"
            return verdict.model_copy(update={"reason": reason, "inherited_from": other.id})
    return None


def _shared_code(attempt: Attempt, other: Attempt, tool: str | None) -> str | None:
    """Says what the attempt shares with `other`, or returns None if the fault in `other` need not apply to it."""
    assert attempt.kernel and other.kernel
    if not tool:
        return f"It is tuned from attempt {other.id}" if _tuned_from(attempt) == other.id else None
    if device_fingerprint(attempt.kernel) != device_fingerprint(other.kernel):
        return None
    if tool in DEVICE_CODE_TOOLS and CUDA_FILE in attempt.kernel.files:
        return f"Its {CUDA_FILE} is that of attempt {other.id}"
    is_same = _tuned_from(attempt) == _tuned_from(other) or fingerprint(attempt.kernel) == fingerprint(other.kernel)
    return f"But for any tuned values, its code is that of attempt {other.id}" if is_same else None


def _tuned_from(attempt: Attempt) -> int | None:
    """Returns the id of the attempt that has this one's code before tuning, which may be this one."""
    return attempt.parent if attempt.origin == "tuned" else attempt.same_as or attempt.id
