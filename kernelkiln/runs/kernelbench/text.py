"""Formats KernelBench's metrics and scores as text and table rows, for the terminal and the web page."""

import itertools

from kernelkiln.runs.attempt_summary import AttemptSummary
from kernelkiln.runs.kernelbench.metrics import KernelBenchMetrics, LevelMetrics, SampleDifference
from kernelkiln.runs.kernelbench.samples import HEADINGS, MODE_NOTE, difference
from kernelkiln.runs.views.formatting import Row, counted, figure
from kernelkiln.runs.views.terminal import one_line, table

COLUMNS = ("by KernelBench's rules", "score", "by the judge", "figure")
MAX_REASON = 600
METHOD = (
    "fast_p and the means take each task's first sample. KernelBench's baseline is eager PyTorch; "
    "the judge's is the fastest of eager and torch.compile."
)


def metrics_text(figures: KernelBenchMetrics, with_differences: bool = True) -> str:
    levels = (f"{title(level)}\n{table(rows(level))}" for level in figures.levels if figures.scored)
    sections = [*levels, "\n".join(remarks(figures))]
    for kind, group in itertools.groupby(figures.differences if with_differences else (), lambda found: found.kind):
        sections.append("\n".join([HEADINGS[kind], *map(_difference_line, group)]))
    return "\n\n".join(sections)


def _difference_line(found: SampleDifference) -> str:
    attempt = f" (attempt {found.attempt})" if found.attempt else ""
    return one_line(f"  {found.task}, sample {found.sample}{attempt}: {found.reason[:MAX_REASON]}")


def title(level: LevelMetrics) -> str:
    name = "Tasks from outside KernelBench" if not level.level else f"KernelBench level {level.level}"
    return f"{name}: {counted(level.tasks, 'task')}, {counted(level.samples, 'sample')}"


def rows(level: LevelMetrics) -> list[Row]:
    pass_rows = (
        (f"pass@{k}", f"{value:.1%}", f"right within {counted(k, 'sample')}", f"{level.judge_right_within[k]:.1%}")
        for k, value in level.pass_at_k.items()
    )
    fast_rows = (
        (f"fast_{p}", f"{value:.1%}", "right" if p == "0" else f"right and over {p}x", f"{level.judge_above[p]:.1%}")
        for p, value in level.fast_p.items()
    )
    means = ("geometric mean", figure(level.geomean, "x"), "geometric mean", figure(level.judge_geomean, "x"))
    mean_rows = [means] if level.geomean or level.judge_geomean else []
    return [dict(zip(COLUMNS, cells, strict=True)) for cells in (*pass_rows, *fast_rows, *mean_rows)]


def remarks(figures: KernelBenchMetrics) -> list[str]:
    if not figures.scored:
        reason = ", which takes a GPU" if figures.waiting else ""
        return [f"No sample has been scored by KernelBench's rules{reason}."]
    counted_as_failed = {
        "Provisional. Samples that wait, and count as failed so far": figures.waiting,
        "Samples that are missing, and count as failed": figures.missing,
        "Tasks that have no sample, and count as failed": figures.tasks_without_samples,
    }
    lines = [METHOD, *(f"{label}: {count:,}." for label, count in counted_as_failed.items() if count)]
    if not figures.are_independent:
        lines.append("There is no pass@k, since its samples must be independent: that takes --policy best-of-n --cold.")
    return [
        *lines,
        f"Samples faster than eager by KernelBench's rules: {figures.called_faster:,}. "
        f"Of those, right and faster by the judge: {figures.really_faster:,}.",
        f"Samples on which KernelBench and the judge differ: {len(figures.differences):,} of {figures.scored:,}.",
    ]


def score_cell(sample: AttemptSummary) -> str:
    if not (score := sample.kernelbench):
        return ""
    return figure(score.speedup, "x") or ("correct" if score.correct else "not correct")


def score_lines(sample: AttemptSummary, task_error: str | None) -> list[str]:
    """Describes one sample's KernelBench score, and how it differs from the judge's verdict."""
    if not (score := sample.kernelbench):
        return []
    lines = [f"By KernelBench's rules: {score}"]
    if found := difference(sample, task_error):
        detail = f" {found.reason}"
        if found.kind in ("judge_refuses", "judge_accepts"):  # the verdict or the score has already given the reason
            detail = MODE_NOTE if score.in_other_mode else ""
        lines.append(f"{HEADINGS[found.kind]}.{detail}")
    return lines
