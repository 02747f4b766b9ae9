"""Writes a page to a file. It replaces only an earlier page unless told otherwise, and never leaves half a file."""

import os
import re
import secrets
import shutil
from pathlib import Path

from kernelkiln.errors import InputError
from kernelkiln.runs.storage.reader import Reader
from kernelkiln.runs.storage.store import RUN_FILE
from kernelkiln.runs.views.web.page import run_page

SQLITE_HEADER = b"SQLite format 3\0"
# How the page of every version starts.
PAGE_START = re.compile(
    r'<!doctype html>\s+<html lang="en">\s+(<head>\s+)?<meta charset="utf-8">\s+<meta name="viewport"[^<>]*>\s+'
    r'<meta http-equiv="Content-Security-Policy"[^<>]*>\s+<title>(kernelkiln: [^<>]*|[^<>]* · kernelkiln)</title>'
)
# Enough for that start, with the longest name that a folder can have.
START_BYTES = 4096


def write_page(
    file: Path, reader: Reader, task: str | None = None, number: int | None = None, overwrite: bool = False
) -> list[str]:
    """Of one task or of all, opening at that task or attempt. Returns the words for what it left out."""
    try:
        is_stream = file.is_char_device() or file.is_fifo()  # such as /dev/stdout, which holds nothing to lose
        target = file if is_stream else _file_to_replace(file, overwrite)
        page, left_out = run_page(reader, task, number)
        write = Path.write_bytes if is_stream else _replace
        write(target, page.encode(errors="backslashreplace"))
    except OSError as error:
        raise InputError(f"Cannot write {file}: {error.strerror}.") from None
    return left_out


def _file_to_replace(file: Path, overwrite: bool) -> Path:
    """A link to an earlier page is followed. With `overwrite`, any other link is replaced, and its target is kept."""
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
        raise InputError(f"{file} exists, and is not a page of kernelkiln's. Name a new file, or add --overwrite.")
    return file


def _replace(file: Path, content: bytes) -> None:
    """The new file takes the name only once it is whole on disk, and keeps the earlier one's permissions."""
    draft = file.with_name(f".kernelkiln-{secrets.token_hex(8)}.part")
    try:
        with draft.open("xb") as opened:
            if file.is_file():
                shutil.copymode(file, draft)
            opened.write(content)
            opened.flush()
            os.fsync(opened.fileno())
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
