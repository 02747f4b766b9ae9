"""Reads whole records from a run's file, and decides which of an attempt's verdicts counts."""

import contextlib
import functools
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, get_args

from kernelkiln.records import (
    Attempt,
    Baselines,
    Cubins,
    Environment,
    Example,
    Kernel,
    Preference,
    Problem,
    Prompt,
    Record,
    Reply,
    SanitizerTool,
    Score,
    Settings,
    Task,
    TaskFacts,
    Verdict,
    Workload,
)
from kernelkiln.records.tasks import MAX_DATA_BYTES
from kernelkiln.runs.code_refusals import inherited_refusal
from kernelkiln.runs.run import Run, TaskRun
from kernelkiln.runs.storage.database import Database
from kernelkiln.tasks import data_files

# This bounds all the cubins of one read. A cubin has tens of kilobytes, but a forged one can unpack to any size.
MAX_CUBIN_BYTES = 2**28
JSON_COLUMNS: dict[str, type[Record]] = {"prompt": Prompt, "reply": Reply, "kernel": Kernel}
# The fields of those columns that are emptied when the texts are not wanted.
TEXTS = {"prompt": {"system": "", "user": ""}, "reply": {"text": "", "reasoning": None}, "kernel": {"files": {}}}
# The refusals that other attempts may inherit: the sanitizer's findings, and the wrong results of attempts that have
# tuned children. The first condition repeats that of the index `refusals`, so that SQLite uses the index.
INHERITABLE = f"""
SELECT attempt, record FROM verdicts
WHERE CASE WHEN json_valid(record) THEN json_extract(record, '$.status') END IN ('incorrect', 'rejected')
AND attempt IN (SELECT id FROM attempts WHERE task = ?)
AND CASE json_extract(record, '$.status')
    WHEN 'rejected' THEN json_extract(record, '$.code') IN {get_args(SanitizerTool)}
        AND json_extract(record, '$.inherited_from') IS NULL
    ELSE attempt IN (SELECT parent FROM attempts WHERE task = ? AND origin = 'tuned') END
ORDER BY id
"""


class RunQueries(Database):
    def __init__(self, file: Path, writer: bool = False) -> None:
        super().__init__(file, writer)
        self._refusals: dict[str, tuple[object, list[Attempt]]] = {}

    @property
    def run_id(self) -> str:
        return str(self._run["id"])

    @property
    def settings(self) -> Settings:
        return self._parse(Settings, self._run["settings"])

    @property
    def prefer(self) -> Preference:
        """The setting that every attempt carries, so that whatever ranks attempts goes by it."""
        with self._translated_errors():
            return _preference(self._run["settings"])

    @property
    def environment(self) -> Environment | None:
        with self._translated_errors():
            return _environment(stored) if (stored := self._run["environment"]) else None

    @property
    def seconds(self) -> float:
        """How long commands have worked on the run."""
        return float(self._run["seconds"])

    @property
    def task_names(self) -> list[str]:
        return [row["name"] for row in self._rows("SELECT name FROM tasks ORDER BY rowid")]

    @property
    def examples(self) -> list[Example]:
        return [self._parse(Example, row["record"]) for row in self._rows("SELECT record FROM examples")]

    @property
    def workload(self) -> Workload | None:
        return next((self._parse(Workload, row["record"]) for row in self._rows("SELECT record FROM workload")), None)

    def read(self, texts: bool = True) -> Run:
        """Reads the run with a transaction for each task, so that a writer need not wait for all of it."""
        while True:
            environment = self.environment
            tasks = {name: self.read_task(name, texts) for name in self.task_names}
            if self.environment == environment:
                settings, workload = self.settings, self.workload
                return Run(
                    folder=self.folder, settings=settings, environment=environment, tasks=tasks, workload=workload
                )

    def read_task(self, name: str, texts: bool = True) -> TaskRun:
        """Reads one task. Without `texts`, prompts, replies and kernels hold no text, which saves most memory."""
        with self.transaction():
            environment, prefer, stored = self.environment, self.prefer, self.task_without_attempts(name)
            attempts = self._rows("SELECT * FROM attempts WHERE task = ? ORDER BY id", name)
            verdicts = self._rows(
                "SELECT attempt, record FROM verdicts JOIN attempts ON attempt = attempts.id "
                "WHERE task = ? ORDER BY verdicts.id",
                name,
            )
            scores = self._scores("attempt IN (SELECT id FROM attempts WHERE task = ?)", name)
            refused = self._refusals_in(name)
        with self._translated_errors():
            latest = _latest(verdicts, environment)
            read = (_attempt(found | {"prefer": prefer}, latest, scores, refused) for found in attempts)
            return stored.model_copy(update={"attempts": tuple(read if texts else map(_without_texts, read))})

    def task_without_attempts(self, name: str) -> TaskRun:
        with self.transaction():
            environment = self.environment
            (row,) = self._rows("SELECT * FROM tasks WHERE name = ?", name)
            measured = self._rows("SELECT record FROM baselines WHERE task = ?", name)
        with self._translated_errors():
            baselines = (Baselines.model_validate_json(found["record"]) for found in measured)
            return TaskRun(
                task=self._with_data(Task.model_validate_json(row["spec"])),
                facts=TaskFacts.model_validate_json(row["facts"]) if row["facts"] else None,
                error=row["error"],
                stopped=row["stopped"],
                out_of_budget=bool(row["out_of_budget"]),
                problem=problem_in(row),
                baselines=next((found for found in baselines if found.environment == environment), None),
                attempts=(),
            )

    def attempt(self, number: int) -> Attempt:
        with self.transaction():
            (row,) = self._rows("SELECT * FROM attempts WHERE id = ?", number)
            query = "SELECT attempt, record FROM verdicts WHERE attempt = ? ORDER BY id"
            verdicts = _latest(self._rows(query, row["same_as"] or number), self.environment)
            row["prefer"] = self.prefer
            return _attempt(row, verdicts, self._scores("attempt = ?", number), self._refusals_in(row["task"]))

    def cubins(self, kernels: Iterable[Kernel | None]) -> tuple[Cubins, ...]:
        """Reads the cubins of Tile kernels. A damaged or oversized one is left out, and compiled again if needed."""
        sources = dict.fromkeys(kernel.cuda_digest for kernel in kernels if kernel and kernel.language == "tile")
        found, room = [], MAX_CUBIN_BYTES
        for source in sources:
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

    def task_data(self, sha256: str) -> bytes:
        """Reads a task's data file. It is empty if the run lacks it."""
        query = "SELECT content FROM task_data WHERE sha256 = ? AND typeof(content) = 'blob' AND length(content) <= ?"
        return next((row["content"] for row in self._rows(query, sha256, MAX_DATA_BYTES)), b"")

    def _with_data(self, task: Task) -> Task:
        """Makes the run's copies of a task's data files findable, also once this connection is closed."""
        for file in task.data.values():
            run_file = self._file.resolve()
            data_files.offer(file, run_file, functools.partial(_read_task_data, run_file, file.sha256))
        return task

    def _scores(self, where: str, value: object) -> dict[int, Score]:
        """Returns each attempt's last score in the run's environment."""
        rows = self._rows(f"SELECT * FROM scores WHERE {where} ORDER BY id", value)
        current = (row for row in rows if _environment(row["environment"]) == self.environment)
        return {row["attempt"]: Score.model_validate_json(row["record"]) for row in current}

    def _refusals_in(self, task: str) -> list[Attempt]:
        """Returns the attempts with inheritable refusals, cached until the verdicts or the environment change."""
        state = (self._rows("SELECT max(id) AS last FROM verdicts"), environment := self.environment)
        if task not in self._refusals or self._refusals[task][0] != state:
            refused = []
            for row in self._rows(INHERITABLE, task, task):
                verdict = self._parse(Verdict, row["record"])
                if verdict.sanitizer_tool or (verdict.environment and _counts(verdict, environment)):
                    (columns,) = self._rows("SELECT * FROM attempts WHERE id = ?", row["attempt"])
                    refused.append(_attempt(columns, {columns["same_as"] or columns["id"]: verdict}, {}, []))
            self._refusals[task] = state, refused
        return self._refusals[task][1]

    @property
    def _run(self) -> dict[str, Any]:
        return self._rows("SELECT * FROM run")[0]


