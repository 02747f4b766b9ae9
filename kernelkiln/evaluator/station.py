"""One GPU as the caller sees it: the referee, the task that it holds, and the contestants that come before it."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelkiln.errors import SetupError
from kernelkiln.evaluator import memory
from kernelkiln.evaluator.confinement.sandbox import SHARED_MEMORY
from kernelkiln.evaluator.correctness.distributions import Variation
from kernelkiln.evaluator.correctness.rules import at_shape
from kernelkiln.evaluator.faults import NO_MEMORY, Refusal
from kernelkiln.evaluator.workers.client import HARNESS_SECONDS, ForkServer, Worker, WorkerFailed, modules_of
from kernelkiln.evaluator.workers.suspect import Service, Suspect
from kernelkiln.records import Case, Environment, Kernel, Task, TaskFacts, Weights

REFEREE = "kernelkiln.evaluator.referee:Referee"
CONTESTANT = "kernelkiln.evaluator.contestant:Contestant"


@dataclass
class Entrant:
    """A contestant's process, with a kernel or a baseline in it."""

    suspect: Suspect
    baseline: str | None = None
    weights: Weights = "by_name"
    at_fault: bool = False
    kernel: Kernel | None = None

    def load(self, kernel: Kernel, prebuilt: Path) -> None:
        self.kernel = kernel
        self.call("load_kernel", kernel=kernel, prebuilt=prebuilt)

    def call(self, method: str, returns: Any = None, /, **arguments: object) -> Any:
        with self.to_blame():
            return self.suspect.call(method, returns, **arguments)

    def is_healthy(self) -> bool:
        with contextlib.suppress(Refusal):
            return not self.suspect.ended and self.call("is_healthy", bool)
        return False

    @contextlib.contextmanager
    def to_blame(self) -> Iterator[None]:
        """Where several take turns, this tells whose refusal it was."""
        try:
            yield
        except Refusal as refusal:
            self.at_fault = refusal.status != "bad_task"
            raise


