"""The rows that the terminal and the page both show, as text."""

from kernelkiln.records import Attempt, Verdict
from kernelkiln.runs.report import best_first, over_seed
from kernelkiln.runs.run import TaskRun

Row = dict[str, str]

PROBE_WORDS = {
    "wrong": "Outside the task, it is silently wrong on:",
    "crashed": "Outside the task, it crashes on:",
    "declined": "Outside the task, it declines:",
    "not_tried": "Probing stopped before:",
}


def ranking_rows(part: TaskRun) -> list[Row]:
    seed = part.best_seed
    places = {attempt.id: "tie" for attempt in part.tied} | {part.winner and part.winner.id: "winner"}
    return [
        {
            "attempt": str(attempt.id),
            "from": "+".join(str(number) for number in (attempt.parent, attempt.other_parent) if number),
            "origin": "recorded" if attempt.recorded else attempt.origin,
            "status": attempt.status,
            "place": f"copy of {attempt.same_as}" if attempt.same_as else places.get(attempt.id, ""),
            "µs": _figure(attempt.time_us),
            "speedup": _figure(attempt.speedup, "x"),
            "vs seed": _figure(over_seed(attempt, seed), "x"),
            "idea, or fault": _marks(attempt) + " ".join((attempt.reason if attempt.failed else attempt.idea).split()),
        }
        for attempt in best_first(part)
    ]


def shape_rows(verdict: Verdict) -> list[Row]:
    return [
        {
            "shape": result.shape,
            "µs": _figure(result.timing.median_us),
            "interval": "{:.2f}-{:.2f}".format(*result.timing.interval_us),
            "wall µs": _figure(result.timing.wall_us),
            **{f"{name} µs": _figure(time) for name, time in result.baselines_us.items()},
            "floor µs": _figure(result.floor_us),
            "of limit": f"{result.share_of_limit:.0%}",
            "own": "" if result.timing.own_share is None else f"{result.timing.own_share:.0%}",
            "speedup": _figure(result.speedup, "x"),
        }
        for result in verdict.results
    ]


def remarks(verdict: Verdict) -> list[str]:
    """All that a verdict says beside its reason and its figures."""
    lines = [f"Precision allowed: {verdict.precision}."] if verdict.precision else []
    if verdict.marks:
        lines.append(f"Marked: {', '.join(verdict.marks)}.")
    for outcome, words in PROBE_WORDS.items():
        if found := [probe for probe in verdict.probes if probe.outcome == outcome]:
            example = f" For one: {found[0].detail}" if outcome in ("wrong", "crashed") else ""
            lines.append(f"{words} {'; '.join(probe.name for probe in found)}.{example}")
    lines += [f"Advice: {advice}" for advice in verdict.advice]
    return [*lines, *([verdict.sanitizer.detail] if verdict.sanitizer else []), *verdict.notes]


def _marks(attempt: Attempt) -> str:
    return "".join(f"[{mark}] " for mark in attempt.verdict.marks) if attempt.verdict else ""


def _figure(value: float | None, unit: str = "") -> str:
    return "" if value is None else f"{value:.2f}{unit}"
