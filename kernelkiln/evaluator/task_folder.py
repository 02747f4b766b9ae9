"""Writes a task's files where its code finds them through `__file__`. The user's own folder is never read again."""

import hashlib
import os
import re
import tempfile
import threading
from pathlib import Path

from kernelkiln.errors import SetupError
from kernelkiln.records import Task
from kernelkiln.tasks.data_files import content_of
from kernelkiln.tasks.neighbours import baseline_files

# Names the one task folder that a confined worker may read.
FOLDER_VARIABLE = "KERNELKILN_TASK_FOLDER"
INSIDE_A_FOLDER = re.compile(r".*?/task-[0-9a-f]{32}/(.*)")


def path_in_folder(file: str) -> str | None:
    """Gives a file's path from the task folder that holds it, or None if it is in none."""
    return found[1] if (found := INSIDE_A_FOLDER.match(file)) else None


def without_folder(message: str) -> str:
    """Shortens the paths in a worker's message to those that the user knows."""
    return message.replace(f"{folder}/", "") if (folder := os.environ.get(FOLDER_VARIABLE)) else message


def folder_name(task: Task | None) -> str | None:
    """Names a task's folder after its content. A task that has no files and does not use `__file__` needs none."""
    if not (task and (task.files or task.data or task.baselines or "__file__" in task.source)):
        return None
    content = task.model_dump_json(include={"source", "file_name", "files", "data", "baselines"})
    return f"task-{hashlib.sha256(content.encode()).hexdigest()[:32]}"


class TaskFolders:
    """Writes each task's folder once, inside `parent`. Threads may share one."""

    def __init__(self, parent: Path) -> None:
        self._parent, self._lock = parent, threading.Lock()

    def of(self, task: Task | None) -> Path | None:
        if not (task and (name := folder_name(task))):
            return None
        with self._lock:
            if not (folder := self._parent / name).exists():
                try:
                    _write(task, folder)
                except OSError as error:
                    raise SetupError(f"Cannot write the files of {task.name} in {self._parent}: {error}") from None
        return folder


def _write(task: Task, folder: Path) -> None:
    texts = {**task.files, **baseline_files(task), task.file_name: task.source}
    with tempfile.TemporaryDirectory(dir=folder.parent) as staging:
        for path in (*task.data, *texts):
            (file := Path(staging, "new", path)).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(texts[path].encode() if path in texts else content_of(task, path))
        Path(staging, "new").rename(folder)


_own: list[tempfile.TemporaryDirectory[str]] = []


def folder_here(task: Task) -> Path | None:
    """Gives the folder that the caller wrote for this worker. Any other process writes one, for as long as it lasts."""
    given = Path(os.environ.get(FOLDER_VARIABLE, ""))
    if (name := folder_name(task)) in (None, given.name):
        return given if name else None
    if not _own:
        _own.append(tempfile.TemporaryDirectory(prefix="kernelkiln-"))
    return TaskFolders(Path(_own[0].name)).of(task)
