"""The worker that runs and times one kernel, or one PyTorch baseline, on what the referee stages.

Both take the same path, so that neither is timed on better terms.
"""

import math
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kernelkiln.evaluator import loading
from kernelkiln.evaluator.bench import GpuBench
from kernelkiln.evaluator.correctness.rules import launches_a_kernel, returns_new_memory
from kernelkiln.evaluator.exchange import Exchange, Window
from kernelkiln.evaluator.faults import Refusal, blame
from kernelkiln.evaluator.timing.stopwatch import Stopwatch
from kernelkiln.records import Kernel, Shape, ShapeFacts, Task
from kernelkiln.runtime import DeviceFacts
from kernelkiln.runtime.compiler import Source
from kernelkiln.runtime.kernels import replace_backend
from kernelkiln.runtime.launch import Backend, Launch

COMPILE_OPTIONS: dict[str, dict[str, Any]] = {"compile": {}, "tuned": {"coordinate_descent_tuning": True}}
WARM_UP_CALLS = 3
UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


class _Counting:
    def __init__(self, backend: Backend) -> None:
        self._backend, self.launches = backend, 0

    def device_facts(self) -> DeviceFacts:
        return self._backend.device_facts()

    def launch(self, launch: Launch) -> None:
        self._backend.launch(launch)
        self.launches += 0 not in launch.grid

    def blocks_per_sm(self, source: Source, kernel: str, threads: int, shared_bytes: int) -> int:
        return self._backend.blocks_per_sm(source, kernel, threads, shared_bytes)


class _Poison(TorchDispatchMode):
    """Fills uninitialised tensors, so that a value left unwritten cannot be right by luck."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__ in UNINITIALISED and not result.is_complex():
            if result.is_floating_point():
                result.fill_(math.nan)
            else:
                result.fill_(True if result.dtype == torch.bool else torch.iinfo(result.dtype).max)
        return result


class Contestant:
    _bench: GpuBench
    _window: Window
    _stopwatch: Stopwatch
    _counter: _Counting
    _facts: ShapeFacts
    _exchange: Exchange
    _model: Callable[..., Any]
    _earlier: list[torch.Tensor]
    _kernel_class: Any = None

    def attach(self, bench: str, shared: str) -> None:
        """Starts CUDA and the stopwatch before any kernel code loads."""
        torch.set_grad_enabled(False)
        self._bench = pkgutil.resolve_name(bench)()
        self._window = self._bench.open_shared(shared)
        self._stopwatch = self._bench.stopwatch()
        self._counter = _Counting(self._bench.backend)
        replace_backend(self._counter)

    def load_kernel(self, kernel: Kernel) -> None:
        with blame("crashed"):
            self._kernel_class = loading.load_kernel(kernel)

    def take_shape(self, task: Task, shape: Shape, facts: ShapeFacts, baseline: str | None = None) -> None:
        device = self._bench.device
        self._facts, self._exchange, self._earlier = facts, Exchange(facts, self._window, device), []
        with blame("crashed"):
            with device:
                module = loading.load_task(task, shape)
            model = loading.construct(module.Model if baseline else self._kernel_class, module, device)
            loading.load_weights(model, self._exchange.state)
            self._model = model
            if baseline in COMPILE_OPTIONS:
                torch.compiler.reset()
                self._model = torch.compile(model, dynamic=False, options=COMPILE_OPTIONS[baseline])
            self._bench.synchronize()

    def checked_call(self) -> None:
        with blame("crashed"):
            with _Poison():  # type: ignore[no-untyped-call]
                returned = self._call()
            self._hand_over(returned)

    def warm_up(self) -> float:
        """Gives the wall time of a call."""
        with blame("crashed"):
            for _ in range(WARM_UP_CALLS):
                self._call()
            model, inputs = self._model, self._exchange.inputs
            return self._stopwatch.wall_us(lambda: model(*inputs))

    def start_trace(self) -> None:
        self._stopwatch.start_trace()

    def timed_call(self) -> None:
        with blame("crashed"):
            self._hand_over(self._stopwatch.time(self._call))

    def finish_trace(self) -> list[float]:
        with blame("crashed"):
            return self._stopwatch.finish_trace()

    def _call(self) -> object:
        before = self._counter.launches
        returned = self._model(*self._exchange.inputs)
        if self._kernel_class:
            launches_a_kernel(self._counter.launches - before)
        return returned

    def _hand_over(self, returned: object) -> None:
        self._bench.synchronize()
        outputs = loading.outputs_match_the_task(returned, self._facts)
        if any(output.device != self._bench.device for output in outputs):
            raise Refusal("incorrect", "It returned a tensor that is not on the GPU.")
        inputs = [value for value in self._exchange.inputs if isinstance(value, torch.Tensor)]
        returns_new_memory(outputs, self._earlier, inputs)
        self._earlier = outputs
        for shared, output in zip(self._exchange.outputs, outputs, strict=True):
            shared.copy_(output)
        self._bench.synchronize()
