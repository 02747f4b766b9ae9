"""Builds and caches a kernel's `ModelNew` with the caller's weights in it, and loads the extensions that it needs.

The judge gave each shape a fresh module, and called it on one stream. A launcher that keeps state gets the same here.
"""

import collections
import contextlib
import functools
import operator
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.overrides import TorchFunctionMode

from kernelkiln.evaluator.building import libraries
from kernelkiln.exporter.export_runtime.fallback import NoKernel
from kernelkiln.exporter.export_runtime.global_state import GlobalState
from kernelkiln.exporter.export_runtime.reference import construct, outside_caller_modes, with_defaults
from kernelkiln.exporter.export_runtime.spec import KernelSpec, OperationSpec, VerifiedCase
from kernelkiln.exporter.export_runtime.task_module import builtins_with_task, run_task_file
from kernelkiln.runtime import device_facts, hardware
from kernelkiln.runtime.cache import cache_folder
from kernelkiln.runtime.module_tensors import named_tensors
from kernelkiln.runtime.pybind import around
from kernelkiln.runtime.replay import MISALIGNED, Replay
from kernelkiln.runtime.torch_compat import BUFFERS, CHILDREN, function_name, tree_leaves, write_count

# How many launchers are cached for one set of weights. Each may hold scratch space, or a packed copy of the weights.
MIN_CACHED, MAX_CACHED, CACHE_BYTES = 4, 8192, 2**26
# A launcher that keeps state in its globals has a fixed limit, since the memory there cannot be measured.
MAX_WITH_GLOBALS = 32
READS_NO_VALUES = {
    *("shape", "size", "numel", "dim", "ndim", "dtype", "device", "is_cuda", "element_size"),
    *("new_empty", "new_zeros", "empty_like", "zeros_like"),
}

Tensors = Sequence[torch.Tensor]
_address = torch.Tensor.data_ptr
_weights_epoch = 0
_patching = threading.RLock()
_opened: dict[str, object] = {}


def weights_may_change(*_: object) -> None:
    """Has each launcher that may have packed its weights read them again at its next call."""
    global _weights_epoch
    _weights_epoch += 1


def _versions(weights: Tensors) -> object:
    return _weights_epoch, [0 if weight.is_inference() else write_count(weight) for weight in weights]


@functools.cache
def _hook_optimisers() -> None:
    """Hooks every optimiser's step, since fused optimisers do not raise the weights' version counters."""
    register_optimizer_step_post_hook(weights_may_change)


class WithoutInitialWeights(TorchFunctionMode):
    """Skips a constructor's random draws during CUDA graph capture, since each replay would repeat them."""

    left_a_tensor_undrawn = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, named = getattr(func, "__name__", ""), kwargs or {}
        if getattr(func, "__module__", None) == torch.nn.init.__name__ and name != "constant_":
            return args[0] if args else named["tensor"]
        if name in ("rand", "randn") and "generator" not in named:
            self.left_a_tensor_undrawn, func = True, torch.empty
        return func(*args, **named)


class _ReadDetector(TorchFunctionMode):
    """Notes whether the code inside reads the values of these tensors."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._watched, self.read = set(map(id, tensors)), False

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function_name(func) not in READS_NO_VALUES:
            self.read |= not self._watched.isdisjoint(map(id, tree_leaves((args, kwargs))))
        return func(*args, **(kwargs or {}))


@dataclass
class _CachedLauncher:
    launcher: Any
    addresses: list[int]
    versions: object = None
    prepared: list[object] | None = None
    """The launcher's attributes after `prepare`, if none of them can hold a copy of the weights' values."""
    is_reusable: bool = True
    """False if `prepare` read a weight that each call updates."""

    def ignores_versions(self) -> bool:
        """Whether it stays valid when the weights' values change. An attribute set by a call may be a packed copy."""
        if (before := self.prepared) is None:
            return False
        now = _attributes(self.launcher)
        return len(now) == len(before) and all(map(operator.is_, now, before))


def _attributes(launcher: torch.nn.Module) -> list[object]:
    found = [*(own := vars(launcher)).values(), *own[BUFFERS].values()]
    for child in own[CHILDREN].values():
        found += () if child is None else _attributes(child)
    return found


