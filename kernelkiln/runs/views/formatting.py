"""Formats numbers, per-shape rows and a verdict's remarks for the terminal, the web page and an export's README."""

from kernelkiln.records import JUDGE_VERSION, Environment, Interval, ShapeResult, Verdict
from kernelkiln.records.peak_memory import MEMORY_TIE, MEMORY_TIE_BYTES, highest_peak
from kernelkiln.records.tasks import PYTORCH_BASELINE_NAMES

Row = dict[str, str]

MEMORY_UNITS = {"GiB": 2**30, "MiB": 2**20, "KiB": 2**10}
TIME_UNITS = {"s": 1e6, "ms": 1e3}
# What each version of the judge added, for the reader of an earlier one's verdict.
JUDGE_CHANGES = {
    3: "checks writes in place, special values, CUDA graphs and unwritten shared memory",
    4: "measures peak memory, times max-autotune, and keeps lengths and routing fixed in timed calls",
}
SIZES_HEADING = "By size, against eager PyTorch"
PROBE_HEADINGS = {
    "wrong": "Outside the task, it is silently wrong on:",
    "crashed": "Outside the task, it crashes on:",
    "declined": "Outside the task, it declines:",
    "not_tried": "Probing stopped before:",
}


def shape_rows(verdict: Verdict) -> list[Row]:
    """Returns a row for each timed shape, all with the same columns. Those of memory appear if it was measured."""
    labels, has_peaks = baseline_labels(verdict), verdict.peak_bytes is not None
    return [
        {
            "shape": result.shape,
            "µs": figure(result.timing.median_us),
            "interval": span(result.timing.interval_us),
            "speedup": figure(result.speedup, "x"),
            "wall µs": figure(result.timing.wall_us) + _baseline_wall_note(result),
            **(_peak_cells(result) if has_peaks else {}),
            **{f"{label} µs": figure(result.baselines_us.get(name)) for name, label in labels.items()},
            "floor µs": figure(result.floor_us),
            "of limit": share(result.share_of_limit),
            "own": share(result.timing.own_share),
        }
        for result in verdict.results
    ]


def size_rows(verdict: Verdict) -> list[Row]:
    """Returns a row for each size at which a shipping kernel was timed beside eager PyTorch."""
    return [
        {
            "size": timing.shape.name,
            "µs": figure(timing.device_us),
            "eager µs": figure(timing.eager_device_us),
            "speedup": figure(timing.speedup, "x"),
            "wall µs": figure(timing.replayed_wall_us or timing.wall_us),
            "eager wall µs": figure(timing.eager_wall_us),
            "wall speedup": figure(timing.wall_speedup, "x"),
        }
        for timing in verdict.size_timings
    ]


def baseline_labels(verdict: Verdict) -> dict[str, str]:
    """Labels the baselines of any shape. A task's own are labelled by their files, so none reads as another column."""
    names = dict.fromkeys(name for result in verdict.results for name in result.baselines_us)
    return {name: name if name in PYTORCH_BASELINE_NAMES else f"{name}.py" for name in names}


def _peak_cells(result: ShapeResult) -> Row:
    least = min(result.baselines_peak_bytes.values(), default=None)
    return {"peak": memory(result.timing.peak_bytes), "PyTorch peak": memory(least)}


def peak_memory_lines(verdict: Verdict) -> list[str]:
    """Sets the kernel's peak memory beside each baseline's, in one line, or in none if it was not measured."""
    if verdict.peak_bytes is None:
        return []
    peaks = {
        label: highest_peak(result.baselines_peak_bytes.get(name) for result in verdict.results)
        for name, label in baseline_labels(verdict).items()
    }
    theirs = ", ".join(f"{label} {memory(peak)}" for label, peak in peaks.items() if peak is not None)
    return [f"Peak memory: {memory(verdict.peak_bytes)}" + (f", against {theirs}." if theirs else ".")]


def memory_ranking_note() -> str:
    return (
        f"This run ranks kernels by peak memory. Peaks within {MEMORY_TIE:.0%} or {memory(MEMORY_TIE_BYTES)} tie, "
        "and time decides among them."
    )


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
    changes = "; it ".join(change for version, change in JUDGE_CHANGES.items() if version > environment.judge)
    return (
        f"Judged by version {environment.judge} of the judge. Version {JUDGE_VERSION} also {changes}. "
        "Its baselines and floors may differ."
    )


def figure(value: float | None, unit: str = "") -> str:
    """Formats a number with two decimals, or with two significant digits if it is below 0.1."""
    if value is None:
        return ""
    return f"{value:.2g}{unit}" if 0 < value < 0.1 else f"{value:.2f}{unit}"


def duration(time_us: float | None, is_estimated: bool = False) -> str:
    """Formats a time in the unit that suits it, as in `1.50 ms`. An estimate has `~` in front."""
    if time_us is None:
        return ""
    unit, factor = next((pair for pair in TIME_UNITS.items() if abs(time_us) >= pair[1]), ("µs", 1))
    return ("~" if is_estimated else "") + figure(time_us / factor, f" {unit}")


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
