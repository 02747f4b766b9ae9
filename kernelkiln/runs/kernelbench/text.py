"""The figures in words and rows, for the terminal and the page."""

import itertools

from kernelkiln.runs.attempt_summary import AttemptSummary
from kernelkiln.runs.kernelbench.differences import HEADINGS, OTHER_MODE, difference
from kernelkiln.runs.kernelbench.figures import Figures, Level
from kernelkiln.runs.views.tables import Row, counted, figure
from kernelkiln.runs.views.terminal import one_line, table

HEADS = ("by KernelBench's rules", "score", "by the judge", "figure")
MAX_REASON = 600
METHOD = (
    "fast_p and the means take each task's first sample. KernelBench's baseline is eager PyTorch; "
    "the judge's is the fastest of eager and torch.compile."
)


def figures_text(figures: Figures, with_differences: bool = True) -> str:
    levels = (f"{title(level)}\n{table(rows(level))}" for level in figures.levels if figures.scored)
    sections = [*levels, "\n".join(remarks(figures))]
    for kind, group in itertools.groupby(figures.differences if with_differences else (), lambda found: found.kind):
        lines = (
            f"  {found.task}, sample {found.sample}{f' (attempt {found.attempt})' * bool(found.attempt)}: "
            + found.reason[:MAX_REASON]
            for found in group
        )
        sections.append("\n".join([HEADINGS[kind], *map(one_line, lines)]))
    return "\n\n".join(sections)


def title(level: Level) -> str:
    which = "Tasks from outside KernelBench" if not level.level else f"KernelBench level {level.level}"
    return f"{which}: {counted(level.tasks, 'task')}, {counted(level.samples, 'sample')}"


def rows(level: Level) -> list[Row]:
    within = (
        (f"pass@{k}", f"{part:.1%}", f"right within {counted(k, 'sample')}", f"{level.judge_right_within[k]:.1%}")
        for k, part in level.pass_at_k.items()
    )
    above = (
        (f"fast_{p}", f"{part:.1%}", "right" + f" and over {p}x" * (p != "0"), f"{level.judge_above[p]:.1%}")
        for p, part in level.fast_p.items()
    )
    means = ("geometric mean", figure(level.geomean, "x"), "geometric mean", figure(level.judge_geomean, "x"))
    has_means = bool(level.geomean or level.judge_geomean)
    return [dict(zip(HEADS, cells, strict=True)) for cells in (*within, *above, *[means] * has_means)]


def remarks(figures: Figures) -> list[str]:
    if not figures.scored:
        return [
            "No sample has been scored by KernelBench's rules" + ", which takes a GPU" * bool(figures.waiting) + "."
        ]
    failed = {
        "Provisional. Samples that wait, and count as failed so far": figures.waiting,
        "Samples that are missing, and count as failed": figures.missing,
        "Tasks that have no sample, and count as failed": figures.tasks_without_samples,
    }
    lines = [METHOD, *(f"{words}: {count:,}." for words, count in failed.items() if count)]
    if not figures.are_independent:
        lines.append("There is no pass@k, since its samples must be independent: that takes --policy best-of-n --cold.")
    return [
        *lines,
        f"Samples faster than eager by KernelBench's rules: {figures.called_faster:,}. "
        f"Of those, right and faster by the judge: {figures.really_faster:,}.",
        f"Samples on which the two differ: {len(figures.differences):,} of {figures.scored:,} scored.",
    ]


def score_cell(entry: AttemptSummary) -> str:
    if not (score := entry.kernelbench):
        return ""
    return figure(score.speedup, "x") or ("correct" if score.correct else "not correct")


def score_lines(entry: AttemptSummary, task_error: str | None) -> list[str]:
    lines = [f"By KernelBench's rules: {entry.kernelbench}"] if entry.kernelbench else []
    if found := difference(entry, task_error):
        is_said = found.kind in ("judge_refuses", "judge_accepts")  # by the verdict, or by the line above
        mode = OTHER_MODE * found.reason.endswith(OTHER_MODE)
        lines.append(f"{HEADINGS[found.kind]}.{mode if is_said else ' ' + found.reason}")
    return lines
