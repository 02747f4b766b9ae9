"""The worker that runs and times one kernel, or the PyTorch baselines, on the inputs that the referee stages.

Both take the same path, so that neither is timed on better terms.
"""

import contextlib
import functools
import math
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from kernelkiln.evaluator import loading
from kernelkiln.evaluator.backward import OwnBackward, PendingCall
from kernelkiln.evaluator.candidate_model import CandidateModel
from kernelkiln.evaluator.correctness.dependent_launches import EarlyStarts
from kernelkiln.evaluator.correctness.dropout import check_generator_advanced
from kernelkiln.evaluator.correctness.layouts import DELAYED, Layout, zeros_in_layout
from kernelkiln.evaluator.correctness.redzones import POISON, RedZones, poison
from kernelkiln.evaluator.correctness.results import SavedTensors, overlaps_any
from kernelkiln.evaluator.correctness.rules import check_kernel_launched, check_launches_succeeded
from kernelkiln.evaluator.correctness.weights import WeightMapper
from kernelkiln.evaluator.faults import Fault
from kernelkiln.evaluator.gpu.cuda_graphs import NotCapturable
from kernelkiln.evaluator.pytorch_baselines import BASELINES
from kernelkiln.numerics.trace import Sample, TamperedTrace
from kernelkiln.records import LaunchFacts
from kernelkiln.runtime.launch import Launch
from kernelkiln.runtime.replay import record
from kernelkiln.runtime.strides import clone_with_strides, copy_into, distinct

# Late inputs are held back for this long, which is longer than a checked call takes to queue.
LATE_SECONDS = 0.02
MAX_DESCRIBED_LAUNCHES = 4


