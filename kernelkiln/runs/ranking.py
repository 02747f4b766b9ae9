"""Decides which attempt leads, ties or wins, and which must be measured again before that is known.

Attempts fall into tiers, and times are compared only within one. A run that prefers speed has a single tier.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence

from kernelkiln.records import Attempt, Interval, Shape, ShapeResult, is_leaner, weighted_geomean
from kernelkiln.runs.attempt_summary import AttemptOrSummary, AttemptSummary
from kernelkiln.runs.views.formatting import memory

# Each finalist keeps a process on the GPU throughout their interleaved measurement.
MAX_FINALISTS = 3
# What a second kernel must gain at a shape to be worth shipping. Both exceed the noise between two processes.
SHAPE_GAIN, SHAPE_GAIN_US = 0.03, 0.2

Tiers = Mapping[int, int]


def tiers(attempts: Iterable[AttemptOrSummary]) -> dict[int, int]:
    """Returns the tier of each attempt that passed, by id. The best tier is 0.

    Where the run prefers memory, a tier is the leanest attempt of those left, and all whose peaks tie with its peak.
    So a series of ties cannot lead away from the leanest.
    """
    peaks = {attempt.id: _ranked_peak(attempt) for attempt in attempts if attempt.time_us}
    heads: list[int | None] = []
    tier_of_peak = {}
    for peak in sorted(set(peaks.values()), key=lambda peak: (peak is None, peak)):
        if not heads or is_leaner(heads[-1], peak):
            heads.append(peak)
        tier_of_peak[peak] = len(heads) - 1
    return {number: tier_of_peak[peak] for number, peak in peaks.items()}


def rank(attempts: Iterable[AttemptOrSummary]) -> list[AttemptOrSummary]:
    """Returns the attempts that passed on a GPU, without copies: by tier, and in a tier the fastest first."""
    passed = [attempt for attempt in attempts if attempt.time_us and not attempt.same_as]
    tier = tiers(passed)
    return sorted(passed, key=lambda attempt: (tier[attempt.id], attempt.time_us, attempt.id))


def tied_with(first: AttemptOrSummary, others: Iterable[AttemptOrSummary], tier: Tiers) -> list[AttemptOrSummary]:
    """Returns those of the others that are in the tier of `first`, and whose times tie with its time."""
    return [other for other in others if tier[other.id] == tier[first.id] and ties(other, first)]


def ties(first: AttemptOrSummary, second: AttemptOrSummary) -> bool:
    """Whether the two attempts' times cannot be told apart."""
    return not (_interval(first).beats(_interval(second)) or _interval(second).beats(_interval(first)))


def last_confirmation(attempts: Iterable[AttemptOrSummary]) -> int:
    """Returns the number of the task's latest interleaved measurement, or 0 if there has been none."""
    return max(map(_confirmation, attempts), default=0)


def confirmed_leader(attempts: Sequence[AttemptOrSummary]) -> AttemptOrSummary | None:
    """Returns the latest measurement's best attempt, or a seed or an earlier attempt that ties with it."""
    last = last_confirmation(attempts)
    measured = [attempt for attempt in rank(attempts) if last and _confirmation(attempt) == last]
    return min(tied_with(measured[0], measured, tiers(attempts)), key=_seniority) if measured else None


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
    """Returns the attempts that passed: `first`, which is their winner, and then the others by rank."""
    return sorted(rank(attempts), key=lambda attempt: attempt is not first)


def finalists(attempts: Sequence[AttemptSummary]) -> list[AttemptSummary]:
    """Returns the attempts to measure together next. Each challenges once, unless it lost to one later refused."""
    leader, last, tier = confirmed_leader(attempts), last_confirmation(attempts), tiers(attempts)

    def challenges(attempt: AttemptSummary) -> bool:
        if not leader:
            return True
        to_beat = tier[leader.id], _interval(leader).low
        if not _confirmation(attempt):
            return (tier[attempt.id], attempt.time_us or 0) < to_beat
        # The bound on `last` ends the measurements even for kernels whose times swing.
        is_ahead = (tier[attempt.id], _interval(attempt).high) < to_beat
        return is_ahead and _confirmation(attempt) < last < 2 * len(attempts)

    challengers = list(filter(challenges, rank(attempts)))
    if not challengers:
        return []
    best, *others = challengers
    tied = sorted(tied_with(best, others, tier), key=_seniority)
    return [*filter(None, [leader]), best, *tied][:MAX_FINALISTS]


def by_shape(first: AttemptOrSummary, others: Sequence[AttemptOrSummary]) -> list[AttemptOrSummary]:
    """Returns an attempt for each timed shape: `first`, unless one of the others is clearly better there."""
    chosen, attempts = [], list(itertools.chain([first], others))
    for place, time_us in enumerate(first.shapes_us):
        peaks = {attempt.id: _ranked_peak(attempt, place) for attempt in attempts}
        least = min((peak for peak in peaks.values() if peak is not None), default=None)
        lean = [attempt for attempt in attempts if not is_leaner(least, peaks[attempt.id])]
        best = min(lean, key=lambda attempt: attempt.shapes_us[place])
        is_faster = time_us - best.shapes_us[place] > max(SHAPE_GAIN * time_us, SHAPE_GAIN_US)
        chosen.append(best if is_faster or lean[0] is not first else first)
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


def loss_to_pytorch(attempt: Attempt) -> str | None:
    """Says how a kernel is worse than PyTorch by the run's preference, in words that follow "it", or returns None.

    Where the run prefers memory, a kernel may be slower than the baselines that need clearly more.
    """
    verdict = attempt.verdict
    assert verdict and verdict.speedup
    own, theirs = _ranked_peak(attempt), verdict.baseline_peak_bytes
    speedup = verdict.speedup
    if own is not None and theirs is not None:
        if is_leaner(own, theirs):
            return None
        if is_leaner(theirs, own):
            return f"needs more memory than PyTorch ({memory(own)} against {memory(theirs)})"
        speedup = weighted_geomean((_speedup_at_like_memory(result, own), result.weight) for result in verdict.results)
    saving = "" if own is None or theirs is None else " and saves no memory"
    return f"is slower than PyTorch ({speedup:.3f}x){saving}" if speedup < 1 else None


def _speedup_at_like_memory(result: ShapeResult, peak_bytes: int) -> float:
    """Returns the speedup over the fastest baseline that does not need clearly more than `peak_bytes`."""
    peaks = result.baselines_peak_bytes
    alike = [time_us for name, time_us in result.baselines_us.items() if not is_leaner(peak_bytes, peaks.get(name))]
    return min(alike or result.baselines_us.values()) / result.timing.median_us


def _ranked_peak(attempt: Attempt | AttemptSummary, place: int | None = None) -> int | None:
    """Returns the peak memory over all timed shapes, or at one. It is None where the run does not rank by it."""
    if attempt.prefer != "memory" or attempt.peak_bytes is None:
        return None
    return attempt.peak_bytes if place is None else attempt.shapes_peak_bytes[place]


def _seniority(attempt: Attempt | AttemptSummary) -> tuple[bool, int]:
    return attempt.origin != "seed", attempt.id


def _confirmation(attempt: Attempt | AttemptSummary) -> int:
    return attempt.confirmed_in or 0


def _interval(attempt: Attempt | AttemptSummary) -> Interval:
    assert attempt.interval_us
    return attempt.interval_us
