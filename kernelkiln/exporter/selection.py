"""Chooses what to export: which tasks, and for each shape which kernel."""

from collections.abc import Sequence
from dataclasses import dataclass

from kernelkiln.errors import InputError
from kernelkiln.exporter.sources import sizes_read_by_the_model
from kernelkiln.records import (
    CUDA_FILE,
    LAUNCHER_FILE,
    Attempt,
    Cubins,
    Environment,
    Kernel,
    Shape,
    Task,
    TaskFacts,
    Verdict,
)
from kernelkiln.runs import ranking
from kernelkiln.runs.run import Run, TaskRun
from kernelkiln.runs.storage.store import Store, run_file
from kernelkiln.tasks.source import parse_source

FILES_OF_FORM = {"native": {CUDA_FILE, LAUNCHER_FILE}, "module": {LAUNCHER_FILE}, "pybind": {CUDA_FILE}}


@dataclass(frozen=True)
class Shipped:
    attempt: Attempt
    kernel: Kernel
    verdict: Verdict
    provenance: str
    shapes: tuple[str, ...]
    """The timed ones at which it runs."""


@dataclass(frozen=True)
class Entry:
    """One run's kernels for one task. The first is the winner."""

    part: TaskRun
    task: Task
    facts: TaskFacts
    environment: Environment
    kernels: tuple[Shipped, ...]
    cubins: tuple[Cubins, ...]
    """Those of its Tile kernels, as they were judged."""

    def place_for(self, shape: Shape) -> int | None:
        """Of the kernel that runs there. None if that one leaves the pass to PyTorch."""
        place = next((place for place, own in enumerate(self.kernels) if shape.name in own.shapes), 0)
        return place if self.kernels[place].kernel.works_at(shape) else None

    def covers(self, shape: Shape) -> bool:
        """A module that reads its file's sizes is another operation at other sizes."""
        return not sizes_read_by_the_model(self.task.source, shape.sizes)


def choose(
    runs: Sequence[Run], names: Sequence[str], allow_slower: bool
) -> tuple[dict[str, list[Entry]], dict[str, str]]:
    """The entries of each task, and for each task that has none, why."""
    entries: dict[str, list[Entry]] = {}
    skipped: dict[str, str] = {}
    for name in dict.fromkeys(names or [name for run in runs for name in run.tasks]):
        holders = [run for run in runs if name in run.tasks] or runs[:1]
        if len({(run.task(name).task.source, run.task(name).task.training) for run in holders}) > 1:
            raise InputError(f"The runs hold different tasks under the name {name}. Export them apart.")
        for run in holders:
            found = _entry(run, run.task(name), allow_slower)
            if isinstance(found, Entry):
                entries.setdefault(name, []).append(found)
            else:
                skipped[name if len(holders) == 1 else f"{name} of {run.folder}"] = found
    return entries, skipped


def _entry(run: Run, part: TaskRun, allow_slower: bool) -> Entry | str:
    if not (part.ranking and part.facts and run.environment) or part.error:
        return "no kernel has passed on a GPU."
    winner = part.winner
    if not (winner and (speedup := winner.speedup)):
        return "its leader is not confirmed yet; resume the run on its GPU."
    if not _takes_weights(winner):
        return (
            f"its winner, attempt {winner.id}, would not follow the weights that you load. "
            "It needs the task's parameter names, and any packing done in prepare()."
        )
    if winner.verdict and winner.verdict.lacks == "forward":
        return f"its winner, attempt {winner.id}, has no forward kernel."
    if speedup < 1 and not allow_slower:
        return f"its best kernel is slower than PyTorch ({speedup:.3f}x); --allow-slower exports it."

    shapes = ranking.shapes_held(winner, filter(_takes_weights, part.ranking), part.task.timed_shapes)
    kernels = []
    for attempt in map(run.attempt, shapes):
        assert attempt.kernel and attempt.verdict
        own = tuple(shapes[attempt.id])
        kernels.append(Shipped(attempt, attempt.kernel, attempt.verdict, part.provenance(attempt), own))
    if damage := _damage(part.task, [shipped.kernel for shipped in kernels]):
        return f"the run's copy of it is damaged. {damage}"
    entry = Entry(part, part.task, part.facts, run.environment, tuple(kernels), _cubins(run, kernels))
    if read := sizes_read_by_the_model(part.task.source, part.task.main_shape.sizes):
        return f"its Model reads {read[0]} from the top of its file, and it was judged with another value there."
    return entry


def _damage(task: Task, kernels: Sequence[Kernel]) -> str | None:
    """No judge passes such a task or kernel, but a run file can hold anything."""
    try:
        parse_source(task.source, "Its task")
        for kernel in kernels:
            if kernel.files.keys() != FILES_OF_FORM[kernel.form]:
                return f"A {kernel.form} kernel has the files {sorted(kernel.files)}."
            parse_source(kernel.files.get(LAUNCHER_FILE, ""), LAUNCHER_FILE)
    except InputError as error:
        return str(error)
    return None


def _cubins(run: Run, kernels: Sequence[Shipped]) -> tuple[Cubins, ...]:
    if all(shipped.kernel.language != "tile" for shipped in kernels):
        return ()
    with Store(run_file(run.folder)) as store:
        return store.cubins(shipped.kernel for shipped in kernels)


def _takes_weights(attempt: Attempt) -> bool:
    assert attempt.verdict
    weights, renamed = attempt.verdict.weights, attempt.verdict.renamed
    return weights == "by_name" or (weights == "by_value" and 0 < len(renamed) == len(dict(renamed)))
