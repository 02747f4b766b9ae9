"""Finds the content of a task's data file by its digest.

A `Task` holds only each data file's digest and size, so it stays cheap to send, compare and print. Whatever reads a
task, from a folder or from a run, offers a way to read the content here, and nothing is read until it is needed.
"""

import contextlib
import hashlib
from collections.abc import Callable, Hashable

from kernelkiln.errors import InputError
from kernelkiln.records import DataFile, Task

ReadContent = Callable[[], bytes]

_offers: dict[str, dict[Hashable, ReadContent]] = {}


def describe(content: bytes) -> DataFile:
    return DataFile(sha256=hashlib.sha256(content).hexdigest(), size=len(content))


def offer(file: DataFile, place: Hashable, read: ReadContent) -> None:
    """Notes that `read` gives a file's content from `place`, such as a path. It may raise OSError or InputError."""
    _offers.setdefault(file.sha256, {})[place] = read


def content_of(task: Task, path: str) -> bytes:
    """Reads one of a task's data files from any place that still has it unchanged."""
    file = task.data[path]
    for read in reversed(list(_offers.get(file.sha256, {}).values())):
        with contextlib.suppress(OSError, InputError):
            if describe(content := read()) == file:
                return content
    raise InputError(f"The data file {path} of {task.name} has been changed, damaged or removed since it was read.")
