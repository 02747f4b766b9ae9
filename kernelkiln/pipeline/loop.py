"""The run's event loop. Models and GPUs work in other threads, and this one alone writes to the store.

All that it knows comes from the store, so resuming is starting again.
"""

import contextlib
import queue
import time
from collections.abc import Collection

from kernelkiln.errors import OutOfTime
from kernelkiln.evaluator.service import Machine, Pool
from kernelkiln.pipeline.budget import BudgetTracker
from kernelkiln.pipeline.clock import Clock
from kernelkiln.pipeline.llm.request_threads import Delivery, RequestThreads
from kernelkiln.pipeline.progress_log import ProgressLog
from kernelkiln.pipeline.run_toml import Chosen
from kernelkiln.pipeline.scheduling import outcomes
from kernelkiln.pipeline.scheduling.job_dispatcher import Finished, JobDispatcher
from kernelkiln.pipeline.scheduling.job_planner import JobPlanner
from kernelkiln.pipeline.scheduling.request_queue import RequestQueue
from kernelkiln.pipeline.scheduling.request_scheduler import RequestScheduler
from kernelkiln.pipeline.search.composer import Composer
from kernelkiln.pipeline.search.prompt_builder import Drafter
from kernelkiln.pipeline.search.similar import SimilarKernels
from kernelkiln.pipeline.search.tree import Tree
from kernelkiln.pipeline.signals import StopRequest, stops_posted_to
from kernelkiln.pipeline.status import StatusTracker, Watch
from kernelkiln.records import Reply
from kernelkiln.runs.storage.store import Store

IDLE_SECONDS = 1.0

Event = Delivery | Finished | StopRequest | str


class Loop:
    def __init__(
        self,
        store: Store,
        pool: Pool,
        machine: Machine,
        chosen: Chosen,
        clock: Clock,
        news: ProgressLog,
        watch: Watch | None,
    ) -> None:
        self._store, self._clock, self._news = store, clock, news
        settings, environment = store.settings, store.environment
        self._inbox: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._trees: dict[str, Tree] = {}
        purse = BudgetTracker(settings)
        for name in store.task_names:
            self._trees[name] = Tree(store, part := store.read_task(name), settings)
            for attempt in part.attempts:
                purse.count_earlier(attempt)
        gpu = environment.gpu if environment else machine.gpu
        drafter = Drafter(
            settings, gpu, None if settings.cold else SimilarKernels(self._trees, store.examples, gpu.name)
        )
        composer, agenda = Composer(settings, drafter), JobPlanner(settings, machine, chosen.confirm, chosen.judges)
        self._is_batch = settings.batch
        self._courier = RequestThreads(chosen.routes, self._inbox.put)
        self._routes = chosen.routes
        self._dispatcher = JobDispatcher(pool, agenda, news, self._inbox.put, len(machine.notes))
        waits_for_gpu = chosen.judges and bool(environment and not machine.environment)
        self._asker = RequestScheduler(settings, agenda, composer, purse, news, waits_for_gpu)
        self._outbox = RequestQueue(settings, self._courier, self._asker, composer, purse, news)
        self._lookout = StatusTracker(
            watch, settings, agenda, self._dispatcher, self._asker, self._courier, purse, clock
        )

    def work(self, tasks: Collection[str], too_long: Collection[int] = ()) -> None:
        """Does all that this machine can for the named tasks. A failure is raised once the rest is done."""
        trees = [self._trees[name] for name in tasks]
        self._asker.count_in(self._trees.values())
        self._lookout.begin(trees)
        with self._store.transaction():
            for tree in self._trees.values() if self._is_batch else trees:  # a batch holds every open request
                self._outbox.take_up(tree, too_long)
        with stops_posted_to(self._inbox.put), contextlib.closing(self._courier):
            self._advance(dict.fromkeys(trees), [])
            while self._dispatcher.is_busy or self._outbox.is_busy:
                self._handle(self._wait())
        with self._store.transaction():
            self._clock.keep(self._store)
            for tree in trees:
                lacked = self._dispatcher.given_up.get(tree)
                why = lacked or self._asker.why_stopped(tree) or self._clock.why_stopped
                self._store.set_stopped(tree.name, why and why.rstrip("."))
        self._lookout.report(is_last=True)
        if failure := self._outbox.failure or self._dispatcher.failure or self._asker.failure:
            raise failure

    def _wait(self) -> list[Event]:
        events = []
        with contextlib.suppress(queue.Empty):
            events.append(self._inbox.get(timeout=max(0, min(IDLE_SECONDS, self._clock.deadline - time.monotonic()))))
            while True:
                events.append(self._inbox.get_nowait())
        return events

    def _handle(self, events: list[Event]) -> None:
        touched: dict[Tree, None] = {}
        # Replies are paid for, so they are committed before anything is made of them.
        with self._store.transaction():
            for event in sorted(events, key=_is_no_reply):
                if isinstance(event, Delivery):
                    touched[tree := self._trees[event.attempt.task]] = None
                    self._outbox.receive(tree, event)
                    if isinstance(event.outcome, Reply) and (found := self._routes.note_answer(event.model)):
                        self._store.set_settings(self._store.settings.model_copy(update={"destination": found}))
                elif isinstance(event, str):
                    self._news.add(event)
        finished = [event for event in events if isinstance(event, Finished) and not event.future.exception()]
        errors = [event.future.exception() for event in events if isinstance(event, Finished)]
        stop = next((event for event in events if isinstance(event, StopRequest)), None)
        error = next(filter(None, errors), OutOfTime() if time.monotonic() >= self._clock.deadline else None)
        self._advance(touched, finished, goes_on=not (stop or error))
        if stop:
            stop.carry_out()
        if error:
            raise error

    def _advance(self, touched: dict[Tree, None], finished: list[Finished], goes_on: bool = True) -> None:
        with self._store.transaction():
            for event in finished:
                touched[event.tree] = None
                outcomes.record(self._store, event.tree, event.step, self._dispatcher.receive(event), self._news)
            touched |= dict.fromkeys(self._dispatcher.wake())
            self._clock.keep(self._store, now=not goes_on)
            for tree in touched:
                outcomes.read_replies(tree, self._news)
                self._asker.notice(tree)
                self._dispatcher.notice(tree)
            if goes_on and not self._clock.why_stopped:
                for tree, attempt in self._asker.ask(self._outbox.room, self._dispatcher.is_preparing):
                    self._outbox.add(tree, attempt)
                    self._dispatcher.notice(tree)
        if goes_on:
            if not self._clock.why_stopped:
                self._outbox.send()
            self._dispatcher.fill(self._asker.is_searching)
        self._dispatcher.pass_on_notes()
        self._news.publish()
        self._lookout.report()


def _is_no_reply(event: Event) -> bool:
    return not isinstance(event, Delivery) or isinstance(event.outcome, Exception)
