"""Figures as text, in the rows that the terminal, the page and an export's README share."""

from kernelkiln.records import JUDGE_VERSION, Environment, Interval, ShapeResult, Verdict

Row = dict[str, str]

PROBE_WORDS = {
    "wrong": "Outside the task, it is silently wrong on:",
    "crashed": "Outside the task, it crashes on:",
    "declined": "Outside the task, it declines:",
    "not_tried": "Probing stopped before:",
}


def shape_rows(verdict: Verdict) -> list[Row]:
    return [
        {
            "shape": result.shape,
            "µs": figure(result.timing.median_us),
            "interval": span(result.timing.interval_us),
            "speedup": figure(result.speedup, "x"),
            "wall µs": figure(result.timing.wall_us) + _rival_wall(result),
            **{f"{name} µs": figure(time) for name, time in result.baselines_us.items()},
            "floor µs": figure(result.floor_us),
            "of limit": share(result.share_of_limit),
            "own": share(result.timing.own_share),
        }
        for result in verdict.results
    ]


def _rival_wall(result: ShapeResult) -> str:
    return f" (PyTorch {figure(result.least_baseline_wall_us)})" if result.loses_in_wall_time else ""


def remarks(verdict: Verdict) -> list[str]:
    """All that a verdict says beside its reason and its figures."""
    lines = [f"Precision allowed: {verdict.precision}."] if verdict.precision else []
    if verdict.marks:
        lines.append(f"Marked: {', '.join(verdict.marks)}.")
    for outcome, words in PROBE_WORDS.items():
        if found := [probe for probe in verdict.probes if probe.outcome == outcome]:
            example = f" For one: {found[0].detail}" if outcome in ("wrong", "crashed") else ""
            lines.append(f"{words} {'; '.join(probe.name for probe in found)}.{example}")
    if verdict.not_capturable:
        lines.append(
            f"It cannot be captured in a CUDA graph, so an export runs PyTorch there. {verdict.not_capturable}"
        )
    if verdict.environment and verdict.is_of_older_judge:
        rechecked = f"Its results have since passed version {verdict.rechecked_by}."
        lines.append(f"{older_judge(verdict.environment)} {rechecked * bool(verdict.rechecked_by)}".strip())
    lines += [f"Advice: {advice}" for advice in verdict.advice]
    return [*lines, *([verdict.sanitizer.detail] if verdict.sanitizer else []), *verdict.notes]


def older_judge(environment: Environment) -> str:
    return (
        f"Judged by version {environment.judge} of the judge. Version {JUDGE_VERSION} also checks writes in place, "
        "special values, CUDA graphs and unwritten shared memory, and its baselines and floors may differ."
    )


def figure(value: float | None, unit: str = "") -> str:
    """Two decimals, unless they would hide a small figure."""
    if value is None:
        return ""
    return f"{value:.2g}{unit}" if 0 < value < 0.1 else f"{value:.2f}{unit}"


def share(value: float | None) -> str:
    """It is 0% or 100% only if nothing or everything is meant."""
    if value is None:
        return ""
    return "<1%" if 0 < value < 0.01 else "99%" if 0.99 < value < 1 else f"{value:.0%}"


def span(interval: Interval | None) -> str:
    return f"{interval.low:.2f}-{interval.high:.2f}" if interval else ""


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {plural or noun + 's'}"
