"""One GPU as the caller sees it: the referee, the task that it holds, and the contestants that come before it."""

import contextlib
import functools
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
from kernelkiln.evaluator.workers.calls import RemoteCall, import_name, proxy
from kernelkiln.evaluator.workers.client import HARNESS_SECONDS, ForkServer, Worker, WorkerFailed, modules_of
from kernelkiln.evaluator.workers.untrusted import BuildExtension, UntrustedWorker
from kernelkiln.records import Case, Environment, Kernel, Task, TaskFacts, Weights

# A shortage of memory in these calls says nothing about the size of the task.
QUERIES = {query.__name__ for query in (RefereeApi.free_bytes, RefereeApi.memory_bytes, RefereeApi.count_processes)}

Candidate = TypeVar("Candidate", bound=CandidateApi, covariant=True)


@dataclass
class CandidateHandle(Generic[Candidate]):
    """A candidate worker, with the kernel or the baseline that it runs."""

    worker: UntrustedWorker[Candidate]
    baseline: str | None = None
    weights: Weights = "by_name"
    at_fault: bool = False
    kernel: Kernel | None = None

    def __post_init__(self) -> None:
        self.api: Candidate = proxy(self.worker.factory, self._send)

    def load(self, kernel: Kernel, prebuilt: Path) -> None:
        self.kernel = kernel
        self.api.load_kernel(kernel=kernel, prebuilt=prebuilt)

    def _send(self, call: RemoteCall) -> Any:
        with self.to_blame():
            return self.worker.send(call)

    def is_healthy(self) -> bool:
        with contextlib.suppress(Fault):
            return not self.worker.ended and self.api.is_healthy()
        return False

    @contextlib.contextmanager
    def to_blame(self) -> Iterator[None]:
        """Where several take turns, this tells whose refusal it was."""
        try:
            yield
        except Fault as fault:
            self.at_fault = fault.status != "bad_task"
            raise


AnyCandidate = CandidateHandle[CandidateApi]


