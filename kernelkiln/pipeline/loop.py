"""Runs the event loop. Models and GPUs work in other threads, and this one alone writes to the store.

All of the loop's state comes from the store, so resuming a run is the same as starting it.
"""

import contextlib
import queue
import time
from collections.abc import Collection

from kernelkiln.errors import OutOfTime
from kernelkiln.evaluator.service import Machine, Pool
from kernelkiln.pipeline.budget import BudgetTracker, Clock, StopReason
from kernelkiln.pipeline.llm.request_threads import RequestResult, RequestThreads
from kernelkiln.pipeline.progress_log import ProgressLog
from kernelkiln.pipeline.run_toml import ChosenSettings
from kernelkiln.pipeline.scheduling import outcomes
from kernelkiln.pipeline.scheduling.job_dispatcher import FinishedJob, JobDispatcher
from kernelkiln.pipeline.scheduling.job_planner import JobPlanner
from kernelkiln.pipeline.scheduling.request_queue import RequestQueue
from kernelkiln.pipeline.scheduling.request_scheduler import RequestScheduler
from kernelkiln.pipeline.search.prompt_builder import PromptBuilder, RequestComposer
from kernelkiln.pipeline.search.similar import SimilarKernels
from kernelkiln.pipeline.search.tree import Tree
from kernelkiln.pipeline.signals import StopRequest, signals_posted_to
from kernelkiln.pipeline.status import OnStatus, StatusTracker
from kernelkiln.records import Reply
from kernelkiln.runs.storage.store import Store

IDLE_SECONDS = 1.0

Event = RequestResult | FinishedJob | StopRequest | str


