"""Rules on a kernel's launches, and the context that is added to a fault's reason."""

import contextlib
from collections.abc import Iterator

from kernelkiln.evaluator.faults import Fault


@contextlib.contextmanager
def at_shape(shape: str, detail: str = "") -> Iterator[None]:
    """Prefixes a fault's reason with the shape and `detail`. A compiler's error is left as it is."""
    try:
        yield
    except Fault as fault:
        if fault.status == "compile_error":
            raise
        where = f"At shape {shape}" + (f", {detail}" if detail else "")
        raise fault.but(reason=f"{where}: {fault.reason}") from None


@contextlib.contextmanager
def at_a_sample() -> Iterator[None]:
    """Gives a fault the code `in_range`, unless it has another: the kernel got through the named shapes."""
    try:
        yield
    except Fault as fault:
        fault.code = fault.code or "in_range"
        raise


@contextlib.contextmanager
def on_a_later_call() -> Iterator[None]:
    """Wraps a check that the kernel has passed before, and says so if the result is now wrong."""
    try:
        yield
    except Fault as fault:
        if fault.status != "incorrect":
            raise
        raise fault.but(reason=f"It is right at first, and goes wrong on later calls. {fault.reason}") from None


def check_kernel_launched(launches: int, backward: bool = False) -> None:
    if not launches:
        method = "backward" if backward else "forward"
        raise Fault("rejected", f"{method} launched no kernel of its own. Calls to PyTorch and libraries do not count.")


def check_launches_succeeded(error: str | None) -> None:
    if error:
        raise Fault(
            "incorrect",
            f"A kernel launch failed and nothing checked it, so the kernel never ran: {error}. "
            "Look at its grid, its shared memory and its block, which has at most 1024 threads.",
        )
