"""Gives a task's or a launcher's code the global settings that it makes, and leaves the caller's as they were.

A one-file export holds this text inside a function, so it imports nothing of ours and has no `global` statement.
"""

import contextlib
import functools
import inspect
import logging
import os
import pkgutil
import random
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

Scope = contextlib.AbstractContextManager[Any]
Own = dict[str, Any]
"""What the code left of one setting when it last ran."""

# The judge's, so that a random table at the top of a file is the same each time that the file is run.
LOADING_SEED = 0
MISSING = object()
# Most settings are shared by all threads. Two that took turns with one would restore each other's value.
LOCK = threading.RLock()
_torch: Any = torch


@contextlib.contextmanager
def _restored(read: Callable[[], Any], write: Callable[[Any], object], _: Own | None = None) -> Iterator[None]:
    """For a setting that is the caller's to choose, such as grad mode."""
    before = read()
    try:
        yield
    finally:
        if read() != before:
            write(before)


@contextlib.contextmanager
def _kept(read: Callable[[], Any], write: Callable[[Any], object], own: Own, start: Any = MISSING) -> Iterator[None]:
    """For a setting that results depend on. The code finds it as it left it, and the first time at `start`."""
    before = read()
    try:
        if (wanted := own.get("value", start)) is not MISSING and wanted != before:
            write(wanted)
        yield
    finally:
        if (left := read()) != before:
            write(before)
        own["value"] = left


def _attribute(path: str, own: Own) -> Scope:
    """One that the code assigns to, such as torch.backends.cudnn.benchmark."""
    owner_path, _, name = path.rpartition(".")
    if "owner" not in own:
        try:
            own["owner"] = pkgutil.resolve_name(owner_path)
        except (ImportError, AttributeError, ValueError):  # then the assignment cannot run either
            return contextlib.nullcontext()
    owner = own["owner"]

    def write(held: list[Any]) -> None:
        setattr(owner, name, held[0]) if held[0] is not MISSING else delattr(owner, name)

    # In a list, a value equals itself without being asked, which a tensor needs.
    return _kept(lambda: [getattr(owner, name, MISSING)], write, own)


# Each inherits from those before it, unless it is set.
PRECISIONS = (
    ("generic", "all"),
    *((backend, kind) for backend in ("cuda", "mkldnn") for kind in ("all", "matmul", "conv", "rnn")),
)


def _precision() -> tuple[Any, ...]:
    """Both of torch's APIs. The old getters raise where the two disagree, which also tells their values."""
    new = {key: _torch._C._get_fp32_precision_getter(*key) for key in PRECISIONS}
    try:
        matmul = torch.get_float32_matmul_precision()
    except RuntimeError:
        is_reduced = _old_switch(_torch._C._get_cublas_allow_tf32, new["cuda", "matmul"])
        matmul = ("medium" if new["mkldnn", "matmul"] == "tf32" else "high") if is_reduced else "highest"
    is_split = (new["cuda", "conv"] == "tf32") != (new["cuda", "rnn"] == "tf32")
    return matmul, is_split or _old_switch(_torch._C._get_cudnn_allow_tf32, new["cuda", "conv"]), *new.values()


def _old_switch(getter: Callable[[], bool], new: str) -> bool:
    try:
        return getter()
    except RuntimeError:
        return new != "tf32"


def _set_precision(wanted: tuple[Any, ...]) -> None:
    """The old API first, since its setters write the new one's values too."""
    matmul, cudnn, *new = wanted
    get, put = _torch._C._get_fp32_precision_getter, _torch._C._set_fp32_precision_setter
    if (now := _precision())[1] != cudnn:
        _torch._C._set_cudnn_allow_tf32(cudnn)
    if now[0] != matmul:
        torch.set_float32_matmul_precision(matmul)
    for key, value in zip(PRECISIONS, new, strict=True):
        for choice in ("none", value):  # inherited if that gives the value
            if get(*key) != value:
                put(*key, choice)


def _with_tf32(matmul: bool, cudnn: bool) -> tuple[Any, ...]:
    products, convolutions = ("tf32" if allowed else "none" for allowed in (matmul, cudnn))
    new = {("cuda", "matmul"): products, ("cuda", "conv"): convolutions, ("cuda", "rnn"): convolutions}
    return "high" if matmul else "highest", cudnn, *(new.get(key, "none") for key in PRECISIONS)


def _set_default_type(wanted: tuple[str, torch.dtype]) -> None:
    if wanted[0] != _torch._C._get_default_device():
        torch.set_default_tensor_type("torch.cuda.FloatTensor" if wanted[0] == "cuda" else "torch.FloatTensor")
    torch.set_default_dtype(wanted[1])


@contextlib.contextmanager
def _default_device(own: Own) -> Iterator[None]:
    """It is one of the thread's function modes, as is a `with torch.device(...)` of the caller's."""
    devices, holder = pkgutil.resolve_name("torch.utils._device"), _torch._GLOBAL_DEVICE_CONTEXT
    modes, current = _torch.overrides._get_current_function_mode_stack(), devices.CURRENT_DEVICE
    before, holder.device_context = getattr(holder, "device_context", None), None
    try:
        if own.get("value"):
            torch.set_default_device(own["value"])
        yield
    finally:
        own["value"] = holder.device_context and holder.device_context.device
        while _torch._C._len_torch_function_stack():
            _torch.overrides._pop_mode()
        for mode in modes:
            _torch.overrides._push_mode(mode)
        holder.device_context, devices.CURRENT_DEVICE = before, current


