"""Reads and writes a run's records. Each step is committed as it happens, so a run can stop anywhere."""

import contextlib
import functools
import json
import sqlite3
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self

from kernelkiln.errors import InputError
from kernelkiln.records import (
    Attempt,
    Baselines,
    Cubins,
    Environment,
    Example,
    Kernel,
    Problem,
    Prompt,
    Record,
    Reply,
    Score,
    Settings,
    Task,
    TaskFacts,
    Verdict,
)
from kernelkiln.records.verdicts import SANITIZER_FINDING
from kernelkiln.runs.attempt_summary import ENTRY_VERSION, AttemptSummary
from kernelkiln.runs.code_refusals import StoredRefusal, inherited_refusal
from kernelkiln.runs.run import Run, TaskRun
from kernelkiln.runs.storage.database import Database
from kernelkiln.runs.storage.file_checks import check_side_files
from kernelkiln.runs.storage.writer_lock import writer_lock
from kernelkiln.runs.views.shapes import shapes_data

RUN_FILE = "run.sqlite"
FIRST_WITH_CUBINS, FIRST_WITH_SCORES = 4, 5
# For all that one command reads. A cubin has tens of kilobytes, but a few stored ones can be made to fill any memory.
MAX_CUBIN_BYTES = 2**28
# An attempt's columns of JSON, and what each is left with when it is read without its texts.
RECORDS: dict[str, tuple[type[Record], dict[str, object]]] = {
    "prompt": (Prompt, {"system": "", "user": ""}),
    "reply": (Reply, {"text": "", "reasoning": None}),
    "kernel": (Kernel, {"files": {}}),
}
# The sanitizer's findings, and the wrong results of attempts that were tuned. The first condition is the index's.
INHERITABLE = f"""
SELECT attempt, record FROM verdicts
WHERE CASE WHEN json_valid(record) THEN json_extract(record, '$.status') END IN ('incorrect', 'rejected')
AND attempt IN (SELECT id FROM attempts WHERE task = ?)
AND CASE json_extract(record, '$.status')
    WHEN 'rejected' THEN json_extract(record, '$.reason') LIKE '{SANITIZER_FINDING.format("%").replace("'", "''")}%'
    ELSE attempt IN (SELECT parent FROM attempts WHERE task = ? AND origin = 'tuned') END
ORDER BY id
"""


def open_run(folder: str | Path) -> Run:
    """Reads a run from its folder or its file. Safe while another process works on it."""
    with Store(run_file(Path(folder))) as store:
        return store.read()


def open_outline(folder: Path) -> Run:
    """As `open_run`, with the texts of prompts, replies and kernels left empty."""
    with Store(run_file(folder)) as store:
        return store.read(texts=False)


def holds_a_run(folder: Path) -> bool:
    """A command that was killed as it made the file leaves an empty one, once SQLite has rolled that back."""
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


