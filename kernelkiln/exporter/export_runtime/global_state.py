"""Gives a task's or a launcher's code the global settings that it makes, and leaves the caller's as they were.

A one-file export holds this text, random_state.py's and the first part of torch_compat.py inside a function, so they
may import nothing else of kernelkiln's and have no `global` statement. A new setting goes in SETTINGS, and in
source_analysis.CHANGED_BY.
"""

import contextlib
import inspect
import logging
import os
import pkgutil
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial, wraps
from typing import Any

import torch

from kernelkiln.exporter.export_runtime.random_state import patched, snapshot_generators, undoing_seeds
from kernelkiln.runtime.torch_compat import (
    INDUCTOR_DETERMINISTIC,
    PRINT_OPTIONS,
    default_tensor_device,
    get_cublas_tf32,
    get_cudnn_tf32,
    get_fp32_precision,
    set_cudnn_tf32,
    set_deterministic,
    set_fp32_precision,
    swapped_default_device,
)

Scope = contextlib.AbstractContextManager[Any]
SavedValue = dict[str, Any]
"""One setting's value as the task's or launcher's code last left it."""

# The judge runs files under this seed too, so a random tensor at the top of a file is the same each time.
LOADING_SEED = 0
MISSING = object()
# Most settings are shared by all threads. Without the lock, two threads could restore each other's values.
LOCK = threading.RLock()


@contextlib.contextmanager
def _restored(read: Callable[[], Any], write: Callable[[Any], object], _: SavedValue | None = None) -> Iterator[None]:
    """Undoes the code's change to a setting that is the caller's to choose, such as grad mode."""
    before = read()
    try:
        yield
    finally:
        if read() != before:
            write(before)


@contextlib.contextmanager
def _swapped(
    read: Callable[[], Any], write: Callable[[Any], object], saved: SavedValue, start: Any = MISSING
) -> Iterator[None]:
    """Swaps in a setting that results depend on. The code finds it as it left it, and the first time at `start`."""
    before = read()
    try:
        if (wanted := saved.get("value", start)) is not MISSING and wanted != before:
            write(wanted)
        yield
    finally:
        if (left := read()) != before:
            write(before)
        saved["value"] = left


def _attribute(path: str, saved: SavedValue) -> Scope:
    """Swaps in a library attribute that the code assigns to, such as torch.backends.cudnn.benchmark."""
    owner_path, _, name = path.rpartition(".")
    if "owner" not in saved:
        try:
            saved["owner"] = pkgutil.resolve_name(owner_path)
        except (ImportError, AttributeError, ValueError):  # then the assignment cannot run either
            return contextlib.nullcontext()
    owner = saved["owner"]

    def write(held: list[Any]) -> None:
        setattr(owner, name, held[0]) if held[0] is not MISSING else delattr(owner, name)

    # Lists compare their items by identity first, so a tensor is never asked whether it equals itself.
    return _swapped(lambda: [getattr(owner, name, MISSING)], write, saved)


# The keys of torch's fp32_precision API. Each inherits from those before it, unless it is set.
PRECISIONS = (
    ("generic", "all"),
    *((backend, kind) for backend in ("cuda", "mkldnn") for kind in ("all", "matmul", "conv", "rnn")),
)


def _precision() -> tuple[Any, ...]:
    """Reads both of torch's TF32 APIs. The old getters raise where the two disagree, which also tells their values."""
    new = {key: get_fp32_precision(*key) for key in PRECISIONS}
    try:
        matmul = torch.get_float32_matmul_precision()
    except RuntimeError:
        is_reduced = _old_switch(get_cublas_tf32, new["cuda", "matmul"])
        matmul = ("medium" if new["mkldnn", "matmul"] == "tf32" else "high") if is_reduced else "highest"
    is_split = (new["cuda", "conv"] == "tf32") != (new["cuda", "rnn"] == "tf32")
    return matmul, is_split or _old_switch(get_cudnn_tf32, new["cuda", "conv"]), *new.values()


def _old_switch(getter: Callable[[], bool], new: str) -> bool:
    try:
        return getter()
    except RuntimeError:
        return new != "tf32"


