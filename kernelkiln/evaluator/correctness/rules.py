"""Rules on how a kernel behaves, apart from the values that it gives."""

import contextlib
from collections.abc import Iterator

from kernelkiln.evaluator.faults import Refusal


@contextlib.contextmanager
def at_shape(shape: str, detail: str = "") -> Iterator[None]:
    """Adds the place to a refusal's reason. A compiler's lines stand as they are."""
    try:
        yield
    except Refusal as refusal:
        if refusal.status == "compile_error":
            raise
        place = f"At shape {shape}" + (f", {detail}" if detail else "")
        raise Refusal(refusal.status, f"{place}: {refusal.reason}") from None


@contextlib.contextmanager
def on_a_later_call() -> Iterator[None]:
    """For checks that repeat what the kernel has passed."""
    try:
        yield
    except Refusal as refusal:
        if refusal.status != "incorrect":
            raise
        raise Refusal("incorrect", f"It is right at first, and goes wrong on later calls. {refusal.reason}") from None


def launches_a_kernel(launches: int, backward: bool = False) -> None:
    if not launches:
        method = "backward" if backward else "forward"
        raise Refusal(
            "rejected", f"{method} launched no kernel of its own. Calls to PyTorch and libraries do not count."
        )


def launches_succeed(error: str | None) -> None:
    if error:
        raise Refusal(
            "incorrect",
            f"A kernel launch failed and nothing checked it, so the kernel never ran: {error}. "
            "Look at its grid, its shared memory and its block, which has at most 1024 threads.",
        )