class Store(Database):
    def __init__(self, file: Path, writer: bool = False) -> None:
        super().__init__(file, writer)
        self._changed: set[int] = set()
        """The attempts whose entries are to be written at the next commit."""
        self._refusals: dict[str, tuple[object, list[StoredRefusal]]] = {}
        """By task, with the state of the verdicts at which they were read."""
        if writer:
            with self.transaction():
                self._note(
                    "SELECT id FROM attempts EXCEPT SELECT attempt FROM entries WHERE version = ?", ENTRY_VERSION
                )

    @classmethod
    def in_memory(cls) -> Self:
        return cls(Path(":memory:"), writer=True)

    @property
    def run_id(self) -> str:
        return str(self._run["id"])

    @property
    def settings(self) -> Settings:
        with self._translated_errors():
            return Settings.model_validate_json(self._run["settings"])

    @property
    def environment(self) -> Environment | None:
        with self._translated_errors():
            return _environment(stored) if (stored := self._run["environment"]) else None

    @property
    def seconds(self) -> float:
        """That commands have worked on it."""
        return float(self._run.get("seconds", 0))

    @property
    def task_names(self) -> list[str]:
        return [row["name"] for row in self._rows("SELECT name FROM tasks ORDER BY rowid")]

    @property
    def examples(self) -> list[Example]:
        with self._translated_errors():
            return [Example.model_validate_json(row["record"]) for row in self._rows("SELECT record FROM examples")]

    def read(self, texts: bool = True) -> Run:
        """Each task is of one moment. The whole run is not, since the writer would have to wait for all of it."""
        while True:
            environment = self.environment
            tasks = {name: self.read_task(name, texts) for name in self.task_names}
            if self.environment == environment:
                return Run(folder=self.folder, settings=self.settings, environment=environment, tasks=tasks)

    def read_task(self, name: str, texts: bool = True) -> TaskRun:
        """Without `texts`, prompts, replies and kernels are there but hold no text, which saves most of the memory."""
        with self.transaction():
            environment = self.environment
            (row,) = self._rows("SELECT * FROM tasks WHERE name = ?", name)
            measured = self._rows("SELECT record FROM baselines WHERE task = ?", name)
            attempts = self._rows("SELECT * FROM attempts WHERE task = ? ORDER BY id", name)
            verdicts = self._rows(
                "SELECT attempt, record FROM verdicts JOIN attempts ON attempt = attempts.id "
                "WHERE task = ? ORDER BY verdicts.id",
                name,
            )
            scores = self._scores("attempt IN (SELECT id FROM attempts WHERE task = ?)", name)
            refusals = self._refusals_in(name)
        with self._translated_errors():
            baselines = (Baselines.model_validate_json(found["record"]) for found in measured)
            latest = _latest(verdicts, environment)
            return TaskRun(
                task=Task.model_validate_json(row["spec"]),
                facts=row["facts"] and TaskFacts.model_validate_json(row["facts"]),
                error=row["error"],
                stopped=row.get("stopped"),
                problem=problem_in(row),
                baselines=next((found for found in baselines if found.environment == environment), None),
                attempts=tuple(_attempt(found, latest, refusals, scores, texts) for found in attempts),
            )

    def attempt(self, number: int) -> Attempt:
        with self.transaction():
            (row,) = self._rows("SELECT * FROM attempts WHERE id = ?", number)
            query = "SELECT attempt, record FROM verdicts WHERE attempt = ? ORDER BY id"
            verdicts = _latest(self._rows(query, row.get("same_as") or number), self.environment)
            return _attempt(row, verdicts, self._refusals_in(row["task"]), self._scores("attempt = ?", number), True)

    def cubins(self, kernels: Iterable[Kernel | None]) -> tuple[Cubins, ...]:
        """Only Tile kernels have any. One that is damaged or too large is left out, and compiled again if needed."""
        sources = dict.fromkeys(kernel.cuda_digest for kernel in kernels if kernel and kernel.language == "tile")
        found, room = [], MAX_CUBIN_BYTES
        for source in sources if self.format >= FIRST_WITH_CUBINS else ():
            files = {}
            for row in self._rows("SELECT path, content FROM cubins WHERE source = ?", source):
                with contextlib.suppress(zlib.error, TypeError):
                    content = (stream := zlib.decompressobj()).decompress(row["content"], max(room, 1))
                    if (room := room - len(content)) >= 0 and stream.eof:
                        files[row["path"]] = content
            with self._translated_errors():
                found.append(Cubins(source=source, files=files))
        return tuple(found)

    def open_requests(self) -> list[int]:
        query = "SELECT id FROM attempts WHERE prompt NOT NULL AND reply IS NULL ORDER BY id"
        return [row["id"] for row in self._rows(query)]

    def requests(self) -> set[int]:
        return {row["id"] for row in self._rows("SELECT id FROM attempts WHERE origin = 'model'")}

    def set_settings(self, settings: Settings) -> None:
        self._write("UPDATE run SET settings = ?", settings)

    def set_environment(self, environment: Environment) -> None:
        with self.transaction():
            self._write("UPDATE run SET environment = ?", environment)
            self._note("SELECT id FROM attempts")

    def set_seconds(self, seconds: float) -> None:
        self._write("UPDATE run SET seconds = ?", seconds)

    def put_task(self, task: Task, facts: TaskFacts | None = None, error: str | None = None) -> None:
        self._write(
            "INSERT INTO tasks (name, spec, facts, error) VALUES (?, ?, ?, ?) ON CONFLICT (name) "
            "DO UPDATE SET spec = excluded.spec, facts = excluded.facts, error = excluded.error",
            *(task.name, task, facts, error),
        )

    def set_stopped(self, task: str, why: str | None) -> None:
        self._write("UPDATE tasks SET stopped = ? WHERE name = ? AND stopped IS NOT ?", why, task, why)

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
        """Gives the attempts whose standing it may change: itself, its copies, and those that may share its fault."""
        with self.transaction():
            self._write("INSERT INTO verdicts (attempt, record) VALUES (?, ?)", attempt, verdict)
            related, in_its_task = "id = ? OR same_as = ?", "task = (SELECT task FROM attempts WHERE id = ?)"
            if verdict.sanitizer_tool:
                related += f" OR {in_its_task}"
            elif verdict.status == "incorrect":
                related += f" OR {in_its_task} AND origin = 'tuned' AND parent = ?"
            return self._note(f"SELECT id FROM attempts WHERE {related}", *[attempt] * related.count("?"))

    def add_score(self, attempt: int, score: Score) -> None:
        """In the run's present environment."""
        with self.transaction():
            query = "INSERT INTO scores (attempt, environment, record) SELECT ?, environment, ? FROM run"
            self._write(query, attempt, score)
            self._changed.add(attempt)

    def _scores(self, where: str, value: object) -> dict[int, Score]:
        """Each attempt's last in the run's environment."""
        query = f"SELECT * FROM scores WHERE {where} ORDER BY id"
        rows = self._rows(query, value) if self.format >= FIRST_WITH_SCORES else []
        with self._translated_errors():
            current = (row for row in rows if _environment(row["environment"]) == self.environment)
            return {row["attempt"]: Score.model_validate_json(row["record"]) for row in current}

    def _refusals_in(self, task: str) -> list[StoredRefusal]:
        """Those that other attempts may inherit."""
        state = (self._rows("SELECT max(id) AS last FROM verdicts"), environment := self.environment)
        if task not in self._refusals or self._refusals[task][0] != state:
            rows = self._rows(INHERITABLE, task, task)
            with self._translated_errors():
                verdicts = [(row["attempt"], Verdict.model_validate_json(row["record"])) for row in rows]
                found = [
                    StoredRefusal(self._without_verdict(number), own)
                    for number, own in verdicts
                    if own.sanitizer_tool or (own.environment and _counts(own, environment))
                ]
            self._refusals[task] = state, found
        return self._refusals[task][1]

    def _without_verdict(self, number: int) -> Attempt:
        return _attempt(self._rows("SELECT * FROM attempts WHERE id = ?", number)[0], {}, [], {}, True)

    def _note(self, query: str, *values: object) -> list[int]:
        self._changed.update(numbers := [row["id"] for row in self._rows(query, *values)])
        return numbers

    def _before_commit(self) -> None:
        changed, self._changed = self._changed, set()
        # Some may be of a transaction that was rolled back.
        for number in [n for n in sorted(changed) if self._rows("SELECT id FROM attempts WHERE id = ?", n)]:
            attempt = self.attempt(number)
            record = AttemptSummary.of(attempt).model_dump_json(exclude_defaults=True)
            shapes = json.dumps(shapes_data(attempt.verdict))
            self._write("REPLACE INTO entries VALUES (?, ?, ?, ?)", number, ENTRY_VERSION, record, shapes)

    @property
    def _run(self) -> dict[str, Any]:
        return self._rows("SELECT * FROM run")[0]


