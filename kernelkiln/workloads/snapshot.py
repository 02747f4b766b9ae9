"""Saves a model with its `run` function in one file, from which each worker loads a copy of its own.

So `get_model()` runs once, with the user's files and network, and a confined worker needs neither. Only workers load a
snapshot, and only the user's own code has written it.
"""

import contextlib
import functools
import hashlib
import marshal
import os
import sys
import types
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from kernelkiln.evaluator.confinement.allowlist import TaskModules, library_folders, modules_for
from kernelkiln.evaluator.gpu.tf32_flags import set_tf32, tf32_settings
from kernelkiln.records import Tf32
from kernelkiln.runtime.torch_compat import COMPILED_MODULE
from kernelkiln.workloads.workload_file import blaming_workload

COPY_PREFIX = "kernelkiln_copy_of_"
SEED = 0


@dataclass
class LoadedWorkload:
    model: torch.nn.Module
    function: Callable[[torch.nn.Module], object]
    device: torch.device

    def run(self) -> None:
        """Runs the workload, with the same random numbers each time, and waits for the GPU."""
        torch.manual_seed(SEED)
        self.function(self.model)
        self.synchronize()

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()


@dataclass(frozen=True)
class _ProcessSettings:
    """What the user's program may have set before it calls `run`, and a new process would lack."""

    tf32: Tf32
    cudnn_benchmark: bool
    default_dtype: torch.dtype
    grad_enabled: bool
    folder: Path
    path: list[str]

    def restore(self) -> None:
        set_tf32(self.tf32)
        torch.backends.cudnn.benchmark = self.cudnn_benchmark
        torch.set_default_dtype(self.default_dtype)
        torch.set_grad_enabled(self.grad_enabled)
        sys.path += [entry for entry in self.path if entry not in sys.path and os.access(entry, os.R_OK)]
        if triton_cache := os.environ.get("TRITON_CACHE_DIR"):
            os.environ["TRITON_CACHE_DIR"] = str(Path(triton_cache).resolve())
        os.chdir(self.folder)


class _ModuleGlobals(dict[str, Any]):
    """Unpickles as the globals of a real module, since Dynamo looks a function's globals up by importing them."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_module_globals, (dict(self),)


def _new_module_globals(attributes: dict[str, Any]) -> dict[str, Any]:
    name = f"{COPY_PREFIX}{len(sys.modules)}"
    vars(sys.modules.setdefault(name, types.ModuleType(name))).update(attributes, __name__=name)
    return vars(sys.modules[name])


def save(value: object, file: Path, copied: Collection[str] = ()) -> set[str]:
    """Saves any value with its tensors, and gives the top-level modules that loading it imports.

    The code of the `copied` modules is saved too, as is that of any module that no import statement could find.
    """
    imported: set[str] = set()

    @functools.cache
    def meet(name: str) -> None:
        top = name.partition(".")[0]
        if name not in copied and any(finder.find_spec(top, None) for finder in sys.meta_path):
            imported.add(top)
        elif name in sys.modules and name not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(sys.modules[name])
            undo.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])

    class CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, found: object) -> Any:
            if isinstance(found, types.CodeType):  # cloudpickle may drop the file's name, which messages need
                return marshal.loads, (marshal.dumps(found),)
            if isinstance(found, types.FunctionType):
                kept = {key: found.__globals__.get(key) for key in ("__file__", "__package__")}
                self.globals_ref.setdefault(id(found.__globals__), _ModuleGlobals(kept))
            if isinstance(found, types.FunctionType | type | types.ModuleType):
                meet(str(found.__name__ if isinstance(found, types.ModuleType) else found.__module__))
            return super().reducer_override(found)

    with contextlib.ExitStack() as undo:
        torch.save(value, file, pickle_module=types.SimpleNamespace(Pickler=CodePickler, __name__="cloudpickle"))
    return imported


def load(file: Path, device: torch.device) -> Any:
    return torch.load(file, map_location={"cpu": "cpu"} if device.type == "cpu" else _onto(device), weights_only=False)


def _onto(device: torch.device) -> dict[str, str]:
    """Maps every GPU to the one that this worker sees. Tensors that were on the CPU stay there."""
    return {f"cuda:{index}": str(device) for index in range(256)}


@blaming_workload("The model or `run` holds something that cannot be copied to another process")
def save_workload(model: torch.nn.Module, run: Callable[..., object], file: Path) -> TaskModules:
    """Gives the user's own modules that a worker will import. That of `run` is copied, so it does not run again."""
    settings = _ProcessSettings(
        tf32_settings(),
        torch.backends.cudnn.benchmark,
        torch.get_default_dtype(),
        torch.is_grad_enabled(),
        Path.cwd(),
        [str(Path(entry).resolve()) for entry in sys.path],
    )
    home = getattr(run, "__module__", "")
    source = Path(getattr(sys.modules.get(home), "__file__", None) or "").resolve()
    is_installed = any(source.is_relative_to(folder) for folder in library_folders())
    imported = save((getattr(model, COMPILED_MODULE, model), run), file, () if is_installed else [home])
    save(settings, _settings_file(file))
    # The cached result could be from before the workload added to sys.path.
    return modules_for.__wrapped__("".join(f"import {name}\n" for name in sorted(imported)))


def load_workload(file: Path, device: torch.device) -> LoadedWorkload:
    load(_settings_file(file), device).restore()
    model, run = load(file, device)
    if device.type == "cuda":
        torch.set_default_device(device)
    return LoadedWorkload(model, run, device)


def _settings_file(file: Path) -> Path:
    return file.with_suffix(".settings")


def architecture_digest(model: torch.nn.Module) -> str:
    """Hashes a model's classes and its weights' shapes and dtypes, but none of their values."""
    model = getattr(model, COMPILED_MODULE, model)
    modules = [(path, type(module).__name__) for path, module in model.named_modules()]
    weights = [(path, tuple(weight.shape), weight.dtype) for path, weight in model.named_parameters()]
    return hashlib.sha256(repr((modules, weights)).encode()).hexdigest()
