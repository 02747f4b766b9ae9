"""Implements `profile` and `optimize`."""

import contextlib
import inspect
import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from kernelkiln.errors import InputError, OutOfTime
from kernelkiln.evaluator.service.devices import choose_devices
from kernelkiln.pipeline.progress_log import ProgressCallback
from kernelkiln.pipeline.run_config import check_reply_source_is_named, choose_for_run
from kernelkiln.pipeline.run_toml import ChosenSettings
from kernelkiln.pipeline.start import Paths, advance, checked_options
from kernelkiln.records import ModelVerdict, Workload, WorkloadProfile
from kernelkiln.runs.run import Run
from kernelkiln.runs.storage.store import holds_a_run, open_run, write_run
from kernelkiln.tasks.task_writer import folder_contents, write_task
from kernelkiln.workloads.interfaces import Profiled
from kernelkiln.workloads.judging.model_judge import ModelJudge
from kernelkiln.workloads.judging.swap_offers import PACKAGE, export_offers
from kernelkiln.workloads.judging.variants import Variant, VariantSetup
from kernelkiln.workloads.profiling import profile_workload
from kernelkiln.workloads.session import LiveWorkload, UserWorkload, WorkerKinds, WorkloadFile, WorkloadSession

DEFAULT_REGIONS = 6
# A region that could save less than this share of the model's time is not worth a request.
MIN_SHARE = 0.01
# A region's task must be what the model runs, so these settings of a run have no meaning here.
NOT_FOR_MODELS = ("dtype", "scale", "backward", "protocol")
WORKERS = WorkerKinds()


def profile(
    workload: Any, run: Callable[..., object] | None = None, /, out: str | Path | None = None
) -> WorkloadProfile:
    """Finds where a model's time goes. Give a workload file, or a model and a function that runs it.

    With `out`, each region that could save time is written there as a task folder. A live model is left as it is.
    """
    given, folder = as_workload(workload, run), None if out is None else Path(out)
    if folder and folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists, and is left as it is. Name a new or an empty folder.")
    with WorkloadSession(given, choose_devices().devices[0], WORKERS) as session:
        found = profile_workload(session)
    for name, task in found.tasks.items():
        if folder and found.profile.region(name).saving_us:
            write_task(folder / name, folder_contents(task))
    return found.profile


def optimize(
    workload: Any,
    run: Callable[..., object] | None = None,
    /,
    out: str | Path | None = None,
    *,
    regions: int | None = None,
    run_toml: str | Path | None = None,
    replies: Paths = (),
    max_minutes: float | None = None,
    progress: ProgressCallback = lambda _: None,
    **settings: Any,
) -> Run:
    """Profiles a model, searches for kernels for its regions, and judges the whole. Call it again to resume.

    Give a workload file, or a model and a function that runs it. `settings` are those of `kernelkiln.run`.
    """
    if out is None:
        raise InputError("Give out, the folder in which the run is kept.")
    file = None if run_toml is None else Path(run_toml)
    optimize_run(as_workload(workload, run), Path(out), settings, regions, file, replies, max_minutes, progress)
    return open_run(out)


def as_workload(workload: Any, run: Callable[..., object] | None) -> UserWorkload:
    if isinstance(workload, str | Path):
        if run is not None:
            raise InputError("A workload file has its own run(model). Give the folder as out=.")
        return WorkloadFile.read(Path(workload))
    import torch

    if not isinstance(workload, torch.nn.Module) or not callable(run) or inspect.isclass(run):
        raise InputError("Give a workload file, or an nn.Module and a function that takes it and runs it.")
    return LiveWorkload(workload, run)


