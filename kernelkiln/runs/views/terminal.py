"""Text that is safe in a terminal: tables, and a verdict."""

import itertools
import re
import shutil
import sys
import textwrap

from rich.cells import cell_len, set_cell_size

from kernelkiln.records import Verdict
from kernelkiln.runs.views.demangle import demangled
from kernelkiln.runs.views.tables import Row, remarks, shape_rows

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
LINE_BREAKS = re.compile(r"[\t\n\u2028\u2029] *")
PIPED_COLUMNS = 160
MIN_PROSE = 20
GAP, FOLD = " " * 2, " " * 8


def plain(text: str) -> str:
    """Shows control characters rather than letting a terminal obey them."""
    return CONTROL_CHARACTERS.sub(lambda found: ascii(found[0])[1:-1], text)


def verdict_text(verdict: Verdict) -> str:
    lines = [f"{verdict.status}: {demangled(verdict.reason)}"]
    if verdict.results:
        lines.append(f"{verdict.speedup:.2f}x the fastest PyTorch baseline, on {verdict.environment}.")
        lines.append(table(shape_rows(verdict)))
    lines += remarks(verdict)
    for shape, words in verdict.diagnoses.items():
        lines += [f"Diagnosis at {shape}:", *(f"  {line}" for line in words)]
    return "\n".join([*lines, *([f"Tuning {verdict.tuning}"] if verdict.tuning else [])])


def table(rows: list[Row], prose: str = "", fold: bool = True) -> str:
    """Aligned columns. In a terminal, those that do not fit go under their row, unless `fold` is off.

    Only the column named by `prose`, which must be the last, is ever cut short.
    """
    if not rows:
        return "  (nothing yet)"
    heads = list(dict.fromkeys(itertools.chain.from_iterable(rows)))
    cells = [[head, *(row.get(head, "") for row in rows)] for head in heads]
    # A long table's texts mostly repeat, so each is cleaned and fitted once.
    shown = [{text: one_line(text) for text in set(column)} for column in cells]
    widths = [max(map(_width, texts.values())) for texts in shown]
    room = shutil.get_terminal_size().columns if sys.stdout.isatty() else PIPED_COLUMNS
    if heads[-1] == prose:
        widths[-1] = min(widths[-1], max(MIN_PROSE, room - sum(widths[:-1]) - len(GAP) * len(heads)))
    ends = itertools.accumulate(len(GAP) + width for width in widths)
    kept = max(1, sum(end <= room for end in ends)) if fold and sys.stdout.isatty() else len(heads)
    for column, texts, width in zip(cells[:kept], shown, widths, strict=False):
        fitted = {text: _fit(line, width) for text, line in texts.items()}
        column[:] = [fitted[text] for text in column]
    top, *lines = ((GAP + GAP.join(line)).rstrip() for line in zip(*cells[:kept], strict=True))
    if rest := heads[kept:]:
        lines = ["\n".join([line, *_folded(row, rest, prose, room)]) for line, row in zip(lines, rows, strict=True)]
    return "\n".join([top, *lines])


def _folded(row: Row, heads: list[str], prose: str, room: int) -> list[str]:
    width = max(MIN_PROSE, room - len(FOLD))
    facts = "; ".join(f"{head}: {one_line(row[head])}" for head in heads if head != prose and row.get(head))
    lines = textwrap.wrap(facts, width, break_on_hyphens=False)
    if prose in heads and row.get(prose):
        lines.append(_fit(one_line(row[prose]), width).rstrip())
    return [FOLD + line for line in lines]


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
