"""Works out what a `run` command asks for, from its arguments, a run.toml and what the run remembers."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kernelkiln.errors import InputError
from kernelkiln.pipeline.recorded import has_recordings
from kernelkiln.records import RECORDED_MODEL, Seed, Settings, Task
from kernelkiln.runs.run import Run, TaskRun
from kernelkiln.tasks.finder import builtin_names, named_tasks, task_name
from kernelkiln.tasks.formats.folder import SETTINGS_FILE
from kernelkiln.tasks.kernel_reader import read_seed
from kernelkiln.tasks.task_reader import read_task, read_task_seeds
from kernelkiln.tasks.text import beside, read_toml, validate

MODEL_VARIABLE = "KERNELKILN_MODEL"


class _RunFile(Settings):
    tasks: list[str]
    base_url: str | None = None


@dataclass(frozen=True)
class Request:
    settings: Settings
    base_url: str | None
    tasks: dict[str, Task] = field(default_factory=dict)
    seeds: dict[str, list[Seed]] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)
    """For each task that could not be read, why."""


def read_request(
    names: Sequence[str | Path], seed_paths: Sequence[str | Path], options: Mapping[str, Any], earlier: Run | None
) -> Request:
    """Arguments win over a run.toml, and that over the run's own settings. An option of None is unset."""
    given = {key: value for key, value in options.items() if value is not None}
    if any(map(_is_run_file, names)):
        if len(names) > 1:
            raise InputError("Give either tasks or one run.toml, not both.")
        file = Path(names[0])
        listed = validate(_RunFile, read_toml(file), file).model_dump(exclude_unset=True)
        names = [beside(file, name) for name in listed.pop("tasks")]
        given = listed | given
    base_url = given.pop("base_url", None)

    settings = _settings(given, earlier)
    request = Request(settings, base_url)
    _read_tasks(request, names, earlier, given.keys())
    if seed_paths:
        if len(request.tasks) + len(request.unreadable) > 1:
            raise InputError("--seed needs a single task, or it is unclear which the kernel is for.")
        request.seeds[next(iter(request.tasks))] += [read_seed(Path(path)) for path in seed_paths]
    _has_replies(request, earlier)
    return request


def _is_run_file(name: str | Path) -> bool:
    return Path(name).suffix.lower() == ".toml" and Path(name).name != SETTINGS_FILE


def _read_tasks(request: Request, names: Sequence[str | Path], earlier: Run | None, given: Collection[str]) -> None:
    stored = earlier.tasks if earlier else {}
    for name, path in _wanted(names, stored):
        try:
            task, seeds = (read_task(path), read_task_seeds(path)) if path else (stored[name].task.as_requested, [])
        except InputError as error:
            request.unreadable[name] = str(error)
            continue
        if not task.source:  # it was never read
            request.unreadable[name] = str(stored[name].error)
            continue
        task = _as_set(task.model_copy(update={"name": name}), request.settings, stored.get(name), given)
        if request.tasks.setdefault(name, task) != task:
            raise InputError(f"Two different tasks are named {name}. Rename one.")
        _is_unchanged(task, stored.get(name))
        request.seeds[name] = seeds
    if not request.tasks:
        known = ", ".join(builtin_names())
        raise InputError(
            "\n".join(request.unreadable.values()) or f"Name at least one task: a file, a folder, or one of {known}."
        )


def _wanted(names: Sequence[str | Path], stored: Collection[str]) -> Iterator[tuple[str, Path | None]]:
    """Each task's name, and its path unless the run's own copy is meant."""
    if not names:
        yield from ((name, None) for name in stored)
    for path in map(Path, names):
        # On another machine the task's files may be absent, and the run holds all that they said.
        if task_name(path) in stored and not path.exists():
            yield task_name(path), None
        else:
            yield from named_tasks(path).items()


def _as_set(task: Task, settings: Settings, known: TaskRun | None, given: Collection[str]) -> Task:
    """A task of the run keeps its scale and dtype unless this command gives them, so one task can be scaled alone."""
    chosen = {"scale": None} | settings.for_tasks
    if known and known.task.source:
        if "scale" not in given:
            chosen["scale"] = known.task.scale
        if "dtype" not in given and settings.dtype:
            chosen["dtype"] = known.task.dtype
    return task.model_copy(update=chosen)


def _is_unchanged(task: Task, known: TaskRun | None) -> None:
    if not known or not (known.baselines or any(attempt.prompt or attempt.verdict for attempt in known.attempts)):
        return
    if changed := [name for name, value in known.task.as_requested if getattr(task, name) != value]:
        raise InputError(
            f"The task {task.name} has changed since this run began, in its {' and '.join(changed)}, so its results "
            "would not compare. Leave it out, use a new --out, or give only --out to go on with the stored tasks."
        )


def _settings(given: dict[str, Any], earlier: Run | None) -> Settings:
    start = earlier.settings if earlier else Settings(model=os.environ.get(MODEL_VARIABLE) or None)
    values = start.model_dump()
    if "model" in given:
        values["batch"] = False  # naming a model without --batch asks for its endpoint
    return validate(Settings, values | given, "options")


def _has_replies(request: Request, earlier: Run | None) -> None:
    settings, tasks = request.settings, request.tasks
    if settings.model == RECORDED_MODEL:
        if settings.batch:
            raise InputError("The recorded replies need no batch. Leave out --batch and --replies, or name a model.")
        for task in tasks.values():
            resumed = earlier and earlier.settings.model == RECORDED_MODEL and task.name in earlier.tasks
            if not (resumed or has_recordings(task)):
                raise InputError(f"There are no recorded replies for {task.name}, only for the built-in tasks.")
    elif not (settings.model or settings.batch) and settings.attempts:
        raise InputError(
            "Say where replies come from: --model NAME for an endpoint, --batch for batch files, "
            f"or --model {RECORDED_MODEL} to play back the replies that ship with the built-in tasks."
        )
