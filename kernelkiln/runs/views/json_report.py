"""A run's facts as plain data, for JSON and CSV."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from kernelkiln.records import Verdict
from kernelkiln.runs.attempt_detail import AttemptDetail
from kernelkiln.runs.attempt_summary import AttemptSummary
from kernelkiln.runs.comparison import Comparison, Match
from kernelkiln.runs.failure_causes import failures
from kernelkiln.runs.kernelbench.differences import difference
from kernelkiln.runs.kernelbench.figures import figures_of
from kernelkiln.runs.leaderboard import Leaderboard, TaskLeaderboard
from kernelkiln.runs.totals import Totals
from kernelkiln.runs.views.shapes import shapes_data

# What a task, and each side of a comparison, gives of its leader.
LEADER_FIELDS = (
    "time_us", "interval_us", "speedup", "speedup_over_eager", "speedup_over_compile", "speedup_over_seed",
    "share_of_limit", "winner", "confirmed", "recorded", "marks",
)  # fmt: skip


def verdict_data(verdict: Verdict) -> dict[str, Any]:
    return {
        "status": verdict.status,
        "reason": verdict.reason,
        "time_us": verdict.time_us,
        "speedup": verdict.speedup,
        "interval_us": verdict.interval_us,
        "against_pytorch": verdict.against_pytorch,
        "marks": verdict.marks,
        "largest_error": verdict.largest_error,
        **verdict.model_dump(
            mode="json",
            include={
                "precision",
                "weights",
                "lacks",
                "probes",
                "not_capturable",
                "sanitizer",
                "scale",
                "emulated",
                "advice",
                "tuning",
                "profile",
            },
        ),
        "shapes": shapes_data(verdict),
        "notes": list(verdict.notes),
        "environment": verdict.environment and verdict.environment.model_dump(mode="json"),
    }


def attempt_data(entry: AttemptSummary, part: TaskLeaderboard) -> dict[str, Any]:
    """All but its shapes."""
    reply = entry.reply
    return {
        "id": entry.id,
        "task": entry.task,
        "origin": entry.origin,
        "parent": entry.parent,
        "other_parent": entry.other_parent,
        "same_as": entry.same_as,
        "intent": entry.intent,
        "model": entry.model,
        "status": entry.status,
        "rank": part.ranks.get(entry.id),
        "winner": part.winner is not None and part.winner.id == entry.id,
        "tied": entry.id in part.tied,
        "time_us": entry.time_us,
        "interval_us": entry.interval_us,
        "speedup": entry.speedup,
        "speedup_over_eager": entry.over_eager,
        "speedup_over_compile": entry.over_compile,
        "speedup_over_seed": part.over_seed(entry),
        "share_of_limit": entry.share_of_limit,
        "largest_error": entry.largest_error,
        "confirmed": bool(entry.confirmed_in),
        "recorded": part.source_of(entry).recorded,
        "emulated": entry.emulated,
        "marks": entry.marks,
        "label": entry.label,
        "temperature": reply and reply.temperature,
        "prompt_tokens": reply and reply.prompt_tokens,
        "completion_tokens": reply and reply.completion_tokens,
        "cost": reply and reply.cost,
        "idea": entry.idea,
        "reason": entry.reason,
        "language": entry.language,
        "sample": part.sample_numbers.get(entry.id),
        "kernelbench": score_data(entry, part.error),
    }


def score_data(entry: AttemptSummary, task_error: str | None) -> dict[str, Any] | None:
    if not (score := entry.kernelbench):
        return None
    kind, why = difference(entry, task_error) or (None, None)
    own = score.model_dump(mode="json", exclude={"in_other_mode"})
    return own | {"speedup": score.speedup, "difference": kind, "difference_reason": why}


def evaluation_data(dossier: AttemptDetail) -> dict[str, Any]:
    verdict = dossier.attempt.verdict
    return {
        **attempt_data(dossier.entry, dossier.part),
        "shapes": shapes_data(verdict),
        "verdict": verdict and verdict_data(verdict),
        "checks": [check._asdict() for check in dossier.checks],
        "command": dossier.command,
    }


def whole_attempt_data(dossier: AttemptDetail) -> dict[str, Any]:
    attempt = dossier.attempt
    return {
        **evaluation_data(dossier),
        **attempt.model_dump(mode="json", include={"prompt", "reply"}),
        "files": attempt.kernel and attempt.kernel.files,
        "diffs": dossier.diffs,
    }


def run_json(board: Leaderboard) -> Iterator[str]:
    """In pieces, with a line an attempt. Shapes go in as they are stored, since parsing them would double the time."""
    head = {
        "environment": board.environment and board.environment.model_dump(mode="json"),
        "settings": board.settings.model_dump(mode="json"),
        "spending": board.spending.model_dump(mode="json"),
        "totals": Totals.of(board).model_dump(mode="json"),
        "failures": _failures_data(board.entries),
        "kernelbench": (figures := figures_of(board)) and figures.model_dump(mode="json"),
    }
    attempts = (
        f'{json.dumps(attempt_data(entry, board.tasks[entry.task]))[:-1]}, "shapes": {board.shapes_json[entry.id]}}}'
        for entry in board.entries
    )
    lists = {"tasks": (json.dumps(_task_data(part)) for part in board.tasks.values()), "attempts": attempts}
    yield "{\n" + ",\n".join(f'"{name}": {json.dumps(value)}' for name, value in head.items())
    for name, lines in lists.items():
        yield f',\n"{name}": ['
        for place, line in enumerate(lines):
            yield f"{',' * bool(place)}\n{line}"
        yield "\n]"
    yield "\n}\n"


def comparison_data(comparison: Comparison) -> dict[str, Any]:
    runs = {
        side: {"run": str(board.folder), "environment": board.environment and board.environment.model_dump(mode="json")}
        for side, board in (("a", comparison.first), ("b", comparison.second))
    }
    return {**runs, "tasks": [match_data(match) for match in comparison.matches]}


def match_data(match: Match) -> dict[str, Any]:
    return {
        "task": match.task,
        "outcome": match.outcome,
        "why": match.why,
        "speedup": match.speedup,
        "a": match.first and _leader_data(match.first),
        "b": match.second and _leader_data(match.second),
    }


def _task_data(part: TaskLeaderboard) -> dict[str, Any]:
    return {
        "name": part.name,
        "error": part.error,
        "stopped": part.stopped,
        "winner": part.winner and part.winner.id,
        "ranking": [entry.id for entry in part.ranking],
        "tied": list(part.tied),
        "challengers": list(part.challengers),
        "leader": _leader_data(part),
        "statuses": part.statuses,
        "spending": part.spending.model_dump(mode="json"),
    }


def _leader_data(part: TaskLeaderboard) -> dict[str, Any] | None:
    if not part.leader:
        return None
    data = attempt_data(part.leader, part)
    return {name: data[name] for name in ("id", *LEADER_FIELDS)}


def _failures_data(entries: Iterable[AttemptSummary]) -> list[dict[str, Any]]:
    return [
        {"status": group.status, "cause": cause.words, "attempts": [entry.id for entry in cause.attempts]}
        for group in failures(entries)
        for cause in group.causes
    ]
