"""Checks a task before any kernel meets it, and finds the inputs on which its reference can be trusted."""

from dataclasses import dataclass

from kernelkiln.evaluator.correctness.distributions import OWN, Variation, variations
from kernelkiln.evaluator.correctness.rules import at_shape
from kernelkiln.evaluator.faults import Refusal
from kernelkiln.evaluator.station import Station
from kernelkiln.records import Case, Task, TaskFacts

# What a CPU checks in a few seconds.
MAX_CPU_BYTES, MAX_CPU_FLOPS = 2**27, 2e9
IGNORES_INPUTS = "The reference gives the same output whatever its inputs."
WITH_RANDOM_WEIGHTS = (
    " That is to within rounding, with its weights randomised as they are for judging."
    " A deep network's inputs can fade away so in eval mode."
)


@dataclass(frozen=True)
class Plan:
    variations: dict[str, list[Variation]]
    """For each declared shape."""
    skipped: list[tuple[str, Variation]]
    neighbours: list[Case]
    without_float64: list[str]

    def varied_at(self, shape: str, special: bool) -> list[Variation]:
        """All but the task's own inputs: either those with special values, or the others."""
        return [variation for variation in self.variations[shape][1:] if variation.is_special == special]

    @property
    def everywhere(self) -> list[Variation]:
        first, *others = self.variations.values()
        return [variation for variation in first if all(variation in found for found in others)]


def make_plan(station: Station, task: Task, facts: TaskFacts) -> Plan:
    """Raises Refusal for a task that cannot be judged."""

    def take(case: Case) -> None:
        station.take_task(task, facts)
        station.take_case([], case)

    usable: dict[str, list[Variation]] = {}
    skipped, without_float64, raising, depends = [], [], set(), False
    for case in facts.declared(task):
        take(case)
        if not _check_reference(station, case):
            without_float64.append(case.name)
        usable[case.name] = [OWN]
        for variation in variations(task, case.facts)[1:]:
            try:
                calls = None if variation in raising else _calls_for(station, variation)
            except Refusal:  # as binary cross-entropy does outside 0 to 1
                calls = None
                raising.add(variation)
                take(case)
            if calls is None:
                skipped.append((case.name, variation))
            else:
                usable[case.name] += calls
        depends = depends or station.ask("depends_on_inputs", bool, usable=usable[case.name])
    if not depends:
        raise _ignores_inputs(facts)
    for case in facts.in_range:
        take(case)
        _check_reference(station, case)
    neighbours = []
    for case in facts.neighbours:
        try:
            take(case)
            _check_reference(station, case)
        except Refusal:
            continue
        neighbours.append(case)
    return Plan(usable, skipped, neighbours, without_float64)


def check_without_gpu(station: Station, task: Task, facts: TaskFacts) -> None:
    """At the smallest timed shape, and at the next only while the inputs seem not to matter."""
    station.allow_imports(task)
    for case in sorted(facts.timed(task), key=lambda case: case.facts.bytes_moved):
        if case.facts.bytes_moved > MAX_CPU_BYTES or case.facts.flops > MAX_CPU_FLOPS:
            return
        with at_shape(case.name):
            if station.ask("check_on_cpu", bool, task=task, case=case):
                return
    raise _ignores_inputs(facts)


def _calls_for(station: Station, variation: Variation) -> list[Variation] | None:
    """None where the reference has no answer."""
    if variation.is_special:
        calls: list[Variation] = station.ask("special_calls", list[Variation], variation=variation)
        return calls
    return [variation] if station.ask("stays_finite", bool, variation=variation) else None


def _ignores_inputs(facts: TaskFacts) -> Refusal:
    has_weights = any(shape.state for shape in facts.shapes.values())
    return Refusal("bad_task", IGNORES_INPUTS + WITH_RANDOM_WEIGHTS * has_weights)


def _check_reference(station: Station, case: Case) -> bool:
    try:
        with at_shape(case.name):
            return bool(station.ask("check_reference", bool))
    except Refusal as refusal:
        raise Refusal("bad_task", refusal.reason) from None
