"""The kinds of input that a kernel is checked on, each derived from the task's own."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

# exp overflows float32 above 88.7, so both of these expose a missing shift by the maximum.
LARGE_FACTOR = 100
FAR_SHIFT = 1000
TINY_FACTOR = 1e-3

OWN = "own"
DESCRIPTIONS = {
    OWN: "on the task's own inputs",
    "signed": "on inputs with random signs",
    "large": f"on inputs scaled by {LARGE_FACTOR}",
    "tiny": f"on inputs scaled by {TINY_FACTOR}",
    "shifted": f"on inputs shifted by {FAR_SHIFT}",
}


def vary(tensor: "torch.Tensor", distribution: str, domain: str) -> "torch.Tensor":
    """Integers and masks carry meaning in their range, so they stay as they are."""
    if not tensor.is_floating_point() or domain == "as_given":
        return tensor
    match distribution:
        case "signed" if domain == "real":
            return tensor * (tensor.new_empty(tensor.shape).bernoulli_() * 2 - 1)
        case "large":
            return tensor * LARGE_FACTOR
        case "tiny":
            return tensor * TINY_FACTOR
        case "shifted":
            return tensor + FAR_SHIFT
    return tensor
