"""Makes a kernel's `ModelNew` for a call, with the caller's weights in it.

The judge gave each shape a fresh module, and called it on one stream. A launcher that keeps state gets the same here.
"""

import collections
import contextlib
import functools
import operator
import sys
import weakref
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from kernelkiln.exporter.export_runtime import extensions, hardware
from kernelkiln.exporter.export_runtime.construction import (
    WithoutInitialWeights,
    apart_from_the_caller,
    construct,
    task_at,
)
from kernelkiln.exporter.export_runtime.fallback import Declined
from kernelkiln.exporter.export_runtime.global_state import GlobalState
from kernelkiln.exporter.export_runtime.spec import Case, Kernel, Spec
from kernelkiln.runtime.module_tensors import holdings
from kernelkiln.runtime.pybind import around

# For one set of weights. Each launcher may hold scratch space, or a packed copy of the weights.
LEAST_KEPT, MOST_KEPT, KEPT_BYTES = 4, 8192, 2**26
# What those hold cannot be seen.
KEPT_WITH_GLOBALS = 32
READS_NO_VALUES = {
    *("shape", "size", "numel", "dim", "ndim", "dtype", "device", "is_cuda", "element_size"),
    *("new_empty", "new_zeros", "empty_like", "zeros_like"),
}

_occasions = 0


def weights_may_change(*_: object) -> None:
    """Has each launcher that may have packed its weights take them anew at its next call."""
    global _occasions
    _occasions += 1


@functools.cache
def _follow_optimisers() -> None:
    """Fused ones leave the weights' versions as they were."""
    register_optimizer_step_post_hook(weights_may_change)


class _Watching(TorchFunctionMode):
    """Notes whether the code inside reads the values of these tensors."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._watched, self.read = set(map(id, tensors)), False

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func.__self__ if func.__name__ == "__get__" else func, "__name__", "")
        self.read |= name not in READS_NO_VALUES and any(
            id(leaf) in self._watched for leaf in tree_leaves((args, kwargs))
        )
        return func(*args, **(kwargs or {}))


@dataclass
class _Kept:
    launcher: Any
    addresses: list[int]
    versions: object = None
    prepared: list[object] | None = None
    """Its attributes after `prepare`, if none of them can hold anything of the weights' values."""

    def ignores_versions(self) -> bool:
        """Not if a call has set an attribute since, since that may be a packed copy."""
        now = _attributes(self.launcher)
        return (
            self.prepared is not None and len(now) == len(self.prepared) and all(map(operator.is_, now, self.prepared))
        )


def _attributes(launcher: torch.nn.Module) -> list[object]:
    return [value for part in launcher.modules() for own in (vars(part), part._buffers) for value in own.values()]


