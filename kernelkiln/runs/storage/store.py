"""Opens a run for reading or writing. Each change is committed as it happens, so a run can stop anywhere."""

import contextlib
import json
import sqlite3
import zlib
from collections.abc import Iterator
from pathlib import Path

from kernelkiln.errors import InputError
from kernelkiln.records import (
    Baselines,
    Cubins,
    Environment,
    Example,
    Problem,
    Score,
    Settings,
    Task,
    TaskFacts,
    Verdict,
    Workload,
)
from kernelkiln.runs.attempt_summary import SUMMARY_VERSION, AttemptSummary, shapes_data
from kernelkiln.runs.run import Run
from kernelkiln.runs.storage.file_checks import check_side_files
from kernelkiln.runs.storage.queries import RunQueries
from kernelkiln.runs.storage.writer_lock import writer_lock
from kernelkiln.tasks import data_files

RUN_FILE = "run.sqlite"
UNSUMMARIZED = "SELECT id FROM attempts WHERE coalesce(task = ?, 1) EXCEPT SELECT attempt FROM entries WHERE version=?"


def open_run(folder: str | Path) -> Run:
    """Reads a run from its folder or its file. This is safe while another process works on the run."""
    with Store(run_file(Path(folder))) as store:
        return store.read()


def holds_a_run(folder: Path) -> bool:
    """Whether the folder has a run. A command killed while creating the file leaves an empty one, after rollback."""
    if not (file := folder / RUN_FILE).is_file():
        return False
    check_side_files(file)
    with contextlib.suppress(sqlite3.Error), contextlib.closing(sqlite3.connect(file)) as database:
        database.execute("PRAGMA user_version")
    return file.stat().st_size > 0


def run_file(path: Path) -> Path:
    file = path if path.is_file() else path / RUN_FILE
    if not file.is_file():
        raise InputError(f"There is no run at {path}: it has no {RUN_FILE}.")
    return file


@contextlib.contextmanager
def write_run(folder: Path) -> Iterator["Store"]:
    """Opens or creates a run, as its only writer."""
    with writer_lock(folder), Store(folder / RUN_FILE, writer=True) as store:
        yield store


class Store(RunQueries):
    """Adds the writes to `RunQueries`, and rewrites the summaries of the attempts that they change at each commit."""

    def __init__(self, file: Path, writer: bool = False) -> None:
        super().__init__(file, writer)
        self._changed: set[int] = set()
        if writer:
            self._add_missing_summaries()

    def set_settings(self, settings: Settings) -> None:
        with self.transaction():
            if settings.prefer != self.prefer:
                self._mark_changed("SELECT id FROM attempts")
            self._write("UPDATE run SET settings = ?", settings)

    def set_environment(self, environment: Environment) -> None:
        with self.transaction():
            self._write("UPDATE run SET environment = ?", environment)
            self._mark_changed("SELECT id FROM attempts")

    def set_seconds(self, seconds: float) -> None:
        self._write("UPDATE run SET seconds = ?", seconds)

    def set_workload(self, workload: Workload) -> None:
        with self.transaction():
            self._write("DELETE FROM workload")
            self._write("INSERT INTO workload VALUES (?)", workload)

    def put_task(self, task: Task, facts: TaskFacts | None = None, error: str | None = None) -> None:
        with self.transaction():
            for path, file in task.data.items():
                if not self._rows("SELECT 1 FROM task_data WHERE sha256 = ?", file.sha256):
                    self._write("INSERT INTO task_data VALUES (?, ?)", file.sha256, data_files.content_of(task, path))
            self._write(
                "INSERT INTO tasks (name, spec, facts, error) VALUES (?, ?, ?, ?) ON CONFLICT (name) "
                "DO UPDATE SET spec = excluded.spec, facts = excluded.facts, error = excluded.error",
                *(task.name, self._with_data(task), facts, error),
            )

    def set_stopped(self, task: str, why: str | None, out_of_budget: bool = False) -> None:
        query = "UPDATE tasks SET stopped = ?, out_of_budget = ? WHERE name = ? AND stopped IS NOT ?"
        self._write(query, why, out_of_budget, task, why)

    def set_problem(self, task: str, problem: Problem) -> None:
        self._write("UPDATE tasks SET level = ?, problem = ? WHERE name = ?", *problem, task)

    def add_baselines(self, task: str, baselines: Baselines) -> None:
        self._write("INSERT INTO baselines (task, record) VALUES (?, ?)", task, baselines)

    def add_cubins(self, cubins: Cubins) -> None:
        with self.transaction():
            for path, content in cubins.files.items():
                self._write("REPLACE INTO cubins VALUES (?, ?, ?)", cubins.source, path, zlib.compress(content))

    def add_example(self, example: Example) -> None:
        self._write("INSERT OR IGNORE INTO examples VALUES (?)", example)

    def add_attempt(self, task: str, origin: str, **columns: object) -> int:
        columns |= {"task": task, "origin": origin}
        marks = ", ".join("?" * len(columns))
        with self.transaction():
            number = self._write(f"INSERT INTO attempts ({', '.join(columns)}) VALUES ({marks})", *columns.values())
            self._changed.add(number)
        return number

    def update_attempt(self, attempt: int, **columns: object) -> None:
        assignments = ", ".join(f"{name} = ?" for name in columns)
        with self.transaction():
            self._write(f"UPDATE attempts SET {assignments} WHERE id = ?", *columns.values(), attempt)
            self._changed.add(attempt)

    def add_verdict(self, attempt: int, verdict: Verdict) -> list[int]:
        """Stores a verdict, and returns whom it may affect: this attempt, its copies and those sharing its fault."""
        with self.transaction():
            self._write("INSERT INTO verdicts (attempt, record) VALUES (?, ?)", attempt, verdict)
            related, in_its_task = "id = ? OR same_as = ?", "task = (SELECT task FROM attempts WHERE id = ?)"
            if verdict.sanitizer_tool:
                related += f" OR {in_its_task}"
            elif verdict.status == "incorrect":
                related += f" OR {in_its_task} AND origin = 'tuned' AND parent = ?"
            return self._mark_changed(f"SELECT id FROM attempts WHERE {related}", *[attempt] * related.count("?"))

    def add_score(self, attempt: int, score: Score) -> None:
        """Stores a KernelBench score under the run's present environment."""
        with self.transaction():
            query = "INSERT INTO scores (attempt, environment, record) SELECT ?, environment, ? FROM run"
            self._write(query, attempt, score)
            self._changed.add(attempt)

    def _add_missing_summaries(self, task: str | None = None) -> None:
        with self.transaction():
            self._mark_changed(UNSUMMARIZED, task, SUMMARY_VERSION)

    def _mark_changed(self, query: str, *values: object) -> list[int]:
        self._changed.update(numbers := [row["id"] for row in self._rows(query, *values)])
        return numbers

    def _before_commit(self) -> None:
        changed, self._changed = self._changed, set()
        # An attempt may be missing, if the transaction that added it was rolled back.
        for number in [n for n in sorted(changed) if self._rows("SELECT id FROM attempts WHERE id = ?", n)]:
            attempt = self.attempt(number)
            record, shapes = AttemptSummary.of(attempt).to_json(), json.dumps(shapes_data(attempt.verdict))
            self._write("REPLACE INTO entries VALUES (?, ?, ?, ?)", number, SUMMARY_VERSION, record, shapes)