@contextlib.contextmanager
def _deterministic(own: Own) -> Iterator[None]:
    """torch's public setter also sets Inductor's flag of that name."""

    def read() -> tuple[bool, bool]:
        return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()

    with (
        _attribute("torch._inductor.config.deterministic", own.setdefault("inductor", {})),
        _kept(read, lambda wanted: _torch._C._set_deterministic_algorithms(wanted[0], warn_only=wanted[1]), own),
    ):
        yield


@contextlib.contextmanager
def _environment(own: Own) -> Iterator[None]:
    """Only the variables that the code changed are its own."""

    def write(wanted: dict[str, str | None]) -> None:
        for name, value in wanted.items():
            os.environ.pop(name, None) if value is None else os.environ.update({name: value})

    before = dict(os.environ)
    try:
        write(own)
        yield
    finally:
        left = dict(os.environ)
        own |= {
            name: left.get(name) for name in {*before, *left, *own} if name in own or before.get(name) != left.get(name)
        }
        write({name: before.get(name) for name in own})


@contextlib.contextmanager
def _import_path(own: Own) -> Iterator[None]:
    before = list(sys.path)
    try:
        sys.path[:0] = own.get("added", ())
        yield
    finally:
        own["added"] = [entry for entry in sys.path if entry not in before]
        sys.path[:] = before


@contextlib.contextmanager
def _replaced(path: str, replace: Callable[[Any], Any]) -> Iterator[None]:
    owner_path, _, name = path.rpartition(".")
    original = getattr(owner := sys.modules[owner_path], name)
    setattr(owner, name, replacement := replace(original))
    try:
        yield
    finally:
        if getattr(owner, name) is replacement:  # importing torch's compiler wraps some for good
            setattr(owner, name, original)


def _cuda_streams() -> Callable[[], None]:
    """Gives a function that restores them. Until CUDA starts, torch only queues what is done to them."""
    cuda = _torch.cuda
    if cuda.is_initialized():
        generators = () if cuda.is_current_stream_capturing() else cuda.default_generators
        return functools.partial(_set_states, [(generator, generator.get_state()) for generator in generators])

    def queued_states() -> list[Any]:
        return [entry for entry in cuda._queued_calls if "set_rng_state" in getattr(entry[0], "__qualname__", "")]

    seeds, states = dict(vars(cuda._lazy_seed_tracker)), queued_states()

    def restore() -> None:
        vars(cuda._lazy_seed_tracker).update(seeds)
        if cuda.is_initialized():  # by the code itself, whose seed may have replaced the caller's in the queue
            cuda.seed_all()
            for call, _ in (*states, *filter(None, cuda._lazy_seed_tracker.get_calls())):
                call()
        else:
            for entry in queued_states()[len(states) :]:
                cuda._queued_calls.remove(entry)

    return restore


def _set_states(states: Sequence[tuple[torch.Generator, torch.Tensor]]) -> None:
    for generator, state in states:
        generator.set_state(state)


def _random_streams() -> dict[str, Callable[[], object]]:
    """For each library, a function that puts its generators back as they are now."""
    streams: dict[str, Callable[[], object]] = {
        "torch": functools.partial(torch.default_generator.set_state, torch.default_generator.get_state()),
        "cuda": _cuda_streams(),
        "random": functools.partial(random.setstate, random.getstate()),
    }
    if numpy := sys.modules.get("numpy"):
        streams["numpy"] = functools.partial(numpy.random.set_state, numpy.random.get_state(legacy=False))
    return streams


SEEDERS = {
    "torch": [
        f"{home}.{name}" for home in ("torch", "torch.random") for name in ("manual_seed", "seed", "set_rng_state")
    ],
    "cuda": [f"torch.cuda.{name}{end}" for name in ("manual_seed", "seed", "set_rng_state") for end in ("", "_all")],
    "random": ["random.seed", "random.setstate"],
    "numpy": ["numpy.random.seed", "numpy.random.set_state"],
}
_seedings = dict.fromkeys(SEEDERS, 0)


def _counted(library: str, seeder: Callable[..., Any]) -> Callable[..., Any]:
    def counted(*arguments: Any, **named: Any) -> Any:
        _seedings[library] += 1
        return seeder(*arguments, **named)

    return counted


@contextlib.contextmanager
def _seeds(_: Own) -> Iterator[None]:
    """Restores only the generators that are seeded inside. Draws must move the others on, or weights would repeat."""
    streams, before, seed = _random_streams(), dict(_seedings), torch.initial_seed()
    with contextlib.ExitStack() as stack:
        for library in streams:
            for path in SEEDERS[library]:
                stack.enter_context(_replaced(path, functools.partial(_counted, library)))
        try:
            yield
        finally:
            _seedings["torch"] += torch.initial_seed() != seed  # through the generator itself
            for library, restore in streams.items():
                if _seedings[library] != before[library]:
                    restore()