def optimize_run(
    workload: UserWorkload,
    folder: Path,
    options: Mapping[str, Any],
    regions: int | None = None,
    run_toml: Path | None = None,
    replies: Paths = (),
    max_minutes: float | None = None,
    progress: ProgressCallback = lambda _: None,
    **hooks: Any,
) -> None:
    """Works as `optimize` does. `hooks` are further arguments of `advance`."""
    options = checked_options(options, folder, bool(replies), max_minutes)
    deadline = time.monotonic() + 60 * max_minutes if max_minutes else math.inf
    earlier = open_run(folder) if holds_a_run(folder) else None
    chosen = choose_for_run(run_toml, options, earlier)
    _check_request(workload, folder, earlier, chosen, regions)
    if earlier and earlier.workload and regions not in (None, len(searched := earlier.workload.profile.searched)):
        progress(f"The run keeps the regions that it began with: {', '.join(searched)}.")
    device = choose_devices(chosen.devices).devices[0]
    with WorkloadSession(workload, device, WORKERS, deadline) as session:
        try:
            new = None if earlier else _new_search(session, regions or DEFAULT_REGIONS, progress)
        except OutOfTime:
            raise InputError("--max-minutes passed before the model was profiled, so no run was started.") from None
        minutes_left = max_minutes and max(deadline - time.monotonic(), 1e-3) / 60
        made = (new.profile, new.tasks) if new else None
        advance(run_toml or (), folder, options, (), replies, minutes_left, progress, regions=made, **hooks)
        try:
            _judge_whole(session, open_run(folder), chosen, progress)
        except OutOfTime:
            progress("--max-minutes passed before the whole model was judged. Repeat the command to do that.")


def _check_request(
    workload: UserWorkload, folder: Path, earlier: Run | None, chosen: ChosenSettings, regions: int | None
) -> None:
    """Refuses what is wrong with a command before the model is built."""
    check_reply_source_is_named(chosen.settings)
    unfit = [name for name in NOT_FOR_MODELS if getattr(chosen.settings, name) is not None]
    if unfit := unfit or (["tasks"] if chosen.tasks else []):
        raise InputError(f"optimize takes no {unfit[0]}: its tasks are the model's regions, as the model runs them.")
    if regions is not None and (type(regions) is not int or regions < 1):
        raise InputError("--regions must be a whole number, and at least 1.")
    if earlier and not earlier.workload:
        raise InputError(f"{folder} holds a run of tasks, not of a model. Use a new --out.")
    if earlier and earlier.workload and earlier.workload.profile.digest != workload.digest:
        raise InputError(
            f"{workload.name} is not the workload that this run began with ({earlier.workload.profile.name}, as it "
            "was then), so its regions may differ. Use a new --out."
        )


def _new_search(session: WorkloadSession, count: int, progress: ProgressCallback) -> Profiled:
    """Profiles the workload, and keeps the tasks of the regions that could save most."""
    progress(f"Profiling {session.workload.name}")
    found = profile_workload(session)
    for note in found.profile.notes:
        progress(note)
    least_us = MIN_SHARE * (found.profile.times.compiled_us if found.profile.times else found.profile.regions_us)
    worthwhile = [own.name for own in found.profile.regions if own.name in found.tasks and own.saving_us >= least_us]
    if not (searched := tuple(worthwhile[:count])):
        raise InputError(
            f"No region of {session.workload.name} could save {MIN_SHARE:.0%} of its compiled time, so there is "
            "nothing to search for. `kernelkiln profile` shows where the time goes."
        )
    if found.profile.times:  # the judge will need this, and by then the requests have been paid for
        with session.own_code() as (_, device), contextlib.closing(Variant(session, "eager")) as variant:
            variant.try_confined(device.name)
    progress(f"Searching for kernels for {', '.join(searched)}")
    tasks = {name: found.tasks[name] for name in searched}
    return Profiled(profile=found.profile.model_copy(update={"searched": searched}), tasks=tasks)


def _judge_whole(session: WorkloadSession, run: Run, chosen: ChosenSettings, progress: ProgressCallback) -> None:
    """Judges the model once the search has ended, unless its winners are those that were judged before."""
    is_waiting = any(attempt.status == "needs_reply" for attempt in run.attempts)
    if not (run.workload and run.environment and chosen.judges and chosen.confirm) or is_waiting or run.model_verdict:
        return
    with session.own_code() as (referee, device):
        if device.environment != run.environment:
            return
        offers, left_out = export_offers(run, session.shared / PACKAGE, progress)
        verdict = ModelVerdict(environment=run.environment, baselines_us={}, baseline="eager", swaps=tuple(left_out))
        if offers:
            package, entry_points = session.shared / PACKAGE / PACKAGE, run.workload.profile.entry_points
            setup = VariantSetup(device.name, entry_points, session.shared / "calls", package)
            verdict = ModelJudge(session, referee, setup, progress).verdict(run.environment, offers, left_out)
    with write_run(run.folder) as store:
        store.set_workload(Workload(profile=run.workload.profile, verdict=verdict))
