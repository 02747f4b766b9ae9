"""Reports each task's state while a command works: its best speedup, its cost, what it waits for, and the time left."""

import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kernelkiln.pipeline.budget import BudgetTracker, Charge, Clock
from kernelkiln.pipeline.llm.request_threads import RequestThreads
from kernelkiln.pipeline.scheduling.job_dispatcher import JobDispatcher
from kernelkiln.pipeline.scheduling.job_planner import JobPlanner
from kernelkiln.pipeline.scheduling.request_scheduler import RequestScheduler
from kernelkiln.pipeline.search.tree import Tree
from kernelkiln.records import RECORDED_MODEL, Settings
from kernelkiln.runs import ranking

# A report walks every attempt, so a busy run does not make one at each event.
REPORT_SECONDS = 0.5
STEP_NAMES = {
    "prepare": "its preparation",
    "evaluate": "a verdict",
    "tune": "tuning",
    "diagnose": "the profiler",
    "score": "KernelBench's score",
    "confirm": "confirmation",
    "sanitize": "the sanitizer",
}
QUEUED = "its turn"


class TaskStatus(NamedTuple):
    name: str
    replies: int
    """How many replies have arrived and been judged as far as this machine can."""
    wanted: int
    speedup: float | None
    share_of_limit: float | None
    is_confirmed: bool
    spent: Charge
    waits_for: str
    is_active: bool
    """Whether this command still has work for the task."""
    seconds_left: float | None
    streamed_tokens: int = 0
    """About how many tokens have come of the replies that are still arriving."""
    is_queued: bool = False
    peak_bytes: int | None = None
    """The leader's peak memory, where the run ranks by it."""


class RunStatus(NamedTuple):
    tasks: list[TaskStatus]
    spent: Charge
    is_estimated: bool
    is_recorded: bool
    seconds: float
    seconds_left: float | None
    is_last: bool


OnStatus = Callable[[RunStatus], None]


class StatusTracker:
    """Builds a `RunStatus` for `watch`. The time left assumes this command's pace so far, up to any limit."""

    def __init__(
        self,
        watch: OnStatus | None,
        settings: Settings,
        planner: JobPlanner,
        dispatcher: JobDispatcher,
        scheduler: RequestScheduler,
        threads: RequestThreads,
        budget: BudgetTracker,
        clock: Clock,
    ) -> None:
        self._watch, self._settings, self._planner, self._threads = watch, settings, planner, threads
        self._dispatcher, self._scheduler, self._budget, self._clock = dispatcher, scheduler, budget, clock
        self._began, self._reported, self._spent_before = time.monotonic(), -math.inf, budget.spent
        self._replies_before: dict[Tree, int] = {}
        self._prepared_at: dict[Tree, float] = {}

    def begin(self, trees: Sequence[Tree]) -> None:
        self._replies_before = {tree: self._replies(tree) for tree in trees}

    def report(self, is_last: bool = False) -> None:
        if not self._watch or not (is_last or time.monotonic() - self._reported >= REPORT_SECONDS):
            return
        now = self._reported = time.monotonic()
        limit = self._seconds_to_limit(now)
        tasks = [self._status(tree, now, limit, is_last) for tree in self._replies_before]
        done = sum(task.replies for task in tasks) - sum(self._replies_before.values())
        left = sum(task.wanted - task.replies for task in tasks if task.is_active)
        searched = now - min(self._prepared_at.values(), default=now)
        paces = [seconds_left(left, done, searched, limit), *(task.seconds_left for task in tasks)]
        recorded, longest = self._settings.model == RECORDED_MODEL, max(filter(None, paces), default=None)
        spent, is_estimated = self._budget.spent, self._budget.is_estimated
        self._watch(RunStatus(tasks, spent, is_estimated, recorded, now - self._began, longest, is_last))

    def _status(self, tree: Tree, now: float, limit: float, is_last: bool) -> TaskStatus:
        nodes = list(tree.nodes.values())
        best = ranking.confirmed_leader(nodes) or next(iter(ranking.rank(nodes)), None)
        if not self._planner.needs_preparing(tree):
            self._prepared_at.setdefault(tree, now)
        busy = None if is_last else self._active_waits_for(tree)
        replies, wanted = self._replies(tree), max(tree.asked, tree.allowance)
        done, searched = replies - self._replies_before[tree], now - self._prepared_at.get(tree, now)
        is_asking = busy and not self._scheduler.why_stopped(tree) and not self._settings.batch
        return TaskStatus(
            name=tree.name,
            replies=replies,
            wanted=wanted,
            speedup=best.speedup if best else None,
            share_of_limit=best.share_of_limit if best else None,
            is_confirmed=bool(best and best.confirmed_in),
            spent=self._budget.spent_on[tree.name],
            waits_for=busy or self._idle_waits_for(tree),
            is_active=bool(busy),
            seconds_left=seconds_left(wanted - replies, done, searched, limit) if is_asking else None,
            streamed_tokens=self._threads.streamed_tokens(tree.name),
            is_queued=busy == QUEUED,
            peak_bytes=best.peak_bytes if best and best.prefer == "memory" else None,
        )

    def _replies(self, tree: Tree) -> int:
        unfinished = ("needs_reply", "needs_build")
        return sum(node.origin == "model" and node.status not in unfinished for node in tree.nodes.values())

    def _active_waits_for(self, tree: Tree) -> str | None:
        """Names what the task waits for within this command, or returns None if this command is done with it."""
        if not tree.is_usable or tree in self._dispatcher.given_up:
            return None
        if self._dispatcher.awaits_retry(tree):
            return "the GPU, to try again"
        kinds = {step.kind for step in self._dispatcher.running(tree)}
        awaited = [text for kind, text in STEP_NAMES.items() if kind in kinds]
        if not self._settings.batch and any(node.status == "needs_reply" for node in tree.nodes.values()):
            awaited.insert(0, "the model")
        if awaited:
            return " and ".join(awaited)
        is_held = self._scheduler.why_stopped(tree) or self._clock.why_stopped
        has_more = next(self._planner.steps(tree), None) or (self._scheduler.wants_more(tree) and not is_held)
        return QUEUED if has_more else None

    def _idle_waits_for(self, tree: Tree) -> str:
        statuses = {node.status for node in tree.nodes.values()}
        if tree.error and not (tree.is_usable and "needs_reply" in statuses):
            return "nothing: it cannot be used"
        if "needs_reply" in statuses and self._settings.batch:
            return "batch results"
        if tree in self._dispatcher.given_up or statuses & {"needs_reply", "needs_build"}:
            return "the next command"
        if "needs_gpu" in statuses:
            return "a machine with a GPU"
        if ranking.awaits_confirming(list(tree.nodes.values())):
            return "the next command"
        stop = self._scheduler.why_stopped(tree) or self._clock.why_stopped
        return f"nothing: {stop.text if stop else 'done'}"

    def _seconds_to_limit(self, now: float) -> float:
        budget = self._settings.budget
        limits = (budget.attempts, budget.tokens, budget.money)
        ends = [
            (limit - spent) / (spent - before) * (now - self._began)
            for limit, spent, before in zip(limits, self._budget.spent, self._spent_before, strict=True)
            if limit is not None and spent > before
        ]
        return max(0, min([self._clock.deadline - now, *ends]))


def seconds_left(left: int, done: int, seconds: float, limit: float) -> float | None:
    """Estimates the time left, or returns None if there is no pace to go by yet or no reply left."""
    return min(limit, left * seconds / done) if left > 0 and done > 0 and seconds > 0 else None
