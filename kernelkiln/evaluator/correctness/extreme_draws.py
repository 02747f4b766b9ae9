"""Steers the random draws inside `get_inputs` to the ends of their ranges.

Changing a finished input would break what the task derives from it, such as the padding that follows a length.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kernelkiln.evaluator.operators import named_arguments

INTEGER_DRAWS = ("randint", "randint_like", "random_")
# With "both_ends", one value in this many goes to each end.
ONE_IN = 4


class ExtremeDraws(TorchDispatchMode):
    """`change` is one of INTEGER_ENDS. With `uniforms`, rows of `torch.rand` go to the ends too, for masks."""

    def __init__(self, change: str, uniforms: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._change, self._uniforms = change, uniforms and change == "both_ends"
        self.steered = False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        drawn, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        given = named_arguments(func, args, kwargs)
        high = given.get("high", given.get("to"))
        if name in INTEGER_DRAWS and isinstance(high, int) and drawn.numel():
            self._steer_integers(drawn, given.get("low") or given.get("from") or 0, high - 1)
        elif name == "randperm" and len(drawn) > 1:
            self._steer_permutation(drawn)
        elif name in ("rand", "rand_like") and self._uniforms and drawn.ndim and drawn.numel():
            self._steer_uniforms(drawn)
        else:
            return drawn
        self.steered = True
        return drawn

    def _steer_integers(self, drawn: torch.Tensor, lowest: int, highest: int) -> None:
        if self._change != "both_ends":
            drawn.fill_(lowest if self._change == "lowest" else highest)
            return
        lots = torch.randint(ONE_IN, drawn.shape, dtype=torch.uint8, device=drawn.device)
        lots.view(-1)[0], lots.view(-1)[-1] = 0, 1
        drawn.masked_fill_(lots == 0, lowest).masked_fill_(lots == 1, highest)

    def _steer_permutation(self, drawn: torch.Tensor) -> None:
        """It stays a permutation. The ends come first, since a task often keeps only a prefix."""
        last = len(drawn) - 1
        keys = {"lowest": drawn, "highest": -drawn}.get(self._change, (drawn != 0) & (drawn != last))
        drawn.copy_(drawn[keys.long().argsort(stable=True)])

    def _steer_uniforms(self, drawn: torch.Tensor) -> None:
        """So a mask such as `rand < p` has one row that is all true, and one that is all false."""
        margin = torch.finfo(drawn.dtype).eps
        drawn[(0,) * max(1, drawn.ndim - 1)] = margin
        drawn[(-1,) * max(1, drawn.ndim - 1)] = 1 - margin
