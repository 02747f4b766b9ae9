"""Keeps the pool supplied with jobs, taking the tasks in turn, and retries those that the machine failed."""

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

# This many jobs are submitted for each slot, so that kernels build while others are on the GPU.
QUEUE_DEPTH = 8
# A task that lacks GPU memory is retried at this interval for this long, and then left for the next command.
MEMORY_REST_SECONDS, MEMORY_PATIENCE_SECONDS = 30, 600


@dataclass(frozen=True)
class FinishedJob:
    tree: Tree
    step: Step
    future: "Future[jobs.JobResult]"
    submitted_at: float


class JobDispatcher:
    def __init__(
        self, pool: Pool, planner: JobPlanner, log: ProgressLog, post: Callable[[FinishedJob], None], notes_seen: int
    ) -> None:
        """`post` is called from other threads. `notes_seen` counts the pool's notes that the user has seen."""
        self._pool, self._planner, self._log, self._post = pool, planner, log, post
        self._running: dict[Tree, set[Step]] = defaultdict(set)
        self._counts: Counter[str] = Counter()
        # Ordered sets of the tasks that may need preparing, have a step to do now, or have one that can wait.
        self._unprepared: dict[Tree, None] = {}
        self._urgent: dict[Tree, None] = {}
        self._deferred: dict[Tree, None] = {}
        self._retry_at: dict[Tree, float] = {}
        self._first_failure: dict[Tree, float] = {}
        self._last_failure: dict[Tree, float] = {}
        self._known: dict[Tree, None] = {}
        self._notes_seen = notes_seen
        self.given_up: dict[Tree, str] = {}
        self.failure: SetupError | None = None

    @property
    def is_busy(self) -> bool:
        return bool(self._counts.total() or self._retry_at)

    @property
    def is_preparing(self) -> bool:
        return bool(self._unprepared or self._counts["prepare"])

    def running(self, tree: Tree) -> Collection[Step]:
        """Returns the task's steps that the pool has, including those that still queue for a GPU."""
        return self._running.get(tree, ())

    def awaits_retry(self, tree: Tree) -> bool:
        return tree in self._retry_at

    def note_change(self, tree: Tree) -> None:
        self._known[tree] = None
        (self._unprepared if self._planner.needs_preparing(tree) else self._urgent)[tree] = None

    def wake(self) -> list[Tree]:
        """Returns the tasks whose pause before a retry is over."""
        due = [tree for tree, until in self._retry_at.items() if until <= time.monotonic()]
        for tree in due:
            del self._retry_at[tree]
        return due

    def log_pool_notes(self) -> None:
        notes = self._pool.machine.notes
        self._log.add(*notes[self._notes_seen :])
        self._notes_seen = len(notes)

    def fill(self, is_searching: Callable[[Tree], bool]) -> None:
        """Submits jobs. A task that is still searching has its leader confirmed only if a GPU would otherwise idle."""
        slots = self._pool.machine.slots
        while self._urgent and self._counts.total() < QUEUE_DEPTH * slots:
            step = self._next(tree := _pop_first(self._urgent))
            if step and not step.informs_search and is_searching(tree):
                self._deferred[tree] = None
            elif step:
                self._submit(tree, step)
                self._urgent[tree] = None
        # One preparation a slot runs beside the other jobs, so the first task need not wait for the last to be ready.
        while self._unprepared and self._counts["prepare"] < slots:
            self._submit_next(_pop_first(self._unprepared))
        while self._deferred and self._counts.total() < slots:
            self._submit_next(_pop_first(self._deferred))

    def receive(self, finished: FinishedJob) -> jobs.JobResult:
        tree, step = finished.tree, finished.step
        self._running[tree].remove(step)
        self._counts[step.kind] -= 1
        result = finished.future.result()
        is_dropped = self._planner.drop_if_futile(tree, step, result)
        if not isinstance(result, jobs.JobFailed):
            self._first_failure.pop(tree, None)
        elif is_dropped:
            if (step.kind, result.cause) == ("diagnose", "missing_tool"):  # any task may have waited for the profiler
                self._retry_at = dict.fromkeys(self._known, 0.0) | self._retry_at
        # A job that was under way at the task's last failure met the same trouble, and is not a second try.
        elif result.cause != "bad_task" and finished.submitted_at >= self._last_failure.get(tree, 0):
            self._last_failure[tree] = time.monotonic()
            self._schedule_retry(tree, result.reason, lacks_memory=result.cause == "memory_taken")
        return result

    def _next(self, tree: Tree) -> Step | None:
        if tree in self._retry_at or tree in self.given_up:
            return None
        running = self._running[tree]
        step = next((step for step in self._planner.steps(tree) if step not in running), None)
        return None if step and running and not step.can_run_concurrently else step

    def _submit_next(self, tree: Tree) -> None:
        if step := self._next(tree):
            self._submit(tree, step)

    def _submit(self, tree: Tree, step: Step) -> None:
        if step.kind == "prepare" and self._pool.machine.environment:
            self._log.add(f"{tree.name}: measuring the PyTorch baselines")
        self._running[tree].add(step)
        self._counts[step.kind] += 1
        now, future = time.monotonic(), self._pool.submit(self._planner.job(tree, step))
        future.add_done_callback(lambda done: self._post(FinishedJob(tree, step, done, now)))

    def _schedule_retry(self, tree: Tree, reason: str, lacks_memory: bool) -> None:
        """Retries for a while if GPU memory is lacking, and once after any other failure of the machine."""
        now, is_first = time.monotonic(), tree not in self._first_failure
        since = self._first_failure.setdefault(tree, now)
        if is_first:
            self._log.add(f"{tree.name}: {reason} It will be tried again.")
        if is_first or (lacks_memory and now - since < MEMORY_PATIENCE_SECONDS):
            self._retry_at[tree] = now + (MEMORY_REST_SECONDS if lacks_memory else 0)
            return
        self.given_up[tree] = reason
        self._log.add(f"{tree.name}: left for the next command. {reason}")
        if not lacks_memory:
            self.failure = self.failure or SetupError(reason)


def _pop_first(trees: dict[Tree, None]) -> Tree:
    del trees[tree := next(iter(trees))]
    return tree
