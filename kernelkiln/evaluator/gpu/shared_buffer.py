"""Lays out the one buffer that the referee shares with a candidate worker: inputs, weights and outputs."""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from kernelkiln.evaluator import loading
from kernelkiln.evaluator.correctness.redzones import bits
from kernelkiln.records import ShapeFacts, TaskFacts, TensorFacts
from kernelkiln.records.verdicts import ALLOCATOR_BYTES
from kernelkiln.runtime.strides import copy_into

# A buffer that ends part-way through a GPU page is slow to read from the process that imports it:
# on an H200, kernels and baselines took up to a third longer, each by its own amount.
PAGE_BYTES = 2**21
# Each input has a red zone on both sides. The pattern is NaN in every float type, so a stray read shows too.
REDZONE_BYTES, REDZONE = 2**14, 0x7FFE

SEED = TensorFacts(shape=(), strides=(), dtype="int64", size_bytes=8)

BufferSlicer = Callable[[int, int], torch.Tensor]
"""Returns the buffer's bytes at an offset and length, as a tensor with a storage of its own."""


def buffer_bytes(facts: TaskFacts) -> int:
    def needed(shape: ShapeFacts) -> int:
        redzones = sum(2 * REDZONE_BYTES + _alignment(arg.tensor) for arg in shape.inputs if arg.tensor)
        tensors = len(shape.inputs) + len(shape.state) + len(shape.outputs) + 2 * len(shape.writes) + 1
        return shape.bytes_held + redzones + ALLOCATOR_BYTES * tensors

    shapes = (
        *facts.shapes.values(),
        *(case.facts for case in (*facts.in_range, *facts.timed_sizes, *facts.neighbours)),
    )
    return _round_up(max(map(needed, shapes)), PAGE_BYTES)


def _alignment(facts: TensorFacts) -> int:
    """Aligns a tensor as torch's allocator does, since how two inputs share memory channels affects the time."""
    return PAGE_BYTES if facts.size_bytes >= PAGE_BYTES else ALLOCATOR_BYTES


def _round_up(size: int, step: int) -> int:
    return -(-size // step) * step


class SharedBuffer:
    """Views the buffer as one shape's tensors. Both processes compute the same layout from the shape's facts."""

    def __init__(self, facts: ShapeFacts, slicer: BufferSlicer, device: torch.device) -> None:
        self._slicer, self._device, self._offset = slicer, device, 0
        self._redzones: dict[str, list[torch.Tensor]] = {}
        self._with_gaps: dict[str, tuple[torch.Tensor, TensorFacts]] = {}
        self.inputs: list[Any] = loading.arguments(facts, self._place_input)
        self.state = {name: self._place(tensor) for name, tensor in (facts.state | facts.updated_state).items()}
        """The module's weights and state before a call. `updated_state` receives the state after it."""
        self.updated_state = {name: self._place(tensor) for name, tensor in facts.updated_state.items()}
        self.outputs = [self._place(tensor) for tensor in facts.outputs]
        written = (value for arg, value in zip(facts.inputs, self.inputs, strict=True) if arg.name in facts.writes)
        self.results: list[torch.Tensor] = [*self.outputs, *written, *self.updated_state.values()]
        self.generator_seed = self._place(SEED) if facts.dropouts else None
        """What a candidate worker seeds torch with before a call."""

    def fill_redzones(self) -> None:
        for side in itertools.chain(*self._redzones.values()):
            side.fill_(REDZONE)
        for span, _ in self._with_gaps.values():
            span.view(torch.int16).fill_(REDZONE)

    def input_with_damaged_redzone(self) -> str | None:
        """The gaps in a strided input count too, since they hold the caller's other data."""
        for name, (span, facts) in self._with_gaps.items():
            blanked, blank = span.clone(), torch.full_like(span.view(torch.int16), REDZONE).view(torch.uint8)
            copy_into(bits(_viewed(blanked, facts)), bits(_viewed(blank, facts)))
            if not torch.equal(blanked, blank):
                return name
        if not self._redzones:
            return None
        sides = torch.cat(list(itertools.chain(*self._redzones.values()))).view(len(self._redzones), -1)
        return next(itertools.compress(self._redzones, (sides != REDZONE).any(1).tolist()), None)

    def _place_input(self, name: str, facts: TensorFacts) -> torch.Tensor:
        self._offset = _round_up(self._offset + REDZONE_BYTES, _alignment(facts))
        before = self._slicer(self._offset - REDZONE_BYTES, REDZONE_BYTES)
        end = self._offset + _round_up(facts.span_bytes, 2)
        if facts.span_bytes > facts.size_bytes:
            self._with_gaps[name] = self._slicer(self._offset, end - self._offset), facts
        tensor = self._place(facts)
        self._offset += REDZONE_BYTES
        self._redzones[name] = [side.view(torch.int16) for side in (before, self._slicer(end, REDZONE_BYTES))]
        return tensor

    def _place(self, facts: TensorFacts) -> torch.Tensor:
        if not facts.size_bytes:
            return loading.allocate(facts, self._device)
        content = self._slicer(self._offset, facts.span_bytes)
        self._offset += _round_up(facts.span_bytes, ALLOCATOR_BYTES)
        return _viewed(content, facts)


def _viewed(content: torch.Tensor, facts: TensorFacts) -> torch.Tensor:
    return content.view(getattr(torch, facts.dtype)).as_strided(facts.shape, facts.strides)
