"""Who leads, who ties, who has won, and who must be measured again before that is known."""

from collections.abc import Iterable, Sequence
from typing import Protocol, TypeVar

from kernelkiln.records import Attempt, Interval, Sanitized

# Each holds a process on the GPU while they take turns.
MAX_FINALISTS = 3


class Standing(Protocol):
    """An attempt, or the search's summary of one."""

    @property
    def id(self) -> int: ...
    @property
    def origin(self) -> str: ...
    @property
    def same_as(self) -> int | None: ...
    @property
    def time_us(self) -> float | None: ...
    @property
    def interval_us(self) -> Interval | None: ...
    @property
    def confirmed_in(self) -> int | None: ...
    @property
    def sanitizer(self) -> Sanitized | None: ...


Entry = TypeVar("Entry", bound=Standing)


def rank(attempts: Iterable[Entry]) -> list[Entry]:
    """Those that passed on a GPU, fastest first."""
    passed = (attempt for attempt in attempts if attempt.time_us and not attempt.same_as)
    return sorted(passed, key=lambda attempt: (attempt.time_us, attempt.id))


def ties(first: Standing, second: Standing) -> bool:
    return not (_interval(first).beats(_interval(second)) or _interval(second).beats(_interval(first)))


def last_confirmation(attempts: Iterable[Standing]) -> int:
    """0 if there has been none."""
    return max(map(_confirmation, attempts), default=0)


def confirmed_leader(attempts: Sequence[Entry]) -> Entry | None:
    """Of those measured together last, the most senior that ties with the fastest."""
    last = last_confirmation(attempts)
    measured = rank(attempt for attempt in attempts if last and _confirmation(attempt) == last)
    return min((attempt for attempt in measured if ties(attempt, measured[0])), key=_seniority, default=None)


def winner(attempts: Sequence[Attempt]) -> Attempt | None:
    fastest = next(iter(rank(attempts)), None)
    if fastest and fastest.verdict and fastest.verdict.environment and fastest.verdict.environment.judge == 1:
        return fastest  # that judge confirmed nothing, and its runs keep their winners
    leader = confirmed_leader(attempts)
    if leader and leader.sanitizer:
        return leader
    # The last winner stands until the one that beat it has passed the sanitizer too.
    return max(rank(attempt for attempt in attempts if attempt.sanitizer), key=_confirmation, default=None)


def finalists(attempts: Sequence[Entry]) -> list[Entry]:
    """Those to measure together next. A kernel challenges once, unless it lost to one that was then refused."""
    holder, last = confirmed_leader(attempts), last_confirmation(attempts)

    def challenges(attempt: Standing) -> bool:
        if not holder:
            return True
        if not _confirmation(attempt):
            return (attempt.time_us or 0) < _interval(holder).low
        # The count ends it even for kernels whose times swing.
        return _confirmation(attempt) < last < 2 * len(attempts) and _interval(attempt).beats(_interval(holder))

    challengers = list(filter(challenges, rank(attempts)))
    if not challengers:
        return []
    fastest, *others = challengers
    level = sorted((attempt for attempt in others if ties(attempt, fastest)), key=_seniority)
    return [*filter(None, [holder]), fastest, *level][:MAX_FINALISTS]


def is_settled(attempts: Sequence[Standing]) -> bool:
    leader = confirmed_leader(attempts)
    return bool(leader and leader.sanitizer) and not finalists(attempts)


def _seniority(attempt: Standing) -> tuple[bool, int]:
    return attempt.origin != "seed", attempt.id


def _confirmation(attempt: Standing) -> int:
    return attempt.confirmed_in or 0


def _interval(attempt: Standing) -> Interval:
    assert attempt.interval_us
    return attempt.interval_us
