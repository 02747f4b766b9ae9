"""Finds which elements of a call's inputs and weights the reference's operators read, and which they write."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from kernelkiln.evaluator.timing.data_flow import reads_values, tensors_in
from kernelkiln.runtime.strides import distinct, element_span
from kernelkiln.runtime.torch_compat import TorchDispatchMode, named_arguments, written_arguments

# A GPU's memory is read and written in sectors of this size.
SECTOR_BYTES = 32
READ, WRITTEN = 1, 2

# These tables name operators without their leading and trailing underscores.
BY_INDICES = ("index", "unsafe_index", "index_put", "index_put_impl")
BY_SLICES = ("index_select", "index_copy", "index_fill", "index_add", "index_reduce")
BY_ELEMENTS = ("gather", "scatter", "scatter_add", "scatter_reduce")
BY_MASK = ("masked_select", "masked_fill", "masked_scatter")
BY_ROWS = ("embedding", "embedding_bag", "embedding_bag_forward_only")
LOOKUPS = ("index", "unsafe_index", "index_select", "gather", "masked_select", "take", *BY_ROWS)
"""These read only the elements that they select. The other operators above do so only when they work in place."""
OVERWRITING = (
    "copy", "fill", "zero", "foreach_copy", "foreach_zero", "index_put", "index_put_impl", "index_copy", "index_fill",
    "scatter", "masked_fill", "masked_scatter", "put",
)  # fmt: skip


def sector_share(chosen: torch.Tensor, itemsize: int) -> float:
    """Returns the share of a dense tensor's sectors that hold a chosen element."""
    flat, step = chosen.flatten(), max(1, SECTOR_BYTES // itemsize)
    whole = len(flat) // step * step
    sectors = int(flat[:whole].view(-1, step).any(1).count_nonzero())
    return (sectors * step + bool(flat[whole:].any()) * (len(flat) - whole)) / max(len(flat), 1)


class StorageAccess:
    """Holds the flags READ and WRITTEN for each element of a storage. A read after a write does not count."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        """`tensors` are the call's tensors in this storage: several for tied weights, or a recurrent layer's."""
        places = {(tensor.storage_offset(), distinct(tensor).nbytes) for tensor in tensors}
        self._storage, self._itemsize = tensors[0].untyped_storage(), tensors[0].dtype.itemsize
        self._size_bytes, self.is_shared = sum(size for _, size in places), len(places) > 1
        self._flags: int | torch.Tensor = 0
        """One number while all elements have the same flags, which spares a dense task the memory."""

    def note(self, flag: int, view: torch.Tensor, chosen: torch.Tensor | None = None) -> None:
        """Notes an access to a view, or to its `chosen` elements."""
        if view.dtype.itemsize != self._itemsize:
            view, chosen = self._covering(view), None
        if isinstance(self._flags, int):
            after = self._flags | flag if flag == WRITTEN else self._flags or READ
            if after == self._flags or (chosen is None and distinct(view).nbytes >= self._size_bytes):
                self._flags = after
                return
        flags = self._flags_of(view)
        is_new = flags == 0 if flag == READ else flags < WRITTEN
        flags.add_((is_new if chosen is None else is_new & _per_distinct(chosen, view)).view(torch.uint8), alpha=flag)

    def keep_only(self, flag: int, tensor: torch.Tensor, chosen: torch.Tensor) -> None:
        """Takes a flag from the elements of a tensor that are not chosen."""
        if not (self.is_shared or bool(chosen.all())):
            flags = self._flags_of(tensor)
            flags.copy_(torch.where(_per_distinct(chosen, tensor), flags, flags & (READ + WRITTEN - flag)))

    def count_bytes(self, flag: int) -> int:
        if isinstance(self._flags, int):
            return self._size_bytes if self._flags & flag else 0
        share = sector_share((self._flags & flag).bool(), self._itemsize)
        return min(round(share * self._storage.nbytes()), self._size_bytes)

    def _flags_of(self, view: torch.Tensor) -> torch.Tensor:
        if isinstance(self._flags, int):
            count = self._storage.nbytes() // self._itemsize
            self._flags = torch.full((count,), self._flags, dtype=torch.uint8, device=view.device)
        return distinct(self._flags.as_strided(view.shape, view.stride(), view.storage_offset()))

    def _covering(self, view: torch.Tensor) -> torch.Tensor:
        """Returns the elements from the first to the last byte of a view that has another type's size."""
        first = int(view.storage_offset())
        end = first + element_span(view)
        start, stop = first * view.dtype.itemsize // self._itemsize, -(-end * view.dtype.itemsize // self._itemsize)
        kind = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}.get(self._itemsize, torch.complex128)
        return torch.empty(0, dtype=kind, device=view.device).set_(self._storage, start, (stop - start,), (1,))


