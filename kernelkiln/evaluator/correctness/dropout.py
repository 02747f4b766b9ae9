"""Gives the reference the dropout masks that a kernel must draw, and says how a kernel's masks are wrong."""

import math
from collections.abc import Sequence

import torch

from kernelkiln.evaluator import task_source
from kernelkiln.evaluator.faults import Fault
from kernelkiln.records import ShapeFacts
from kernelkiln.runtime.dropout import DropoutMode, philox_state

# A measured share is put down to chance while it is within this many standard deviations.
DEVIATIONS = 6
# Two rows of this many elements, dropped at any common rate, are never equal by chance.
MIN_ROW = 256
HOW_TO_DRAW = (
    "Dropout must drop exactly what the reference drops: call philox_state() once in each forward, "
    "and take the mask from kiln::Dropout, by each element's row-major index."
)


def state_after_seeding(seed: int, device: torch.device) -> torch.Tensor:
    """Gives what `philox_state` draws first once torch has this seed. The generators are left as they were."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        task_source.seed(seed, device)
        return philox_state(device)


def check_generator_advanced(seed: int, device: torch.device) -> None:
    if torch.equal(philox_state(device), state_after_seeding(seed, device)):
        reason = "It leaves torch's generator as it found it, so every call would drop the same elements."
        raise Fault("incorrect", f"{reason} {HOW_TO_DRAW}")


class CachedDropout(DropoutMode):
    """Keeps one seed's masks, since a comparison runs the reference many times."""

    def __init__(self, seed: int, device: torch.device) -> None:
        super().__init__(state_after_seeding(seed, device))
        self.seed, self._masks = seed, dict[int, torch.Tensor]()

    def keep(self, like: torch.Tensor, p: float, draw: int) -> torch.Tensor:
        if draw not in self._masks:
            self._masks[draw] = super().keep(like, p, draw)
        return self._masks[draw].clone()


def mask_fault(facts: ShapeFacts, results: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> str | None:
    """Names what is wrong with a mask, where a result shows it: one in which the reference has a zero for each drop."""
    for draw in facts.dropouts:
        margin = DEVIATIONS * math.sqrt(draw.p * (1 - draw.p) / max(math.prod(draw.shape), 1))
        for result, wanted in zip(results, expected, strict=True):
            if result.shape != draw.shape or not result.is_floating_point() or not result.numel():
                continue
            dropped, should_be = result.float() == 0, wanted.float() == 0
            if abs(_share(should_be) - draw.p) > margin or torch.equal(dropped, should_be):
                continue
            rows = dropped.reshape(-1, draw.shape[-1] if draw.shape else 1)
            if rows.shape[1] >= MIN_ROW and 0 < _share(rows[0]) < 1 and bool((rows[1:] == rows[0]).all(1).any()):
                return "Its mask repeats from one row to another, and every element must be dropped independently."
            if abs(_share(dropped) - draw.p) > margin:
                return f"It drops {_share(dropped):.1%} of the values, and the rate is {draw.p:.1%}."
            if facts.backward:
                return "Its backward pass has another mask than the forward pass. Save the state for backward."
            return "Its mask has the right rate, and does not follow from this call's seed and offset."
    return None


def _share(mask: torch.Tensor) -> float:
    return int(mask.sum()) / mask.numel()
