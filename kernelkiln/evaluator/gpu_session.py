"""Manages the workers of one GPU for the caller: the referee, the task that it has loaded, and candidate workers."""

import contextlib
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from kernelkiln.errors import SetupError
from kernelkiln.evaluator.confinement.sandbox import SHARED_MEMORY
from kernelkiln.evaluator.correctness.rules import at_shape
from kernelkiln.evaluator.faults import Fault
from kernelkiln.evaluator.gpu import memory
from kernelkiln.evaluator.interfaces import CandidateApi, HardwareFactory, RefereeApi, new_candidate_worker, new_referee
from kernelkiln.evaluator.pytorch_baselines import BASELINES
from kernelkiln.evaluator.timing.timing_plan import TimingPlan
from kernelkiln.evaluator.workers.calls import RemoteCall, import_name, proxy
from kernelkiln.evaluator.workers.client import HARNESS_SECONDS, ForkServer, Worker, WorkerFailed, modules_of
from kernelkiln.evaluator.workers.untrusted import BuildExtension, UntrustedWorker
from kernelkiln.records import Case, Environment, Kernel, Task, TaskFacts, Weights

Candidate = TypeVar("Candidate", bound=CandidateApi, covariant=True)

# The time limit on one of a task's own baselines. A library may compile its kernels at first use.
TASKS_BASELINE_SECONDS = 900


@dataclass
class CandidateHandle(Generic[Candidate]):
    """The caller's handle to a candidate worker, with the kernel or the baseline that it runs."""

    worker: UntrustedWorker[Candidate]
    baseline: str | None = None
    weights: Weights = "by_name"
    at_fault: bool = False
    kernel: Kernel | None = None

    def __post_init__(self) -> None:
        self.api: Candidate = proxy(self.worker.factory, self._send)

    @property
    def is_tasks_baseline(self) -> bool:
        return self.baseline is not None and self.baseline not in BASELINES

    def load(self, kernel: Kernel, prebuilt: Path) -> None:
        self.kernel = kernel
        self.api.load_kernel(kernel=kernel, prebuilt=prebuilt)

    def _send(self, call: RemoteCall) -> Any:
        with self.recording_fault():
            return self.worker.send(call)

    def is_healthy(self) -> bool:
        with contextlib.suppress(Fault):
            return not self.worker.ended and self.api.is_healthy()
        return False

    @contextlib.contextmanager
    def recording_fault(self) -> Iterator[None]:
        """Marks this candidate if a Fault is raised inside, so that one of several interleaved can be blamed."""
        try:
            yield
        except Fault as fault:
            self.at_fault = fault.status != "bad_task"
            raise


AnyCandidate = CandidateHandle[CandidateApi]


