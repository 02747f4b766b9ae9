"""Holds a run to its budgets. An open request counts at the most that it is expected to cost."""

from collections import defaultdict
from typing import NamedTuple

from kernelkiln.pipeline.llm.partial import LENGTH
from kernelkiln.prompts.render import count_tokens, prompt_tokens
from kernelkiln.records import Attempt, BrokenTry, Model, Prompt, Reply, Settings
from kernelkiln.runs.spending import amount

# Until a model has given a reply. A kernel with its launcher is about this long, and reasoning comes on top.
ASSUMED_REPLY_TOKENS = 4000


class Charge(NamedTuple):
    attempts: int = 0
    tokens: int = 0
    money: float = 0

    def plus(self, *others: "Charge") -> "Charge":
        attempts, tokens, money = zip(self, *others, strict=True)
        return Charge(sum(attempts), sum(tokens), sum(money))


def tokens_used(prompt: Prompt, reply: Reply, model: Model | None) -> tuple[int, int]:
    """In and out. Counts that the server left out are estimated, or the budget would not hold."""
    sent = prompt_tokens(prompt) if reply.prompt_tokens is None else reply.prompt_tokens
    if reply.completion_tokens is not None:
        return sent, reply.completion_tokens
    if reply.finish_reason == LENGTH and model and model.max_tokens:
        return sent, model.max_tokens  # which hidden reasoning can use up without any text
    return sent, count_tokens(reply.text, reply.reasoning or "")


class BudgetTracker:
    def __init__(self, settings: Settings) -> None:
        self._budget, self._models = settings.budget, {model.name: model for model in settings.roster}
        self._writing_to_cache: set[str | None] = set()
        self._longest: dict[str | None, int] = {}
        self._reserved: dict[int, Charge] = {}
        self.spent = Charge()
        self.spent_on: dict[str, Charge] = defaultdict(Charge)
        self.is_estimated = False
        """Some reply came without counts."""

    def count_earlier(self, attempt: Attempt) -> None:
        """Counts all that earlier commands spent on an attempt."""
        self.pay(attempt)
        for broken in attempt.prompt.broken_tries if attempt.prompt else ():
            self.pay_for_broken(attempt, broken)

    def pay(self, attempt: Attempt) -> None:
        if not (attempt.reply and attempt.prompt) or attempt.recorded:
            return
        reply = attempt.reply
        sent, came = tokens_used(attempt.prompt, reply, self._models.get(attempt.model))
        self._longest[attempt.model] = max(came, self._longest.get(attempt.model, 0))
        if reply.cache_write_tokens:
            self._writing_to_cache.add(attempt.model)
        self._spend(attempt, 1, sent, came, reply.cost)
        self.is_estimated |= None in (reply.prompt_tokens, reply.completion_tokens)

    def pay_for_broken(self, attempt: Attempt, broken: BrokenTry) -> None:
        """It uses tokens and money, and no attempt."""
        self._spend(attempt, 0, broken.prompt_tokens, broken.completion_tokens, broken.cost)
        self.is_estimated = True

    def _spend(self, attempt: Attempt, replies: int, sent: int, came: int, money: float | None) -> None:
        if money is None:
            model = self._models.get(attempt.model)
            money = model.prices.of(sent, came) if model and model.prices else 0
        charge = Charge(replies, sent + came, money)
        self.spent, self.spent_on[attempt.task] = self.spent.plus(charge), self.spent_on[attempt.task].plus(charge)

    def expected(self, prompt: Prompt, model: Model) -> Charge:
        sent, coming = prompt_tokens(prompt), model.max_tokens or self._longest.get(model.name, ASSUMED_REPLY_TOKENS)
        written = sent if model.name in self._writing_to_cache else 0
        return Charge(1, sent + coming, model.prices.of(sent, coming, written_tokens=written) if model.prices else 0)

    def reserve(self, attempt: int, charge: Charge) -> None:
        self._reserved[attempt] = charge

    def holds(self, attempt: int) -> bool:
        return attempt in self._reserved

    def release(self, attempt: int) -> None:
        self._reserved.pop(attempt, None)

    def shortfall(self, charge: Charge) -> str | None:
        """The words for the budget that has no room for it."""
        budget = self._budget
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
        """How many such requests each task could make."""
        limits = (self._budget.attempts, self._budget.tokens, self._budget.money)
        counts = (
            limit / each / tasks for limit, each in zip(limits, charge, strict=True) if limit is not None and each
        )
        return min(counts, default=float("inf"))
