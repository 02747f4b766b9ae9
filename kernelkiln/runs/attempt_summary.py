"""Summarizes an attempt without its prompt, code and timing samples, for the ranking, the search and the views."""

import dataclasses
from typing import Any, Self, TypeVar

from pydantic import ConfigDict, TypeAdapter
from pydantic.dataclasses import dataclass

from kernelkiln.records import (
    JUDGE_VERSION,
    Attempt,
    FaultCode,
    Intent,
    Interval,
    Language,
    Positive,
    Preference,
    Record,
    Reply,
    Sanitized,
    Score,
    ShapeResult,
    Verdict,
    weighted_geomean,
)
from kernelkiln.records.tasks import PYTORCH_BASELINE_NAMES

# The run file caches each summary. Raise this when a summary would come out otherwise: for a new field, mark or rule
# for intervals. A new judge raises it too, since the last one's verdicts then get the mark "older judge".
SUMMARY_VERSION = 3 + JUDGE_VERSION
# The baselines that are the reference under torch.compile. A task's own baselines have other names.
COMPILED_BASELINES = set(PYTORCH_BASELINE_NAMES) - {"eager"}


class BaselineTimes(Record):
    """The baselines' times and the floor, averaged over the timed shapes as a kernel's time is."""

    eager_us: float | None
    compile_us: float | None
    """This takes the fastest mode of torch.compile at each shape."""
    floor_us: float | None

    @classmethod
    def of(cls, verdict: Verdict) -> Self:
        def mean(times_us: list[float | None]) -> float | None:
            known = [(us, result.weight) for us, result in zip(times_us, verdict.results, strict=True) if us]
            return weighted_geomean(known) if len(known) == len(times_us) else None

        baselines = [result.baselines_us for result in verdict.results]
        compiled = ([us for name, us in found.items() if name in COMPILED_BASELINES] for found in baselines)
        return cls(
            eager_us=mean([found.get("eager") for found in baselines]),
            compile_us=mean([min(times_us, default=None) for times_us in compiled]),
            floor_us=mean([result.floor_us for result in verdict.results]),
        )


@dataclass(frozen=True, slots=True, config=ConfigDict(extra="forbid"))
class AttemptSummary:
    """What is kept in memory of every attempt of a run. It has slots and no long texts, so that any run fits.

    A field is copied from the attribute of that name on `Attempt`, unless `of` works it out.
    """

    id: int
    task: str
    origin: str
    status: str
    label: str
    language: Language = "cuda"
    parent: int | None = None
    other_parent: int | None = None
    same_as: int | None = None
    intent: Intent | None = None
    model: str | None = None
    idea: str = ""
    reason: str = ""
    reply: Reply | None = None
    """The reply's counts and cost, without its text."""
    waiting: bool = False
    failed: bool = False
    recorded: bool = False
    emulated: bool = False
    time_us: Positive | None = None
    interval_us: Interval | None = None
    speedup: Positive | None = None
    shapes_us: tuple[float, ...] = ()
    peak_bytes: int | None = None
    shapes_peak_bytes: tuple[int | None, ...] = ()
    prefer: Preference = "speed"
    judge: int | None = None
    confirmed_in: int | None = None
    sanitizer: Sanitized | None = None
    kernelbench: Score | None = None
    asked_in: Language | None = None
    asked_to_prefer: Preference = "speed"
    has_kernel: bool = False
    # The rest come from the verdict.
    marks: tuple[str, ...] = ()
    baselines: BaselineTimes | None = None
    baseline_peak_bytes: int | None = None
    largest_error: float | None = None
    code: FaultCode | None = None
    inherited_from: int | None = None
    built_for: tuple[int, int] | None = None
    built_with: str | None = None
    ties_pytorch: bool = False
    is_at_limit: bool = False
    is_advised: bool = False
    is_provisional: bool = False
    is_profiled: bool = False

    def __post_init__(self) -> None:
        if len({bool(figure) for figure in (self.time_us, self.interval_us, self.speedup, self.shapes_us)}) > 1:
            raise ValueError("a summary holds either all of its times or none")
        if len(self.shapes_peak_bytes) != (0 if self.peak_bytes is None else len(self.shapes_us)):
            raise ValueError("a summary holds either the peak memory at each timed shape or none")

    @classmethod
    def of(cls, attempt: Attempt) -> Self:
        fields: dict[str, Any] = {name: getattr(attempt, name) for name in _ATTEMPT_FIELDS}
        fields["reply"] = attempt.reply.model_copy(update={"text": "", "reasoning": None}) if attempt.reply else None
        fields["asked_in"] = attempt.prompt.language if attempt.prompt else None
        fields["asked_to_prefer"] = attempt.prompt.prefer if attempt.prompt else "speed"
        if verdict := attempt.verdict:
            fields |= {name: getattr(verdict, name) for name in _VERDICT_FIELDS}
            fields |= {
                "baselines": BaselineTimes.of(verdict) if verdict.results else None,
                "baseline_peak_bytes": verdict.baseline_peak_bytes,
                "ties_pytorch": verdict.against_pytorch == "same",
                "is_at_limit": bool(verdict.results) and all(result.is_at_limit for result in verdict.results),
                "is_advised": bool(verdict.advice),
                "is_profiled": verdict.profile is not None,
            }
        return cls(**fields, has_kernel=attempt.kernel is not None)

    def to_json(self) -> str:
        return SUMMARY_JSON.dump_json(self, exclude_defaults=True).decode()

    @property
    def is_repairable(self) -> bool:
        return self.failed and self.status not in ("no_code", "bad_task")

    @property
    def over_eager(self) -> float | None:
        return self.over(self.baselines.eager_us if self.baselines else None)

    @property
    def over_compile(self) -> float | None:
        return self.over(self.baselines.compile_us if self.baselines else None)

    @property
    def share_of_limit(self) -> float | None:
        return self.over(self.baselines.floor_us if self.baselines else None)

    def over(self, other_us: float | None) -> float | None:
        """Returns the attempt's speedup over another time."""
        return other_us / self.time_us if other_us and self.time_us else None


SUMMARY_JSON = TypeAdapter(AttemptSummary)
# `Run` holds whole attempts. They have the attributes that ranking and lineage read, so those functions take either.
AttemptOrSummary = TypeVar("AttemptOrSummary", Attempt, AttemptSummary)
_ATTEMPT_FIELDS = {field.name for field in dataclasses.fields(AttemptSummary)} & {*Attempt.model_fields, *dir(Attempt)}
_VERDICT_FIELDS = ("marks", "largest_error", "code", "inherited_from", "built_for", "built_with", "is_provisional")


def shapes_data(verdict: Verdict | None) -> list[dict[str, Any]]:
    return [_shape_data(result) for result in verdict.results] if verdict else []


def _shape_data(result: ShapeResult) -> dict[str, Any]:
    return {
        "shape": result.shape,
        "weight": result.weight,
        "time_us": result.timing.median_us,
        "interval_us": result.timing.interval_us,
        "samples": len(result.timing.samples_us),
        "spread": result.timing.spread,
        "own_share": result.timing.own_share,
        "wall_us": result.timing.wall_us,
        "baseline_wall_us": result.least_baseline_wall_us,
        "speedup": result.speedup,
        "baselines_us": result.baselines_us,
        "peak_bytes": result.timing.peak_bytes,
        "baselines_peak_bytes": result.baselines_peak_bytes,
        "floor_us": result.floor_us,
        "share_of_limit": result.share_of_limit,
        "less_work": result.less_work,
        "loses_in_wall_time": result.loses_in_wall_time,
        **result.model_dump(mode="json", include={"launches", "diagnosis"}),
    }
