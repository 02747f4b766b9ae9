"""Defines the settings that a run keeps between commands. They hold no key, server address or model command."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    JsonValue,
    SerializerFunctionWrapHandler,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)

from kernelkiln.records.attempts import Intent, Reply
from kernelkiln.records.base import Positive, Record
from kernelkiln.records.kernels import Language
from kernelkiln.records.peak_memory import Preference
from kernelkiln.records.tasks import DType, Scale

DEFAULT_TIMEOUT = 60.0
MAX_TIMEOUT = 86400
RECORDED_MODEL = "recorded"
DTYPE_NAMES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}
# Each concurrent request takes a thread, and each tuned setting a build and a timing.
MAX_CONCURRENCY, MAX_TUNED_SETTINGS = 512, 1000
# extra_body may not set these: the run sets them itself, or could not read the answer if they were set.
OWN_BODY_KEYS = ("model", "messages", "stream", "n")
# What OpenAI charges for writing to its prompt cache, as a multiple of the price of input.
CACHE_WRITE_FACTOR = 1.25
# A week. Sockets and timers overflow on far longer waits.
MAX_WAIT_MINUTES = 7 * 24 * 60

Api = Literal["chat", "responses"]
Policy = Literal["tree", "chain", "best_of_n"]
_Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_Minutes = Annotated[float, Field(gt=0, le=MAX_WAIT_MINUTES)]


class _SettingsRecord(Record):
    @field_validator("*", mode="wrap")
    @classmethod
    def _refuse_bool_as_number(cls, given: object, convert: ValidatorFunctionWrapHandler) -> object:
        if isinstance(value := convert(given), int | float) and isinstance(given, bool) and value is not given:
            raise ValueError("it needs a number")
        return value


class Prices(_SettingsRecord):
    """A model's prices for a million tokens, in the user's currency."""

    input: _Amount
    output: _Amount
    cached_input: _Amount | None = None
    cache_write: _Amount | None = None

    def of(self, prompt_tokens: int, completion_tokens: int, cached_tokens: int = 0, written_tokens: int = 0) -> float:
        """Returns a request's cost. Tokens read from or written to the server's cache are among `prompt_tokens`."""
        cached = min(cached_tokens, prompt_tokens)
        written = min(written_tokens, prompt_tokens - cached)
        prompt = (
            (prompt_tokens - cached - written) * self.input
            + cached * (self.input if self.cached_input is None else self.cached_input)
            + written * (CACHE_WRITE_FACTOR * self.input if self.cache_write is None else self.cache_write)
        )
        return (prompt + completion_tokens * self.output) / 1e6

    def of_reply(self, reply: Reply) -> float | None:
        if reply.prompt_tokens is None or reply.completion_tokens is None:
            return None
        cached, written = reply.cached_tokens or 0, reply.cache_write_tokens or 0
        return self.of(reply.prompt_tokens, reply.completion_tokens, cached, written)


class Budget(_SettingsRecord):
    """Limits on the whole run, summed over all the commands that work on it."""

    attempts: int | None = Field(default=None, ge=0)
    tokens: int | None = Field(default=None, ge=0)
    money: _Amount | None = None
    hours: Positive | None = None


class ModelOptions(_SettingsRecord):
    """Options for requests to a model. At the top of a run.toml they hold for each model that gives none itself."""

    temperature: _Amount | None = None
    max_tokens: int | None = Field(default=None, ge=1)
    reasoning_effort: str | None = None
    extra_body: dict[str, JsonValue] = {}
    context_tokens: int | None = Field(default=None, ge=1)
    concurrency: int = Field(default=8, ge=1, le=MAX_CONCURRENCY)
    retry_minutes: _Amount = 2
    prices: Prices | None = None
    api: Api = "chat"
    stream: bool = True
    idle_minutes: _Minutes = 30
    """How long a server may send nothing. A reasoning model can think for that long before its first byte."""
    reply_minutes: _Minutes = 120

    @field_validator("api", mode="before")
    @classmethod
    def _normalize_api(cls, name: object) -> object:
        return name.strip().lower() if isinstance(name, str) else name

    @field_validator("extra_body")
    @classmethod
    def _check_extra_body(cls, body: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if taken := [key for key in OWN_BODY_KEYS if key in body]:
            raise ValueError(f"it cannot set {taken[0]}")
        return body


class Model(ModelOptions):
    name: str | None
    """The name may be None only where requests go into batch files."""
    share: Positive = 1
    intents: tuple[Intent, ...] = ()
    """The kinds of request that go to this model. Empty means all kinds."""
    key_variable: str | None = Field(default=None, pattern=r"^[A-Z_][A-Z0-9_]*$")
    """A variable named by a stored run is never read. It only shows that the run.toml is needed again."""
    has_own_address: bool = False
    """The model has its own server or command. Its requests wait until that is given again, and go nowhere else."""

    @model_serializer(mode="wrap")
    def _dump_set_fields(self, serialize: SerializerFunctionWrapHandler) -> dict[str, object]:
        """Omits unset options, so that they still follow the run's options when the run is resumed."""
        return {key: value for key, value in serialize(self).items() if key in self.model_fields_set}


