"""Prepares tasks for judging: scales and inspects them, runs their references, and measures their baselines."""

import contextlib
import functools
from collections.abc import Iterator

from kernelkiln.evaluator.building.build_queue import BuildQueue
from kernelkiln.evaluator.correctness.task_checks import CheckPlan, check_without_gpu, make_plan
from kernelkiln.evaluator.faults import Fault
from kernelkiln.evaluator.gpu import memory
from kernelkiln.evaluator.gpu.known_gpus import known_memory
from kernelkiln.evaluator.gpu_session import GpuSession
from kernelkiln.evaluator.inspection.narrowing import narrower_tasks
from kernelkiln.evaluator.interfaces import HardwareFactory, InspectorApi, new_inspector
from kernelkiln.evaluator.timing.baselines import load_baselines, measure_baselines, save_baselines
from kernelkiln.evaluator.timing.tasks_baselines import with_tasks_baselines
from kernelkiln.evaluator.workers.client import ForkServer
from kernelkiln.evaluator.workers.untrusted import UntrustedWorker
from kernelkiln.records import Baselines, Case, Environment, Gpu, Task, TaskFacts

INSPECTION_SECONDS = 300
# Ranges are inferred for a GPU of this much memory, if the one to build for is known only by its architecture.
ASSUMED_MEMORY_BYTES = 24 * 2**30


class TaskPreparer:
    """The half of `Evaluator` that deals with tasks. It caches each task's check plan and baselines."""

    def __init__(self, server: ForkServer, hardware: HardwareFactory, target_gpu: Gpu) -> None:
        self._server, self._session, self._target_gpu = server, GpuSession(server, hardware), target_gpu
        self._plans: dict[str, CheckPlan | Fault | None] = {}
        self._baselines: dict[str, Baselines] = {}

    @property
    def environment(self) -> Environment | None:
        """The GPU and the software that times depend on. None on a machine without a GPU."""
        return self._session.environment

    @property
    def gpu(self) -> Gpu:
        return self.environment.gpu if self.environment else self._target_gpu

    @functools.cached_property
    def builds(self) -> BuildQueue:
        """Evaluators of like GPUs may be made to share one queue."""
        return BuildQueue(self._server, self.gpu, has_gpu=self.environment is not None)

    @functools.cached_property
    def memory_bytes(self) -> int | None:
        """The memory of the GPU here, or else of the one that kernels are built for."""
        return self._session.referee.memory_bytes() if self.environment else known_memory(self._target_gpu)

    def too_large(self, task: Task, facts: TaskFacts) -> str | None:
        """Returns a warning if the task is not likely to fit in the GPU's memory."""
        return memory.too_large(task, facts, self.memory_bytes) if self.memory_bytes else None

    def scale(self, task: Task) -> Task:
        """Shrinks a task that asks for it. Raises Fault for one that does not run, or does not shrink."""
        if not task.scale or task.unscaled:
            return task
        with self._inspector(task) as inspector:
            return inspector.scale()

    def with_inferred_ranges(self, task: Task) -> Task:
        """Gives a task the ranges that it leaves out. Raises Fault for one that does not run."""
        if task.fixed_sizes or task.inferred or (task.ranges and task.float_ranges):
            return task
        with self._inspector(task) as inspector:
            return inspector.with_inferred_ranges(self.memory_bytes or ASSUMED_MEMORY_BYTES)

    def checked(self, task: Task, facts: TaskFacts) -> tuple[Task, TaskFacts]:
        """Does as `check`, but narrows inferred ranges in which the reference fails, and at worst drops them."""
        for narrower in narrower_tasks(task):
            with contextlib.suppress(Fault):
                self.check(task, facts)
                break
            task, facts = narrower, self.inspect(narrower)
        self.check(task, facts)
        return task, facts

    def inspect(self, task: Task, with_neighbours: bool = True) -> TaskFacts:
        """Finds a task's inputs, outputs and costs at each shape. Raises Fault for a task that does not run."""
        with self._inspector(task) as inspector:
            return inspector.inspect(with_neighbours)

    def check(self, task: Task, facts: TaskFacts) -> CheckPlan | None:
        """Runs the reference. Raises Fault for a task that cannot be judged. Without a GPU there is no plan."""
        if (key := repr((task, facts))) not in self._plans:
            try:
                if self.environment and self.memory_bytes:
                    memory.refuse_if_too_large(task, facts, self.memory_bytes)
                self._plans[key] = (make_plan if self.environment else check_without_gpu)(self._session, task, facts)
            except Fault as fault:
                self._plans[key] = fault.but(status="bad_task")
        if isinstance(found := self._plans[key], Fault):
            raise found
        return found

    def baselines(self, task: Task, facts: TaskFacts) -> Baselines:
        """Gives PyTorch's baselines and the task's own, on a GPU. Raises Fault for a task that cannot be judged."""
        assert self.environment
        self.check(task, facts)
        if (key := repr(task)) not in self._baselines:
            if not (found := load_baselines(self.builds.cache, task, self.environment)):
                self._session.load_task_state(task, facts)
                found = measure_baselines(self._session, task, facts, self.environment)
                save_baselines(self.builds.cache, task, found)
            self._baselines[key] = with_tasks_baselines(self._session, task, facts, found)
        return self._baselines[key]

    def forget_tasks(self) -> None:
        self._plans, self._baselines = {}, {}
        self._session.forget_timing_plans()

    @contextlib.contextmanager
    def _inspector(self, task: Task) -> Iterator[InspectorApi]:
        with self._server.start_for_task(new_inspector, task) as worker:
            try:
                inspector = UntrustedWorker(worker, INSPECTION_SECONDS).api
                inspector.open(task, self._target_gpu)
                yield inspector
            except Fault as fault:
                raise fault.but(status="bad_task") from None

    def _shrink(self, task: Task, case: Case, max_bytes: int, max_flops: int) -> Case:
        with self._inspector(task) as inspector:
            return inspector.shrink(case, max_bytes, max_flops)
