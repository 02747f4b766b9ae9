"""Intercepts the calls of a model's entry points in place, so that it keeps its class, methods and state_dict."""

import itertools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from kernelkiln.runtime.torch_compat import COMPILED_CALL, EAGER_CALL

Backend = Callable[[torch.fx.GraphModule, Sequence[Any]], Callable[..., Any]]

_numbers = itertools.count()


def intercept(module: torch.nn.Module, call: Callable[..., Any] | None) -> None:
    """Sends the module's calls to `call`, or with None to the module again. An outer torch.compile leaves it alone."""
    setattr(module, COMPILED_CALL, call and torch.compiler.disable(call))


def compiled_call(module: torch.nn.Module, backend: Backend, dynamic: bool | None = None) -> Callable[..., Any]:
    eager = getattr(module, EAGER_CALL)

    def call(*args: Any, **kwargs: Any) -> Any:
        return eager(*args, **kwargs)

    # Dynamo keeps its graphs, its limit on them and the sizes that it has seen by code object and name.
    code = call.__code__.replace(co_name=f"{call.__name__}_{next(_numbers)}")
    own = types.FunctionType(code, call.__globals__, closure=call.__closure__)
    return torch.compile(own, backend=backend, dynamic=dynamic)


def leading_tensor(args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.Tensor | None:
    return next((value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)), None)


def phase_key(path: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    """Names a kind of call by its entry point, its grad mode, and its first tensor's sizes to a power of two."""
    tensor = leading_tensor(args, kwargs)
    sizes = "x".join([str(2 ** size.bit_length() - 1) for size in (() if tensor is None else tensor.shape)])
    return f"{path or 'model'}({'up to ' * bool(sizes)}{sizes}){', with gradients' * torch.is_grad_enabled()}"
