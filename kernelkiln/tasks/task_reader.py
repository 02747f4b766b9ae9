"""Reads a task in any format, and the seed kernels that come with it."""

import re
from pathlib import Path

from kernelkiln.errors import InputError
from kernelkiln.records import LAUNCHER_FILE, MAX_SHAPES, TASK_MODULE, Seed, Task
from kernelkiln.tasks.finder import BUILTIN, content_of, locate_task, main_file, task_name
from kernelkiln.tasks.formats import definition, folder, robust
from kernelkiln.tasks.kernel_reader import FILE_SUFFIXES, read_kernel, read_seed
from kernelkiln.tasks.settings_file import refuse_settings, settings_file

TILE_SEEDS = dict.fromkeys(("softmax", "softmax_wide"), Path(__file__).with_name("tile_seeds") / "softmax")


def read_task(name: str | Path) -> Task:
    path = locate_task(name)
    file = main_file(path) or path
    is_robust = content_of(file) == "robust" or file.name == robust.TASK_FILE
    if (is_definition := file.suffix.lower() == ".json") or is_robust:
        refuse_settings(file)
        task: Task = (definition if is_definition else robust).read(file, task_name(path))
    else:
        task = folder.read(file, task_name(path), settings_file(file))
    if len(task.forward_shapes) > MAX_SHAPES:
        raise InputError(f"{path} has {len(task.forward_shapes)} shapes, and the limit is {MAX_SHAPES}.")
    return task


def read_task_seeds(name: str | Path) -> list[Seed]:
    path = locate_task(name)
    if path.name == robust.BACKWARD_FILE:
        return list(map(read_seed, filter(Path.is_file, [path.with_name(robust.BACKWARD_KERNEL_FILE)])))
    if not path.is_dir() or not (file := main_file(path)):
        return []
    entries = sorted((path / "seeds").glob("[!._]*"))
    paths = [entry for entry in entries if entry.is_dir() or entry.suffix in FILE_SUFFIXES]
    if file.name == robust.TASK_FILE:
        paths += filter(Path.is_file, [path / robust.KERNEL_FILE])
    elif file.name != folder.TASK_FILE and content_of(file) == "kernelbench":  # a GPUCodeForces entry
        paths += [entry for entry in sorted(path.glob("[!._]*")) if content_of(entry) == "kernel"]
    return [_importing_from(file.stem, read_seed(found)) for found in paths]


def read_tile_seeds(task: Task) -> list[Seed]:
    """Those that ship for a built-in task. They need a compiler of their own, so only a Tile run gets them."""
    if task.name not in TILE_SEEDS or task.source != read_task(BUILTIN / task.name).source:
        return []
    return [Seed(name="tile", kernel=read_kernel(TILE_SEEDS[task.name]))]


def _importing_from(task_file: str, seed: Seed) -> Seed:
    """A kernel may take its sizes from the task's file, which has another name when it is judged."""
    if seed.kernel.form != "module":
        return seed
    statement = rf"(?m)^([ \t]*from[ \t]+){re.escape(task_file)}(?=[ \t]+import\b)"
    files = {LAUNCHER_FILE: re.sub(statement, rf"\1{TASK_MODULE}", seed.kernel.files[LAUNCHER_FILE])}
    return seed.model_copy(update={"kernel": seed.kernel.model_copy(update={"files": files})})
