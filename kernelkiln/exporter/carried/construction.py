"""Builds modules whose weights will be replaced, without drawing any."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from kernelkiln.exporter.carried.spec import read_literal
from kernelkiln.tasks.sizing import with_sizes

FILLS = ("uniform_", "normal_", "kaiming_uniform_")
FACTORIES: dict[str, Callable[..., torch.Tensor]] = {
    "rand": torch.empty,
    "randn": torch.empty,
    "rand_like": torch.empty_like,
    "randn_like": torch.empty_like,
}


class _WithoutDraws(TorchFunctionMode):
    """They would take time, move the caller's random stream, and be captured into a CUDA graph."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, named = getattr(func, "__name__", ""), kwargs or {}
        if name in FILLS:
            return args[0] if args else named["tensor"]
        return (func if "generator" in named else FACTORIES.get(name, func))(*args, **named)


@contextlib.contextmanager
def apart_from_the_caller() -> Iterator[None]:
    """What is made inside outlives the call, so it must be no fake or inference tensor."""
    with _disable_current_modes(), torch.inference_mode(False), torch.no_grad():
        yield


def from_text(text: str) -> Any:
    return read_literal(text, lambda name: getattr(torch, name.removeprefix("torch.")) if "." in name else float(name))


def construct(model_class: Any, init: str, device: torch.device, cast: torch.dtype | None, training: bool) -> Any:
    args, kwargs = from_text(init)
    with device, _WithoutDraws():
        model = model_class(*args, **kwargs)
    return model.to(device, cast).train(training)


def with_defaults(model_class: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """So that all the ways to give the same arguments read alike."""
    if model_class.__init__ is torch.nn.Module.__init__:
        return list(args), dict(kwargs)
    bound = inspect.signature(model_class.__init__).bind(None, *args, **kwargs)
    bound.apply_defaults()
    return list(bound.args[1:]), bound.kwargs


def task_at(reference: ModuleType, sizes: Mapping[str, Any]) -> dict[str, Any]:
    """The names of the task's file, had it these sizes."""
    file, names = str(reference.__file__), {"__name__": reference.__name__}
    exec(compile(with_sizes(Path(file).read_text(encoding="utf-8"), sizes), file, "exec"), names)
    return names
