"""The run's SQLite file as a file: opening, creating and migrating it, and wording its failures."""

import contextlib
import secrets
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from kernelkiln.errors import InputError, SetupError
from kernelkiln.records import Record
from kernelkiln.runs.storage.file_checks import check_schema, check_side_files, find_damage
from kernelkiln.runs.views.terminal import one_line

FORMAT = 7
APPLICATION_ID = int.from_bytes(b"kiln", "big")
BUSY_SECONDS = 60
DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
SIGNS_OF_DAMAGE = (LookupError, ValueError, TypeError, AttributeError)
LOCK_FAILURES = (
    sqlite3.SQLITE_IOERR_LOCK,
    sqlite3.SQLITE_IOERR_RDLOCK,
    sqlite3.SQLITE_IOERR_UNLOCK,
    sqlite3.SQLITE_IOERR_CHECKRESERVEDLOCK,
)
NEEDS_LOCKS = "Keep the run on a local disk, or mount this file system with locks (Lustre: flock; NFS: run lockd)."


class Database:
    def __init__(self, file: Path, writer: bool = False) -> None:
        self.folder, self._file = file.parent, file
        check_side_files(file)
        with self._translated_errors(), contextlib.ExitStack() as on_failure:
            # The default rollback journal stays: WAL does not work on NFS.
            self._db = sqlite3.connect(file, timeout=BUSY_SECONDS, isolation_level=None)
            on_failure.callback(self._db.close)  # a script that stops halfway would keep the file locked
            self._db.row_factory = sqlite3.Row
            self._db.execute("PRAGMA foreign_keys = ON")
            self._db.execute("PRAGMA cell_size_check = ON")  # as SQLite advises for files of unknown origin
            if writer and not self._db.execute("SELECT 1 FROM sqlite_master").fetchone():
                first_row = f"INSERT INTO run (id, settings) VALUES ('{secrets.token_hex(4)}', '{{}}');"
                self._apply("schema.sql", FORMAT, f"PRAGMA application_id = {APPLICATION_ID}; {first_row}")
            application, version = (
                self._db.execute(f"PRAGMA {name}").fetchone()[0] for name in ("application_id", "user_version")
            )
            if application != APPLICATION_ID or version < 1:
                raise InputError(f"{file} is not a kernelkiln run.")
            if version > FORMAT:
                raise InputError(
                    f"{file} has format {version}, and this version reads up to {FORMAT}. Upgrade kernelkiln."
                )
            check_schema(self._db, file)
            for later in range(version + 1, FORMAT + 1) if writer else ():
                self._apply(f"format_{later}.sql", later)
            self.format: int = FORMAT if writer else version
            on_failure.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """SQLite reads some damaged pages without complaint, and gives rows that cannot be. Only then is it asked."""
        with contextlib.closing(self), self._translated_errors():
            if isinstance(error, SIGNS_OF_DAMAGE) and (damage := find_damage(self._db)):
                raise InputError(f"{self._file} is damaged: {damage}.") from None

    def close(self) -> None:
        self._db.close()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[Self]:
        """All that is read inside is of one moment, and all that is written lands together."""
        with self._translated_errors():
            if self._db.in_transaction:
                yield self
                return
            self._db.execute("BEGIN")
            with self._db:
                yield self
                self._before_commit()

    def _before_commit(self) -> None:
        pass

    def _apply(self, script: str, version: int, then: str = "") -> None:
        steps = Path(__file__).with_name(script).read_text(encoding="utf-8")
        self._db.executescript(f"BEGIN; {steps} {then} PRAGMA user_version = {version}; COMMIT;")

    def _rows(self, query: str, *values: object) -> list[dict[str, Any]]:
        with self._translated_errors():
            return [dict(row) for row in self._db.execute(query, values)]

    def _write(self, query: str, *values: object) -> int:
        plain = [value.model_dump_json() if isinstance(value, Record) else value for value in values]
        with self.transaction():
            return self._db.execute(query, plain).lastrowid or 0

    @contextlib.contextmanager
    def _translated_errors(self) -> Iterator[None]:
        try:
            yield
        except ValidationError:
            raise InputError(f"{self._file} is damaged, or was written by a newer kernelkiln.") from None
        except sqlite3.Error as error:
            code, words = getattr(error, "sqlite_errorcode", None), one_line(str(error))  # it can quote the file
            if code in DAMAGE:
                raise InputError(f"{self._file} is not a kernelkiln run, or is damaged: {words}.") from None
            if code in LOCK_FAILURES:
                raise SetupError(f"Cannot use {self._file}: its file system has no locks. {NEEDS_LOCKS}") from None
            if code == sqlite3.SQLITE_BUSY:  # SQLite also gives this for "no locks available"
                raise SetupError(
                    f"Cannot lock {self._file}. If another program has it open, close that. "
                    f"If none has, its file system has no locks. {NEEDS_LOCKS}"
                ) from None
            raise SetupError(f"Cannot use {self._file}: {words}. What was stored before is whole.") from None
