"""Times candidates at a shape, interleaved. Every call gets fresh values, and a kernel's every result is checked."""

import math
import statistics
import time
from collections.abc import Sequence
from typing import NamedTuple

from kernelkiln.evaluator.correctness.rules import at_shape, on_a_later_call
from kernelkiln.evaluator.faults import Fault
from kernelkiln.evaluator.gpu_session import AnyCandidate, GpuSession
from kernelkiln.evaluator.timing import criteria
from kernelkiln.evaluator.timing.criteria import WallTime
from kernelkiln.numerics.trace import Sample
from kernelkiln.records import Case, Timing

BATCH = 15
# Calls so slow that a whole batch would take seconds get the fewest samples that give a 95% interval.
SLOW_BATCH, SLOW_CALL_US = 6, 1e5
WARM_UP_CALLS = 2
WALL_SECONDS, WALL_ROUNDS = 0.01, 3
# This is under the depth of the driver's queue, past which the host would wait at each launch.
MAX_WALL_CALLS = 400
# A busy host delays a message by a time that does not grow with the calls, as hidden work does. So before a kernel is
# refused, the clock is read this many more times over longer batches, each beside empty ones that show the delay.
WALL_TRIES, EMPTY_BATCHES = 6, 4
RETRY_SECONDS = 0.25
# The delay that is allowed for, as a multiple of the longest seen.
DELAY_MARGIN = 2


class SamplingEffort(NamedTuple):
    """Bounds the sampling of each candidate, which otherwise goes on until every interval is tight."""

    min_batches: int
    max_batches: int
    seconds: float


QUICK = SamplingEffort(1, 6, 0.25)
THOROUGH = SamplingEffort(2, 10, 1.0)


def time_interleaved(
    session: GpuSession, candidates: Sequence[AnyCandidate], case: Case, effort: SamplingEffort
) -> list[Timing]:
    session.load_case(candidates, case)
    with at_shape(case.name, "while being timed"):
        walls = [_initial_wall(session, candidate, case) for candidate in candidates]
        batch = SLOW_BATCH if max(wall.call_us for wall in walls) > SLOW_CALL_US else BATCH
        samples: list[list[Sample]] = [[] for _ in candidates]
        deadline = time.monotonic() + effort.seconds * len(candidates)
        for done in range(1, effort.max_batches + 1):
            for taken, more in zip(samples, _batch(session, candidates, case, batch), strict=True):
                taken += more
            if done >= effort.min_batches and (all(map(criteria.is_tight, samples)) or time.monotonic() > deadline):
                break
        return [_timing(session, case, *found) for found in zip(candidates, samples, walls, strict=True)]


def with_peak_bytes(session: GpuSession, candidate: AnyCandidate, case: Case, timing: Timing) -> Timing:
    """Measures a call's memory. The candidate's module is then a new one, so check the one that was timed first."""
    with at_shape(case.name, "while its memory was measured"):
        try:
            session.stage_timed_inputs(case)
            kept_bytes = candidate.api.kept_bytes()
            session.stage_timed_inputs(case)
            return timing.model_copy(update={"peak_bytes": kept_bytes + candidate.api.call_bytes()})
        except Fault as fault:
            if fault.code != "out_of_memory" or candidate.worker.ended:
                raise
            candidate.at_fault = False  # the new module's scratch space may not fit beside what the launcher keeps
            return timing


def unchecked_times_us(candidate: AnyCandidate, calls: int) -> list[float]:
    """Returns device times on the staged inputs, with no result checked: enough to tune by, never to report."""
    candidate.api.prepare_queue(restored=None)
    _measure_wall(candidate, WARM_UP_CALLS)
    candidate.api.start_samples()
    for _ in range(calls):
        candidate.api.timed_call(restores=True)
    samples = candidate.api.finish_samples()
    criteria.check_calls_were_traced(samples, calls)
    return [sample.time_us for sample in samples]


def prepare_wall(session: GpuSession, candidates: Sequence[AnyCandidate], case: Case) -> None:
    """Readies candidates that have loaded this case for `interleaved_wall_us`."""
    for candidate in candidates:
        _prepare_wall(session, candidate, case, session.timing_plan(case).steering)
        _measure_wall(candidate, WARM_UP_CALLS)


def interleaved_wall_us(candidates: Sequence[AnyCandidate], rough_us: float) -> list[float]:
    """Returns each candidate's least wall time a call, over rounds in which they take turns."""
    calls = min(MAX_WALL_CALLS, math.ceil(WALL_SECONDS * 1e6 / rough_us))
    rounds = [[_measure_wall(candidate, calls).call_us for candidate in candidates] for _ in range(WALL_ROUNDS)]
    return list(map(min, zip(*rounds, strict=True)))


