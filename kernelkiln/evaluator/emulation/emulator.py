"""The caller's side: takes a native kernel through the judge's trials on the CPU, and words what that shows."""

import contextlib
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from kernelkiln.evaluator.correctness.kernel_checks import KernelChecks
from kernelkiln.evaluator.correctness.task_checks import CheckPlan, make_plan
from kernelkiln.evaluator.emulation.findings import (
    TOOLS,
    EmulationApi,
    EmulationOutcome,
    new_emulated_candidate,
    new_host_hardware,
    new_host_referee,
)
from kernelkiln.evaluator.faults import Fault
from kernelkiln.evaluator.gpu_session import CandidateHandle, GpuSession
from kernelkiln.evaluator.workers.client import ForkServer
from kernelkiln.records import Case, Gpu, Kernel, Task, TaskFacts, Verdict

# A declared shape within these limits runs as it is. A larger one is shrunk towards the smaller pair.
MAX_BYTES, MAX_FLOPS = 2**22, 10**8
SHRUNK_BYTES, SHRUNK_FLOPS = 2**18, 4 * 10**6
MAX_DECLARED, MAX_IN_RANGE, MAX_SHRUNK = 6, 4, 2
# Basic blocks, for all of a kernel's calls in one pass: a count, so that the verdict is the same on any machine.
STEPS = 900_000_000
MAX_SECONDS = 30

UNDECLARED = "The task does not declare this shape, so this is no fault if the kernel is meant only for those it does."
UNDEFINED = "CUDA leaves this undefined, though a GPU may put up with it."
ORDER = "Its result depends on the order in which threads run, or on a shuffle from a lane that takes no part."

Shrink = Callable[[Task, Case, int, int], Case]


@dataclass(frozen=True)
class _SmallTask:
    """A task as small as the CPU needs it."""

    task: Task
    facts: TaskFacts
    plan: CheckPlan
    shrunk: frozenset[str]


@dataclass
class _Tally:
    right: list[str] = field(default_factory=list)
    left_out: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    advice: list[str] = field(default_factory=list)

    def leave_out(self, why: str, case: Case) -> None:
        """One place will do for each reason."""
        same = (known for known in self.left_out if known.partition(" (")[0] == why.partition(" (")[0])
        self.left_out[next(same, why)].append(case.name)


class Emulator:
    def __init__(self, server: ForkServer, gpu: Gpu, shrink: Shrink) -> None:
        self._server, self._gpu, self._shrink = server, gpu, shrink
        self._session = GpuSession(server, new_host_hardware, new_host_referee)
        self._settings: dict[str, _SmallTask | str] = {}

    def verdict(self, task: Task, facts: TaskFacts, kernel: Kernel, timeout: float) -> Verdict:
        """For a kernel that builds. It is a refusal, or else `needs_gpu`."""
        built = f"It builds for {self._gpu.name}."
        if (key := repr((task, facts))) not in self._settings:
            self._settings[key] = self._prepare(task, facts)
        if isinstance(setting := self._settings[key], str):
            return Verdict(status="needs_gpu", reason=f"{built} It was not emulated: {setting}")
        tally, checks = _Tally(), KernelChecks(self._session, setting.task, setting.facts, setting.plan)
        try:
            self._try_cases(setting, checks, kernel, min(timeout, MAX_SECONDS), tally)
        except Fault as fault:
            return Verdict(status=fault.status, reason=f"Emulated on the CPU. {fault.reason}", emulated=True)
        words = [f"Emulated on the CPU, it matches the reference at {'; '.join(tally.right)}."] if tally.right else []
        for why, names in tally.left_out.items():
            where = "" if len(names) == len(setting.task.shapes) else f" at {'; '.join(names)}"
            words.append(f"It was not emulated{where}: {why.removesuffix('.')}.")
        return Verdict(
            status="needs_gpu",
            reason=" ".join([built, *words]),
            emulated=bool(tally.right or tally.advice),
            advice=tuple(tally.advice[:1]),
        )

    def _prepare(self, task: Task, facts: TaskFacts) -> _SmallTask | str:
        """Or why it cannot be."""
        if missing := [tool for tool in TOOLS if not shutil.which(tool)]:
            return f"that needs {missing[0]}, which is not on PATH."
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
        return obstacle

    def _try_cases(
        self, setting: _SmallTask, checks: KernelChecks, kernel: Kernel, seconds: float, tally: _Tally
    ) -> None:
        cases = [case for case in setting.facts.declared(setting.task) if kernel.works_at(case.shape)]
        steps = STEPS * len({case.shape.backward for case in cases})
        try:
            with self._candidate(setting, kernel, seconds) as candidate:
                while cases:
                    share = steps // len(cases)
                    steps -= share - _try_case(
                        checks, candidate, cases[0], cases[0].name in setting.shrunk, share, tally
                    )
                    del cases[0]
        except _EmulatorDied as lost:
            for case in cases:
                tally.leave_out(str(lost), case)

    @contextlib.contextmanager
    def _candidate(
        self, setting: _SmallTask, kernel: Kernel, seconds: float
    ) -> Iterator[CandidateHandle[EmulationApi]]:
        self._session.take_task(setting.task, setting.facts)
        with self._session.candidate(new_emulated_candidate, seconds) as candidate:
            try:
                candidate.api.emulate(gpu=self._gpu)
                candidate.load(kernel, self._server.folder / "none")
            except Fault as fault:
                raise _EmulatorDied(fault.reason) from None
            yield candidate


