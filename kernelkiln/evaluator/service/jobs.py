"""Defines the jobs that `eval` and `run` submit to a pool, what each does on an evaluator, and their results.

Each holds all that it needs, names no file, and goes through JSON unchanged. To add a job, list its class in `Job`.
"""

from typing import Annotated, Literal, Self

from pydantic import Field, TypeAdapter

from kernelkiln.errors import SetupError
from kernelkiln.evaluator.backends import backend_of
from kernelkiln.evaluator.evaluator import Evaluator
from kernelkiln.evaluator.faults import CannotBuild, Fault, MemoryTaken
from kernelkiln.evaluator.tools.nsight import ProfilerUnavailable
from kernelkiln.evaluator.tuning.launcher import is_tunable
from kernelkiln.records import Baselines, Cubins, Kernel, Profile, Record, Score, Task, TaskFacts, Tuning, Verdict


class Prepared(Record):
    kind: Literal["prepared"] = "prepared"
    task: Task
    facts: TaskFacts
    baselines: Baselines | None
    notes: tuple[str, ...] = ()


class Judged(Record):
    kind: Literal["judged"] = "judged"
    verdicts: dict[int, Verdict]
    """The keys are the kernels' positions in the job."""
    cubins: tuple[Cubins, ...] = ()
    """The Tile cubins that were compiled for this job, for the run to store."""


class TuneResult(Record):
    kind: Literal["tuned"] = "tuned"
    tuning: Tuning
    kernel: Kernel | None


class Diagnosed(Record):
    kind: Literal["diagnosed"] = "diagnosed"
    profile: Profile


class Scored(Record):
    kind: Literal["scored"] = "scored"
    score: Score


class JobFailed(Record):
    """The result of a job that the task or the machine prevented. No kernel is at fault."""

    kind: Literal["undone"] = "undone"
    cause: Literal["bad_task", "memory_taken", "missing_tool", "machine"]
    reason: str
    verdict: Verdict | None = None
    """The `bad_task` verdict, if that is the cause."""
    facts: TaskFacts | None = None
    """The facts of a bad task that could be inspected, though not judged."""

    @classmethod
    def from_refusal(cls, verdict: Verdict, facts: TaskFacts | None = None) -> Self:
        if verdict.status != "bad_task":
            return cls(cause="machine", reason=verdict.reason, facts=facts)
        return cls(cause="bad_task", reason=verdict.reason, verdict=verdict, facts=facts)

    @property
    def another_gpu_may_succeed(self) -> bool:
        return self.cause in ("memory_taken", "machine")


class Prepare(Record):
    """Scales and inspects a task. Unless `inspect_only`, it also runs the reference and measures the baselines."""

    kind: Literal["prepare"] = "prepare"
    task: Task
    inspect_only: bool = False
    infers_ranges: bool = False

    def run(self, evaluator: Evaluator) -> Prepared | JobFailed:
        task = evaluator.scale(self.task)
        task = evaluator.with_inferred_ranges(task) if self.infers_ranges else task
        facts = evaluator.inspect(task)  # repeated on each new GPU, since a later kernelkiln finds more
        if self.inspect_only:
            return Prepared(task=task, facts=facts, baselines=None)
        try:
            task, facts = evaluator.checked(task, facts)
            baselines = evaluator.baselines(task, facts) if evaluator.environment else None
        except Fault as fault:
            return JobFailed.from_refusal(evaluator.refusal(fault), facts)
        notes = [f"scaled to {task.scale:g}: {'; '.join(shape.name for shape in task.shapes)}"] if task.scale else []
        if task.inferred and (self.infers_ranges or task != self.task):
            notes.append(f"kernels must be right for {', '.join(task.range_texts)}. --fixed-sizes turns that off.")
        notes += baselines.notes if baselines else filter(None, [evaluator.too_large(task, facts)])
        return Prepared(task=task, facts=facts, baselines=baselines, notes=tuple(notes))


class _TaskJob(Record):
    task: Task
    facts: TaskFacts
    timeout: float
    cubins: tuple[Cubins, ...] = ()
    """The Tile cubins that the run has stored for the job's kernels."""


class _KernelJob(_TaskJob):
    kernel: Kernel


