"""Sums what a run's replies cost. A count that the server left out, or a price that the user did, stays unknown."""

from collections.abc import Iterable

from kernelkiln.records import Attempt, Record
from kernelkiln.runs.attempt_summary import AttemptSummary
from kernelkiln.runs.views.formatting import counted


class Spending(Record):
    """Each sum covers the replies for which it is known. Recorded replies cost nothing, and are left out."""

    replies: int
    prompt_tokens: int | None
    completion_tokens: int | None
    cached_tokens: int | None
    reasoning_tokens: int | None
    money: float | None
    without_counts: int
    without_cost: int
    broken_tries: int = 0
    """How many tries of these replies' requests broke off. `money` includes them, and the counts above do not."""
    broken_tokens: int = 0

    def __str__(self) -> str:
        tokens = "tokens unknown"
        if self.prompt_tokens is not None or self.completion_tokens is not None:
            cached = f" ({self.cached_tokens:,} cached)" if self.cached_tokens else ""
            tokens = f"{self.prompt_tokens or 0:,} tokens in{cached} and {self.completion_tokens or 0:,} out"
            tokens += _unknown(self.without_counts)
        if self.broken_tries:
            tries = counted(self.broken_tries, "try", "tries")
            tokens += f"; about {self.broken_tokens:,} more in {tries} that broke off"
        money = "cost unknown" if self.money is None else f"cost {amount(self.money)}{_unknown(self.without_cost)}"
        return f"{counted(self.replies, 'reply', 'replies')}; {tokens}; {money}"


def amount(money: float) -> str:
    return f"{money:,.2f}" if money >= 0.1 else f"{money:.2g}"


def total_spending(attempts: Iterable[Attempt | AttemptSummary]) -> Spending:
    paid = [attempt.reply for attempt in attempts if attempt.reply and not attempt.recorded]
    costs = [reply.cost for reply in paid if reply.cost is not None]
    broken = [one for reply in paid for one in reply.broken_tries]

    def total(name: str) -> int | None:
        known = [count for reply in paid if (count := getattr(reply, name)) is not None]
        return sum(known) if known else None

    return Spending(
        replies=len(paid),
        **{name: total(name) for name in ("prompt_tokens", "completion_tokens", "cached_tokens", "reasoning_tokens")},
        money=sum(costs) + sum(one.cost or 0 for one in broken) if costs else None,
        without_counts=sum(None in (reply.prompt_tokens, reply.completion_tokens) for reply in paid),
        without_cost=len(paid) - len(costs),
        broken_tries=len(broken),
        broken_tokens=sum(one.prompt_tokens + one.completion_tokens for one in broken),
    )


def _unknown(count: int) -> str:
    return f", and unknown for {count}" if count else ""