class Station:
    def __init__(self, server: ForkServer, bench: str, referee: str = REFEREE, contestant: str = CONTESTANT) -> None:
        self._server, self._bench, self._referee_role, self._contestant_role = server, bench, referee, contestant
        self._referee: Worker | None = None
        self._baselines: Worker | None = None
        self._contestants: list[Worker] = []
        self._task: tuple[Task, TaskFacts] | None = None
        self._shared: str | None = None
        self._importer: Task | None = None
        """The task whose imports the referee and the baselines' worker can read."""
        self.copy_gb_per_s = functools.cache(lambda: float(self.ask("copy_gb_per_s", float)))
        self.tflop_per_s = functools.cache(lambda kind: float(self.ask("tflop_per_s", float, precision=kind)))

    @functools.cached_property
    def environment(self) -> Environment | None:
        """From a worker that gets no task, and so may leave the stopwatch's kernels in the cache for the others."""
        with self._server.start(self._referee_role) as worker:
            worker.call("open", bench=self._bench)
            found: Environment | None = worker.call("environment", Environment | None)
        return found

    def ask(self, method: str, returns: Any = None, /, **arguments: object) -> Any:
        """A fault in the task's own code stays with the referee's process, so the next call gets a new one."""
        if self._referee is None:
            self._referee, self._shared = self._server.start_for_task(self._referee_role, self._importer), None
            self._referee.call("open", bench=self._bench)
        try:
            return self._referee.call(method, returns, **arguments)
        except BaseException as error:
            if not isinstance(error, Refusal) or error.status == "bad_task":
                self._referee.close()
                self._referee = self._shared = None
            if isinstance(error, WorkerFailed) and self._task and str(error) == NO_MEMORY.format(self._task[0].name):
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
            self._shared = self.ask("take_task", str, task=task, facts=facts)

    def take_case(
        self, entrants: Sequence[Entrant], case: Case, randomised: bool = True, seed: int | None = None
    ) -> None:
        """Each gets the same weights, which are fresh unless `seed` repeats."""
        with at_shape(case.name):
            kept = [entrant.call("take_case", list[str], case=case) for entrant in entrants]
            spared = list(itertools.chain(*kept) if randomised else case.facts.state)
            self.ask("take_case", case=case, kept=spared, seed=seed)
            for entrant, names in zip(entrants, kept, strict=True):
                matched = entrant.call("take_weights", Weights, baseline=entrant.baseline)
                if entrant.weights != "same_seed" and (names or matched != "by_name"):
                    entrant.weights = "same_seed" if names else matched

    def stage(self, variation: Variation, seed: int | None = None, carries_state: bool = False) -> None:
        self.ask("stage", variation=variation, seed=seed, carries_state=carries_state)

    def settle(self) -> None:
        """Between the referee's work and a timed call."""
        self.ask("settle")

    def rule(self) -> float | None:
        error: float | None = self.ask("rule", float | None)
        return error

    def floor_us(self, case: Case) -> float:
        facts = case.facts
        computing = facts.flops / self.tflop_per_s(facts.precision) / 1e6 if facts.flops else 0
        return max(facts.bytes_moved / self.copy_gb_per_s() / 1e3, computing)

    def is_shared(self) -> bool:
        """Whether a process that is not ours is on the GPU."""
        count = self.ask("count_processes", int | None) or 0
        return count > sum(
            not worker.ended for worker in (self._referee, self._baselines, *self._contestants) if worker
        )

    def memory_of_others(self) -> float:
        """The share of the GPU's memory that other programs hold. Our workers are ended, to leave theirs out."""
        self._end_own_workers()
        try:
            return float(1 - self.ask("free_bytes", int) / self.ask("memory_bytes", int))
        except WorkerFailed as failure:
            if memory.ran_out(str(failure)):
                return 1
            raise

    @contextlib.contextmanager
    def contestant(self, seconds: float, services: Mapping[str, Service], role: str | None = None) -> Iterator[Entrant]:
        """A new, confined process that has yet to load its kernel."""
        assert self._task
        self.take_task(*self._task)
        assert self._referee
        role, buffers = role or self._contestant_role, [SHARED_MEMORY, self._referee.scratch]
        with self._server.start_confined(role, self._task[0], writable_at_first=buffers) as worker:
            self._contestants.append(worker)
            try:
                self._attach(worker)
                self._seat(worker)
                yield Entrant(Suspect(worker, seconds, services))
            finally:
                self._contestants.remove(worker)

    @contextlib.contextmanager
    def baseline(self, name: str) -> Iterator[Entrant]:
        """One process serves them all while none fails, since torch.compile takes long to load."""
        if self._baselines is None or self._baselines.ended:
            self._baselines = self._server.start_for_task(CONTESTANT, self._importer, keeps_compiled_graphs=True)
            self._attach(self._baselines)
        worker = self._baselines
        try:
            self._seat(worker)
            yield Entrant(Suspect(worker, HARNESS_SECONDS), name)
        except BaseException:
            worker.close()
            raise
        try:
            worker.call("leave_task")
        except SetupError:
            worker.close()

    def _end_own_workers(self) -> None:
        for worker in filter(None, (self._baselines, self._referee)):
            worker.close()
        self._referee = self._shared = None

    def _blame_its_size(self, task: Task, facts: TaskFacts) -> None:
        """Unless a kernel or another program may be what took the memory."""
        if not self._contestants and not self.is_shared():
            raise Refusal("bad_task", memory.advice(task, facts, self.ask("memory_bytes", int))) from None

    def _attach(self, worker: Worker) -> None:
        worker.call("attach", bench=self._bench, timer=self.environment.timer if self.environment else "none")

    def _seat(self, worker: Worker) -> None:
        assert self._task
        self.take_task(*self._task)
        worker.call("take_task", task=self._task[0], shared=self._shared)
