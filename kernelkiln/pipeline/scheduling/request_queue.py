"""A run's open requests, on their way to an endpoint and back."""

import math
from collections import Counter
from collections.abc import Collection

from kernelkiln.errors import KilnError, SetupError
from kernelkiln.pipeline.budget import BudgetTracker, tokens_used
from kernelkiln.pipeline.llm.failures import BrokenOff, TooLong
from kernelkiln.pipeline.llm.request_threads import Delivery, RequestThreads
from kernelkiln.pipeline.llm.retries import TRIES
from kernelkiln.pipeline.progress_log import ProgressLog
from kernelkiln.pipeline.scheduling.request_scheduler import RequestScheduler
from kernelkiln.pipeline.search.composer import Composer
from kernelkiln.pipeline.search.tree import Tree
from kernelkiln.prompts.render import count_tokens
from kernelkiln.records import RECORDED_MODEL, Attempt, BrokenTry, Model, Prompt, Reply, Settings

# A reply that broke off is asked for again at once. Each further break adds this much to the pause.
PAUSE_SECONDS = 5


class RequestQueue:
    """After a failure it sends nothing more, and the requests stay in the run for the next command."""

    def __init__(
        self,
        settings: Settings,
        courier: RequestThreads,
        asker: RequestScheduler,
        composer: Composer,
        purse: BudgetTracker,
        news: ProgressLog,
    ) -> None:
        self._courier, self._asker, self._purse, self._news = courier, asker, purse, news
        self._composer, self._is_batch = composer, settings.batch
        self._sends = not settings.batch and settings.roster[0].name not in (None, RECORDED_MODEL)
        self._capacity = sum(model.concurrency for model in settings.roster)
        self._unsent: dict[int, tuple[Tree, Model]] = {}
        self._breaks: Counter[int] = Counter()
        self.failure: Exception | None = None

    @property
    def is_busy(self) -> bool:
        return self._courier.in_flight.total() > 0

    @property
    def room(self) -> float:
        """A prompt is written only when it can go, so that it knows all that can be known by then."""
        if not self._sends:
            return math.inf
        return 0 if self.failure else self._capacity - self._courier.in_flight.total() - len(self._unsent)

    def take_up(self, tree: Tree, too_long: Collection[int]) -> None:
        """The requests that an earlier command left open. Those for a model that has since gone get another."""
        for attempt in [tree.attempt(node.id) for node in tree.nodes.values() if node.status == "needs_reply"]:
            model = self._composer.model_for(tree, attempt)
            if model.name != attempt.model and (self._sends or self._is_batch):
                attempt = tree.revise(attempt, model=model.name)
            elif attempt.id in too_long:
                attempt = self._asker.shorten(tree, attempt, model, "The batch found a prompt too long.") or attempt
            self.add(tree, attempt)

    def add(self, tree: Tree, attempt: Attempt) -> None:
        """An older request has its share of the budget before a new one. A batch's may be submitted already."""
        model = self._composer.model_for(tree, attempt)
        if self._sends:
            self._unsent[attempt.id] = (tree, model)
        if attempt.prompt and not self._affords(attempt.id, attempt.prompt, model) and self._is_batch:
            self._purse.reserve(attempt.id, self._purse.expected(attempt.prompt, model))
            self._news.of_attempt(attempt, f"its request stays in the batch, though {self._asker.shortfall}")

    def send(self) -> None:
        """Only what is committed, so that every reply has a request to belong to."""
        for number, (tree, model) in list(self._unsent.items()):
            if self.failure or not self._courier.has_room(model):
                continue
            attempt = tree.attempt(number)
            assert attempt.prompt
            if not self._affords(number, attempt.prompt, model):
                continue
            try:
                self._courier.send(attempt, model, PAUSE_SECONDS * max(0, self._breaks[number] - 1))
            except KilnError as error:
                self.failure = error
                continue
            del self._unsent[number]
            self._news.of_attempt(attempt, f"asked {model.name} to {str(attempt.intent).replace('_', ' ')}")

    def receive(self, tree: Tree, delivery: Delivery) -> None:
        self._courier.receive(delivery)
        attempt, outcome = delivery.attempt, delivery.outcome
        self._purse.release(attempt.id)
        if isinstance(outcome, Reply):
            self._purse.pay(tree.update(attempt.id, reply=outcome))
        elif isinstance(outcome, TooLong):
            if shorter := self._asker.shorten(tree, attempt, delivery.model, str(outcome)):
                self.add(tree, shorter)
        elif isinstance(outcome, BrokenOff):
            self._try_again(tree, attempt, delivery.model, outcome)
        else:
            self._fail(delivery.model, outcome)

    def _try_again(self, tree: Tree, attempt: Attempt, model: Model, error: BrokenOff) -> None:
        """The broken try is paid for first, so the next one goes only if the budget still has room."""
        assert attempt.prompt
        sent, came = tokens_used(attempt.prompt, error.partial, model)
        came = max(came, count_tokens(error.partial.text))  # the server's count may be from the stream's start
        cost = model.prices.of(sent, came) if model.prices else None
        broken = BrokenTry(prompt_tokens=sent, completion_tokens=came, cost=cost)
        prompt = attempt.prompt.model_copy(update={"broken_tries": (*attempt.prompt.broken_tries, broken)})
        self._purse.pay_for_broken(tree.update(attempt.id, prompt=prompt), broken)
        self._breaks[attempt.id] += 1
        self._news.of_attempt(attempt, f"the reply broke off after about {came:,} tokens. {error}")
        if self._breaks[attempt.id] >= TRIES:
            self._fail(model, SetupError(f"The reply to attempt {attempt.id} broke off {TRIES} times. {error}"))
            return
        self._unsent[attempt.id] = (tree, model)
        if not self._affords(attempt.id, prompt, model):
            self._news.of_attempt(attempt, f"its request waits, since {self._asker.shortfall}")

    def _fail(self, model: Model, error: Exception) -> None:
        if not self.failure:
            self.failure = error
            self._news.add(f"{model.name} failed, so no more requests are sent. {error}")

    def _affords(self, number: int, prompt: Prompt, model: Model) -> bool:
        if not self._purse.holds(number):
            if shortfall := self._purse.shortfall(charge := self._purse.expected(prompt, model)):
                self._asker.shortfall = shortfall
                return False
            self._purse.reserve(number, charge)
        return True
