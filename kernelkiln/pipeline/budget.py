"""Holds a run to its budgets and its time limit. An open request counts at the most that it is expected to cost."""

import math
import time
from collections import defaultdict
from typing import NamedTuple

from kernelkiln.errors import OutOfTime
from kernelkiln.pipeline.llm.replies import LENGTH
from kernelkiln.prompts.render import count_tokens, prompt_tokens
from kernelkiln.records import Attempt, BrokenTry, Model, Prompt, Reply, Settings
from kernelkiln.runs.spending import amount
from kernelkiln.runs.storage.store import Store

# A reply's assumed length until its model has given one. This fits a kernel with its launcher; reasoning comes on top.
ASSUMED_REPLY_TOKENS = 4000
# The last part of a budget of hours is kept for the requests in flight, and for confirming winners.
CLOSING_SHARE, MAX_CLOSING_SECONDS = 0.1, 1800
# The time used is saved at this interval, so a killed command leaves at most this much uncounted.
SAVE_SECONDS = 10


class StopReason(NamedTuple):
    """Why a task gets no more requests."""

    text: str
    is_budget: bool = False


class Charge(NamedTuple):
    attempts: int = 0
    tokens: int = 0
    money: float = 0

    def plus(self, *others: "Charge") -> "Charge":
        attempts, tokens, money = zip(self, *others, strict=True)
        return Charge(sum(attempts), sum(tokens), sum(money))


def tokens_used(prompt: Prompt, reply: Reply, model: Model | None) -> tuple[int, int]:
    """Returns a reply's tokens in and out. Counts that the server left out are estimated, so the budget holds."""
    tokens_in = prompt_tokens(prompt) if reply.prompt_tokens is None else reply.prompt_tokens
    if reply.completion_tokens is not None:
        return tokens_in, reply.completion_tokens
    if reply.finish_reason == LENGTH and model and model.max_tokens:
        return tokens_in, model.max_tokens  # hidden reasoning can use up the limit without any text
    return tokens_in, count_tokens(reply.text, reply.reasoning or "")