class Destination(Record):
    """Where a run has sent the requests of models without their own address. It can forbid a server, not pick one."""

    kind: Literal["server", "command", "none", "unknown"]
    """With "none", every model had its own address. With "unknown", the run is older than this record."""
    salt: str = ""
    digest: str = ""
    """The salted hash of the server's address."""


class Settings(ModelOptions):
    """A run's settings. Each field but `from_file` and `destination` is a key of run.toml."""

    model: str | None = None
    models: tuple[Model, ...] = ()
    batch: bool = False
    attempts: int = Field(default=6, ge=0)
    width: int = Field(default=1, ge=1)
    budget: Budget = Budget()
    language: Language = "cuda"
    protocol: Literal["kernelbench"] | None = None
    prefer: Preference = "speed"
    """With "memory", kernels are ranked by peak memory, and time decides among those that tie."""
    policy: Policy = "tree"
    patience: int = Field(default=8, ge=0)
    tune: int = Field(default=24, ge=0, le=MAX_TUNED_SETTINGS)
    profile: bool = True
    cold: bool = False
    hints: dict[str, str] = {}
    """Extra text for prompts, by a pattern of task names."""
    templates: dict[str, str] = {}
    """The user's own prompt templates, by file name."""
    gpu: str | None = Field(default=None, coerce_numbers_to_str=True)
    """The GPU to build for when there is none: a name, or a compute capability such as 8.6."""
    timeout: float = Field(default=DEFAULT_TIMEOUT, gt=0, le=MAX_TIMEOUT)
    dtype: DType | None = None
    scale: Scale | None = None
    backward: bool | None = None
    fixed_sizes: bool | None = None
    from_file: tuple[str, ...] = ()
    """The keys whose values a run.toml gave. One that is taken out of the file goes back to its default."""
    destination: Destination | None = None
    """This is None until the run has had a model to send requests to."""

    @field_validator("dtype", mode="before")
    @classmethod
    def _normalize_dtype(cls, name: object) -> object:
        return DTYPE_NAMES.get(short := name.removeprefix("torch."), short) if isinstance(name, str) else name

    @field_validator("policy", "language", "protocol", "prefer", mode="before")
    @classmethod
    def _normalize_choice(cls, name: object) -> object:
        return name.lower().replace("-", "_") if isinstance(name, str) else name

    @model_validator(mode="after")
    def _check_model_names(self) -> Self:
        names = [model.name for model in self.models]
        if self.model and names:
            raise ValueError("give either model or [[models]], not both")
        if len(set(names)) < len(names):
            raise ValueError("two models have the same name")
        if RECORDED_MODEL in names:
            raise ValueError("the recorded replies cannot be one of [[models]]")
        return self

    @property
    def for_tasks(self) -> dict[str, object]:
        """The settings that replace a task's own."""
        chosen = {"dtype": self.dtype, "scale": None if self.scale == 1 else self.scale, "backward": self.backward}
        chosen["fixed_sizes"] = self.fixed_sizes
        return {name: value for name, value in chosen.items() if value is not None}

    @property
    def resolved_models(self) -> list[Model]:
        """The run's models, each with the run's options filled in. There is at least one."""
        shared = {option: getattr(self, option) for option in ModelOptions.model_fields}
        return [
            model.model_copy(update={key: value for key, value in shared.items() if key not in model.model_fields_set})
            for model in self.models or [Model(name=self.model)]
        ]
