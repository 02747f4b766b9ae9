"""Builds the task's PyTorch module, and runs it as a function of its inputs and weights."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch

from kernelkiln.exporter.export_runtime.spec import CONFIG_PLACEHOLDER, OperationSpec, TensorSpec, read_literal
from kernelkiln.exporter.export_runtime.task_module import resolver
from kernelkiln.numerics.wide_run import cast_floats
from kernelkiln.runtime import hardware
from kernelkiln.runtime.call_structure import CallStructure
from kernelkiln.runtime.gradients import as_outputs, by_autograd
from kernelkiln.runtime.module_tensors import named_tensors
from kernelkiln.runtime.torch_compat import (
    any_autocast_enabled,
    constant_when_traced,
    include_autograd_keys,
    without_dispatch_modes,
)

# The judge constructs modules under this seed too, so a constructor's random tensors are the verified ones.
SEED = 0
DEFAULT_PLACEHOLDER = "<default>"
"""Stands for a constructor's argument that has its default, if that is no literal."""


class FunctionalReference:
    """Runs the task's Model on weights that are passed in. It keeps one weightless module for each configuration."""

    def __init__(self, spec: OperationSpec, task: ModuleType, lock: contextlib.AbstractContextManager[object]) -> None:
        self._spec, self._task, self._count = spec, task, len(spec.inputs)
        self._modules: dict[str, torch.nn.Module] = {}
        # A call puts its weights into the module while it runs.
        self._lock = lock
        main = spec.cases[0]
        dtypes = [getattr(torch, value.dtype) for value in main.values if isinstance(value, TensorSpec)]
        self._uncast = None if main.cast else _module_dtype(dtypes)

    def with_new_modules(self) -> "FunctionalReference":
        """Gives a copy for calls on fake tensors, which a module that caches would otherwise keep for real calls."""
        return FunctionalReference(self._spec, self._task, self._lock)

    def __call__(self, values: Sequence[Any], init: str) -> Any:
        return self.run(tuple(values[: self._count]), {}, values[self._count :], init, values)

    def run(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], given: Sequence[Any], init: str, values: Sequence[Any]
    ) -> Any:
        """Calls `forward` with the weights `given`. The tensors among `values` decide the module's device and dtype."""
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        dtype = _module_dtype([tensor.dtype for tensor in tensors])
        device = tensors[0].device if tensors else torch.device("cpu")
        module = self.built(init, device, None if dtype == self._uncast else dtype)
        weights = dict(zip(self._spec.weights, given, strict=True))
        if not weights:
            return module(*args, **kwargs)
        with contextlib.nullcontext() if torch.compiler.is_dynamo_compiling() else self._lock:
            returned = torch.func.functional_call(module, weights, args, kwargs, tie_weights=False)
        for name in self._spec.updated:
            if weights[name] is not (weight := given[self._spec.weights.index(name)]):
                weight.copy_(weights[name])  # forward assigned to the attribute
        return returned

    def gradients(
        self, values: Sequence[Any], init: str, grad_outputs: Sequence[Any], wanted: Sequence[int], graph: bool = False
    ) -> list[torch.Tensor | None]:
        """Runs the reference again for its gradients. With `graph`, they can be differentiated in turn."""
        return gradients_of(lambda args: as_outputs(self(args, init)), values, grad_outputs, wanted, graph)

    def built(self, init: str, device: torch.device, cast: torch.dtype | None) -> torch.nn.Module:
        return self._modules[self._build(init, device, cast)]

    @constant_when_traced
    def _build(self, init: str, device: torch.device, cast: torch.dtype | None) -> str:
        """Builds a module with all that the constructor makes but the weights, and gives its key in the cache."""
        if (key := repr((init, device, cast))) not in self._modules:
            with outside_caller_modes():
                module = construct(self._task.Model, self._spec, self._task, init, device, cast)
                if device.type == "cuda" and hardware.is_capturing() and constant_paths(module, self._spec):
                    raise RuntimeError(f"Call {self._spec.name} once before you capture it in a CUDA graph.")
                for weight in module.state_dict(keep_vars=True).values():
                    weight.data = weight.new_empty(0)
            self._modules[key] = module
        return key


def _module_dtype(dtypes: Sequence[torch.dtype]) -> torch.dtype | None:
    """Gives the last type that a module can have been cast to, which fp8 and packed types are not."""
    floating = [dtype for dtype in dtypes if dtype.is_floating_point and dtype.itemsize > 1]
    return floating[-1] if floating else None


