"""Formats attempts and comparisons of runs as CSV, from the data that json_report builds."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from kernelkiln.runs.views.json_report import LEADER_FIELDS, MEMORY_FIELDS

# New columns go at the end, for programs that read them by position.
COLUMNS = (
    "id", "task", "origin", "parent", "intent", "status", "time_us", "speedup", "speedup_over_seed", "label",
    "idea", "reason", "rank", "winner", "tied", "interval_us", "speedup_over_eager", "speedup_over_compile",
    "share_of_limit", "largest_error", "confirmed", "recorded", "emulated", "marks", "other_parent", "same_as",
    "model", "temperature", "prompt_tokens", "completion_tokens", "cost", "language", "sample",
)  # fmt: skip
SCORE_COLUMNS = ("compiled", "correct", "time_us", "eager_us", "speedup", "reason", "difference", "difference_reason")
MATCH_COLUMNS = ("task", "outcome", "why", "speedup")
MARKS, INTERVAL, INTERVAL_COLUMNS = "marks", "interval_us", ("low_us", "high_us")
# The characters that start a formula, and their full-width forms, which East Asian locales treat the same.
FORMULA_STARTS = (*"=+-@", *"\uff1d\uff0b\uff0d\uff20")


def attempts_csv(attempts: Iterable[Mapping[str, Any]]) -> str:
    header = [*_header(COLUMNS), *(f"kernelbench_{column}" for column in SCORE_COLUMNS), *MEMORY_FIELDS]
    rows = (
        [*_cells(data, COLUMNS), *_cells(data.get("kernelbench") or {}, SCORE_COLUMNS), *_cells(data, MEMORY_FIELDS)]
        for data in attempts
    )
    return _csv(header, rows)


def matches_csv(matches: Iterable[Mapping[str, Any]]) -> str:
    groups = [(side, fields) for fields in (("id", *LEADER_FIELDS), MEMORY_FIELDS) for side in "ab"]
    header = [*MATCH_COLUMNS, *(f"{side}_{name}" for side, fields in groups for name in _header(fields))]
    rows = (
        [*_cells(match, MATCH_COLUMNS), *(cell for side, own in groups for cell in _cells(match[side] or {}, own))]
        for match in matches
    )
    return _csv(header, rows)


def _header(columns: Sequence[str]) -> list[str]:
    return [name for column in columns for name in (INTERVAL_COLUMNS if column == INTERVAL else [column])]


def _cells(data: Mapping[str, Any], columns: Sequence[str]) -> list[object]:
    cells = list(map(data.get, columns))
    if MARKS in columns:
        cells[columns.index(MARKS)] = "; ".join(data.get(MARKS, ()))
    if INTERVAL in columns:
        index = columns.index(INTERVAL)
        cells[index : index + 1] = cells[index] or (None, None)
    return [_escape_formula(cell) if type(cell) is str else cell for cell in cells]


def _escape_formula(value: str) -> str:
    """Adds an apostrophe to text that starts like a formula, so that a spreadsheet does not run a model's text."""
    return f"'{value}" if value.lstrip().startswith(FORMULA_STARTS) else value


def _csv(header: list[str], rows: Iterable[list[object]]) -> str:
    output = io.StringIO()
    csv.writer(output, lineterminator="\n").writerows([header, *rows])
    return output.getvalue().removesuffix("\n")
