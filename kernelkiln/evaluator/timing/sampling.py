"""Times one or several entrants at a shape, turn about. Each call has fresh inputs, and a kernel's is checked."""

import math
import statistics
import time
from collections.abc import Sequence
from typing import NamedTuple

from kernelkiln.evaluator.correctness.input_variations import OWN
from kernelkiln.evaluator.correctness.rules import at_shape, on_a_later_call
from kernelkiln.evaluator.faults import Fault
from kernelkiln.evaluator.gpu_session import AnyCandidate, GpuSession
from kernelkiln.evaluator.timing import criteria
from kernelkiln.evaluator.timing.criteria import Wall
from kernelkiln.numerics.trace import Sample
from kernelkiln.records import Case, Timing

BATCH = 15
# The fewest that give a 95% interval, for calls so slow that a whole batch would take seconds.
SLOW_BATCH, SLOW_CALL_US = 6, 1e5
WARM_UP_CALLS = 2
WALL_SECONDS = 0.01
# Under the depth of the driver's queue, past which the host would wait at each launch.
MAX_WALL_CALLS = 400
# A busy host delays a message by a time that does not grow with the calls, as hidden work does. So before a kernel is
# refused, the clock is read this many more times over longer batches, each beside empty ones that show the delay.
WALL_TRIES, EMPTY_BATCHES = 6, 4
RETRY_SECONDS = 0.25
# The delay that is allowed for, as a multiple of the longest seen.
DELAY_MARGIN = 2


class Effort(NamedTuple):
    """Sampling goes on until each interval is tight, within these bounds for each entrant."""

    least_batches: int
    most_batches: int
    seconds: float


QUICK = Effort(1, 6, 0.25)
THOROUGH = Effort(2, 10, 1.0)


def time_interleaved(
    session: GpuSession, candidates: Sequence[AnyCandidate], case: Case, effort: Effort
) -> list[Timing]:
    session.take_case(candidates, case)
    with at_shape(case.name, "while being timed"):
        session.referee.stage(OWN)
        session.referee.settle()
        walls = [_first_wall(candidate) for candidate in candidates]
        batch = SLOW_BATCH if max(wall.call_us for wall in walls) > SLOW_CALL_US else BATCH
        samples: list[list[Sample]] = [[] for _ in candidates]
        deadline = time.monotonic() + effort.seconds * len(candidates)
        for done in range(1, effort.most_batches + 1):
            for own, more in zip(samples, _batch(session, candidates, case, batch), strict=True):
                own += more
            if done >= effort.least_batches and (all(map(criteria.is_tight, samples)) or time.monotonic() > deadline):
                break
        return [_timing(session, *found) for found in zip(candidates, samples, walls, strict=True)]


def glance(candidate: AnyCandidate, calls: int) -> list[float]:
    """Device times on the inputs that are staged, with no result checked: enough to choose by, never to report."""
    _wall(candidate, WARM_UP_CALLS)
    candidate.api.start_samples()
    for _ in range(calls):
        candidate.api.timed_call()
    samples = candidate.api.finish_samples()
    criteria.was_seen_working(samples, calls)
    return [sample.time_us for sample in samples]


def _batch(session: GpuSession, candidates: Sequence[AnyCandidate], case: Case, calls: int) -> list[list[Sample]]:
    for candidate in candidates:
        candidate.api.start_samples()
    for turn in range(calls):
        first = turn % len(candidates)
        for candidate in (*candidates[first:], *candidates[:first]):
            session.referee.stage(OWN)
            session.referee.settle()
            candidate.api.timed_call()
            if not candidate.baseline:
                with candidate.to_blame(), on_a_later_call():
                    session.referee.check_outputs()
    found = [candidate.api.finish_samples() for candidate in candidates]
    for candidate, samples in zip(candidates, found, strict=True):
        with candidate.to_blame():
            criteria.was_seen_working(samples, calls)
            if candidate.kernel and candidate.kernel.works_at(case.shape):
                criteria.works_on_its_own_kernels(samples, case.shape.backward)
                criteria.joins_its_streams(samples)
    return found


def _first_wall(candidate: AnyCandidate) -> Wall:
    _wall(candidate, WARM_UP_CALLS)
    return _longer_wall(candidate, _wall(candidate, WARM_UP_CALLS))


def _longer_wall(candidate: AnyCandidate, rough: Wall) -> Wall:
    """With enough calls that the messages' own time does not show."""
    for _ in range(2):
        calls = min(MAX_WALL_CALLS, math.ceil(WALL_SECONDS * 1e6 / rough.call_us))
        rough = _wall(candidate, calls)
        if calls * rough.call_us > WALL_SECONDS * 1e6 / 2:
            break
    return rough


def _wall(candidate: AnyCandidate, calls: int) -> Wall:
    began = time.perf_counter()
    candidate.api.queue(calls=calls)
    queued = time.perf_counter()
    candidate.api.drain()
    ended = time.perf_counter()
    return Wall((ended - began) / max(calls, 1) * 1e6, (ended - queued) / (ended - began), max(calls, 1))


def _timing(session: GpuSession, candidate: AnyCandidate, samples: list[Sample], wall: Wall) -> Timing:
    """The kernel's process timed itself, so the caller's clock has the last word."""
    times = tuple(sample.time_us for sample in samples)
    if not (candidate.baseline or criteria.agrees_with_wall(samples, wall)):
        wall = _wall_that_agrees(session, candidate, samples, wall)
    share = None if candidate.baseline else criteria.own_share(samples)
    return Timing(samples_us=times, wall_us=wall.call_us, own_share=share)


def _wall_that_agrees(session: GpuSession, candidate: AnyCandidate, samples: list[Sample], first: Wall) -> Wall:
    """The shortest of further readings. Raises Fault if neither the host nor another program explains them."""
    best, delay_us = first, 0.0
    for _ in range(WALL_TRIES):
        if session.is_shared():
            return best
        session.referee.settle()
        calls = min(MAX_WALL_CALLS, math.ceil(RETRY_SECONDS * 1e6 / best.call_us))
        wall = _wall(candidate, calls)
        delay_us = max(delay_us, *(_wall(candidate, 0).call_us for _ in range(EMPTY_BATCHES)))
        best = min(best, wall)
        if any(criteria.agrees_with_wall(samples, own.without_delay(DELAY_MARGIN * delay_us)) for own in (wall, best)):
            return best
    with candidate.to_blame():
        raise Fault(
            "rejected",
            f"Its process reported {statistics.median(sample.time_us for sample in samples):.1f} µs a call, but by the "
            f"judge's own clock each keeps the GPU busy for {best.call_us:.1f} µs. "
            "It hides work, or tampers with the timer.",
        )
