"""The worker that runs and times one kernel, or the PyTorch baselines, on what the referee stages.

Both take the same path, so that neither is timed on better terms.
"""

import contextlib
import functools
import gc
import math
import pkgutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch._functorch import config as functorch_config

from kernelkiln.evaluator import backward, loading
from kernelkiln.evaluator.bench import GpuBench
from kernelkiln.evaluator.building.forms import Candidate
from kernelkiln.evaluator.correctness.fences import Fences
from kernelkiln.evaluator.correctness.layouts import Layout, empty_in
from kernelkiln.evaluator.correctness.results import EarlierResults
from kernelkiln.evaluator.correctness.rules import launches_a_kernel, launches_succeed
from kernelkiln.evaluator.correctness.weights import Fitting
from kernelkiln.evaluator.exchange import Exchange, Window
from kernelkiln.evaluator.faults import Refusal, blame
from kernelkiln.evaluator.timing.stopwatch import Stopwatch
from kernelkiln.evaluator.timing.trace import Sample
from kernelkiln.evaluator.workers import sandbox
from kernelkiln.records import Case, Gradients, Kernel, LaunchFacts, Task, Weights
from kernelkiln.runtime import DeviceFacts
from kernelkiln.runtime.compiler import compile_kernel
from kernelkiln.runtime.kernels import replace_backend
from kernelkiln.runtime.launch import Backend, Launch
from kernelkiln.runtime.sources import Source

COMPILE_OPTIONS: dict[str, dict[str, Any]] = {"compile": {}, "tuned": {"coordinate_descent_tuning": True}}
# Longer than a checked call takes to queue.
LATE_SECONDS = 0.02
MAX_DESCRIBED_LAUNCHES = 4


class _Counting:
    def __init__(self, backend: Backend) -> None:
        self._backend, self.launches = backend, 0
        self._kernels: set[tuple[Source, str]] = set()
        self.noted: list[Launch] | None = None

    def device_facts(self) -> DeviceFacts:
        return self._backend.device_facts()

    def launch(self, launch: Launch) -> None:
        self._backend.launch(launch)
        self.launches += 0 not in launch.grid
        self._kernels.add((launch.source, launch.kernel))
        if self.noted is not None and 0 not in launch.grid:
            self.noted.append(launch)

    def blocks_per_sm(self, source: Source, kernel: str, threads: int, shared_bytes: int) -> int:
        return self._backend.blocks_per_sm(source, kernel, threads, shared_bytes)

    def symbols(self) -> set[str]:
        return {compile_kernel(*found, self.device_facts().arch).symbol for found in self._kernels}


