"""Text that is safe in a terminal: tables, and a verdict."""

import itertools
import re
import shutil
import sys

from rich.cells import cell_len, set_cell_size

from kernelkiln.records import Verdict
from kernelkiln.runs.tables import Row, remarks, shape_rows

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
LINE_BREAKS = re.compile(r"[\t\n\u2028\u2029] *")
PIPED_COLUMNS = 160
MIN_LAST_COLUMN = 20


def plain(text: str) -> str:
    """Shows control characters rather than letting a terminal obey them."""
    return CONTROL_CHARACTERS.sub(lambda found: ascii(found[0])[1:-1], text)


def verdict_text(verdict: Verdict) -> str:
    lines = [f"{verdict.status}: {verdict.reason}"]
    if verdict.results:
        lines.append(f"{verdict.speedup:.2f}x the fastest PyTorch baseline, on {verdict.environment}.")
        lines.append(table(shape_rows(verdict)))
    lines += remarks(verdict)
    for shape, words in verdict.diagnoses.items():
        lines += [f"Diagnosis at {shape}:", *(f"  {line}" for line in words)]
    return "\n".join([*lines, *([f"Tuning {verdict.tuning}"] if verdict.tuning else [])])


def table(rows: list[Row], cut: bool = True, columns: int | None = None) -> str:
    """Aligned columns. With `cut`, the last ends at `columns`, which is by default the terminal's width."""
    if not rows:
        return "  (nothing yet)"
    heads = dict.fromkeys(itertools.chain.from_iterable(rows))
    cells = [[head, *(row.get(head, "") for row in rows)] for head in heads]
    # A long table's texts mostly repeat, so each is cleaned and fitted once.
    shown = [{text: one_line(text) for text in set(column)} for column in cells]
    widths = [max(map(_width, texts.values())) for texts in shown]
    columns = columns or (shutil.get_terminal_size().columns if sys.stdout.isatty() else PIPED_COLUMNS)
    if cut:
        widths[-1] = min(widths[-1], max(MIN_LAST_COLUMN, columns - sum(widths[:-1]) - 2 * len(heads)))
    for column, texts, width in zip(cells, shown, widths, strict=True):
        fitted = {text: _fit(line, width) for text, line in texts.items()}
        column[:] = [fitted[text] for text in column]
    return "\n".join(("  " + "  ".join(line)).rstrip() for line in zip(*cells, strict=True))


def filled(rows: list[Row]) -> list[Row]:
    """Without the columns that are empty in every row."""
    unused = {head for head in set().union(*rows) if not any(row.get(head) for row in rows)}
    return [{head: text for head, text in row.items() if head not in unused} for row in rows] if unused else rows


def one_line(text: str) -> str:
    """So that no text can pass for a row of its own."""
    return text if text.isprintable() else plain(LINE_BREAKS.sub(" ", text))


def _width(text: str) -> int:
    return len(text) if text.isascii() else cell_len(text)


def _fit(text: str, width: int) -> str:
    spare = width - _width(text)
    return text + " " * spare if spare >= 0 else set_cell_size(text, width - 1) + "…"