def _switches(*pairs: str) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    """Reads and writes settings that each have a getter and a setter, given as "GETTER SETTER"."""
    found = functools.cache(lambda: [list(map(pkgutil.resolve_name, pair.split())) for pair in pairs])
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
_keeping, _restoring = functools.partial(functools.partial, _kept), functools.partial(functools.partial, _restored)

SETTINGS: dict[str, Callable[[Own], Scope]] = {
    "precision": _keeping(_precision, _set_precision, start=_with_tf32(False, True)),
    "default_dtype": _keeping(
        lambda: (_torch._C._get_default_device(), torch.get_default_dtype()),
        _set_default_type,
        start=("cpu", torch.float32),
    ),
    "default_device": _default_device,
    "deterministic": _deterministic,
    "attention": _keeping(*_ATTENTION),
    "libraries": _keeping(*_LIBRARIES),
    "autocast": _keeping(
        lambda: [(torch.is_autocast_enabled(own), torch.get_autocast_dtype(own)) for own in ("cpu", "cuda")],
        _set_autocast,
    ),
    "denormals": _keeping(lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal),
    "environment": _environment,
    "import_path": _import_path,
    "seeds": _seeds,
    "grad_mode": _restoring(torch.is_grad_enabled, torch.set_grad_enabled),
    "anomalies": _restoring(
        lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        lambda wanted: torch.set_anomaly_enabled(*wanted),
    ),
    "threads": _restoring(torch.get_num_threads, torch.set_num_threads),
    # It can be set once in a process, so it could not be restored.
    "interop_threads": lambda _: _replaced("torch.set_num_interop_threads", lambda _: lambda _: None),
    "current_device": _restoring(
        lambda: torch.cuda.is_initialized() and torch.cuda.current_device(), torch.cuda.set_device
    ),
    "printing": _restoring(
        lambda: dict(vars(_torch._tensor_str.PRINT_OPTS)), vars(_torch._tensor_str.PRINT_OPTS).update
    ),
    "numpy": _restoring(
        lambda: (pkgutil.resolve_name("numpy").get_printoptions(), sys.modules["numpy"].geterr()),
        lambda wanted: (sys.modules["numpy"].set_printoptions(**wanted[0]), sys.modules["numpy"].seterr(**wanted[1])),
    ),
    "warnings": lambda _: warnings.catch_warnings(),
    "logging": _restoring(
        lambda: (logging.root.level, list(logging.root.handlers), logging.root.manager.disable), _set_logging
    ),
    "process": _restoring(*_switches("os:getcwd os:chdir", "sys:getrecursionlimit sys:setrecursionlimit")),
}


class GlobalState:
    """Of one task or launcher. Each name is a key of SETTINGS, or the path of an attribute.

    Its code may change those in `names`, and its calls change or depend on those `in_calls`.
    `tf32` is the task's setting, which replaces what the code sets.
    """

    def __init__(self, names: Sequence[str] = (), in_calls: Sequence[str] = (), tf32: bool | None = None) -> None:
        self.names, self._in_calls, self._tf32 = names, in_calls, tf32
        self._own: dict[str, Own] = {name: {} for name in names}
        self.lock = LOCK if names else threading.RLock()
        """For whoever must hold a lock around the code, since a second one could be taken in the other order."""

    @contextlib.contextmanager
    def applied(self, names: Sequence[str] | None = None) -> Iterator[None]:
        with self.lock, contextlib.ExitStack() as stack:
            if self._tf32 is not None:
                self._own["precision"] = {"value": _with_tf32(self._tf32, self._tf32)}
            for name in self.names if names is None else names:
                own = self._own[name]
                stack.enter_context(_attribute(name, own) if "." in name else SETTINGS[name](own))
            yield

    def calling(self) -> Scope:
        return self.applied(self._in_calls) if self._in_calls else contextlib.nullcontext()

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """For running a file, which must not even draw from the caller's generators."""
        with self.lock, contextlib.ExitStack() as stack:
            for restore in _random_streams().values():
                stack.callback(restore)
            torch.default_generator.manual_seed(LOADING_SEED)
            with self.applied():
                yield

    def guard(self, model_class: Any, module: str | None) -> Any:
        """Has the class's methods run in this state. One that `module` only imports gets a subclass for that."""
        if self.names and model_class.__module__ != module:
            model_class = type(model_class.__name__, (model_class,), {"__module__": module})
        for name in ("__init__", "prepare", "forward", "backward"):
            names = self._in_calls if name.endswith("ward") else self.names
            method = inspect.getattr_static(model_class, name, None)
            if names and inspect.isfunction(method) and method is not torch.nn.Module.__init__:
                setattr(model_class, name, self._within(names, method))
        return model_class

    def _within(self, names: Sequence[str], method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def guarded(*arguments: Any, **named: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():  # which can follow grad mode, and none of the others
                with torch.set_grad_enabled(torch.is_grad_enabled()):
                    return method(*arguments, **named)
            with self.applied(names):
                return method(*arguments, **named)

        return guarded
