"""Runs the original at other sizes, on meta tensors if it allows them, to learn which sizes can change."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from kernelkiln.runtime.strides import copy_into
from kernelkiln.runtime.torch_compat import TorchDispatchMode
from kernelkiln.tasks.capture import nested
from kernelkiln.tasks.capture.observation import Coverage, InputUses
from kernelkiln.tasks.capture.original import Arguments, Original, cloned, copy_module

META, CPU = torch.device("meta"), torch.device("cpu")
# The most runs on each device. A GPU is never used: an index out of bounds there would end the caller's CUDA context.
MAX_RUNS = {META: 600, CPU: 120}

Slot = tuple[nested.Location, int | None]
"""A dimension of an input tensor, or with None an integer among the inputs."""


class CheckedStores(TorchDispatchMode):
    """Checks that the values of `table[indices] = values` have a shape that fits. On meta tensors torch does not."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in (torch.ops.aten.index_put_.default, torch.ops.aten.index_put.default) and args[0].is_meta:
            table, indices, values = args[:3]
            if all(index is None or index.dtype not in (torch.bool, torch.uint8) for index in indices):
                values.expand(torch.ops.aten.index(table, indices).shape)
        return func(*args, **(kwargs or {}))


class Experiments:
    """Tries changes to the main example. `device` is None if the original runs on neither meta nor CPU tensors."""

    def __init__(self, original: Original) -> None:
        self._original, self._results = original, dict[object, bool]()
        self.device: torch.device | None = None
        for self._device in MAX_RUNS:
            with contextlib.suppress(Exception):
                self._ranks, self.device = self._run({}), self._device
                break

    @property
    def is_exhausted(self) -> bool:
        return self.device is None or len(self._results) >= MAX_RUNS[self.device]

    def works(self, changes: Mapping[Slot, int]) -> bool:
        """Whether the original runs with these sizes, and gives results of the same numbers of dimensions."""
        if (key := frozenset(changes.items())) not in self._results and not self.is_exhausted:
            self._results[key] = False
            with contextlib.suppress(Exception):
                self._results[key] = self._run(changes) == self._ranks
        return self._results.get(key, False)

    def record(self, changes: Mapping[Slot, int], coverage: Coverage) -> None:
        """Adds the code that runs at these sizes, if that takes no real tensors."""
        with contextlib.suppress(Exception), coverage.recording():
            if self.device == META:
                self._run(changes)

    def bounds(self, changes: Mapping[Slot, int]) -> dict[nested.Location, int]:
        """Gives the bound of each input that is used as indices or lengths, or none if the original does not run."""
        with contextlib.suppress(Exception):
            if self.device:
                module, arguments = self._resized(changes)
                with self._device, InputUses(nested.tensors_in(arguments)) as uses:
                    self._original.call(module, arguments, self._device)
                return {location: use.bound for location, use in uses.indices.items()}
        return {}

    def _run(self, changes: Mapping[Slot, int]) -> list[int]:
        module, arguments = self._resized(changes)
        with self._device, CheckedStores():
            result = self._original.call(module, arguments, self._device)
        return sorted({tensor.ndim for tensor in nested.tensors_in({"output": result}).values()})

    def _resized(self, changes: Mapping[Slot, int]) -> tuple[torch.nn.Module, Arguments]:
        def resized(location: nested.Location, leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return self._device if isinstance(leaf, torch.device) else changes.get((location, None), leaf)
            return self._moved(leaf, [changes.get((location, dim), size) for dim, size in enumerate(leaf.shape)])

        module = copy_module(self._original.module, lambda tensor: self._moved(tensor, list(tensor.shape)))
        return module, nested.rebuilt(self._original.examples[self._original.main], resized)

    def _moved(self, tensor: torch.Tensor, shape: list[int]) -> torch.Tensor:
        """Resizes a tensor by repeating its values, and keeps the order of its dimensions in memory."""
        is_cast = self._original.autocast and self._device == META and tensor.is_floating_point()
        dtype = torch.float32 if is_cast else tensor.dtype  # autocast does not apply to meta tensors
        if tensor.layout != torch.strided:
            return cloned(tensor).to(self._device)
        order = sorted(range(tensor.ndim), key=lambda dim: (-(tensor.stride()[dim] or 2**63), tensor.shape[dim] == 1))
        made = torch.empty_permuted(shape, order, dtype=dtype, device=self._device)
        if self._device == META:
            return made
        values = tensor.detach().cpu()
        for dim, size in enumerate(shape):
            if size != tensor.shape[dim]:
                values = values.index_select(dim, torch.arange(size, device=CPU) % tensor.shape[dim])
        return copy_into(made, values)
