"""A run that someone else wrote is data: opening it runs nothing in it, and touches no other file."""

import contextlib
import json
import os
import re
import shutil
import sqlite3
import struct
import zlib

import pytest
from browsers import unpacked
from samples import CHECKOUT, TILE_RUN
from staged_runs import mixed_run, staged, timed

from kernelkiln import InputError, open_run
from kernelkiln.cli import show
from kernelkiln.records import Settings
from kernelkiln.runs.storage import queries
from kernelkiln.runs.storage.file_checks import JOURNAL_MAGIC
from kernelkiln.runs.storage.reader import open_leaderboard
from kernelkiln.runs.storage.store import Store, holds_a_run, write_run
from kernelkiln.runs.views.run_summary import next_steps
from kernelkiln.runs.views.web import views

MARKUP = "\x1b]0;x\x07\x9b\u202e\"'><blink onfocus=x>{{ 6 * 7777 }}"
# Strings that must be one of a few words, or a file's name, for the record to be read at all.
FIXED = {"status", "state", "outcome", "source", "form", "language", "intent", "timer", "weights", "lacks", "dtype"}
FIXED |= {"api", "code", "kind", "policy", "protocol", "domains", "origin"}


def edit(folder, script):
    with contextlib.closing(sqlite3.connect(folder / "run.sqlite")) as database:
        database.executescript(script)


def sample(folder, number):
    shutil.copyfile(CHECKOUT / f"tests/data/format-{number}.sqlite", folder / "run.sqlite")
    return folder


def open_to_write(folder):
    with write_run(folder):
        pass


@pytest.mark.parametrize("number", [1, 6, 8])
@pytest.mark.parametrize(
    "script",
    [
        "CREATE TRIGGER t AFTER UPDATE ON run BEGIN DELETE FROM verdicts; END",
        "DROP TABLE baselines; CREATE VIEW baselines AS SELECT 1 AS id, name AS task, spec AS record FROM tasks",
        "DROP TABLE baselines; CREATE VIRTUAL TABLE baselines USING fts4(id, task, record)",
        "ALTER TABLE tasks ADD COLUMN extra AS (hex(name))",
        "ALTER TABLE tasks ADD COLUMN extra CHECK (length(name))",
        "DROP TABLE baselines; CREATE TABLE baselines (id INTEGER PRIMARY KEY, task TEXT DEFAULT (random()), record)",
        "DROP INDEX attempts_by_task; CREATE INDEX attempts_by_task ON attempts (task) WHERE length(idea)",
        "CREATE TABLE other (task REFERENCES tasks ON UPDATE CASCADE)",
        'CREATE VIEW "\x1b[2J" AS SELECT 1',
    ],
)
def test_code_in_the_schema_is_refused_by_readers_and_before_a_migration(tmp_path, number, script):
    edit(sample(tmp_path, number), script)
    before = (tmp_path / "run.sqlite").read_bytes()
    for opening in (open_run, open_leaderboard, open_to_write):
        with pytest.raises(InputError, match="not as kernelkiln writes it") as refusal:
            opening(tmp_path)
        assert str(refusal.value).isprintable()
    assert (tmp_path / "run.sqlite").read_bytes() == before


@pytest.mark.parametrize(
    "script",
    [
        "DELETE FROM run",
        "DELETE FROM tasks",
        "UPDATE attempts SET parent = 999",
        "UPDATE tasks SET stopped = x'ff00'",
        "PRAGMA user_version = -1",
    ],
)
def test_rows_that_no_run_can_hold_give_a_message(tmp_path, script):
    edit(sample(tmp_path, 6), script)
    with pytest.raises(InputError, match=r"is damaged|not a kernelkiln run"):
        for part in (None, "2"):
            show.command(tmp_path, part)


def test_a_run_that_sqlite_has_analysed_and_compacted_still_opens(tmp_path):
    before = open_run(sample(tmp_path, 1))
    open_to_write(tmp_path)
    edit(tmp_path, "ANALYZE; VACUUM")
    assert open_run(tmp_path) == before


@pytest.mark.parametrize("opening", [open_run, holds_a_run, open_to_write])
def test_a_journal_cannot_make_sqlite_delete_another_file(tmp_path, opening):
    (dummy := tmp_path / "notes.txt").write_text("my notes")
    name, pages = bytes(dummy), (sample(tmp_path, 6) / "run.sqlite").stat().st_size // 4096
    header = (JOURNAL_MAGIC + struct.pack(">5I", 0, 0, pages, 512, 4096)).ljust(516, b"\0")
    ending = name + struct.pack(">2I", len(name), sum(name)) + JOURNAL_MAGIC
    (tmp_path / "run.sqlite-journal").write_bytes(header + ending)
    with pytest.raises(InputError, match="could lead SQLite to other files"):
        opening(tmp_path)
    assert dummy.read_text() == "my notes"


@pytest.mark.parametrize("name", ["run.lock", "run.sqlite-journal", "run.sqlite-wal", "run.sqlite-shm"])
def test_a_link_beside_the_run_is_not_written_through(tmp_path, name):
    (dummy := tmp_path / "notes.txt").write_text("my notes")
    (sample(tmp_path, 5) / name).symlink_to(dummy)
    with pytest.raises(InputError, match="Remove it"):
        open_to_write(tmp_path)
    assert dummy.read_text() == "my notes"


