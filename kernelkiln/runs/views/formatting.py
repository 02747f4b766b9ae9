"""Formats numbers, per-shape rows and a verdict's remarks for the terminal, the web page and an export's README."""

from kernelkiln.records import JUDGE_VERSION, Environment, Interval, ShapeResult, Verdict

Row = dict[str, str]

MEMORY_UNITS = {"GiB": 2**30, "MiB": 2**20, "KiB": 2**10}
PROBE_HEADINGS = {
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
            "wall µs": figure(result.timing.wall_us) + _baseline_wall_note(result),
            **{f"{name} µs": figure(time) for name, time in result.baselines_us.items()},
            "floor µs": figure(result.floor_us),
            "of limit": share(result.share_of_limit),
            "own": share(result.timing.own_share),
        }
        for result in verdict.results
    ]


def _baseline_wall_note(result: ShapeResult) -> str:
    return f" (PyTorch {figure(result.least_baseline_wall_us)})" if result.loses_in_wall_time else ""


def remarks(verdict: Verdict) -> list[str]:
    """Lists what a verdict records besides its reason and its times: precision, marks, probes, advice and notes."""
    lines = [f"Precision allowed: {verdict.precision}."] if verdict.precision else []
    if verdict.marks:
        lines.append(f"Marked: {', '.join(verdict.marks)}.")
    for outcome, heading in PROBE_HEADINGS.items():
        if probes := [probe for probe in verdict.probes if probe.outcome == outcome]:
            example = f" For example: {probes[0].detail}" if outcome in ("wrong", "crashed") else ""
            lines.append(f"{heading} {'; '.join(probe.name for probe in probes)}.{example}")
    if verdict.not_capturable:
        lines.append(
            f"It cannot be captured in a CUDA graph, so an export runs PyTorch there. {verdict.not_capturable}"
        )
    if verdict.environment and verdict.is_of_older_judge:
        rechecked = f" Its results have since passed version {verdict.rechecked_by}." if verdict.rechecked_by else ""
        lines.append(older_judge(verdict.environment) + rechecked)
    lines += [f"Advice: {advice}" for advice in verdict.advice]
    return [*lines, *([verdict.sanitizer.detail] if verdict.sanitizer else []), *verdict.notes]


def older_judge(environment: Environment) -> str:
    return (
        f"Judged by version {environment.judge} of the judge. Version {JUDGE_VERSION} also checks writes in place, "
        "special values, CUDA graphs and unwritten shared memory, and its baselines and floors may differ."
    )


def figure(value: float | None, unit: str = "") -> str:
    """Formats a number with two decimals, or with two significant digits if it is below 0.1."""
    if value is None:
        return ""
    return f"{value:.2g}{unit}" if 0 < value < 0.1 else f"{value:.2f}{unit}"


def memory(size_bytes: int | None) -> str:
    """Formats a count of bytes to about three digits, as in `1.5 GiB`."""
    if size_bytes is None:
        return ""
    unit, factor = next((pair for pair in MEMORY_UNITS.items() if size_bytes >= pair[1]), ("B", 1))
    count = size_bytes / factor
    return f"{count:.0f} {unit}" if count >= 100 else f"{count:.3g} {unit}"


def share(value: float | None) -> str:
    """Formats a fraction as a percentage, never rounding to 0% or up to 100%."""
    if value is None:
        return ""
    return "<1%" if 0 < value < 0.01 else "99%" if 0.99 < value < 1 else f"{value:.0%}"


def span(interval: Interval | None) -> str:
    return f"{interval.low:.2f}-{interval.high:.2f}" if interval else ""


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {plural or noun + 's'}"
