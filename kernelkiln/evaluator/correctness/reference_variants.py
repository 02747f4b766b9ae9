"""Other ways to run a reference, which agree with it on finite values and may not on NaN and infinity."""

from collections.abc import Sequence
from typing import Any

import torch

from kernelkiln.evaluator.timing.data_flow import is_additive_mask
from kernelkiln.runtime.torch_compat import TorchDispatchMode

ADDITIONS = (torch.ops.aten.add.Tensor, torch.ops.aten.add_.Tensor)


class Decomposed(TorchDispatchMode):
    """Runs fused operators as their parts, as torch.compile does. The two treat NaN and infinity differently."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._table = torch.export.default_decompositions().materialize()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in self._table and not func.is_view:
            with self:
                if (result := self._table[func](*args, **(kwargs or {}))) is not NotImplemented:
                    return result
        return func(*args, **(kwargs or {}))


class SelectingMasks(TorchDispatchMode):
    """Has a mask that is added to scores hide NaN and infinity too, as a kernel does that skips the masked places."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        mask = args[1] if func in ADDITIONS and not kwargs else None
        if not (isinstance(mask, torch.Tensor) and is_additive_mask(mask)):
            return func(*args, **(kwargs or {}))
        return (summed := func(*args)).copy_(torch.where((mask < 0) & ~summed.isfinite(), mask, summed))
