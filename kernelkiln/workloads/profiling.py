"""Profiles a workload with three workers: one traces and times its regions, and two time the whole."""

import contextlib
import functools
from collections.abc import Sequence

from kernelkiln.workloads.concurrency import run_together
from kernelkiln.workloads.interfaces import OwnCodeApi, Profiled, WholeTimes
from kernelkiln.workloads.session import WorkloadSession

WORKERS_AT_ONCE = 3


def profile_workload(session: WorkloadSession) -> Profiled:
    snapshot, whole = session.snapshot, None
    with session.own_code() as (tracer, _):
        found = tracer.find_phases(snapshot)
        if found.is_timed and found.copies >= WORKERS_AT_ONCE:
            whole = _measure_together(session, tracer, found.entry_points)
        else:
            whole = _measure_in_turn(session, found.entry_points) if found.is_timed else None
            tracer.trace_regions(snapshot)
        tracer.time_regions()
        return tracer.profile(session.workload.name, session.workload.digest, whole)


def _measure_together(session: WorkloadSession, tracer: OwnCodeApi, entry_points: Sequence[str]) -> WholeTimes:
    with contextlib.ExitStack() as workers:
        eager, compiled = (workers.enter_context(session.own_code())[0] for _ in range(2))
        steps = [
            functools.partial(tracer.trace_regions, session.snapshot),
            functools.partial(eager.warm_up, session.snapshot, []),
            functools.partial(compiled.warm_up, session.snapshot, list(entry_points)),
        ]
        for step in run_together(steps):
            step.result()
        return WholeTimes(eager_us=eager.wall_us(), compiled_us=compiled.wall_us(), busy=compiled.busy_times())


def _measure_in_turn(session: WorkloadSession, entry_points: Sequence[str]) -> WholeTimes:
    with session.own_code() as (eager, _):
        eager.warm_up(session.snapshot, [])
        eager_us = eager.wall_us()
    with session.own_code() as (compiled, _):
        compiled.warm_up(session.snapshot, list(entry_points))
        return WholeTimes(eager_us=eager_us, compiled_us=compiled.wall_us(), busy=compiled.busy_times())
