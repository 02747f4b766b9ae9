"""Defines an attempt (one kernel tried for one task), and the prompt and reply that it came from."""

from typing import Annotated, Literal

from kernelkiln.records.base import Record, Shared
from kernelkiln.records.kernelbench import Score
from kernelkiln.records.kernels import Kernel, Language
from kernelkiln.records.measurements import Interval
from kernelkiln.records.peak_memory import Preference
from kernelkiln.records.tasks import Task
from kernelkiln.records.verdicts import Sanitized, Status, Verdict

Intent = Literal["propose", "repair", "speed_up", "merge"]


class BrokenTry(Record):
    """The usage of a request whose reply broke off. Counts that the server did not give are estimated."""

    prompt_tokens: int
    completion_tokens: int
    cost: float | None = None


class Prompt(Record):
    system: Annotated[str, Shared]
    user: str
    revision: int = 0
    """How often the request was changed: made shorter, or given to another model."""
    language: Language = "cuda"
    """The language that the prompt asks for."""
    prefer: Preference = "speed"
    """What the prompt asks the model to put first."""
    broken_tries: tuple[BrokenTry, ...] = ()
    """Broken tries are kept with the request, so that budgets count them even if no reply ever comes."""


class Reply(Record):
    text: str
    source: Literal["endpoint", "command", "batch", "recorded"]
    model: str | None = None
    reasoning: str | None = None
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    """The part of `prompt_tokens` that the server read from its cache."""
    cache_write_tokens: int | None = None
    """The part of `prompt_tokens` that the server wrote to its cache."""
    reasoning_tokens: int | None = None
    """The part of `completion_tokens` that went into reasoning."""
    cost: float | None = None
    """The cost at the first prices that the run had for this model."""
    temperature: float | None = None
    broken_tries: tuple[BrokenTry, ...] = ()
    """The request's earlier tries that broke off. The counts and the cost above leave them out."""

    @property
    def label(self) -> str:
        imported = "model-written, imported from a batch file"
        how = {
            "endpoint": "model-written",
            "command": "printed by a model's command",
            "batch": imported,
            "recorded": f"recorded: {imported}",
        }[self.source]
        return f"{how} ({self.model})" if self.model else how


class Attempt(Record):
    """One kernel tried for one task: a seed, a model's reply or a tuned copy, with the verdict that counts for it."""

    id: int
    task: str
    origin: Literal["seed", "model", "tuned"]
    parent: int | None = None
    other_parent: int | None = None
    """The second parent of a merge."""
    intent: Intent | None = None
    model: str | None = None
    """The model that was asked. `reply.model` is the one that answered."""
    idea: str = ""
    """A seed's name, or the reply's own line on what it tries."""
    prompt: Prompt | None = None
    reply: Reply | None = None
    kernel: Kernel | None = None
    no_code: str | None = None
    """Why the reply held no kernel."""
    same_as: int | None = None
    """An earlier attempt with the same code. This one has its verdict, and no place in the ranking."""
    verdict: Verdict | None = None
    kernelbench: Score | None = None
    prefer: Preference = "speed"
    """What the attempt is ranked by. This is the run's present setting, whatever its prompt asked for."""

    @property
    def status(self) -> Status | Literal["no_code", "needs_reply", "needs_build"]:
        if self.verdict:
            return self.verdict.status
        if self.no_code:
            return "no_code"
        return "needs_build" if self.reply or self.kernel else "needs_reply"

    @property
    def language(self) -> Language:
        """The kernel's language, or else the one that the prompt asked for."""
        return self.kernel.language if self.kernel else self.prompt.language if self.prompt else "cuda"

    @property
    def waiting(self) -> bool:
        return self.status.startswith("needs_")

    @property
    def time_us(self) -> float | None:
        return self.verdict.time_us if self.verdict else None

    @property
    def speedup(self) -> float | None:
        return self.verdict.speedup if self.verdict else None

    @property
    def interval_us(self) -> Interval | None:
        return self.verdict.interval_us if self.verdict else None

    @property
    def shapes_us(self) -> tuple[float, ...]:
        return tuple(result.timing.median_us for result in self.verdict.results) if self.verdict else ()

    @property
    def peak_bytes(self) -> int | None:
        return self.verdict.peak_bytes if self.verdict else None

    @property
    def shapes_peak_bytes(self) -> tuple[int | None, ...]:
        """The peak memory at each timed shape. It is empty unless all were measured."""
        results = self.verdict.results if self.verdict and self.peak_bytes is not None else ()
        return tuple(result.timing.peak_bytes for result in results)

    @property
    def judge(self) -> int | None:
        """The JUDGE_VERSION under which a GPU judged the kernel."""
        return self.verdict.environment.judge if self.verdict and self.verdict.environment else None

    @property
    def confirmed_in(self) -> int | None:
        return self.verdict.confirmed_in if self.verdict else None

    @property
    def sanitizer(self) -> Sanitized | None:
        return self.verdict.sanitizer if self.verdict else None

    @property
    def recorded(self) -> bool:
        return self.reply is not None and self.reply.source == "recorded"

    @property
    def failed(self) -> bool:
        return not self.waiting and self.status != "passed"

    @property
    def advice(self) -> tuple[str, ...]:
        return self.verdict.advice if self.verdict else ()

    @property
    def emulated(self) -> bool:
        return self.verdict is not None and self.verdict.emulated

    @property
    def reason(self) -> str:
        return self.verdict.reason if self.verdict else self.no_code or ""

    @property
    def label(self) -> str:
        if self.origin == "seed":
            return "seed kernel"
        if self.origin == "tuned":
            return f"tuned from attempt {self.parent}"
        return self.reply.label if self.reply else "requested"


class Example(Record):
    """A task's best kernel, which the prompts for similar tasks show."""

    task: Task
    kernel: Kernel
    speedup: float
    gpu: str
