"""Starts or resumes a run."""

import contextlib
import math
import time
from collections.abc import Sequence
from pathlib import Path

from kernelkiln.errors import InputError, OutOfTime
from kernelkiln.evaluator import Evaluator
from kernelkiln.evaluator.gpus import DEFAULT_GPU, known_gpu
from kernelkiln.pipeline.batch import import_results, read_results, write_requests
from kernelkiln.pipeline.courier import Courier
from kernelkiln.pipeline.loop import Loop, Progress
from kernelkiln.pipeline.request import Request, read_request
from kernelkiln.records import Task
from kernelkiln.runs.run import Run
from kernelkiln.runs.store import RUN_FILE, Store, open_run, write_run

Paths = str | Path | Sequence[str | Path]


def run(
    tasks: Paths,
    out: str | Path,
    *,
    model: str | None = None,
    base_url: str | None = None,
    attempts: int | None = None,
    seeds: Paths = (),
    batch: bool = False,
    replies: Paths = (),
    max_minutes: float | None = None,
    width: int | None = None,
    gpu: str | None = None,
    timeout: float | None = None,
    temperature: float | None = None,
    max_tokens: int | None = None,
    reasoning_effort: str | None = None,
    dtype: str | None = None,
    scale: float | None = None,
    progress: Progress = lambda _: None,
) -> Run:
    """Does all that this machine can for the run in the folder `out`, and returns it as it then stands.

    An option left unset keeps the run's own value, and no tasks means all of the run's.
    """
    if max_minutes is not None and not max_minutes > 0:
        raise InputError("--max-minutes must be above 0.")
    deadline = time.monotonic() + 60 * (max_minutes or math.inf)
    folder = Path(out)
    earlier = open_run(folder) if (folder / RUN_FILE).is_file() and (folder / RUN_FILE).stat().st_size else None
    results = [(Path(path), read_results(Path(path))) for path in _listed(replies)]
    if results and not earlier:
        raise InputError(f"There is no run at {folder} to import replies into.")
    options = {
        "model": model,
        "base_url": base_url,
        "attempts": attempts,
        "batch": True if batch or results else None,
        "width": width,
        "gpu": gpu,
        "timeout": timeout,
        "temperature": temperature,
        "max_tokens": max_tokens,
        "reasoning_effort": reasoning_effort,
        "dtype": dtype,
        "scale": scale,
    }
    request = read_request(_listed(tasks), _listed(seeds), options, earlier)
    target = known_gpu(request.settings.gpu or DEFAULT_GPU)
    if earlier and earlier.environment:
        target = earlier.environment.gpu  # which its prompts describe

    with write_run(folder) as store:
        for path, found in results:
            for note in import_results(store, found, path):
                progress(note)
        _store_request(store, request)
        for name, why in request.unreadable.items():
            progress(f"{name}: bad_task: {why}")
        courier = Courier(store, request.settings, request.base_url)
        try:
            with Evaluator(target, deadline) as evaluator, contextlib.closing(courier):
                Loop(store, evaluator, courier, progress).work(request.tasks, deadline)
        except OutOfTime:
            progress(f"Stopped at the limit of {max_minutes:g} minutes. Repeat the command to go on.")
        finally:
            write_requests(store)
        if courier.failure:
            raise courier.failure
        return store.read()


def _listed(paths: Paths) -> Sequence[str | Path]:
    return [paths] if isinstance(paths, str | Path) else paths


def _store_request(store: Store, request: Request) -> None:
    with store.transaction():
        store.set_settings(request.settings)
        stored = store.task_names
        for name, why in request.unreadable.items():
            # What a run has done for a task stays, whatever has become of its file.
            part = store.read_task(name) if name in stored else None
            if part is None or part.error:
                store.put_task(part.task if part else Task(name=name, source=""), error=why)
        for name, task in request.tasks.items():
            part = store.read_task(name) if name in stored else None
            # A task that failed gets another try, since what it lacked may have been installed since.
            if part is None or part.task.as_requested != task or part.error:
                store.put_task(task)
            earlier = part.attempts if part else ()
            known = {attempt.kernel.digest for attempt in earlier if attempt.origin == "seed" and attempt.kernel}
            for seed in request.seeds[name]:
                if seed.kernel.digest not in known:
                    known.add(seed.kernel.digest)
                    store.add_attempt(name, "seed", idea=seed.name, kernel=seed.kernel)
