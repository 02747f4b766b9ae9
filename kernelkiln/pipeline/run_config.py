"""Works out the tasks, seeds and settings that a `run` command asks for, and checks them against the stored run."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kernelkiln.errors import InputError
from kernelkiln.evaluator.gpu.known_gpus import DEFAULT_GPU, known_gpu
from kernelkiln.pipeline.llm.recorded import has_recordings, recorded_names
from kernelkiln.pipeline.run_toml import ChosenSettings, choose_settings
from kernelkiln.pipeline.search.similar import examples_in
from kernelkiln.prompts.render import matches_task
from kernelkiln.records import RECORDED_MODEL, Example, Gpu, Problem, Seed, Settings, Task
from kernelkiln.runs.run import Run, TaskRun
from kernelkiln.runs.storage.store import RUN_FILE, Store, holds_a_run, open_run
from kernelkiln.tasks.finder import builtin_names, is_pattern, matching_tasks, named_tasks, task_name
from kernelkiln.tasks.formats.folder import SETTINGS_FILE
from kernelkiln.tasks.kernel_reader import read_seed
from kernelkiln.tasks.kernelbench_problems import problem_at
from kernelkiln.tasks.task_reader import read_task, read_task_seeds, read_tile_seeds
from kernelkiln.tasks.text import resolve_path


@dataclass(frozen=True)
class RunConfig:
    chosen: ChosenSettings
    earlier: Run | None
    """The run as earlier commands left it, without its texts."""
    target: Gpu
    """The GPU to build for when this machine has none."""
    examples: list[Example]
    tasks: dict[str, Task] = field(default_factory=dict)
    seeds: dict[str, list[Seed]] = field(default_factory=dict)
    problems: dict[str, Problem] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)
    """The reason for each task that could not be read, by name."""

    @property
    def settings(self) -> Settings:
        return self.chosen.settings


def read_run_config(
    names: Sequence[str | Path],
    seed_paths: Sequence[str | Path],
    options: Mapping[str, Any],
    folder: Path | None,
    made: Mapping[str, Task] | None = None,
) -> RunConfig:
    """`made` are tasks that have no files, such as a model's regions."""
    earlier = None
    if folder and holds_a_run(folder):
        with Store(folder / RUN_FILE) as store:
            earlier = store.read(texts=False)
    file = Path(names[0]) if any(map(_is_run_toml, names)) else None
    if file and len(names) > 1:
        raise InputError("Give either tasks or one run.toml, not both.")
    chosen = choose_for_run(file, options, earlier)
    target = known_gpu(chosen.settings.gpu or DEFAULT_GPU)
    if earlier and earlier.environment:
        target = earlier.environment.gpu  # the run's prompts describe this GPU
    examples = [example for path in chosen.learn_from for example in examples_in(open_run(path))]
    config = RunConfig(chosen, earlier, target, examples)
    _read_tasks(config, chosen.tasks if file else [*map(str, names), *chosen.tasks], file, made or {})
    if seed_paths:
        if len(config.tasks) + len(config.unreadable) > 1:
            raise InputError("--seed needs a single task, or it is unclear which the kernel is for.")
        config.seeds[next(iter(config.tasks))] += [read_seed(Path(path)) for path in seed_paths]
    _check_protocol(chosen.settings, config.tasks.values(), bool(seed_paths), bool(chosen.learn_from))
    _check_cold(config)
    return config


def choose_for_run(file: Path | None, options: Mapping[str, Any], earlier: Run | None) -> ChosenSettings:
    return choose_settings(file, options, earlier.settings if earlier else None, _has_asked(earlier))


def _has_asked(earlier: Run | None) -> bool:
    return earlier is not None and any(attempt.prompt for attempt in earlier.attempts)


def _is_run_toml(name: str | Path) -> bool:
    return Path(name).suffix.lower() == ".toml" and Path(name).name != SETTINGS_FILE


def _read_tasks(config: RunConfig, names: Sequence[str], file: Path | None, made: Mapping[str, Task]) -> None:
    stored = config.earlier.tasks if config.earlier else {}
    for name, path in (*_find_tasks(names, file, stored), *dict.fromkeys(made).items()):
        if path and (problem := problem_at(path)):
            config.problems[name] = problem
        try:
            task = read_task(path) if path else made.get(name) or stored[name].task.as_requested
            seeds = read_task_seeds(path) if path else []
        except InputError as error:
            config.unreadable[name] = str(error)
            continue
        if not task.source:  # it was never read
            config.unreadable[name] = str(stored[name].error)
            continue
        task = _as_first_read(task.model_copy(update={"name": name}), stored.get(name))
        task = _apply_settings(task, config.chosen, stored.get(name))
        if config.tasks.setdefault(name, task) != task:
            raise InputError(f"Two different tasks are named {name}. Rename one.")
        _check_unchanged(task, stored.get(name))
        seeds += read_tile_seeds(task) if config.settings.language == "tile" else []
        config.seeds[name] = [] if config.settings.protocol else seeds
    if not config.tasks:
        known = ", ".join(builtin_names())
        raise InputError(
            "\n".join(config.unreadable.values()) or f"Name at least one task: a file, a folder, or one of {known}."
        )


