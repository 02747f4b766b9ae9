"""Gives a task's ranges: those that the user states, and those that its examples span."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pydantic

from kernelkiln.errors import InputError
from kernelkiln.records import SizeRange
from kernelkiln.tasks.capture.sizes import Sizes

# No kernel asks for a size to be a multiple of more than this.
MAX_MULTIPLE = 256

Bounds = tuple[int, int] | tuple[int, int, int]
"""The least and the greatest size, both included, and optionally what every size is a multiple of."""
ErrorAt = Callable[[Mapping[str, Any]], str | None]
"""Runs the task with these sizes in place of the main example's, and gives its error."""


def parse_ranges(ranges: object) -> dict[str, SizeRange]:
    form = 'ranges must be a dict such as {"x_dim1": (1, 4096)}, or with (8, 4096, 8) for multiples of 8'
    if not isinstance(ranges, Mapping):
        raise InputError(f"{form}.")
    parsed = {}
    for name, bounds in ranges.items():
        if not isinstance(name, str) or not isinstance(bounds, tuple | list) or len(bounds) not in (2, 3):
            raise InputError(f"{form}.")
        try:
            parsed[name] = SizeRange(**dict(zip(("min", "max", "multiple_of"), bounds, strict=False)))
        except pydantic.ValidationError as error:
            reason = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise InputError(f"The range of {name} cannot be {bounds!r}: {reason}.") from None
    return parsed


def by_size(stated: Mapping[str, SizeRange], sizes: Sizes) -> dict[str, SizeRange]:
    """Puts each range under its size's name. It may have been given for any dimension of that size."""
    synonyms, found = sizes.synonyms(), dict[str, SizeRange]()
    for name, allowed in stated.items():
        if synonyms.get(name) not in sizes.open:
            listed = ", ".join(f"{own} ({values[0]})" for own, values in sizes.values.items() if own in sizes.open)
            raise InputError(f"ranges names {name}, which is no size that can change. Those are: {listed or 'none'}.")
        if found.setdefault(synonyms[name], allowed) != allowed:
            raise InputError(f"{name} is the same size as {synonyms[name]}, and ranges gives them different ranges.")
    return found


def unranged_twins(stated: Mapping[str, SizeRange], sizes: Sizes) -> Iterator[str]:
    """Notes each size that looks like one with a stated range, but can change alone, as the batches of q and k can."""
    for name in stated:
        for twin in (twin for twin in sizes.twins(name) if twin not in stated):
            yield (
                f"{name} has a range, but {twin} stays at {sizes.values[twin][0]}, since the reference runs when they "
                "differ. If they are one size, give a further example in which both have another value."
            )


def spanned(sizes: Sizes) -> dict[str, SizeRange]:
    varying = {name: values for name, values in sizes.values.items() if name in sizes.open and len(set(values)) > 1}
    return {name: SizeRange(min=min(values), max=max(values)) for name, values in varying.items()}


def corners(ranges: Mapping[str, SizeRange]) -> Iterator[dict[str, int]]:
    """Yields all sizes at their least, all at their greatest, and each at one end while the others are at the other."""
    low, high = ({name: getattr(allowed, end) for name, allowed in ranges.items()} for end in ("min", "max"))
    found = [low, high, *(rest | {name: own[name]} for name in ranges for own, rest in ((low, high), (high, low)))]
    yield from {tuple(sizes.items()): sizes for sizes in found if sizes}.values()


def _inside(name: str, allowed: SizeRange) -> list[dict[str, int]]:
    step = allowed.multiple_of
    wanted = {allowed.min + step, allowed.min + 2 * step, allowed.max - step}
    return [{name: size} for size in sorted(wanted) if allowed.min < size < allowed.max]


def checked_ranges(
    stated: Mapping[str, SizeRange], sizes: Sizes, error_at: ErrorAt
) -> tuple[dict[str, SizeRange], list[str]]:
    """Gives the stated ranges with those spanned ones at which the task runs, and a note on each that is left out."""

    def failure(ranges: Mapping[str, SizeRange], new: Mapping[str, SizeRange]) -> str | None:
        for tried in (*(own for name in new for own in _inside(name, new[name])), *corners(ranges)):
            if error := error_at(tried):
                return f"at {', '.join(f'{name}={size}' for name, size in tried.items())} it fails with {error}"
        return None

    if reason := failure(stated, stated):
        raise InputError(f"The reference does not run over all of the ranges: {reason}.")
    kept, notes = dict(stated), []
    for name, allowed in spanned(sizes).items():
        common = math.gcd(*sizes.values[name])
        for step in (step for step in range(1, MAX_MULTIPLE + 1) if not common % step and name not in kept):
            own = {name: allowed.model_copy(update={"multiple_of": step})}
            kept |= {} if (reason := failure(kept | own, own)) else own
        if name not in kept:
            notes.append(f"{name} differs between the examples but has no range, since {reason}.")
    for name, values in sizes.values.items():
        if name in sizes.closed and len(set(values)) > 1:
            notes.append(f"{name} differs between the examples but has no range, since it cannot change alone.")
    return kept, notes
