"""The caller's side of scoring: a new process for each sample, and one for each task's eager baseline."""

import contextlib
from collections.abc import Iterator

from kernelkiln.evaluator.building.builds import Builds
from kernelkiln.evaluator.faults import CannotBuild, Refusal
from kernelkiln.evaluator.workers.client import ForkServer
from kernelkiln.evaluator.workers.suspect import Suspect
from kernelkiln.records import Kernel, Score, Task, TaskFacts

SCORER = "kernelkiln.evaluator.kernelbench.worker:Scorer"
# KernelBench's own limit. Its inputs are made on the CPU, which takes minutes for the largest.
MIN_SECONDS = 180
MAX_REASON_CHARACTERS = 1000


class Scoring:
    def __init__(self, server: ForkServer, bench: str) -> None:
        self._server, self._bench = server, bench
        self._eager_us: dict[str, float | None] = {}

    def score(self, builds: Builds, task: Task, facts: TaskFacts, kernel: Kernel, timeout: float) -> Score:
        """What the dry run holds against a kernel is the judge's business, so only its builds are used."""
        with contextlib.suppress(Refusal):
            builds.take(task, facts, kernel, timeout).result()
        try:
            with self._scorer(builds, task, timeout) as scorer:
                score: Score = scorer.call("score", Score, kernel=kernel, prebuilt=builds.folder_of(kernel))
        except Refusal as refusal:
            score = Score(compiled=False, correct=False, reason=refusal.reason)
        if not score.correct and (why := builds.why_not_its_fault(kernel, score.reason)):
            raise CannotBuild(why)
        eager_us, reason = None, score.reason
        try:
            eager_us = self._baseline_us(builds, task, timeout) if score.time_us else None
        except Refusal as refusal:
            reason += f" The reference could not be timed. {refusal.reason}"
        in_other_mode = facts.shapes[task.main_shape.name].has_modes and not task.training
        own = {"reason": reason[:MAX_REASON_CHARACTERS], "eager_us": eager_us, "in_other_mode": in_other_mode}
        return score.model_copy(update=own)

    def _baseline_us(self, builds: Builds, task: Task, timeout: float) -> float | None:
        if (key := repr(task)) not in self._eager_us:
            with self._scorer(builds, task, timeout) as scorer:
                self._eager_us[key] = scorer.call("time_reference", float | None)
        return self._eager_us[key]

    @contextlib.contextmanager
    def _scorer(self, builds: Builds, task: Task, timeout: float) -> Iterator[Suspect]:
        with self._server.start_confined(SCORER, task) as worker:
            scorer = Suspect(worker, max(timeout, MIN_SECONDS), builds.services())
            scorer.call("open", bench=self._bench, task=task)
            yield scorer
