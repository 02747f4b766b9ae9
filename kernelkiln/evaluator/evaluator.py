"""The entry point of the evaluator: it checks tasks, measures baselines, judges kernels and confirms winners."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence

from kernelkiln.errors import SetupError
from kernelkiln.evaluator.backends import backend_of
from kernelkiln.evaluator.building.build_queue import Build, BuildQueue
from kernelkiln.evaluator.emulation.emulator import Emulator
from kernelkiln.evaluator.faults import CannotBuild, Fault, MachineFault
from kernelkiln.evaluator.gpu.known_gpus import DEFAULT_GPU, known_gpu
from kernelkiln.evaluator.interfaces import HardwareFactory, new_gpu_hardware
from kernelkiln.evaluator.judge import Finalist, Judge
from kernelkiln.evaluator.kernelbench.scoring import Scoring
from kernelkiln.evaluator.retries import Result, retry_after_shortage
from kernelkiln.evaluator.task_preparer import TaskPreparer
from kernelkiln.evaluator.timing.size_timings import time_sizes
from kernelkiln.evaluator.tools import nsight, sanitizer
from kernelkiln.evaluator.tuning.tuner import Tuner
from kernelkiln.evaluator.workers.calls import Api
from kernelkiln.evaluator.workers.client import ForkServer, Worker
from kernelkiln.evaluator.workers.limits import Limits
from kernelkiln.records import JUDGE_VERSION, Baselines, Gpu, Kernel, Profile, Score, Task, TaskFacts, Tuning, Verdict


class Evaluator(TaskPreparer, contextlib.AbstractContextManager["Evaluator"]):
    """Judges kernels on one GPU, through worker processes. One thread at a time may use it; any may start builds.

    `gpu` is what to build for if none is present, and `device` is the GPU to use, as CUDA_VISIBLE_DEVICES names it.
    `own_tasks` says that no task comes from a run file, so tasks may run where they cannot be confined.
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
        super().__init__(ForkServer(limits or Limits(), device, own_tasks), hardware, gpu or known_gpu(DEFAULT_GPU))
        self._server.deadline = deadline
        self._scoring = Scoring(self._server, hardware, self._session.faults)

    def __exit__(self, *_: object) -> None:
        self._server.close()
        if "builds" in vars(self):
            self.builds.close()

    @property
    def missing_compiler(self) -> str | None:
        """Why nothing can be built on this machine, if so."""
        return self.builds.missing_nvrtc

    @property
    def has_sanitizer(self) -> bool:
        return bool(self.environment and self._session.referee.find_tool(name=sanitizer.SANITIZER))

    @property
    def confinement_gaps(self) -> list[str]:
        """The names of the protections that do not hold on this machine."""
        return self._server.gaps

    def start_confined(self, factory: Callable[[], Api], task: Task | None = None) -> Worker[Api]:
        return self._server.start_confined(factory, task)

    def start_for_task(self, factory: Callable[[], Api]) -> Worker[Api]:
        return self._server.start_for_task(factory, None)

    def binaries(
        self, task: Task, facts: TaskFacts, kernel: Kernel, timeout: float, gpu: Gpu, check_launches: bool = False
    ) -> tuple[dict[str, bytes], str]:
        """Calls `BuildQueue.binaries` for a GPU that need not be the one here."""
        with contextlib.closing(BuildQueue(self._server, gpu, has_gpu=False)) as builds:
            builds.cubin_store = self.builds.cubin_store
            return builds.binaries(task, facts, kernel, timeout, check_launches)

    def evaluate(
        self, task: Task, facts: TaskFacts, kernel: Kernel, timeout: float, baselines: Baselines | None = None
    ) -> Verdict:
        """Judges a kernel. Without `baselines`, they are loaded or measured once the kernel has passed."""
        if self.missing_compiler:
            raise SetupError(self.missing_compiler)
        build, used_gpu = self.builds.take(task, facts, kernel, timeout), True

        def await_build() -> None:
            nonlocal used_gpu
            try:
                build.result()
            except Fault as fault:
                if fault.status in backend_of(kernel).final_in_dry_run:
                    used_gpu = False
                    raise

        try:
            if self.environment:
                judge = self._judge(task, facts, timeout)
                verdict = judge.verdict(kernel, await_build, lambda: baselines or self.baselines(task, facts))
            else:
                verdict = self._without_gpu(task, facts, kernel, timeout, build)
        except Fault as fault:
            verdict = self.refusal(fault, used_gpu)
        verdict = self._unless_tool_missing(kernel, verdict)
        built = {"built_for": self.gpu.capability, "built_with": self.environment.nvrtc if self.environment else None}
        return verdict if verdict.environment else verdict.model_copy(update=built)

    def _without_gpu(self, task: Task, facts: TaskFacts, kernel: Kernel, timeout: float, build: Build) -> Verdict:
        self.check(task, facts)
        reason = build.result()
        incomplete = Verdict(status="needs_gpu", reason=reason, code="incomplete_build") if reason else None
        if why := backend_of(kernel).why_not_emulated:
            built = f"It builds for {self.gpu.name}. {why}, so it needs a GPU."
            return incomplete or Verdict(status="needs_gpu", reason=built)
        emulated = self._emulator.verdict(task, facts, kernel, timeout)
        return incomplete if incomplete and not emulated.emulated else emulated

    def confirm(
        self, task: Task, facts: TaskFacts, finalists: Sequence[Finalist], timeout: float, baselines: Baselines
    ) -> dict[int, Verdict]:
        """Times kernels that passed again, interleaved. Returns new verdicts by position, or the one refusal."""
        try:
            judge = self._judge(task, facts, timeout)
            verdicts = judge.confirm(finalists, baselines)
            if len(finalists) > 1 and any(verdict.code == "out_of_memory" for verdict in verdicts.values()):
                # The finalists do not fit in memory together, so each is interleaved with the baseline alone.
                self._session.faults.clear()
                verdicts = {place: judge.confirm([finalist], baselines)[0] for place, finalist in enumerate(finalists)}
            return {place: self._unless_tool_missing(finalists[place][0], found) for place, found in verdicts.items()}
        except Fault as fault:
            if fault.status == "bad_task":
                raise
            reason = f"A baseline of {task.name} could not be timed again. {fault.reason}"
            raise MachineFault(reason, fault.code) from None

    def sanitize(self, task: Task, facts: TaskFacts, kernel: Kernel, verdict: Verdict, timeout: float) -> Verdict:
        """Runs compute-sanitizer on a kernel that passed. Returns its verdict with the outcome, or a refusal."""
        try:
            found = sanitizer.sanitize(self._server, self._judge(task, facts, timeout), kernel, verdict)
            return verdict.model_copy(update={"sanitizer": found})
        except Fault as fault:
            return self._unless_tool_missing(kernel, self.refusal(fault))

    def time_sizes(self, task: Task, facts: TaskFacts, kernel: Kernel, verdict: Verdict, timeout: float) -> Verdict:
        """Times a kernel that passed beside eager PyTorch, over its ranges. Returns its verdict, or a refusal."""
        try:
            timings = time_sizes(self._judge(task, facts, timeout), kernel)
            return verdict.model_copy(update={"size_timings": timings})
        except Fault as fault:
            return self._unless_tool_missing(kernel, self.refusal(fault))

    def recheck(self, task: Task, facts: TaskFacts, kernel: Kernel, verdict: Verdict, timeout: float) -> Verdict:
        """Puts a kernel that an older judge passed through today's checks, untimed. Needs a GPU."""
        try:
            self.builds.take(task, facts, kernel, timeout).exception()  # only to fill the cache
            not_capturable = self._judge(task, facts, timeout).check(kernel)
        except Fault as fault:
            return self._unless_tool_missing(kernel, self.refusal(fault))
        return verdict.model_copy(update={"rechecked_by": JUDGE_VERSION, "not_capturable": not_capturable})

    def profile(self, task: Task, facts: TaskFacts, kernel: Kernel, timeout: float) -> Profile:
        """Runs Nsight Compute on a kernel that passed. Raises ProfilerUnavailable if that does not work here."""
        return nsight.profile(self._server, self._judge(task, facts, timeout), kernel)

    def tune(
        self, task: Task, facts: TaskFacts, kernel: Kernel, timeout: float, allowance: int
    ) -> tuple[Tuning, Kernel | None]:
        """Tries up to `allowance` settings a shape. The tuned kernel, if there is one, has yet to be judged."""
        return Tuner(self._session, self.builds, task, facts, kernel, timeout).tune(allowance)

    def score(self, task: Task, facts: TaskFacts, kernel: Kernel, timeout: float) -> Score:
        """Scores a kernel by KernelBench's rules. Needs a GPU."""
        assert self.environment
        return self._scoring.score(self.builds, task, facts, kernel, timeout)

    def retrying_shortages(self, work: Callable[[], Result]) -> Result:
        return retry_after_shortage(work, self._session, self, self._server.folder)

    @property
    def lost_a_worker(self) -> bool:
        """Whether a worker was killed from outside during the last job."""
        return any(fault.code == "killed" for fault in self._session.faults)

    def refusal(self, fault: Fault, used_gpu: bool = True) -> Verdict:
        """Turns a fault into a verdict, and records it for `retrying_shortages`."""
        self._session.faults.append(fault)
        return fault.verdict(self.environment if used_gpu else None)

    def _unless_tool_missing(self, kernel: Kernel, verdict: Verdict) -> Verdict:
        if verdict.refused and (why := self.builds.missing_tool(kernel, verdict.code)):
            raise CannotBuild(why)
        return verdict

    def _judge(self, task: Task, facts: TaskFacts, timeout: float) -> Judge:
        plan = self.check(task, facts)
        assert plan
        return Judge(self._session, self.builds, task, facts, plan, timeout)

    @functools.cached_property
    def _emulator(self) -> Emulator:
        return Emulator(self._server, self.gpu, self._shrink)
