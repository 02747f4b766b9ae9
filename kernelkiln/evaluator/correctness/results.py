"""Checks the rule that a result belongs to the caller, so that no later call may write to it."""

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from kernelkiln.evaluator.correctness.redzones import bits
from kernelkiln.evaluator.faults import Fault


class EarlierResults:
    """Keeps the last result alive, so the allocator cannot reuse it. Older ones count while the kernel holds them."""

    def __init__(self) -> None:
        self._last: list[tuple[torch.Tensor, int]] = []
        self._spans: list[tuple[StorageWeakRef, range]] = []

    def check_not_overwritten(self, outputs: list[torch.Tensor], inputs: list[torch.Tensor]) -> None:
        # A result that is a view of an input, or of state that the call updates, changes with it.
        fresh = [output for output in outputs if not overlaps_any(output, inputs)]
        self._spans = [(storage, span) for storage, span in self._spans if not storage.expired()]
        changed = any(checksum(last) != before for last, before in self._last)
        if not changed and any(overlaps_any(output, [last for last, _ in self._last]) for output in fresh):
            raise Fault("rejected", "It returned its last result again, a cached answer, though the inputs were new.")
        if changed or any(_overlap(_span(output), span) for output in fresh for _, span in self._spans):
            raise Fault("rejected", "It overwrote the memory of an earlier result, which belongs to the caller.")
        self._last = [(output, checksum(output)) for output in fresh]
        self._spans += [(StorageWeakRef(output.untyped_storage()), _span(output)) for output in fresh]


def overlaps_any(tensor: torch.Tensor, others: list[torch.Tensor]) -> bool:
    return any(_overlap(_span(tensor), _span(other)) for other in others)


def checksum(tensor: torch.Tensor) -> int:
    """Sums a tensor's bits with wrap-around, since a wider sum would copy a tensor that can be gigabytes."""
    return int((pattern := bits(tensor)).sum(dtype=pattern.dtype))


def _span(tensor: torch.Tensor) -> range:
    if not tensor.numel():
        return range(0)
    last = sum((side - 1) * stride for side, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.dtype.itemsize)


def _overlap(first: range, second: range) -> bool:
    return max(first.start, second.start) < min(first.stop, second.stop)