class BudgetTracker:
    """Counts the attempts, tokens and money that are spent, and those reserved for open requests."""

    def __init__(self, settings: Settings) -> None:
        self._limits, self._models = settings.budget, {model.name: model for model in settings.resolved_models}
        self._writing_to_cache: set[str | None] = set()
        self._longest_reply: dict[str | None, int] = {}
        self._reserved: dict[int, Charge] = {}
        self.spent = Charge()
        self.spent_on: dict[str, Charge] = defaultdict(Charge)
        self.is_estimated = False
        self.shortfall: str | None = None
        """Which budget had no room for the request that was last turned down, until a new request fits."""

    def count_earlier(self, attempt: Attempt) -> None:
        """Counts all that earlier commands spent on an attempt."""
        self.pay(attempt)
        for broken in attempt.prompt.broken_tries if attempt.prompt else ():
            self.pay_for_broken(attempt, broken)

    def pay(self, attempt: Attempt) -> None:
        if not (attempt.reply and attempt.prompt) or attempt.recorded:
            return
        reply = attempt.reply
        tokens_in, tokens_out = tokens_used(attempt.prompt, reply, self._models.get(attempt.model))
        self._longest_reply[attempt.model] = max(tokens_out, self._longest_reply.get(attempt.model, 0))
        if reply.cache_write_tokens:
            self._writing_to_cache.add(attempt.model)
        self._spend(attempt, 1, tokens_in, tokens_out, reply.cost)
        self.is_estimated |= None in (reply.prompt_tokens, reply.completion_tokens)

    def pay_for_broken(self, attempt: Attempt, broken: BrokenTry) -> None:
        """Counts a try whose reply broke off. It uses tokens and money, but no attempt."""
        self._spend(attempt, 0, broken.prompt_tokens, broken.completion_tokens, broken.cost)
        self.is_estimated = True

    def _spend(self, attempt: Attempt, replies: int, tokens_in: int, tokens_out: int, money: float | None) -> None:
        if money is None:
            model = self._models.get(attempt.model)
            money = model.prices.of(tokens_in, tokens_out) if model and model.prices else 0
        charge = Charge(replies, tokens_in + tokens_out, money)
        self.spent, self.spent_on[attempt.task] = self.spent.plus(charge), self.spent_on[attempt.task].plus(charge)

    def expected(self, prompt: Prompt, model: Model) -> Charge:
        tokens_in = prompt_tokens(prompt)
        tokens_out = model.max_tokens or self._longest_reply.get(model.name, ASSUMED_REPLY_TOKENS)
        written = tokens_in if model.name in self._writing_to_cache else 0
        money = model.prices.of(tokens_in, tokens_out, written_tokens=written) if model.prices else 0
        return Charge(1, tokens_in + tokens_out, money)

    def has_room(self, charge: Charge) -> bool:
        """Whether a new request fits. If it does not, `shortfall` says why."""
        self.shortfall = self._exceeded(charge)
        return not self.shortfall

    def reserve(self, attempt: int, charge: Charge) -> None:
        self._reserved[attempt] = charge

    def try_reserve(self, attempt: int, prompt: Prompt, model: Model) -> bool:
        """Reserves for an open request that has no reservation yet. If it does not fit, `shortfall` says why."""
        if attempt not in self._reserved:
            if exceeded := self._exceeded(charge := self.expected(prompt, model)):
                self.shortfall = exceeded
                return False
            self.reserve(attempt, charge)
        return True

    def release(self, attempt: int) -> None:
        self._reserved.pop(attempt, None)

    def _exceeded(self, charge: Charge) -> str | None:
        """Names the budget that has no room for the charge, or returns None if all have."""
        budget = self._limits
        if (budget.attempts, budget.tokens, budget.money) == (None, None, None):
            return None
        total = self.spent.plus(charge, *self._reserved.values())
        if budget.attempts is not None and total.attempts > budget.attempts:
            return f"the budget of {budget.attempts} attempts is used"
        if budget.tokens is not None and total.tokens > budget.tokens:
            return f"the budget of {budget.tokens:,} tokens has no room for a request of about {charge.tokens:,}"
        if budget.money is not None and total.money > budget.money:
            return f"the budget of {amount(budget.money)} has no room for a request of about {amount(charge.money)}"
        return None

    def even_share(self, charge: Charge, tasks: int) -> float:
        """Returns how many requests of this cost each task could make, if the budgets were split evenly."""
        limits = (self._limits.attempts, self._limits.tokens, self._limits.money)
        counts = (
            limit / each / tasks for limit, each in zip(limits, charge, strict=True) if limit is not None and each
        )
        return min(counts, default=float("inf"))


class Clock:
    """Tracks a command's time limit, and the budget of hours that all the run's commands share."""

    def __init__(self, began: float, max_minutes: float | None, hours: float | None, earlier_seconds: float) -> None:
        """`began` is the command's monotonic start, and `earlier_seconds` what the run had used by then."""
        self._began, self._earlier, self._saved = began, earlier_seconds, began
        self._max_minutes, self._hours = max_minutes, hours
        budget = 3600 * (hours or math.inf)
        self._budget_ends = began + budget - earlier_seconds
        self._closing = self._budget_ends - min(CLOSING_SHARE * budget, MAX_CLOSING_SECONDS)
        self.deadline = min(self._budget_ends, began + 60 * (max_minutes or math.inf))

    @property
    def why_stopped(self) -> StopReason | None:
        is_used = time.monotonic() >= self._closing
        return StopReason(f"the budget of {self._hours:g} hours is used", is_budget=True) if is_used else None

    @property
    def stop_message(self) -> str:
        if self.deadline == self._budget_ends:
            return f"Stopped at the budget of {self._hours:g} hours. Raise it to go on."
        return f"Stopped at the limit of {self._max_minutes:g} minutes. Repeat the command to go on."

    def check(self) -> None:
        if time.monotonic() >= self.deadline:
            raise OutOfTime

    def save(self, store: Store, at_once: bool = True) -> None:
        if at_once or time.monotonic() - self._saved >= SAVE_SECONDS:
            self._saved = time.monotonic()
            store.set_seconds(self._earlier + self._saved - self._began)
