"""Chooses what to ask for next: a repair of what failed, a speed-up of the best, or a fresh idea."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kernelkiln.records import Attempt, Intent
from kernelkiln.runs.standing import rank

# A design that two repairs have not mended is seldom mended by a third.
MAX_REPAIRS = 2


class Move(NamedTuple):
    intent: Intent
    parent: Attempt | None = None


def next_round(attempts: Sequence[Attempt], size: int) -> list[Move]:
    return list(itertools.islice(itertools.chain(_repairs(attempts), _advances(attempts)), size))


def _repairs(attempts: Sequence[Attempt]) -> Iterator[Move]:
    by_id = {attempt.id: attempt for attempt in attempts}
    parents = {attempt.parent for attempt in attempts}

    def repairs_behind(attempt: Attempt) -> int:
        return 1 + repairs_behind(by_id[attempt.parent]) if attempt.intent == "repair" and attempt.parent else 0

    for attempt in reversed(attempts):
        mendable = attempt.failed and attempt.status not in ("no_code", "bad_task")
        # Advice may be about no fault at all, so a model that has heard it and kept its design is not asked again.
        advised = attempt.advice and not (
            attempt.intent == "repair" and attempt.parent and by_id[attempt.parent].advice
        )
        is_open = attempt.origin == "model" and attempt.id not in parents
        if is_open and (mendable or advised) and repairs_behind(attempt) < MAX_REPAIRS:
            yield Move("repair", attempt)


def _advances(attempts: Sequence[Attempt]) -> Iterator[Move]:
    """The model starts with designs of its own. After that the leaders are refined, a seed among them."""
    ranking = rank(attempts)
    if not ranking or not any(attempt.origin == "model" for attempt in attempts):
        return itertools.repeat(Move("propose"))
    return (Move("speed_up", attempt) for attempt in itertools.cycle(ranking))