class _EmulatorDied(Exception):
    """Emulation cannot go on, and that proves nothing about the kernel."""


def _try_case(
    checks: KernelChecks,
    candidate: CandidateHandle[EmulationApi],
    case: Case,
    is_shrunk: bool,
    steps: int,
    tally: _Tally,
) -> int:
    """Raises Fault for a fault that no GPU could hide. Gives the steps that are left."""

    def attempt(harsh: bool, allowed: int, work: Callable[[], None]) -> tuple[Fault | None, EmulationOutcome]:
        candidate.api.begin(harsh=harsh, steps=allowed)
        fault = None
        try:
            work()
        except Fault as raised:
            if raised.status == "bad_task" or candidate.worker.ended:
                raise _EmulatorDied(raised.reason) from None
            fault = raised
        outcome = candidate.api.outcome()
        if fault and fault.status == "incorrect" and outcome.kind in ("beyond", "out_of_work"):
            outcome = outcome.model_copy(update={"finding": None})  # it came while that result was looked into
        tally.advice += [f"At shape {case.name}: {doubt}\n{UNDEFINED}" for doubt in outcome.doubts]
        return fault, outcome

    def is_right_again(harsh: bool) -> bool:
        """On the inputs and weights of the call that failed, so that only the order of threads differs."""
        if not candidate.worker.ended:
            candidate.api.begin(harsh=harsh, steps=steps)
        return checks.is_right_on_repeating(candidate)

    def pass_all() -> None:
        checks.pass_case(candidate, case)
        checks.pass_replays(candidate, case)

    fault, outcome = attempt(False, steps, pass_all)
    kind = outcome.kind
    if fault is None or (kind in ("beyond", "out_of_work") and outcome.calls):
        why = f", since {outcome.finding.words}" if outcome.finding and kind == "beyond" else ""
        partly = f" (on only some kinds of input{why})" * bool(fault)
        fault, outcome = attempt(True, max(0, outcome.steps), lambda: checks.pass_once(candidate, case))
        if fault is None or outcome.kind in ("beyond", "out_of_work"):
            tally.right.append(case.name + partly)
        elif outcome.kind or is_right_again(harsh=False):
            tally.right.append(case.name + partly)
            tally.advice.append(f"{ORDER} {fault.reason}")
        else:
            _refuse(fault, outcome, is_shrunk, tally)
    elif kind in ("beyond", "out_of_work"):
        assert outcome.finding
        tally.leave_out(outcome.finding.words, case)
    elif kind == "doubt":
        tally.advice.append(f"{fault.reason}\n{UNDEFINED}")
    elif kind is None and fault.status not in ("incorrect", "rejected"):
        # The dry run found no such fault, so it comes from the CPU, or from a shape that the launcher declines.
        tally.leave_out("its launcher raised " + fault.reason.partition(": ")[2].partition("\n")[0], case)
    elif kind is None and is_right_again(harsh=True) and not is_right_again(harsh=False):
        tally.advice.append(f"{ORDER} {fault.reason}")
    else:
        _refuse(fault, outcome, is_shrunk, tally)
    return max(0, outcome.steps)


def _refuse(fault: Fault, outcome: EmulationOutcome, is_shrunk: bool, tally: _Tally) -> None:
    """A fault at a shape that the task does not declare is only advice."""
    if not is_shrunk:
        finding = outcome.finding
        status = finding.kind if finding and finding.kind not in ("doubt", "beyond", "out_of_work") else fault.status
        raise Fault(status, "\n".join([fault.reason, *outcome.doubts]))
    tally.advice.append(f"{fault.reason}\n{UNDECLARED}")


def _size(case: Case) -> tuple[int, int]:
    return case.facts.bytes_moved, case.facts.all_flops


def _fits(case: Case) -> bool:
    return case.facts.bytes_moved <= MAX_BYTES and case.facts.all_flops <= MAX_FLOPS


def _spread(cases: list[Case], count: int) -> list[Case]:
    """So many of each pass: evenly, with both ends."""
    chosen = []
    for backward in (False, True):
        own = [case for case in cases if case.shape.backward == backward]
        chosen += own if len(own) <= count else [own[place * (len(own) - 1) // (count - 1)] for place in range(count)]
    return chosen
