"""Refuses a run that would make SQLite do more than read and write rows. Anyone may have written the file."""

import functools
import os
import re
import sqlite3
import stat
from collections.abc import Iterator
from pathlib import Path

from kernelkiln.errors import InputError

SIDE_FILES = ("-journal", "-wal", "-shm")
# A rollback journal that ends with these bytes names a "super-journal", which SQLite deletes after rolling back.
JOURNAL_MAGIC = bytes.fromhex("d9d505f920a163d7")
SQL_TOKEN = re.compile(r"--[^\n]*|'[^']*'|\w+|\S", re.ASCII)
# Definitions that a run may hold beside those of schema.sql. These are from SQLite's own ANALYZE. When a migration
# drops or changes a definition, add the old one here, or runs from before that migration will be refused.
ALSO_ALLOWED = "CREATE TABLE sqlite_stat1(tbl,idx,stat); CREATE TABLE sqlite_stat4(tbl,idx,neq,nlt,ndlt,sample)"
MAX_NAME_SHOWN = 80

Tokens = tuple[str, ...]


def check_side_files(file: Path) -> None:
    """Refuses foreign journals. SQLite acts on the files beside a database at its first read, so call this first."""
    for side in (Path(os.path.realpath(file) + suffix) for suffix in SIDE_FILES):
        try:
            is_foreign = not stat.S_ISREG(side.lstat().st_mode) or _names_a_super_journal(side)
        except FileNotFoundError:  # a writer removes its journal at each commit
            continue
        if is_foreign:
            raise InputError(
                f"{side} was not written by kernelkiln, and could lead SQLite to other files. Remove it first."
            )


def check_schema(database: sqlite3.Connection, file: Path) -> None:
    """Refuses unknown definitions. Triggers, views, virtual tables and expressions are code that SQLite would run.

    `PRAGMA trusted_schema = OFF` is no substitute: it still runs triggers and views, and SQLite 3.40 then
    refuses this format's own index over json_extract.
    """
    for kind, name, sql in database.execute("SELECT type, name, CAST(sql AS TEXT) FROM sqlite_master").fetchall():
        if not _allowed_definitions().issuperset(_definitions(sql or "")):
            raise InputError(
                f"{file} is not opened: its {str(kind)[:MAX_NAME_SHOWN]!a} named {str(name)[:MAX_NAME_SHOWN]!a} is "
                "not as kernelkiln writes it, and SQLite might run it as code. If you added it, drop it again."
            )


def find_damage(database: sqlite3.Connection) -> str | None:
    """Says what is wrong with the stored rows, or returns None if nothing is. This reads the whole file."""
    if database.execute("PRAGMA integrity_check(1)").fetchone()[0] != "ok":
        return "it fails SQLite's integrity check"
    if database.execute("PRAGMA foreign_key_check").fetchone():
        return "it refers to a task or an attempt that it does not hold"
    if not database.execute("SELECT settings, environment FROM run").fetchone():
        return "it has no settings"
    tasks = database.execute("SELECT * FROM tasks").fetchall()
    if any(task["name"] is None or bytes in map(type, task) for task in tasks):
        return "a task's name, error or record is not text"
    return None


def _names_a_super_journal(side: Path) -> bool:
    with side.open("rb") as opened:
        opened.seek(max(0, opened.seek(0, os.SEEK_END) - len(JOURNAL_MAGIC)))
        return opened.read(len(JOURNAL_MAGIC)) == JOURNAL_MAGIC


@functools.cache
def _allowed_definitions() -> frozenset[tuple[Tokens, Tokens]]:
    return frozenset(_definitions(Path(__file__).with_name("schema.sql").read_text(encoding="utf-8") + ALSO_ALLOWED))


def _definitions(sql: str) -> Iterator[tuple[Tokens, Tokens]]:
    """Yields each column or constraint of a table with the start of its statement, and any other statement whole."""
    tokens = tuple(token for token in SQL_TOKEN.findall(sql) if not token.startswith("--"))
    for statement in filter(None, _split(tokens, ";")):
        if statement[:2] == ("CREATE", "TABLE") and statement[3:4] == ("(",) and statement[-1] == ")":
            yield from ((statement[:3], part) for part in _split(statement[4:-1], ","))
        else:
            yield statement, ()


def _split(tokens: Tokens, separator: str) -> Iterator[Tokens]:
    """Splits the tokens at each separator outside parentheses."""
    start = depth = 0
    for place, token in enumerate(tokens):
        depth += (token == "(") - (token == ")")
        if token == separator and not depth:
            yield tokens[start:place]
            start = place + 1
    yield tokens[start:]
