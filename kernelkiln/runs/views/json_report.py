"""Converts runs, attempts and verdicts to the plain data behind --json, --csv and the web page's downloads."""

import json
from collections.abc import Iterator
from typing import Any

from kernelkiln.records import Verdict
from kernelkiln.runs.attempt_detail import AttemptDetail
from kernelkiln.runs.attempt_summary import AttemptSummary, shapes_data
from kernelkiln.runs.comparison import Comparison, Match
from kernelkiln.runs.failure_causes import failures
from kernelkiln.runs.kernelbench.metrics import metrics_of
from kernelkiln.runs.kernelbench.samples import difference
from kernelkiln.runs.leaderboard import Leaderboard, TaskLeaderboard
from kernelkiln.runs.totals import Totals
from kernelkiln.runs.views.workload_report import workload_data

# The fields of its leading attempt that a task, and each side of a comparison, reports.
LEADER_FIELDS = (
    "time_us", "interval_us", "speedup", "speedup_over_eager", "speedup_over_compile", "speedup_over_seed",
    "share_of_limit", "winner", "confirmed", "recorded", "marks",
)  # fmt: skip
# Both also report these, which come last in CSV.
MEMORY_FIELDS = ("peak_bytes", "baseline_peak_bytes")
# The fields of a verdict that are reported as they are stored.
VERDICT_FIELDS = {
    "precision", "weights", "lacks", "probes", "not_capturable", "sanitizer", "scale", "emulated", "advice", "tuning",
    "profile", "notes", "environment", "size_timings",
}  # fmt: skip


def verdict_data(verdict: Verdict) -> dict[str, Any]:
    return {
        "status": verdict.status,
        "reason": verdict.reason,
        "time_us": verdict.time_us,
        "speedup": verdict.speedup,
        "interval_us": verdict.interval_us,
        "against_pytorch": verdict.against_pytorch,
        "peak_bytes": verdict.peak_bytes,
        "baseline_peak_bytes": verdict.baseline_peak_bytes,
        "marks": verdict.marks,
        "largest_error": verdict.largest_error,
        **verdict.model_dump(mode="json", include=VERDICT_FIELDS),
        "shapes": shapes_data(verdict),
    }


def attempt_data(summary: AttemptSummary, task: TaskLeaderboard) -> dict[str, Any]:
    """Returns an attempt's fields, except for its per-shape results."""
    reply = summary.reply
    return {
        "id": summary.id,
        "task": summary.task,
        "origin": summary.origin,
        "parent": summary.parent,
        "other_parent": summary.other_parent,
        "same_as": summary.same_as,
        "intent": summary.intent,
        "model": summary.model,
        "status": summary.status,
        "rank": task.ranks.get(summary.id),
        "winner": task.winner is not None and task.winner.id == summary.id,
        "tied": summary.id in task.tied,
        "time_us": summary.time_us,
        "interval_us": summary.interval_us,
        "speedup": summary.speedup,
        "speedup_over_eager": summary.over_eager,
        "speedup_over_compile": summary.over_compile,
        "speedup_over_seed": task.over_seed(summary),
        "share_of_limit": summary.share_of_limit,
        "peak_bytes": summary.peak_bytes,
        "baseline_peak_bytes": summary.baseline_peak_bytes,
        "largest_error": summary.largest_error,
        "confirmed": bool(summary.confirmed_in),
        "recorded": task.source_of(summary).recorded,
        "emulated": summary.emulated,
        "marks": summary.marks,
        "label": summary.label,
        "temperature": reply and reply.temperature,
        "prompt_tokens": reply and reply.prompt_tokens,
        "completion_tokens": reply and reply.completion_tokens,
        "cost": reply and reply.cost,
        "idea": summary.idea,
        "reason": summary.reason,
        "language": summary.language,
        "sample": task.sample_numbers.get(summary.id),
        "kernelbench": score_data(summary, task.error),
    }


def score_data(summary: AttemptSummary, task_error: str | None) -> dict[str, Any] | None:
    if not (score := summary.kernelbench):
        return None
    kind, why = difference(summary, task_error) or (None, None)
    data = score.model_dump(mode="json", exclude={"in_other_mode"})
    return data | {"speedup": score.speedup, "difference": kind, "difference_reason": why}


def evaluation_data(detail: AttemptDetail) -> dict[str, Any]:
    verdict = detail.attempt.verdict
    return {
        **attempt_data(detail.entry, detail.part),
        "shapes": shapes_data(verdict),
        "verdict": verdict and verdict_data(verdict),
        "checks": [check._asdict() for check in detail.checks],
        "command": detail.command,
    }


def whole_attempt_data(detail: AttemptDetail) -> dict[str, Any]:
    attempt = detail.attempt
    return {
        **evaluation_data(detail),
        **attempt.model_dump(mode="json", include={"prompt", "reply"}),
        "files": attempt.kernel and attempt.kernel.files,
        "diffs": detail.diffs,
    }


def run_json(run: Leaderboard) -> Iterator[str]:
    """Yields a run's JSON in pieces. Stored shapes are copied in unparsed, since parsing would double the time."""
    header = {
        "environment": run.environment and run.environment.model_dump(mode="json"),
        "settings": run.settings.model_dump(mode="json"),
        "spending": run.spending.model_dump(mode="json"),
        "totals": Totals.of(run).model_dump(mode="json"),
        "failures": [
            {"status": group.status, "cause": cause.words, "attempts": [summary.id for summary in cause.attempts]}
            for group in failures(run.entries)
            for cause in group.causes
        ],
        "kernelbench": (figures := metrics_of(run)) and figures.model_dump(mode="json"),
        "workload": run.workload and workload_data(run.workload, run.model_verdict),
    }
    attempts = (
        f'{json.dumps(attempt_data(summary, run.tasks[summary.task]))[:-1]}, "shapes": {run.shapes_json[summary.id]}}}'
        for summary in run.entries
    )
    lists = {"tasks": (json.dumps(_task_data(task)) for task in run.tasks.values()), "attempts": attempts}
    yield "{\n" + ",\n".join(f'"{name}": {json.dumps(value)}' for name, value in header.items())
    for name, lines in lists.items():
        yield f',\n"{name}": ['
        for index, line in enumerate(lines):
            yield f"{',' if index else ''}\n{line}"
        yield "\n]"
    yield "\n}\n"


def comparison_data(comparison: Comparison) -> dict[str, Any]:
    runs = {
        side: {"run": str(run.folder), "environment": run.environment and run.environment.model_dump(mode="json")}
        for side, run in (("a", comparison.first), ("b", comparison.second))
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


def _task_data(task: TaskLeaderboard) -> dict[str, Any]:
    return {
        "name": task.name,
        "error": task.error,
        "stopped": task.stopped,
        "winner": task.winner and task.winner.id,
        "ranking": [summary.id for summary in task.ranking],
        "tied": list(task.tied),
        "challengers": list(task.challengers),
        "leader": _leader_data(task),
        "statuses": task.statuses,
        "spending": task.spending.model_dump(mode="json"),
    }


def _leader_data(task: TaskLeaderboard) -> dict[str, Any] | None:
    if not task.leader:
        return None
    data = attempt_data(task.leader, task)
    return {name: data[name] for name in ("id", *LEADER_FIELDS, *MEMORY_FIELDS)}
