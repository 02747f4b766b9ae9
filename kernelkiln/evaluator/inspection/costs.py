"""Counts what torch's FLOP counter leaves out: the other arithmetic, and the memory in use."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

ONLY_MOVES = {"clone", "_to_copy", "copy_", "cat", "stack", "_unsafe_view", "embedding", "index", "gather", "repeat"}
ONLY_MAKES = ("new_", "empty", "zeros", "ones", "full", "rand")


class Costs(TorchDispatchMode):
    """Any operation but a product counts as one FLOP an element, though a softmax, say, takes several."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.flops = self.peak_bytes = self._live_bytes = 0

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.is_view:
            return result
        given, made = (
            [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided]
            for tree in (args, result)
        )
        name = func.overloadpacket.__name__
        if given and not (func.overloadpacket in flop_registry or name in ONLY_MOVES or name.startswith(ONLY_MAKES)):
            self.flops += max(tensor.numel() for tensor in (*given, *made))
        known = [tensor.untyped_storage() for tensor in given]
        for storage in (tensor.untyped_storage() for tensor in made):
            if not any(storage is other for other in known):
                self._change(storage.nbytes())
                weakref.finalize(storage, self._change, -storage.nbytes())
        return result

    def _change(self, size: int) -> None:
        self._live_bytes += size
        self.peak_bytes = max(self.peak_bytes, self._live_bytes)
