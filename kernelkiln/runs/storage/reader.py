"""Reads no more of a run than a view needs, and never changes the run's file."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from kernelkiln.errors import InputError
from kernelkiln.records import Environment, Task, Verdict
from kernelkiln.runs.attempt_detail import AttemptDetail
from kernelkiln.runs.attempt_summary import SUMMARY_JSON, SUMMARY_VERSION, AttemptSummary, shapes_data
from kernelkiln.runs.leaderboard import Leaderboard, TaskLeaderboard
from kernelkiln.runs.run import no_attempt, no_task
from kernelkiln.runs.storage.queries import problem_in
from kernelkiln.runs.storage.store import RUN_FILE, Store, run_file

# A number with more digits may not fit SQLite's integers.
MAX_DIGITS = 18
# Every attempt, with its summary if one is cached. The rows of `attempts` are large, so only their index is read.
SUMMARIES = """
SELECT id, task, record, CASE WHEN NOT ? THEN NULL WHEN json_valid(shapes) THEN shapes END AS shapes
FROM attempts LEFT JOIN entries ON attempt = id AND version = ?
"""
WRONG_SUMMARY = "its summary of attempt {} does not match the attempt. Empty the table `entries` to have it made again"


def open_leaderboard(path: Path) -> Leaderboard:
    with Reader(path) as reader:
        return reader.leaderboard()


def attempt_number(text: str) -> str | None:
    """Returns the digits of an attempt's number, or None for other text. The page writes a "#" in front."""
    return number if (number := text.removeprefix("#")).isdecimal() else None


class Reader(Store):
    """A run opened for the views. Its `path`, a folder or a file, is what names the run in a command."""

    def __init__(self, path: Path) -> None:
        super().__init__(run_file(path))
        self.path = self.folder if path.is_dir() else path

    @property
    def name(self) -> str:
        """The name of the run's folder, or of its file if that has been renamed."""
        return (self.folder if self.path.name == RUN_FILE else self.path).resolve().name

    def locate(self, text: str) -> tuple[str, int | None]:
        """Returns the task that the user named, or the attempt's task and number. A task's name is tried first."""
        if text in (names := self.task_names):
            return text, None
        if not (number := attempt_number(text)):
            raise no_task(self.path, text, names)
        return self.task_of(number), int(number)

    def task_of(self, number: str) -> str:
        fits = number.isdecimal() and len(number) <= MAX_DIGITS
        if fits and (rows := self._rows("SELECT task FROM attempts WHERE id = ?", int(number))):
            return str(rows[0]["task"])
        raise no_attempt(self.path, number, self._rows("SELECT count(*) AS count FROM attempts")[0]["count"])

    def task(self, name: str) -> Task:
        (row,) = self._rows("SELECT spec FROM tasks WHERE name = ?", name)
        return self._with_data(self._parse(Task, row["spec"]))

    def leading_verdict(self, leaderboard: TaskLeaderboard) -> Verdict | None:
        return self.attempt(leaderboard.leader.id).verdict if leaderboard.leader else None

    def leaderboard(self, task: str | None = None, shapes: bool = False) -> Leaderboard:
        """Reads the leaderboard of one task, or of all. A writer waits only while the rows are fetched."""
        if task is not None and task not in (names := self.task_names):
            raise no_task(self.path, task, names)
        if self._is_copy:
            self._add_missing_summaries(task)  # for the next reader of this copy
        with self.transaction():
            settings, environment = self.settings, self.environment
            columns = "name, error, stopped, out_of_budget, level, problem"
            task_rows = self._rows(f"SELECT {columns} FROM tasks WHERE coalesce(name = ?, 1) ORDER BY rowid", task)
            rows = self._summary_rows(task, shapes)
            workload = self.workload if task is None else None
        summaries: dict[str, dict[int, AttemptSummary]] = defaultdict(dict)
        shapes_json = {}
        with self._translated_errors():
            for row in rows:
                number, stored = row["id"], row["shapes"]
                if row["record"] and (not shapes or _is_plain_line(stored)):
                    summary = SUMMARY_JSON.validate_json(row["record"])
                else:
                    summary = AttemptSummary.of(attempt := self.attempt(number))
                    stored = json.dumps(shapes_data(attempt.verdict)) if shapes else None
                if (summary.id, summary.task) != (number, row["task"]):
                    raise InputError(f"{self._file} is damaged: {WRONG_SUMMARY.format(number)}.")
                summaries[summary.task][number] = summary
                if stored:
                    shapes_json[number] = stored
        tasks = {row["name"]: _task_leaderboard(row, summaries[row["name"]]) for row in task_rows}
        waiting = (summary.id for own in summaries.values() for summary in own.values() if summary.waiting)
        environment_changed = bool(environment) and any(
            self._judged_in(number) - {None, environment} for number in waiting
        )
        return Leaderboard(self.path, settings, environment, tasks, shapes_json, environment_changed, workload)

    def attempt_detail(self, number: int, leaderboard: TaskLeaderboard | None = None) -> AttemptDetail:
        """Reads one attempt in detail. Pass its task's leaderboard if that has been read already."""
        with self.transaction():
            name = self.task_of(str(number))
            attempt = self.attempt(number)
            parents = tuple(self.attempt(parent) for parent in (attempt.parent, attempt.other_parent) if parent)
            task, settings = self.task(name), self.settings
        return AttemptDetail(
            self.path, settings, task, leaderboard or self.leaderboard(name).tasks[name], attempt, parents
        )

    def _judged_in(self, number: int) -> set[Environment | None]:
        rows = self._rows("SELECT record FROM verdicts WHERE attempt = ?", number)
        return {self._parse(Verdict, row["record"]).environment for row in rows}

    def _summary_rows(self, task: str | None, shapes: bool) -> list[dict[str, Any]]:
        where, values = ("", ()) if task is None else ("WHERE task = ?", (task,))
        return sorted(self._rows(SUMMARIES + where, shapes, SUMMARY_VERSION, *values), key=lambda row: row["id"])

    def _find_damage(self) -> str | None:
        """Also compares each cached summary with its attempt, since the views trust the summaries."""
        if damage := super()._find_damage():
            return damage
        for row in self._summary_rows(None, shapes=False):
            expected = AttemptSummary.of(self.attempt(row["id"])).to_json()
            if row["record"] and _rounded(row["record"]) != _rounded(expected):
                return WRONG_SUMMARY.format(row["id"])
        return None


def _task_leaderboard(row: dict[str, Any], summaries: dict[int, AttemptSummary]) -> TaskLeaderboard:
    out_of_budget = bool(row["out_of_budget"])
    return TaskLeaderboard(row["name"], row["error"], row["stopped"], summaries, problem_in(row), out_of_budget)


def _rounded(record: str) -> object:
    """Parses JSON to nine digits, since the last digits of a mean differ between machines."""
    return json.loads(record, parse_float=lambda digits: f"{float(digits):.9g}")


def _is_plain_line(stored: object) -> bool:
    """Whether stored JSON is safe to print unparsed: it must hold nothing that a terminal would obey."""
    return isinstance(stored, str) and stored.isascii() and stored.isprintable()
