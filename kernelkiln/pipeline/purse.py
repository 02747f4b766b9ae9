"""Holds a run to its budgets. An open request counts at the most that it is expected to cost."""

from collections import defaultdict
from typing import NamedTuple

from kernelkiln.prompts.render import count_tokens, prompt_tokens
from kernelkiln.records import Attempt, Model, Prompt, Settings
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


class Purse:
    def __init__(self, settings: Settings) -> None:
        self._budget, self._roster = settings.budget, settings.roster
        self._longest: dict[str | None, int] = {}
        self._reserved: dict[int, Charge] = {}
        self.spent = Charge()
        self.spent_on: dict[str, Charge] = defaultdict(Charge)
        self.is_estimated = False
        """Some reply came without counts."""

    def pay(self, attempt: Attempt) -> None:
        """Counts that the server left out are estimated from the text, or the budget would not hold."""
        if not (attempt.reply and attempt.prompt) or attempt.recorded:
            return
        reply = attempt.reply
        sent = prompt_tokens(attempt.prompt) if reply.prompt_tokens is None else reply.prompt_tokens
        came = (
            count_tokens(reply.text, reply.reasoning or "")
            if reply.completion_tokens is None
            else reply.completion_tokens
        )
        money = reply.cost
        if money is None:
            prices = next((model.prices for model in self._roster if model.name == attempt.model), None)
            money = prices.of(sent, came) if prices else 0
        self._longest[attempt.model] = max(came, self._longest.get(attempt.model, 0))
        charge = Charge(1, sent + came, money)
        self.spent, self.spent_on[attempt.task] = self.spent.plus(charge), self.spent_on[attempt.task].plus(charge)
        self.is_estimated |= None in (reply.prompt_tokens, reply.completion_tokens)

    def expected(self, prompt: Prompt, model: Model) -> Charge:
        sent, coming = prompt_tokens(prompt), model.max_tokens or self._longest.get(model.name, ASSUMED_REPLY_TOKENS)
        return Charge(1, sent + coming, model.prices.of(sent, coming) if model.prices else 0)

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
