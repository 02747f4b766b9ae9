"""What happens when a call is outside what was verified: one warning, or in strict mode an error."""

import warnings
from collections.abc import Callable
from typing import TypeVar

Function = TypeVar("Function", bound=Callable[..., object])

strict = False
_warned: set[tuple[str, type[Warning]]] = set()


class Declined(Exception):
    """The call must go to the reference, for this reason."""


class Unverified(RuntimeError):
    """In strict mode, a call that would have gone to the PyTorch reference."""


class FallbackWarning(UserWarning):
    """An operation runs the PyTorch reference. Each says so once."""


class UnmeasuredWarning(UserWarning):
    """A kernel runs on an architecture that it was not judged on."""


def set_strict(enabled: bool = True) -> bool:
    """Has this package's operations raise `Unverified` rather than fall back. Gives the setting from before."""
    global strict
    before, strict = strict, bool(enabled)
    return before


def while_tracing(function: Function) -> Function:
    """As `torch.compiler.assume_constant_result`, which takes over a second to import."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def fall_back(name: str, reason: str) -> None:
    if strict:
        raise Unverified(f"{name} has no kernel for this call: {reason}.")
    warn_once(name, f"{name} runs the PyTorch reference: {reason}.")


@while_tracing
def warn_once(name: str, words: str, unmeasured: bool = False) -> None:
    category = UnmeasuredWarning if unmeasured else FallbackWarning
    if (name, category) not in _warned:
        _warned.add((name, category))
        warnings.warn(words, category, stacklevel=2)
