"""Finds tasks among files, folders and glob patterns, and recognises their formats by their content."""

import contextlib
import glob
import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

from kernelkiln.errors import InputError
from kernelkiln.tasks.formats import folder, robust_kbench, sol_execbench
from kernelkiln.tasks.source import REQUIRED_NAMES, parse_task
from kernelkiln.tasks.task_files import neighbour_paths
from kernelkiln.tasks.text import MAX_TEXT_BYTES, files_named_like, normalized_name, read_code, suggest

BUILTIN = Path(__file__).with_name("builtin")
MAX_FILES_SEARCHED = 20_000
# A task is named after its folder if it is given by one of these.
FOLDER_FILES = (
    *(folder.TASK_FILE, folder.SETTINGS_FILE),
    *(robust_kbench.TASK_FILE, robust_kbench.CONFIG_FILE),
    *(sol_execbench.DEFINITION_FILE, sol_execbench.WORKLOAD_FILE),
)

DEFINITION = re.compile(r"^(?:(?:def|class)[ \t]+)?(\w+)[ \t]*[(:=]", re.MULTILINE)
IMPORTS_INPUTS = re.compile(r"^from [\w.]+ import (?:\([\w\s,]*|[\w ,]*)\bget_inputs\b", re.MULTILINE)

FileFormat = Literal["kernelbench", "robust_kbench", "sol_execbench", "kernel"]


def builtin_names() -> list[str]:
    return sorted(path.parent.name for path in BUILTIN.glob(f"*/{folder.TASK_FILE}"))


def detect_format(file: Path) -> FileFormat | None:
    """Recognises a file without parsing it, so that a task with a syntax error is still found and then reported."""
    if file.suffix.lower() not in (".py", ".json") or not file.is_file():
        return None
    text = _head(file)
    if file.suffix.lower() == ".json":
        return "sol_execbench" if '"axes"' in text and '"reference"' in text else None
    names = set(DEFINITION.findall(text))
    if "ModelNew" in names:
        return "kernel"
    if "forward_fn" in names and "get_init_inputs" not in names:
        return "robust_kbench"
    return "kernelbench" if "get_inputs" in names or ("Model" in names and IMPORTS_INPUTS.search(text)) else None


def _head(file: Path) -> str:
    with contextlib.suppress(OSError), file.open("rb") as opened:
        head = opened.read(MAX_TEXT_BYTES)
        return head.decode(json.detect_encoding(head), "replace").replace("\r", "\n")
    return ""


def without_neighbours(paths: Iterable[Path]) -> list[Path]:
    """Leaves out the files that a task among `paths` imports, unless they are whole tasks themselves."""
    paths = list(paths)
    files = [path for path in paths if path.suffix == ".py" and path.is_file()]
    partial = {file for file in files if files[1:] and not {*DEFINITION.findall(_head(file))} >= {*REQUIRED_NAMES}}
    imported: set[Path] = set()
    for file in files if partial else ():
        with contextlib.suppress(InputError):  # reading the task will report it
            imported.update(neighbour_paths(file) if detect_format(file) == "kernelbench" else ())
    for file in partial & imported:
        with contextlib.suppress(InputError):
            parse_task(read_code(file), file)
            partial.remove(file)
    return [path for path in paths if path not in partial or path not in imported]


def task_files(path: Path) -> list[Path]:
    """Lists the task files that lie directly in a folder."""
    return without_neighbours(
        file for file in sorted(path.glob("[!._]*")) if detect_format(file) not in (None, "kernel")
    )


def main_file(path: Path) -> Path | None:
    """Gives the file that defines the reference, or None unless `path` is exactly one task."""
    if not path.is_dir():
        return path if path.is_file() else None
    for name in (folder.TASK_FILE, robust_kbench.TASK_FILE, sol_execbench.DEFINITION_FILE):
        if (path / name).is_file():
            return path / name
    contents = {file: detect_format(file) for file in _entries(path)}
    tasks = without_neighbours(file for file, content in contents.items() if content not in (None, "kernel"))
    if len(tasks) != 1:
        return None
    has_more = "kernel" in contents.values() or bool(files_named_like(path / folder.SETTINGS_FILE))
    is_entry = has_more and contents[tasks[0]] == "kernelbench"
    is_problem = bool(files_named_like(path / sol_execbench.WORKLOAD_FILE))
    return tasks[0] if is_entry or is_problem else None


