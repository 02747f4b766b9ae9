"""Judges kernels against tasks, outside any run."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from kernelkiln.errors import InputError
from kernelkiln.evaluator.evaluator import Evaluator
from kernelkiln.evaluator.faults import Fault
from kernelkiln.evaluator.gpu.known_gpus import DEFAULT_GPU, known_gpu
from kernelkiln.records import DEFAULT_TIMEOUT, Cubins, Kernel, Score, Settings, Task, TaskFacts, Tolerance, Verdict
from kernelkiln.tasks.finder import locate_task
from kernelkiln.tasks.kernel_reader import read_kernel
from kernelkiln.tasks.task_reader import read_task
from kernelkiln.tasks.text import validate

# Builds run this far ahead of the judge: enough to keep every core busy, and the first verdict still comes soon.
LOOK_AHEAD = 48


def evaluate(
    task: str | Path,
    kernel: str | Path,
    *,
    timeout: float = DEFAULT_TIMEOUT,
    gpu: str | None = None,
    sanitize: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    tf32: bool | None = None,
    dtype: str | None = None,
    scale: float | None = None,
    backward: bool | None = None,
) -> Verdict:
    """`timeout` bounds the kernel's running, in seconds. `gpu` is the target where none is present.

    `scale` shrinks the task to that share of its memory. The other options replace its own settings.
    """
    settings = task_settings(rtol, atol, tf32, dtype, scale, backward)
    ((verdict, _),) = judge_pairs([(task, kernel)], timeout, gpu, sanitize, settings)
    return verdict


def task_settings(
    rtol: float | None = None,
    atol: float | None = None,
    tf32: bool | None = None,
    dtype: str | None = None,
    scale: float | None = None,
    backward: bool | None = None,
) -> dict[str, object]:
    """The fields of a task that these options replace."""
    if atol is not None and rtol is None:
        raise InputError("--atol needs --rtol.")
    tolerance = None if rtol is None else validate(Tolerance, {"rtol": rtol, "atol": atol}, "options")
    given = {name: value for name, value in (("tolerance", tolerance), ("tf32", tf32)) if value is not None}
    return given | validate(Settings, {"dtype": dtype, "scale": scale, "backward": backward}, "options").for_tasks


def judge_pairs(
    pairs: Sequence[tuple[str | Path | Task, str | Path | Kernel]],
    timeout: float,
    gpu: str | None,
    sanitize: bool = False,
    settings: Mapping[str, object] | None = None,
    cubins: Sequence[Cubins] = (),
    scores: bool = False,
) -> Iterator[tuple[Verdict, Score | None]]:
    """In order. A path that leads nowhere is refused before any work starts.

    With `scores` and a GPU, each kernel is scored by KernelBench's rules too.
    """
    validate(Settings, {"timeout": timeout}, "options")
    located = [
        (
            task if isinstance(task, Task) else locate_task(task),
            kernel if isinstance(kernel, Kernel) else read_kernel(Path(kernel)),
        )
        for task, kernel in pairs
    ]
    with Evaluator(known_gpu(gpu or DEFAULT_GPU)) as evaluator:
        evaluator.builds.shelf.put(cubins)
        inspected: dict[Path | int, tuple[Task, TaskFacts] | Fault] = {}
        started = 0
        for place, (task, kernel) in enumerate(located):
            for later_task, later_kernel in located[started : (started := place + LOOK_AHEAD)]:
                if (key := _key(later_task)) not in inspected:
                    try:
                        inspected[key] = read_and_inspect(evaluator, later_task, settings)
                    except Fault as fault:
                        inspected[key] = fault
                if not isinstance(found := inspected[key], Fault):
                    evaluator.start_build(*found, later_kernel, timeout)
            if isinstance(found := inspected[_key(task)], Fault):
                yield found.verdict(), None
                continue
            judge = functools.partial(evaluator.evaluate, *found, kernel, timeout)
            verdict = evaluator.without_false_blame(judge)
            if sanitize and verdict.results:
                verdict = evaluator.sanitize(*found, kernel, verdict, timeout)
            yield verdict, _score(evaluator, *found, kernel, timeout) if scores and evaluator.environment else None


def _score(evaluator: Evaluator, task: Task, facts: TaskFacts, kernel: Kernel, timeout: float) -> Score:
    if why := task.why_not_for_kernelbench:
        raise InputError(f"{task.name}: {why}")
    score = functools.partial(evaluator.score, task, facts, kernel, timeout)
    return evaluator.without_false_blame(score)


def _key(task: Path | Task) -> Path | int:
    """A task holds dicts, so it cannot be a key itself."""
    return id(task) if isinstance(task, Task) else task


def read_and_inspect(
    evaluator: Evaluator,
    name: str | Path | Task,
    settings: Mapping[str, object] | None = None,
    with_neighbours: bool = True,
) -> tuple[Task, TaskFacts]:
    """Raises Fault for any fault of the task, in its text or in its running."""
    try:
        task = (name if isinstance(name, Task) else read_task(name)).as_set(settings or {})
    except InputError as error:
        raise Fault("bad_task", str(error)) from None
    task = evaluator.scale(task)
    return task, evaluator.inspect(task, with_neighbours)