class GpuSession:
    def __init__(
        self, server: ForkServer, hardware: HardwareFactory, referee: Callable[[], RefereeApi] = new_referee
    ) -> None:
        self._server, self._hardware, self._new_referee = server, import_name(hardware), referee
        self.referee = proxy(referee, self._send_to_referee)
        self.faults: list[Fault] = []
        """The faults that the current job has turned into verdicts or notes, for the check of who is to blame."""
        self._referee: Worker[RefereeApi] | None = None
        self._baselines: Worker[CandidateApi] | None = None
        self._candidates: list[Worker[Any]] = []
        self._task: tuple[Task, TaskFacts] | None = None
        self._shared: str | None = None
        self._importer: Task | None = None
        """The task whose imports the referee and the baselines' worker can read."""
        self.copy_gb_per_s = functools.cache(lambda: self.referee.copy_gb_per_s())
        self.tflop_per_s = functools.cache(lambda kind: self.referee.tflop_per_s(kind))

    @functools.cached_property
    def environment(self) -> Environment | None:
        """From a worker that gets no task, and so may leave the stopwatch's kernels in the cache for the others."""
        with self._server.start(self._new_referee) as worker:
            worker.api.open(hardware=self._hardware)
            return worker.api.environment()

    def _send_to_referee(self, call: RemoteCall) -> Any:
        """A fault in the task's own code stays with the referee's process, so the next call gets a new one."""
        if self._referee is None:
            self._referee, self._shared = self._server.start_for_task(self._new_referee, self._importer), None
            self._referee.api.open(hardware=self._hardware)
        try:
            return self._referee.send(call)
        except BaseException as error:
            if not isinstance(error, Fault) or error.status == "bad_task":
                self._referee.close()
                self._referee = self._shared = None
            if (
                isinstance(error, WorkerFailed)
                and self._task
                and error.code == "out_of_memory"
                and call.method not in QUERIES
            ):
                self._blame_its_size(*self._task)
            raise

    def allow_imports(self, task: Task) -> None:
        """What a worker can read is fixed when it starts, so a task that imports other modules gets new workers."""
        if modules_of(task) != modules_of(self._importer):
            self._end_own_workers()
        self._importer = task

    def take_task(self, task: Task, facts: TaskFacts) -> None:
        self.allow_imports(task)
        if self._shared is None or self._task != (task, facts):
            self._task, self._shared = (task, facts), None
            self._shared = self.referee.take_task(task=task, facts=facts)

    def take_case(
        self, candidates: Sequence[AnyCandidate], case: Case, randomised: bool = True, seed: int | None = None
    ) -> None:
        """Each gets the same weights, which are fresh unless `seed` repeats."""
        with at_shape(case.name):
            kept = [candidate.api.take_case(case=case) for candidate in candidates]
            spared = list(itertools.chain(*kept) if randomised else case.facts.state)
            self.referee.take_case(case=case, kept=spared, seed=seed)
            for candidate, names in zip(candidates, kept, strict=True):
                matched = candidate.api.take_weights(baseline=candidate.baseline)
                if candidate.weights != "same_seed" and (names or matched != "by_name"):
                    candidate.weights = "same_seed" if names else matched

    def floor_us(self, case: Case) -> float:
        facts = case.facts
        computing = facts.flops / self.tflop_per_s(facts.precision) / 1e6 if facts.flops else 0
        return max(facts.bytes_moved / self.copy_gb_per_s() / 1e3, computing)

    def is_shared(self) -> bool:
        """Whether a process that is not ours is on the GPU."""
        count = self.referee.count_processes() or 0
        return count > sum(not worker.ended for worker in (self._referee, self._baselines, *self._candidates) if worker)

    def memory_of_others(self) -> float:
        """The share of the GPU's memory that other programs hold. Our workers are ended, to leave theirs out."""
        self._end_own_workers()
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
        """A new, confined process that has yet to load its kernel."""
        assert self._task
        self.take_task(*self._task)
        assert self._referee
        buffers = [SHARED_MEMORY, self._referee.scratch]
        with self._server.start_confined(factory, self._task[0], writable_at_first=buffers) as worker:
            self._candidates.append(worker)
            try:
                self._attach(worker)
                self._seat(worker)
                yield CandidateHandle(UntrustedWorker(worker, seconds, build_extension))
            finally:
                self._candidates.remove(worker)

    @contextlib.contextmanager
    def baseline(self, name: str) -> Iterator[AnyCandidate]:
        """One process serves them all while none fails, since torch.compile takes long to load."""
        if self._baselines is None or self._baselines.ended:
            self._baselines = self._server.start_for_task(
                new_candidate_worker, self._importer, keeps_compiled_graphs=True
            )
            self._attach(self._baselines)
        worker = self._baselines
        try:
            self._seat(worker)
            yield CandidateHandle(UntrustedWorker(worker, HARNESS_SECONDS), name)
        except BaseException:
            worker.close()
            raise
        try:
            worker.api.leave_task()
        except SetupError:
            worker.close()

    def _end_own_workers(self) -> None:
        for worker in (self._baselines, self._referee):
            if worker:
                worker.close()
        self._referee = self._shared = None

    def _blame_its_size(self, task: Task, facts: TaskFacts) -> None:
        """Unless a kernel or another program may be what took the memory."""
        if not self._candidates and not self.is_shared():
            raise Fault("bad_task", memory.advice(task, facts, self.referee.memory_bytes()), "out_of_memory") from None

    def _attach(self, worker: Worker[Candidate]) -> None:
        worker.api.attach(self._hardware, self.environment.timer if self.environment else "none")

    def _seat(self, worker: Worker[Candidate]) -> None:
        assert self._task
        self.take_task(*self._task)
        assert self._shared
        worker.api.take_task(self._task[0], self._shared)
