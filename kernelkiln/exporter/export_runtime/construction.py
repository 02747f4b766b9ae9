"""Builds modules whose weights will be replaced."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from kernelkiln.exporter.export_runtime import hardware
from kernelkiln.exporter.export_runtime.spec import Spec, read_literal
from kernelkiln.tasks.sizing import with_sizes

# As in the judge, so that a constructor's own random tables are the verified ones.
SEED = 0
DRAWS: dict[str, Callable[..., torch.Tensor]] = {"rand": torch.empty, "randn": torch.empty}


class WithoutInitialWeights(TorchFunctionMode):
    """For a constructor that runs in a CUDA graph, where they would be drawn again at each replay."""

    left_a_tensor_undrawn = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, named = getattr(func, "__name__", ""), kwargs or {}
        if getattr(func, "__module__", None) == torch.nn.init.__name__ and name != "constant_":
            return args[0] if args else named["tensor"]
        if name in DRAWS and "generator" not in named:
            self.left_a_tensor_undrawn, func = True, DRAWS[name]
        return func(*args, **named)


@contextlib.contextmanager
def apart_from_the_caller() -> Iterator[None]:
    """What is made inside outlives the call, so it must be no fake or inference tensor."""
    with _disable_current_modes(), torch.inference_mode(False), torch.no_grad():
        yield


def from_text(text: str) -> Any:
    return read_literal(text, lambda name: getattr(torch, name.removeprefix("torch.")) if "." in name else float(name))


def construct(model_class: Any, spec: Spec, init: str, device: torch.device, cast: torch.dtype | None) -> Any:
    """It leaves the caller's random streams and default type as they are."""
    args, kwargs = from_text(init)
    with contextlib.ExitStack() as stack, device:
        if torch.get_default_dtype() != torch.float32:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float32)
        generators = [torch.default_generator]
        if device.type == "cuda" and not hardware.is_capturing():
            torch.cuda.init()
            generators.append(torch.cuda.default_generators[device.index or 0])
        for generator in generators:
            stack.callback(generator.set_state, generator.get_state())
            generator.manual_seed(SEED)
        model = model_class(*args, **kwargs)
    return model.to(device, cast).train(spec.training)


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
