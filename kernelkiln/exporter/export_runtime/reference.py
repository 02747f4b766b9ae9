"""The task's PyTorch module as a function of its inputs and weights."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from kernelkiln.exporter.export_runtime import hardware
from kernelkiln.exporter.export_runtime.changes import table_paths
from kernelkiln.exporter.export_runtime.construction import apart_from_the_caller, construct
from kernelkiln.exporter.export_runtime.fallback import while_tracing
from kernelkiln.exporter.export_runtime.spec import Spec, Tensor
from kernelkiln.runtime.gradients import as_outputs, by_autograd

KEYS = torch._C.DispatchKey
AUTOGRAD_KEYS = (KEYS.AutogradFunctionality, KEYS.AutogradOther, KEYS.ADInplaceOrView)


class Reference:
    def __init__(self, spec: Spec, model_class: Any, lock: contextlib.AbstractContextManager[object]) -> None:
        self._spec, self._class, self._count = spec, model_class, len(spec.inputs)
        self._modules: dict[str, torch.nn.Module] = {}
        # A call puts its weights into the module while it runs.
        self._lock = lock
        main = spec.cases[0]
        floating = [value.dtype for value in main.values if isinstance(value, Tensor) and "float" in value.dtype]
        self._uncast = getattr(torch, floating[-1]) if floating and not main.cast else None

    def __call__(self, values: Sequence[Any], init: str) -> Any:
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        floating = [tensor.dtype for tensor in tensors if tensor.is_floating_point()]
        cast = floating[-1] if floating and floating[-1] != self._uncast else None
        module = self._modules[_build(self, init, tensors[0].device if tensors else torch.device("cpu"), cast)]
        inputs, weights = (
            tuple(values[: self._count]),
            dict(zip(self._spec.weights, values[self._count :], strict=True)),
        )
        if not weights:
            return module(*inputs)
        with contextlib.nullcontext() if torch.compiler.is_dynamo_compiling() else self._lock:
            return torch.func.functional_call(module, weights, inputs, tie_weights=False)

    def gradients(
        self, values: Sequence[Any], init: str, grad_outputs: Sequence[Any], wanted: Sequence[int], again: bool = False
    ) -> list[torch.Tensor | None]:
        """By running it once more. With `again` they can be differentiated in their turn."""
        with under_autograd():
            own = list(values)
            for place in wanted:  # a view of its own, since one tensor may be given twice
                own[place] = own[place].view_as(own[place]) if again else own[place].detach().requires_grad_()
            outputs = as_outputs(self(own, init))
            return by_autograd(outputs, grad_outputs, [own[place] for place in wanted], create_graph=again)

    def built(self, init: str, device: torch.device, cast: torch.dtype | None) -> torch.nn.Module:
        return self._modules[self.module(init, device, cast)]

    def module(self, init: str, device: torch.device, cast: torch.dtype | None) -> str:
        """Gives its key. It has all that the constructor makes but the weights."""
        if (key := repr((init, device, cast))) not in self._modules:
            with apart_from_the_caller():
                module = construct(self._class, self._spec, init, device, cast)
                if device.type == "cuda" and hardware.is_capturing() and table_paths(module):
                    raise RuntimeError(f"Call {self._spec.name} once before you capture it in a CUDA graph.")
                for weight in module.state_dict(keep_vars=True).values():
                    weight.data = weight.new_empty(0)
            self._modules[key] = module
        return key


@while_tracing
def _build(reference: Reference, init: str, device: torch.device, cast: torch.dtype | None) -> str:
    return reference.module(init, device, cast)


@contextlib.contextmanager
def under_autograd() -> Iterator[None]:
    """Inside an operator, torch has turned autograd off in more ways than `enable_grad` undoes."""
    with contextlib.ExitStack() as stack:
        for key in AUTOGRAD_KEYS:
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast("cuda", enabled=False))
        yield
