"""Checks and times the further implementations in a task's baselines folder.

Their times are not cached on disk, since they depend on libraries whose versions are no part of the environment.
"""

from kernelkiln.evaluator.correctness.input_variations import OWN
from kernelkiln.evaluator.correctness.rules import at_shape
from kernelkiln.evaluator.faults import Fault
from kernelkiln.evaluator.gpu_session import AnyCandidate, GpuSession
from kernelkiln.evaluator.timing.baselines import SHARED
from kernelkiln.evaluator.timing.sampling import THOROUGH, time_interleaved, with_peak_bytes
from kernelkiln.records import Baselines, Case, Task, TaskFacts, Timing

MAX_REASON_CHARACTERS = 500
IN_EVAL_MODE = "in eval mode, where the dropout of both the task and the baseline must be off"


def with_tasks_baselines(session: GpuSession, task: Task, facts: TaskFacts, measured: Baselines) -> Baselines:
    """Adds each of a task's baselines that is right at every timed shape, and a note for each other one."""
    shapes, notes = dict(measured.shapes), list(measured.notes)
    for name in task.baselines:
        session.load_task_state(task, facts)
        try:
            timings, shared = _measure(session, name, facts.timed(task))
        except Fault as fault:
            if fault.status == "bad_task":
                raise
            session.faults.append(fault)
            reason = " ".join(fault.reason.split())[:MAX_REASON_CHARACTERS]
            notes.append(f"The task's baseline {name} is left out. {reason}")
            continue
        for shape, timing in timings.items():
            shapes[shape] = shapes[shape].model_copy(update={"timings": shapes[shape].timings | {name: timing}})
        notes += [SHARED] if shared and SHARED not in notes else []
    return measured.model_copy(update={"shapes": shapes, "notes": tuple(notes)})


def _measure(session: GpuSession, name: str, cases: list[Case]) -> tuple[dict[str, Timing], bool]:
    """Returns a baseline's timings by shape, and whether another program was on the GPU."""
    with session.baseline(name) as baseline:
        for case in cases:
            _check(session, baseline, case)
        timings, shared = {}, session.is_shared()
        for case in cases:
            (timing,) = time_interleaved(session, [baseline], case, THOROUGH)
            timings[case.name] = with_peak_bytes(session, baseline, case, timing)
        return timings, shared or session.is_shared()


def _check(session: GpuSession, baseline: AnyCandidate, case: Case) -> None:
    """Compares one call with the reference. A library's dropout has its own masks, so that is checked apart."""
    session.load_case([baseline], case)
    with at_shape(case.name, IN_EVAL_MODE if case.facts.dropouts else ""):
        if case.facts.dropouts:
            session.referee.switch_to_eval_mode()
            baseline.api.switch_to_eval_mode()
        session.referee.stage_inputs(OWN)
        baseline.api.plain_call()
        session.referee.check_outputs()
    if case.facts.dropouts:
        session.load_case([baseline], case)
        with at_shape(case.name, "with dropout on"):
            session.referee.stage_inputs(OWN)
            baseline.api.plain_call()
            session.referee.check_dropout_strength()
