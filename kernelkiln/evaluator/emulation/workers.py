"""The referee and the contestant, on the CPU."""

import contextlib
import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from kernelkiln.evaluator import loading
from kernelkiln.evaluator.building import fake_cuda
from kernelkiln.evaluator.candidate_worker import CandidateWorker
from kernelkiln.evaluator.correctness.layouts import Layout
from kernelkiln.evaluator.correctness.redzones import POISON
from kernelkiln.evaluator.emulation.backend import OUT_OF_WORK, EmulatedBackend, Stopped
from kernelkiln.evaluator.emulation.findings import EmulationOutcome, Finding
from kernelkiln.evaluator.emulation.graph import HostGraph
from kernelkiln.evaluator.faults import Fault
from kernelkiln.evaluator.gpu.shared_buffer import BufferSlicer
from kernelkiln.evaluator.referee import Referee
from kernelkiln.records import Case, Gpu, Kernel, Weights
from kernelkiln.runtime import DeviceFacts

MEMORY_BYTES = 2**32
# A call starts only with the steps for this many like the last, which leaves some for the one in reverse order.
SAFETY = 2


class HostHardware:
    """What of GpuBench it takes to check results. Nothing is timed, and nothing runs behind the caller's back."""

    device = fake_cuda.CPU
    backend: Any = None
    graph = HostGraph

    def __init__(self) -> None:
        torch.set_num_threads(1)  # the tensors are small, and idle threads spin

    def share(self, size: int) -> tuple[str, BufferSlicer]:
        """A file in the working folder, in place of the last one."""
        (file := Path("exchange").resolve()).unlink(missing_ok=True)
        with file.open("wb") as made:
            made.truncate(size)
        return str(file), self.open_shared(str(file))

    def open_shared(self, name: str) -> BufferSlicer:
        with Path(name).open("r+b") as file:
            memory = mmap.mmap(file.fileno(), 0)
        return lambda offset, size: torch.frombuffer(memory, dtype=torch.uint8, offset=offset, count=size)

    def timer(self, timer: str) -> Any:
        return self

    def limit_memory(self) -> int:
        return MEMORY_BYTES

    def on_another_stream(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def nothing(self, *_: object) -> None:
        pass

    environment = hold = synchronize = failed_launch = count_processes = nothing
    spare_memory = settle = close_shared = fill_shared_memory = nothing


class HostReferee(Referee):
    # A GPU rounds otherwise, fusing multiplies with adds for one. What is this near the limit is left to it.
    slack = 2

    def open(self, hardware: str) -> None:
        super().open(hardware)
        fake_cuda.CudaRedirect(fake_cuda.CPU).hold()


class EmulatedCandidateWorker(CandidateWorker):
    _backend: EmulatedBackend
    _finding: Finding | None = None
    _calls = _steps_a_call = 0
    _was_cut_short = False

    def emulate(self, gpu: Gpu) -> None:
        fake_cuda.answer_for(gpu)
        self._backend = EmulatedBackend(DeviceFacts(**gpu.model_dump()))
        self._send_launches_to(self._backend)

    def begin(self, harsh: bool, steps: int) -> None:
        self._backend.harsh, self._backend.steps, self._backend.doubts = harsh, steps, []
        self._finding, self._calls, self._steps_a_call = None, 0, 0

    def outcome(self) -> EmulationOutcome:
        """Since `begin`."""
        backend = self._backend
        return EmulationOutcome(
            finding=self._finding, doubts=backend.doubts[:1], calls=self._calls, steps=backend.steps
        )

    def load_kernel(self, kernel: Kernel, prebuilt: Path) -> None:
        with self._as_on_a_gpu():
            super().load_kernel(kernel, prebuilt)

    def take_case(self, case: Case) -> list[str]:
        self._backend.addressed.clear()
        with self._as_on_a_gpu():
            if self._was_cut_short and self._loaded:  # a counter or scratch space that it keeps is now wrong
                self._was_cut_short = False
                self._backend.reload()
                with self._running():
                    self._loaded.load(loading.load_task(self._task, case.shape, fake_cuda.CPU))
            return super().take_case(case)

    def take_weights(self, baseline: str | None) -> Weights:
        with self._as_on_a_gpu():
            return super().take_weights(baseline)

    def checked_call(self, layout: Layout | None = None, required: bool = True, shared_byte: int = POISON) -> bool:
        with self._within_budget():
            return super().checked_call(layout, required, shared_byte)

    def capture(self) -> str | None:
        with self._within_budget(calls=2):
            obstacle = super().capture()
        self._was_cut_short = obstacle is not None
        return obstacle

    def replay(self) -> None:
        with self._within_budget(), self._stopping():
            super().replay()

    @contextlib.contextmanager
    def _within_budget(self, calls: int = 1) -> Iterator[None]:
        if (before := self._backend.steps) < SAFETY * calls * self._steps_a_call:
            self._finding = OUT_OF_WORK
            raise Fault("timeout", OUT_OF_WORK.words)
        self._was_cut_short = True
        yield
        self._was_cut_short, self._calls = False, self._calls + calls
        self._steps_a_call = (before - self._backend.steps) // calls

    def _fill_shared_memory(self, byte: int) -> None:
        self._backend.shared_byte = byte

    def _call(self, inputs: list[Any], required: bool) -> object:
        with self._as_on_a_gpu():
            return super()._call(inputs, required)

    @contextlib.contextmanager
    def _as_on_a_gpu(self) -> Iterator[None]:
        def note(tensor: torch.Tensor) -> None:
            self._backend.addressed[tensor.untyped_storage().data_ptr()] = tensor

        with self._stopping(), fake_cuda.FakeCudaTensors(fake_cuda.CPU, note):
            yield

    @contextlib.contextmanager
    def _stopping(self) -> Iterator[None]:
        try:
            yield
        except Stopped as stopped:
            self._finding = self._finding or stopped.finding
            raise Fault("crashed", stopped.finding.words) from None