def gradients_of(
    forward: Callable[[list[Any]], list[Any]],
    values: Sequence[Any],
    grad_outputs: Sequence[Any],
    wanted: Sequence[int],
    graph: bool,
) -> list[torch.Tensor | None]:
    with under_autograd():
        args = list(values)
        for index in wanted:  # each gets its own view, since one tensor may be given twice
            args[index] = args[index].view_as(args[index]) if graph else args[index].detach().requires_grad_()
        return by_autograd(forward(args), grad_outputs, [args[index] for index in wanted], create_graph=graph)


def constant_paths(model: torch.nn.Module, spec: OperationSpec) -> list[str]:
    """Gives the paths of a module's constants: the tensors that are not among the weights, such as a mask."""
    held = named_tensors(model)
    weights = {*map(id, model.state_dict(keep_vars=True).values()), *(id(held.get(path)) for path in spec.weights)}
    return [path for path, tensor in held.items() if id(tensor) not in weights]


@contextlib.contextmanager
def under_autograd() -> Iterator[None]:
    """Turns autograd on inside an operator, where torch has turned it off in more ways than `enable_grad` undoes."""
    with contextlib.ExitStack() as stack:
        include_autograd_keys(stack)
        stack.enter_context(torch.enable_grad())
        stack.enter_context(under_autocast(None))
        yield


def under_autocast(dtype: str | None, device_type: str = "cuda") -> contextlib.AbstractContextManager[object]:
    """Turns autocast on in this type, or off on every device. Entering it takes no time if it is so already."""
    if dtype is None:
        return _without_autocast() if any_autocast_enabled() else contextlib.nullcontext()
    if current_autocast(device_type) == dtype:
        return contextlib.nullcontext()
    return torch.autocast(device_type, getattr(torch, dtype), cache_enabled=False)


@contextlib.contextmanager
def _without_autocast() -> Iterator[None]:
    with torch.autocast("cuda", enabled=False), torch.autocast("cpu", enabled=False):
        yield


def current_autocast(device_type: str) -> str | None:
    if not (any_autocast_enabled() and device_type in ("cuda", "cpu") and torch.is_autocast_enabled(device_type)):
        return None
    return str(torch.get_autocast_dtype(device_type)).removeprefix("torch.")


@contextlib.contextmanager
def outside_caller_modes() -> Iterator[None]:
    """Suspends the caller's modes, since a tensor that outlives the call must not be a fake or inference tensor."""
    with without_dispatch_modes(), torch.inference_mode(False), torch.no_grad(), under_autocast(None):
        yield


def parse_literal(text: str) -> Any:
    return read_literal(text, lambda name: getattr(torch, name.removeprefix("torch.")) if "." in name else float(name))


def is_readable(text: str) -> bool:
    try:
        parse_literal(text)
    except ValueError:
        return False
    return True


def _without_placeholders(model_class: Any, args: list[Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    if DEFAULT_PLACEHOLDER not in (*args, *kwargs.values()):
        return args, kwargs
    bound = inspect.signature(model_class.__init__).bind(None, *args, **kwargs)
    for name, value in bound.arguments.items():
        bound.arguments[name] = bound.signature.parameters[name].default if value == DEFAULT_PLACEHOLDER else value
    return bound.args[1:], bound.kwargs


def construct(
    model_class: Any, spec: OperationSpec, task: ModuleType, init: str, device: torch.device, cast: torch.dtype | None
) -> Any:
    """Builds a module as the judge did, and leaves the caller's generators and default dtype as they were."""
    args, kwargs = _without_placeholders(task.Model, *parse_literal(init))
    for index, config in enumerate(spec.configs):
        if (placeholder := CONFIG_PLACEHOLDER.format(index)) in args:
            (built,) = CallStructure.from_json(config).build_arguments((), device, resolver(spec, task)).values()
            args = [built if value == placeholder else value for value in args]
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
    return (cast_floats(model.to(device), cast) if cast else model.to(device)).train(spec.training)


def with_defaults(model_class: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Fills in the constructor's defaults, so that all the ways to give the same arguments compare equal."""
    if model_class.__init__ is torch.nn.Module.__init__:
        return list(args), dict(kwargs)
    bound = inspect.signature(model_class.__init__).bind(None, *args, **kwargs)
    bound.apply_defaults()
    for name, parameter in bound.signature.parameters.items():
        if bound.arguments[name] is parameter.default and not is_readable(repr(parameter.default)):
            bound.arguments[name] = DEFAULT_PLACEHOLDER
    return list(bound.args[1:]), bound.kwargs
