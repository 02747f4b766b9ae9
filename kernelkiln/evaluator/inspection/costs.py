"""Counts the memory and the arithmetic of a call."""

import contextlib
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import flop_registry, register_flop_formula

from kernelkiln.evaluator.inspection.effects import is_strided
from kernelkiln.runtime.torch_compat import GROUPED_MATMULS, PRIVATE_COPY_OPERATORS, TorchDispatchMode, tree_leaves

COPY_OPERATORS = {"clone", "copy_", "cat", "stack", "embedding", "index", "gather", "repeat", *PRIVATE_COPY_OPERATORS}
FACTORY_PREFIXES = ("new_", "empty", "zeros", "ones", "full", "rand")
ATTENTION_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def _grouped_matmul_flops(a: Sequence[int], b: Sequence[int], *_: object, **__: object) -> int:
    """Takes the operands' shapes. Each row or column of an operand of two dimensions lies in one group."""
    groups = a[0] if len(a) == len(b) == 3 else 1
    return 2 * groups * math.prod(a[-2:]) * b[-1]


if GROUPED_MATMULS[1] not in flop_registry:
    register_flop_formula(GROUPED_MATMULS[1])(_grouped_matmul_flops)


class MatmulCounter(TorchDispatchMode):
    """Counts as torch's FlopCounterMode does, without its hooks on modules, which `autograd.grad` refuses."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.flops = 0

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if formula := flop_registry.get(func.overloadpacket):
            with contextlib.suppress(AssertionError):  # some releases have no formula for grouped-query attention
                self.flops += formula(*args, **(kwargs or {}), out_val=result)
        return result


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

    def forget_temporaries(self, peak_before: int) -> None:
        self.peak_bytes = max(peak_before, self._live_bytes)

    def _change(self, size: int) -> None:
        self._live_bytes += size
        self.peak_bytes = max(self.peak_bytes, self._live_bytes)


class FusedAttention(TorchFunctionMode):
    """Corrects the counts for attention, which on a GPU keeps no scores and skips those that a causal mask hides."""

    def __init__(self, count_flops: Callable[[], int], costs: CostCounter | None = None) -> None:
        super().__init__()
        self._count_flops, self._costs = count_flops, costs
        self.skipped_flops = self.skipped_backward_flops = 0

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is not scaled_dot_product_attention:
            return func(*args, **(kwargs or {}))
        flops_before, peak_before = self._count_flops(), self._costs.peak_bytes if self._costs else 0
        result = func(*args, **(kwargs or {}))
        if self._costs:
            self._costs.forget_temporaries(peak_before)
        given = dict(zip(ATTENTION_ARGUMENTS, args, strict=False)) | (kwargs or {})
        if given.get("is_causal") and (flops := self._count_flops() - flops_before):
            queries, keys = given["query"].shape[-2], given["key"].shape[-2]
            square = min(queries, keys)
            skipped = flops - flops * (square * (square + 1) // 2 + (queries - square) * keys) // (queries * keys)
            self.skipped_flops += skipped
            # The scores' matmul and the values' each count half. Each operand's gradient repeats its matmul.
            q, k, v = (given[name].requires_grad for name in ATTENTION_ARGUMENTS[:3])
            self.skipped_backward_flops += skipped * (q + k + (q or k) + v) // 2
        return result
