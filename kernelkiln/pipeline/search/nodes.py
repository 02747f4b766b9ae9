"""The search's summary of an attempt. It holds no code, so a run of any size fits in memory."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from kernelkiln.evaluator.tuning.launcher import is_tunable
from kernelkiln.prompts.feedback import ledger_line
from kernelkiln.records import Attempt, Intent, Interval, Language, Sanitized

# Verdicts of one kernel differ by up to this much, so a smaller gain is none.
MIN_GAIN = 0.01


@dataclass(frozen=True, slots=True)
class Node:
    id: int
    origin: str
    parent: int | None
    other_parent: int | None
    same_as: int | None
    intent: Intent | None
    model: str | None
    status: str
    line: str
    """For the ledger."""
    has_kernel: bool
    is_native: bool
    language: Language
    asked_in: Language | None
    is_advised: bool
    is_provisional: bool
    built_for: tuple[int, int] | None
    built_with: str | None
    time_us: float | None
    interval_us: Interval | None
    speedup: float | None
    shapes_us: tuple[float, ...]
    is_at_limit: bool
    share_of_limit: float | None
    can_be_tuned: bool
    is_profiled: bool
    is_scored: bool
    confirmed_in: int | None
    sanitizer: Sanitized | None

    @classmethod
    def of(cls, attempt: Attempt) -> Self:
        verdict, kernel = attempt.verdict, attempt.kernel
        results = verdict.results if verdict else ()
        is_untuned = attempt.origin != "tuned" and bool(verdict and results and not verdict.tuning)
        return cls(
            id=attempt.id,
            origin=attempt.origin,
            parent=attempt.parent,
            other_parent=attempt.other_parent,
            same_as=attempt.same_as,
            intent=attempt.intent,
            model=attempt.model,
            status=attempt.status,
            line=ledger_line(attempt),
            has_kernel=kernel is not None,
            is_native=kernel is not None and kernel.form == "native",
            language=attempt.language,
            asked_in=attempt.prompt.language if attempt.prompt else None,
            is_advised=bool(attempt.advice),
            is_provisional=verdict is not None and verdict.is_provisional,
            built_for=verdict.built_for if verdict else None,
            built_with=verdict.built_with if verdict else None,
            time_us=attempt.time_us,
            interval_us=attempt.interval_us,
            speedup=attempt.speedup,
            shapes_us=attempt.shapes_us,
            is_at_limit=bool(results) and all(result.is_at_limit for result in results),
            share_of_limit=verdict.share_of_limit if verdict else None,
            can_be_tuned=is_untuned and kernel is not None and is_tunable(kernel),
            is_profiled=verdict is not None and verdict.profile is not None,
            is_scored=attempt.kernelbench is not None,
            confirmed_in=attempt.confirmed_in,
            sanitizer=attempt.sanitizer,
        )

    def serves(self, language: Language) -> bool:
        """Plain CUDA and Triton can be carried from one form to another. Tile code shares too little with them."""
        return (self.language == "tile") == (language == "tile")

    @property
    def is_waiting(self) -> bool:
        return self.status.startswith("needs_")

    @property
    def is_mendable(self) -> bool:
        return not self.is_waiting and self.status not in ("passed", "no_code", "bad_task")

    def improves_on(self, other: "Node | None") -> bool:
        if not self.time_us:
            return False
        return not (other and other.time_us) or self.time_us < (1 - MIN_GAIN) * other.time_us


def champion(nodes: Iterable[Node]) -> Node | None:
    """The last that improved on the one before it. Unlike the fastest, it does not change with the noise."""
    best = None
    for node in nodes:
        if node.improves_on(best):
            best = node
    return best