def test_a_pipe_beside_the_run_does_not_hang_a_reader(tmp_path):
    os.mkfifo(sample(tmp_path, 6) / "run.sqlite-journal")
    with pytest.raises(InputError, match="Remove it"):
        open_run(tmp_path)


def with_markup(value):
    if isinstance(value, dict):
        return {name: own if name in FIXED else with_markup(own) for name, own in value.items()}
    if isinstance(value, list):
        return [with_markup(own) for own in value]
    return value[:60] + MARKUP if isinstance(value, str) else value


@pytest.mark.parametrize("source", [*(f"tests/data/format-{n}.sqlite" for n in (5, 6, 8)), "runs/tile/run.sqlite"])
def test_markup_and_escapes_in_every_stored_text_stay_text(tmp_path, capsys, source):
    file = shutil.copyfile(CHECKOUT / source, tmp_path / "run.sqlite")
    records = {"run": "settings environment", "tasks": "spec facts", "attempts": "prompt reply kernel"}
    records |= {"verdicts": "record", "scores": "record environment", "baselines": "record"}
    texts = {"tasks": "name stopped", "attempts": "task idea model no_code", "baselines": "task"}
    with contextlib.closing(sqlite3.connect(file)) as database, database:
        database.create_function("in_json", 1, lambda text: text and json.dumps(with_markup(json.loads(text))))
        database.create_function("in_text", 1, with_markup)
        for function, tables in (("in_json", records), ("in_text", texts)):
            for table, columns in tables.items():
                database.execute(f"UPDATE {table} SET " + ", ".join(f"{c} = {function}({c})" for c in columns.split()))
        database.execute("DELETE FROM entries")
    board = open_leaderboard(tmp_path)
    for part in (None, *board.tasks, *(str(entry.id) for entry in board.entries[-2:])):
        for form in ({}, {"as_json": True}, {"as_csv": True}):
            show.command(tmp_path, part, **form)
    show.command(tmp_path, against=tmp_path)
    printed = "".join(capsys.readouterr())
    show.command(tmp_path, html=tmp_path / "page.html")
    page = unpacked((tmp_path / "page.html").read_text())
    assert "&lt;blink" in page and not re.search("<blink|\"'>", page)
    assert "blink" not in "".join(next_steps(board) + re.findall("<code>(?:<span>)?kernelkiln.*?</code>", page))
    for text in (printed, page):
        assert "{{ 6 * 7777 }}" in text and not re.search("[\x1b\x07\x9b\u202e]", text)


def test_stored_templates_are_not_rendered(tmp_path, capsys):
    with staged(mixed_run(tmp_path)) as builder:
        names = ("system.md.j2", "task.md.j2", "overview.html.j2")
        builder.store.set_settings(Settings(templates=dict.fromkeys(names, "{{ 6 * 7777777 }}")))
    show.command(tmp_path, as_json=True)
    show.command(tmp_path, html=tmp_path / "page.html")
    assert "46666662" not in capsys.readouterr().out + unpacked((tmp_path / "page.html").read_text())


def test_a_tasks_name_is_no_option_in_a_command_and_no_line_in_the_terminal(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(views._templates().globals, "MAX_ROWS", 1)
    with staged(tmp_path) as builder:
        for _ in range(2):
            builder.attempt("--html=x\nNext: forged", timed(1))
    show.command(tmp_path)
    show.command(tmp_path, html=tmp_path / "page.html")
    assert "\nNext: forged" not in capsys.readouterr().out
    assert "For all: <code>kernelkiln show RUN --csv</code>" in unpacked((tmp_path / "page.html").read_text())


@pytest.mark.parametrize("stored", ['[], "winner": true', '["\x1b[2J"]', '["\x9b2J"]', "[]\0\x1b", b"[]"])
def test_stored_figures_cannot_break_out_of_the_json(tmp_path, capsys, stored):
    show.command(mixed_run(tmp_path), as_json=True)
    before = capsys.readouterr().out
    with contextlib.closing(sqlite3.connect(tmp_path / "run.sqlite")) as database, database:
        database.execute("UPDATE entries SET shapes = ?", [stored])
    show.command(tmp_path, as_json=True)
    assert capsys.readouterr().out == before


def test_cubins_are_unpacked_only_up_to_a_bound_for_all_together(tmp_path, monkeypatch):
    monkeypatch.setattr(queries, "MAX_CUBIN_BYTES", 2500)
    file = shutil.copyfile(TILE_RUN / "run.sqlite", tmp_path / "run.sqlite")
    with contextlib.closing(sqlite3.connect(file)) as database, database:
        assert database.execute("UPDATE cubins SET content = ?", [zlib.compress(bytes(1000))]).rowcount > 2
    with Store(file) as opened:
        found = opened.cubins(attempt.kernel for attempt in opened.read().attempts)
    assert [content for cubins in found for content in cubins.files.values()] == [bytes(1000)] * 2
