"""Works out what a `run` command asks for: its tasks, seeds and settings, set against what the run already holds."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kernelkiln.errors import InputError
from kernelkiln.evaluator.gpu.known_gpus import DEFAULT_GPU, known_gpu
from kernelkiln.pipeline.llm.recorded import has_recordings, recorded_names
from kernelkiln.pipeline.protocol import check_protocol
from kernelkiln.pipeline.run_toml import Chosen, choose_settings
from kernelkiln.pipeline.search.similar import examples_in
from kernelkiln.prompts.render import is_named
from kernelkiln.records import RECORDED_MODEL, Example, Gpu, Problem, Seed, Settings, Task
from kernelkiln.runs.run import Run, TaskRun
from kernelkiln.runs.storage.store import holds_a_run, open_outline, open_run
from kernelkiln.tasks.finder import builtin_names, is_pattern, matching_tasks, named_tasks, task_name
from kernelkiln.tasks.formats.folder import SETTINGS_FILE
from kernelkiln.tasks.kernel_reader import read_seed
from kernelkiln.tasks.problems import problem_at
from kernelkiln.tasks.task_reader import read_task, read_task_seeds, read_tile_seeds
from kernelkiln.tasks.text import beside


@dataclass(frozen=True)
class RunConfig:
    chosen: Chosen
    earlier: Run | None
    """Without its texts."""
    target: Gpu
    """What to build for without a GPU."""
    examples: list[Example]
    tasks: dict[str, Task] = field(default_factory=dict)
    seeds: dict[str, list[Seed]] = field(default_factory=dict)
    problems: dict[str, Problem] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)
    """For each task that could not be read, why."""

    @property
    def settings(self) -> Settings:
        return self.chosen.settings


def read_request(
    names: Sequence[str | Path], seed_paths: Sequence[str | Path], options: Mapping[str, Any], folder: Path | None
) -> RunConfig:
    earlier = open_outline(folder) if folder and holds_a_run(folder) else None
    file = Path(names[0]) if any(map(_is_run_file, names)) else None
    if file and len(names) > 1:
        raise InputError("Give either tasks or one run.toml, not both.")
    chosen = choose_settings(file, options, earlier.settings if earlier else None, _has_asked(earlier))
    target = known_gpu(chosen.settings.gpu or DEFAULT_GPU)
    if earlier and earlier.environment:
        target = earlier.environment.gpu  # which its prompts describe
    examples = [example for path in chosen.learn_from for example in examples_in(open_run(path))]
    request = RunConfig(chosen, earlier, target, examples)
    _read_tasks(request, chosen.tasks if file else [*map(str, names), *chosen.tasks], file)
    if seed_paths:
        if len(request.tasks) + len(request.unreadable) > 1:
            raise InputError("--seed needs a single task, or it is unclear which the kernel is for.")
        request.seeds[next(iter(request.tasks))] += [read_seed(Path(path)) for path in seed_paths]
    check_protocol(chosen.settings, request.tasks.values(), bool(seed_paths), bool(chosen.learn_from))
    _stays_cold(request)
    return request


def _has_asked(earlier: Run | None) -> bool:
    return earlier is not None and any(attempt.prompt for attempt in earlier.attempts)


def _is_run_file(name: str | Path) -> bool:
    return Path(name).suffix.lower() == ".toml" and Path(name).name != SETTINGS_FILE


def _read_tasks(request: RunConfig, names: Sequence[str], file: Path | None) -> None:
    stored = request.earlier.tasks if request.earlier else {}
    for name, path in _wanted(names, file, stored):
        if path and (problem := problem_at(path)):
            request.problems[name] = problem
        try:
            task, seeds = (read_task(path), read_task_seeds(path)) if path else (stored[name].task.as_requested, [])
        except InputError as error:
            request.unreadable[name] = str(error)
            continue
        if not task.source:  # it was never read
            request.unreadable[name] = str(stored[name].error)
            continue
        task = _as_set(task.model_copy(update={"name": name}), request.settings, stored.get(name), request.chosen.given)
        if request.tasks.setdefault(name, task) != task:
            raise InputError(f"Two different tasks are named {name}. Rename one.")
        _is_unchanged(task, stored.get(name))
        seeds += read_tile_seeds(task) if request.settings.language == "tile" else []
        request.seeds[name] = [] if request.settings.protocol else seeds
    if not request.tasks:
        known = ", ".join(builtin_names())
        raise InputError(
            "\n".join(request.unreadable.values()) or f"Name at least one task: a file, a folder, or one of {known}."
        )


def _wanted(names: Sequence[str], file: Path | None, stored: Collection[str]) -> Iterator[tuple[str, Path | None]]:
    """Each task's name, and its path unless the run's own copy is meant."""
    if not names:
        yield from ((name, None) for name in stored)
    for name in names:
        path = beside(file, name) if file else Path(name)
        # On another machine the task's files may be absent, and the run holds all that they said.
        if task_name(path) in stored and not path.exists():
            yield task_name(path), None
        elif is_pattern(path):
            yield from _matches(name, file, stored)
        else:
            yield from named_tasks(path).items()


def _matches(pattern: str, file: Path | None, stored: Collection[str]) -> Iterator[tuple[str, Path | None]]:
    paths = (matching_tasks(pattern, file.parent) if file else []) or matching_tasks(pattern, Path())
    own = [name for name in stored if is_named(name, task_name(Path(pattern)))]
    builtin = [Path(name) for name in builtin_names() if is_named(name, pattern) and name not in stored]
    if not (paths or own or builtin):
        raise InputError(f"{pattern} matches no task.")
    if not paths:
        yield from ((name, None) for name in own)
    if paths or builtin:
        yield from named_tasks(*(paths or builtin)).items()


def _as_set(task: Task, settings: Settings, known: TaskRun | None, given: Collection[str]) -> Task:
    """A task of the run keeps these settings unless this command gives them, so that one task can be scaled alone."""
    chosen = {"scale": None} | settings.for_tasks
    if known and known.task.source:
        if "scale" not in given:
            chosen["scale"] = known.task.scale
        if "dtype" not in given and settings.dtype:
            chosen["dtype"] = known.task.dtype
        if "backward" not in given and settings.backward is not None:
            chosen["backward"] = known.task.backward
    return task.as_set(chosen)


def _is_unchanged(task: Task, known: TaskRun | None) -> None:
    if not known or not (known.baselines or any(attempt.prompt or attempt.verdict for attempt in known.attempts)):
        return
    if changed := [name for name, value in known.task.as_requested if getattr(task, name) != value]:
        raise InputError(
            f"The task {task.name} has changed since this run began, in its {' and '.join(changed)}, so its results "
            "would not compare. Leave it out, use a new --out, or give only --out to go on with the stored tasks."
        )


def _stays_cold(request: RunConfig) -> None:
    """A run says whether it is cold, so that must hold for all of it."""
    earlier, settings = request.earlier, request.settings
    if settings.cold and (request.chosen.learn_from or settings.model == RECORDED_MODEL):
        raise InputError("A cold run is shown no earlier kernels, so it takes neither learn_from nor recorded replies.")
    if settings.cold and earlier and not earlier.settings.cold and _has_asked(earlier):
        raise InputError("This run's prompts may have shown seeds and winners, so it cannot be cold. Use a new --out.")


def has_replies(request: RunConfig) -> None:
    settings, tasks, earlier = request.settings, request.tasks, request.earlier
    if settings.model == RECORDED_MODEL:
        if settings.language != "cuda":
            raise InputError(
                f"The recorded replies are plain CUDA. For {settings.language}, name a model or use --batch."
            )
        if settings.batch:
            raise InputError("The recorded replies need no batch. Leave out --batch and --replies, or name a model.")
        for task in tasks.values():
            resumed = earlier and earlier.settings.model == RECORDED_MODEL and task.name in earlier.tasks
            if not (resumed or has_recordings(task)):
                raise InputError(
                    f"There are no recorded replies for {task.name}, only for these built-in tasks as they stand: "
                    f"{', '.join(recorded_names())}."
                )
    elif not (settings.model or settings.models or settings.batch) and settings.attempts:
        raise InputError(
            "Say where replies come from: --model NAME for an endpoint, --command for a program, --batch for batch "
            f"files, or --model {RECORDED_MODEL} to play back the replies that ship with some built-in tasks."
        )
