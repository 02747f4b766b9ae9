"""A CUDA graph's behaviour on the CPU: the same launches and torch operations again, without the launcher's Python."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from kernelkiln.evaluator.building.fake_cuda import CPU, FakeCudaTensors
from kernelkiln.evaluator.correctness.redzones import UNINITIALISED
from kernelkiln.evaluator.gpu.cuda_graphs import NotCapturable
from kernelkiln.runtime.launch import Backend, Launch

# On the CPU these reach no operator, and on a GPU they wait for it.
READ_VALUES = ("tolist", "numpy", "cpu", "__array__")


class HostGraph(TorchDispatchMode):
    """Unlike a GPU's, its capture also runs the call, which counts as one more replay."""

    def __init__(self, backend: Backend) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._backend, self._steps = backend, list[Callable[[], object]]()
        self._is_recording = self._has_launch = False

    def capture(self, call: Callable[[], object]) -> object:
        call()
        self._is_recording = True
        with self, _NoReading(), mock.patch.object(torch.cuda, "is_current_stream_capturing", return_value=True):
            returned = call()
        self._is_recording = False
        if not self._has_launch:
            raise NotCapturable("Only launches through the runtime can be recorded without a GPU.")
        return returned

    def note_launch(self, launch: Launch) -> None:
        if self._is_recording:
            fixed = dataclasses.replace(launch, arguments=tuple(launch.arguments))
            self._steps.append(functools.partial(self._launch, fixed))
            self._has_launch = True

    def replay(self) -> None:
        for step in self._steps:
            step()

    def _launch(self, launch: Launch) -> None:
        with FakeCudaTensors(CPU):
            self._backend.launch(launch)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func.namespace != "aten" or _waits_for_values(func, args):
            raise NotCapturable(f"{func} cannot be recorded.")
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten.lift_fresh.default:  # torch.tensor(...)
            self._steps.append(functools.partial(result.detach().copy_, result.clone()))
        elif not (func.is_view or torch.Tag.inplace_view in func.tags or func.overloadpacket.__name__ in UNINITIALISED):
            # Aliases, since the launcher may go on to change these tensors' shapes in place.
            recorded = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, result))
            self._steps.append(functools.partial(_repeat, func, *recorded))
        return result


class _NoReading(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if (name := getattr(func, "__name__", "")) in READ_VALUES:
            raise NotCapturable(f"{name}() waits for the GPU.")
        return func(*args, **(kwargs or {}))


def _waits_for_values(func: Any, args: Sequence[Any]) -> bool:
    if func is torch.ops.aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags


def _repeat(func: Any, args: Sequence[Any], kwargs: dict[str, Any], recorded: object) -> None:
    for old, new in zip(tree_leaves(recorded), tree_leaves(func(*args, **kwargs)), strict=True):
        if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
            old.copy_(new)
