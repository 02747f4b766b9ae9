"""Rules on how a kernel behaves, apart from the values that it gives."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from kernelkiln.evaluator.faults import Refusal

if TYPE_CHECKING:
    import torch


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


def launches_a_kernel(launches: int) -> None:
    if not launches:
        raise Refusal("rejected", "forward launched no kernel of its own.")


def leaves_input_unchanged(name: str, given: "torch.Tensor", now: "torch.Tensor") -> None:
    if not bool(((given == now) | (given.isnan() & now.isnan())).all()):
        raise Refusal("rejected", f"It changed its input {name}, which belongs to the caller.")


def returns_new_memory(
    outputs: Sequence["torch.Tensor"], earlier: Sequence["torch.Tensor"], inputs: Sequence["torch.Tensor"]
) -> None:
    """`earlier` are the last call's outputs, still alive, so the allocator cannot have reused them."""
    taken = {tensor.data_ptr() for tensor in earlier if tensor.numel()}
    taken -= {tensor.data_ptr() for tensor in inputs}
    if any(output.data_ptr() in taken for output in outputs):
        raise Refusal("rejected", "It returned the memory of its last result, overwriting what the caller holds.")