class RunLoop:
    """Connects the schedulers. Each round stores what has arrived, then opens new requests and submits new jobs."""

    def __init__(
        self, store: Store, pool: Pool, chosen: ChosenSettings, clock: Clock, log: ProgressLog, watch: OnStatus | None
    ) -> None:
        self._store, self._clock, self._log = store, clock, log
        _adopt_environment(store, machine := pool.machine, chosen.judges, log)
        settings, environment, workload = store.settings, store.environment, store.workload
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._trees: dict[str, Tree] = {}
        budget = BudgetTracker(settings)
        for name in store.task_names:
            self._trees[name] = Tree(store, stored := store.read_task(name), settings, workload)
            for attempt in stored.attempts:
                budget.count_earlier(attempt)
        gpu = environment.gpu if environment else machine.gpu
        similar = None if settings.cold else SimilarKernels(self._trees, store.examples, gpu.name)
        composer = RequestComposer(settings, PromptBuilder(settings, gpu, similar))
        self._planner = planner = JobPlanner(settings, machine, chosen.confirm, chosen.judges, log)
        self._is_batch, self._routes = settings.batch, chosen.routes
        self._threads = RequestThreads(chosen.routes, self._events.put)
        self._dispatcher = JobDispatcher(pool, planner, log, self._events.put, len(machine.notes))
        waits_for_gpu = chosen.judges and bool(environment and not machine.environment)
        self._scheduler = RequestScheduler(settings, planner, composer, budget, log, waits_for_gpu)
        self._requests = RequestQueue(settings, self._threads, self._scheduler, composer, budget, log)
        self._status = StatusTracker(
            watch, settings, planner, self._dispatcher, self._scheduler, self._threads, budget, clock
        )

    def work(self, tasks: Collection[str], too_long: Collection[int] = ()) -> None:
        """Does all that this machine can for the named tasks. A failure is raised once the rest is done."""
        trees = [self._trees[name] for name in tasks]
        self._scheduler.count_attempts(self._trees.values())
        for tree in trees:
            if not self._planner.needs_preparing(tree):  # the others get theirs once they are prepared
                outcomes.warn_about_export(tree, self._log)
        self._status.begin(trees)
        with self._store.transaction():
            for tree in self._trees.values() if self._is_batch else trees:  # a batch holds every open request
                self._requests.resume(tree, too_long)
        with signals_posted_to(self._events.put), contextlib.closing(self._threads):
            self._advance(dict.fromkeys(trees), [])
            while self._dispatcher.is_busy or self._requests.is_busy:
                self._handle(self._wait())
        with self._store.transaction():
            self._clock.save(self._store)
            for tree in trees:
                stop = self._scheduler.why_stopped(tree) or self._clock.why_stopped
                if reason := self._dispatcher.given_up.get(tree):
                    stop = StopReason(reason.rstrip("."))
                self._store.set_stopped(tree.name, stop.text if stop else None, bool(stop and stop.is_budget))
        self._status.report(is_last=True)
        if failure := self._requests.failure or self._dispatcher.failure or self._scheduler.failure:
            raise failure

    def _wait(self) -> list[Event]:
        events = []
        with contextlib.suppress(queue.Empty):
            events.append(self._events.get(timeout=max(0, min(IDLE_SECONDS, self._clock.deadline - time.monotonic()))))
            while True:
                events.append(self._events.get_nowait())
        return events

    def _handle(self, events: list[Event]) -> None:
        touched: dict[Tree, None] = {}
        # Replies are paid for, so they are committed before anything is made of them.
        with self._store.transaction():
            for event in sorted(events, key=_is_not_a_reply):
                if isinstance(event, RequestResult):
                    touched[tree := self._trees[event.attempt.task]] = None
                    self._requests.receive(tree, event)
                    if isinstance(event.outcome, Reply) and (found := self._routes.note_answer(event.model)):
                        self._store.set_settings(self._store.settings.model_copy(update={"destination": found}))
                elif isinstance(event, str):
                    self._log.add(event)
        finished = [event for event in events if isinstance(event, FinishedJob) and not event.future.exception()]
        errors = [event.future.exception() for event in events if isinstance(event, FinishedJob)]
        stop = next((event for event in events if isinstance(event, StopRequest)), None)
        error = next(filter(None, errors), OutOfTime() if time.monotonic() >= self._clock.deadline else None)
        self._advance(touched, finished, continues=not (stop or error))
        if stop:
            stop.raise_exception()
        if error:
            raise error

    def _advance(self, touched: dict[Tree, None], finished: list[FinishedJob], continues: bool = True) -> None:
        with self._store.transaction():
            for event in finished:
                touched[event.tree] = None
                outcomes.record(self._store, event.tree, event.step, self._dispatcher.receive(event), self._log)
            touched |= dict.fromkeys(self._dispatcher.wake())
            self._clock.save(self._store, at_once=not continues)
            for tree in touched:
                outcomes.read_replies(tree, self._log)
                self._scheduler.note_change(tree)
                self._dispatcher.note_change(tree)
            if continues and not self._clock.why_stopped:
                for tree, attempt in self._scheduler.open_requests(self._requests.room, self._dispatcher.is_preparing):
                    self._requests.add(tree, attempt)
                    self._dispatcher.note_change(tree)
        if continues:
            self._log.publish()  # a warning about a task comes before its first request
            if not self._clock.why_stopped:
                self._requests.send()
            self._dispatcher.fill(self._scheduler.is_searching)
        self._dispatcher.log_pool_notes()
        self._log.publish()
        self._status.report()


def _adopt_environment(store: Store, machine: Machine, judges: bool, log: ProgressLog) -> None:
    """Makes this machine's environment the run's, and tells the user what differs from the last one."""
    here, before = machine.environment, store.environment
    unjudged = f"No GPU is used, and replies are not judged. Prompts describe the {machine.gpu.name}."
    log.add(*machine.notes if judges else [unjudged if before else f"{unjudged} --gpu names another."])
    if here and here != before:
        store.set_environment(here)
        if before:
            differences = (
                f"{name} from {getattr(was, 'name', was)} to {getattr(now, 'name', now)}"
                for name, was in before
                if was != (now := getattr(here, name))
            )
            log.add(
                f"Changed since the run was measured: {', '.join(differences)}. "
                "Its kernels are judged afresh, and the earlier times are kept apart."
            )
    log.publish()


def _is_not_a_reply(event: Event) -> bool:
    return not isinstance(event, RequestResult) or isinstance(event.outcome, Exception)
