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
from kernelkiln.evaluator.building.forms import LoadedKernel
from kernelkiln.evaluator.confinement import sandbox
from kernelkiln.evaluator.correctness.layouts import DELAYED, Layout, empty_in
from kernelkiln.evaluator.correctness.redzones import POISON, RedZones, poison
from kernelkiln.evaluator.correctness.results import EarlierResults, overlaps_any
from kernelkiln.evaluator.correctness.rules import launches_a_kernel, launches_succeed
from kernelkiln.evaluator.correctness.weights import WeightMapper
from kernelkiln.evaluator.faults import Fault, blame
from kernelkiln.evaluator.gpu import tf32_flags
from kernelkiln.evaluator.gpu.cuda_graphs import Graph, NotCapturable
from kernelkiln.evaluator.gpu.hardware import GpuHardware
from kernelkiln.evaluator.gpu.launch_counter import LaunchCounter
from kernelkiln.evaluator.gpu.shared_buffer import BufferSlicer, SharedBuffer
from kernelkiln.evaluator.timing.timer import Timer
from kernelkiln.numerics.trace import Sample, TamperedTrace
from kernelkiln.records import Case, Gradients, Kernel, LaunchFacts, Task, Weights
from kernelkiln.runtime.kernels import replace_backend
from kernelkiln.runtime.launch import Backend, Launch
from kernelkiln.runtime.module_tensors import holdings

COMPILE_OPTIONS: dict[str, dict[str, Any]] = {"compile": {}, "tuned": {"coordinate_descent_tuning": True}}
# Longer than a checked call takes to queue.
LATE_SECONDS = 0.02
MAX_DESCRIBED_LAUNCHES = 4


