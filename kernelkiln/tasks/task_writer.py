"""Writes a new task folder."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

from kernelkiln.errors import InputError
from kernelkiln.records import Task
from kernelkiln.tasks.data_files import content_of
from kernelkiln.tasks.formats.folder import SETTINGS_FILE, TASK_FILE, settings_text
from kernelkiln.tasks.neighbours import baseline_files
from kernelkiln.tasks.text import files_named_like

TEMPLATE = Path(__file__).with_name("template")


def write_template(folder: Path) -> None:
    write_task(folder, {name: (TEMPLATE / name).read_text(encoding="utf-8") for name in (TASK_FILE, SETTINGS_FILE)})


def refuse_to_overwrite(folder: Path) -> None:
    """Raises InputError if the folder has a task. A name such as Task.toml.txt counts: a new file would hide it."""
    for name in (TASK_FILE, SETTINGS_FILE):
        for file in files_named_like(folder / name):
            raise InputError(f"{file} exists, and is left as it is. Name a new folder.")


def folder_contents(task: Task) -> dict[str, str | bytes]:
    """Gives the files of a folder from which `read_task` reads this task back, by their paths."""
    return {
        task.file_name: task.source,
        SETTINGS_FILE: settings_text(task.as_requested),
        **baseline_files(task),
        **task.files,
        **{path: content_of(task, path) for path in task.data},
    }


def write_task(folder: Path, files: Mapping[str, str | bytes]) -> None:
    """Writes new files at their paths from `folder`, or none of them."""
    refuse_to_overwrite(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as undo:  # half a task would be in the way of the next try
            for name, content in files.items():
                for inner in (folder / parent for parent in reversed(Path(name).parents)):
                    if not inner.is_dir():
                        inner.mkdir()
                        undo.callback(inner.rmdir)
                with (folder / name).open("xb") as file:
                    undo.callback((folder / name).unlink)
                    file.write(content.encode() if isinstance(content, str) else content)
            undo.pop_all()
    except FileExistsError as error:
        raise InputError(f"{error.filename} exists, and is left as it is. Name a new folder.") from None
    except OSError as error:
        raise InputError(f"Cannot write a task to {folder}: {error.strerror}.") from None
