"""The evaluator as its callers see it: inspect a task, measure its baselines, give a kernel's verdict."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Self

from kernelkiln.errors import SetupError
from kernelkiln.evaluator.faults import Refusal
from kernelkiln.evaluator.gpus import DEFAULT_GPU, known_gpu
from kernelkiln.evaluator.judge import Judge, Passed
from kernelkiln.evaluator.workers.client import ForkServer, Suspect, Worker
from kernelkiln.records import Baselines, Environment, Gpu, Kernel, ShapeResult, Task, TaskFacts, Verdict

BUILDER = "kernelkiln.evaluator.building.builder:Builder"
REFEREE = "kernelkiln.evaluator.referee:Referee"
GPU_BENCH = "kernelkiln.evaluator.bench:GpuBench"

INSPECTION_SECONDS = 120
BUILD_SECONDS = 600


class Evaluator:
    """`gpu` is what kernels are built for where none is present. `bench` names the hardware's class."""

    def __init__(self, gpu: Gpu | None = None, deadline: float = math.inf, bench: str = GPU_BENCH) -> None:
        self._absent_gpu, self._bench = gpu or known_gpu(DEFAULT_GPU), bench
        self._server = ForkServer()
        self._server.deadline = deadline
        self._referee: Worker | None = None
        self._sound_tasks: set[str] = set()
        self._baselines: dict[str, Baselines] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._server.close()

    @functools.cached_property
    def environment(self) -> Environment | None:
        """None on a machine without a GPU."""
        return self._start_referee()[1]

    @property
    def gpu(self) -> Gpu:
        return self.environment.gpu if self.environment else self._absent_gpu

    @functools.cached_property
    def missing_compiler(self) -> str | None:
        """Why nothing can be built on this machine, if so."""
        with self.start_worker(BUILDER) as builder:
            problem: str | None = builder.call("find_compiler", str | None)
        return problem

    def start_worker(self, role: str) -> Worker:
        return self._server.start(role)

    def inspect(self, task: Task) -> TaskFacts:
        """Raises Refusal for a task that does not run."""
        with self.start_worker(BUILDER) as builder:
            try:
                suspect = Suspect(builder, INSPECTION_SECONDS)
                facts: TaskFacts = suspect.call("inspect", TaskFacts, task=task, gpu=self._absent_gpu)
            except Refusal as refusal:
                raise Refusal("bad_task", refusal.reason) from None
        return facts

    def baselines(self, task: Task, facts: TaskFacts) -> Baselines:
        """Needs a GPU. Raises Refusal for a task that cannot be judged."""
        assert self.environment
        key = task.model_dump_json()
        if key not in self._baselines:
            with self._judge(task, facts) as judge:
                self._baselines[key] = judge.measure_baselines(self.environment)
        return self._baselines[key]

    def evaluate(
        self, task: Task, facts: TaskFacts, kernel: Kernel, timeout: float, baselines: Baselines | None = None
    ) -> Verdict:
        """Without `baselines`, they are measured once the kernel has passed."""
        if self.missing_compiler:
            raise SetupError(self.missing_compiler)
        try:
            unfollowed = self._build(task, facts, kernel, timeout)
        except Refusal as refusal:
            # A launcher can fail on pretended tensors and work on real ones, so a GPU has the last word.
            if not self.environment or refusal.status != "crashed":
                return refusal.verdict()
            unfollowed = None
        if not self.environment:
            return Verdict(status="needs_gpu", reason=self._needs_gpu(unfollowed))
        try:
            with self._judge(task, facts) as judge:
                passed = judge.try_kernel(kernel, timeout)
            return _pass(task, passed, baselines or self.baselines(task, facts))
        except Refusal as refusal:
            return refusal.verdict(self.environment)

    def _build(self, task: Task, facts: TaskFacts, kernel: Kernel, timeout: float) -> str | None:
        with self.start_worker(BUILDER) as builder:
            unfollowed: str | None = Suspect(builder, timeout).call(
                "dry_run", str | None, task=task, facts=facts, kernel=kernel, gpu=self.gpu
            )
            Suspect(builder, BUILD_SECONDS).call("compile")
        return unfollowed

    def _needs_gpu(self, unfollowed: str | None) -> str:
        if unfollowed:
            return f"Its launcher could not be followed to the end without a GPU. {unfollowed}"
        return f"It builds for {self.gpu.name}. Its results and speed can be judged only on a GPU."

    def _start_referee(self) -> tuple[Worker, Environment | None]:
        referee = self._referee = self.start_worker(REFEREE)
        return referee, referee.call("open", Environment | None, bench=self._bench)

    @contextlib.contextmanager
    def _judge(self, task: Task, facts: TaskFacts) -> Iterator[Judge]:
        referee = self._referee or self._start_referee()[0]
        try:
            judge = Judge(self._server, referee, self._bench, task, facts)
            if (key := task.model_dump_json()) not in self._sound_tasks:
                judge.check_task()
                self._sound_tasks.add(key)
            yield judge
        except Exception as error:
            # A CUDA fault in the task's own code stays with the referee's process.
            if not isinstance(error, Refusal) or error.status == "bad_task":
                referee.close()
                self._referee = None
            raise


def _pass(task: Task, passed: Passed, baselines: Baselines) -> Verdict:
    results = tuple(
        ShapeResult(
            shape=shape.name,
            weight=shape.weight,
            timing=passed.timings[shape.name],
            baselines_us={name: timing.median_us for name, timing in baselines.shapes[shape.name].timings.items()},
            floor_us=baselines.shapes[shape.name].floor_us,
        )
        for shape in task.timed_shapes
    )
    return Verdict(
        status="passed",
        reason=f"It matches the reference at every shape: {', '.join(shape.name for shape in task.shapes)}.",
        environment=baselines.environment,
        results=results,
        largest_error=passed.largest_error,
        notes=(*passed.notes, *baselines.notes),
    )
