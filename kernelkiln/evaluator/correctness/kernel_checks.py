"""Runs the calls that a kernel must get right, and the probes, which it may fail and still pass."""

import contextlib
import itertools
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import NoReturn

from kernelkiln.evaluator.backends import backend_of
from kernelkiln.evaluator.correctness import layouts
from kernelkiln.evaluator.correctness.input_variations import OWN, Variation
from kernelkiln.evaluator.correctness.layouts import Layout
from kernelkiln.evaluator.correctness.rules import at_a_sample, at_shape, on_a_later_call
from kernelkiln.evaluator.correctness.task_checks import CheckPlan
from kernelkiln.evaluator.faults import Fault
from kernelkiln.evaluator.gpu_session import AnyCandidate, GpuSession
from kernelkiln.records import Case, Probe, Task, TaskFacts
from kernelkiln.records.tasks import BACKWARD_SUFFIX

# Each crash in a probe costs a new process.
MAX_PROBE_CRASHES = 3
MAX_PROBE_DETAIL = 200
# The bytes that fill shared memory, in turn. As floats they are NaN, which a sum shows and fmaxf drops, and then about
# 3e38 and -2e38, which a maximum and a minimum show.
SHARED_POISONS = (0xFF, 0x7F, 0xFE)
# On a shared GPU, another program may run between the fill and the launch, so poison does not show every time.
FILL_TRIES = 4
# A kernel that fails on half of all weights is then taken to ignore them once in sixteen refusals.
OTHER_WEIGHTS_TRIES = 3
# A module that updates its state is called this many more times, each from the state that the last call left.
FOLLOWING_CALLS = 2
# A counter that is never reset fails the second replay, and two alternating buffers fail the third.
REPLAYS = 3
IGNORES_WEIGHTS = "It ignores weights of the task, and is right only while they keep their initial values."
READS_UNWRITTEN_SHARED = "It reads shared memory that it has not written, and is right only where that holds zeros."
FROZEN_ON_REPLAY = (
    "A replay repeats the captured launches with the same arguments, and runs no Python. "
    "Keep counters and flags on the GPU, and have each call reset them."
)

StartCandidate = Callable[[], contextlib.AbstractContextManager[AnyCandidate]]


def _one_line(reason: str) -> str:
    return " ".join(reason.split())[:MAX_PROBE_DETAIL]


@dataclass(frozen=True)
class _CheckedCall:
    """Everything needed to repeat a checked call exactly."""

    case: Case
    weights_seed: int
    variation: Variation
    layout: Layout | None
    shared_byte: int
    seed: int = field(default_factory=lambda: secrets.randbits(63))

    def __str__(self) -> str:
        return layouts.REQUIRED[self.layout] if self.layout else str(self.variation)


