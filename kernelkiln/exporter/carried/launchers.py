"""Makes a kernel's `ModelNew` for a call, with the caller's weights in it.

The judge gave each shape a fresh module, and called it on one stream. A launcher that keeps state gets the same here.
"""

import collections
import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Hashable, Sequence
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from kernelkiln.exporter.carried import extensions, hardware
from kernelkiln.exporter.carried.construction import apart_from_the_caller, construct, task_at
from kernelkiln.exporter.carried.spec import Case, Kernel, Spec
from kernelkiln.runtime.holdings import holdings
from kernelkiln.runtime.pybind import around

# For one set of weights. Each launcher may hold scratch space, and with weights a packed copy of them.
MAX_KEPT, MAX_KEPT_WITH_WEIGHTS = 256, 8


class Launchers:
    def __init__(self, spec: Spec, kernel: Kernel, reference: ModuleType) -> None:
        self.kernel, self.keeps_state = kernel, kernel.keeps_state
        self.updates = 0
        """Counts the occasions on which weights may have changed without their version showing it."""
        self._spec, self._reference = spec, reference
        self._home = Path(str(reference.__file__)).parent
        self._kept: dict[int, dict[Hashable, tuple[object, Any]]] = {}
        self._watchers: dict[int, Any] = {}
        self._lock = threading.RLock()

    def get(self, case: Case, init: str, weights: Sequence[torch.Tensor], device: torch.device, call: Hashable) -> Any:
        """`call` tells apart the shapes, and the two passes. The device is current."""
        keeps_state = self.keeps_state
        stamp: object = tuple([weight.data_ptr() for weight in weights])
        key: Hashable = (init, case.cast, device)
        if keeps_state:
            if hardware.is_capturing():  # its setting up is then replayed too, and no other call shares its state
                return self._make(case, init, weights, device)
            key = (key, call, hardware.current_stream(device.index))
            if weights:
                stamp = (stamp, self.updates, [0 if weight.is_inference() else weight._version for weight in weights])
        owner = id(weights[0]) if weights else 0
        if (found := self._kept.get(owner, {}).get(key)) and found[0] == stamp:
            return found[1]
        with self._lock:
            launcher = self._make(case, init, weights, device)
            if self.keeps_state == keeps_state:
                self._keep(weights, key, (stamp, launcher))
        return launcher

    def forget(self, owner: int) -> None:
        """Drops those made for the weights whose first has this id."""
        self._kept.pop(owner, None)
        if watcher := self._watchers.pop(owner, None):
            watcher.detach()

    def path_of(self, weight: str) -> str:
        return self.kernel.renamed.get(weight, weight)

    def _keep(self, weights: Sequence[torch.Tensor], key: Hashable, entry: tuple[object, Any]) -> None:
        owner = id(weights[0]) if weights else 0
        if weights and owner not in self._watchers:
            self._watchers[owner] = weakref.finalize(weights[0], self.forget, owner)
        kept = self._kept.setdefault(owner, {})
        kept[key] = entry
        if len(kept) > (MAX_KEPT_WITH_WEIGHTS if weights else MAX_KEPT):
            del kept[next(iter(kept))]

    def _make(self, case: Case, init: str, weights: Sequence[torch.Tensor], device: torch.device) -> Any:
        is_native = self.kernel.form == "native"
        with apart_from_the_caller(), self._building():
            # Loading it anew sets apart what it keeps in its file's globals. Other forms would be compiled anew.
            names = self._load() if is_native and self.keeps_state else self._loaded
            cast = getattr(torch, case.cast) if case.cast else None
            launcher = construct(names["ModelNew"], init, device, cast, self._spec.training).requires_grad_(False)
            has_globals = any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(_own_globals(names)))
            if (not self._lend(launcher, weights) or has_globals) and not self.keeps_state:
                self.keeps_state = True
                return self._make(case, init, weights, device)
            if prepare := getattr(launcher, "prepare", None):
                prepare()
        return launcher

    def _lend(self, launcher: torch.nn.Module, weights: Sequence[torch.Tensor]) -> bool:
        """Gives whether all its tensors are now the caller's own memory."""
        held = holdings(launcher)
        own = {id(tensor): tensor for tensor in held.values()}
        sharers = collections.Counter(tensor.untyped_storage().data_ptr() for tensor in own.values())
        for name, weight in zip(self._spec.weights, weights, strict=True):
            tensor = held.get(self.path_of(name))
            if tensor is None or tensor.numel() != weight.numel():
                continue  # it was right without this one
            is_alike = (tensor.shape, tensor.stride(), tensor.dtype) == (weight.shape, weight.stride(), weight.dtype)
            if is_alike and sharers[tensor.untyped_storage().data_ptr()] <= 1:
                tensor.set_(weight.untyped_storage(), weight.storage_offset(), weight.shape, weight.stride())
                own.pop(id(tensor), None)
            else:  # it keeps views of it, or another form
                tensor.copy_(weight.reshape(tensor.shape))
        return not own

    @functools.cached_property
    def _loaded(self) -> dict[str, Any]:
        return self._load()

    def _load(self) -> dict[str, Any]:
        folder, form = self._home / self.kernel.folder, self.kernel.form
        task = {} if form == "native" else task_at(self._reference, self._spec.load_sizes)
        if form == "pybind":
            return {"ModelNew": around(extensions.from_pybind_file(self._libraries, folder / "kernel.cu"), task)}
        package = ".".join(filter(None, (self._reference.__package__, self.kernel.folder)))
        module = sys.modules[f"{package}._model"] = ModuleType(f"{package}._model")
        vars(module).update({name: value for name, value in task.items() if name[:2] != "__"})
        module.__package__, module.__file__ = package, str(folder / "model.py")
        exec(_compiled(module.__file__), vars(module))
        return vars(module)

    def _building(self) -> contextlib.AbstractContextManager[None]:
        return extensions.intercepting(self._libraries) if self.kernel.form == "module" else contextlib.nullcontext()

    @property
    def _libraries(self) -> Path:
        return self._home / "libraries"


@functools.cache
def _compiled(file: str) -> CodeType:
    return compile(Path(file).read_bytes(), file, "exec")


def _own_globals(names: dict[str, Any]) -> list[object]:
    return [value for name, value in names.items() if name[:2] != "__"]