def _set_precision(wanted: tuple[Any, ...]) -> None:
    """Writes the old TF32 API first, since its setters write the new API's values too."""
    matmul, cudnn, *new = wanted
    if (now := _precision())[1] != cudnn:
        set_cudnn_tf32(cudnn)
    if now[0] != matmul:
        torch.set_float32_matmul_precision(matmul)
    for key, value in zip(PRECISIONS, new, strict=True):
        for choice in ("none", value):  # inherit where that gives the wanted value
            if get_fp32_precision(*key) != value:
                set_fp32_precision(*key, choice)


def _with_tf32(matmul: bool, cudnn: bool) -> tuple[Any, ...]:
    matmuls, convolutions = ("tf32" if allowed else "none" for allowed in (matmul, cudnn))
    new = {("cuda", "matmul"): matmuls, ("cuda", "conv"): convolutions, ("cuda", "rnn"): convolutions}
    return "high" if matmul else "highest", cudnn, *(new.get(key, "none") for key in PRECISIONS)


def _default_type() -> tuple[str, torch.dtype]:
    return default_tensor_device(), torch.get_default_dtype()


def _set_default_type(wanted: tuple[str, torch.dtype]) -> None:
    if wanted[0] != default_tensor_device():
        torch.set_default_tensor_type("torch.cuda.FloatTensor" if wanted[0] == "cuda" else "torch.FloatTensor")
    torch.set_default_dtype(wanted[1])


@contextlib.contextmanager
def _deterministic(saved: SavedValue) -> Iterator[None]:
    """Swaps in deterministic mode, and Inductor's flag of that name, which torch's public setter also sets."""

    def read() -> tuple[bool, bool]:
        return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()

    with (
        _attribute(INDUCTOR_DETERMINISTIC, saved.setdefault("inductor", {})),
        _swapped(read, lambda wanted: set_deterministic(wanted[0], warn_only=wanted[1]), saved),
    ):
        yield


@contextlib.contextmanager
def _environment(saved: SavedValue) -> Iterator[None]:
    """Swaps in only the environment variables that the code changed."""

    def write(wanted: dict[str, str | None]) -> None:
        for name, value in wanted.items():
            os.environ.pop(name, None) if value is None else os.environ.update({name: value})

    before = dict(os.environ)
    try:
        write(saved)
        yield
    finally:
        left = dict(os.environ)
        changed = [name for name in {*before, *left} if before.get(name) != left.get(name)]
        saved |= {name: left.get(name) for name in (*saved, *changed)}
        write({name: before.get(name) for name in saved})


@contextlib.contextmanager
def _import_path(saved: SavedValue) -> Iterator[None]:
    before = list(sys.path)
    try:
        sys.path[:0] = saved.get("added", ())
        yield
    finally:
        saved["added"] = [entry for entry in sys.path if entry not in before]
        sys.path[:] = before


def _switches(*pairs: str) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    """Reads and writes settings that each have a getter and a setter, given as "GETTER SETTER"."""
    found = cache(lambda: [list(map(pkgutil.resolve_name, pair.split())) for pair in pairs])
    return (
        lambda: [getter() for getter, _ in found()],
        lambda wanted: [setter(value) for (_, setter), value in zip(found(), wanted, strict=True)],
    )


def _set_logging(wanted: tuple[int, list[logging.Handler], int]) -> None:
    logging.root.setLevel(wanted[0])
    logging.root.handlers[:] = wanted[1]
    logging.disable(wanted[2])


def _set_autocast(wanted: list[tuple[bool, torch.dtype]]) -> None:
    for device, (enabled, dtype) in zip(("cpu", "cuda"), wanted, strict=True):
        torch.set_autocast_enabled(device, enabled)
        torch.set_autocast_dtype(device, dtype)


_CUDA, _MHA = "torch.backends.cuda:", "torch.backends.mha:"
_ATTENTION = _switches(
    *(f"{_CUDA}{kind}_sdp_enabled {_CUDA}enable_{kind}_sdp" for kind in ("flash", "mem_efficient", "math", "cudnn")),
    f"{_CUDA}fp16_bf16_reduction_math_sdp_allowed {_CUDA}allow_fp16_bf16_reduction_math_sdp",
    f"{_MHA}get_fastpath_enabled {_MHA}set_fastpath_enabled",
)
_LIBRARIES = _switches(*(f"{_CUDA}preferred_{kind}_library " * 2 for kind in ("blas", "linalg")))