def problem_in(task_row: dict[str, Any]) -> Problem | None:
    return None if task_row.get("level") is None else Problem(task_row["level"], task_row["problem"])


@functools.lru_cache
def _environment(stored: str) -> Environment:
    return Environment.model_validate_json(stored)


def _counts(verdict: Verdict, environment: Environment | None) -> bool:
    """A GPU's verdict counts in its own environment, and a refusal also against an older judge's verdicts."""
    own = verdict.environment
    return own == environment or bool(verdict.refused and own and environment and own.judge > environment.judge)


def _latest(rows: list[dict[str, Any]], environment: Environment | None) -> dict[int, Verdict]:
    """Each attempt's last verdict that counts in this environment, or else its last without a GPU."""
    verdicts = [(row["attempt"], Verdict.model_validate_json(row["record"])) for row in rows]
    without_gpu = {number: found for number, found in verdicts if found.environment is None}
    return without_gpu | {number: found for number, found in verdicts if _counts(found, environment)}


def _attempt(
    row: dict[str, Any],
    verdicts: dict[int, Verdict],
    refusals: list[StoredRefusal],
    scores: dict[int, Score],
    texts: bool,
) -> Attempt:
    records = {name: row[name] and kind.model_validate_json(row[name]) for name, (kind, _) in RECORDS.items()}
    judged = {"verdict": verdicts.get(row.get("same_as") or row["id"]), "kernelbench": scores.get(row["id"])}
    attempt = Attempt.model_validate(row | records | judged)
    changes: dict[str, object] = {"verdict": refusal} if (refusal := inherited_refusal(attempt, refusals)) else {}
    if not texts:
        changes |= {name: own.model_copy(update=RECORDS[name][1]) for name, own in records.items() if own}
    return attempt.model_copy(update=changes) if changes else attempt
