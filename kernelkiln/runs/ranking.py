"""Who leads, who ties, who has won, and who must be measured again before that is known."""

from collections.abc import Iterable, Sequence
from typing import Protocol, TypeVar

from kernelkiln.records import Interval, Sanitized, Shape

# Each holds a process on the GPU while they take turns.
MAX_FINALISTS = 3
# What a second kernel must gain at a shape to be worth shipping. Both are past what two processes differ by.
SHAPE_GAIN, SHAPE_GAIN_US = 0.03, 0.2


class Ranking(Protocol):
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
    def shapes_us(self) -> tuple[float, ...]: ...
    @property
    def confirmed_in(self) -> int | None: ...
    @property
    def sanitizer(self) -> Sanitized | None: ...


class Stored(Ranking, Protocol):
    @property
    def judge(self) -> int | None: ...


Rival = TypeVar("Rival", bound=Ranking)
Kept = TypeVar("Kept", bound=Stored)


def rank(attempts: Iterable[Rival]) -> list[Rival]:
    """Those that passed on a GPU, fastest first."""
    passed = (attempt for attempt in attempts if attempt.time_us and not attempt.same_as)
    return sorted(passed, key=lambda attempt: (attempt.time_us, attempt.id))


def ties(first: Ranking, second: Ranking) -> bool:
    return not (_interval(first).beats(_interval(second)) or _interval(second).beats(_interval(first)))


def last_confirmation(attempts: Iterable[Ranking]) -> int:
    """0 if there has been none."""
    return max(map(_confirmation, attempts), default=0)


def confirmed_leader(attempts: Sequence[Rival]) -> Rival | None:
    """Of those measured together last, the most senior that ties with the fastest."""
    last = last_confirmation(attempts)
    measured = rank(attempt for attempt in attempts if last and _confirmation(attempt) == last)
    return min((attempt for attempt in measured if ties(attempt, measured[0])), key=_seniority, default=None)


def winner(attempts: Sequence[Kept]) -> Kept | None:
    fastest = next(iter(rank(attempts)), None)
    if fastest and fastest.judge == 1:
        return fastest  # that judge confirmed nothing, and its runs keep their winners
    leader = confirmed_leader(attempts)
    if leader and leader.sanitizer:
        return leader
    # The last winner stands until the one that beat it has passed the sanitizer too.
    return max(rank(attempt for attempt in attempts if attempt.sanitizer), key=_confirmation, default=None)


def ranking(attempts: Iterable[Rival], first: Rival | None) -> list[Rival]:
    """`first`, which is their winner, and then the fastest first."""
    return sorted(rank(attempts), key=lambda attempt: attempt is not first)


def tied_with_first(ranked: Sequence[Rival]) -> list[Rival]:
    return [attempt for attempt in ranked[1:] if ties(attempt, ranked[0])]


def finalists(attempts: Sequence[Rival]) -> list[Rival]:
    """Those to measure together next. A kernel challenges once, unless it lost to one that was then refused."""
    holder, last = confirmed_leader(attempts), last_confirmation(attempts)

    def challenges(attempt: Ranking) -> bool:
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


def by_shape(first: Rival, others: Sequence[Rival]) -> list[Rival]:
    """For each timed shape: `first`, unless one of the others is clearly faster there."""
    chosen = []
    for place, time_us in enumerate(first.shapes_us):
        best = min([first, *others], key=lambda attempt: attempt.shapes_us[place])
        gain_us = time_us - best.shapes_us[place]
        chosen.append(best if gain_us > max(SHAPE_GAIN * time_us, SHAPE_GAIN_US) else first)
    return chosen


def is_verified(attempt: Ranking) -> bool:
    return bool(attempt.confirmed_in and attempt.sanitizer)


def shipped(first: Rival, ranked: Iterable[Rival]) -> list[Rival]:
    """For each timed shape: the winner, or a specialist that has been verified."""
    return by_shape(first, list(filter(is_verified, ranked)))


def shapes_held(first: Rival, ranked: Iterable[Rival], shapes: Iterable[Shape]) -> dict[int, list[str]]:
    """By attempt, the timed shapes at which it ships. The winner comes first, though it may hold none."""
    held: dict[int, list[str]] = {first.id: []}
    for shape, attempt in zip(shapes, shipped(first, ranked), strict=False):
        held.setdefault(attempt.id, []).append(shape.name)
    return held


def specialists(attempts: Sequence[Rival]) -> list[Rival]:
    """Those that an export would use at some shape beside a settled winner, once they have been verified too."""
    leader, ranked = confirmed_leader(attempts), rank(attempts)
    if not (leader and is_settled(attempts)):
        return []
    wanted = (by_shape(holder, ranked)[place] for place, holder in enumerate(shipped(leader, ranked)))
    return list({attempt.id: attempt for attempt in wanted if not is_verified(attempt)}.values())


def is_settled(attempts: Sequence[Ranking]) -> bool:
    leader = confirmed_leader(attempts)
    return bool(leader and leader.sanitizer) and not finalists(attempts)


def awaits_confirming(attempts: Sequence[Ranking]) -> bool:
    return bool(rank(attempts)) and not is_settled(attempts)


def _seniority(attempt: Ranking) -> tuple[bool, int]:
    return attempt.origin != "seed", attempt.id


def _confirmation(attempt: Ranking) -> int:
    return attempt.confirmed_in or 0


def _interval(attempt: Ranking) -> Interval:
    assert attempt.interval_us
    return attempt.interval_us