class Evaluate(_KernelJob):
    kind: Literal["evaluate"] = "evaluate"
    baselines: Baselines | None = None
    """Without them, they are loaded or measured once the kernel has passed."""
    allowance: int = 0
    """Without a GPU, this many of a Tile kernel's settings are compiled at each shape, for tuning later."""

    def run(self, evaluator: Evaluator) -> Judged | JobFailed:
        verdict = evaluator.evaluate(self.task, self.facts, self.kernel, self.timeout, self.baselines)
        if not backend_of(self.kernel).stores_cubins or verdict.status == "compile_error":
            return _judged(verdict)
        if verdict.status == "needs_gpu" and self.allowance > 1 and is_tunable(self.kernel):
            evaluator.builds.build_settings(self.task, self.facts, self.kernel, self.timeout, self.allowance)
        return _judged(verdict, evaluator.builds.cubin_store.take(self.kernel, self.cubins))


class Tune(_KernelJob):
    kind: Literal["tune"] = "tune"
    allowance: int

    def run(self, evaluator: Evaluator) -> TuneResult:
        tuning, kernel = evaluator.tune(self.task, self.facts, self.kernel, self.timeout, self.allowance)
        return TuneResult(tuning=tuning, kernel=kernel)


class ProfileKernel(_KernelJob):
    kind: Literal["diagnose"] = "diagnose"

    def run(self, evaluator: Evaluator) -> Diagnosed:
        return Diagnosed(profile=evaluator.profile(self.task, self.facts, self.kernel, self.timeout))


class Confirm(_TaskJob):
    kind: Literal["confirm"] = "confirm"
    finalists: tuple[tuple[Kernel, Verdict], ...]
    baselines: Baselines

    def run(self, evaluator: Evaluator) -> Judged:
        return Judged(verdicts=evaluator.confirm(self.task, self.facts, self.finalists, self.timeout, self.baselines))


class Sanitize(_KernelJob):
    kind: Literal["sanitize"] = "sanitize"
    verdict: Verdict
    times_sizes: bool = False
    """Whether a kernel that passes is then timed over the ranges, as one that ships is."""

    def run(self, evaluator: Evaluator) -> Judged | JobFailed:
        verdict = evaluator.sanitize(self.task, self.facts, self.kernel, self.verdict, self.timeout)
        if self.times_sizes and verdict.results and not verdict.size_timings:
            verdict = evaluator.time_sizes(self.task, self.facts, self.kernel, verdict, self.timeout)
        return _judged(verdict)


class ScoreSample(_KernelJob):
    kind: Literal["score"] = "score"

    def run(self, evaluator: Evaluator) -> Scored:
        return Scored(score=evaluator.score(self.task, self.facts, self.kernel, self.timeout))


Job = Annotated[
    Prepare | Evaluate | Tune | ProfileKernel | Confirm | Sanitize | ScoreSample, Field(discriminator="kind")
]
JobResult = Annotated[Prepared | Judged | TuneResult | Diagnosed | Scored | JobFailed, Field(discriminator="kind")]
JOBS = TypeAdapter[Job](Job)


def perform(evaluator: Evaluator, job: Job) -> JobResult:
    """Does one job on one evaluator. Every pool calls this."""
    try:
        return evaluator.retrying_shortages(lambda: job.run(evaluator))
    except Fault as fault:
        return JobFailed.from_refusal(fault.verdict())
    except MemoryTaken as error:
        return JobFailed(cause="memory_taken", reason=str(error))
    except (CannotBuild, ProfilerUnavailable) as error:
        return JobFailed(cause="missing_tool", reason=str(error))
    except SetupError as error:
        return JobFailed(cause="machine", reason=str(error))


def kernels_of(job: Job) -> list[Kernel]:
    if isinstance(job, Confirm):
        return [kernel for kernel, _ in job.finalists]
    return [job.kernel] if isinstance(job, _KernelJob) else []


def _judged(verdict: Verdict, cubins: tuple[Cubins, ...] = ()) -> Judged | JobFailed:
    is_bad_task = verdict.status == "bad_task"
    return JobFailed.from_refusal(verdict) if is_bad_task else Judged(verdicts={0: verdict}, cubins=cubins)
