"""Has compute-sanitizer or Nsight Compute watch a kernel that passed."""

from collections.abc import Sequence
from dataclasses import dataclass

from kernelkiln.evaluator.building.build_queue import BuildQueue
from kernelkiln.evaluator.building.extensions import Extension, ExtensionBuild
from kernelkiln.evaluator.faults import Fault
from kernelkiln.evaluator.gpu_session import GpuSession
from kernelkiln.evaluator.judge import Judge
from kernelkiln.evaluator.tools import nsight, nsight_counters, sanitizer
from kernelkiln.evaluator.tools.replay.job import ReplayJob, start_watcher
from kernelkiln.evaluator.workers.client import ForkServer
from kernelkiln.evaluator.workers.untrusted import UntrustedWorker
from kernelkiln.records import Case, Kernel, Profile, Sanitized, Task, TaskFacts, Verdict

MAX_PROFILED_SHAPES = 3


@dataclass(frozen=True)
class NvidiaTools:
    server: ForkServer
    session: GpuSession
    builds: BuildQueue
    judge: Judge
    task: Task
    facts: TaskFacts
    kernel: Kernel

    def sanitize(self, verdict: Verdict) -> Sanitized:
        """Raises Fault for a finding."""
        if not (program := self.session.referee.find_tool(name=sanitizer.SANITIZER)):
            return sanitizer.MISSING
        required, extra = map(self._its_own, sanitizer.cases_to_sanitize(self.task, self.facts, verdict))
        groups = [[case.shape for case in cases] for cases in (required, extra)]
        outcomes, extras = sanitizer.run_tools(self.server, program, self._job(required + extra), groups)
        return sanitizer.conclude([case.name for case in required], outcomes, [case.name for case in extra], extras)

    def profile(self) -> Profile | str:
        """Nothing that happens here counts against the kernel."""
        if not (program := self.session.referee.find_tool(name=nsight.NSIGHT)):
            return f"{nsight.NSIGHT} is not installed."
        cases = sorted(self._its_own(self.facts.timed(self.task)), key=lambda case: -case.shape.weight)
        del cases[MAX_PROFILED_SHAPES:]
        try:
            job = self._job(cases).model_copy(update={"profiled": True})
            with start_watcher(self.server, nsight.NsightWorker, self.task) as worker:
                reading = UntrustedWorker(worker, 2 * nsight.SECONDS).api.run(program=program, job=job)
        except Fault as fault:
            return Profile(problem=fault.reason[: nsight.MAX_PROBLEM_CHARACTERS])
        if not reading.works:
            return str(reading.problem)
        findings = {
            case.name: found
            for case, launches in zip(cases, reading.shapes, strict=False)
            if (found := nsight_counters.findings(launches, case.facts.bytes_moved))
        }
        return Profile(findings=findings, problem=None if findings else reading.problem)

    def _its_own(self, cases: Sequence[Case]) -> list[Case]:
        return [case for case in cases if self.kernel.works_at(case.shape)]

    def _job(self, cases: Sequence[Case]) -> ReplayJob:
        extensions: dict[str, ExtensionBuild] = {}

        def build(extension: Extension) -> ExtensionBuild:
            return extensions.setdefault(extension.model_dump_json(), self.builds.extension(extension))

        symbols = self.judge.symbols(self.kernel, cases, build)
        return ReplayJob(
            task=self.task,
            shapes=tuple(case.shape for case in cases),
            kernel=self.kernel,
            gradients={case.name: case.facts.backward for case in cases if case.facts.backward},
            symbols=tuple(symbols),
            extensions=extensions,
            prebuilt=self.builds.folder_of(self.kernel),
        )
