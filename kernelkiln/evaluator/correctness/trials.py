"""The calls that a kernel must get right, and the probes that it need not."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable

from kernelkiln.evaluator.correctness import layouts
from kernelkiln.evaluator.correctness.distributions import OWN, Variation
from kernelkiln.evaluator.correctness.layouts import Layout
from kernelkiln.evaluator.correctness.plan import Plan
from kernelkiln.evaluator.correctness.rules import at_shape, on_a_later_call
from kernelkiln.evaluator.faults import Refusal
from kernelkiln.evaluator.station import Entrant, Station
from kernelkiln.records import Case, Probe, Task, TaskFacts
from kernelkiln.records.tasks import BACKWARD_SUFFIX

# Each crash costs a new process.
MAX_PROBE_CRASHES = 3
MAX_PROBE_DETAIL = 200
IGNORES_WEIGHTS = "It ignores weights of the task, and is right only while they keep their initial values."


class Trials:
    def __init__(self, station: Station, task: Task, facts: TaskFacts, plan: Plan) -> None:
        self._station, self._task, self._facts, self._plan = station, task, facts, plan
        self._main = Case(shape=task.main_shape, facts=facts.shapes[task.main_shape.name])
        gradients = [case for case in facts.declared(task) if case.shape.backward]
        self._main_backward = max(gradients, key=lambda case: case.shape.weight, default=None)
        self._skipped = list(plan.skipped)
        self._loose_scalar = False
        self.largest_error = 0.0

    def pass_required(self, entrant: Entrant) -> None:
        """Raises Refusal at the first fault."""
        for case in self._facts.declared(self._task):
            self.pass_case(entrant, case)
        varied = itertools.cycle(self._plan.everywhere[1:] or [OWN])
        for case in self._facts.in_range:
            self._station.take_case([entrant], case)
            for variation in (OWN, next(varied)):
                self._pass_call(entrant, case, variation)

    def pass_case(self, entrant: Entrant, case: Case) -> None:
        self._station.take_case([entrant], case)
        try:
            self._pass_call(entrant, case, OWN)
        except Refusal as refusal:
            if refusal.status == "incorrect" and self._is_right_on_initial_weights(entrant, case):
                raise Refusal("incorrect", f"{IGNORES_WEIGHTS} {refusal.reason}") from None
            raise
        for variation in self._plan.variations[case.name][1:]:
            self._pass_call(entrant, case, variation)
        for layout in layouts.REQUIRED if case in (self._main, self._main_backward) else ():
            self._pass_call(entrant, case, OWN, layout)

    def pass_once(self, entrant: Entrant, case: Case) -> None:
        self._station.take_case([entrant], case)
        self._pass_call(entrant, case, OWN)

    def pass_again(self, entrant: Entrant, case: Case) -> None:
        """With the module that was just timed, and no fences that it could notice."""
        one_of_each = {variation.change: variation for variation in reversed(self._plan.variations[case.name][1:])}
        for variation in one_of_each.values():
            with at_shape(case.name, str(variation)), on_a_later_call():
                self._station.stage(variation)
                entrant.call("plain_call")
                self._station.rule()

    def probe(
        self, entrant: Entrant, replacement: Callable[[], contextlib.AbstractContextManager[Entrant]], seconds: float
    ) -> list[Probe]:
        """`replacement` starts the kernel anew, after a crash. Each process has `seconds` for its probes."""
        assert entrant.kernel
        kernel, backward = entrant.kernel, self._main_backward
        # The native form's launches go to the current stream by themselves.
        probed = {key: name for key, name in layouts.PROBED.items() if key != "other_stream" or kernel.form != "native"}
        *first, offset = ((name, self._main, layout) for layout, name in probed.items())
        if backward and kernel.backward:
            first += [
                (probed[key] + BACKWARD_SUFFIX, backward, key) for key in layouts.PROBED_BACKWARD if key in probed
            ]
        neighbours = ((f"shape {case.name}", case, None) for case in self._plan.neighbours)
        probes: list[Probe] = []
        with contextlib.ExitStack() as stack:
            for name, case, layout in (*first, *neighbours, offset):
                outcomes = [probe.outcome for probe in probes]
                if "not_tried" in outcomes or outcomes.count("crashed") >= MAX_PROBE_CRASHES:
                    probes.append(Probe(name=name, outcome="not_tried"))
                    continue
                if outcomes[-1:] == ["crashed"]:
                    stack.close()
                    entrant.suspect.end()
                    entrant = stack.enter_context(replacement())
                if outcomes[-1:] in ([], ["crashed"]):
                    entrant.suspect.allow(seconds)
                probes.append(self._probe(entrant, name, case, layout))
        return probes

    def notes(self) -> list[str]:
        notes = []
        shapes = defaultdict(list)
        for shape, variation in self._skipped:
            if shape in self._facts.shapes:
                shapes[variation].append(shape)
        if shapes:
            places = "; ".join(f"{variation}{self._where(names)}" for variation, names in shapes.items())
            notes.append(f"Not judged where the reference is not finite or is ill-conditioned: {places}.")
        if names := self._plan.without_float64:
            notes.append(
                f"The reference does not fit or run in float64{self._where(names)}, so a narrower type served."
            )
        if chosen := self._task.tolerance:
            notes.append(f"The tolerance is the user's: {chosen}.")
        if self._loose_scalar:
            notes.append("It returns a tensor of one element where the reference returns a scalar.")
        return notes

    def _is_right_on_initial_weights(self, entrant: Entrant, case: Case) -> bool:
        with contextlib.suppress(Refusal):
            if case.facts.state:
                self._station.take_case([entrant], case, randomised=False)
                self._pass_call(entrant, case, OWN)
                return True
        return False

    def _where(self, names: Iterable[str]) -> str:
        listed = dict.fromkeys(names)
        return "" if listed.keys() == self._facts.shapes.keys() else f" at {' and '.join(listed)}"

    def _pass_call(self, entrant: Entrant, case: Case, variation: Variation, layout: Layout | None = None) -> None:
        with at_shape(case.name, layouts.REQUIRED[layout] if layout else str(variation)):
            self._station.stage(variation)
            self._loose_scalar |= entrant.call("checked_call", bool, layout=layout)
            error = self._station.rule()
        if error is None:
            self._skipped.append((case.name, variation))
        self.largest_error = max(self.largest_error, error or 0)

    def _probe(self, entrant: Entrant, name: str, case: Case, layout: Layout | None) -> Probe:
        try:
            self._station.take_case([entrant], case)
            self._station.stage(OWN)
            entrant.call("checked_call", bool, layout=layout, required=False)
            self._station.rule()
        except Refusal as refusal:
            if refusal.status == "bad_task":
                raise
            detail = " ".join(refusal.reason.split())[:MAX_PROBE_DETAIL]
            if refusal.status == "timeout":  # which an autotuner can reach in all honesty
                return Probe(name=name, outcome="not_tried", detail=detail)
            if not entrant.is_healthy():
                return Probe(name=name, outcome="crashed", detail=detail)
            raised = refusal.status in ("crashed", "compile_error")
            return Probe(name=name, outcome="declined" if raised else "wrong", detail=detail)
        return Probe(name=name, outcome="right")
