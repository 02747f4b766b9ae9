"""Measures PyTorch's baselines for a task, and caches them on disk."""

import contextlib
import hashlib
from pathlib import Path

from pydantic import ValidationError

from kernelkiln.evaluator.faults import Fault, MachineFault
from kernelkiln.evaluator.gpu_session import GpuSession
from kernelkiln.evaluator.pytorch_baselines import BASELINES, is_timed_at
from kernelkiln.evaluator.timing.sampling import THOROUGH, time_interleaved, with_peak_bytes
from kernelkiln.records import Baselines, Environment, ShapeBaselines, Task, TaskFacts, Timing

SHARED = "Another process was on the GPU while the baselines were measured."
NOT_TRACED = "the reference could not be traced, so the floor counts every element and no lengths are kept fixed."


def measure_baselines(session: GpuSession, task: Task, facts: TaskFacts, environment: Environment) -> Baselines:
    cases = facts.timed(task)
    timings: dict[str, dict[str, Timing]] = {case.name: {} for case in cases}
    notes, shared = [], session.is_shared()
    for baseline in BASELINES:
        if not (own_cases := [case for case in cases if is_timed_at(baseline, case.facts)]):
            continue
        try:
            with session.baseline(baseline) as candidate:
                for case in own_cases:
                    (timing,) = time_interleaved(session, [candidate], case, THOROUGH)
                    timings[case.name][baseline] = timing  # it stands even if the next step fails
                    timings[case.name][baseline] = with_peak_bytes(session, candidate, case, timing)
        except Fault as fault:
            if fault.status == "bad_task":
                raise
            if baseline == "eager":
                raise MachineFault(f"The task {task.name} could not be timed. {fault.reason}", fault.code) from None
            session.faults.append(fault)
            notes.append(f"The {baseline} baseline is missing. {fault.reason.splitlines()[0]}")
    for case in cases:
        if problem := session.timing_plan(case).problem:
            notes.append(f"At shape {case.name}, {NOT_TRACED} {problem}")
    precisions = [case.facts.precision for case in cases if case.facts.flops]
    return Baselines(
        environment=environment,
        copy_gb_per_s=session.copy_gb_per_s(),
        tflop_per_s={precision: session.tflop_per_s(precision) for precision in precisions},
        shapes={
            case.name: ShapeBaselines(
                timings=timings[case.name], floor_us=session.floor_us(case), work=session.timing_plan(case).work
            )
            for case in cases
        },
        notes=(*notes, SHARED) if shared or session.is_shared() else tuple(notes),
    )


def load_baselines(cache: Path, task: Task, environment: Environment) -> Baselines | None:
    with contextlib.suppress(OSError, ValidationError):
        return Baselines.model_validate_json(_file(cache, task, environment).read_bytes())
    return None


def save_baselines(cache: Path, task: Task, baselines: Baselines) -> None:
    """Caches baselines, unless they have a note, since the next measurement may then go better."""
    if not baselines.notes:
        file = _file(cache, task, baselines.environment)
        with contextlib.suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(baselines.model_dump_json(), encoding="utf-8")


def _file(cache: Path, task: Task, environment: Environment) -> Path:
    timed = task.model_dump_json(exclude={"name", "description", "baselines"})
    return cache / "baselines" / f"{hashlib.sha256((timed + environment.model_dump_json()).encode()).hexdigest()}.json"
