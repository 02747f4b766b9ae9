"""Counts the memory and the arithmetic of a call."""

import weakref
from collections.abc import Sequence
from typing import Any

from torch.utils.flop_counter import flop_registry

from kernelkiln.evaluator.inspection.effects import is_strided
from kernelkiln.runtime.torch_compat import PRIVATE_COPY_OPERATORS, TorchDispatchMode, tree_leaves

COPY_OPERATORS = {"clone", "copy_", "cat", "stack", "embedding", "index", "gather", "repeat", *PRIVATE_COPY_OPERATORS}
FACTORY_PREFIXES = ("new_", "empty", "zeros", "ones", "full", "rand")


class CostCounter(TorchDispatchMode):
    """Counts peak memory, and the FLOPs that torch's counter omits: one per element, though a softmax takes several."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.flops = self.peak_bytes = self._live_bytes = 0

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.is_view:
            return result
        arguments, results = ([leaf for leaf in tree_leaves(tree) if is_strided(leaf)] for tree in (args, result))
        name = func.overloadpacket.__name__
        is_arithmetic = not (name in COPY_OPERATORS or name.startswith(FACTORY_PREFIXES))
        if arguments and is_arithmetic and func.overloadpacket not in flop_registry:
            self.flops += max(tensor.numel() for tensor in (*arguments, *results))
        known = [tensor.untyped_storage() for tensor in arguments]
        for storage in (tensor.untyped_storage() for tensor in results):
            if not any(storage is other for other in known):
                self._change(storage.nbytes())
                weakref.finalize(storage, self._change, -storage.nbytes())
        return result

    def _change(self, size: int) -> None:
        self._live_bytes += size
        self.peak_bytes = max(self.peak_bytes, self._live_bytes)
