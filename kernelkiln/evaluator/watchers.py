"""Has compute-sanitizer or Nsight Compute watch a kernel that passed."""

from collections.abc import Sequence
from dataclasses import dataclass

from kernelkiln.evaluator.building.builds import Builds
from kernelkiln.evaluator.building.extensions import Built, Extension
from kernelkiln.evaluator.diagnosis import counters, nsight
from kernelkiln.evaluator.faults import Refusal
from kernelkiln.evaluator.judge import Judge
from kernelkiln.evaluator.replaying.job import Job, start_watcher
from kernelkiln.evaluator.sanitizing import review
from kernelkiln.evaluator.station import Station
from kernelkiln.evaluator.workers.client import ForkServer
from kernelkiln.evaluator.workers.suspect import Suspect
from kernelkiln.records import Case, Kernel, Profile, Sanitized, Task, TaskFacts, Verdict

MAX_PROFILED_SHAPES = 3


@dataclass(frozen=True)
class Watchers:
    server: ForkServer
    station: Station
    builds: Builds
    judge: Judge
    task: Task
    facts: TaskFacts
    kernel: Kernel

    def sanitize(self, verdict: Verdict) -> Sanitized:
        """Raises Refusal for a finding."""
        if not (program := self.station.ask("find_tool", str | None, name=review.SANITIZER)):
            return review.MISSING
        required, extra = map(self._its_own, review.cases_to_sanitize(self.task, self.facts, verdict))
        groups = [[case.shape for case in cases] for cases in (required, extra)]
        outcomes, extras = review.run_tools(self.server, program, self._job(required + extra), groups)
        return review.conclude([case.name for case in required], outcomes, [case.name for case in extra], extras)

    def profile(self) -> Profile | str:
        """Nothing that happens here counts against the kernel."""
        if not (program := self.station.ask("find_tool", str | None, name=nsight.NSIGHT)):
            return f"{nsight.NSIGHT} is not installed."
        cases = sorted(self._its_own(self.facts.timed(self.task)), key=lambda case: -case.shape.weight)
        del cases[MAX_PROFILED_SHAPES:]
        try:
            job = self._job(cases).model_copy(update={"profiled": True})
            with start_watcher(self.server, nsight.WORKER, self.task) as worker:
                reading = Suspect(worker, 2 * nsight.SECONDS).call("run", nsight.Reading, program=program, job=job)
        except Refusal as refusal:
            return Profile(problem=refusal.reason[: nsight.MAX_PROBLEM_CHARACTERS])
        if not reading.works:
            return str(reading.problem)
        findings = {
            case.name: found
            for case, launches in zip(cases, reading.shapes, strict=False)
            if (found := counters.findings(launches, case.facts.bytes_moved))
        }
        return Profile(findings=findings, problem=None if findings else reading.problem)

    def _its_own(self, cases: Sequence[Case]) -> list[Case]:
        return [case for case in cases if self.kernel.works_at(case.shape)]

    def _job(self, cases: Sequence[Case]) -> Job:
        extensions: dict[str, Built] = {}

        def build(extension: Extension) -> Built:
            return extensions.setdefault(extension.model_dump_json(), self.builds.extension(extension))

        symbols = self.judge.symbols(self.kernel, cases, {"extension": (Extension, build)})
        return Job(
            task=self.task,
            shapes=tuple(case.shape for case in cases),
            kernel=self.kernel,
            gradients={case.name: case.facts.backward for case in cases if case.facts.backward},
            symbols=tuple(symbols),
            extensions=extensions,
            prebuilt=self.builds.folder_of(self.kernel),
        )
