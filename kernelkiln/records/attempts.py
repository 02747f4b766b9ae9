"""A run's attempts and settings."""

from typing import Literal

from pydantic import Field, field_validator

from kernelkiln.records.base import Record
from kernelkiln.records.tasks import DType, Kernel, Scale
from kernelkiln.records.verdicts import Status, Verdict

Intent = Literal["propose", "repair", "speed_up"]


class Prompt(Record):
    system: str
    user: str


class Reply(Record):
    text: str
    source: Literal["endpoint", "batch", "recorded"]
    model: str | None = None
    reasoning: str | None = None
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None

    @property
    def label(self) -> str:
        imported = "model-written, imported from a batch file"
        how = {"endpoint": "model-written", "batch": imported, "recorded": f"recorded: {imported}"}[self.source]
        return f"{how} ({self.model})" if self.model else how


class Attempt(Record):
    id: int
    task: str
    origin: Literal["seed", "model", "tuned"]
    parent: int | None = None
    intent: Intent | None = None
    idea: str = ""
    """A seed's name, or the reply's own line on what it tries."""
    prompt: Prompt | None = None
    reply: Reply | None = None
    kernel: Kernel | None = None
    no_code: str | None = None
    """Why the reply held no kernel."""
    verdict: Verdict | None = None

    @property
    def status(self) -> Status | Literal["no_code", "needs_reply", "needs_build"]:
        if self.verdict:
            return self.verdict.status
        if self.no_code:
            return "no_code"
        return "needs_build" if self.reply or self.kernel else "needs_reply"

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
        return self.reply.label if self.reply else "requested"


DEFAULT_TIMEOUT = 60.0
MAX_TIMEOUT = 86400
RECORDED_MODEL = "recorded"
DTYPE_NAMES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}


class Settings(Record):
    """What a run remembers between commands. The key and the endpoint's address are never among them."""

    model: str | None = None
    batch: bool = False
    attempts: int = Field(default=6, ge=0)
    width: int = Field(default=1, ge=1)
    gpu: str | None = None
    timeout: float = Field(default=DEFAULT_TIMEOUT, gt=0, le=MAX_TIMEOUT)
    temperature: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    max_tokens: int | None = Field(default=None, ge=1)
    reasoning_effort: str | None = None
    dtype: DType | None = None
    scale: Scale | None = None

    @field_validator("dtype", mode="before")
    @classmethod
    def _by_any_name(cls, name: object) -> object:
        return (
            DTYPE_NAMES.get(name.removeprefix("torch."), name.removeprefix("torch.")) if isinstance(name, str) else name
        )

    @property
    def for_tasks(self) -> dict[str, object]:
        """Those that replace a task's own."""
        chosen = {"dtype": self.dtype, "scale": None if self.scale == 1 else self.scale}
        return {name: value for name, value in chosen.items() if value is not None}
