"""Writes a run as one self-contained HTML file, in which each view is compressed until it is opened."""

import base64
import gzip
import itertools
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from kernelkiln.errors import InputError
from kernelkiln.runs.failure_causes import MAX_CAUSES, failures
from kernelkiln.runs.leaderboard import Leaderboard
from kernelkiln.runs.storage.reader import Reader
from kernelkiln.runs.storage.store import RUN_FILE
from kernelkiln.runs.views.formatting import counted
from kernelkiln.runs.views.web import views

# MAX_KERNELS bounds the time that writing takes, and MAX_BYTES keeps the file small enough to send by email.
MAX_KERNELS, MAX_BYTES = 500, 18 * 2**20
SQLITE_HEADER = b"SQLite format 3\0"
# Matches the start of a page that any version of kernelkiln wrote. Only such a file is replaced without --overwrite.
PAGE_START = re.compile(
    r'<!doctype html>\s+<html lang="en">\s+(<head>\s+)?<meta charset="utf-8">\s+<meta name="viewport"[^<>]*>\s+'
    r'<meta http-equiv="Content-Security-Policy"[^<>]*>\s+<title>(kernelkiln: [^<>]*|[^<>]* · kernelkiln)</title>'
)
# This is enough to match PAGE_START, even with the longest possible folder name in the title.
START_BYTES = 4096


def write_page(file: Path, reader: Reader, task: str | None, attempt_id: int | None, overwrite: bool) -> list[str]:
    """Writes the page of one task or of all, opening at that task or attempt. Returns notes on what it omits."""
    try:
        is_stream = file.is_char_device() or file.is_fifo()  # such as /dev/stdout, which holds nothing to lose
        target = file if is_stream else _file_to_replace(file, overwrite)
        page, omissions = run_page(reader, task, attempt_id)
        write = Path.write_bytes if is_stream else _replace_atomically
        write(target, page.encode(errors="backslashreplace"))
    except OSError as error:
        raise InputError(f"Cannot write {file}: {error.strerror}.") from None
    return omissions


def _file_to_replace(file: Path, overwrite: bool) -> Path:
    """Checks that `file` may be replaced. A link is followed only to an earlier page; any other is itself replaced."""
    if file.is_dir():
        raise InputError(f"Cannot write {file}: it is a folder.")
    if not file.parent.is_dir():
        raise InputError(f"Cannot write {file}: there is no folder {file.parent}.")
    start = b""
    if file.is_file():
        with file.open("rb") as existing:
            start = existing.read(START_BYTES)
    if file.name == RUN_FILE or start.startswith(SQLITE_HEADER):
        raise InputError(f"{file} is a run or another database, and a page never replaces one. Name another file.")
    if PAGE_START.match(start.decode(errors="replace")):
        return file.resolve()
    if os.path.lexists(file) and not overwrite:
        raise InputError(f"{file} exists, and is not a kernelkiln page. Name a new file, or add --overwrite.")
    return file


def _replace_atomically(file: Path, content: bytes) -> None:
    """Replaces `file` only once the new content is complete on disk, and keeps the old file's permissions."""
    temporary = file.with_name(f".kernelkiln-{secrets.token_hex(8)}.part")
    try:
        with temporary.open("xb") as opened:
            if file.is_file():
                shutil.copymode(file, temporary)
            opened.write(content)
            opened.flush()
            os.fsync(opened.fileno())
        temporary.replace(file)
    finally:
        temporary.unlink(missing_ok=True)


def run_page(reader: Reader, task: str | None = None, attempt_id: int | None = None) -> tuple[str, list[str]]:
    """Returns the HTML and notes on what it omits. The page may be shared, so it contains no local path."""
    run = reader.leaderboard(task)
    packed: dict[str, str] = {}
    size = 0
    for key, view in _views_by_priority(reader, run, attempt_id):
        if size + len(content := _pack(view)) > MAX_BYTES:
            break
        packed[key], size = content, size + len(content)
    omissions = _omissions(run, set(packed))
    if others := len(reader.task_names) - len(run.tasks):
        omissions.append(f"This file and its totals leave out the run's {counted(others, 'other task')}.")
    message = f"There is no such view. {views.ADDRESSES}"
    if omissions:
        message = " ".join([*omissions, f"For all of it: kernelkiln show {views.ANY_RUN} --serve"])
    packed["absent"] = _pack(views.message_view("Not in this file", message))  # shown for any missing view
    start = "" if task is None else views.key_of(task, attempt_id)
    first = views.overview(reader, run, omissions, is_offline=True)
    return views.page(reader.name, first, start=start, packed=packed), omissions


def _views_by_priority(reader: Reader, run: Leaderboard, first: int | None) -> Iterator[tuple[str, str]]:
    """Yields views by key: the tasks, then attempt `first`, the leaders, one example of each failure, and the rest."""
    tasks = list(run.tasks.values())
    for task in tasks:
        yield views.key_of(task.name), views.task_view(reader, run, task)
    wanted = itertools.chain(
        (attempt for attempt in run.entries if attempt.id == first),
        (task.leader for task in tasks),
        (cause.attempts[0] for group in failures(run.entries) for cause in group.causes[:MAX_CAUSES]),
        itertools.chain.from_iterable(itertools.zip_longest(*(task.best_first for task in tasks))),
    )
    task_names = {attempt.id: attempt.task for attempt in wanted if attempt}
    for attempt_id, name in itertools.islice(task_names.items(), MAX_KERNELS):
        yield views.key_of(name, attempt_id), views.kernel_view(reader.attempt_detail(attempt_id, run.tasks[name]))


def _omissions(run: Leaderboard, keys: set[str]) -> list[str]:
    tasks = sum(views.key_of(name) not in keys for name in run.tasks)
    attempts = sum(views.key_of(attempt.task, attempt.id) not in keys for attempt in run.entries)
    messages = []
    if attempts:
        messages.append(
            f"To stay small, this file leaves out the code, prompts and verdicts of {attempts:,} of "
            f"{len(run.entries):,} attempts. It keeps each task's best, and an example of each common failure."
        )
    if tasks:
        messages.append(f"It leaves out the rankings of the last {tasks:,} of {len(run.tasks):,} tasks.")
    return messages


def _pack(view: str) -> str:
    return base64.b64encode(gzip.compress(view.encode(errors="backslashreplace"), 6, mtime=0)).decode()