class CandidateWorker:
    _hardware: GpuHardware
    _window: BufferSlicer
    _timer: Timer
    _counter: LaunchCounter
    _memory_bytes: int
    _task: Task
    _case: Case
    _buffer: SharedBuffer
    _weight_mapper: WeightMapper
    _module: torch.nn.Module
    _model: Callable[..., Any]
    """The module, its compiled form or its backward pass."""
    _captured: tuple[Graph, object] | None = None
    _original: Callable[[], torch.nn.Module]
    _baseline_backward: backward.Autograd | None = None
    _earlier: EarlierResults
    _held: list[torch.Tensor]
    """The last result. A baseline keeps it too, so that its memory is used as a kernel's is."""
    _loaded: LoadedKernel | None = None

    def attach(self, hardware: str, timer_kind: str) -> None:
        """Starts CUDA and the stopwatch before any kernel code loads."""
        torch.set_grad_enabled(False)
        self._hardware = pkgutil.resolve_name(hardware)()
        self._timer = self._hardware.timer(timer_kind)
        self._send_launches_to(self._hardware.backend)
        self._renamed: set[tuple[str, str]] = set()

    def take_task(self, task: Task, shared: str) -> None:
        self._task, self._window = task, self._hardware.open_shared(shared)
        tf32_flags.reset_defaults()

    def leave_task(self) -> None:
        for held in (
            "_module",
            "_model",
            "_original",
            "_baseline_backward",
            "_fitting",
            "_exchange",
            "_earlier",
            "_held",
        ):
            vars(self).pop(held, None)
        torch.compiler.reset()
        gc.collect()
        self._hardware.close_shared()

    def load_kernel(self, kernel: Kernel, prebuilt: Path) -> None:
        assert sandbox.current
        sandbox.current.narrow()  # the shared buffer is open, so /dev/shm can close
        self._memory_bytes = self._hardware.limit_memory()
        self._loaded = LoadedKernel(kernel)
        with self._running():
            self._loaded.load(loading.load_task(self._task, self._task.shapes[0], self._hardware.device), prebuilt)

    def take_case(self, case: Case) -> list[str]:
        """Builds the module. Gives the weights that must not be randomised."""
        device, self._captured = self._hardware.device, None
        self._case, self._buffer, self._earlier = case, SharedBuffer(case.facts, self._window, device), EarlierResults()
        with self._running():
            module = loading.load_task(self._task, case.shape, device)
            own_class = self._loaded.model_class(module) if self._loaded else module.Model
            build, self._original = (
                functools.partial(loading.construct, found, module, self._task, device)
                for found in (own_class, module.Model)
            )
            self._weight_mapper = WeightMapper(build, self._original, case.facts)
            self._hardware.synchronize()
        return self._weight_mapper.kept

    def take_weights(self, baseline: str | None) -> Weights:
        with self._running():
            model, matched = self._weight_mapper.fit(self._buffer.state)
            self._module, self._model, self._baseline_backward = model, model, None
            if baseline:  # whose process has run other tasks
                tf32_flags.set_tf32(self._case.facts.tf32)
            self._renamed |= {(name, path) for name, path in self._weight_mapper.pairs.items() if name != path}
            if baseline in COMPILE_OPTIONS:
                torch.compiler.reset()
                self._model = torch.compile(self._model, dynamic=False, options=COMPILE_OPTIONS[baseline])
            if wanted := self._case.facts.backward:
                self._turn_to_backward(model, wanted)
            self._hardware.synchronize()
        return matched

    def renamed_weights(self) -> tuple[tuple[str, str], ...]:
        return tuple(sorted(self._renamed))

    def checked_call(self, layout: Layout | None = None, required: bool = True, shared_byte: int = POISON) -> bool:
        """Gives whether a scalar came as a tensor of one element. Only a `required` call must launch a kernel.

        Shared memory is filled with `shared_byte` before the kernel's launches.
        """

        def fill(*_: object) -> None:
            # A fill could wait for the SM that holds the stream back, and hide a missing wait.
            if layout not in DELAYED:
                self._fill_shared_memory(shared_byte)

        stream = self._hardware.on_another_stream() if layout == "other_stream" else contextlib.nullcontext()
        with self._running():
            self._load_state()
        with self._running(), stream, self._laid_out(layout) as inputs, self._counter.before_each_launch(fill):
            # Other forms launch out of sight, mostly straight after they make an output.
            with RedZones(
                self._hardware.device, self._memory_bytes // 4, None if self._is_native else fill
            ) as redzones:
                if not self._is_native:
                    fill()
                returned = self._call(inputs, required)
            self._hardware.synchronize()
            launches_succeed(self._hardware.failed_launch())
            redzones.stays_inside_its_tensors()
            self._hardware.spare_memory()
            return self._hand_over(returned, inputs)

    def plain_call(self) -> None:
        with self._running():
            self._load_state()
            returned = self._call(self._buffer.inputs, True)
            self._hardware.synchronize()
            self._hand_over(returned, self._buffer.inputs)

    def capture(self) -> str | None:
        """Captures a call in a CUDA graph, or gives why that cannot be done."""
        graph = self._hardware.graph(self._counter.backend)
        with self._running(), self._counter.before_each_launch(graph.note_launch):
            self._load_state()
            self._hardware.synchronize()
            try:
                self._captured = graph, graph.capture(lambda: self._call(self._buffer.inputs, False))
            except NotCapturable as obstacle:
                return str(obstacle)
        return None

    def replay(self) -> None:
        assert self._captured
        graph, returned = self._captured
        with self._running():
            self._load_state()
            outputs, given = self._outputs_of(returned), self._tensors_among(self._buffer.inputs)
            for output in outputs:
                if not overlaps_any(output, given) and 0 not in output.stride():
                    poison(output)
            graph.replay()
            self._hardware.synchronize()
            self._copy_out(outputs)

    def launch_facts(self) -> tuple[LaunchFacts, ...]:
        """Of one more call, whose result is not looked at. The largest grids come first."""
        noted = list[Launch]()
        with self._counter.before_each_launch(noted.append):
            self.queue(1)
        self.drain()
        alike = defaultdict(list)
        for launch in sorted(noted, key=lambda launch: -math.prod(launch.grid)):
            alike[launch.kernel, launch.grid, launch.block].append(launch)
        found = (
            self._hardware.launch_facts(same[0], len(same)) for same in list(alike.values())[:MAX_DESCRIBED_LAUNCHES]
        )
        return tuple(facts for facts in found if facts)

    def is_healthy(self) -> bool:
        """False after a fault on the GPU, from which a process does not recover."""
        with contextlib.suppress(RuntimeError):
            self._hardware.synchronize()
            self._hardware.failed_launch()
            return True
        return False

    def queue(self, calls: int) -> None:
        with self._running():
            self._load_state()
            self._run_the_baselines_forward()
            model, inputs = self._model, self._buffer.inputs
            began = time.perf_counter()
            for _ in range(calls):
                model(*inputs)
            self._timer.expect((time.perf_counter() - began) / max(calls, 1))

    def drain(self) -> None:
        with self._running():
            self._hardware.synchronize()

    def start_samples(self) -> None:
        self._timer.start()

    def timed_call(self) -> None:
        inputs = self._buffer.inputs
        with self._running():
            self._load_state()
            self._run_the_baselines_forward()
            self._hand_over(self._timer.time(lambda: self._call(inputs, True)), inputs)

    def finish_samples(self) -> list[Sample]:
        with self._running():
            try:
                return self._timer.finish(self.symbols())
            except TamperedTrace as error:
                raise Fault("rejected", str(error)) from None

    def symbols(self) -> list[str]:
        return sorted(self._counter.symbols() | self._loaded.symbols) if self._loaded else []

    def _turn_to_backward(self, model: torch.nn.Module, wanted: Gradients) -> None:
        if not self._loaded:
            # Or a compiled backward could not run twice on one forward, as the wall clock needs.
            functorch_config.donated_buffer = False
            self._baseline_backward = backward.Autograd(model, wanted, run=self._model)
        elif self._loaded.kernel.backward:
            self._model = backward.own_backward(model, self._loaded.kernel, wanted, self._weight_mapper.pairs)
        else:
            (original := self._original()).load_state_dict(self._buffer.state)
            self._model = backward.Autograd(original, wanted)

    def _run_the_baselines_forward(self) -> None:
        """Untimed, so that a baseline's backward has all that its forward saves."""
        if self._baseline_backward:
            call = self._baseline_backward.after_forward(self._buffer.inputs, retain_graph=True)
            self._model = lambda *_: call()

    def _send_launches_to(self, backend: Backend) -> None:
        self._counter = LaunchCounter(backend)
        replace_backend(self._counter)

    def _call(self, inputs: list[Any], required: bool) -> object:
        before = self._counter.launches
        returned = self._model(*inputs)
        kernel, shape = self._loaded and self._loaded.kernel, self._case.shape
        if required and kernel and kernel.form == "native" and kernel.works_at(shape):  # the trace shows other forms'
            launches_a_kernel(self._counter.launches - before, shape.backward)
        return returned

    @property
    def _is_native(self) -> bool:
        return not self._loaded or self._loaded.kernel.form == "native"

    def _fill_shared_memory(self, byte: int) -> None:
        self._hardware.fill_shared_memory(byte)

    def _updated_state(self) -> list[torch.Tensor]:
        """The module's counterparts of the tensors that the reference updates."""
        held, found = holdings(self._module) if self._buffer.updated_state else {}, []
        for name, wanted in self._case.facts.updated_state.items():
            tensor = held.get(self._weight_mapper.pairs.get(name, name))
            if tensor is None or tensor.numel() != math.prod(wanted.shape):
                raise Fault(
                    "incorrect", f"The reference updates self.{name}, a {wanted}, and ModelNew has no such tensor."
                )
            found.append(tensor)
        return found

    def _load_state(self) -> None:
        for name, tensor in zip(self._buffer.updated_state, self._updated_state(), strict=True):
            tensor.copy_(self._buffer.state[name].reshape(tensor.shape))

    def _tensors_among(self, inputs: list[Any]) -> list[torch.Tensor]:
        """With the updated state: all that an output may rightly be a view of."""
        return [*(value for value in inputs if isinstance(value, torch.Tensor)), *self._updated_state()]

    def _outputs_of(self, returned: object) -> list[torch.Tensor]:
        outputs = loading.outputs_match_the_task(returned, self._case.facts, not self._is_native)
        if any(output.device != self._hardware.device for output in outputs):
            raise Fault("incorrect", "It returned a tensor that is not on the GPU.")
        return outputs

    def _hand_over(self, returned: object, inputs: list[Any]) -> bool:
        outputs = self._held = self._outputs_of(returned)
        if self._loaded:
            self._earlier.are_left_alone(outputs, self._tensors_among(inputs))
        self._copy_out(outputs)
        return any(shared.shape != output.shape for shared, output in zip(self._buffer.outputs, outputs, strict=True))

    def _copy_out(self, outputs: list[torch.Tensor]) -> None:
        places = (*self._buffer.outputs, *self._buffer.updated_state.values())
        for shared, result in zip(places, (*outputs, *self._updated_state()), strict=True):
            shared.copy_(result.reshape(shared.shape))
        self._hardware.synchronize()

    @contextlib.contextmanager
    def _laid_out(self, layout: Layout | None) -> Iterator[list[Any]]:
        given = self._buffer.inputs
        if layout is None:
            yield given
            return
        places = [place for place, value in enumerate(given) if isinstance(value, torch.Tensor)]
        copies = {place: empty_in(layout, given[place]) for place in places}
        self._hardware.synchronize()
        if layout in DELAYED:
            self._timer.hold(LATE_SECONDS)
        for place in places:
            copies[place].copy_(given[place])
            given[place].zero_()  # so that an address kept from before is no use
        yield [copies.get(place, value) for place, value in enumerate(given)]
        for place in places:
            given[place].copy_(copies[place])  # for the referee to see if they changed
        self._hardware.synchronize()

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        """A build that failed explains more than whatever follows from it."""
        try:
            with blame("crashed"):
                yield
        except Fault:
            if self._loaded and self._loaded.failed_build:
                raise self._loaded.failed_build from None
            raise
