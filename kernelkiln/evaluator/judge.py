"""Takes a kernel or a baseline through its trials, passing each turn between referee and contestant."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from kernelkiln.errors import SetupError
from kernelkiln.evaluator.correctness.distributions import DESCRIPTIONS, OWN
from kernelkiln.evaluator.correctness.rules import at_shape
from kernelkiln.evaluator.faults import Refusal
from kernelkiln.evaluator.workers.client import HARNESS_SECONDS, ForkServer, Suspect, Worker
from kernelkiln.records import Baselines, Environment, Kernel, Positive, Shape, ShapeBaselines, Task, TaskFacts, Timing

BASELINES = ("eager", "compile", "tuned")
SAMPLES = 15
# The profiler may drop a record or two; more than that means that something tampered with the trace.
MIN_SAMPLES = 12


@dataclass(frozen=True)
class Passed:
    timings: dict[str, Timing]
    largest_error: float
    notes: tuple[str, ...]


class Judge:
    """One task on one GPU."""

    def __init__(self, server: ForkServer, referee: Worker, bench: str, task: Task, facts: TaskFacts) -> None:
        self._server, self._referee, self._bench, self._task, self._facts = (server, referee, bench, task, facts)
        self._shared = referee.call("take_task", str, task=task, facts=facts)

    def check_task(self) -> None:
        self._referee.call("check_task")

    def try_kernel(self, kernel: Kernel, seconds: float) -> Passed:
        """Checks every shape, then times. Raises Refusal at the first fault."""
        errors: list[float] = []
        notes = []
        with self._contestant(seconds) as contestant:
            contestant.call("load_kernel", kernel=kernel)
            for shape in self._task.shapes:
                self._take_shape(contestant, shape)
                for distribution, description in DESCRIPTIONS.items():
                    self._referee.call("stage", distribution=distribution)
                    with at_shape(shape.name, description):
                        contestant.call("checked_call")
                        error = self._referee.call("rule", float | None)
                    if error is None:
                        notes.append(f"Not judged at shape {shape.name} {description}: the reference is unsound there.")
                    else:
                        errors.append(error)
                if not self._referee.call("has_float64", bool):
                    notes.append(f"At shape {shape.name} the reference has no float64 form; its own type served.")
            timings = {shape.name: self._time(contestant, shape) for shape in self._task.timed_shapes}
        return Passed(timings, max(errors), tuple(notes))

    def measure_baselines(self, environment: Environment) -> Baselines:
        timings: dict[str, dict[str, Timing]] = {shape.name: {} for shape in self._task.timed_shapes}
        notes = []
        for baseline in BASELINES:
            try:
                with self._contestant(HARNESS_SECONDS) as contestant:
                    for shape in self._task.timed_shapes:
                        timings[shape.name][baseline] = self._time(contestant, shape, baseline)
            except Refusal as refusal:
                if baseline == "eager":
                    raise SetupError(f"The task {self._task.name} could not be timed. {refusal.reason}") from None
                notes.append(f"The {baseline} baseline is missing. {refusal.reason.splitlines()[0]}")
        bandwidth = self._referee.call("copy_gb_per_s", float)
        shapes = {
            name: ShapeBaselines(timings=found, floor_us=self._facts.shapes[name].bytes_moved / bandwidth / 1e3)
            for name, found in timings.items()
        }
        return Baselines(environment=environment, copy_gb_per_s=bandwidth, shapes=shapes, notes=tuple(notes))

    @contextmanager
    def _contestant(self, seconds: float) -> Iterator[Suspect]:
        with self._server.start("kernelkiln.evaluator.contestant:Contestant") as worker:
            worker.call("attach", bench=self._bench, shared=self._shared)
            yield Suspect(worker, seconds)

    def _take_shape(self, contestant: Suspect, shape: Shape, baseline: str | None = None) -> None:
        facts = self._facts.shapes[shape.name]
        with at_shape(shape.name):
            self._referee.call("take_shape", shape=shape)
            contestant.call("take_shape", task=self._task, shape=shape, facts=facts, baseline=baseline)

    def _time(self, contestant: Suspect, shape: Shape, baseline: str | None = None) -> Timing:
        """Every timed call has fresh inputs, and a kernel's answer to each is checked."""
        self._take_shape(contestant, shape, baseline)
        with at_shape(shape.name, "while being timed"):
            self._referee.call("stage", distribution=OWN)
            wall_us = contestant.call("warm_up", Positive)
            contestant.call("start_trace")
            for _ in range(SAMPLES):
                self._referee.call("stage", distribution=OWN)
                contestant.call("timed_call")
                if baseline is None:
                    self._referee.call("rule", float | None)
            samples = contestant.call("finish_trace", list[Positive])
            if not MIN_SAMPLES <= len(samples) <= SAMPLES:
                raise Refusal("rejected", f"The profiler saw GPU work in {len(samples)} of {SAMPLES} calls.")
        return Timing(samples_us=samples, wall_us=wall_us)
