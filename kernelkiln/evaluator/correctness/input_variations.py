"""Lists the kinds of input that a kernel is checked on, each derived from the task's own inputs."""

from typing import TYPE_CHECKING, Literal

from kernelkiln.records import Domain, Record, ShapeFacts, Task

if TYPE_CHECKING:
    import torch

# exp overflows float32 above 88.7, so these expose a missing shift by the maximum, or one that starts at 0.
LARGE_FACTOR = 100
FAR_SHIFT = 1000
TINY_FACTOR = 1e-3
# Past this many inputs, the rest are varied only together.
MAX_VARIED_ALONE = 4

ARITHMETIC = {
    "signed": "with random signs",
    "large": f"scaled by {LARGE_FACTOR}",
    "tiny": f"scaled by {TINY_FACTOR}",
    "shifted": f"shifted by {FAR_SHIFT}",
    "negative": f"shifted by -{FAR_SHIFT}",
}
INTEGER_ENDS = {
    "both_ends": "with integers at both ends of their ranges",
    "lowest": "with all integers at their lowest",
    "highest": "with all integers at their highest",
}
ZEROS = {"zero_rows": "with rows and columns of zeros", "zeros": "that are all zero"}
NON_FINITE = {"masked": "masked with -inf", "nan": "with NaN", "inf": "with +inf"}
CHANGES = ARITHMETIC | INTEGER_ENDS | ZEROS | NON_FINITE

EXCLUDED_BY_DOMAIN: dict[Domain, tuple[str, ...]] = {
    "real": (),
    "finite": tuple(NON_FINITE),
    "positive": ("signed", "negative", "masked"),
    "finite_positive": ("signed", "negative", *NON_FINITE),
    "as_given": tuple(CHANGES),
}
# The changes whose values a type cannot hold. E8M0 has only powers of two, and float4 goes from 0.5 to 6.
EXCLUDED_BY_DTYPE: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2fnuz"), ("shifted", "negative", "masked", "inf")),
    "float8_e8m0fnu": ("signed", "shifted", "negative", "masked", "inf", *ZEROS),
    "float4_e2m1fn_x2": ("large", "tiny", "shifted", "negative", *NON_FINITE),
}

SpecialPosition = Literal["start", "end", "inside", "row"]
"""Where non-finite values go along a row, which is the last dimension."""
POSITIONS: dict[SpecialPosition, str] = {
    "start": "at the start of a row",
    "end": "at the end of a row",
    "inside": "inside a row",
    "row": "in a whole row",
}


class Variation(Record):
    """One kind of input: a change from CHANGES, applied to the named inputs. No change means the task's own."""

    change: str | None = None
    inputs: tuple[str, ...] = ()
    together: bool = True
    label: str = ""
    """A short name for `inputs`, where they are many."""
    position: SpecialPosition | None = None
    """None puts non-finite values at every position at once, in different rows."""

    @property
    def is_special(self) -> bool:
        """Whether the inputs hold special values, on which results may be non-finite or left unspecified by PyTorch."""
        return self.change is not None and self.change not in ARITHMETIC

    def __str__(self) -> str:
        if self.change is None:
            return "on the task's own inputs"
        text = f"on {'inputs' if self.together else self.label or ', '.join(self.inputs)} {CHANGES[self.change]}"
        return f"{text} {POSITIONS[self.position]}" if self.position else text


OWN = Variation()


def variations(task: Task, facts: ShapeFacts) -> list[Variation]:
    """Lists a shape's variations: the task's own inputs first, and special values last."""
    dtypes = {argument.name: argument.tensor.dtype for argument in facts.drawn_inputs if argument.tensor}
    floating = [name for name, dtype in dtypes.items() if "float" in dtype]

    arguments = {argument.name: argument for argument in facts.drawn_inputs}

    def domain(name: str) -> Domain:
        paths = [path for path in task.domains if arguments[name].is_within(path)]
        return task.domains[max(paths, key=len)] if paths else "real"

    def allowed(change: str) -> tuple[str, ...]:
        excluded = {
            name: EXCLUDED_BY_DOMAIN[domain(name)] + EXCLUDED_BY_DTYPE.get(dtypes[name], ()) for name in floating
        }
        return tuple(name for name in floating if change not in excluded[name])

    def of(change: str, names: tuple[str, ...], together: bool = False) -> list[Variation]:
        shorter = facts.abridged(names)
        label = ", ".join(shorter) if len(shorter) < len(names) else ""
        return [Variation(change=change, inputs=names, together=together, label=label)] if names else []

    def one_by_one(names: tuple[str, ...]) -> list[tuple[str, ...]]:
        """A long list of tensors counts as one input."""
        shorter = facts.abridged(names)
        return [(own,) if own in names else tuple(n for n in names if arguments[n].group == own) for own in shorter]

    found = [OWN]
    for change in ARITHMETIC:
        found += of(change, names := allowed(change), len(names) == len(floating))
        if len(groups := one_by_one(names)) > 1:
            found += [variation for group in groups[:MAX_VARIED_ALONE] for variation in of(change, group)]
    # The draws in get_inputs cannot be told apart, so one integer input that must stay as it is keeps them all.
    if all(domain(name) != "as_given" for name in dtypes if name not in floating):
        found += [Variation(change=change) for change in INTEGER_ENDS]
    for change in ZEROS:
        found += of(change, names := allowed(change), len(names) == len(floating))
    for change in NON_FINITE:  # one input at a time, since a NaN in one would hide another's
        groups = one_by_one(allowed(change))
        for group in (*groups[:MAX_VARIED_ALONE], sum(groups[MAX_VARIED_ALONE:], ())):
            found += of(change, group)
    return found


def vary(tensor: "torch.Tensor", change: str | None) -> "torch.Tensor":
    """Applies one of the ARITHMETIC changes."""
    if change == "signed":
        return tensor * (tensor.new_empty(tensor.shape).bernoulli_() * 2 - 1)
    if change in ("large", "tiny"):
        return tensor * (LARGE_FACTOR if change == "large" else TINY_FACTOR)
    return tensor + (FAR_SHIFT if change == "shifted" else -FAR_SHIFT)