class GpuSession:
    """Starts the referee and the baselines' worker on demand, and replaces either after it fails."""

    def __init__(
        self, server: ForkServer, hardware: HardwareFactory, referee: Callable[[], RefereeApi] = new_referee
    ) -> None:
        self._server, self._hardware, self._new_referee = server, import_name(hardware), referee
        self.referee = proxy(referee, self._send_to_referee)
        self.faults: list[Fault] = []
        """The faults that the current job turned into verdicts or notes. The evaluator checks who caused them."""
        self._referee: Worker[RefereeApi] | None = None
        self._baselines: Worker[CandidateApi] | None = None
        self._candidates: list[Worker[Any]] = []
        self._task: tuple[Task, TaskFacts] | None = None
        self._buffer_name: str | None = None
        self._task_digest = ""
        self._timing_plans: dict[tuple[str, str], TimingPlan] = {}
        self._imports_of: Task | None = None
        """The task whose imports the referee and the baselines' worker can read."""
        self.copy_gb_per_s = functools.cache(lambda: self.referee.copy_gb_per_s())
        self.tflop_per_s = functools.cache(lambda kind: self.referee.tflop_per_s(kind))

    @functools.cached_property
    def environment(self) -> Environment | None:
        """The GPU and its software, or None. The worker runs no task code, so it may cache the timer's kernels."""
        with self._server.start(self._new_referee) as worker:
            worker.api.open(hardware=self._hardware)
            return worker.api.environment()

    def _send_to_referee(self, call: RemoteCall) -> Any:
        """Calls the referee. A fault in the task's code may corrupt its process, so the next call gets a new one."""
        if self._referee is None:
            self._referee, self._buffer_name = self._server.start_for_task(self._new_referee, self._imports_of), None
            self._referee.api.open(hardware=self._hardware)
        try:
            return self._referee.send(call)
        except BaseException as error:
            if not isinstance(error, Fault) or error.status == "bad_task":
                self._referee.close()
                self._referee = self._buffer_name = None
            if isinstance(error, WorkerFailed) and error.code == "task_out_of_memory":
                self._blame_task_size()
            raise

    def allow_imports(self, task: Task) -> None:
        """Ends the workers if this task imports other modules, since what a worker can read is fixed at its start."""
        if modules_of(task) != modules_of(self._imports_of):
            self._close_trusted_workers()
        self._imports_of = task

    def load_task_state(self, task: Task, facts: TaskFacts) -> None:
        self.allow_imports(task)
        if self._buffer_name is None or self._task != (task, facts):
            self._task, self._buffer_name = (task, facts), None
            self._task_digest = hashlib.sha256(repr(self._task).encode()).hexdigest()
            self._buffer_name = self.referee.load_task_state(task=task, facts=facts)

    def load_case(
        self, candidates: Sequence[AnyCandidate], case: Case, randomised: bool = True, seed: int | None = None
    ) -> None:
        """Builds the reference and each candidate at a shape, with the same weights: fresh unless `seed` repeats."""
        with at_shape(case.name):
            kept = [candidate.api.load_case(case=case) for candidate in candidates]
            unrandomised = list(itertools.chain(*kept) if randomised else case.facts.state)
            self.referee.load_case(case=case, kept=unrandomised, seed=seed)
            for candidate, names in zip(candidates, kept, strict=True):
                matched = candidate.api.load_weights()
                if candidate.weights != "same_seed" and (names or matched != "by_name"):
                    candidate.weights = "same_seed" if names else matched

    def timing_plan(self, case: Case) -> TimingPlan:
        """Returns what a timed shape's calls do. The first time, the referee loads that shape unless it has."""
        if (key := (self._task_digest, case.name)) not in self._timing_plans:
            assert self._task
            self.load_task_state(*self._task)
            with at_shape(case.name):
                self._timing_plans[key] = self.referee.make_timing_plan(case=case)
        return self._timing_plans[key]

    def forget_timing_plans(self) -> None:
        self._timing_plans = {}

    def stage_timed_inputs(self, case: Case) -> None:
        """Stages fresh values, with the lengths, indices and masks that all timed calls at this shape have."""
        self.referee.stage_timed_inputs(fixed=self.timing_plan(case).fixed)
        self.referee.wait_for_scrub()

    def floor_us(self, case: Case) -> float:
        """The least time that the case's memory traffic or arithmetic allows on this GPU."""
        work = self.timing_plan(case).work
        computing = work.flops / self.tflop_per_s(case.facts.precision) / 1e6 if work.flops else 0
        return max(work.bytes_moved / self.copy_gb_per_s() / 1e3, computing)

    def is_shared(self) -> bool:
        """Whether another program has a process on the GPU."""
        count = self.referee.count_processes() or 0
        return count > sum(not worker.ended for worker in (self._referee, self._baselines, *self._candidates) if worker)

    def memory_of_others(self) -> float:
        """Returns the share of the GPU's memory that other programs hold. It ends our workers, to leave theirs out."""
        self._close_trusted_workers()
        try:
            return 1 - self.referee.free_bytes() / self.referee.memory_bytes()
        except WorkerFailed as failure:
            if failure.code == "out_of_memory":
                return 1
            raise

    @contextlib.contextmanager
    def candidate(
        self, factory: Callable[[], Candidate], seconds: float, build_extension: BuildExtension | None = None
    ) -> Iterator[CandidateHandle[Candidate]]:
        """Starts a confined candidate worker that has the task and has yet to load its kernel."""
        assert self._task
        self.load_task_state(*self._task)
        assert self._referee
        buffers = [SHARED_MEMORY, self._referee.scratch]
        with self._server.start_confined(factory, self._task[0], writable_at_first=buffers) as worker:
            self._candidates.append(worker)
            try:
                self._attach(worker)
                self._send_task(worker)
                yield CandidateHandle(UntrustedWorker(worker, seconds, build_extension))
            finally:
                self._candidates.remove(worker)

    def baseline(self, name: str) -> contextlib.AbstractContextManager[AnyCandidate]:
        return self._pytorch_baseline(name) if name in BASELINES else self._tasks_baseline(name)

    @contextlib.contextmanager
    def _tasks_baseline(self, name: str) -> Iterator[AnyCandidate]:
        """Starts a worker that shares neither a process nor a compile cache with PyTorch's baselines."""
        assert self._task
        with self._server.start_for_task(new_candidate_worker, self._task[0]) as worker:
            self._candidates.append(worker)
            try:
                self._attach(worker)
                self._send_task(worker)
                worker.api.choose_baseline(name)
                yield CandidateHandle(UntrustedWorker(worker, TASKS_BASELINE_SECONDS), name)
            finally:
                self._candidates.remove(worker)

    @contextlib.contextmanager
    def _pytorch_baseline(self, name: str) -> Iterator[AnyCandidate]:
        """Lends the baselines' worker. One process serves them all until one fails, as torch.compile loads slowly."""
        if self._baselines is None or self._baselines.ended:
            task = self._imports_of
            self._baselines = self._server.start_for_task(new_candidate_worker, task, keeps_compiled_graphs=True)
            self._attach(self._baselines)
        worker = self._baselines
        try:
            self._send_task(worker)
            worker.api.choose_baseline(name)
            yield CandidateHandle(UntrustedWorker(worker, HARNESS_SECONDS), name)
        except BaseException:
            worker.close()
            raise
        try:
            worker.api.unload_task()
        except SetupError:
            worker.close()

    def _close_trusted_workers(self) -> None:
        for worker in (self._baselines, self._referee):
            if worker:
                worker.close()
        self._referee = self._buffer_name = None

    def _blame_task_size(self) -> None:
        """Refuses the task as too large, unless a kernel or another program may have taken the memory."""
        if self._task and not self._candidates and not self.is_shared():
            raise Fault("bad_task", memory.advice(*self._task, self.referee.memory_bytes()), "out_of_memory") from None

    def _attach(self, worker: Worker[Candidate]) -> None:
        worker.api.attach(self._hardware, self.environment.timer if self.environment else "none")

    def _send_task(self, worker: Worker[Candidate]) -> None:
        assert self._task
        self.load_task_state(*self._task)
        assert self._buffer_name
        worker.api.load_task_state(self._task[0], self._buffer_name)
