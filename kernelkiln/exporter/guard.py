"""Runs a kernel on what it was verified for, and the PyTorch reference on all else.

Each exported package carries a copy of this file, so it imports nothing of kernelkiln's.
"""

import inspect
import warnings
from collections.abc import Sequence
from typing import Any

import torch

Case = tuple[str, tuple[object, ...], tuple[object, ...]]
"""Constructor arguments, inputs and weights."""


class Guarded(torch.nn.Module):
    """Goes before the reference class among the bases, which then owns the parameters."""

    _kiln_launcher: Any
    _kiln_capability: tuple[int, int]
    _kiln_alignment: int
    _kiln_cases: Sequence[Case]
    _kiln_has_modes: bool
    _kiln_dtype: str | None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._kiln_arguments = _positional(super().__init__, args, kwargs)
        self._kiln_warned = False
        self._kiln_weights: list[tuple[int, int]] = []
        self._kiln_launchers: dict[object, Any] = {}

    # Dynamo cannot trace a driver call, so under torch.compile this is a graph break.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        inputs = _positional(super().forward, args, kwargs)
        state = self.state_dict(keep_vars=True)
        tensors = [value for value in (*inputs, *state.values()) if isinstance(value, torch.Tensor)]
        case = (repr(self._kiln_arguments), _describe(inputs), _describe(list(state.values())))
        if reason := self._kiln_unverified(case, tensors):
            if not self._kiln_warned:
                self._kiln_warned = True
                warnings.warn(f"{type(self).__module__} runs the PyTorch reference: {reason}.", stacklevel=2)
            return super().forward(*args, **kwargs)
        device = tensors[0].device
        with torch.cuda.device(device), torch.no_grad():
            return self._kiln_launcher_for(case, state, device)(*inputs)

    def _kiln_unverified(self, case: Case, tensors: list[torch.Tensor]) -> str | None:
        if case not in self._kiln_cases:
            return "the kernel was not verified for these shapes, strides, types or constructor arguments"
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            return "gradients are needed, and the kernel has no backward"
        if self.training and self._kiln_has_modes:
            return "the kernel was verified in eval mode"
        if not tensors or not all(tensor.is_cuda and tensor.device == tensors[0].device for tensor in tensors):
            return "the tensors are not all on one GPU"
        if torch.is_autocast_enabled("cuda"):
            return "the kernel was verified without autocast"
        if any(tensor.data_ptr() % self._kiln_alignment for tensor in tensors):
            return f"a tensor is not aligned to {self._kiln_alignment} bytes"
        if torch.cuda.get_device_capability(tensors[0].device) != self._kiln_capability:
            return "the kernel was verified on a GPU of another architecture"
        return None

    def _kiln_launcher_for(self, case: Case, state: dict[str, torch.Tensor], device: torch.device) -> Any:
        # prepare() may have packed the weights, so a change to any of them starts afresh.
        weights = [(held.data_ptr(), 0 if held.is_inference() else held._version) for held in state.values()]
        if weights != self._kiln_weights:
            self._kiln_weights, self._kiln_launchers = weights, {}
        # The judge gave each shape a launcher of its own, and calls on two streams must not share scratch space.
        key = (case, device, torch.cuda.current_stream().cuda_stream)
        if key not in self._kiln_launchers:
            # Constructing draws initial weights, which must not move the caller's random stream.
            with torch.random.fork_rng([device], enabled=bool(state)), device:
                dtype = getattr(torch, self._kiln_dtype) if self._kiln_dtype else None
                launcher = self._kiln_launcher(*self._kiln_arguments).to(device, dtype).eval()
            # It may have buffers of its own, and lack weights that do not affect the result.
            launcher.load_state_dict({name: held.detach() for name, held in state.items()}, strict=False, assign=True)
            if prepare := getattr(launcher, "prepare", None):
                prepare()
            self._kiln_launchers[key] = launcher
        return self._kiln_launchers[key]

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_kiln_launchers": {}}  # type: ignore[no-untyped-call]


def _describe(values: Sequence[object]) -> tuple[object, ...]:
    def describe(value: object) -> object:
        if not isinstance(value, torch.Tensor):
            return repr(value)
        if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout != torch.strided:
            return None
        # The stride of a side of one is arbitrary.
        strides = tuple(stride for side, stride in zip(value.shape, value.stride(), strict=True) if side > 1)
        return str(value.dtype).removeprefix("torch."), tuple(value.shape), strides

    return tuple(map(describe, values))


def _positional(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The judge passes all by position. Keywords that cannot be put so stay a dict, which matches no case."""
    if not kwargs:
        return list(args)
    bound = inspect.signature(function).bind(*args, **kwargs)
    return [*bound.args, bound.kwargs] if bound.kwargs else list(bound.args)