class CandidateWorker(CandidateModel):
    """Makes the checked, captured and timed calls of a kernel or a baseline. It implements `CandidateApi`."""

    def checked_call(self, layout: Layout | None = None, required: bool = True, shared_byte: int = POISON) -> bool:
        """Makes one call with red zones. Returns whether a scalar came as a tensor of one element.

        Only a `required` call must launch a kernel. Shared memory is filled with `shared_byte` before each launch.
        """

        def fill(*_: object) -> None:
            # A fill could wait for the SM that holds the stream back, and hide a missing wait.
            if layout not in DELAYED:
                self._fill_shared_memory(shared_byte)

        stream = self._hardware.on_another_stream() if layout == "other_stream" else contextlib.nullcontext()
        with self._running():
            self._load_state()
        with self._running(), stream, self._inputs_in_layout(layout) as inputs:
            # Launches outside the runtime cannot be hooked, but mostly come straight after an output is allocated.
            after_allocation = None if self._sees_launches else fill
            redzones = RedZones(self._hardware.device, self._memory_bytes // 4, after_allocation)
            listener = self._early_starts(inputs, redzones) if layout == "early_start" else fill
            with redzones, self._counter.before_each_launch(listener):
                if not self._sees_launches:
                    fill()
                returned = self._call(inputs, required) if layout else self._call_between_others(inputs, required)
            self._hardware.synchronize()
            check_launches_succeeded(self._hardware.failed_launch())
            redzones.check_redzones()
            self._hardware.release_cached_memory()
            return self._return_outputs(returned, inputs)

    def plain_call(self) -> None:
        with self._running():
            self._load_state()
            returned = self._call(self._buffer.inputs, True)
            self._hardware.synchronize()
            self._return_outputs(returned, self._buffer.inputs)

    def capture(self) -> str | None:
        """Captures a call in a CUDA graph, or returns why that cannot be done."""
        graph = self._hardware.graph(self._counter.backend)
        with self._running(), self._counter.before_each_launch(graph.note_launch):
            self._load_state()
            keeper = self._keep(
                [name for name, tensor in self._case.facts.writes.items() if "float" not in tensor.dtype]
            )
            self._hardware.synchronize()
            try:
                self._captured = graph, graph.capture(lambda: self._call(self._buffer.inputs, False), keeper.restore)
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
        """Describes the launches of one more call, whose result is not checked. The largest grids come first."""
        launches = list[Launch]()
        with self._running():
            self._load_state()
            pending = self._pending(self._buffer.inputs)
            with self._counter.before_each_launch(launches.append):
                pending.run()
        self.wait_for_gpu()
        alike = defaultdict(list)
        for launch in sorted(launches, key=lambda launch: -math.prod(launch.grid)):
            alike[launch.kernel, launch.grid, launch.block].append(launch)
        largest = list(alike.values())[:MAX_DESCRIBED_LAUNCHES]
        return tuple(facts for same in largest if (facts := self._hardware.launch_facts(same[0], len(same))))

    def has_dependent_launches(self) -> bool:
        return self._counter.saw_dependent

    def is_healthy(self) -> bool:
        """False after a fault on the GPU, from which a process does not recover."""
        with contextlib.suppress(RuntimeError):
            self._hardware.synchronize()
            self._hardware.failed_launch()
            return True
        return False

    def kept_bytes(self) -> int:
        """Replaces the module by a new one, and calls it. Returns the memory that it then keeps beside its weights."""
        with self._running():
            if self._baseline in BASELINES:
                if self._case.facts.backward:
                    self._model = self._baseline_call(self._module, repeats_backward=False)
                self._unchecked_call()
                return 0
            del self._module, self._model, self._weight_mapper
            with self._hardware.watch_memory() as weights:
                original = self._original()
            del original
            with self._hardware.watch_memory() as own:
                build = self._constructor(self._reloaded_class())
                self._fit(WeightMapper(build, self._original, self._case.facts), repeats_backward=False)
                self._unchecked_call()
            return max(0, own.kept_bytes - weights.kept_bytes)

    def call_bytes(self) -> int:
        """Returns the most memory that one more call allocates. A backward pass counts with its forward pass."""
        facts, inputs, outputs = self._case.facts, self._buffer.inputs, list[object]()
        with self._running():
            self._load_state()
            with self._hardware.watch_memory() as call, contextlib.ExitStack() as stack:
                if isinstance(self._model, OwnBackward):  # in training, the forward's outputs are alive meanwhile
                    stack.enter_context(self._module.register_forward_hook(lambda *given: outputs.append(given[-1])))
                pending = self._pending(inputs)
                if facts.backward and isinstance(self._model, OwnBackward) and pending.saved is None:
                    loading.flat_forward(self._module, facts, self._hardware.device)(
                        *inputs[: len(facts.backward.inputs)]
                    )
                pending.run()
            return call.peak_bytes

    def prepare_queue(self, restored: tuple[str, ...] | None) -> None:
        """Does all that the wall clock must not count.

        After each call, `queue` will put back the `restored` tensors. None stands for all that a call writes.
        """
        with self._running():
            self._queued = None
            self._load_state()
            run = self._pending(self._buffer.inputs).run
            self._queued = run, self._keep(self._case.facts.writes if restored is None else restored)
            self._hardware.synchronize()

    def replay_queued(self) -> bool:
        """Has `queue` replay the call's launches as an export would, without the launcher. False if it cannot."""
        assert self._queued
        run, keeper = self._queued

        def without_result() -> None:
            run()

        if not (self._loaded and self._sees_launches and (replay := record(without_result, (), self._hardware.device))):
            return False
        self._queued = replay, keeper
        return True

    def queue(self, calls: int) -> None:
        assert self._queued
        run, keeper = self._queued
        with self._running():
            began = time.perf_counter()
            for _ in range(calls):
                run()
                keeper.restore()
            self._timer.expect((time.perf_counter() - began) / max(calls, 1))

    def wait_for_gpu(self) -> None:
        with self._running():
            self._hardware.synchronize()

    def start_samples(self) -> None:
        self._queued = None
        self._timer.start()

    def timed_call(self, restores: bool = False) -> None:
        """Times one call. With `restores` it puts back what that wrote, for a next call on the same inputs."""
        inputs = self._buffer.inputs
        with self._running():
            self._load_state()
            keeper = self._keep(self._case.facts.writes if restores else ())
            begin = functools.partial(self._pending, inputs)
            pending = self._timer.untimed(begin) if self._runs_forward_first else begin()
            self._return_outputs(self._timer.time(lambda: self._finish(pending, True)), inputs)
            keeper.restore()

    def finish_samples(self) -> list[Sample]:
        with self._running():
            try:
                return self._timer.finish(self.symbols())
            except TamperedTrace as error:
                raise Fault("rejected", str(error)) from None

    def symbols(self) -> list[str]:
        return sorted(self._counter.symbols() | self._loaded.symbols) if self._loaded else []

    def _early_starts(self, inputs: list[Any], redzones: RedZones) -> EarlyStarts:
        written = list(self._written(inputs).values())
        read = [x for x in inputs if isinstance(x, torch.Tensor) and not any(x is other for other in written)]
        return EarlyStarts(read, lambda: (*written, *redzones.tensors()), self._hardware.write_late)

    def _call(self, inputs: list[Any], required: bool) -> object:
        return self._finish(self._pending(inputs), required)

    def _unchecked_call(self) -> None:
        self._load_state()
        self._call(self._buffer.inputs, False)
        self._hardware.synchronize()

    def _call_between_others(self, inputs: list[Any], required: bool) -> object:
        """Makes a call, and checks that what it leaves for later survives: the generator's state and saved tensors."""
        pending = self._pending(inputs)
        if pending.saved is None:
            returned = self._finish(pending, required)
        else:
            saved = SavedTensors(pending.saved)
            with self._after_another_forward(inputs):
                saved.check_unchanged("A later call of forward")
                returned = self._finish(pending, required)
                saved.check_unchanged("backward")
        if self._buffer.generator_seed is not None and not self._case.shape.backward:
            check_generator_advanced(int(self._buffer.generator_seed), self._hardware.device)
        return returned

    @contextlib.contextmanager
    def _after_another_forward(self, inputs: list[Any]) -> Iterator[None]:
        """Runs forward again, as a model does that uses one module twice, and at the end puts the state back.

        It takes this shape's first inputs, since changing these might keep their signs, or break their indices.
        """
        state = [(tensor, tensor.clone()) for tensor in self._updated_state()]
        if self._first_inputs is None:
            self._first_inputs = [clone_with_strides(x) if isinstance(x, torch.Tensor) else x for x in inputs]
        self._pending(self._first_inputs)
        yield
        for tensor, before in state:
            tensor.copy_(before)

    def _finish(self, pending: PendingCall, required: bool) -> object:
        before = self._counter.launches
        returned = pending.run()
        shape = self._case.shape
        if required and self._loaded and self._sees_launches and self._loaded.kernel.works_at(shape):
            check_kernel_launched(self._counter.launches - before, shape.backward)
        return returned

    @property
    def _sees_launches(self) -> bool:
        return not self._loaded or self._loaded.launches_through_runtime

    def _fill_shared_memory(self, byte: int) -> None:
        self._hardware.fill_shared_memory(byte)

    @contextlib.contextmanager
    def _inputs_in_layout(self, layout: Layout | None) -> Iterator[list[Any]]:
        given = self._buffer.inputs
        if layout is None:
            yield given
            return
        places = [place for place, value in enumerate(given) if isinstance(value, torch.Tensor)]
        copies = {place: zeros_in_layout(layout, given[place]) for place in places}
        self._hardware.synchronize()
        if layout in DELAYED:
            self._timer.hold(LATE_SECONDS)
        for place in places:
            copy_into(copies[place], given[place])
            distinct(given[place]).zero_()  # so that an address kept from before is no use
        yield [copies.get(place, value) for place, value in enumerate(given)]
        for place in places:
            copy_into(given[place], copies[place])  # for the referee to see if they changed
        self._hardware.synchronize()
