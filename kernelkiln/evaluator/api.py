"""Judges kernels outside any run, for `eval` and `kernelkiln.evaluate`, by submitting jobs to a local pool."""

import collections
import functools
import itertools
import math
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import Any

from kernelkiln.errors import InputError, SetupError
from kernelkiln.evaluator.evaluator import Evaluator
from kernelkiln.evaluator.faults import Fault
from kernelkiln.evaluator.gpu.known_gpus import DEFAULT_GPU, known_gpu
from kernelkiln.evaluator.service import jobs
from kernelkiln.evaluator.service.devices import FIRST_VISIBLE_GPU
from kernelkiln.evaluator.service.local_pool import LocalPool
from kernelkiln.evaluator.tuning.standalone import not_passed, tune_kernel
from kernelkiln.records import DEFAULT_TIMEOUT, Cubins, Kernel, Score, Settings, Task, TaskFacts, Tolerance, Verdict
from kernelkiln.records.settings import MAX_TUNED_SETTINGS
from kernelkiln.records.tuned import TunedVerdict
from kernelkiln.tasks.finder import locate_task
from kernelkiln.tasks.kernel_reader import read_kernel
from kernelkiln.tasks.kernel_writer import check_kernel_folder, write_kernel
from kernelkiln.tasks.task_reader import read_task
from kernelkiln.tasks.text import validate

# Builds run this far ahead of the judge: enough to keep every core busy, and the first verdict still comes soon.
LOOK_AHEAD = 48

Outcomes = Generator[tuple[Verdict, Score | None], None, None]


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
    fixed_sizes: bool | None = None,
    tune: bool = False,
    max_settings: int | None = None,
    out: str | Path | None = None,
    overwrite: bool = False,
) -> Verdict:
    """Judges one kernel. `timeout` bounds its running, in seconds. `gpu` is what to build for if none is present.

    `scale` shrinks the task to that share of its memory. The other options replace the task's own settings.
    With `fixed_sizes=False`, a task without ranges gets those that a run would infer.
    With `tune`, the verdict is a `TunedVerdict`, and a tuned kernel that is faster is written to the folder `out`.
    """
    allowance = tuning_allowance(tune, max_settings, out, overwrite)
    if out is not None:
        check_kernel_folder(Path(out), overwrite)
    settings = task_settings(rtol, atol, tf32, dtype=dtype, scale=scale, backward=backward, fixed_sizes=fixed_sizes)
    ((verdict, _),) = judge_pairs([(task, kernel)], timeout, gpu, sanitize, settings, allowance=allowance)
    return verdict if out is None else keep_tuned(verdict, Path(out), overwrite)


def tuning_allowance(tune: bool, max_settings: int | None, out: str | Path | None, overwrite: bool) -> int:
    """Validates the options of tuning, and returns how many settings to time at each shape, or 0 for no tuning."""
    if type(tune) is not bool:
        raise InputError("tune is True or False. max_settings says how many settings to time.")
    if not tune and (out is not None or max_settings is not None):
        raise InputError(f"{'--max-settings' if out is None else '--out'} needs --tune.")
    if overwrite and out is None:
        raise InputError("--overwrite needs --out.")
    if max_settings is not None and not (type(max_settings) is int and 2 <= max_settings <= MAX_TUNED_SETTINGS):
        raise InputError(f"--max-settings must be a whole number from 2 to {MAX_TUNED_SETTINGS}.")
    return (max_settings or Settings().tune) if tune else 0


def keep_tuned(verdict: Verdict, folder: Path, overwrite: bool) -> Verdict:
    """Writes the tuned kernel if there is a faster one, and returns the verdict with its folder."""
    if not (isinstance(verdict, TunedVerdict) and verdict.tuned.kernel):
        return verdict
    write_kernel(folder, verdict.tuned.kernel, overwrite)
    return TunedVerdict.of(verdict, verdict.tuned.model_copy(update={"folder": folder}))


def task_settings(
    rtol: float | None = None, atol: float | None = None, tf32: bool | None = None, **others: object
) -> dict[str, object]:
    """Validates these options, and returns the fields of a task that they replace."""
    if atol is not None and rtol is None:
        raise InputError("--atol needs --rtol.")
    tolerance = None if rtol is None else validate(Tolerance, {"rtol": rtol, "atol": atol}, "options")
    given = {name: value for name, value in (("tolerance", tolerance), ("tf32", tf32)) if value is not None}
    return given | validate(Settings, others, "options").for_tasks


