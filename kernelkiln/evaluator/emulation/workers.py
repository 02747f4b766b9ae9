"""The hardware, the referee and the candidate worker that run on the CPU under emulation."""

import contextlib
import dataclasses
import functools
import mmap
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from kernelkiln.evaluator import task_source
from kernelkiln.evaluator.backward import PendingCall
from kernelkiln.evaluator.building import fake_cuda
from kernelkiln.evaluator.building.fake_cuda import CPU, FakeCudaTensors
from kernelkiln.evaluator.candidate_worker import CandidateWorker
from kernelkiln.evaluator.correctness.layouts import Layout
from kernelkiln.evaluator.correctness.redzones import POISON, UNINITIALISED
from kernelkiln.evaluator.emulation.backend import OUT_OF_STEPS, EmulatedBackend, EmulatorStopped
from kernelkiln.evaluator.emulation.interface import EmulationOutcome, Finding
from kernelkiln.evaluator.faults import Fault
from kernelkiln.evaluator.gpu.cuda_graphs import NotCapturable
from kernelkiln.evaluator.gpu.shared_buffer import BufferSlicer
from kernelkiln.evaluator.referee import Referee
from kernelkiln.records import Case, Gpu, Kernel, Weights
from kernelkiln.runtime import DeviceFacts
from kernelkiln.runtime.launch import Backend, Launch
from kernelkiln.runtime.torch_compat import TorchDispatchMode, tree_leaves, tree_map_only

MEMORY_BYTES = 2**32
# A call starts only if steps are left for this many like the last, which saves some for the run in reverse order.
STEP_RESERVE = 2
# These methods wait for a GPU, and on the CPU they reach no operator, so a dispatch mode would miss them.
READ_VALUES = ("tolist", "numpy", "cpu", "__array__")


class HostGraph(TorchDispatchMode):
    """Emulates a CUDA graph: it repeats the launches and torch operations, without the launcher's Python.

    Unlike a GPU's, its capture also runs the call, which counts as one more replay.
    """

    def __init__(self, backend: Backend) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._backend, self._steps = backend, list[Callable[[], object]]()
        self._is_recording = self._has_launch = False

    def capture(self, call: Callable[[], object], reset: Callable[[], None]) -> object:
        call()
        reset()
        self._is_recording = True
        with self, _ForbidHostReads(), mock.patch.object(torch.cuda, "is_current_stream_capturing", return_value=True):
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
            # Record aliases, since the launcher may go on to change these tensors' shapes in place.
            recorded = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, result))
            self._steps.append(functools.partial(_repeat, func, *recorded))
        return result


class _ForbidHostReads(TorchFunctionMode):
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


class HostHardware:
    """The part of GpuHardware that checking results needs. Nothing is timed, and nothing is asynchronous."""

    device = fake_cuda.CPU
    backend: Any = None
    graph = HostGraph

    def __init__(self) -> None:
        torch.set_num_threads(1)  # the tensors are small, and idle threads spin

    def share(self, size: int) -> tuple[str, BufferSlicer]:
        """Makes the shared buffer as a file in the working folder, in place of the last one."""
        (file := Path("shared_buffer").resolve()).unlink(missing_ok=True)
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
    release_cached_memory = wait_for_scrub = close_shared = fill_shared_memory = nothing


class HostReferee(Referee):
    # A GPU rounds differently, as when it fuses multiplies with adds, so errors near the tolerance are left to it.
    slack = 2

    def open(self, hardware: str) -> None:
        super().open(hardware)
        fake_cuda.CudaRedirect(fake_cuda.CPU).hold()


class EmulatedCandidateWorker(CandidateWorker):
    _backend: EmulatedBackend
    _finding: Finding | None = None
    _calls = _steps_per_call = 0
    _was_interrupted = False

    def emulate(self, gpu: Gpu) -> None:
        fake_cuda.fake_device_queries(gpu)
        self._backend = EmulatedBackend(DeviceFacts(**gpu.model_dump()))
        self._send_launches_to(self._backend)

    def begin(self, reverse: bool, steps: int) -> None:
        self._backend.reverse, self._backend.steps, self._backend.warnings = reverse, steps, []
        self._finding, self._calls, self._steps_per_call = None, 0, 0

    def outcome(self) -> EmulationOutcome:
        """Reports what has happened since `begin`."""
        warnings, steps = self._backend.warnings[:1], self._backend.steps
        return EmulationOutcome(finding=self._finding, warnings=warnings, calls=self._calls, steps=steps)

    def load_kernel(self, kernel: Kernel, prebuilt: Path) -> None:
        with self._with_fake_cuda():
            super().load_kernel(kernel, prebuilt)

    def load_case(self, case: Case) -> list[str]:
        self._backend.addressed.clear()
        with self._with_fake_cuda():
            if self._was_interrupted and self._loaded:  # any counter or scratch space that it keeps is now wrong
                self._was_interrupted = False
                self._backend.reload()
                with self._running():
                    self._loaded.load(task_source.load_task(self._task, case.shape, fake_cuda.CPU))
            return super().load_case(case)

    def load_weights(self) -> Weights:
        with self._with_fake_cuda():
            return super().load_weights()

    def checked_call(self, layout: Layout | None = None, required: bool = True, shared_byte: int = POISON) -> bool:
        with self._within_budget():
            return super().checked_call(layout, required, shared_byte)

    def capture(self) -> str | None:
        with self._within_budget(calls=2):
            why = super().capture()
        self._was_interrupted = why is not None
        return why

    def replay(self) -> None:
        with self._within_budget(), self._recording_stops():
            super().replay()

    @contextlib.contextmanager
    def _within_budget(self, calls: int = 1) -> Iterator[None]:
        if (before := self._backend.steps) < STEP_RESERVE * calls * self._steps_per_call:
            self._finding = OUT_OF_STEPS
            raise Fault("timeout", OUT_OF_STEPS.text)
        self._was_interrupted = True
        yield
        self._was_interrupted, self._calls = False, self._calls + calls
        self._steps_per_call = (before - self._backend.steps) // calls

    def _fill_shared_memory(self, byte: int) -> None:
        self._backend.shared_byte = byte

    def _pending(self, inputs: list[Any]) -> PendingCall:
        with self._with_fake_cuda():
            return super()._pending(inputs)

    def _finish(self, pending: PendingCall, required: bool) -> object:
        with self._with_fake_cuda():
            return super()._finish(pending, required)

    @contextlib.contextmanager
    def _with_fake_cuda(self) -> Iterator[None]:
        def note(tensor: torch.Tensor) -> None:
            self._backend.addressed[tensor.untyped_storage().data_ptr()] = tensor

        with self._recording_stops(), fake_cuda.FakeCudaTensors(fake_cuda.CPU, note):
            yield

    @contextlib.contextmanager
    def _recording_stops(self) -> Iterator[None]:
        try:
            yield
        except EmulatorStopped as stopped:
            self._finding = self._finding or stopped.finding
            raise Fault("crashed", stopped.finding.text) from None
