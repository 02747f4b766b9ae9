"""The worker that runs and times one kernel, or the PyTorch baselines, on the inputs that the referee stages.

Both take the same path, so that neither is timed on better terms.
"""

import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from kernelkiln.evaluator.candidate_model import CandidateModel
from kernelkiln.evaluator.correctness.layouts import DELAYED, Layout, zeros_in_layout
from kernelkiln.evaluator.correctness.redzones import POISON, RedZones, poison
from kernelkiln.evaluator.correctness.results import overlaps_any
from kernelkiln.evaluator.correctness.rules import check_kernel_launched, check_launches_succeeded
from kernelkiln.evaluator.faults import Fault
from kernelkiln.evaluator.gpu.cuda_graphs import NotCapturable
from kernelkiln.numerics.trace import Sample, TamperedTrace
from kernelkiln.records import LaunchFacts
from kernelkiln.runtime.launch import Launch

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
        with self._running(), stream, self._inputs_in_layout(layout) as inputs, self._counter.before_each_launch(fill):
            # Launches outside the runtime cannot be hooked, but mostly come straight after an output is allocated.
            after_allocation = None if self._sees_launches else fill
            with RedZones(self._hardware.device, self._memory_bytes // 4, after_allocation) as redzones:
                if not self._sees_launches:
                    fill()
                returned = self._call(inputs, required)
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
        """Describes the launches of one more call, whose result is not checked. The largest grids come first."""
        launches = list[Launch]()
        with self._counter.before_each_launch(launches.append):
            self.queue(1)
        self.wait_for_gpu()
        alike = defaultdict(list)
        for launch in sorted(launches, key=lambda launch: -math.prod(launch.grid)):
            alike[launch.kernel, launch.grid, launch.block].append(launch)
        largest = list(alike.values())[:MAX_DESCRIBED_LAUNCHES]
        return tuple(facts for same in largest if (facts := self._hardware.launch_facts(same[0], len(same))))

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

    def wait_for_gpu(self) -> None:
        with self._running():
            self._hardware.synchronize()

    def start_samples(self) -> None:
        self._timer.start()

    def timed_call(self) -> None:
        inputs = self._buffer.inputs
        with self._running():
            self._load_state()
            self._run_the_baselines_forward()
            self._return_outputs(self._timer.time(lambda: self._call(inputs, True)), inputs)

    def finish_samples(self) -> list[Sample]:
        with self._running():
            try:
                return self._timer.finish(self.symbols())
            except TamperedTrace as error:
                raise Fault("rejected", str(error)) from None

    def symbols(self) -> list[str]:
        return sorted(self._counter.symbols() | self._loaded.symbols) if self._loaded else []

    def _call(self, inputs: list[Any], required: bool) -> object:
        before = self._counter.launches
        returned = self._model(*inputs)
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
            copies[place].copy_(given[place])
            given[place].zero_()  # so that an address kept from before is no use
        yield [copies.get(place, value) for place, value in enumerate(given)]
        for place in places:
            given[place].copy_(copies[place])  # for the referee to see if they changed
        self._hardware.synchronize()