def problem_in(task_row: dict[str, Any]) -> Problem | None:
    return None if task_row["level"] is None else Problem(task_row["level"], task_row["problem"])


def _read_task_data(run_file: Path, sha256: str) -> bytes:
    run_file.stat()  # SQLite would create a file that is gone
    with RunQueries(run_file) as run:
        return run.task_data(sha256)


@functools.lru_cache
def _environment(stored: str) -> Environment:
    return Environment.model_validate_json(stored)


@functools.lru_cache(maxsize=4)
def _preference(settings: str) -> Preference:
    return Settings.model_validate_json(settings).prefer


def _counts(verdict: Verdict, environment: Environment | None) -> bool:
    """Whether a verdict counts: in its own environment, and a refusal also where an older judge's verdicts stand."""
    own = verdict.environment
    return own == environment or bool(verdict.refused and own and environment and own.judge > environment.judge)


def _latest(rows: list[dict[str, Any]], environment: Environment | None) -> dict[int, Verdict]:
    """Returns each attempt's last verdict that counts in this environment, or else its last without a GPU."""
    verdicts = [(row["attempt"], Verdict.model_validate_json(row["record"])) for row in rows]
    without_gpu = {number: found for number, found in verdicts if found.environment is None}
    return without_gpu | {number: found for number, found in verdicts if _counts(found, environment)}


def _attempt(
    row: dict[str, Any], verdicts: dict[int, Verdict], scores: dict[int, Score], refused: list[Attempt]
) -> Attempt:
    records = {name: kind.model_validate_json(row[name]) for name, kind in JSON_COLUMNS.items() if row[name]}
    judged = {"verdict": verdicts.get(row["same_as"] or row["id"]), "kernelbench": scores.get(row["id"])}
    attempt = Attempt.model_validate(row | records | judged)
    refusal = inherited_refusal(attempt, refused)
    return attempt.model_copy(update={"verdict": refusal}) if refusal else attempt


def _without_texts(attempt: Attempt) -> Attempt:
    emptied = {name: own.model_copy(update=texts) for name, texts in TEXTS.items() if (own := getattr(attempt, name))}
    return attempt.model_copy(update=emptied)
