"""Chooses the calls by which a special variation is checked at one shape, so that no value hides another."""

from kernelkiln.evaluator.correctness.input_variations import INTEGER_ENDS, NON_FINITE, PLACES, Variation
from kernelkiln.evaluator.correctness.reference import Reference
from kernelkiln.evaluator.correctness.special_values import count_rows

# Where a mask falls is random, and it leaves a mean loss finite only if it misses the row's target.
MASK_TRIES = 4


def special_calls(reference: Reference, variation: Variation) -> list[Variation]:
    """Raises whatever the reference raises on such inputs."""
    if variation.change in INTEGER_ENDS and not reference.can_be_steered(variation):
        return []
    saturates = reference.saturates(variation)
    if variation.change not in NON_FINITE:
        return [variation]
    apart = {place: variation.model_copy(update={"place": place}) for place in PLACES}
    shapes = [given.tensor.shape for given in reference.facts.inputs if given.tensor and given.name in variation.inputs]
    has_few_rows = min(map(count_rows, shapes)) < len(PLACES)
    if not saturates:
        return list(apart.values()) if has_few_rows else [variation]
    if variation.change == "nan":  # one that is kept would hide one that is dropped
        return [apart["start"], apart["end"], apart["inside"]]
    telling = [own for own in apart.values() if not all(reference.saturates(own) for _ in range(MASK_TRIES))]
    return telling or [variation]
