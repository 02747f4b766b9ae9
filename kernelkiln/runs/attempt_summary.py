"""An attempt as a line of a leaderboard. The run file keeps these, so a view need not read prompts and samples."""

from typing import Self

from kernelkiln.records import (
    JUDGE_VERSION,
    Attempt,
    Intent,
    Interval,
    Language,
    Record,
    Reply,
    Sanitized,
    Score,
    Verdict,
    weighted_geomean,
)

# Raise the number when what is stored for an attempt would come out otherwise: a new field, mark or rule for
# intervals. A new judge does that too, since it makes the last one's verdicts those of an older judge.
ENTRY_VERSION = 1 + JUDGE_VERSION


class BaselineTimes(Record):
    """Weighted geometric means over the timed shapes, as a kernel's time is."""

    eager_us: float | None
    compile_us: float | None
    """The faster of plain and tuned torch.compile at each shape."""
    floor_us: float | None

    @classmethod
    def of(cls, verdict: Verdict) -> Self:
        def mean(times_us: list[float | None]) -> float | None:
            known = [(us, result.weight) for us, result in zip(times_us, verdict.results, strict=True) if us]
            return weighted_geomean(known) if len(known) == len(times_us) else None

        baselines = [result.baselines_us for result in verdict.results]
        compiled = ([us for name, us in found.items() if name != "eager"] for found in baselines)
        return cls(
            eager_us=mean([found.get("eager") for found in baselines]),
            compile_us=mean([min(times_us, default=None) for times_us in compiled]),
            floor_us=mean([result.floor_us for result in verdict.results]),
        )


class AttemptSummary(Record):
    """Its fields are those of `Attempt`."""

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
    """Without its text."""
    waiting: bool = False
    failed: bool = False
    recorded: bool = False
    emulated: bool = False
    is_advised: bool = False
    marks: tuple[str, ...] = ()
    time_us: float | None = None
    interval_us: Interval | None = None
    speedup: float | None = None
    shapes_us: tuple[float, ...] = ()
    rivals: BaselineTimes | None = None
    largest_error: float | None = None
    judge: int | None = None
    confirmed_in: int | None = None
    sanitizer: Sanitized | None = None
    kernelbench: Score | None = None

    @classmethod
    def of(cls, attempt: Attempt) -> Self:
        verdict, reply = attempt.verdict, attempt.reply
        own = {
            "reply": reply and reply.model_copy(update={"text": "", "reasoning": None}),
            "is_advised": bool(attempt.advice),
            "marks": verdict.marks if verdict else (),
            "rivals": BaselineTimes.of(verdict) if verdict and verdict.results else None,
            "largest_error": verdict and verdict.largest_error,
        }
        return cls.model_validate({name: getattr(attempt, name) for name in cls.model_fields.keys() - own} | own)

    @property
    def over_eager(self) -> float | None:
        return self.over(self.rivals.eager_us if self.rivals else None)

    @property
    def over_compile(self) -> float | None:
        return self.over(self.rivals.compile_us if self.rivals else None)

    @property
    def share_of_limit(self) -> float | None:
        return self.over(self.rivals.floor_us if self.rivals else None)

    def over(self, other_us: float | None) -> float | None:
        return other_us / self.time_us if other_us and self.time_us else None
