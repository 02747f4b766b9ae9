"""Times a kernel that is to ship beside eager PyTorch, at its task's timed shapes and at sizes over its ranges."""

import contextlib
import statistics

from kernelkiln.evaluator.faults import Fault, MachineFault
from kernelkiln.evaluator.gpu_session import AnyCandidate, GpuSession
from kernelkiln.evaluator.interfaces import new_candidate_worker
from kernelkiln.evaluator.judge import Judge
from kernelkiln.evaluator.timing.sampling import QUICK, interleaved_wall_us, prepare_wall, time_interleaved
from kernelkiln.records import Case, Kernel, SizeTiming


def time_sizes(judge: Judge, kernel: Kernel) -> tuple[SizeTiming, ...]:
    """Every timed call's result is checked, so this raises Fault for a kernel that is wrong at one of the sizes."""
    session, found = judge.session, []
    cases = [case for case in (*judge.facts.timed(judge.task), *judge.facts.timed_sizes) if kernel.works_at(case.shape)]
    with session.candidate(new_candidate_worker, judge.timeout, judge.builds.extensions.build) as own:
        own.load(kernel, judge.builds.folder_of(kernel))
        try:
            with session.baseline("eager") as eager:
                for case in cases:
                    own.worker.allow(judge.timeout)
                    found.append(_timing(session, own, eager, case))
                # Recording launches may spoil a launcher that counts its calls, so no checked call comes after it.
                with contextlib.suppress(Fault):
                    for place, case in enumerate(cases):
                        if not (replayed := _with_replay(session, own, eager, case, found[place])):
                            break
                        found[place] = replayed
        except Fault as fault:
            if own.at_fault or fault.status == "bad_task":
                raise
            raise MachineFault(f"Eager PyTorch could not be timed for {judge.task.name}. {fault.reason}") from None
    return tuple(found)


def _timing(session: GpuSession, own: AnyCandidate, eager: AnyCandidate, case: Case) -> SizeTiming:
    timings = time_interleaved(session, [own, eager], case, QUICK._replace(max_batches=1))
    device_us, eager_device_us = (statistics.median(timing.samples_us) for timing in timings)
    prepare_wall(session, [own, eager], case)
    wall_us, eager_wall_us = interleaved_wall_us([own, eager], max(timing.wall_us for timing in timings))
    return SizeTiming(
        shape=case.shape,
        device_us=device_us,
        eager_device_us=eager_device_us,
        wall_us=wall_us,
        eager_wall_us=eager_wall_us,
    )


def _with_replay(
    session: GpuSession, own: AnyCandidate, eager: AnyCandidate, case: Case, timing: SizeTiming
) -> SizeTiming | None:
    session.load_case([own, eager], case)
    prepare_wall(session, [own, eager], case)
    if not own.api.replay_queued():
        return None
    replayed_us, eager_us = interleaved_wall_us([own, eager], max(timing.wall_us, timing.eager_wall_us))
    # The host's speed drifts, so the time is scaled to the eager time that the launcher's was measured beside.
    return timing.model_copy(update={"replayed_wall_us": replayed_us * timing.eager_wall_us / eager_us})
