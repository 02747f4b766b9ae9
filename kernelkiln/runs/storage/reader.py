"""Reads no more of a run than a view needs, and changes nothing."""

import json
from collections import defaultdict
from pathlib import Path

from kernelkiln.records import Environment, Task, Verdict
from kernelkiln.runs.attempt_detail import AttemptDetail
from kernelkiln.runs.attempt_summary import ENTRY_VERSION, AttemptSummary
from kernelkiln.runs.leaderboard import Leaderboard, TaskLeaderboard
from kernelkiln.runs.run import no_attempt, no_task
from kernelkiln.runs.storage.store import FIRST_WITH_SCORES, RUN_FILE, Store, problem_in, run_file
from kernelkiln.runs.views.shapes import shapes_data

FIRST_WITH_ENTRIES = 3
# SQLite's integers have one more.
MAX_DIGITS = 18


def open_board(path: Path) -> Leaderboard:
    with Reader(path) as reader:
        return reader.board()


def attempt_number(word: str) -> str | None:
    """Its digits, if it is one. A number may start with "#", as the page writes it."""
    return number if (number := word.removeprefix("#")).isdecimal() else None


class Reader(Store):
    def __init__(self, path: Path) -> None:
        super().__init__(run_file(path))
        self.path = self.folder if path.is_dir() else path
        """What names the run in a command."""

    @property
    def name(self) -> str:
        """Its folder's, unless its file has a name of its own."""
        return (self.folder if self.path.name == RUN_FILE else self.path).resolve().name

    def locate(self, word: str) -> tuple[str, int | None]:
        """The task that a user's word names, and the attempt if it is a number. A task's name comes first."""
        if word in (names := self.task_names):
            return word, None
        if not (number := attempt_number(word)):
            raise no_task(self.path, word, names)
        return self.task_of(number), int(number)

    def task_of(self, number: str) -> str:
        fits = number.isdecimal() and len(number) <= MAX_DIGITS
        for row in self._rows("SELECT task FROM attempts WHERE id = ?", int(number)) if fits else ():
            return str(row["task"])
        raise no_attempt(self.path, number, self._rows("SELECT count(*) AS count FROM attempts")[0]["count"])

    def task(self, name: str) -> Task:
        with self._translated_errors():
            return Task.model_validate_json(self._rows("SELECT spec FROM tasks WHERE name = ?", name)[0]["spec"])

    def leading_verdict(self, part: TaskLeaderboard) -> Verdict | None:
        return self.attempt(part.leader.id).verdict if part.leader else None

    def board(self, task: str | None = None, shapes: bool = False) -> Leaderboard:
        """Of one task, or of all. A writer waits only while the rows are fetched."""
        if task is not None and task not in (names := self.task_names):
            raise no_task(self.path, task, names)
        with self.transaction():
            settings, environment = self.settings, self.environment
            later = ", stopped" * (self.format > 1) + ", level, problem" * (self.format >= FIRST_WITH_SCORES)
            tasks = self._rows(f"SELECT name, error{later} FROM tasks WHERE coalesce(name = ?, 1) ORDER BY rowid", task)
            rows = self._entry_rows(task, shapes)
        entries: dict[str, dict[int, AttemptSummary]] = defaultdict(dict)
        figures = {}
        with self._translated_errors():
            for number, record, stored in rows:
                if record and (not shapes or _is_plain_line(stored)):
                    entry = AttemptSummary.model_validate_json(record)
                else:
                    entry = AttemptSummary.of(attempt := self.attempt(number))
                    stored = json.dumps(shapes_data(attempt.verdict)) if shapes else None
                entries[entry.task][number] = entry
                if stored:
                    figures[number] = stored
        parts = {
            row["name"]: TaskLeaderboard(
                row["name"], row["error"], row.get("stopped"), entries[row["name"]], problem_in(row)
            )
            for row in tasks
        }
        waiting = (entry.id for part in entries.values() for entry in part.values() if entry.waiting)
        has_moved = bool(environment) and any(self._met(number) - {None, environment} for number in waiting)
        return Leaderboard(self.path, settings, environment, parts, figures, has_moved)

    def dossier(self, number: int, part: TaskLeaderboard | None = None) -> AttemptDetail:
        """`part` is its task's board, if that has been read."""
        with self.transaction():
            name = self.task_of(str(number))
            attempt = self.attempt(number)
            parents = tuple(self.attempt(parent) for parent in (attempt.parent, attempt.other_parent) if parent)
            task, settings = self.task(name), self.settings
        return AttemptDetail(self.path, settings, task, part or self.board(name).tasks[name], attempt, parents)

    def _met(self, number: int) -> set[Environment | None]:
        rows = self._rows("SELECT record FROM verdicts WHERE attempt = ?", number)
        with self._translated_errors():
            return {Verdict.model_validate_json(row["record"]).environment for row in rows}

    def _entry_rows(self, task: str | None, shapes: bool) -> list[tuple[int, str | None, str | None]]:
        """Every attempt, with its entry if that is stored. Attempts are large, so only their index is read."""
        where, values = ("", ()) if task is None else ("WHERE task = ?", (task,))
        numbers = sorted(number for (number,) in self._db.execute(f"SELECT id FROM attempts {where}", values))
        stored = {}
        if self.format >= FIRST_WITH_ENTRIES:
            among = where and f"AND attempt IN (SELECT id FROM attempts {where})"
            figures = "CASE WHEN json_valid(shapes) THEN shapes END" if shapes else "NULL"
            query = f"SELECT attempt, record, {figures} FROM entries WHERE version = ? {among}"
            stored = {row[0]: row for row in self._db.execute(query, (ENTRY_VERSION, *values))}
        return [stored.get(number) or (number, None, None) for number in numbers]


def _is_plain_line(stored: object) -> bool:
    """Stored JSON is printed without being parsed, so it must hold nothing that a terminal would obey."""
    return isinstance(stored, str) and stored.isascii() and stored.isprintable()
