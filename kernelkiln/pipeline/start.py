"""Starts or resumes a run."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from kernelkiln.errors import InputError, KilnError, OutOfTime
from kernelkiln.evaluator.service import Pool
from kernelkiln.evaluator.service.cluster.address import check_reachable
from kernelkiln.evaluator.service.devices import WITHOUT_GPU, choose_devices
from kernelkiln.evaluator.service.local_pool import LocalPool
from kernelkiln.pipeline.budget import Clock
from kernelkiln.pipeline.llm.batch import import_results, read_results, write_requests
from kernelkiln.pipeline.loop import RunLoop
from kernelkiln.pipeline.progress_log import ProgressCallback, ProgressLog
from kernelkiln.pipeline.run_config import RunConfig, check_reply_source, read_run_config
from kernelkiln.pipeline.run_toml import describe_changes
from kernelkiln.pipeline.status import OnStatus
from kernelkiln.prompts.render import matches_task
from kernelkiln.records import Task, Workload, WorkloadProfile
from kernelkiln.runs.run import Run
from kernelkiln.runs.storage.store import Store, holds_a_run, open_run, write_run

Paths = str | Path | Sequence[str | Path]
OpenPool = Callable[..., contextlib.AbstractContextManager[Pool]]
"""Opens a pool, given the arguments of `LocalPool`."""


def run(
    tasks: Paths,
    out: str | Path,
    *,
    model: str | None = None,
    base_url: str | None = None,
    command: str | Sequence[str | Path] | None = None,
    attempts: int | None = None,
    seeds: Paths = (),
    batch: bool = False,
    replies: Paths = (),
    max_minutes: float | None = None,
    progress: ProgressCallback = lambda _: None,
    **settings: Any,
) -> Run:
    """Does all that this machine can for the run in the folder `out`, and returns it as it then stands.

    `settings` are any other keys of a run.toml, such as `width`, `gpu`, `temperature` or `dtype`. One that is left
    unset keeps the run's own value, and no tasks means all of the run's.
    """
    options = {"model": model, "base_url": base_url, "command": command, "attempts": attempts, "batch": batch or None}
    advance(tasks, Path(out), options | settings, seeds, replies, max_minutes, progress)
    return open_run(out)


def advance(
    tasks: Paths,
    folder: Path,
    options: Mapping[str, Any],
    seeds: Paths = (),
    replies: Paths = (),
    max_minutes: float | None = None,
    progress: ProgressCallback = lambda _: None,
    open_pool: OpenPool | None = None,
    watch: OnStatus | None = None,
    logs_waiting: bool = True,
    regions: tuple[WorkloadProfile, Mapping[str, Task]] | None = None,
) -> None:
    """Works as `run` does, without reading the whole run back at the end. `regions` start the run of a model."""
    began, log = time.monotonic(), ProgressLog(progress, logs_waiting)
    files = [Path(path) for path in _listed(replies)]
    options = checked_options(options, folder, bool(files), max_minutes)
    config = read_run_config(_listed(tasks), _listed(seeds), options, folder, regions[1] if regions else None)
    check_reply_source(config)
    chosen = config.chosen
    results = [(path, read_results(path, chosen.routes.secrets)) for path in files]
    devices = choose_devices(chosen.devices) if chosen.judges and not chosen.ray else WITHOUT_GPU
    open_pool = open_pool or (_cluster_at(chosen.ray) if chosen.judges and chosen.ray else LocalPool)

    with write_run(folder) as store:
        too_long: set[int] = set()
        with store.transaction():
            _store_config(store, config, log)
            if regions:
                store.set_workload(Workload(profile=regions[0]))
            _price_earlier_replies(store, config)
            for path, found in results:
                too_long |= (imported := import_results(store, found, path, chosen.routes.secrets)).too_long
                log.add(*imported.notes)
        config, results = dataclasses.replace(config, earlier=None), []  # both can be large
        log.publish()
        clock = Clock(began, max_minutes, config.settings.budget.hours, store.seconds)
        try:
            clock.check()
            with open_pool(devices, config.target, clock.deadline, store.environment) as pool:
                RunLoop(store, pool, chosen, clock, log, watch).work(config.tasks, too_long)
        except OutOfTime:
            with store.transaction():
                clock.save(store)
                stop = clock.why_stopped
                for name in config.tasks:
                    store.set_stopped(name, stop.text if stop else None, out_of_budget=bool(stop))
            progress(clock.stop_message)
        except BaseException:
            with contextlib.suppress(KilnError):  # the first failure says more
                write_requests(store, chosen.routes)
            raise
        write_requests(store, chosen.routes)


def checked_options(
    options: Mapping[str, Any], folder: Path, has_replies: bool, max_minutes: float | None
) -> dict[str, Any]:
    """Refuses a wrong time limit, and replies with no run to take them. Importing replies implies a batch run."""
    if max_minutes is not None and not max_minutes > 0:
        raise InputError("--max-minutes must be above 0.")
    if has_replies and not holds_a_run(folder):
        raise InputError(f"There is no run at {folder} to import replies into.")
    return {**options, **({"batch": True} if has_replies else {})}


def _cluster_at(address: str) -> OpenPool:
    check_reachable(address)
    from kernelkiln.evaluator.service.cluster.pool import RayPool

    return lambda _, *rest: RayPool(address, *rest)


def _listed(paths: Paths) -> Sequence[str | Path]:
    return [paths] if isinstance(paths, str | Path) else paths


def _price_earlier_replies(store: Store, config: RunConfig) -> None:
    if not (earlier := config.earlier):
        return
    prices = {model.name: model.prices for model in config.settings.resolved_models}
    for attempt in earlier.attempts:
        own = prices.get(attempt.model or (attempt.reply.model if attempt.reply else None))
        cost = own.of_reply(attempt.reply) if own and attempt.reply and attempt.reply.cost is None else None
        if cost is not None and (reply := store.attempt(attempt.id).reply):
            store.update_attempt(attempt.id, reply=reply.model_copy(update={"cost": cost}))


def _store_config(store: Store, config: RunConfig, log: ProgressLog) -> None:
    if config.earlier and (changed := describe_changes(config.earlier.settings, config.settings)):
        log.add(f"Settings changed: {', '.join(changed)}.")
    store.set_settings(config.settings)
    for example in config.examples:
        store.add_example(example)
    stored = set(store.task_names)
    for name, why in config.unreadable.items():
        log.add(f"{name}: bad_task: {why}")
        # A task's stored work stays, even if its file can no longer be read.
        stored_task = store.read_task(name) if name in stored else None
        if stored_task is None or stored_task.error:
            store.put_task(stored_task.task if stored_task else Task(name=name, source=""), error=why)
    for name, task in config.tasks.items():
        stored_task = store.read_task(name) if name in stored else None
        # A task that failed gets another try, since what it lacked may have been installed since.
        if stored_task is None or stored_task.task.as_requested != task or stored_task.error:
            store.put_task(task)
        store.set_stopped(name, None)
        earlier = stored_task.attempts if stored_task else ()
        known = {attempt.kernel.digest for attempt in earlier if attempt.origin == "seed" and attempt.kernel}
        for seed in config.seeds[name]:
            if seed.kernel.digest not in known:
                known.add(seed.kernel.digest)
                store.add_attempt(name, "seed", idea=seed.name, kernel=seed.kernel)
    for name, problem in config.problems.items():
        store.set_problem(name, problem)
    for pattern in config.settings.hints:
        if not any(matches_task(name, pattern) for name in store.task_names):
            log.add(f"The hint for {pattern} matches no task.")
