"""Runs the judge's checks of a native kernel on the CPU, from the caller's process, and writes the verdict."""

import shutil
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from kernelkiln.evaluator.correctness.kernel_checks import KernelChecks
from kernelkiln.evaluator.correctness.task_checks import CheckPlan, make_plan
from kernelkiln.evaluator.emulation.interface import (
    TOOLS,
    EmulationApi,
    EmulationOutcome,
    new_emulated_candidate,
    new_host_hardware,
    new_host_referee,
)
from kernelkiln.evaluator.faults import Fault
from kernelkiln.evaluator.gpu_session import AnyCandidate, CandidateHandle, GpuSession
from kernelkiln.evaluator.workers.client import ForkServer
from kernelkiln.records import Case, Gpu, Kernel, Task, TaskFacts, Verdict

# A declared shape within these limits runs as it is. A larger one is shrunk towards the smaller pair.
MAX_BYTES, MAX_FLOPS = 2**22, 10**8
SHRUNK_BYTES, SHRUNK_FLOPS = 2**18, 4 * 10**6
MAX_DECLARED, MAX_IN_RANGE, MAX_SHRUNK = 6, 4, 2
# The budget, in basic blocks, for a kernel's calls in one pass. A count gives the same verdict on any machine.
STEPS = 900_000_000
MAX_SECONDS = 30

UNDECLARED = "The task does not declare this shape, so this is no fault if the kernel is meant only for those it does."
UNDEFINED = "CUDA leaves this undefined, though a GPU may tolerate it."
ORDER = "Its result depends on the order in which threads run, or on a shuffle from a lane that takes no part."

Shrink = Callable[[Task, Case, int, int], Case]
CaseCheck = Callable[[AnyCandidate, Case], object]


@dataclass(frozen=True)
class _SmallTask:
    """A task cut down to shapes that the CPU can run. `shrunk` names those that the task does not declare."""

    task: Task
    facts: TaskFacts
    plan: CheckPlan
    shrunk: frozenset[str]


class _CannotEmulate(Exception):
    """Emulation cannot start or go on, which proves nothing about the kernel."""


