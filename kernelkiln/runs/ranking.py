"""Decides which attempt leads, ties or wins, and which must be measured again before that is known."""

from collections.abc import Iterable, Sequence

from kernelkiln.records import Attempt, Interval, Shape
from kernelkiln.runs.attempt_summary import AttemptOrSummary, AttemptSummary

# Each finalist keeps a process on the GPU throughout their interleaved measurement.
MAX_FINALISTS = 3
# What a second kernel must gain at a shape to be worth shipping. Both exceed the noise between two processes.
SHAPE_GAIN, SHAPE_GAIN_US = 0.03, 0.2


def rank(attempts: Iterable[AttemptOrSummary]) -> list[AttemptOrSummary]:
    """Returns the attempts that passed on a GPU, without copies, fastest first."""
    passed = (attempt for attempt in attempts if attempt.time_us and not attempt.same_as)
    return sorted(passed, key=lambda attempt: (attempt.time_us, attempt.id))


def ties(first: AttemptOrSummary, second: AttemptOrSummary) -> bool:
    return not (_interval(first).beats(_interval(second)) or _interval(second).beats(_interval(first)))


def last_confirmation(attempts: Iterable[AttemptOrSummary]) -> int:
    """Returns the number of the task's latest interleaved measurement, or 0 if there has been none."""
    return max(map(_confirmation, attempts), default=0)


def confirmed_leader(attempts: Sequence[AttemptOrSummary]) -> AttemptOrSummary | None:
    """Returns the latest measurement's fastest attempt, or a seed or an earlier attempt that ties with it."""
    last = last_confirmation(attempts)
    measured = rank(attempt for attempt in attempts if last and _confirmation(attempt) == last)
    return min((attempt for attempt in measured if ties(attempt, measured[0])), key=_seniority, default=None)


def winner(attempts: Sequence[AttemptOrSummary]) -> AttemptOrSummary | None:
    """Returns the attempt that has been both confirmed as the leader and sanitized, if any has."""
    fastest = next(iter(rank(attempts)), None)
    if fastest and fastest.judge == 1:
        return fastest  # judge 1 confirmed nothing, and its runs keep their winners
    leader = confirmed_leader(attempts)
    if leader and leader.sanitizer:
        return leader
    # The last winner stands until the one that beat it has passed the sanitizer too.
    return max(rank(attempt for attempt in attempts if attempt.sanitizer), key=_confirmation, default=None)


def ranking(attempts: Iterable[AttemptOrSummary], first: AttemptOrSummary | None) -> list[AttemptOrSummary]:
    """Returns the attempts that passed: `first`, which is their winner, and then the others from the fastest."""
    return sorted(rank(attempts), key=lambda attempt: attempt is not first)


def finalists(attempts: Sequence[AttemptSummary]) -> list[AttemptSummary]:
    """Returns the attempts to measure together next. Each challenges once, unless it lost to one later refused."""
    leader, last = confirmed_leader(attempts), last_confirmation(attempts)

    def challenges(attempt: AttemptSummary) -> bool:
        if not leader:
            return True
        if not _confirmation(attempt):
            return (attempt.time_us or 0) < _interval(leader).low
        # The bound on `last` ends the measurements even for kernels whose times swing.
        return _confirmation(attempt) < last < 2 * len(attempts) and _interval(attempt).beats(_interval(leader))

    challengers = list(filter(challenges, rank(attempts)))
    if not challengers:
        return []
    fastest, *others = challengers
    tied = sorted((attempt for attempt in others if ties(attempt, fastest)), key=_seniority)
    return [*filter(None, [leader]), fastest, *tied][:MAX_FINALISTS]


def by_shape(first: AttemptOrSummary, others: Sequence[AttemptOrSummary]) -> list[AttemptOrSummary]:
    """Returns an attempt for each timed shape: `first`, unless one of the others is clearly faster there."""
    chosen = []
    for place, time_us in enumerate(first.shapes_us):
        best = min(others, key=lambda attempt: attempt.shapes_us[place], default=first)
        gain_us = time_us - best.shapes_us[place]
        chosen.append(best if gain_us > max(SHAPE_GAIN * time_us, SHAPE_GAIN_US) else first)
    return chosen


def is_verified(attempt: Attempt | AttemptSummary) -> bool:
    return bool(attempt.confirmed_in and attempt.sanitizer)


def shipped(first: AttemptOrSummary, ranked: Iterable[AttemptOrSummary]) -> list[AttemptOrSummary]:
    """Returns the attempt that ships at each timed shape: the winner, or a verified specialist."""
    return by_shape(first, list(filter(is_verified, ranked)))


def shipped_shapes(
    first: AttemptOrSummary, ranked: Iterable[AttemptOrSummary], shapes: Iterable[Shape]
) -> dict[int, list[str]]:
    """Returns the timed shapes at which each attempt ships, by id. The winner comes first, though it may have none."""
    held: dict[int, list[str]] = {first.id: []}
    for shape, attempt in zip(shapes, shipped(first, ranked), strict=False):
        held.setdefault(attempt.id, []).append(shape.name)
    return held


def specialists(attempts: Sequence[AttemptSummary]) -> list[AttemptSummary]:
    """Returns the unverified attempts that an export would ship at some shape beside a settled winner."""
    leader, ranked = confirmed_leader(attempts), rank(attempts)
    if not (leader and is_settled(attempts)):
        return []
    wanted = (by_shape(current, ranked)[place] for place, current in enumerate(shipped(leader, ranked)))
    return list({attempt.id: attempt for attempt in wanted if not is_verified(attempt)}.values())


def is_settled(attempts: Sequence[AttemptSummary]) -> bool:
    """Whether the leader is confirmed and sanitized, and has no challenger left."""
    leader = confirmed_leader(attempts)
    return bool(leader and leader.sanitizer) and not finalists(attempts)


def awaits_confirming(attempts: Sequence[AttemptSummary]) -> bool:
    return bool(rank(attempts)) and not is_settled(attempts)


def _seniority(attempt: Attempt | AttemptSummary) -> tuple[bool, int]:
    return attempt.origin != "seed", attempt.id


def _confirmation(attempt: Attempt | AttemptSummary) -> int:
    return attempt.confirmed_in or 0


def _interval(attempt: Attempt | AttemptSummary) -> Interval:
    assert attempt.interval_us
    return attempt.interval_us
