"""Writes a new task folder."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

from kernelkiln.errors import InputError
from kernelkiln.tasks.formats.folder import SETTINGS_FILE, TASK_FILE
from kernelkiln.tasks.text import files_named_like

TEMPLATE = Path(__file__).with_name("template")


def write_template(folder: Path) -> None:
    write_task(folder, {name: (TEMPLATE / name).read_text(encoding="utf-8") for name in (TASK_FILE, SETTINGS_FILE)})


def refuse_to_overwrite(folder: Path) -> None:
    """Raises InputError if the folder has a task. A name such as Task.toml.txt counts: a new file would hide it."""
    for name in (TASK_FILE, SETTINGS_FILE):
        for file in files_named_like(folder / name):
            raise InputError(f"{file} exists, and is left as it is. Name a new folder.")


def write_task(folder: Path, files: Mapping[str, str]) -> None:
    refuse_to_overwrite(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as undo:  # half a task would be in the way of the next try
            for name, text in files.items():
                with (folder / name).open("x", encoding="utf-8") as file:
                    undo.callback((folder / name).unlink)
                    file.write(text)
            undo.pop_all()
    except OSError as error:
        raise InputError(f"Cannot write a task to {folder}: {error.strerror}.") from None
