"""Reads a task in any format, with its settings file and its seed kernels."""

import contextlib
import difflib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from kernelkiln.errors import InputError
from kernelkiln.records import LAUNCHER_FILE, MAX_SHAPES, TASK_MODULE, Seed, Settings, Task
from kernelkiln.tasks.baselines import read_baselines
from kernelkiln.tasks.finder import (
    BUILTIN,
    detect_format,
    locate_task,
    main_file,
    task_files,
    task_name,
    without_neighbours,
)
from kernelkiln.tasks.formats import folder, robust_kbench, sol_execbench
from kernelkiln.tasks.formats.folder import SETTINGS_FILE, TASK_FILE, TaskSettings
from kernelkiln.tasks.kernel_reader import FILE_SUFFIXES, read_kernel, read_seed
from kernelkiln.tasks.text import files_named_like, names_in, normalized_name, read_json, read_text, read_toml

TILE_SEEDS = dict.fromkeys(("softmax", "softmax_wide"), Path(__file__).with_name("tile_seeds") / "softmax")

TASK_KEYS = set(TaskSettings.model_fields)
RUN_KEYS = {"tasks", "base_url", "learn_from", *Settings.model_fields} - TASK_KEYS
# The keys that only a task's settings have. Other programs' files have a description or a dtype too.
TASK_ONLY_KEYS = {"shapes", "ranges", "domains", "tolerance", "tf32", "autocast"}
SETTING_LINE = re.compile(rf"""(?m)^[ \t\["']*(?:{"|".join(sorted(TASK_KEYS))})["']?\s*[=:.\]]""")
OTHER_SUFFIXES = ("", ".txt", ".tml", ".tom", ".yaml", ".yml", ".json", ".ini", ".cfg", ".conf")
# The least difflib similarity of a misspelt file name, such as that of "tsak" to "task".
MIN_NAME_SIMILARITY = 0.75


def read_task(name: str | Path) -> Task:
    """Reads a task from a file, a folder or a built-in task's name, without running its code."""
    path = locate_task(name)
    file = main_file(path) or path
    is_robust = detect_format(file) == "robust_kbench" or file.name == robust_kbench.TASK_FILE
    baselines = read_baselines(path) if path.is_dir() else {}
    if (is_definition := file.suffix.lower() == ".json") or is_robust:
        _refuse_settings(file)
        task: Task = (sol_execbench if is_definition else robust_kbench).read(file, task_name(path))
        task = task.model_copy(update={"baselines": baselines})
    else:
        task = folder.read(file, task_name(path), _find_settings(file), baselines)
    if len(task.forward_shapes) > MAX_SHAPES:
        raise InputError(f"{path} has {len(task.forward_shapes)} shapes, and the limit is {MAX_SHAPES}.")
    return task


def read_task_seeds(name: str | Path) -> list[Seed]:
    path = locate_task(name)
    if path.name == robust_kbench.BACKWARD_FILE:
        return list(map(read_seed, filter(Path.is_file, [path.with_name(robust_kbench.BACKWARD_KERNEL_FILE)])))
    if not path.is_dir() or not (file := main_file(path)):
        return []
    entries = sorted((path / "seeds").glob("[!._]*"))
    paths = [entry for entry in entries if entry.is_dir() or entry.suffix in FILE_SUFFIXES]
    if file.name == robust_kbench.TASK_FILE:
        paths += filter(Path.is_file, [path / robust_kbench.KERNEL_FILE])
    elif file.name != TASK_FILE and detect_format(file) == "kernelbench":  # a GPUCodeForces entry
        kernels = [entry for entry in sorted(path.glob("[!._]*")) if detect_format(entry) == "kernel"]
        paths += [entry for entry in without_neighbours([file, *kernels]) if entry != file]
    return [_with_task_import(file.stem, read_seed(found)) for found in paths]


def read_tile_seeds(task: Task) -> list[Seed]:
    """Reads a built-in task's Tile seed kernels. They need a compiler of their own, so only a Tile run gets them."""
    if task.name not in TILE_SEEDS or task.source != read_task(BUILTIN / task.name).source:
        return []
    return [Seed(name="tile", kernel=read_kernel(TILE_SEEDS[task.name]))]


