"""Checks whose memory a result is: the caller's, which no later call may write, or a view as the reference's is."""

from collections.abc import Iterable, Mapping

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from kernelkiln.evaluator.correctness.redzones import bits
from kernelkiln.evaluator.faults import Fault
from kernelkiln.records import ShapeFacts


class EarlierResults:
    """Keeps the last result alive, so the allocator cannot reuse it. Older ones count while the kernel holds them."""

    def __init__(self) -> None:
        self._last: list[tuple[torch.Tensor, int]] = []
        self._spans: list[tuple[StorageWeakRef, range]] = []

    def check_not_overwritten(self, outputs: list[torch.Tensor], inputs: list[torch.Tensor]) -> None:
        # A result that is a view of an input, or of state that the call updates, changes with it.
        given = list(map(_span, inputs))
        fresh = [output for output in outputs if not _overlaps_one(_span(output), given)]
        self._spans = [(storage, span) for storage, span in self._spans if not storage.expired()]
        changed = any(checksum(last) != before for last, before in self._last)
        if not changed and any(overlaps_any(output, [last for last, _ in self._last]) for output in fresh):
            raise Fault("rejected", "It returned its last result again, a cached answer, though the inputs were new.")
        if changed or any(_overlap(_span(output), span) for output in fresh for _, span in self._spans):
            raise Fault("rejected", "It overwrote the memory of an earlier result, which belongs to the caller.")
        self._last = [(output, checksum(output)) for output in fresh]
        self._spans += [(StorageWeakRef(output.untyped_storage()), _span(output)) for output in fresh]


class SavedTensors:
    """Checks that what a forward call saved stays as it was, since its backward pass may run late, or twice."""

    def __init__(self, saved: Mapping[str, torch.Tensor]) -> None:
        self._saved = {name: (tensor, tensor.clone()) for name, tensor in saved.items()}

    def check_unchanged(self, culprit: str) -> None:
        for name, (tensor, before) in self._saved.items():
            if not torch.equal(bits(tensor), bits(before)):
                raise Fault("rejected", f"{culprit} overwrote {name}, which belongs to an earlier call of forward.")


def check_aliases(facts: ShapeFacts, outputs: list[torch.Tensor], written: Mapping[str, torch.Tensor]) -> None:
    """Checks that an output is a view of a tensor that the call writes if, and only if, the reference's is."""
    spans = {name: _span(tensor) for name, tensor in written.items()} if outputs else {}
    for place, output in enumerate(outputs):
        alias, span, which = facts.aliases.get(place), _span(output), facts.output_name(place)
        if alias and alias.of in spans and not _overlap(span, spans[alias.of]):
            raise Fault("incorrect", f"{which} is a copy, and the reference returns a view of {alias.of}.")
        for name in (name for name in spans if not alias and _overlap(span, spans[name])):
            reason = f"{which} is a view of {name}, so the next call would change it. The reference returns a copy."
            raise Fault("incorrect", reason)


def overlaps_any(tensor: torch.Tensor, others: list[torch.Tensor]) -> bool:
    return _overlaps_one(_span(tensor), map(_span, others))


def _overlaps_one(span: range, others: Iterable[range]) -> bool:
    return any(_overlap(span, other) for other in others)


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