def _find_tasks(names: Sequence[str], file: Path | None, stored: Collection[str]) -> Iterator[tuple[str, Path | None]]:
    """Yields each task's name with its path, or with None if the run's stored copy is meant."""
    if not names:
        yield from ((name, None) for name in stored)
    for name in names:
        path = resolve_path(file, name) if file else Path(name)
        # On another machine the task's files may be absent, and the run holds all that they said.
        if task_name(path) in stored and not path.exists():
            yield task_name(path), None
        elif is_pattern(path):
            yield from _match_tasks(name, file, stored)
        else:
            yield from named_tasks(path).items()


def _match_tasks(pattern: str, file: Path | None, stored: Collection[str]) -> Iterator[tuple[str, Path | None]]:
    paths = (matching_tasks(pattern, file.parent) if file else []) or matching_tasks(pattern, Path())
    own = [name for name in stored if matches_task(name, task_name(Path(pattern)))]
    builtin = [Path(name) for name in builtin_names() if matches_task(name, pattern) and name not in stored]
    if not (paths or own or builtin):
        raise InputError(f"{pattern} matches no task.")
    if not paths:
        yield from ((name, None) for name in own)
    if paths or builtin:
        yield from named_tasks(*(paths or builtin)).items()


def _as_first_read(task: Task, known: TaskRun | None) -> Task:
    """Keeps a task that has worked without neighbour files as it is, since runs before format 9 stored none."""
    if not known or known.task.source != task.source or known.task.files or known.task.data:
        return task
    if known.error and (task.files or task.data):
        return task  # they may be what it lacked
    return task.model_copy(update={"files": {}, "data": {}, "file_name": known.task.file_name})


def _apply_settings(task: Task, choices: ChosenSettings, known: TaskRun | None) -> Task:
    """Applies the settings for tasks. A stored task keeps those not given now, so one can be scaled alone."""
    settings, given = choices.settings, choices.given
    chosen = {"scale": None} | settings.for_tasks
    if known and known.task.source:
        if "scale" not in given:
            chosen["scale"] = known.task.scale
        if "dtype" not in given and settings.dtype:
            chosen["dtype"] = known.task.dtype
        if "backward" not in given and settings.backward is not None:
            chosen["backward"] = known.task.backward
        if "fixed_sizes" not in given and settings.fixed_sizes is not None:
            chosen["fixed_sizes"] = known.task.fixed_sizes
    return task.as_set(chosen)


def _check_unchanged(task: Task, known: TaskRun | None) -> None:
    if not known or not (known.baselines or any(attempt.prompt or attempt.verdict for attempt in known.attempts)):
        return
    if changed := [name for name, value in known.task.as_requested if getattr(task, name) != value]:
        raise InputError(
            f"The task {task.name} has changed since this run began, in its {' and '.join(changed)}, so its results "
            "would not compare. Leave it out, use a new --out, or give only --out to go on with the stored tasks."
        )


def _check_protocol(settings: Settings, tasks: Iterable[Task], has_seeds: bool, has_examples: bool) -> None:
    """Refuses what would keep a KernelBench run's figures from standing beside published ones."""
    if not settings.protocol:
        return
    refused = {"--tune": settings.tune > 1, "--seed": has_seeds, "--learn-from": has_examples}
    refused["--prefer memory"] = settings.prefer == "memory"
    if option := next((option for option, is_given in refused.items() if is_given), None):
        raise InputError(f"The KernelBench protocol scores the model's own samples, so it takes no {option}.")
    if settings.model == RECORDED_MODEL:
        raise InputError("The KernelBench protocol scores a model's samples, so it takes no recorded replies.")
    for task in tasks:
        if why := task.why_not_for_kernelbench:
            raise InputError(f"{task.name}: {why}")


def _check_cold(config: RunConfig) -> None:
    """Refuses settings under which a run that says it is cold would not be cold throughout."""
    earlier, settings = config.earlier, config.settings
    if settings.cold and (config.chosen.learn_from or settings.model == RECORDED_MODEL):
        raise InputError("A cold run is shown no earlier kernels, so it takes neither learn_from nor recorded replies.")
    if settings.cold and earlier and not earlier.settings.cold and _has_asked(earlier):
        raise InputError("This run's prompts may have shown seeds and winners, so it cannot be cold. Use a new --out.")


def check_reply_source(config: RunConfig) -> None:
    settings, tasks, earlier = config.settings, config.tasks, config.earlier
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
    check_reply_source_is_named(settings)


def check_reply_source_is_named(settings: Settings) -> None:
    if not (settings.model or settings.models or settings.batch) and settings.attempts:
        raise InputError(
            "Say where replies come from: --model NAME for an endpoint, --command for a program, --batch for batch "
            f"files, or --model {RECORDED_MODEL} to play back the replies that ship with some built-in tasks."
        )
