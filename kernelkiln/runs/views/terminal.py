"""Formats tables and verdicts for a terminal, escaping the control characters in untrusted text."""

import itertools
import re
import shutil
import sys
import textwrap

from rich.cells import cell_len, set_cell_size

from kernelkiln.records import Verdict
from kernelkiln.runs.views.failure_reasons import demangled
from kernelkiln.runs.views.formatting import SIZES_HEADING, Row, peak_memory_lines, remarks, shape_rows, size_rows

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
LINE_BREAKS = re.compile(r"[\t\n\u2028\u2029] *")
PIPED_COLUMNS = 160
MIN_TEXT_WIDTH = 20
GAP, FOLD_INDENT = " " * 2, " " * 8


def plain(text: str) -> str:
    """Escapes control characters and bidirectional overrides, so that a terminal shows them and does not obey them."""
    return CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def verdict_text(verdict: Verdict) -> str:
    lines = [f"{verdict.status}: {demangled(verdict.reason)}"]
    if verdict.results:
        lines.append(f"{verdict.speedup:.2f}x the fastest PyTorch baseline, on {verdict.environment}.")
        lines += [table(shape_rows(verdict)), *map(one_line, peak_memory_lines(verdict))]
    lines += remarks(verdict)
    lines += filter(None, [sizes_text(verdict)])
    for shape, findings in verdict.diagnoses.items():
        lines += [f"Diagnosis at {shape}:", *(f"  {line}" for line in findings)]
    return "\n".join([*lines, *([f"Tuning {verdict.tuning}"] if verdict.tuning else [])])


def sizes_text(verdict: Verdict) -> str:
    return f"{SIZES_HEADING}\n{table(size_rows(verdict))}" if verdict.size_timings else ""


def table(rows: list[Row], text_column: str = "", fold: bool = True) -> str:
    """Aligns rows in columns. In a terminal, columns that do not fit go under their row, unless `fold` is off.

    Only the column named by `text_column`, which must be the last, is ever cut short.
    """
    if not rows:
        return "  (nothing yet)"
    headers = list(dict.fromkeys(itertools.chain.from_iterable(rows)))
    cells = [[header, *(row.get(header, "") for row in rows)] for header in headers]
    # A long table's texts mostly repeat, so each is cleaned and fitted once.
    cleaned = [{text: one_line(text) for text in set(column)} for column in cells]
    widths = [max(map(_width, texts.values())) for texts in cleaned]
    max_width = shutil.get_terminal_size().columns if sys.stdout.isatty() else PIPED_COLUMNS
    if headers[-1] == text_column:
        widths[-1] = min(widths[-1], max(MIN_TEXT_WIDTH, max_width - sum(widths[:-1]) - len(GAP) * len(headers)))
    ends = itertools.accumulate(len(GAP) + width for width in widths)
    kept = max(1, sum(end <= max_width for end in ends)) if fold and sys.stdout.isatty() else len(headers)
    for column, texts, width in zip(cells[:kept], cleaned, widths, strict=False):
        fitted = {text: _fit(line, width) for text, line in texts.items()}
        column[:] = [fitted[text] for text in column]
    top, *lines = ((GAP + GAP.join(line)).rstrip() for line in zip(*cells[:kept], strict=True))
    if overflow := headers[kept:]:
        folded = (_folded(row, overflow, text_column, max_width) for row in rows)
        lines = ["\n".join([line, *below]) for line, below in zip(lines, folded, strict=True)]
    return "\n".join([top, *lines])


def _folded(row: Row, headers: list[str], text_column: str, max_width: int) -> list[str]:
    width = max(MIN_TEXT_WIDTH, max_width - len(FOLD_INDENT))
    pairs = "; ".join(f"{name}: {one_line(row[name])}" for name in headers if name != text_column and row.get(name))
    lines = textwrap.wrap(pairs, width, break_on_hyphens=False)
    if text_column in headers and row.get(text_column):
        lines.append(_fit(one_line(row[text_column]), width).rstrip())
    return [FOLD_INDENT + line for line in lines]


def filled(rows: list[Row]) -> list[Row]:
    """Drops the columns that are empty in every row."""
    unused = {header for header in set().union(*rows) if not any(row.get(header) for row in rows)}
    return [{name: text for name, text in row.items() if name not in unused} for row in rows] if unused else rows


def one_line(text: str) -> str:
    """Replaces line breaks and escapes control characters, so that untrusted text cannot forge a row of output."""
    return text if text.isprintable() else plain(LINE_BREAKS.sub(" ", text))


def shortened(text: str, width: int) -> str:
    """Fits text into one line of `width` cells by cutting its middle, since names often differ only at their ends."""
    if _width(line := one_line(text)) <= width:
        return line
    end = set_cell_size(line[::-1], (width - 1) // 2)[::-1]
    return f"{set_cell_size(line, width // 2)}…{end}"


def _width(text: str) -> int:
    return len(text) if text.isascii() else cell_len(text)


def _fit(text: str, width: int) -> str:
    spare = width - _width(text)
    return text + " " * spare if spare >= 0 else set_cell_size(text, width - 1) + "…"
