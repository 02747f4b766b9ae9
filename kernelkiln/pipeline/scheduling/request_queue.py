"""Sends a run's open requests to their models, and stores the replies."""

import math
from collections import Counter
from collections.abc import Collection

from kernelkiln.errors import KilnError, SetupError
from kernelkiln.pipeline.budget import BudgetTracker, tokens_used
from kernelkiln.pipeline.llm.request_threads import RequestResult, RequestThreads
from kernelkiln.pipeline.llm.retries import TRIES, PromptTooLong, ReplyInterrupted
from kernelkiln.pipeline.progress_log import ProgressLog
from kernelkiln.pipeline.scheduling.request_scheduler import RequestScheduler
from kernelkiln.pipeline.search.prompt_builder import RequestComposer
from kernelkiln.pipeline.search.tree import Tree
from kernelkiln.prompts.render import count_tokens
from kernelkiln.records import RECORDED_MODEL, Attempt, BrokenTry, Model, Reply, Settings

# A reply that broke off is asked for again at once. Each further break adds this much to the pause.
PAUSE_SECONDS = 5


class RequestQueue:
    """Queues requests and sends them. After a failure it sends no more, and the rest wait for the next command."""

    def __init__(
        self,
        settings: Settings,
        threads: RequestThreads,
        scheduler: RequestScheduler,
        composer: RequestComposer,
        budget: BudgetTracker,
        log: ProgressLog,
    ) -> None:
        self._threads, self._scheduler, self._budget, self._log = threads, scheduler, budget, log
        self._composer, self._is_batch = composer, settings.batch
        self._sends = not settings.batch and settings.resolved_models[0].name not in (None, RECORDED_MODEL)
        self._capacity = sum(model.concurrency for model in settings.resolved_models)
        self._unsent: dict[int, tuple[Tree, Model]] = {}
        self._breaks: Counter[int] = Counter()
        self.failure: Exception | None = None

    @property
    def is_busy(self) -> bool:
        return self._threads.in_flight.total() > 0

    @property
    def room(self) -> float:
        """How many new requests could be sent now. A prompt is written only then, so it has the latest verdicts."""
        if not self._sends:
            return math.inf
        return 0 if self.failure else self._capacity - self._threads.in_flight.total() - len(self._unsent)

    def resume(self, tree: Tree, too_long: Collection[int]) -> None:
        """Queues the requests that an earlier command left open. One whose model has left the run gets another."""
        for attempt in [tree.attempt(node.id) for node in tree.nodes.values() if node.status == "needs_reply"]:
            model = self._composer.model_for(tree, attempt)
            if model.name != attempt.model and (self._sends or self._is_batch):
                attempt = tree.revise(attempt, model=model.name)
            elif attempt.id in too_long:
                attempt = self._scheduler.shorten(tree, attempt, model, "The batch found a prompt too long.") or attempt
            self.add(tree, attempt)

    def add(self, tree: Tree, attempt: Attempt) -> None:
        """Queues a request and reserves its cost. A batch's request stays regardless: it may be submitted already."""
        model = self._composer.model_for(tree, attempt)
        if self._sends:
            self._unsent[attempt.id] = (tree, model)
        if attempt.prompt and not self._budget.try_reserve(attempt.id, attempt.prompt, model) and self._is_batch:
            self._budget.reserve(attempt.id, self._budget.expected(attempt.prompt, model))
            self._log.add_for_attempt(attempt, f"its request stays in the batch, though {self._budget.shortfall}")

    def send(self) -> None:
        """Sends the queued requests. Call it only after a commit, so that every reply has a stored request."""
        for number, (tree, model) in list(self._unsent.items()):
            if self.failure or not self._threads.has_room(model):
                continue
            attempt = tree.attempt(number)
            assert attempt.prompt
            if not self._budget.try_reserve(number, attempt.prompt, model):
                continue
            try:
                self._threads.send(attempt, model, PAUSE_SECONDS * max(0, self._breaks[number] - 1))
            except KilnError as error:
                self.failure = error
                continue
            del self._unsent[number]
            self._log.add_for_attempt(attempt, f"asked {model.name} to {str(attempt.intent).replace('_', ' ')}")

    def receive(self, tree: Tree, delivery: RequestResult) -> None:
        self._threads.receive(delivery)
        attempt, outcome = delivery.attempt, delivery.outcome
        self._budget.release(attempt.id)
        if isinstance(outcome, Reply):
            self._budget.pay(tree.update(attempt.id, reply=outcome))
        elif isinstance(outcome, PromptTooLong):
            if shorter := self._scheduler.shorten(tree, attempt, delivery.model, str(outcome)):
                self.add(tree, shorter)
        elif isinstance(outcome, ReplyInterrupted):
            self._try_again(tree, attempt, delivery.model, outcome)
        else:
            self._fail(delivery.model, outcome)

    def _try_again(self, tree: Tree, attempt: Attempt, model: Model, error: ReplyInterrupted) -> None:
        """Pays for a broken try first, so that the next one is sent only if the budget still has room."""
        assert attempt.prompt
        tokens_in, tokens_out = tokens_used(attempt.prompt, error.partial, model)
        tokens_out = max(tokens_out, count_tokens(error.partial.text))  # the server may have counted only the start
        cost = model.prices.of(tokens_in, tokens_out) if model.prices else None
        broken = BrokenTry(prompt_tokens=tokens_in, completion_tokens=tokens_out, cost=cost)
        prompt = attempt.prompt.model_copy(update={"broken_tries": (*attempt.prompt.broken_tries, broken)})
        self._budget.pay_for_broken(tree.update(attempt.id, prompt=prompt), broken)
        self._breaks[attempt.id] += 1
        self._log.add_for_attempt(attempt, f"the reply broke off after about {tokens_out:,} tokens. {error}")
        if self._breaks[attempt.id] >= TRIES:
            self._fail(model, SetupError(f"The reply to attempt {attempt.id} broke off {TRIES} times. {error}"))
            return
        self._unsent[attempt.id] = (tree, model)
        if not self._budget.try_reserve(attempt.id, prompt, model):
            self._log.add_for_attempt(attempt, f"its request waits, since {self._budget.shortfall}")

    def _fail(self, model: Model, error: Exception) -> None:
        if not self.failure:
            self.failure = error
            self._log.add(f"{model.name} failed, so no more requests are sent. {error}")