SETTINGS: dict[str, Callable[[SavedValue], Scope]] = {
    "precision": partial(_swapped, _precision, _set_precision, start=_with_tf32(False, True)),
    "default_dtype": partial(_swapped, _default_type, _set_default_type, start=("cpu", torch.float32)),
    "default_device": swapped_default_device,
    "deterministic": _deterministic,
    "attention": partial(_swapped, *_ATTENTION),
    "libraries": partial(_swapped, *_LIBRARIES),
    "autocast": partial(
        _swapped,
        lambda: [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")],
        _set_autocast,
    ),
    "denormals": partial(_swapped, lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal),
    "environment": _environment,
    "import_path": _import_path,
    "seeds": lambda _: undoing_seeds(),
    "grad_mode": partial(_restored, torch.is_grad_enabled, torch.set_grad_enabled),
    "anomalies": partial(
        _restored,
        lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        lambda wanted: torch.set_anomaly_enabled(*wanted),
    ),
    "threads": partial(_restored, torch.get_num_threads, torch.set_num_threads),
    # This can be set only once in a process and never restored, so the setter is disabled.
    "interop_threads": lambda _: patched("torch.set_num_interop_threads", lambda _: lambda _: None),
    "current_device": partial(
        _restored, lambda: torch.cuda.is_initialized() and torch.cuda.current_device(), torch.cuda.set_device
    ),
    "printing": partial(_restored, PRINT_OPTIONS.copy, PRINT_OPTIONS.update),
    "numpy": partial(
        _restored,
        lambda: (pkgutil.resolve_name("numpy").get_printoptions(), sys.modules["numpy"].geterr()),
        lambda wanted: (sys.modules["numpy"].set_printoptions(**wanted[0]), sys.modules["numpy"].seterr(**wanted[1])),
    ),
    "warnings": lambda _: warnings.catch_warnings(),
    "logging": partial(
        _restored, lambda: (logging.root.level, list(logging.root.handlers), logging.root.manager.disable), _set_logging
    ),
    "process": partial(_restored, *_switches("os:getcwd os:chdir", "sys:getrecursionlimit sys:setrecursionlimit")),
}


class GlobalState:
    """The global settings of one task or launcher. Each name is a key of SETTINGS, or the path of an attribute.

    The code may change the settings in `names`, and its calls change or depend on those in `in_calls`. `tf32` is the
    task's setting, which replaces what the code sets.
    """

    def __init__(self, names: Sequence[str] = (), in_calls: Sequence[str] = (), tf32: bool | None = None) -> None:
        self.names, self._in_calls, self._tf32 = names, in_calls, tf32
        self._saved: dict[str, SavedValue] = {name: {} for name in names}
        self.lock = LOCK if names else threading.RLock()
        """Callers that need a lock around the code use this one, since a second lock could deadlock with it."""

    @contextlib.contextmanager
    def applied(self, names: Sequence[str] | None = None) -> Iterator[None]:
        with self.lock, contextlib.ExitStack() as stack:
            if self._tf32 is not None:
                self._saved["precision"] = {"value": _with_tf32(self._tf32, self._tf32)}
            for name in self.names if names is None else names:
                saved = self._saved[name]
                stack.enter_context(_attribute(name, saved) if "." in name else SETTINGS[name](saved))
            yield

    def calling(self) -> Scope:
        return self.applied(self._in_calls) if self._in_calls else contextlib.nullcontext()

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Applies the settings while a file runs. The file must not even draw from the caller's generators."""
        with self.lock, contextlib.ExitStack() as stack:
            for restore in snapshot_generators().values():
                stack.callback(restore)
            torch.default_generator.manual_seed(LOADING_SEED)
            with self.applied():
                yield

    def guard(self, model_class: Any, module: str | None) -> Any:
        """Has the class's methods run under these settings. A class that `module` only imports is subclassed first."""
        if self.names and model_class.__module__ != module:
            model_class = type(model_class.__name__, (model_class,), {"__module__": module})
        for name in ("__init__", "prepare", "forward", "backward"):
            names = self._in_calls if name in ("forward", "backward") else self.names
            method = inspect.getattr_static(model_class, name, None)
            if names and inspect.isfunction(method) and method is not torch.nn.Module.__init__:
                setattr(model_class, name, self._within(names, method))
        return model_class

    def _within(self, names: Sequence[str], method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def guarded(*arguments: Any, **named: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():  # Dynamo can trace grad mode, and none of the other settings
                with torch.set_grad_enabled(torch.is_grad_enabled()):
                    return method(*arguments, **named)
            with self.applied(names):
                return method(*arguments, **named)

        return guarded
