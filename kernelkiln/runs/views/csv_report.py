"""Attempts, and comparisons, as CSV."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from kernelkiln.runs.views.json_report import LEADER_FIELDS

# New columns go at the end, for programs that read them by place.
COLUMNS = (
    "id", "task", "origin", "parent", "intent", "status", "time_us", "speedup", "speedup_over_seed", "label",
    "idea", "reason", "rank", "winner", "tied", "interval_us", "speedup_over_eager", "speedup_over_compile",
    "share_of_limit", "largest_error", "confirmed", "recorded", "emulated", "marks", "other_parent", "same_as",
    "model", "temperature", "prompt_tokens", "completion_tokens", "cost", "language", "sample",
)  # fmt: skip
SCORE_COLUMNS = ("compiled", "correct", "time_us", "eager_us", "speedup", "reason", "difference", "difference_reason")
MATCH_COLUMNS = ("task", "outcome", "why", "speedup")
MARKS, INTERVAL, ENDS = "marks", "interval_us", ("low_us", "high_us")
# With their full-width forms, which spreadsheets in East Asian locales read as the same.
FORMULA_STARTS = (*"=+-@", *"\uff1d\uff0b\uff0d\uff20")


def attempts_csv(attempts: Iterable[Mapping[str, Any]]) -> str:
    heads = [*_heads(COLUMNS), *(f"kernelbench_{column}" for column in SCORE_COLUMNS)]
    rows = ([*_cells(own, COLUMNS), *_cells(own.get("kernelbench") or {}, SCORE_COLUMNS)] for own in attempts)
    return _csv(heads, rows)


def matches_csv(matches: Iterable[Mapping[str, Any]]) -> str:
    fields = ("id", *LEADER_FIELDS)
    heads = [*MATCH_COLUMNS, *(f"{side}_{head}" for side in "ab" for head in _heads(fields))]
    rows = (
        [*_cells(match, MATCH_COLUMNS), *_cells(match["a"] or {}, fields), *_cells(match["b"] or {}, fields)]
        for match in matches
    )
    return _csv(heads, rows)


def _heads(columns: Sequence[str]) -> list[str]:
    return [head for column in columns for head in (ENDS if column == INTERVAL else [column])]


def _cells(data: Mapping[str, Any], columns: Sequence[str]) -> list[object]:
    cells = list(map(data.get, columns))
    if MARKS in columns:
        cells[columns.index(MARKS)] = "; ".join(data.get(MARKS, ()))
    if INTERVAL in columns:
        place = columns.index(INTERVAL)
        cells[place : place + 1] = cells[place] or (None, None)
    return [_as_text(cell) if type(cell) is str else cell for cell in cells]


def _as_text(value: str) -> str:
    """A leading apostrophe stops a spreadsheet from running a model's words as a formula."""
    return f"'{value}" if value.lstrip().startswith(FORMULA_STARTS) else value


def _csv(heads: list[str], rows: Iterable[list[object]]) -> str:
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(heads)
    writer.writerows(rows)
    return output.getvalue()