def _per_distinct(chosen: torch.Tensor, view: torch.Tensor) -> torch.Tensor:
    """Merges the choices along each dimension that the view is expanded over."""
    for dimension, stride in enumerate(view.stride()):
        if not stride:
            chosen = chosen.any(dimension, keepdim=True)
    return chosen


class Accesses(TorchDispatchMode):
    """Records the operators' accesses to some tensors. An operator that it does not know reads its arguments whole."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        grouped: dict[torch.UntypedStorage, list[torch.Tensor]] = {}
        for tensor in tensors:
            grouped.setdefault(tensor.untyped_storage(), []).append(tensor)
        self._storages = {storage: StorageAccess(own) for storage, own in grouped.items()}

    def to(self, tensor: torch.Tensor) -> StorageAccess:
        return self._storages[tensor.untyped_storage()]

    def count_bytes(self, flag: int) -> int:
        return sum(access.count_bytes(flag) for access in self._storages.values())

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        returned = func(*args, **(kwargs or {}))
        results = tensors_in(returned)
        # A matmul with no rows, as for an expert that got no tokens, does not read its weights.
        if reads_values(func) and (not results or any(result.numel() for result in results)):
            self._note(func, named_arguments(func, args, kwargs))
        return returned

    def _note(self, func: Any, arguments: Mapping[str, Any]) -> None:
        name, written = (
            func.overloadpacket.__name__.strip("_") if func.namespace == "aten" else "",
            written_arguments(func),
        )
        first = next(iter(arguments), None)
        overwrites = name in OVERWRITING and not (arguments.get("accumulate") or arguments.get("reduce"))
        writes = []
        for key, value in arguments.items():
            for tensor in tensors_in(value):
                if not (tensor.numel() and (access := self._storages.get(tensor.untyped_storage()))):
                    continue
                selects = key == first and (name in LOOKUPS or key in written)
                chosen = _selected(name, tensor, arguments) if selects else None
                if not (key in written and (key == "out" or overwrites)):
                    access.note(READ, tensor, chosen)
                if key in written:
                    writes.append((access, tensor, chosen))
        for access, tensor, chosen in writes:
            access.note(WRITTEN, tensor, chosen)


def _selected(name: str, tensor: torch.Tensor, arguments: Mapping[str, Any]) -> torch.Tensor | None:
    """Marks the elements of an operator's first argument that its indices or its mask select. None stands for all."""
    if not tensor.ndim or name not in (*BY_INDICES, *BY_SLICES, *BY_ELEMENTS, *BY_MASK, *BY_ROWS, "take", "put"):
        return None
    chosen = torch.zeros(tensor.shape, dtype=torch.bool, device=tensor.device)
    if name in BY_INDICES:
        return torch.ops.aten.index_put_(chosen, arguments["indices"], chosen.new_ones(()))  # type: ignore[no-any-return]
    if name in BY_MASK:
        mask = arguments["mask"].to(tensor.device)
        return chosen | mask if torch.broadcast_shapes(mask.shape, tensor.shape) == tensor.shape else None
    index = arguments["indices" if name in BY_ROWS else "index"].long().to(tensor.device)
    if name in BY_ELEMENTS:
        return chosen.scatter_(arguments["dim"], index, True)
    (chosen.view(-1) if name in ("take", "put") else chosen).index_fill_(arguments.get("dim", 0), index.flatten(), True)
    return chosen
