"""Scores samples from the caller's process, with a new worker for each sample and each task's eager baseline."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from kernelkiln.evaluator.building.build_queue import BuildQueue
from kernelkiln.evaluator.faults import CannotBuild, Fault
from kernelkiln.evaluator.interfaces import HardwareFactory
from kernelkiln.evaluator.workers.calls import import_name
from kernelkiln.evaluator.workers.client import ForkServer
from kernelkiln.evaluator.workers.untrusted import UntrustedWorker
from kernelkiln.records import FaultCode, Kernel, Score, Task, TaskFacts

# KernelBench's own limit. Its inputs are made on the CPU, which takes minutes for the largest.
MIN_SECONDS = 180
MAX_REASON_CHARACTERS = 1000
OTHER_CALL = (
    "KernelBench's rules may not fit this task: they pass arguments by position, "
    "move no nested tensor to the GPU, and use no autocast."
)


class ScorerApi(Protocol):
    def open(self, hardware: str, task: Task) -> None: ...
    def time_reference(self) -> float | None: ...
    def score(self, kernel: Kernel, prebuilt: Path) -> Score: ...
    def fault_code(self) -> FaultCode | None: ...


def new_scorer() -> ScorerApi:
    from kernelkiln.evaluator.kernelbench.worker import Scorer

    return Scorer()


class Scoring:
    def __init__(self, server: ForkServer, hardware: HardwareFactory, faults: list[Fault]) -> None:
        """Each fault that goes into a score is added to `faults`, so that a shortage of memory can be retried."""
        self._server, self._hardware, self._faults = server, import_name(hardware), faults
        self._eager_us: dict[str, float | None] = {}

    def score(self, builds: BuildQueue, task: Task, facts: TaskFacts, kernel: Kernel, timeout: float) -> Score:
        """Scores one sample. The dry run's refusals are not KernelBench's, so only its builds are used."""
        with contextlib.suppress(Fault):
            builds.take(task, facts, kernel, timeout).result()
        try:
            with self._scorer(builds, task, timeout) as scorer:
                score, code = scorer.score(kernel, builds.folder_of(kernel)), scorer.fault_code()
        except Fault as fault:
            score, code = Score(compiled=False, correct=False, reason=fault.reason), fault.code
        if code:
            self._faults.append(Fault("crashed", score.reason, code))
        if not score.correct and (why := builds.missing_tool(kernel, code)):
            raise CannotBuild(why)
        eager_us, reason = None, score.reason
        try:
            eager_us = self._baseline_us(builds, task, timeout) if score.time_us else None
        except Fault as fault:
            self._faults.append(fault)
            reason += f" The reference could not be timed. {fault.reason}"
        main = facts.shapes[task.main_shape.name]
        reason += f" {OTHER_CALL}" if not score.correct and (main.structure or main.autocast) else ""
        in_other_mode = main.has_modes and not task.training
        own = {"reason": reason[:MAX_REASON_CHARACTERS], "eager_us": eager_us, "in_other_mode": in_other_mode}
        return score.model_copy(update=own)

    def _baseline_us(self, builds: BuildQueue, task: Task, timeout: float) -> float | None:
        if (key := repr(task)) not in self._eager_us:
            with self._scorer(builds, task, timeout) as scorer:
                self._eager_us[key] = scorer.time_reference()
        return self._eager_us[key]

    @contextlib.contextmanager
    def _scorer(self, builds: BuildQueue, task: Task, timeout: float) -> Iterator[ScorerApi]:
        with self._server.start_confined(new_scorer, task) as worker:
            scorer = UntrustedWorker(worker, max(timeout, MIN_SECONDS), builds.extensions.build).api
            scorer.open(hardware=self._hardware, task=task)
            yield scorer