class Launchers:
    def __init__(self, spec: Spec, kernel: Kernel, reference: ModuleType) -> None:
        self.kernel, self.keeps_state = kernel, kernel.keeps_state
        self.state = GlobalState(*kernel.state_changes)
        self.lock = self.state.lock
        """Held during a call that keeps state, since threads on one stream share its scratch space."""
        self._spec, self._reference = spec, reference
        self._home = Path(str(reference.__file__)).parent
        self._kept: dict[int, dict[Hashable, _Kept]] = {}
        self._watchers: dict[int, Any] = {}

    def get(self, case: Case, init: str, weights: Sequence[torch.Tensor], device: torch.device, call: Hashable) -> Any:
        """`call` tells apart the shapes, and the two passes. The device is current. Raises Declined."""
        keeps_state, versions = self.keeps_state, None
        key: Hashable = (init, case.cast, device)
        if keeps_state:
            if hardware.is_capturing():  # its setting up is then replayed too, and no other call shares its state
                return self._make(case, init, weights, device).launcher
            key = (key, call, hardware.current_stream(device.index))
            if weights:
                versions = (_occasions, [0 if weight.is_inference() else weight._version for weight in weights])
        found = self._kept.get(id(weights[0]) if weights else 0, {}).get(key)
        is_lent = found is not None and found.addresses == [weight.data_ptr() for weight in weights]
        if not (found and is_lent and (found.versions == versions or found.ignores_versions())):
            with self.lock:
                found = self._make(case, init, weights, device)
                if self.keeps_state == keeps_state:
                    self._keep(weights, key, found)
        found.versions = versions
        return found.launcher

    def forget(self, owner: int) -> None:
        """Drops those made for the weights whose first has this id."""
        self._kept.pop(owner, None)
        if watcher := self._watchers.pop(owner, None):
            watcher.detach()

    def path_of(self, weight: str) -> str:
        return self.kernel.renamed.get(weight, weight)

    def _keep(self, weights: Sequence[torch.Tensor], key: Hashable, entry: _Kept) -> None:
        owner = id(weights[0]) if weights else 0
        if weights and owner not in self._watchers:
            self._watchers[owner] = weakref.finalize(weights[0], self.forget, owner)
        if weights and self.keeps_state:
            _follow_optimisers()
        kept = self._kept.setdefault(owner, {})
        # The last one has been called, and so shows what a launcher comes to hold.
        held = holdings(next(reversed(kept.values()), entry).launcher).values()
        lent = {weight.data_ptr() for weight in weights}
        size = sum(tensor.nbytes for tensor in held if tensor.data_ptr() not in lent)
        most = (
            KEPT_WITH_GLOBALS
            if self.kernel.keeps_globals
            else max(LEAST_KEPT, min(MOST_KEPT, KEPT_BYTES // (size + 1)))
        )
        kept[key] = entry
        while len(kept) > most:
            del kept[next(iter(kept))]

    def _make(self, case: Case, init: str, weights: Sequence[torch.Tensor], device: torch.device) -> _Kept:
        skipping = WithoutInitialWeights()
        with apart_from_the_caller(), self._building():
            # Loading it anew sets apart what it keeps in its file's globals.
            model_class = self._load() if self.kernel.keeps_globals else self._loaded
            cast = getattr(torch, case.cast) if case.cast else None
            with skipping if hardware.is_capturing() else contextlib.nullcontext():
                launcher = construct(model_class, self._spec, init, device, cast).requires_grad_(False)
            lent, has_copies = self._lend(launcher, weights)
            has_its_own = len(lent) < len(set(map(id, holdings(launcher).values())))
            if has_its_own and skipping.left_a_tensor_undrawn:
                raise Declined("its constructor draws random values, which a CUDA graph would draw at each replay")
            self.keeps_state |= has_its_own
            with _Watching(lent) as watching:
                if prepare := getattr(launcher, "prepare", None):
                    prepare()
        # An extension could read the weights unseen.
        may_pack = has_copies or watching.read or self.kernel.keeps_globals or self.kernel.form != "native"
        return _Kept(
            launcher, [weight.data_ptr() for weight in weights], None, None if may_pack else _attributes(launcher)
        )

    def _lend(self, launcher: torch.nn.Module, weights: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], bool]:
        """Gives its tensors that are now the caller's own memory, and whether others had to be copied."""
        held = holdings(launcher)
        distinct = {id(tensor): tensor for tensor in held.values()}
        sharers = collections.Counter(tensor.untyped_storage().data_ptr() for tensor in distinct.values())
        given: dict[int, int] = {}
        lent = {}
        for name, weight in zip(self._spec.weights, weights, strict=True):
            tensor = held.get(self.path_of(name))
            if tensor is None or tensor.numel() != weight.numel():
                continue  # it was right without this one
            if given.setdefault(id(tensor), weight.data_ptr()) != weight.data_ptr():
                raise Declined("the kernel was verified with tied weights")
            is_alike = (tensor.shape, tensor.stride(), tensor.dtype) == (weight.shape, weight.stride(), weight.dtype)
            if is_alike and sharers[tensor.untyped_storage().data_ptr()] <= 1:
                lent[id(tensor)] = tensor
                tensor.set_(weight.untyped_storage(), weight.storage_offset(), weight.shape, weight.stride())
            else:  # it keeps views of it, or another form
                tensor.copy_(weight.reshape(tensor.shape))
        return list(lent.values()), len(lent) < len(given)

    @functools.cached_property
    def _loaded(self) -> Any:
        return self._load()

    def _load(self) -> Any:
        """Gives `ModelNew`. The judge runs the task's file before the launcher's and after it, so its settings win."""
        package = ".".join(filter(None, (self._reference.__package__, self.kernel.folder)))
        run_task = functools.partial(task_at, self._reference, self._spec.load_sizes)
        task_has_settings = bool(self._spec.state_changes.names)
        with self.state.loading():
            task = run_task() if self.kernel.form != "native" or task_has_settings else {}
            model_class = self._run_file(package, {} if self.kernel.form == "native" else task)
            if task_has_settings:
                run_task()
        return self.state.guard(model_class, f"{package}._model")

    def _run_file(self, package: str, task: dict[str, Any]) -> Any:
        folder = self._home / self.kernel.folder
        if self.kernel.form == "pybind":
            return around(extensions.from_pybind_file(self._libraries, folder / "kernel.cu"), task)
        module = sys.modules[f"{package}._model"] = ModuleType(f"{package}._model")
        vars(module).update({name: value for name, value in task.items() if name[:2] != "__"})
        module.__package__, module.__file__ = package, str(folder / "model.py")
        exec(_compiled(module.__file__), vars(module))
        return module.ModelNew

    def _building(self) -> contextlib.AbstractContextManager[None]:
        return extensions.intercepting(self._libraries) if self.kernel.form == "module" else contextlib.nullcontext()

    @property
    def _libraries(self) -> Path:
        return self._home / "libraries"


@functools.cache
def _compiled(file: str) -> CodeType:
    return compile(Path(file).read_bytes(), file, "exec")
