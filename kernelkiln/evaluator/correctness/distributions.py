"""The kinds of input that a kernel is checked on, each derived from the task's own."""

from typing import TYPE_CHECKING

from kernelkiln.records import Record, ShapeFacts, Task

if TYPE_CHECKING:
    import torch

# exp overflows float32 above 88.7, so these expose a missing shift by the maximum, or one that starts at 0.
LARGE_FACTOR = 100
FAR_SHIFT = 1000
TINY_FACTOR = 1e-3
# Past this many inputs, the rest are varied only together.
MAX_VARIED_ALONE = 4

CHANGES = {
    "signed": "with random signs",
    "large": f"scaled by {LARGE_FACTOR}",
    "tiny": f"scaled by {TINY_FACTOR}",
    "shifted": f"shifted by {FAR_SHIFT}",
    "negative": f"shifted by -{FAR_SHIFT}",
}
GOES_NEGATIVE = ("signed", "negative")


class Variation(Record):
    change: str | None = None
    inputs: tuple[str, ...] = ()
    together: bool = True

    def __str__(self) -> str:
        if self.change is None:
            return "on the task's own inputs"
        return f"on {'inputs' if self.together else ', '.join(self.inputs)} {CHANGES[self.change]}"


OWN = Variation()


def variations(task: Task, facts: ShapeFacts) -> list[Variation]:
    """Integers and masks carry meaning in their range, so they stay as they are."""
    floating = [given.name for given in facts.drawn_inputs if given.tensor and "float" in given.tensor.dtype]
    found = [OWN]
    for change in CHANGES:
        domains = ("real",) if change in GOES_NEGATIVE else ("real", "positive")
        if names := tuple(name for name in floating if task.domains.get(name, "real") in domains):
            found.append(Variation(change=change, inputs=names, together=len(names) == len(floating)))
        if len(names) > 1:
            found += [Variation(change=change, inputs=(name,), together=False) for name in names[:MAX_VARIED_ALONE]]
    return found


def vary(tensor: "torch.Tensor", change: str | None) -> "torch.Tensor":
    if tensor.dtype.itemsize == 1:  # float8 has no arithmetic
        return vary(tensor.float(), change).to(tensor.dtype)
    match change:
        case "signed":
            return tensor * (tensor.new_empty(tensor.shape).bernoulli_() * 2 - 1)
        case "large":
            return tensor * LARGE_FACTOR
        case "tiny":
            return tensor * TINY_FACTOR
        case "shifted":
            return tensor + FAR_SHIFT
        case "negative":
            return tensor - FAR_SHIFT
    return tensor
