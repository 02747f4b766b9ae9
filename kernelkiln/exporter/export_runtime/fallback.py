"""Reports a call that goes to the PyTorch reference: with one warning, or in strict mode with an error."""

import warnings

from kernelkiln.exporter.export_runtime import explanation
from kernelkiln.exporter.export_runtime.spec import PYTORCH_IS_FASTER
from kernelkiln.runtime.torch_compat import constant_when_traced

MAX_REASON = 300

EMPTY = "the batch is empty"
COPY_DOES_NOT_PAY = "the kernel is not known to gain enough to pay for a copy of these inputs into the verified strides"
NO_BACKWARD_KERNEL = "it has no backward kernel"
# PyTorch is the right choice for these calls, so they neither warn nor raise.
CHOICES = (EMPTY, COPY_DOES_NOT_PAY, NO_BACKWARD_KERNEL, PYTORCH_IS_FASTER)

strict = False
_warned: set[tuple[str, type[Warning]]] = set()


class NoKernel(Exception):
    """No kernel may run this call, so it goes to the reference. The message is the reason."""


class InterruptedWrite(RuntimeError):
    """A kernel that writes in place failed. The reference cannot take over, since it might repeat some writes."""


class Unverified(RuntimeError):
    """Raised in strict mode by a call that would have gone to the PyTorch reference."""


class FallbackWarning(UserWarning):
    """An operation runs the PyTorch reference. Each operation warns once."""


class UnmeasuredWarning(UserWarning):
    """A kernel passed its self-test on an architecture that it was not judged or timed on, and runs there."""


def set_strict(enabled: bool = True) -> bool:
    """Has this package's operations raise `Unverified` rather than fall back. Returns the previous setting."""
    global strict
    before, strict = strict, bool(enabled)
    return before


def fall_back(name: str, reason: str, direction: explanation.Direction = "forward") -> None:
    if not reason.startswith(CHOICES):
        if strict:
            raise Unverified(f"{name} has no kernel for this call: {reason}.")
        warn_once(name, f"{name} runs the PyTorch reference: {reason}.")
    explanation.record(name, direction, "PyTorch", reason)


@constant_when_traced
def warn_once(name: str, message: str, unmeasured: bool = False) -> None:
    category = UnmeasuredWarning if unmeasured else FallbackWarning
    if (name, category) not in _warned:
        _warned.add((name, category))
        warnings.warn(message, category, stacklevel=2)