def _with_task_import(task_file: str, seed: Seed) -> Seed:
    """Redirects a seed's imports from the task's file, since that module has another name when it is judged."""
    if seed.kernel.form != "module":
        return seed
    statement = rf"(?m)^([ \t]*from[ \t]+){re.escape(task_file)}(?=[ \t]+import\b)"
    files = {LAUNCHER_FILE: re.sub(statement, rf"\1{TASK_MODULE}", seed.kernel.files[LAUNCHER_FILE])}
    return seed.model_copy(update={"kernel": seed.kernel.model_copy(update={"files": files})})


def _find_settings(file: Path) -> Path | None:
    """Finds a KernelBench-format task's settings: NAME.toml for NAME.py, or the task.toml of a folder's only task."""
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
    if not found and (misplaced := next(_misplaced_settings(file), None)):
        raise InputError(
            f"{misplaced} looks like the settings of {file.name}, but those are read from {own}, in TOML. "
            "Rename or move it. If it is something else, make an empty file of that name."
        )
    return found[0] if found else None


def _refuse_settings(file: Path) -> None:
    """Raises InputError for a settings file beside a task whose format has its own way to give shapes."""
    for name in (SETTINGS_FILE, f"{file.stem}.toml"):
        for found in _unclaimed(name, file):
            raise InputError(
                f"{found} would have no effect, since {file.name} is in a format that takes no such settings. "
                f"Remove it, or write the task as a {TASK_FILE}."
            )


def _unclaimed(name: str, file: Path) -> list[Path]:
    """Lists the files beside `file` that are named like `name`, unless they are a run's or another task's."""
    found = [path for path in files_named_like(file.with_name(name)) if not _is_for_a_run(path)]
    others = (own for own in task_files(file.parent) if own != file) if found else ()
    return [] if any(own.name.lower() == f"{Path(name).stem.lower()}.py" for own in others) else found


def _misplaced_settings(file: Path) -> Iterator[Path]:
    """Yields nearby files that hold a task's settings but that no task would read, so that none is silently ignored."""
    folder, stem, has_own_folder = file.parent, file.stem.lower(), file.name == TASK_FILE
    names = names_in(folder)
    claimed = {f"{name.lower().removesuffix('.py')}.toml" for name in names if name.endswith(".py")} - {f"{stem}.toml"}
    for name in (name for name in names if not name.endswith(".py") and normalized_name(name) not in claimed):
        normalized = Path(normalized_name(name).lstrip("."))
        is_for_this_task = _holds_settings(folder / name, normalized, stem) and not detect_format(folder / name)
        if is_for_this_task and (has_own_folder or normalized.stem == stem or len(task_files(folder)) <= 1):
            yield folder / name
    inner = (folder / name for name in names if name[0] not in "._")
    for near in (*inner, folder.absolute().parent) if has_own_folder else ():
        if os.path.lexists(near / SETTINGS_FILE) and not task_files(near):
            yield near / SETTINGS_FILE


def _holds_settings(path: Path, normalized: Path, task_stem: str) -> bool:
    """Says whether a file seems to hold a task's settings. The less its name suggests so, the more its keys must."""
    is_named_for_it = normalized.stem in (task_stem, "task")
    has_suffix = normalized.suffix == ".toml" or (is_named_for_it and normalized.suffix in OTHER_SUFFIXES)
    if not (has_suffix and path.is_file()):
        return False
    usual_stems = [task_stem, "task", "settings"]
    is_likely = bool(difflib.get_close_matches(normalized.stem, usual_stems, cutoff=MIN_NAME_SIMILARITY))
    keys = _keys(path)
    if normalized.suffix == ".json":  # what `tasks --json` prints has shapes too
        return bool(keys and keys <= TASK_KEYS)
    if keys is None:
        with contextlib.suppress(InputError):
            return is_likely and bool(SETTING_LINE.search(read_text(path)))
        return False
    return bool(keys & (TASK_KEYS if is_likely else TASK_ONLY_KEYS)) and not keys & RUN_KEYS


def _is_for_a_run(toml: Path) -> bool:
    """Says whether a TOML file holds a run's settings, since a run's file may be named after its task."""
    keys = set() if normalized_name(toml.name) == SETTINGS_FILE else _keys(toml) or set()
    return bool(keys & RUN_KEYS) and not keys & TASK_ONLY_KEYS


def _keys(path: Path) -> set[str] | None:
    """Gives a TOML or JSON file's top-level keys, or None if the file does not parse as a table."""
    with contextlib.suppress(InputError):
        table = read_json(path) if path.suffix.lower() == ".json" else read_toml(path)
        return set(table) if isinstance(table, dict) else None
    return None
