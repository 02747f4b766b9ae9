"""Gives a run one writer at a time, and tells a reader whether it has one."""

import contextlib
import errno
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from kernelkiln.errors import InputError, SetupError

LOCK_FILE = "run.lock"
# A reader holds the lock for an instant to see whether it is free, so a writer tries for half a second.
TRIES, PAUSE_SECONDS = 10, 0.05


@contextlib.contextmanager
def writer_lock(folder: Path) -> Iterator[None]:
    """Holds the run's lock, creating the folder if need be. Raises InputError if another process holds the lock."""
    import fcntl

    if (file := folder / LOCK_FILE).is_symlink():
        raise InputError(f"{file} is a link to another file, which kernelkiln did not make. Remove it.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = os.open(file, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    except OSError as error:
        kind = SetupError if error.errno in (errno.ENOSPC, errno.EDQUOT) else InputError
        raise kind(f"Cannot keep a run in {folder}: {error.strerror}.") from None
    try:
        for _ in range(TRIES):
            # Some cluster file systems lack this kind of lock, and have the kind that SQLite takes.
            if _try_lock(lock, fcntl.LOCK_EX) is not False:
                break
            time.sleep(PAUSE_SECONDS)
        else:
            raise InputError(f"Another process is working on {folder}. Wait for it, or stop it.")
        yield
    finally:
        os.close(lock)


def is_idle(folder: Path) -> bool:
    """Whether it is certain that no command is writing the run. The lock ends with its process, however that ends."""
    if sys.platform == "win32":  # where no command writes a run
        return True
    import fcntl

    try:
        lock = os.open(folder / LOCK_FILE, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    try:
        return bool(_try_lock(lock, fcntl.LOCK_SH))
    finally:
        os.close(lock)


def _try_lock(lock: int, kind: int) -> bool | None:
    """Returns True if the lock was taken, False if another process holds it, and None if the file system has none."""
    import fcntl

    try:
        fcntl.flock(lock, kind | fcntl.LOCK_NB)
    except OSError as error:
        return False if isinstance(error, BlockingIOError) else None
    return True
