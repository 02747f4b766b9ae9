"""Chooses what to export: which tasks, and for each shape which kernel."""

from collections.abc import Sequence
from dataclasses import dataclass

from kernelkiln.errors import InputError
from kernelkiln.records import CUDA_FILE, LAUNCHER_FILE, Attempt, Cubins, Environment, Kernel, Task, TaskFacts, Verdict
from kernelkiln.runs import ranking
from kernelkiln.runs.run import Run, TaskRun
from kernelkiln.runs.storage.store import Store, run_file
from kernelkiln.tasks.exportability import reasons_not_to_export
from kernelkiln.tasks.model_sizes import fixed_sizes
from kernelkiln.tasks.source import parse_source

FILES_OF_FORM = {"native": {CUDA_FILE, LAUNCHER_FILE}, "module": {LAUNCHER_FILE}, "pybind": {CUDA_FILE}}


class CannotExport(Exception):
    """A task is left out of the export. The message continues a sentence that starts with the task's name."""


@dataclass(frozen=True)
class SelectedKernel:
    attempt: Attempt
    kernel: Kernel
    verdict: Verdict
    provenance: str
    shapes: tuple[str, ...]  # the timed shapes at which the export runs this kernel


@dataclass(frozen=True)
class Selection:
    """The kernels to export for one task of one run: the winner first, then any specialists."""

    task_run: TaskRun
    task: Task
    facts: TaskFacts
    environment: Environment
    kernels: tuple[SelectedKernel, ...]
    cubins: tuple[Cubins, ...]  # the Tile kernels' cubins, as they were judged

    @property
    def winner(self) -> SelectedKernel:
        return self.kernels[0]


def choose(
    runs: Sequence[Run], names: Sequence[str], allow_slower: bool
) -> tuple[dict[str, list[Selection]], dict[str, str]]:
    """Gives each task's selections, one for each run that has one, and the reason for each task that is left out."""
    selections: dict[str, list[Selection]] = {}
    skipped: dict[str, str] = {}
    for name in dict.fromkeys(names or [name for run in runs for name in run.tasks]):
        holders = [run for run in runs if name in run.tasks] or runs[:1]
        if len({_identity(run.task(name).task) for run in holders}) > 1:
            raise InputError(f"The runs hold different tasks under the name {name}. Export them apart.")
        for run in holders:
            try:
                found = _select(run, run.task(name), allow_slower)
                if name in selections and repr(fixed_sizes(found.task)) != repr(fixed_sizes(selections[name][0].task)):
                    raise CannotExport("its Model reads a size from the top of its file, and the runs differ in that.")
                selections.setdefault(name, []).append(found)
            except CannotExport as error:
                skipped[name if len(holders) == 1 else f"{name} of {run.folder}"] = str(error)
    return selections, skipped


def _identity(task: Task) -> str:
    """Gives what must be the same in every run, since an export has one reference for them all."""
    return repr((task.source, task.training, task.files, task.data))


def _select(run: Run, task_run: TaskRun, allow_slower: bool) -> Selection:
    if not (task_run.ranking and task_run.facts and run.environment) or task_run.error:
        raise CannotExport("no kernel has passed on a GPU.")
    winner = task_run.winner
    if not (winner and winner.speedup):
        raise CannotExport("its leader is not confirmed yet; resume the run on its GPU.")
    if not _takes_weights(winner):
        raise CannotExport(
            f"its winner, attempt {winner.id}, would not follow the weights that you load. "
            "It needs the task's parameter names, and any packing done in prepare()."
        )
    if winner.verdict and winner.verdict.lacks == "forward":
        raise CannotExport(f"its winner, attempt {winner.id}, has no forward kernel.")
    if (loss := ranking.loss_to_pytorch(winner)) and not allow_slower:
        raise CannotExport(f"its best kernel {loss}; --allow-slower exports it.")

    shapes = ranking.shipped_shapes(winner, filter(_takes_weights, task_run.ranking), task_run.task.timed_shapes)
    kernels = []
    for attempt in map(run.attempt, shapes):
        assert attempt.kernel and attempt.verdict
        timed = tuple(shapes[attempt.id])
        kernels.append(SelectedKernel(attempt, attempt.kernel, attempt.verdict, task_run.provenance(attempt), timed))
    _check_undamaged(task_run.task, [selected.kernel for selected in kernels])
    if reasons := reasons_not_to_export(task_run.task, task_run.facts):
        raise CannotExport(" Also, ".join(reasons))
    return Selection(task_run, task_run.task, task_run.facts, run.environment, tuple(kernels), _cubins(run, kernels))


def _check_undamaged(task: Task, kernels: Sequence[Kernel]) -> None:
    """Refuses a task or kernel that no judge would pass, since a run file can hold anything."""
    try:
        for path, text in {**task.files, "Its task": task.source}.items():
            parse_source(text, path)
        for kernel in kernels:
            if kernel.files.keys() != FILES_OF_FORM[kernel.form]:
                raise InputError(f"A {kernel.form} kernel has the files {sorted(kernel.files)}.")
            parse_source(kernel.files.get(LAUNCHER_FILE, ""), LAUNCHER_FILE)
    except InputError as error:
        raise CannotExport(f"the run's copy of it is damaged. {error}") from None


def _cubins(run: Run, kernels: Sequence[SelectedKernel]) -> tuple[Cubins, ...]:
    if all(selected.kernel.language != "tile" for selected in kernels):
        return ()
    with Store(run_file(run.folder)) as store:
        return store.cubins(selected.kernel for selected in kernels)


def _takes_weights(attempt: Attempt) -> bool:
    assert attempt.verdict
    weights, renamed = attempt.verdict.weights, attempt.verdict.renamed
    return weights == "by_name" or (weights == "by_value" and 0 < len(renamed) == len(dict(renamed)))
