"""The evaluator as its callers see it: check a task, measure its baselines, judge kernels and confirm winners."""

import contextlib
import functools
import math
import shutil
from collections.abc import Callable, Iterator, Sequence
from typing import Self, TypeVar

from kernelkiln.errors import SetupError
from kernelkiln.evaluator.building.build_queue import BuildQueue
from kernelkiln.evaluator.correctness.task_checks import CheckPlan, check_without_gpu, make_plan
from kernelkiln.evaluator.emulation.emulator import Emulator
from kernelkiln.evaluator.faults import CannotBuild, Fault, MachineFault, MemoryTaken
from kernelkiln.evaluator.gpu import memory
from kernelkiln.evaluator.gpu.known_gpus import DEFAULT_GPU, known_gpu, known_memory
from kernelkiln.evaluator.gpu_session import GpuSession
from kernelkiln.evaluator.inspection.interface import InspectorApi, new_inspector
from kernelkiln.evaluator.interfaces import HardwareFactory, new_gpu_hardware
from kernelkiln.evaluator.judge import Judge
from kernelkiln.evaluator.kernelbench.scoring import Scoring
from kernelkiln.evaluator.timing.baselines import keep_baselines, load_baselines, measure_baselines
from kernelkiln.evaluator.tools.nvidia_tools import NvidiaTools
from kernelkiln.evaluator.tools.sanitizer import SANITIZER
from kernelkiln.evaluator.tuning.tuner import Tuner
from kernelkiln.evaluator.workers.calls import Api
from kernelkiln.evaluator.workers.client import ForkServer, Worker
from kernelkiln.evaluator.workers.limits import Limits
from kernelkiln.evaluator.workers.untrusted import UntrustedWorker
from kernelkiln.records import (
    JUDGE_VERSION,
    Baselines,
    Case,
    Environment,
    FaultCode,
    Gpu,
    Kernel,
    Profile,
    Score,
    Task,
    TaskFacts,
    Tuning,
    Verdict,
)

INSPECTION_SECONDS = 300
MIN_SCRATCH_BYTES = 2**28

Result = TypeVar("Result")


