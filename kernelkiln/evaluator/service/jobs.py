"""Jobs and their results. Each holds all that it needs, names no file, and goes through JSON unchanged."""

from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from kernelkiln.records import Baselines, Cubins, Kernel, Profile, Record, Score, Task, TaskFacts, Tuning, Verdict


class Prepare(Record):
    kind: Literal["prepare"] = "prepare"
    task: Task


class _OnTask(Record):
    task: Task
    facts: TaskFacts
    timeout: float
    cubins: tuple[Cubins, ...] = ()
    """All that the run holds of its kernels."""


class Evaluate(_OnTask):
    kind: Literal["evaluate"] = "evaluate"
    kernel: Kernel
    baselines: Baselines | None
    allowance: int = 0
    """Without a GPU, so many of a Tile kernel's settings are compiled at each shape, for tuning later."""


class Tune(_OnTask):
    kind: Literal["tune"] = "tune"
    kernel: Kernel
    allowance: int


class Diagnose(_OnTask):
    kind: Literal["diagnose"] = "diagnose"
    kernel: Kernel


class Confirm(_OnTask):
    kind: Literal["confirm"] = "confirm"
    finalists: tuple[tuple[Kernel, Verdict], ...]
    baselines: Baselines


class Sanitize(_OnTask):
    kind: Literal["sanitize"] = "sanitize"
    kernel: Kernel
    verdict: Verdict


class Rescore(_OnTask):
    """By KernelBench's rules."""

    kind: Literal["score"] = "score"
    kernel: Kernel


class Prepared(Record):
    kind: Literal["prepared"] = "prepared"
    task: Task
    facts: TaskFacts
    baselines: Baselines | None
    notes: tuple[str, ...] = ()


class Judged(Record):
    kind: Literal["judged"] = "judged"
    verdicts: dict[int, Verdict]
    """By the kernel's place in the job."""
    cubins: tuple[Cubins, ...] = ()
    """Those that the job did not bring."""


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
    """No kernel is at fault."""

    kind: Literal["undone"] = "undone"
    cause: Literal["bad_task", "memory_taken", "missing_tool", "machine"]
    reason: str
    facts: TaskFacts | None = None
    """Of a bad task that runs, though it cannot be judged."""

    @property
    def is_of_the_gpu(self) -> bool:
        """Another GPU may do better."""
        return self.cause in ("memory_taken", "machine")


Job = Annotated[Prepare | Evaluate | Tune | Diagnose | Confirm | Sanitize | Rescore, Field(discriminator="kind")]
JobResult = Annotated[Prepared | Judged | TuneResult | Diagnosed | Scored | JobFailed, Field(discriminator="kind")]
JOBS, RESULTS = TypeAdapter[Job](Job), TypeAdapter[JobResult](JobResult)


def kernels_of(job: Job) -> list[Kernel]:
    if isinstance(job, Confirm):
        return [kernel for kernel, _ in job.finalists]
    return [] if isinstance(job, Prepare) else [job.kernel]
