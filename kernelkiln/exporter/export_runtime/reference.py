"""Builds the task's PyTorch module, and runs it as a function of its inputs and weights."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from kernelkiln.exporter.export_runtime import hardware
from kernelkiln.exporter.export_runtime.spec import OperationSpec, TensorSpec, read_literal
from kernelkiln.runtime.gradients import as_outputs, by_autograd
from kernelkiln.runtime.module_tensors import named_tensors
from kernelkiln.runtime.torch_compat import constant_when_traced, include_autograd_keys, without_dispatch_modes
from kernelkiln.tasks.sizing import with_sizes

# The judge constructs modules under this seed too, so a constructor's random tensors are the verified ones.
SEED = 0


class FunctionalReference:
    """Runs the task's Model on weights that are passed in. It keeps one weightless module for each configuration."""

    def __init__(self, spec: OperationSpec, model_class: Any, lock: contextlib.AbstractContextManager[object]) -> None:
        self._spec, self._class, self._count = spec, model_class, len(spec.inputs)
        self._modules: dict[str, torch.nn.Module] = {}
        # A call puts its weights into the module while it runs.
        self._lock = lock
        main = spec.cases[0]
        floating = [value.dtype for value in main.values if isinstance(value, TensorSpec) and "float" in value.dtype]
        self._uncast = getattr(torch, floating[-1]) if floating and not main.cast else None

    def __call__(self, values: Sequence[Any], init: str) -> Any:
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        floating = [tensor.dtype for tensor in tensors if tensor.is_floating_point()]
        cast = floating[-1] if floating and floating[-1] != self._uncast else None
        module = self.built(init, tensors[0].device if tensors else torch.device("cpu"), cast)
        inputs = tuple(values[: self._count])
        weights = dict(zip(self._spec.weights, values[self._count :], strict=True))
        if not weights:
            return module(*inputs)
        with contextlib.nullcontext() if torch.compiler.is_dynamo_compiling() else self._lock:
            return torch.func.functional_call(module, weights, inputs, tie_weights=False)

    def gradients(
        self, values: Sequence[Any], init: str, grad_outputs: Sequence[Any], wanted: Sequence[int], graph: bool = False
    ) -> list[torch.Tensor | None]:
        """Runs the reference again for its gradients. With `graph`, they can be differentiated in turn."""
        with under_autograd():
            args = list(values)
            for index in wanted:  # each gets its own view, since one tensor may be given twice
                args[index] = args[index].view_as(args[index]) if graph else args[index].detach().requires_grad_()
            outputs = as_outputs(self(args, init))
            return by_autograd(outputs, grad_outputs, [args[index] for index in wanted], create_graph=graph)

    def built(self, init: str, device: torch.device, cast: torch.dtype | None) -> torch.nn.Module:
        return self._modules[_build(self, init, device, cast)]

    def module(self, init: str, device: torch.device, cast: torch.dtype | None) -> str:
        """Builds a module with all that the constructor makes but the weights, and gives its key in the cache."""
        if (key := repr((init, device, cast))) not in self._modules:
            with outside_caller_modes():
                module = construct(self._class, self._spec, init, device, cast)
                if device.type == "cuda" and hardware.is_capturing() and constant_paths(module):
                    raise RuntimeError(f"Call {self._spec.name} once before you capture it in a CUDA graph.")
                for weight in module.state_dict(keep_vars=True).values():
                    weight.data = weight.new_empty(0)
            self._modules[key] = module
        return key


def constant_paths(model: torch.nn.Module) -> list[str]:
    """Gives the paths of a module's constants: the tensors outside its state_dict, such as a mask."""
    weights = {id(weight) for weight in model.state_dict(keep_vars=True).values()}
    return [path for path, held in named_tensors(model).items() if id(held) not in weights]


@constant_when_traced
def _build(reference: FunctionalReference, init: str, device: torch.device, cast: torch.dtype | None) -> str:
    return reference.module(init, device, cast)


@contextlib.contextmanager
def under_autograd() -> Iterator[None]:
    """Turns autograd on inside an operator, where torch has turned it off in more ways than `enable_grad` undoes."""
    with contextlib.ExitStack() as stack:
        include_autograd_keys(stack)
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast("cuda", enabled=False))
        yield


@contextlib.contextmanager
def outside_caller_modes() -> Iterator[None]:
    """Suspends the caller's modes, since a tensor that outlives the call must not be a fake or inference tensor."""
    with without_dispatch_modes(), torch.inference_mode(False), torch.no_grad():
        yield


def parse_literal(text: str) -> Any:
    return read_literal(text, lambda name: getattr(torch, name.removeprefix("torch.")) if "." in name else float(name))


def construct(model_class: Any, spec: OperationSpec, init: str, device: torch.device, cast: torch.dtype | None) -> Any:
    """Builds a module as the judge did, and leaves the caller's generators and default dtype as they were."""
    args, kwargs = parse_literal(init)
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
    """Fills in the constructor's defaults, so that all the ways to give the same arguments compare equal."""
    if model_class.__init__ is torch.nn.Module.__init__:
        return list(args), dict(kwargs)
    bound = inspect.signature(model_class.__init__).bind(None, *args, **kwargs)
    bound.apply_defaults()
    return list(bound.args[1:]), bound.kwargs


def run_task_file(reference: ModuleType, sizes: Mapping[str, Any]) -> dict[str, Any]:
    """Runs the task's file with these sizes in place of its own, and gives its globals."""
    file, names = str(reference.__file__), {"__name__": reference.__name__}
    exec(compile(with_sizes(Path(file).read_text(encoding="utf-8"), sizes), file, "exec"), names)
    return names
