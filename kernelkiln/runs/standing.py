"""Who leads, who ties, who has won, and who must be measured again before that is known."""

from collections.abc import Iterable, Sequence

from kernelkiln.records import Attempt, Interval

# Each holds a process on the GPU while they take turns.
MAX_FINALISTS = 3


def rank(attempts: Iterable[Attempt]) -> list[Attempt]:
    """Those that passed on a GPU, fastest first."""
    passed = (attempt for attempt in attempts if attempt.time_us)
    return sorted(passed, key=lambda attempt: (attempt.time_us, attempt.id))


def ties(first: Attempt, second: Attempt) -> bool:
    return not (_interval(first).beats(_interval(second)) or _interval(second).beats(_interval(first)))


def last_confirmation(attempts: Iterable[Attempt]) -> int:
    """0 if there has been none."""
    return max(map(_confirmation, attempts), default=0)


def confirmed_leader(attempts: Sequence[Attempt]) -> Attempt | None:
    """Of those measured together last, the most senior that ties with the fastest."""
    last = last_confirmation(attempts)
    measured = rank(attempt for attempt in attempts if last and _confirmation(attempt) == last)
    return min((attempt for attempt in measured if ties(attempt, measured[0])), key=_seniority, default=None)


def winner(attempts: Sequence[Attempt]) -> Attempt | None:
    fastest = next(iter(rank(attempts)), None)
    if fastest and fastest.verdict and fastest.verdict.environment and fastest.verdict.environment.judge == 1:
        return fastest  # that judge confirmed nothing, and its runs keep their winners
    leader = confirmed_leader(attempts)
    return leader if leader and leader.verdict and leader.verdict.sanitizer else None


def finalists(attempts: Sequence[Attempt]) -> list[Attempt]:
    """Those to measure together next. A kernel challenges once, so this runs out."""
    challengers = rank(attempt for attempt in attempts if not _confirmation(attempt))
    if holder := confirmed_leader(attempts):
        challengers = [attempt for attempt in challengers if (attempt.time_us or 0) < _interval(holder).low]
    if not challengers:
        return []
    fastest, *others = challengers
    level = sorted((attempt for attempt in others if ties(attempt, fastest)), key=_seniority)
    return [*filter(None, [holder]), fastest, *level][:MAX_FINALISTS]


def _seniority(attempt: Attempt) -> tuple[bool, int]:
    return attempt.origin != "seed", attempt.id


def _confirmation(attempt: Attempt) -> int:
    return (attempt.verdict and attempt.verdict.confirmed_in) or 0


def _interval(attempt: Attempt) -> Interval:
    assert attempt.verdict and attempt.verdict.interval_us
    return attempt.verdict.interval_us
