"""Keeps the pool supplied with jobs, taking the tasks in turn."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass

from kernelkiln.errors import SetupError
from kernelkiln.evaluator.service import Pool, jobs
from kernelkiln.pipeline.progress_log import ProgressLog
from kernelkiln.pipeline.scheduling.job_planner import JobPlanner, Step
from kernelkiln.pipeline.search.tree import Tree

# Jobs handed over for each slot, so that kernels build while others are on the GPU.
QUEUE_DEPTH = 8
# A task that lacks memory is tried again at these intervals for so long, and then left for the next command.
MEMORY_REST_SECONDS, MEMORY_PATIENCE_SECONDS = 30, 600


@dataclass(frozen=True)
class Finished:
    tree: Tree
    step: Step
    future: "Future[jobs.JobResult]"
    submitted_at: float


class JobDispatcher:
    """`post` is called from other threads. `told` counts the pool's notes that the user has had."""

    def __init__(
        self, pool: Pool, agenda: JobPlanner, news: ProgressLog, post: Callable[[Finished], None], told: int
    ) -> None:
        self._pool, self._agenda, self._news, self._post = pool, agenda, news, post
        self._running: dict[Tree, set[Step]] = defaultdict(set)
        self._counts: Counter[str] = Counter()
        # Ordered sets of the tasks that may have such work.
        self._unprepared: dict[Tree, None] = {}
        self._pressing: dict[Tree, None] = {}
        self._unhurried: dict[Tree, None] = {}
        self._resting: dict[Tree, float] = {}
        self._first_setback: dict[Tree, float] = {}
        self._last_setback: dict[Tree, float] = {}
        self._noticed: dict[Tree, None] = {}
        self._told = told
        self.given_up: dict[Tree, str] = {}
        self.failure: SetupError | None = None

    @property
    def is_busy(self) -> bool:
        return bool(self._counts.total() or self._resting)

    @property
    def is_preparing(self) -> bool:
        return bool(self._unprepared or self._counts["prepare"])

    def running(self, tree: Tree) -> Collection[Step]:
        """Those with the pool, which may still queue for a GPU."""
        return self._running.get(tree, ())

    def is_resting(self, tree: Tree) -> bool:
        return tree in self._resting

    def notice(self, tree: Tree) -> None:
        self._noticed[tree] = None
        (self._unprepared if self._agenda.needs_preparing(tree) else self._pressing)[tree] = None

    def wake(self) -> list[Tree]:
        rested = [tree for tree, until in self._resting.items() if until <= time.monotonic()]
        for tree in rested:
            del self._resting[tree]
        return rested

    def pass_on_notes(self) -> None:
        notes = self._pool.machine.notes
        self._news.add(*notes[self._told :])
        self._told = len(notes)

    def fill(self, is_searching: Callable[[Tree], bool]) -> None:
        """A task that is still searching has its leader confirmed only when a GPU would otherwise idle."""
        slots = self._pool.machine.slots
        while self._pressing and self._counts.total() < QUEUE_DEPTH * slots:
            step = self._next(tree := _pop_first(self._pressing))
            if step and not step.informs_the_search and is_searching(tree):
                self._unhurried[tree] = None
            elif step:
                self._submit(tree, step)
                self._pressing[tree] = None
        # One a slot, among the verdicts: tasks become ready steadily, and the first need not wait for the last.
        while self._unprepared and self._counts["prepare"] < slots:
            self._submit_next(_pop_first(self._unprepared))
        while self._unhurried and self._counts.total() < slots:
            self._submit_next(_pop_first(self._unhurried))

    def receive(self, finished: Finished) -> jobs.JobResult:
        tree, step = finished.tree, finished.step
        self._running[tree].remove(step)
        self._counts[step.kind] -= 1
        result = finished.future.result()
        if isinstance(result, jobs.JobFailed):
            self._set_back(finished, result)
        else:
            self._first_setback.pop(tree, None)
            if step.kind == "sanitize":
                self._agenda.set_aside.add(step)  # one that is installed may still be unable to run
        return result

    def _next(self, tree: Tree) -> Step | None:
        if tree in self._resting or tree in self.given_up:
            return None
        running = self._running[tree]
        step = next((step for step in self._agenda.steps(tree) if step not in running), None)
        return None if step and running and not step.goes_beside_others else step

    def _submit_next(self, tree: Tree) -> None:
        if step := self._next(tree):
            self._submit(tree, step)

    def _submit(self, tree: Tree, step: Step) -> None:
        if step.kind == "prepare" and self._pool.machine.environment:
            self._news.add(f"{tree.name}: measuring the PyTorch baselines")
        self._running[tree].add(step)
        self._counts[step.kind] += 1
        now, future = time.monotonic(), self._pool.submit(self._agenda.job(tree, step))
        future.add_done_callback(lambda done: self._post(Finished(tree, step, done, now)))

    def _set_back(self, finished: Finished, undone: jobs.JobFailed) -> None:
        tree, step = finished.tree, finished.step
        if undone.cause == "missing_tool" and step.kind == "diagnose":
            if self._agenda.profiles:
                self._news.add(f"Diagnoses go without Nsight Compute: {undone.reason}")
                self._resting = dict.fromkeys(self._noticed, 0.0) | self._resting  # any may have waited for one
            self._agenda.profiles = False
        elif undone.cause == "missing_tool" and step.attempts:
            self._agenda.set_aside.add(step)
            self._news.add(f"{tree.name}: attempt {step.attempts[0]} waits. {undone.reason}")
        elif undone.cause == "machine" and step.kind in ("tune", "diagnose"):
            self._agenda.set_aside.add(step)
            self._news.add(f"{tree.name}: attempt {step.attempts[0]}: could not {step.kind} it. {undone.reason}")
        # A job that was under way at the task's last setback met the same trouble, and is no second try.
        elif undone.cause != "bad_task" and finished.submitted_at >= self._last_setback.get(tree, 0):
            self._last_setback[tree] = time.monotonic()
            self._rest(tree, undone.reason, lacks_memory=undone.cause == "memory_taken")

    def _rest(self, tree: Tree, reason: str, lacks_memory: bool) -> None:
        """Any other failure of the machine gets one more try."""
        now, is_first = time.monotonic(), tree not in self._first_setback
        since = self._first_setback.setdefault(tree, now)
        if is_first:
            self._news.add(f"{tree.name}: {reason} It will be tried again.")
        if is_first or (lacks_memory and now - since < MEMORY_PATIENCE_SECONDS):
            self._resting[tree] = now + MEMORY_REST_SECONDS * lacks_memory
            return
        self.given_up[tree] = reason
        self._news.add(f"{tree.name}: left for the next command. {reason}")
        if not lacks_memory:
            self.failure = self.failure or SetupError(reason)


def _pop_first(trees: dict[Tree, None]) -> Tree:
    del trees[tree := next(iter(trees))]
    return tree