class Contestant:
    _bench: GpuBench
    _window: Window
    _stopwatch: Stopwatch
    _counter: _Counting
    _memory_bytes: int
    _task: Task
    _case: Case
    _exchange: Exchange
    _fitting: Fitting
    _model: Callable[..., Any]
    _original: Callable[[], torch.nn.Module]
    _baseline_backward: backward.Autograd | None = None
    _earlier: EarlierResults
    _held: list[torch.Tensor]
    """The last result. A baseline keeps it too, so that its memory is used as a kernel's is."""
    _candidate: Candidate | None = None

    def attach(self, bench: str, timer: str) -> None:
        """Starts CUDA and the stopwatch before any kernel code loads."""
        torch.set_grad_enabled(False)
        self._bench = pkgutil.resolve_name(bench)()
        self._stopwatch = self._bench.stopwatch(timer)
        self._send_launches_to(self._bench.backend)
        self._renamed: set[tuple[str, str]] = set()

    def take_task(self, task: Task, shared: str) -> None:
        self._task, self._window = task, self._bench.open_shared(shared)
        loading.set_precision(task)

    def leave_task(self) -> None:
        for held in ("_model", "_original", "_baseline_backward", "_fitting", "_exchange", "_earlier", "_held"):
            vars(self).pop(held, None)
        torch.compiler.reset()
        gc.collect()
        self._bench.close_shared()

    def load_kernel(self, kernel: Kernel, prebuilt: Path) -> None:
        sandbox.limit_writes([Path.cwd()])  # the shared buffer is open, so /dev/shm can close
        self._memory_bytes = self._bench.limit_memory()
        self._candidate = Candidate(kernel)
        with self._running():
            self._candidate.load(loading.load_task(self._task, self._task.shapes[0], self._bench.device), prebuilt)

    def take_case(self, case: Case) -> list[str]:
        """Builds the module. Gives the weights that must not be randomised."""
        device = self._bench.device
        self._case, self._exchange, self._earlier = case, Exchange(case.facts, self._window, device), EarlierResults()
        with self._running():
            module = loading.load_task(self._task, case.shape, device)
            own_class = self._candidate.model_class(module) if self._candidate else module.Model
            build, self._original = (
                functools.partial(loading.construct, found, module, self._task, device)
                for found in (own_class, module.Model)
            )
            self._fitting = Fitting(build, self._original, case.facts)
            self._bench.synchronize()
        return self._fitting.kept

    def take_weights(self, baseline: str | None) -> Weights:
        with self._running():
            model, matched = self._fitting.fit(self._exchange.state)
            self._model, self._baseline_backward = model, None
            self._renamed |= {(name, path) for name, path in self._fitting.pairs.items() if name != path}
            if baseline in COMPILE_OPTIONS:
                torch.compiler.reset()
                self._model = torch.compile(self._model, dynamic=False, options=COMPILE_OPTIONS[baseline])
            if wanted := self._case.facts.backward:
                self._turn_to_backward(model, wanted)
            self._bench.synchronize()
        return matched

    def renamed_weights(self) -> list[tuple[str, str]]:
        return sorted(self._renamed)

    def checked_call(self, layout: Layout | None = None, required: bool = True) -> bool:
        """Gives whether a scalar came as a tensor of one element. Only a `required` call must launch a kernel."""
        stream = self._bench.on_another_stream() if layout == "other_stream" else contextlib.nullcontext()
        with self._running(), stream, self._laid_out(layout) as inputs:
            with Fences(self._bench.device, self._memory_bytes // 4) as fences:
                returned = self._call(inputs, required)
            self._bench.synchronize()
            launches_succeed(self._bench.failed_launch())
            fences.stays_inside_its_tensors()
            self._bench.spare_memory()
            return self._hand_over(returned, inputs)

    def plain_call(self) -> None:
        with self._running():
            returned = self._call(self._exchange.inputs, True)
            self._bench.synchronize()
            self._hand_over(returned, self._exchange.inputs)

    def launch_facts(self) -> list[LaunchFacts]:
        """Of one more call, whose result is not looked at. The largest grids come first."""
        noted = self._counter.noted = list[Launch]()
        self.queue(1)
        self.drain()
        self._counter.noted = None
        alike = defaultdict(list)
        for launch in sorted(noted, key=lambda launch: -math.prod(launch.grid)):
            alike[launch.kernel, launch.grid, launch.block].append(launch)
        found = (self._bench.launch_facts(same[0], len(same)) for same in list(alike.values())[:MAX_DESCRIBED_LAUNCHES])
        return [facts for facts in found if facts]

    def is_healthy(self) -> bool:
        """False after a fault on the GPU, from which a process does not recover."""
        with contextlib.suppress(RuntimeError):
            self._bench.synchronize()
            self._bench.failed_launch()
            return True
        return False

    def queue(self, calls: int) -> None:
        with self._running():
            self._run_the_baselines_forward()
            model, inputs = self._model, self._exchange.inputs
            began = time.perf_counter()
            for _ in range(calls):
                model(*inputs)
            self._stopwatch.expect((time.perf_counter() - began) / calls)

    def drain(self) -> None:
        with self._running():
            self._bench.synchronize()

    def start_samples(self) -> None:
        self._stopwatch.start()

    def timed_call(self) -> None:
        inputs = self._exchange.inputs
        with self._running():
            self._run_the_baselines_forward()
            self._hand_over(self._stopwatch.time(lambda: self._call(inputs, True)), inputs)

    def finish_samples(self) -> list[Sample]:
        with self._running():
            return self._stopwatch.finish(self.symbols())

    def symbols(self) -> list[str]:
        return sorted(self._counter.symbols() | self._candidate.symbols) if self._candidate else []

    def _turn_to_backward(self, model: torch.nn.Module, wanted: Gradients) -> None:
        if not self._candidate:
            # Or a compiled backward could not run twice on one forward, as the wall clock needs.
            functorch_config.donated_buffer = False
            self._baseline_backward = backward.Autograd(model, wanted, run=self._model)
        elif self._candidate.kernel.backward:
            self._model = backward.own_backward(model, self._candidate.kernel, wanted, self._fitting.pairs)
        else:
            (original := self._original()).load_state_dict(self._exchange.state)
            self._model = backward.Autograd(original, wanted)

    def _run_the_baselines_forward(self) -> None:
        """Untimed, so that a baseline's backward has all that its forward saves."""
        if self._baseline_backward:
            call = self._baseline_backward.after_forward(self._exchange.inputs, retain_graph=True)
            self._model = lambda *_: call()

    def _send_launches_to(self, backend: Backend) -> None:
        self._counter = _Counting(backend)
        replace_backend(self._counter)

    def _call(self, inputs: list[Any], required: bool) -> object:
        before = self._counter.launches
        returned = self._model(*inputs)
        kernel, shape = self._candidate and self._candidate.kernel, self._case.shape
        if required and kernel and kernel.form == "native" and kernel.works_at(shape):  # the trace shows other forms'
            launches_a_kernel(self._counter.launches - before, shape.backward)
        return returned

    def _hand_over(self, returned: object, inputs: list[Any]) -> bool:
        is_native = not self._candidate or self._candidate.kernel.form == "native"
        outputs = self._held = loading.outputs_match_the_task(returned, self._case.facts, not is_native)
        if any(output.device != self._bench.device for output in outputs):
            raise Refusal("incorrect", "It returned a tensor that is not on the GPU.")
        if self._candidate:
            tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
            self._earlier.are_left_alone(outputs, tensors)
        pairs = list(zip(self._exchange.outputs, outputs, strict=True))
        for shared, output in pairs:
            shared.copy_(output.reshape(shared.shape))
        self._bench.synchronize()
        return any(shared.shape != output.shape for shared, output in pairs)

    @contextlib.contextmanager
    def _laid_out(self, layout: Layout | None) -> Iterator[list[Any]]:
        given = self._exchange.inputs
        if layout is None:
            yield given
            return
        places = [place for place, value in enumerate(given) if isinstance(value, torch.Tensor)]
        copies = {place: empty_in(layout, given[place]) for place in places}
        self._bench.synchronize()
        if layout in ("late", "other_stream"):
            self._stopwatch.hold(LATE_SECONDS)
        for place in places:
            copies[place].copy_(given[place])
            given[place].zero_()  # so that an address kept from before is no use
        yield [copies.get(place, value) for place, value in enumerate(given)]
        for place in places:
            given[place].copy_(copies[place])  # for the referee to see if they changed
        self._bench.synchronize()

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        """A build that failed explains more than whatever follows from it."""
        try:
            with blame("crashed"):
                yield
        except Refusal:
            if self._candidate and self._candidate.failed_build:
                raise self._candidate.failed_build from None
            raise