class KernelChecks:
    """Checks one kernel against a task's reference. Each check raises Fault at the first wrong result."""

    def __init__(self, session: GpuSession, task: Task, facts: TaskFacts, plan: CheckPlan) -> None:
        self._session, self._task, self._facts, self._plan = session, task, facts, plan
        self._main = Case(shape=task.main_shape, facts=facts.shapes[task.main_shape.name])
        gradients = [case for case in facts.declared(task) if case.shape.backward]
        self._main_backward = max(gradients, key=lambda case: case.shape.weight, default=None)
        self._skipped = list(plan.skipped)
        self._loose_scalar = False
        self._poisons = itertools.cycle(SHARED_POISONS)
        self._weights_seed = 0
        self._failed: _CheckedCall | None = None
        self.largest_error = 0.0

    def check_required(self, candidate: AnyCandidate) -> None:
        """Checks every declared shape in full, and each sampled size of a range on a few kinds of input."""
        for case in self._facts.declared(self._task):
            self.check_case(candidate, case)
        everywhere = self._plan.everywhere
        varied = itertools.cycle(everywhere[1:] or [OWN])
        # The largest index at the largest size is where an offset overflows.
        ends = [variation for variation in everywhere if variation.change == "both_ends"]
        # An epsilon shows only beside small values.
        tiny = [variation for variation in everywhere if variation.change == "tiny"]
        with at_a_sample(), candidate.worker.own_time_limit():
            for case in self._facts.samples:
                self._load_case(candidate, case)
                for variation in dict.fromkeys((OWN, next(varied), *ends, *(tiny if case.shape.floats else ()))):
                    self._check_call(candidate, case, variation)

    def check_case(self, candidate: AnyCandidate, case: Case) -> None:
        """Checks one shape: the task's own inputs, repeated calls, varied inputs, other layouts and special values."""
        self._load_case(candidate, case)
        self._check_own_inputs_and_weights(candidate, case)
        if case.shape.backward:  # from the second call on, a forward on other inputs comes before the backward
            self._check_call(candidate, case, OWN)
        for number in range(2, 2 + FOLLOWING_CALLS) if case.facts.updated_state else ():
            with at_shape(case.name, f"on call {number} in a row, from the state that the last one left"):
                self._session.referee.stage_inputs(OWN, carries_state=True)
                candidate.api.checked_call()
                self._session.referee.check_outputs()
        for variation in self._plan.varied_at(case.name, special=False):
            self._check_call(candidate, case, variation)
        for layout in layouts.REQUIRED if case in (self._main, self._main_backward) else ():
            if layout != "early_start" or candidate.api.has_dependent_launches():
                self._check_call(candidate, case, OWN, layout)
        for variation in self._plan.varied_at(case.name, special=True):
            self._check_call(candidate, case, variation)

    def check_once(self, candidate: AnyCandidate, case: Case) -> None:
        self._load_case(candidate, case)
        self._check_call(candidate, case, OWN)

    def check_after_timing(self, candidate: AnyCandidate, case: Case) -> None:
        """Checks the module that was just timed on varied inputs, without red zones that it could detect."""
        ordinary = reversed(self._plan.varied_at(case.name, special=False))
        for variation in {variation.change: variation for variation in ordinary}.values():
            with at_shape(case.name, str(variation)), on_a_later_call():
                self._session.referee.stage_inputs(variation)
                candidate.api.plain_call()
                self._session.referee.check_outputs()

    def check_graph_replays(self, candidate: AnyCandidate, case: Case) -> str | None:
        """Checks replays of a CUDA graph. If capture fails, returns why, and the worker is then unfit for use."""
        self._load_case(candidate, case)
        with at_shape(case.name, "on the stream that is to capture a CUDA graph"):
            self._session.referee.stage_inputs(OWN)
            if (why := candidate.api.capture()) is not None:
                return _one_line(why)
        for number in range(1, REPLAYS + 1):
            with at_shape(case.name, f"on replay {number} of a CUDA graph, with new inputs"):
                self._session.referee.stage_inputs(OWN, carries_state=number > 1)
                candidate.api.replay()
                try:
                    self._session.referee.check_outputs()
                except Fault as fault:
                    advice = f" {FROZEN_ON_REPLAY}" if fault.status == "incorrect" else ""
                    raise fault.but(reason=fault.reason + advice) from None
        return None

    def passes_when_repeated(self, candidate: AnyCandidate, randomised: bool = True, seed: int | None = None) -> bool:
        """Repeats the last call that was wrong, on the same inputs. False if it is wrong again, or there is none.

        `seed` gives it other weights.
        """
        if self._failed is None or candidate.worker.ended:
            return False
        with contextlib.suppress(Fault):
            self._session.load_case([candidate], self._failed.case, randomised, seed or self._failed.weights_seed)
            return self._is_right(candidate, self._failed)
        return False

    def probe(self, candidate: AnyCandidate, replacement: StartCandidate, seconds: float) -> list[Probe]:
        """Tries other layouts and shapes. `replacement` restarts a crashed kernel, and each process has `seconds`."""
        assert candidate.kernel
        kernel, backward = candidate.kernel, self._main_backward
        # The native form's launches go to the current stream by themselves.
        probed = {
            key: name
            for key, name in layouts.PROBED.items()
            if key != "other_stream" or not backend_of(kernel).launches_through_runtime
        }
        *first, offset = ((name, self._main, layout) for layout, name in probed.items())
        if backward and kernel.backward:
            keys = (key for key in layouts.PROBED_BACKWARD if key in probed)
            first += [(probed[key] + BACKWARD_SUFFIX, backward, key) for key in keys]
        neighbours = ((f"shape {case.name}", case, None) for case in self._plan.neighbours)
        probes: list[Probe] = []
        with contextlib.ExitStack() as stack:
            for name, case, layout in (*first, *neighbours, offset):
                outcomes = [probe.outcome for probe in probes]
                shape = None if layout else case.name
                if "not_tried" in outcomes or outcomes.count("crashed") >= MAX_PROBE_CRASHES:
                    probes.append(Probe(name=name, outcome="not_tried", layout=layout, shape=shape))
                    continue
                if outcomes[-1:] == ["crashed"] or (not outcomes and candidate.worker.ended):
                    stack.close()
                    candidate.worker.end()
                    candidate = stack.enter_context(replacement())
                if outcomes[-1:] in ([], ["crashed"]):
                    candidate.worker.allow(seconds)
                probe = self._probe(candidate, name, case, layout)
                probes.append(probe.model_copy(update={"layout": layout, "shape": shape}))
        return probes

    def notes(self) -> list[str]:
        notes = []
        shapes = defaultdict(list)
        for shape, variation in self._skipped:
            if shape in self._facts.shapes:
                shapes[variation].append(shape)
        if shapes:
            places = "; ".join(f"{variation}{self._where(names)}" for variation, names in shapes.items())
            notes.append(f"Not judged where the reference raises, is not finite or is ill-conditioned: {places}.")
        if names := self._plan.without_float64:
            notes.append(f"The reference does not fit or run in float64{self._where(names)}; a narrower type was used.")
        if chosen := self._task.tolerance:
            notes.append(f"The tolerance is the user's: {chosen}.")
        if self._loose_scalar:
            notes.append("It returns a tensor of one element where the reference returns a scalar.")
        return notes

    def _check_own_inputs_and_weights(self, candidate: AnyCandidate, case: Case) -> None:
        try:
            self._check_call(candidate, case, OWN)
        except Fault as fault:
            if case.facts.state and self._needs_initial_weights(candidate):
                raise fault.but(status="incorrect", reason=f"{IGNORES_WEIGHTS} {fault.reason}") from None
            raise

    def _needs_initial_weights(self, candidate: AnyCandidate) -> bool:
        """Whether the last wrong call passes on those and on no others, unlike a kernel whose error is at the limit."""
        others = (self.passes_when_repeated(candidate, seed=secrets.randbits(63)) for _ in range(OTHER_WEIGHTS_TRIES))
        return self.passes_when_repeated(candidate, randomised=False) and not any(others)

    def _load_case(self, candidate: AnyCandidate, case: Case) -> None:
        self._weights_seed, self._failed = secrets.randbits(63), None
        self._session.load_case([candidate], case, seed=self._weights_seed)

    def _where(self, names: Iterable[str]) -> str:
        listed = dict.fromkeys(names)
        return "" if listed.keys() == self._facts.shapes.keys() else f" at {' and '.join(listed)}"

    def _check_call(
        self, candidate: AnyCandidate, case: Case, variation: Variation, layout: Layout | None = None
    ) -> None:
        call = _CheckedCall(case, self._weights_seed, variation, layout, next(self._poisons))
        with at_shape(case.name, str(call)):
            self._run_call(candidate, call)
        try:
            error = self._session.referee.check_outputs()
        except Fault as fault:
            self._raise_with_cause(candidate, call, fault)
        if error is None:
            self._skipped.append((case.name, variation))
        self.largest_error = max(self.largest_error, error or 0)

    def _raise_with_cause(self, candidate: AnyCandidate, call: _CheckedCall, fault: Fault) -> NoReturn:
        """Raises the fault with its shape and inputs. A cause is named only if the same inputs pass without it."""
        blamed_call, cause = call, ""
        if fault.status == "incorrect":
            if call.layout and not self._is_right(candidate, plain := replace(call, layout=None)):
                blamed_call = plain
            if not blamed_call.layout and self._needs_zeros_in_shared_memory(candidate, call):
                cause = f"{READS_UNWRITTEN_SHARED} "
            self._failed = None if cause else call
        with at_shape(call.case.name, str(blamed_call)):
            raise fault.but(reason=cause + fault.reason)

    def _run_call(self, candidate: AnyCandidate, call: _CheckedCall) -> None:
        self._session.referee.stage_inputs(call.variation, call.seed)
        self._loose_scalar |= candidate.api.checked_call(layout=call.layout, shared_byte=call.shared_byte)

    def _is_right(self, candidate: AnyCandidate, call: _CheckedCall) -> bool:
        with contextlib.suppress(Fault):
            if not candidate.worker.ended:
                self._run_call(candidate, call)
                self._session.referee.check_outputs()
                return True
        return False

    def _needs_zeros_in_shared_memory(self, candidate: AnyCandidate, call: _CheckedCall) -> bool:
        """Whether the call fails on poisoned shared memory and always passes on zeros, unlike a flaky kernel."""
        wrong = 0
        for _ in range(FILL_TRIES):
            if not self._is_right(candidate, replace(call, shared_byte=0)):
                return False
            wrong += not self._is_right(candidate, call)
        return wrong >= FILL_TRIES / 2

    def _probe(self, candidate: AnyCandidate, name: str, case: Case, layout: Layout | None) -> Probe:
        try:
            self._session.load_case([candidate], case)
            if layout in layouts.DELAYED:  # a process's first launch loads the kernel, and that waits for every stream
                self._session.referee.stage_inputs(OWN)
                candidate.api.checked_call(required=False)
            self._session.referee.stage_inputs(OWN)
            candidate.api.checked_call(layout=layout, required=False)
            self._session.referee.check_outputs()
        except Fault as fault:
            if fault.status == "bad_task":
                raise
            detail = _one_line(fault.reason)
            if fault.status == "timeout":  # an honest autotuner can reach the limit
                return Probe(name=name, outcome="not_tried", detail=detail)
            if not candidate.is_healthy():
                return Probe(name=name, outcome="crashed", detail=detail)
            raised = fault.status in ("crashed", "compile_error")
            return Probe(name=name, outcome="declined" if raised else "wrong", detail=detail)
        return Probe(name=name, outcome="right")