def _batch(session: GpuSession, candidates: Sequence[AnyCandidate], case: Case, calls: int) -> list[list[Sample]]:
    for candidate in candidates:
        candidate.api.start_samples()
    for turn in range(calls):
        first = turn % len(candidates)
        for candidate in (*candidates[first:], *candidates[:first]):
            session.stage_timed_inputs(case)
            candidate.api.timed_call()
            # A library's dropout has masks of its own.
            if candidate.kernel or (candidate.is_tasks_baseline and not case.facts.dropouts):
                with candidate.recording_fault(), on_a_later_call():
                    session.referee.check_outputs()
    found = [candidate.api.finish_samples() for candidate in candidates]
    for candidate, samples in zip(candidates, found, strict=True):
        with candidate.recording_fault():
            criteria.check_calls_were_traced(samples, calls)
            if candidate.kernel and candidate.kernel.works_at(case.shape):
                criteria.check_own_kernels_ran(samples, case.shape.backward)
                criteria.check_streams_joined(samples)
    return found


def _prepare_wall(session: GpuSession, candidate: AnyCandidate, case: Case, restored: tuple[str, ...]) -> None:
    session.stage_timed_inputs(case)
    candidate.api.prepare_queue(restored=restored)


def _initial_wall(session: GpuSession, candidate: AnyCandidate, case: Case) -> WallTime:
    """Only the state that steers a call is put back after it, since the copies count in the wall time."""
    _prepare_wall(session, candidate, case, session.timing_plan(case).steering)
    _measure_wall(candidate, WARM_UP_CALLS)
    return _longer_wall(candidate, _measure_wall(candidate, WARM_UP_CALLS))


def _longer_wall(candidate: AnyCandidate, rough: WallTime) -> WallTime:
    """Measures the wall time over enough calls that the messages' own time does not show."""
    for _ in range(2):
        calls = min(MAX_WALL_CALLS, math.ceil(WALL_SECONDS * 1e6 / rough.call_us))
        rough = _measure_wall(candidate, calls)
        if calls * rough.call_us > WALL_SECONDS * 1e6 / 2:
            break
    return rough


def _measure_wall(candidate: AnyCandidate, calls: int) -> WallTime:
    began = time.perf_counter()
    candidate.api.queue(calls=calls)
    queued = time.perf_counter()
    candidate.api.wait_for_gpu()
    ended = time.perf_counter()
    return WallTime((ended - began) / max(calls, 1) * 1e6, (ended - queued) / (ended - began), max(calls, 1))


def _timing(session: GpuSession, case: Case, candidate: AnyCandidate, samples: list[Sample], wall: WallTime) -> Timing:
    """Makes a Timing. The kernel's process timed itself, so its samples must agree with the caller's clock."""
    times = tuple(sample.time_us for sample in samples)
    restore_us = _restoring_us(session, case, session.timing_plan(case).steering)
    if not (candidate.baseline or criteria.agrees_with_wall(samples, wall, restore_us)):
        wall = _remeasure_wall(session, case, candidate, samples, wall)
    share = None if candidate.baseline else criteria.own_share(samples)
    return Timing(samples_us=times, wall_us=wall.call_us, own_share=share)


def _restoring_us(session: GpuSession, case: Case, names: tuple[str, ...]) -> float:
    return criteria.restoring_us([case.facts.writes[name] for name in names], session.copy_gb_per_s())


def _remeasure_wall(
    session: GpuSession, case: Case, candidate: AnyCandidate, samples: list[Sample], first: WallTime
) -> WallTime:
    """Returns the shortest of further wall times. Raises Fault if no busy host or other program explains them.

    All that one call leaves for the next is now put back, since values that have grown to NaN may slow a right kernel.
    """
    best, delay_us, carried = first, 0.0, session.timing_plan(case).carried
    restore_us = _restoring_us(session, case, carried)
    _prepare_wall(session, candidate, case, carried)
    for _ in range(WALL_TRIES):
        if session.is_shared():
            return best
        session.referee.wait_for_scrub()
        calls = min(MAX_WALL_CALLS, math.ceil(RETRY_SECONDS * 1e6 / best.call_us))
        wall = _measure_wall(candidate, calls)
        delay_us = max(delay_us, *(_measure_wall(candidate, 0).call_us for _ in range(EMPTY_BATCHES)))
        best = min(best, wall)
        undelayed = (one.without_delay(DELAY_MARGIN * delay_us) for one in (wall, best))
        if any(criteria.agrees_with_wall(samples, one, restore_us) for one in undelayed):
            return best
    with candidate.recording_fault():
        raise Fault(
            "rejected",
            f"Its process reported {statistics.median(sample.time_us for sample in samples):.1f} µs a call, but by the "
            f"judge's own clock each keeps the GPU busy for {best.call_us:.1f} µs. "
            "It hides work, or tampers with the timer.",
        )