class Emulator:
    def __init__(self, server: ForkServer, gpu: Gpu, shrink: Shrink) -> None:
        self._server, self._gpu, self._shrink = server, gpu, shrink
        self._session = GpuSession(server, new_host_hardware, new_host_referee)
        self._small_tasks: dict[str, _SmallTask | _CannotEmulate] = {}

    def verdict(self, task: Task, facts: TaskFacts, kernel: Kernel, timeout: float) -> Verdict:
        """Emulates a kernel that builds. The verdict is a refusal, or else `needs_gpu`."""
        built = f"It builds for {self._gpu.name}."
        if (key := repr((task, facts))) not in self._small_tasks:
            self._small_tasks[key] = self._prepare(task, facts)
        if isinstance(small := self._small_tasks[key], _CannotEmulate):
            return Verdict(status="needs_gpu", reason=f"{built} It was not emulated: {small}")
        run = _KernelEmulation(KernelChecks(self._session, small.task, small.facts, small.plan), small.shrunk)
        try:
            self._check_cases(run, small, kernel, min(timeout, MAX_SECONDS))
        except Fault as fault:
            return Verdict(status=fault.status, reason=f"Emulated on the CPU. {fault.reason}", emulated=True)
        sentences = [built]
        if run.passed:
            sentences.append(f"Emulated on the CPU, it matches the reference at {'; '.join(run.passed)}.")
        for why, names in run.skipped.items():
            where = "" if len(names) == len(small.task.shapes) else f" at {'; '.join(names)}"
            sentences.append(f"It was not emulated{where}: {why.removesuffix('.')}.")
        emulated = bool(run.passed or run.advice)
        return Verdict(status="needs_gpu", reason=" ".join(sentences), emulated=emulated, advice=tuple(run.advice[:1]))

    def _prepare(self, task: Task, facts: TaskFacts) -> _SmallTask | _CannotEmulate:
        """Chooses and shrinks the shapes to emulate, and checks the task at them."""
        if missing := [tool for tool in TOOLS if not shutil.which(tool)]:
            return _CannotEmulate(f"that needs {missing[0]}, which is not on PATH.")
        declared = sorted(facts.declared(task), key=_size)
        in_range = sorted(filter(_fits, facts.in_range), key=_size)
        fitting = _spread(list(filter(_fits, declared)), MAX_DECLARED) + _spread(in_range, MAX_IN_RANGE)
        large = _spread([case for case in declared if not _fits(case)], MAX_SHRUNK)
        obstacle = "the task is too large for the CPU, and halving the sizes at the top of its file does not shrink it."
        try:
            smaller = [self._shrink(task, case, SHRUNK_BYTES, SHRUNK_FLOPS) for case in large]
        except Fault as fault:
            smaller, obstacle = [], f"the task could not be shrunk. {fault.reason}"
        shrunk = list({repr((case.facts.inputs, case.facts.state)): case for case in smaller if _fits(case)}.values())
        for cases in filter(None, [fitting + shrunk, fitting] if shrunk else [fitting]):
            shapes = tuple(case.shape.model_copy(update={"weight": 1}) for case in cases)
            small = task.model_copy(update={"shapes": shapes, "ranges": {}})
            found = TaskFacts(shapes={case.name: case.facts for case in cases})
            try:  # a task can be constant, or fail, only when it is small
                plan = make_plan(self._session, small, found)
            except Fault as fault:
                obstacle = f"the task cannot be checked on the CPU at a small size. {fault.reason}"
            else:
                return _SmallTask(small, found, plan, frozenset(case.name for case in shrunk))
        return _CannotEmulate(obstacle)

    def _check_cases(self, run: "_KernelEmulation", small: _SmallTask, kernel: Kernel, seconds: float) -> None:
        """Emulates the kernel at each case, giving each an equal share of the steps that are left."""
        cases = [case for case in small.facts.declared(small.task) if kernel.works_at(case.shape)]
        steps = STEPS * len({case.shape.backward for case in cases})
        self._session.load_task_state(small.task, small.facts)
        try:
            with self._session.candidate(new_emulated_candidate, seconds) as candidate:
                try:
                    candidate.api.emulate(gpu=self._gpu)
                    candidate.load(kernel, self._server.folder / "none")
                except Fault as fault:
                    raise _CannotEmulate(fault.reason) from None
                while cases:
                    steps -= run.check_case(candidate, cases[0], steps // len(cases))
                    del cases[0]
        except _CannotEmulate as error:
            for case in cases:
                run.skip(str(error), case)


@dataclass
class _KernelEmulation:
    """Runs one kernel's cases, and collects what passed, what was skipped and why, and the advice."""

    checks: KernelChecks
    shrunk: frozenset[str]
    passed: list[str] = field(default_factory=list)
    skipped: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    advice: list[str] = field(default_factory=list)
    _first_reasons: dict[str, str] = field(default_factory=dict)

    def skip(self, why: str, case: Case, feature: str | None = None) -> None:
        """Cases that need the same unsupported feature are listed under the first one's reason and source line."""
        self.skipped[self._first_reasons.setdefault(feature or why, why)].append(case.name)

    def check_case(self, candidate: CandidateHandle[EmulationApi], case: Case, steps: int) -> int:
        """Returns the steps that it used. Raises Fault for a fault that no GPU could hide."""

        def attempt(reverse: bool, allowed: int, *checks: CaseCheck) -> tuple[Fault | None, EmulationOutcome]:
            candidate.api.begin(reverse, allowed)
            fault = None
            try:
                for check in checks:
                    check(candidate, case)
            except Fault as raised:
                if raised.status == "bad_task" or candidate.worker.ended:
                    raise _CannotEmulate(raised.reason) from None
                fault = raised
            outcome = candidate.api.outcome()
            if fault and fault.status == "incorrect" and outcome.gave_up:
                outcome = outcome.model_copy(update={"finding": None})  # it gave up only while diagnosing that result
            self.advice += [f"At shape {case.name}: {warning}\n{UNDEFINED}" for warning in outcome.warnings]
            return fault, outcome

        def is_right_again(reverse: bool) -> bool:
            """Repeats the failed call on the same inputs and weights, so that only the order of threads differs."""
            if not candidate.worker.ended:
                candidate.api.begin(reverse, steps)
            return self.checks.passes_when_repeated(candidate)

        fault, outcome = attempt(False, steps, self.checks.check_case, self.checks.check_graph_replays)
        finding = outcome.finding
        if fault is None or (outcome.gave_up and outcome.calls):
            why = f", since {finding.text}" if finding and finding.kind == "unsupported" else ""
            passed = f"{case.name} (on only some kinds of input{why})" if fault else case.name
            fault, outcome = attempt(True, max(0, outcome.steps), self.checks.check_once)
            if fault is None or outcome.gave_up:
                self.passed.append(passed)
            elif outcome.kind or is_right_again(reverse=False):
                self.passed.append(passed)
                self.advice.append(f"{ORDER} {fault.reason}")
            else:
                self._refuse(case, fault, outcome)
        elif finding and outcome.gave_up:
            self.skip(finding.text, case, finding.feature)
        elif outcome.kind == "undefined":
            self.advice.append(f"{fault.reason}\n{UNDEFINED}")
        elif not finding and fault.status not in ("incorrect", "rejected"):
            # The dry run found no such fault, so it comes from the CPU, or from a shape that the launcher declines.
            self.skip("its launcher raised " + fault.first_reason.partition("\n")[0], case)
        elif not finding and is_right_again(reverse=True) and not is_right_again(reverse=False):
            self.advice.append(f"{ORDER} {fault.reason}")
        else:
            self._refuse(case, fault, outcome)
        return steps - max(0, outcome.steps)

    def _refuse(self, case: Case, fault: Fault, outcome: EmulationOutcome) -> None:
        """Raises the fault. At a shrunk shape, which the task does not declare, it is only advice."""
        if case.name not in self.shrunk:
            kind = outcome.kind
            status = kind if kind and kind not in ("undefined", "unsupported", "out_of_steps") else fault.status
            raise Fault(status, "\n".join([fault.reason, *outcome.warnings]))
        self.advice.append(f"{fault.reason}\n{UNDECLARED}")


def _size(case: Case) -> tuple[int, int]:
    return case.facts.bytes_moved, case.facts.all_flops


def _fits(case: Case) -> bool:
    return case.facts.bytes_moved <= MAX_BYTES and case.facts.all_flops <= MAX_FLOPS


def _spread(cases: list[Case], count: int) -> list[Case]:
    """Picks `count` forward and `count` backward cases, evenly spaced and with both ends."""
    chosen = []
    for backward in (False, True):
        same_pass = [case for case in cases if case.shape.backward == backward]
        chosen += (
            same_pass
            if len(same_pass) <= count
            else [same_pass[index * (len(same_pass) - 1) // (count - 1)] for index in range(count)]
        )
    return chosen
