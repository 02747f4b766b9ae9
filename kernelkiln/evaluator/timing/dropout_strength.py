"""Checks a baseline whose dropout has masks of its own, by how far that dropout moves its results."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from kernelkiln.evaluator.correctness.reference import Reference
from kernelkiln.evaluator.faults import Fault
from kernelkiln.numerics.comparison import root_mean_square

# The distance goes as the square root of the rate, so twice or half the rate is past this factor.
MAX_FACTOR = 1.25
# With this many dropped values, and this many values in a result, two masks' distances are within a few percent.
MIN_DROPPED, MIN_VALUES = 500, 1024
# Under this share of a result's size, rounding is a good part of the distance.
MIN_DISTANCE = 0.03


def check(reference: Reference, inputs: list[Any], results: Sequence[torch.Tensor]) -> None:
    """Raises Fault unless each result is as far from the one in eval mode as the reference's own result is."""
    facts, modes = reference.facts, {module: module.training for module in reference.model.modules()}
    dropped = reference.native(inputs)
    reference.model.eval()
    plain = reference.native(inputs)
    for module, mode in modes.items():
        module.training = mode
    has_large_masks = all(math.prod(draw.shape) * min(draw.p, 1 - draw.p) >= MIN_DROPPED for draw in facts.dropouts)
    for number, (result, expected, without) in enumerate(zip(results, dropped, plain, strict=True)):
        if not result.is_floating_point():
            continue
        if bool(expected.float().isfinite().all()) and not bool(result.float().isfinite().all()):
            raise Fault("incorrect", f"{facts.output_name(number)} has NaN or infinity in training mode.")
        found, wanted = (root_mean_square(values.float() - without.float()) for values in (result, expected))
        can_tell = (
            has_large_masks and result.numel() >= MIN_VALUES and wanted > MIN_DISTANCE * root_mean_square(without)
        )
        if can_tell and not wanted / MAX_FACTOR <= found <= wanted * MAX_FACTOR:
            how = f"is moved {found / wanted:.2f} times as far by its dropout as by the reference's"
            raise Fault("incorrect", f"{facts.output_name(number)} {how}.")