def locate_task(name: str | Path) -> Path:
    """Resolves a name to a task's file or folder. A folder that is no task does not hide a built-in of its name."""
    path = Path(name)
    if path.name == robust_kbench.BACKWARD_CONFIG_FILE and path.with_name(robust_kbench.BACKWARD_FILE).is_file():
        return path.with_name(robust_kbench.BACKWARD_FILE)
    if (normalized := Path(normalized_name(path.name))).suffix == ".toml" and path.is_file():
        if normalized.name == folder.SETTINGS_FILE and main_file(path.parent):
            return path.parent
        if owners := [file for file in task_files(path.parent) if file.stem.lower() == normalized.stem]:
            return owners[0]
        raise InputError(f"{path} holds settings, and no one task beside it is theirs. Name the task's own file.")
    if main_file(path):
        return path.parent if path.name in FOLDER_FILES and main_file(path.parent) else path
    if str(name) in builtin_names():
        return BUILTIN / name
    if path.is_dir():
        raise InputError(f"{path} is not a task folder: it has no task.py, and is in no other format that is known.")
    raise InputError(f"{name} is neither a file nor a built-in task.{suggest(str(name), builtin_names())}")


def find_tasks(path: Path) -> list[Path]:
    """Lists the task at `path`, or every task in that folder at any depth."""
    if _lacks_its_task_file(path):
        return [path]  # read_task will report the missing file
    if path.is_dir() and not main_file(path) and (inside := without_neighbours(_search(path))):
        return inside
    return [locate_task(path)]


def task_name(path: Path) -> str:
    if path.name == robust_kbench.BACKWARD_FILE:
        return f"{path.resolve().parent.name}_backward"
    return path.resolve().name if path.is_dir() else re.sub(r"(?i)\.(py|json)$", "", path.name)


def is_pattern(name: str | Path) -> bool:
    return bool(re.search(r"[*?\[]", str(name))) and not Path(name).exists()


def matching_tasks(pattern: str, start: Path) -> list[Path]:
    """Lists the tasks at or inside the matches of a glob pattern. Other matches are skipped."""
    matches = glob.iglob(str(Path(pattern).expanduser()), root_dir=start, recursive=True)  # noqa: PTH207
    names = list(itertools.islice(matches, MAX_FILES_SEARCHED + 1))
    if len(names) > MAX_FILES_SEARCHED:
        raise InputError(f"{pattern} matches more than the limit of {MAX_FILES_SEARCHED} files.")
    found: list[Path] = []
    for path in (start / name for name in sorted(names, key=_natural_order)):
        if path.is_dir():
            found += [path] if main_file(path) else _search(path, strict=False)
        elif path.name in FOLDER_FILES or _is_task_file(path, strict=not path.name.startswith("_")):
            found.append(locate_task(path))
    folders = {path for path in found if path.is_dir()}
    unique = without_neighbours(dict.fromkeys(found))
    return [path for path in unique if folders.isdisjoint(path.parents) or path.name == robust_kbench.BACKWARD_FILE]


def named_tasks(*paths: Path) -> dict[str, Path]:
    """Finds tasks as `find_tasks` does, under unique names: those that clash get their folders' names as a prefix."""
    names = {found: task_name(found) for path in paths for found in find_tasks(path)}
    for level in range(max(len(found.parents) for found in names)):
        counts = Counter(names.values())
        for found, name in names.items():
            if counts[name] > 1 and level < len(found.parents):
                names[found] = f"{found.parents[level].name}_{name}".lstrip("_")
    counts = Counter(names.values())  # such as a.py beside a.json
    return {name if counts[name] == 1 else str(found): found for found, name in names.items()}


def _lacks_its_task_file(path: Path) -> bool:
    has_settings = path.is_dir() and bool(files_named_like(path / folder.SETTINGS_FILE))
    return has_settings and not (main_file(path) or task_files(path))


def _is_task_file(path: Path, strict: bool) -> bool:
    """With `strict`, any Python file but a kernel counts as a task, so that a badly broken one is not skipped."""
    content = detect_format(path)
    return content != "kernel" and bool(content or (strict and path.suffix == ".py"))


def _search(top: Path, strict: bool = True) -> Iterator[Path]:
    waiting, seen, searched = _entries(top)[::-1], {top.resolve()}, 0
    while waiting:
        path = waiting.pop()
        if (searched := searched + 1) + len(waiting) > MAX_FILES_SEARCHED:
            raise InputError(f"{top} holds more than the limit of {MAX_FILES_SEARCHED} files. Name a folder inside it.")
        if not path.is_dir():
            if _is_task_file(path, strict and path.parent == top):
                yield path
        elif main_file(path) or _lacks_its_task_file(path):
            yield path
            yield from filter(Path.is_file, [path / robust_kbench.BACKWARD_FILE])
        elif path.resolve() not in seen and not (path / "pyvenv.cfg").exists():
            seen.add(path.resolve())
            waiting += _entries(path)[::-1]


def _entries(path: Path) -> list[Path]:
    try:
        names = [entry.name for entry in os.scandir(path) if entry.name[0] not in "._"]
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    return [path / name for name in sorted(names, key=_natural_order)]


def _natural_order(name: str) -> str:
    """Gives a sort key under which 2 comes before 10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name)