class LauncherCache:
    """The `ModelNew` instances of one kernel: one for each set of weights, and with state, each shape and stream."""

    def __init__(self, spec: OperationSpec, kernel: KernelSpec, reference: ModuleType) -> None:
        self.kernel, self.keeps_state = kernel, kernel.keeps_state
        self.state = GlobalState(*kernel.state_changes)
        self.lock = self.state.lock
        """The lock is held during a call that keeps state, since threads on one stream share its scratch space."""
        # Each call points a launcher at the weights that it updates, and a launcher's settings could hide a dry run.
        is_plain = not (spec.updated or kernel.state_changes.in_calls)
        self.is_recordable = kernel.recordable and kernel.capturable and is_plain
        self._spec, self._reference = spec, reference
        self._folder = Path(str(reference.__file__)).parent
        self._libraries = self._folder / "libraries"
        self._cache: dict[int, dict[Hashable, _CachedLauncher]] = {}
        self._finalizers: dict[int, Any] = {}
        self.replays: dict[int, dict[Hashable, Callable[[Sequence[Any], Tensors], Any]]] = {}
        """By the first weight's id and the call: a replay that first checks that `get` would give its launcher."""

    def get(self, case: VerifiedCase, init: str, weights: Tensors, device: torch.device, call: Hashable) -> Any:
        """Finds or builds a launcher on the current device. `call` identifies layouts and pass. Raises NoKernel."""
        keeps_state, versions = self.keeps_state, None
        unwritten = self._unwritten(weights) if self._spec.updated else weights
        key: Hashable = (init, case.cast, device)
        if keeps_state:
            if hardware.is_capturing():  # the graph then replays its setup too, and has its state to itself
                return self._build(case, init, weights, device).launcher
            key = (key, call, hardware.current_stream(device.index))
            versions = _versions(unwritten) if weights else None
        found = self._cache.get(id(weights[0]) if weights else 0, {}).get(key)
        is_aliased = found is not None and found.addresses == [weight.data_ptr() for weight in unwritten]
        if not (found and is_aliased and (found.versions == versions or found.ignores_versions())):
            with self.lock:
                found = self._build(case, init, weights, device)
                if self.keeps_state == keeps_state and found.is_reusable:
                    self._store(weights, key, found)
        found.versions = versions
        return found.launcher

    def keep_replay(self, replay: Replay, weights: Tensors, device: torch.device, call: Hashable) -> None:
        """Adds to `replays` the replay of the launcher that `get` has just given."""
        addresses, lock, index = list(map(_address, weights)), self.lock, device.index
        is_stateful = self.keeps_state
        stream, versions = (hardware.current_stream(index), _versions(weights)) if is_stateful else (0, None)

        def checked(arguments: Sequence[Any], given: Tensors) -> Any:
            if list(map(_address, given)) != addresses:
                return MISALIGNED
            if not is_stateful:
                return replay(*arguments)
            if hardware.is_capturing() or hardware.current_stream(index) != stream or _versions(given) != versions:
                return MISALIGNED
            with lock:
                return replay(*arguments)

        owner = id(weights[0]) if weights else 0
        if owner in self._cache and not (is_stateful and hardware.is_capturing()):
            if len(kept := self.replays.setdefault(owner, {})) >= MAX_CACHED:
                kept.clear()
            kept[call] = checked

    def forget(self, owner: int) -> None:
        """Drops the launchers that were built for a set of weights. `owner` is the id of the first weight."""
        self._cache.pop(owner, None)
        self.replays.pop(owner, None)
        if finalizer := self._finalizers.pop(owner, None):
            finalizer.detach()

    def discard(self, launcher: Any) -> None:
        """Drops one launcher, so that its next call gets a new one."""
        self.replays.clear()
        for cached in list(self._cache.values()):
            for key in [key for key, entry in list(cached.items()) if entry.launcher is launcher]:
                cached.pop(key, None)

    def path_of(self, weight: str) -> str:
        return self.kernel.renamed.get(weight, weight)

    def scratch_launcher(self, case: VerifiedCase, init: str, device: torch.device) -> Any:
        """Builds a launcher that shares no global and no weight with those that run the caller's calls."""
        with self.lock, outside_caller_modes():
            launcher = self._construct(self._load(), case, init, device)
            if prepare := getattr(launcher, "prepare", None):
                prepare()
        return launcher

    def _unwritten(self, weights: Tensors) -> Tensors:
        """Leaves out the weights that calls write, since each call points the launcher at those itself."""
        return [x for name, x in zip(self._spec.weights, weights, strict=True) if name not in self._spec.updated]

    def _construct(self, model_class: Any, case: VerifiedCase, init: str, device: torch.device) -> Any:
        cast = getattr(torch, case.cast) if case.cast else None
        if init == repr(with_defaults(self._reference.Model, case.init, {})):
            init = repr((case.init, {}))  # as the judge built it, since it may lack parameters that have defaults
        return construct(model_class, self._spec, self._reference, init, device, cast).requires_grad_(False)

    def _store(self, weights: Tensors, key: Hashable, entry: _CachedLauncher) -> None:
        owner = id(weights[0]) if weights else 0
        if weights and owner not in self._finalizers:
            self._finalizers[owner] = weakref.finalize(weights[0], self.forget, owner)
        if weights and self.keeps_state:
            _hook_optimisers()
        self.replays.pop(owner, None)
        cached = self._cache.setdefault(owner, {})
        # The newest cached launcher has been called, so it shows how much memory a launcher comes to hold.
        held = named_tensors(next(reversed(cached.values()), entry).launcher).values()
        aliased = {weight.data_ptr() for weight in weights}
        size = sum(tensor.nbytes for tensor in held if tensor.data_ptr() not in aliased)
        fitting = max(MIN_CACHED, min(MAX_CACHED, CACHE_BYTES // (size + 1)))
        cached[key] = entry
        while len(cached) > (MAX_WITH_GLOBALS if self.kernel.keeps_globals else fitting):
            del cached[next(iter(cached))]

    def _build(self, case: VerifiedCase, init: str, weights: Tensors, device: torch.device) -> _CachedLauncher:
        skipping = WithoutInitialWeights()
        building = using_prebuilt(self._libraries) if self.kernel.form == "module" else contextlib.nullcontext()
        with outside_caller_modes(), building:
            # Running the file again gives this launcher globals of its own.
            model_class = self._load() if self.kernel.keeps_globals else self._loaded
            with skipping if hardware.is_capturing() else contextlib.nullcontext():
                launcher = self._construct(model_class, case, init, device)
            aliased, has_copies = self._bind_weights(launcher, weights)
            owns_tensors = len(aliased) < len(set(map(id, named_tensors(launcher).values())))
            if owns_tensors and skipping.left_a_tensor_undrawn:
                raise NoKernel("its constructor draws random values, which a CUDA graph would draw at each replay")
            self.keeps_state |= owns_tensors
            held = named_tensors(launcher)
            updated = [held[self.path_of(name)] for name in self._spec.updated]
            with _ReadDetector(aliased) as detector, _ReadDetector(updated) as state_detector:
                if prepare := getattr(launcher, "prepare", None):
                    prepare()
        # An extension could read the weights unseen.
        may_pack = has_copies or detector.read or self.kernel.keeps_globals or self.kernel.form != "native"
        addresses = [weight.data_ptr() for weight in self._unwritten(weights)]
        prepared = None if may_pack else _attributes(launcher)
        return _CachedLauncher(launcher, addresses, prepared=prepared, is_reusable=not state_detector.read)

    def _bind_weights(self, launcher: Any, weights: Tensors) -> tuple[list[torch.Tensor], bool]:
        """Points the launcher's weights at the caller's memory. Gives those tensors, and whether others were copied."""
        held = named_tensors(launcher)
        distinct = {id(tensor): tensor for tensor in held.values()}
        sharers = collections.Counter(tensor.untyped_storage().data_ptr() for tensor in distinct.values())
        given: dict[int, int] = {}
        aliased = {}
        for name, weight in zip(self._spec.weights, weights, strict=True):
            tensor = held.get(self.path_of(name))
            if tensor is None or tensor.numel() != weight.numel():
                continue  # the kernel passed the judge without this weight
            if given.setdefault(id(tensor), weight.data_ptr()) != weight.data_ptr():
                raise NoKernel("the kernel was verified with tied weights")
            is_alike = (tensor.shape, tensor.stride(), tensor.dtype) == (weight.shape, weight.stride(), weight.dtype)
            if is_alike and sharers[tensor.untyped_storage().data_ptr()] <= 1:
                aliased[id(tensor)] = tensor
                tensor.set_(weight.untyped_storage(), weight.storage_offset(), weight.shape, weight.stride())
            else:  # the launcher keeps views of this weight, or keeps it in another layout
                tensor.copy_(weight.reshape(tensor.shape))
        for name in self._spec.updated:
            if id(held.get(self.path_of(name))) not in aliased:
                raise NoKernel(f"its launcher would update a copy of {name}")
        return list(aliased.values()), len(aliased) < len(given)

    @functools.cached_property
    def _loaded(self) -> Any:
        return self._load()

    def _load(self) -> Any:
        """Loads `ModelNew`. As in the judge, the task's file runs before and after it, so the task's settings win."""
        package = ".".join(filter(None, (self._reference.__package__, self.kernel.folder)))
        run_task = functools.partial(run_task_file, self._reference, self._spec.load_sizes)
        task_has_settings = bool(self._spec.state_changes.names)
        with self.state.loading():
            task = run_task() if self.kernel.form != "native" or task_has_settings else {}
            model_class = self._run_file(package, {} if self.kernel.form == "native" else task)
            if task_has_settings:
                run_task()
        return self.state.guard(model_class, f"{package}._model")

    def _run_file(self, package: str, task: dict[str, Any]) -> Any:
        folder = self._folder / self.kernel.folder
        if self.kernel.form == "pybind":
            return around(from_pybind_file(self._libraries, folder / "kernel.cu"), task)
        module = sys.modules[f"{package}._model"] = ModuleType(f"{package}._model")
        vars(module).update({name: value for name, value in task.items() if name[:2] != "__"})
        module.__package__, module.__file__ = package, str(folder / "model.py")
        code, sizes = _compiled(module.__file__), self._spec.load_sizes
        if any(getattr(self._reference, name, size) != size for name, size in sizes.items()) and _imports_task(code):
            vars(module)["__builtins__"] = builtins_with_task(run_task_file(self._reference, sizes))
        exec(code, vars(module))
        return module.ModelNew


@functools.cache
def _compiled(file: str) -> CodeType:
    return compile(Path(file).read_bytes(), file, "exec")


def _imports_task(code: CodeType) -> bool:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return "reference" in code.co_names or any(map(_imports_task, inner))


@contextlib.contextmanager
def using_prebuilt(prebuilt: Path) -> Iterator[None]:
    """Has `load_inline` open the library in the folder `prebuilt`, or build one if that does not fit this machine."""
    from torch.utils import cpp_extension

    with _patching:
        original = cpp_extension.load_inline

        @functools.wraps(original)
        def load_inline(*args: object, **kwargs: object) -> object:
            return _open_or_build(prebuilt, original, libraries.options_of(original, *args, **kwargs), {})

        cpp_extension.load_inline = load_inline
        try:
            yield
        finally:
            cpp_extension.load_inline = original


def from_pybind_file(prebuilt: Path, file: Path) -> object:
    def build(**options: Any) -> object:
        from torch.utils import cpp_extension

        return cpp_extension.load(**options | {"sources": [str(file)]})  # type: ignore[arg-type]

    text = file.read_text(encoding="utf-8")
    return _open_or_build(prebuilt, build, libraries.pybind_options(file.name, text), {file.name: text})


def _open_or_build(prebuilt: Path, build: Any, options: dict[str, Any], files: dict[str, str]) -> object:
    arch = device_facts().arch
    name = libraries.library_name(options, files, torch.__version__, arch)
    if name not in _opened and (prebuilt / name).is_file():
        with contextlib.suppress(ImportError, OSError):  # it may need another system's C library
            _opened[name] = libraries.open_library(options, prebuilt / name)
    if name not in _opened:
        # Each extension gets its own folder, since language models give many of them the same name.
        (folder := cache_folder() / "exported" / Path(name).stem).mkdir(parents=True, exist_ok=True)
        flags = [libraries.cuda_flags(options), f"-gencode=arch={arch.replace('sm', 'compute')},code={arch}"]
        _opened[name] = build(**options | {"extra_cuda_cflags": flags, "build_directory": str(folder)})
    return _opened[name]
