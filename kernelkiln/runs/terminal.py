"""Runs, attempts and verdicts as text for a terminal."""

import re
import shutil
import sys

from rich.cells import cell_len, set_cell_size

from kernelkiln.records import Attempt, Verdict
from kernelkiln.runs.run import Run
from kernelkiln.runs.summary import findings
from kernelkiln.runs.tables import Row, ranking_rows, remarks, shape_rows

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
PIPED_COLUMNS = 160
MIN_LAST_COLUMN = 20


def plain(text: str) -> str:
    """Shows control characters rather than letting a terminal obey them."""
    return CONTROL_CHARACTERS.sub(lambda found: ascii(found[0])[1:-1], text)


def run_text(run: Run) -> str:
    sections = []
    for name, part in run.tasks.items():
        sections.append(f"{name}\n{table(ranking_rows(part))}")
        if part.winner and part.winner.verdict:
            sections.append(f"The winner, attempt {part.winner.id}, by shape\n{_shapes(part.winner.verdict)}")
            sections[-1] += "".join(f"\n  {line}" for line in remarks(part.winner.verdict))
    return "\n\n".join([*sections, "\n".join(findings(run))])


def verdict_text(verdict: Verdict) -> str:
    lines = [f"{verdict.status}: {verdict.reason}"]
    if verdict.results:
        lines.append(f"{verdict.speedup:.2f}x the fastest PyTorch baseline, on {verdict.environment}.")
        lines.append(_shapes(verdict))
    lines += remarks(verdict)
    for shape, words in verdict.diagnoses.items():
        lines += [f"Diagnosis at {shape}:", *(f"  {line}" for line in words)]
    return "\n".join([*lines, *([f"Tuning {verdict.tuning}"] if verdict.tuning else [])])


def attempt_text(attempt: Attempt) -> str:
    lineage = f", {attempt.intent}" if attempt.intent else ""
    lineage += f" of attempt {attempt.parent}" if attempt.parent else ""
    lineage += f" and {attempt.other_parent}" if attempt.other_parent else ""
    lineage += f", with the code and verdict of {attempt.same_as}" if attempt.same_as else ""
    heading = f"Attempt {attempt.id} of {attempt.task}{lineage} [{attempt.label}]\n{attempt.idea}".strip()
    outcome = verdict_text(attempt.verdict) if attempt.verdict else f"{attempt.status} {attempt.reason}"
    parts = dict(attempt.kernel.files) if attempt.kernel else {}
    if attempt.prompt:
        parts["prompt"] = f"{attempt.prompt.system}\n\n{attempt.prompt.user}"
    if attempt.reply:
        parts["reply"] = attempt.reply.text
    return "\n\n".join([heading, outcome, *(f"==== {name}\n{text.rstrip()}" for name, text in parts.items())])


def table(rows: list[Row], cut: bool = True) -> str:
    """Aligned columns. With `cut`, the last ends at the terminal's width."""
    if not rows:
        return "  (nothing yet)"
    heads = list(dict.fromkeys(head for row in rows for head in row))
    lines = [heads, *([plain(row.get(head, "")) for head in heads] for row in rows)]
    widths = [max(cell_len(line[column]) for line in lines) for column in range(len(heads))]
    columns = shutil.get_terminal_size().columns if sys.stdout.isatty() else PIPED_COLUMNS
    if cut:
        widths[-1] = min(widths[-1], max(MIN_LAST_COLUMN, columns - sum(widths[:-1]) - 2 * len(heads)))
    return "\n".join(("  " + "  ".join(map(_fit, line, widths))).rstrip() for line in lines)


def _fit(text: str, width: int) -> str:
    return set_cell_size(text, width) if cell_len(text) <= width else set_cell_size(text, width - 1) + "…"


def _shapes(verdict: Verdict) -> str:
    return table(shape_rows(verdict))
