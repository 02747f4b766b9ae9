"""Gives the same input values other addresses, strides and streams."""

from typing import TYPE_CHECKING, Literal

from kernelkiln.records.verdicts import VECTOR_BYTES

if TYPE_CHECKING:
    import torch

Layout = Literal["moved", "late", "early_start", "other_stream", "barely_aligned", "strided", "transposed", "offset"]

REQUIRED: dict[Layout, str] = {
    "moved": "on inputs at another address",
    "late": "on inputs that the current stream has yet to write (does it work on a stream that does not wait for it?)",
    "early_start": "with the kernel ahead of each dependent launch held back (does every thread wait for it before it "
    "reads or writes a tensor?)",
}
# The offset comes last, because a misaligned access ends the process.
PROBED: dict[Layout, str] = {
    "other_stream": "a stream other than the default one",
    "barely_aligned": f"inputs aligned to only {VECTOR_BYTES} bytes",
    "strided": "strided inputs",
    "transposed": "transposed inputs",
    "offset": "offset inputs",
}
# In these layouts the inputs are written on the current stream after a delay.
DELAYED: tuple[Layout, ...] = ("late", "other_stream")
# An export lays out a backward call's tensors itself, so no other probe would tell it anything.
PROBED_BACKWARD: tuple[Layout, ...] = ("other_stream", "barely_aligned")


def zeros_in_layout(layout: Layout, like: "torch.Tensor") -> "torch.Tensor":
    """Allocates a tensor in a layout. It holds zeros, which are in range if they are read as indices."""
    if layout == "strided" and like.ndim:
        return like.new_zeros(*like.shape, 2)[..., 0]
    if layout == "transposed" and like.ndim > 1:
        return like.new_zeros(like.mT.shape).mT
    offset = {"offset": 1, "barely_aligned": VECTOR_BYTES // like.dtype.itemsize}.get(layout, 0)
    last = sum((size - 1) * stride for size, stride in zip(like.shape, like.stride(), strict=True))
    return like.new_zeros((last + 1 if like.numel() else 0) + offset).as_strided(like.shape, like.stride(), offset)
