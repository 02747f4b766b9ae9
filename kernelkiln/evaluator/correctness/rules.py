"""Rules on how a kernel behaves, apart from the values that it gives."""

import contextlib
from collections.abc import Iterator

from kernelkiln.evaluator.faults import Fault


@contextlib.contextmanager
def at_shape(shape: str, detail: str = "") -> Iterator[None]:
    """Adds the place to a refusal's reason. A compiler's lines stand as they are."""
    try:
        yield
    except Fault as fault:
        if fault.status == "compile_error":
            raise
        place = f"At shape {shape}" + (f", {detail}" if detail else "")
        raise fault.but(reason=f"{place}: {fault.reason}") from None


@contextlib.contextmanager
def on_a_later_call() -> Iterator[None]:
    """For checks that repeat what the kernel has passed."""
    try:
        yield
    except Fault as fault:
        if fault.status != "incorrect":
            raise
        raise fault.but(
            status="incorrect", reason=f"It is right at first, and goes wrong on later calls. {fault.reason}"
        ) from None


def launches_a_kernel(launches: int, backward: bool = False) -> None:
    if not launches:
        method = "backward" if backward else "forward"
        raise Fault("rejected", f"{method} launched no kernel of its own. Calls to PyTorch and libraries do not count.")


def launches_succeed(error: str | None) -> None:
    if error:
        raise Fault(
            "incorrect",
            f"A kernel launch failed and nothing checked it, so the kernel never ran: {error}. "
            "Look at its grid, its shared memory and its block, which has at most 1024 threads.",
        )
