"""Writes a new task folder."""

from collections.abc import Mapping
from pathlib import Path

from kernelkiln.errors import InputError
from kernelkiln.tasks.formats.folder import SETTINGS_FILE, TASK_FILE

TEMPLATE = Path(__file__).with_name("template")


def write_template(folder: Path) -> None:
    write_task(folder, {name: (TEMPLATE / name).read_text(encoding="utf-8") for name in (TASK_FILE, SETTINGS_FILE)})


def refuse_to_overwrite(folder: Path) -> None:
    for file in (folder / TASK_FILE, folder / SETTINGS_FILE):
        if file.exists():
            raise InputError(f"{file} exists, and is left as it is. Name a new folder.")


def write_task(folder: Path, files: Mapping[str, str]) -> None:
    refuse_to_overwrite(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write a task to {folder}: {error.strerror}.") from None