class Evaluator:
    """`gpu` is what kernels are built for where none is present. Workers reach the GPU through `hardware`.

    `device` is the GPU to use, as CUDA_VISIBLE_DEVICES names it. One thread at a time may use an evaluator, though
    any may start builds. `own_tasks` says that no task comes from a run file, so tasks may run where they cannot be
    confined.
    """

    def __init__(
        self,
        gpu: Gpu | None = None,
        deadline: float = math.inf,
        hardware: HardwareFactory = new_gpu_hardware,
        limits: Limits | None = None,
        device: str | None = None,
        own_tasks: bool = False,
    ) -> None:
        self._absent_gpu = gpu or known_gpu(DEFAULT_GPU)
        self._server = ForkServer(limits or Limits(), device, own_tasks)
        self._server.deadline = deadline
        self._session = GpuSession(self._server, hardware)
        self._scoring = Scoring(self._server, hardware, self._session.faults)
        self._plans: dict[str, CheckPlan | Fault | None] = {}
        self._baselines: dict[str, Baselines] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._server.close()
        if "builds" in vars(self):
            self.builds.close()

    @property
    def environment(self) -> Environment | None:
        """None on a machine without a GPU."""
        return self._session.environment

    @property
    def gpu(self) -> Gpu:
        return self.environment.gpu if self.environment else self._absent_gpu

    @property
    def missing_compiler(self) -> str | None:
        """Why nothing can be built on this machine, if so."""
        return self.builds.missing_nvrtc

    @property
    def has_sanitizer(self) -> bool:
        return bool(self.environment and self._session.referee.find_tool(name=SANITIZER))

    @property
    def confinement_gaps(self) -> list[str]:
        """The names of the protections that do not hold on this machine."""
        return self._server.gaps

    def start_confined(self, factory: Callable[[], Api], task: Task | None = None) -> Worker[Api]:
        return self._server.start_confined(factory, task)

    def start_for_task(self, factory: Callable[[], Api], task: Task | None = None) -> Worker[Api]:
        return self._server.start_for_task(factory, task)

    @functools.cached_property
    def _memory_bytes(self) -> int | None:
        """Of the GPU here, or else of the one that kernels are built for."""
        return self._session.referee.memory_bytes() if self.environment else known_memory(self._absent_gpu)

    def too_large(self, task: Task, facts: TaskFacts) -> str | None:
        """The words for a task that is not likely to fit in the GPU's memory."""
        return memory.too_large(task, facts, self._memory_bytes) if self._memory_bytes else None

    def scale(self, task: Task) -> Task:
        """Shrinks a task that asks for it. Raises Fault for one that does not run, or does not shrink."""
        if not task.scale or task.unscaled:
            return task
        with self._inspector(task) as inspector:
            return inspector.scale()

    def inspect(self, task: Task, with_neighbours: bool = True) -> TaskFacts:
        """Raises Fault for a task that does not run."""
        with self._inspector(task) as inspector:
            return inspector.inspect(with_neighbours)

    def check(self, task: Task, facts: TaskFacts) -> CheckPlan | None:
        """Runs the reference. Raises Fault for a task that cannot be judged. Without a GPU there is no plan."""
        if (key := repr((task, facts))) not in self._plans:
            try:
                if self.environment and self._memory_bytes:
                    memory.may_fit(task, facts, self._memory_bytes)
                self._plans[key] = (make_plan if self.environment else check_without_gpu)(self._session, task, facts)
            except Fault as fault:
                self._plans[key] = fault.but(status="bad_task")
        if isinstance(found := self._plans[key], Fault):
            raise found
        return found

    def baselines(self, task: Task, facts: TaskFacts) -> Baselines:
        """Needs a GPU. Raises Fault for a task that cannot be judged."""
        assert self.environment
        self.check(task, facts)
        if (key := repr(task)) not in self._baselines:
            if not (found := load_baselines(self.builds.cache, task, self.environment)):
                self._session.take_task(task, facts)
                found = measure_baselines(self._session, task, facts, self.environment)
                keep_baselines(self.builds.cache, task, found)
            self._baselines[key] = found
        return self._baselines[key]

    def binaries(
        self, task: Task, facts: TaskFacts, kernel: Kernel, timeout: float, gpu: Gpu
    ) -> tuple[dict[str, bytes], str]:
        """As `Builds.binaries`, for a GPU that need not be the one here."""
        with contextlib.closing(BuildQueue(self._server, gpu, for_real=False)) as builds:
            builds.shelf = self.builds.shelf
            return builds.binaries(task, facts, kernel, timeout)

    def start_build(self, task: Task, facts: TaskFacts, kernel: Kernel, timeout: float) -> None:
        """Lets a kernel that will be evaluated later build meanwhile."""
        if not self.missing_compiler:
            self.builds.start(task, facts, kernel, timeout)

    def evaluate(
        self, task: Task, facts: TaskFacts, kernel: Kernel, timeout: float, baselines: Baselines | None = None
    ) -> Verdict:
        """Without `baselines`, they are found or measured once the kernel has passed."""
        verdict = self._if_its_own(kernel, self._evaluate(task, facts, kernel, timeout, baselines))
        built = {"built_for": self.gpu.capability, "built_with": self.environment and self.environment.nvrtc}
        return verdict if verdict.environment else verdict.model_copy(update=built)

    def _evaluate(
        self, task: Task, facts: TaskFacts, kernel: Kernel, timeout: float, baselines: Baselines | None
    ) -> Verdict:
        if self.missing_compiler:
            raise SetupError(self.missing_compiler)
        build = self.builds.take(task, facts, kernel, timeout)
        found_by_build = []

        def await_build() -> None:
            try:
                build.result()
            except Fault as fault:
                # A launcher can fail on pretended tensors and work on real ones, so a GPU has the last word.
                # One in another form may also take another path there, such as a fallback to PyTorch.
                is_sure = fault.status in ("compile_error", "timeout")
                if is_sure or (kernel.form == "native" and fault.status != "crashed"):
                    found_by_build.append(fault)
                    raise

        try:
            if not self.environment:
                self.check(task, facts)
                unfollowed = build.result()
                if kernel.form != "native":
                    built = f"It builds for {self.gpu.name}. Only the native form is emulated, so it needs a GPU."
                    return Verdict(status="needs_gpu", reason=unfollowed or built)
                if kernel.language == "tile":
                    built = f"It builds for {self.gpu.name}. Tile kernels are not emulated, so it needs a GPU."
                    return Verdict(status="needs_gpu", reason=unfollowed or built)
                emulated = self._emulator.verdict(task, facts, kernel, timeout)
                return (
                    Verdict(status="needs_gpu", reason=unfollowed) if unfollowed and not emulated.emulated else emulated
                )
            judge = self._judge(task, facts, timeout)
            return judge.verdict(kernel, await_build, lambda: baselines or self.baselines(task, facts))
        except Fault as fault:
            return self._refusal(fault, None if found_by_build else self.environment)

    def confirm(
        self,
        task: Task,
        facts: TaskFacts,
        finalists: Sequence[tuple[Kernel, Verdict]],
        timeout: float,
        baselines: Baselines,
    ) -> dict[int, Verdict]:
        """Times kernels that passed afresh, turn about. Gives each place's new verdict, or the one refusal."""
        try:
            judge = self._judge(task, facts, timeout)
            verdicts = judge.race(finalists, baselines)
            if len(finalists) > 1 and any(verdict.code == "out_of_memory" for verdict in verdicts.values()):
                # They do not fit together, so each takes turns with the baseline alone.
                verdicts = {place: judge.race([finalist], baselines)[0] for place, finalist in enumerate(finalists)}
            return {place: self._if_its_own(finalists[place][0], verdict) for place, verdict in verdicts.items()}
        except Fault as fault:
            if fault.status == "bad_task":
                raise
            raise SetupError(f"A baseline of {task.name} could not be timed again. {fault.reason}") from None

    def sanitize(self, task: Task, facts: TaskFacts, kernel: Kernel, verdict: Verdict, timeout: float) -> Verdict:
        """The verdict of a kernel that passed, with compute-sanitizer's word on it, or else a refusal."""
        try:
            return verdict.model_copy(
                update={"sanitizer": self._watchers(task, facts, kernel, timeout).sanitize(verdict)}
            )
        except Fault as fault:
            return self._if_its_own(kernel, self._refusal(fault, self.environment))

    def recheck(self, task: Task, facts: TaskFacts, kernel: Kernel, verdict: Verdict, timeout: float) -> Verdict:
        """An older judge's pass, once this one has checked the kernel's results too, or else a refusal. Needs a GPU."""
        try:
            self.builds.take(task, facts, kernel, timeout).exception()  # only to fill the cache
            not_capturable = self._judge(task, facts, timeout).check(kernel)
        except Fault as fault:
            return self._if_its_own(kernel, self._refusal(fault, self.environment))
        return verdict.model_copy(update={"rechecked_by": JUDGE_VERSION, "not_capturable": not_capturable})

    def profile(self, task: Task, facts: TaskFacts, kernel: Kernel, timeout: float) -> Profile | str:
        """Of a kernel that passed. Text says why Nsight Compute does not work on this machine."""
        return self._watchers(task, facts, kernel, timeout).profile()

    def tune(
        self, task: Task, facts: TaskFacts, kernel: Kernel, timeout: float, allowance: int
    ) -> tuple[Tuning, Kernel | None]:
        """Tries up to `allowance` settings a shape. The tuned kernel, if there is one, has yet to be judged."""
        return Tuner(self._session, self.builds, task, facts, kernel, timeout).tune(allowance)

    def score(self, task: Task, facts: TaskFacts, kernel: Kernel, timeout: float) -> Score:
        """By KernelBench's rules. Needs a GPU."""
        assert self.environment
        return self._scoring.score(self.builds, task, facts, kernel, timeout)

    def without_false_blame(self, work: Callable[[], Result]) -> Result:
        """Does a job. After a shortage of memory or disk, raises SetupError if others caused it, or else retries."""
        self._session.faults.clear()
        try:
            result = work()
        except (Fault, MachineFault) as fault:
            if not self._is_worth_repeating([fault]):
                raise
        else:
            if not self._is_worth_repeating(self._session.faults):
                return result
        self._session.faults.clear()
        return work()

    @property
    def fault_codes(self) -> set[FaultCode | None]:
        """The codes of the faults that the last job met."""
        return {fault.code for fault in self._session.faults}

    def _refusal(self, fault: Fault, environment: Environment | None) -> Verdict:
        self._session.faults.append(fault)
        return fault.verdict(environment)

    def _if_its_own(self, kernel: Kernel, verdict: Verdict) -> Verdict:
        if verdict.refused and (why := self.builds.why_not_its_fault(kernel, verdict.code)):
            raise CannotBuild(why)
        return verdict

    def _is_worth_repeating(self, faults: Sequence[Fault | MachineFault]) -> bool:
        """The program that held the memory may have left since."""
        if (
            any(fault.code == "disk_full" for fault in faults)
            and shutil.disk_usage(self._server.folder).free < MIN_SCRATCH_BYTES
        ):
            raise SetupError(f"The disk of {self._server.folder.parent} is full, and workers write there.")
        reasons = " ".join(fault.reason for fault in faults if fault.code == "out_of_memory")
        if not (reasons and self.environment) or memory.asked_too_much(reasons, self._memory_bytes or 0):
            return False
        self._plans, self._baselines = {}, {}
        if (taken := self._session.memory_of_others()) > memory.CROWDED_SHARE:
            raise MemoryTaken(f"Another process holds {taken:.0%} of the GPU's memory, and too little is left.")
        return True

    def _watchers(self, task: Task, facts: TaskFacts, kernel: Kernel, timeout: float) -> NvidiaTools:
        judge = self._judge(task, facts, timeout)
        return NvidiaTools(self._server, self._session, self.builds, judge, task, facts, kernel)

    @contextlib.contextmanager
    def _inspector(self, task: Task) -> Iterator[InspectorApi]:
        with self.start_for_task(new_inspector, task) as worker:
            try:
                inspector = UntrustedWorker(worker, INSPECTION_SECONDS).api
                inspector.open(task, self._absent_gpu)
                yield inspector
            except Fault as fault:
                raise fault.but(status="bad_task") from None

    def _shrink(self, task: Task, case: Case, max_bytes: int, max_flops: int) -> Case:
        with self._inspector(task) as inspector:
            return inspector.shrink(case, max_bytes, max_flops)

    def _judge(self, task: Task, facts: TaskFacts, timeout: float) -> Judge:
        plan = self.check(task, facts)
        assert plan
        return Judge(self._session, self.builds, task, facts, plan, timeout)

    @functools.cached_property
    def _emulator(self) -> Emulator:
        return Emulator(self._server, self.gpu, self._shrink)

    @functools.cached_property
    def builds(self) -> BuildQueue:
        """Evaluators of like GPUs may be given the same."""
        return BuildQueue(self._server, self.gpu, for_real=self.environment is not None)
