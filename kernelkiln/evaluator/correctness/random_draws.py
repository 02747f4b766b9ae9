"""Refuses a reference whose results depend on random numbers other than dropout's, however rarely or slightly."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernelkiln.evaluator.correctness.results import checksum
from kernelkiln.evaluator.faults import Fault
from kernelkiln.numerics.comparison import largest_error
from kernelkiln.runtime.torch_compat import TorchDispatchMode

UNIFORM = ("rand", "rand_like")
# Attention and recurrent layers are tagged as random too, even without dropout.
DRAW_PREFIXES = ("rand", "uniform", "normal", "bernoulli", "multinomial", "exponential", "poisson")
# Two runs with these for all uniform draws take both sides of a test such as `rand < p`. bfloat16 holds both.
ENDS = (2**-20, 1 - 2**-8)


class RandomDraws(TorchDispatchMode):
    """Lists each draw's operator and checksum in `made`. With an `end`, that replaces every uniform number."""

    def __init__(self, end: float | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._end, self.made = end, list[tuple[str, int]]()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if torch.Tag.nondeterministic_seeded in func.tags and name.startswith(DRAW_PREFIXES):
            self.made.append((name, checksum(result)))
            if name in UNIFORM and self._end is not None:
                result.fill_(self._end)
        return result


def check_draws_do_not_matter(run: Callable[[], list[torch.Tensor]], limits: Sequence[float]) -> None:
    """`limits` are the scaled errors by which each result may move. Draws under a fixed seed are not random."""
    results, made = [], []
    for end in ENDS:
        with RandomDraws(end) as draws:
            results.append(run())
        made.append(draws.made)
    fresh = [name for (name, first), (_, second) in zip(*made, strict=False) if first != second]
    if fresh and any(largest_error(low, high) > limit for low, high, limit in zip(*results, limits, strict=True)):
        raise Fault(
            "bad_task",
            f"The reference's result depends on random numbers that it draws with {fresh[0]}. Take them as inputs, "
            "or for stochastic depth draw the mask with x.new_empty(shape).bernoulli_(keep), which counts as dropout.",
        )
