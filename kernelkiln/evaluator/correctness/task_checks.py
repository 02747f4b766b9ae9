"""Checks a task before any kernel is judged on it, and finds the inputs on which its reference can be trusted."""

from dataclasses import dataclass

from kernelkiln.evaluator.correctness.input_variations import OWN, Variation, variations
from kernelkiln.evaluator.correctness.rules import at_shape
from kernelkiln.evaluator.faults import Fault
from kernelkiln.evaluator.gpu_session import GpuSession
from kernelkiln.records import Case, Task, TaskFacts

# A CPU checks a shape of this size in a few seconds.
MAX_CPU_BYTES, MAX_CPU_FLOPS = 2**27, 2e9
IGNORES_INPUTS = "The reference gives the same output whatever its inputs."
WITH_RANDOM_WEIGHTS = (
    " That holds to within rounding, with the weights randomised as they are for judging."
    " In eval mode, a deep network can lose all trace of its inputs like this."
)


@dataclass(frozen=True)
class CheckPlan:
    """The inputs and neighbouring shapes on which a task's reference can be trusted, and so kernels are checked."""

    variations: dict[str, list[Variation]]
    """The usable variations at each declared shape, the task's own inputs first."""
    skipped: list[tuple[str, Variation]]
    neighbours: list[Case]
    without_float64: list[str]

    def varied_at(self, shape: str, special: bool) -> list[Variation]:
        """Returns a shape's variations with special values, or those without. The task's own inputs are left out."""
        return [variation for variation in self.variations[shape][1:] if variation.is_special == special]

    @property
    def everywhere(self) -> list[Variation]:
        first, *others = self.variations.values()
        return [variation for variation in first if all(variation in found for found in others)]


def make_plan(session: GpuSession, task: Task, facts: TaskFacts) -> CheckPlan:
    """Runs the reference on every shape and variation. Raises Fault for a task that cannot be judged."""

    def load(case: Case) -> None:
        session.load_task_state(task, facts)
        session.load_case([], case)

    usable: dict[str, list[Variation]] = {}
    skipped, without_float64, raising, depends = [], [], set(), False
    for case in facts.declared(task):
        load(case)
        if not _check_reference(session, case):
            without_float64.append(case.name)
        usable[case.name] = [OWN]
        for variation in variations(task, case.facts)[1:]:
            try:
                calls = None if variation in raising else session.referee.calls_for(variation)
            except Fault:  # the reference rejects these inputs, as binary cross-entropy does outside 0 to 1
                calls = None
                raising.add(variation)
                load(case)
            if calls is None:
                skipped.append((case.name, variation))
            else:
                usable[case.name] += calls
        depends = depends or session.referee.depends_on_inputs(usable=usable[case.name])
    if not depends:
        raise _ignores_inputs(facts)
    for case in facts.samples:
        load(case)
        _check_reference(session, case)
    neighbours = []
    for case in facts.neighbours:
        try:
            load(case)
            _check_reference(session, case)
        except Fault:
            continue
        neighbours.append(case)
    return CheckPlan(usable, skipped, neighbours, without_float64)


def check_without_gpu(session: GpuSession, task: Task, facts: TaskFacts) -> None:
    """Checks the task on the CPU at its smallest timed shape, and at the next only if the inputs seem not to matter."""
    session.allow_imports(task)
    for case in sorted(facts.timed(task), key=lambda case: case.facts.bytes_moved):
        if case.facts.bytes_moved > MAX_CPU_BYTES or case.facts.flops > MAX_CPU_FLOPS:
            return
        with at_shape(case.name):
            if session.referee.check_on_cpu(task=task, case=case):
                return
    raise _ignores_inputs(facts)


def _ignores_inputs(facts: TaskFacts) -> Fault:
    has_weights = any(shape.state for shape in facts.shapes.values())
    return Fault("bad_task", IGNORES_INPUTS + (WITH_RANDOM_WEIGHTS if has_weights else ""))


def _check_reference(session: GpuSession, case: Case) -> bool:
    try:
        with at_shape(case.name):
            return session.referee.check_reference()
    except Fault as fault:
        raise fault.but(status="bad_task") from None