def judge_pairs(
    pairs: Sequence[tuple[str | Path | Task, str | Path | Kernel]],
    timeout: float,
    gpu: str | None,
    sanitize: bool = False,
    settings: Mapping[str, object] | None = None,
    cubins: Sequence[Cubins] = (),
    scores: bool = False,
    must_score: bool = True,
    allowance: int = 0,
) -> Outcomes:
    """Yields the pairs' verdicts in order. A path that leads nowhere is refused before any work starts.

    With `scores` and a GPU, each kernel is scored by KernelBench's rules too. A task that they cannot score, such as
    one in float64, is an error if `must_score`. The GPU is idle while the caller handles a verdict.
    With an `allowance` of settings, each kernel is tuned too, and each verdict is a `TunedVerdict`.
    """
    validate(Settings, {"timeout": timeout}, "options")
    tasks = [task if isinstance(task, Task) else locate_task(task) for task, _ in pairs]
    kernels = [kernel if isinstance(kernel, Kernel) else read_kernel(Path(kernel)) for _, kernel in pairs]
    inspected: dict[Path | int, jobs.JobResult] = {}
    infers_ranges = (settings or {}).get("fixed_sizes") is False

    def start(task: Path | Task, kernel: Kernel) -> jobs.Evaluate | jobs.JobResult:
        key = id(task) if isinstance(task, Task) else task  # a task holds dicts, so it cannot be a key
        if key not in inspected:
            try:
                prepare = jobs.Prepare(task=_read(task, settings), inspect_only=True, infers_ranges=infers_ranges)
                inspected[key] = _do(pool, prepare)
            except Fault as fault:
                inspected[key] = jobs.JobFailed.from_refusal(fault.verdict())
        if not isinstance(found := inspected[key], jobs.Prepared):
            return found
        own = tuple(stored for stored in cubins if stored.source == kernel.cuda_digest)
        job = jobs.Evaluate(task=found.task, facts=found.facts, kernel=kernel, timeout=timeout, cubins=own)
        pool.start_build(job)
        return job

    with LocalPool(FIRST_VISIBLE_GPU, known_gpu(gpu or DEFAULT_GPU), math.inf) as pool:
        upcoming = map(start, tasks, kernels)
        building = collections.deque(itertools.islice(upcoming, LOOK_AHEAD))
        while building:
            job = building.popleft()
            if not isinstance(job, jobs.Evaluate):
                yield (not_passed(_verdict(job)) if allowance else _verdict(job)), None
            else:
                is_scored = scores and (must_score or not job.task.why_not_for_kernelbench)
                verdict, score = _judge(pool, job, sanitize, is_scored)
                do = functools.partial(_do, pool)
                yield (tune_kernel(do, job, verdict, allowance, sanitize) if allowance else verdict), score
            building.extend(itertools.islice(upcoming, 1))


def read_and_inspect(
    evaluator: Evaluator, name: Path, settings: Mapping[str, object] | None = None, with_neighbours: bool = True
) -> tuple[Task, TaskFacts]:
    """Reads and inspects a task as a run would. Raises Fault for any fault in its text or in its running."""
    task = evaluator.with_inferred_ranges(evaluator.scale(_read(name, settings)))
    return task, evaluator.inspect(task, with_neighbours)


def _read(task: Path | Task, settings: Mapping[str, object] | None) -> Task:
    try:
        return (task if isinstance(task, Task) else read_task(task)).as_set(settings or {})
    except InputError as error:
        raise Fault("bad_task", str(error)) from None


def _judge(pool: LocalPool, job: jobs.Evaluate, sanitize: bool, scores: bool) -> tuple[Verdict, Score | None]:
    common: dict[str, Any] = {"task": job.task, "facts": job.facts, "kernel": job.kernel, "timeout": job.timeout}
    verdict = _verdict(_do(pool, job))
    if sanitize and verdict.results:
        verdict = _verdict(_do(pool, jobs.Sanitize(verdict=verdict, **common)))
    if not (scores and pool.environment):
        return verdict, None
    if why := job.task.why_not_for_kernelbench:
        raise InputError(f"{job.task.name}: {why}")
    scored = _do(pool, jobs.ScoreSample(**common))
    return verdict, scored.score if isinstance(scored, jobs.Scored) else None


def _do(pool: LocalPool, job: jobs.Job) -> jobs.JobResult:
    """Waits for a job. A bad task is a verdict here, and a failure of the machine ends the command."""
    result = pool.submit(job, wait_for_build=False).result()
    if isinstance(result, jobs.JobFailed) and not result.verdict:
        raise SetupError(result.reason)
    return result


def _verdict(result: jobs.JobResult) -> Verdict:
    if isinstance(result, jobs.Judged):
        return result.verdicts[0]
    assert isinstance(result, jobs.JobFailed) and result.verdict
    return result.verdict
