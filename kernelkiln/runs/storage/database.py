"""Opens, creates and migrates a run's SQLite file, and turns SQLite's errors into messages."""

import contextlib
import secrets
import sqlite3
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import ValidationError

from kernelkiln.errors import InputError, KilnError, SetupError
from kernelkiln.records import Record
from kernelkiln.runs.storage.file_checks import check_schema, check_side_files, find_damage
from kernelkiln.runs.storage.migrations import FORMAT, migrate
from kernelkiln.runs.views.terminal import one_line

APPLICATION_ID = int.from_bytes(b"kiln", "big")
BUSY_SECONDS = 60
DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
LOCK_FAILURES = (
    sqlite3.SQLITE_IOERR_LOCK,
    sqlite3.SQLITE_IOERR_RDLOCK,
    sqlite3.SQLITE_IOERR_UNLOCK,
    sqlite3.SQLITE_IOERR_CHECKRESERVEDLOCK,
)
NEEDS_LOCKS = "Keep the run on a local disk, or mount this file system with locks (Lustre: flock; NFS: run lockd)."
AnyRecord = TypeVar("AnyRecord", bound=Record)


class _SharedConnection:
    """A connection to SQLite that threads can share. It closes when nothing refers to it any more."""

    def __init__(self, file: Path | str) -> None:
        # The default rollback journal stays: WAL does not work on NFS.
        self.db = sqlite3.connect(file, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False)
        self.close, self.lock = weakref.finalize(self, self.db.close), threading.RLock()
        self.db.row_factory = sqlite3.Row
        self.db.execute("PRAGMA foreign_keys = ON")
        self.db.execute("PRAGMA cell_size_check = ON")  # as SQLite advises for files of unknown origin


# The migrated copies that are in use, by the state of their files. Readers that are open at the same time share one,
# so `show --serve` migrates only once: it keeps a reader open while each request opens another.
_copies: weakref.WeakValueDictionary[tuple[int, ...], _SharedConnection] = weakref.WeakValueDictionary()


class Database:
    """A run's file in the current format. A writer migrates an older file, and a reader a temporary copy of it."""

    def __init__(self, file: Path, writer: bool = False) -> None:
        self.folder, self._file, self._is_copy = file.parent, file, False
        check_side_files(file)
        with self._translated_errors(), contextlib.ExitStack() as on_failure:
            self._connection = original = _SharedConnection(file)
            on_failure.callback(original.close)  # a script that stops halfway would keep the file locked
            if writer and not self._rows("SELECT 1 FROM sqlite_master"):
                self._create()
            with original.db:
                original.db.execute("BEGIN")  # so that what is copied is what was checked
                version = self._checked_version()
                if version < FORMAT and not writer:
                    self._connection, self._is_copy = self._migrated_copy(version), True
            if self._is_copy:
                original.close()
            elif version < FORMAT:
                migrate(original.db, version)
            on_failure.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """Looks for damage after an unexpected error, since SQLite reads some damaged pages without complaint."""
        with contextlib.closing(self), self._translated_errors():
            is_unexpected = isinstance(error, Exception) and not isinstance(error, KilnError | OSError)
            if is_unexpected and (damage := self._find_damage()):
                raise InputError(f"{self._file} is damaged: {damage}.") from None

    def close(self) -> None:
        if not self._is_copy:
            self._connection.close()
        del self._connection  # a copy goes with its last reader

    @contextlib.contextmanager
    def transaction(self) -> Iterator[Self]:
        """Makes the reads inside see one state of the run, and commits the writes together. It can be nested."""
        with self._translated_errors(), self._connection.lock:
            if self._connection.db.in_transaction:
                yield self
                return
            self._connection.db.execute("BEGIN")
            with self._connection.db:
                yield self
                self._before_commit()

    def _create(self) -> None:
        schema = Path(__file__).with_name("schema.sql").read_text(encoding="utf-8")
        self._connection.db.executescript(
            f"BEGIN; {schema} INSERT INTO run (id, settings) VALUES ('{secrets.token_hex(4)}', '{{}}'); "
            f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {FORMAT}; COMMIT;"
        )

    def _checked_version(self) -> int:
        """Returns the file's format, and refuses a file that is not safe to read or to migrate."""
        application, version = (self._rows(f"PRAGMA {name}")[0][name] for name in ("application_id", "user_version"))
        if application != APPLICATION_ID or version < 1:
            raise InputError(f"{self._file} is not a kernelkiln run.")
        if version > FORMAT:
            raise InputError(
                f"{self._file} has format {version}, and this version reads up to {FORMAT}. Upgrade kernelkiln."
            )
        check_schema(self._connection.db, self._file)
        return int(version)

    def _migrated_copy(self, version: int) -> _SharedConnection:
        found = self._file.stat()
        state = (found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns)
        if copy := _copies.get(state):
            return copy
        copy = _SharedConnection("")  # a nameless temporary file, which disappears even if the process is killed
        try:
            self._connection.db.backup(copy.db)
            migrate(copy.db, version)
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode not in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_CANTOPEN):
                raise
            raise SetupError(
                f"{self._file} has an older format, and there is no room for the temporary copy that reading it needs. "
                "Set TMPDIR to a folder with room."
            ) from None
        return _copies.setdefault(state, copy)

    def _before_commit(self) -> None:
        pass

    def _find_damage(self) -> str | None:
        with self._connection.lock:
            return find_damage(self._connection.db)

    def _rows(self, query: str, *values: object) -> list[dict[str, Any]]:
        with self._translated_errors(), self._connection.lock:
            return [dict(row) for row in self._connection.db.execute(query, values)]

    def _parse(self, kind: type[AnyRecord], stored: str) -> AnyRecord:
        with self._translated_errors():
            return kind.model_validate_json(stored)

    def _write(self, query: str, *values: object) -> int:
        plain = [value.model_dump_json() if isinstance(value, Record) else value for value in values]
        with self.transaction():
            return self._connection.db.execute(query, plain).lastrowid or 0

    @contextlib.contextmanager
    def _translated_errors(self) -> Iterator[None]:
        try:
            yield
        except ValidationError:
            raise InputError(f"{self._file} is damaged, or was written by a newer kernelkiln.") from None
        except sqlite3.Error as error:
            code, detail = getattr(error, "sqlite_errorcode", None), one_line(str(error))  # it can quote the file
            if code in DAMAGE:
                raise InputError(f"{self._file} is not a kernelkiln run, or is damaged: {detail}.") from None
            if code in LOCK_FAILURES:
                raise SetupError(f"Cannot use {self._file}: its file system has no locks. {NEEDS_LOCKS}") from None
            if code == sqlite3.SQLITE_BUSY:  # SQLite also gives this for "no locks available"
                raise SetupError(
                    f"Cannot lock {self._file}. If another program has it open, close that. "
                    f"If none has, its file system has no locks. {NEEDS_LOCKS}"
                ) from None
            raise SetupError(f"Cannot use {self._file}: {detail}. What was stored before is whole.") from None
