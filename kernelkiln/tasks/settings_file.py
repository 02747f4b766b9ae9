"""Finds the settings file of a task. One that is nearly in its place is read, or else named in an error."""

import contextlib
import difflib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from kernelkiln.errors import InputError
from kernelkiln.records import Settings
from kernelkiln.tasks.finder import content_of, task_files
from kernelkiln.tasks.formats.folder import SETTINGS_FILE, TASK_FILE, TaskSettings
from kernelkiln.tasks.text import files_named_like, names_in, normalized_name, read_json, read_text, read_toml

TASK_KEYS = set(TaskSettings.model_fields)
RUN_KEYS = {"tasks", "base_url", "learn_from", *Settings.model_fields} - TASK_KEYS
# Other programs' files have a description or a dtype too.
TELLING_KEYS = {"shapes", "ranges", "domains", "tolerance", "tf32"}
A_SETTING = re.compile(rf"""(?m)^[ \t\["']*(?:{"|".join(sorted(TASK_KEYS))})["']?\s*[=:.\]]""")
OTHER_SUFFIXES = ("", ".txt", ".tml", ".tom", ".yaml", ".yml", ".json", ".ini", ".cfg", ".conf")
# As "tsak" is to "task".
NEAR_ENOUGH = 0.75


def settings_file(file: Path) -> Path | None:
    """Of a task in KernelBench's format: NAME.toml for NAME.py, or the task.toml of the only task in a folder."""
    own = file.with_suffix(".toml")
    found = [path for path in files_named_like(own) if not _is_for_a_run(path)]
    shared = [] if own.name.lower() == SETTINGS_FILE else _unclaimed(SETTINGS_FILE, file)
    tasks = task_files(file.parent) if shared else []
    if len(tasks) > 1 and not found:
        raise InputError(
            f"{shared[0]} could be for any of {len(tasks)} tasks beside it. "
            f"Name it after its task, as {own.name}, or give each task a folder."
        )
    found += shared if len(tasks) <= 1 else []
    if len(found) > 1:
        raise InputError(f"Both {found[0]} and {found[1].name} could hold the settings of {file.name}. Remove one.")
    if not found and (stray := next(_strays(file), None)):
        raise InputError(
            f"{stray} looks like the settings of {file.name}, but those are read from {own}, in TOML. "
            "Rename or move it. If it is something else, make an empty file of that name."
        )
    return found[0] if found else None


def refuse_settings(file: Path) -> None:
    """For a task in a format that has its own way to give shapes."""
    for name in (SETTINGS_FILE, f"{file.stem}.toml"):
        for found in _unclaimed(name, file):
            raise InputError(
                f"{found} would have no effect, since {file.name} is in a format that takes no such settings. "
                f"Remove it, or write the task as a {TASK_FILE}."
            )


def _unclaimed(name: str, file: Path) -> list[Path]:
    """The files beside `file` that are meant as `name`, unless they are a run's or another task's."""
    found = [path for path in files_named_like(file.with_name(name)) if not _is_for_a_run(path)]
    others = (own for own in task_files(file.parent) if own != file) if found else ()
    return [] if any(own.name.lower() == f"{Path(name).stem.lower()}.py" for own in others) else found


def _strays(file: Path) -> Iterator[Path]:
    """Files that hold a task's settings, and that no task would read."""
    folder, stem, has_own_folder = file.parent, file.stem.lower(), file.name == TASK_FILE
    names = names_in(folder)
    claimed = {f"{name.lower().removesuffix('.py')}.toml" for name in names if name.endswith(".py")} - {f"{stem}.toml"}
    for name in (name for name in names if not name.endswith(".py") and normalized_name(name) not in claimed):
        meant = Path(normalized_name(name).lstrip("."))
        is_for_this_task = _holds_settings(folder / name, meant, stem) and not content_of(folder / name)
        if is_for_this_task and (has_own_folder or meant.stem == stem or len(task_files(folder)) <= 1):
            yield folder / name
    inner = (folder / name for name in names if name[0] not in "._")
    for near in (*inner, folder.absolute().parent) if has_own_folder else ():
        if os.path.lexists(near / SETTINGS_FILE) and not task_files(near):
            yield near / SETTINGS_FILE


def _holds_settings(path: Path, meant: Path, task_stem: str) -> bool:
    """The less its name suggests it, the more its keys must."""
    is_named_for_it = meant.stem in (task_stem, "task")
    if not (meant.suffix == ".toml" or (is_named_for_it and meant.suffix in OTHER_SUFFIXES)) or not path.is_file():
        return False
    is_likely = bool(difflib.get_close_matches(meant.stem, [task_stem, "task", "settings"], cutoff=NEAR_ENOUGH))
    keys = _keys(path)
    if meant.suffix == ".json":  # what `tasks --json` prints has shapes too
        return bool(keys and keys <= TASK_KEYS)
    if keys is None:
        return is_likely and bool(A_SETTING.search(_text(path)))
    return bool(keys & (TASK_KEYS if is_likely else TELLING_KEYS)) and not keys & RUN_KEYS


def _is_for_a_run(toml: Path) -> bool:
    """A run's file may be named after its task."""
    keys = set() if normalized_name(toml.name) == SETTINGS_FILE else _keys(toml) or set()
    return bool(keys & RUN_KEYS) and not keys & TELLING_KEYS


def _keys(path: Path) -> set[str] | None:
    """Those at its top. None if it is no table of TOML or JSON."""
    with contextlib.suppress(InputError):
        table = read_json(path) if path.suffix.lower() == ".json" else read_toml(path)
        return set(table) if isinstance(table, dict) else None
    return None


def _text(path: Path) -> str:
    with contextlib.suppress(InputError):
        return read_text(path)
    return ""
