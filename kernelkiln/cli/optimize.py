"""Defines `kernelkiln optimize`, which searches for kernels for a whole model and judges the model with them."""

import inspect
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from kernelkiln.cli import run
from kernelkiln.cli.options import WorkloadArgument
from kernelkiln.cli.output import print_result
from kernelkiln.errors import InputError
from kernelkiln.runs.storage.store import open_run
from kernelkiln.runs.views.workload_report import workload_text

NOT_FOR_MODELS = ("context", "tasks", "seed", "dry_run", "protocol", "dtype", "scale", "backward")


def command(
    workload: WorkloadArgument,
    run_toml: Annotated[Path | None, Argument(metavar="[run.toml]", help="Budgets and models, as for run.")] = None,
    regions: Annotated[int | None, Option(metavar="N", help="The most regions to search. Default: 6.")] = None,
    **options: Any,
) -> None:
    """Profile a model, search for kernels for its regions, and judge the whole. Repeat the command to resume."""
    from kernelkiln.workloads.api import optimize_run
    from kernelkiln.workloads.session import WorkloadFile

    if (out := options["out"]) is None:
        raise InputError("Missing option --out: name the run's folder.")
    given, replies, max_minutes = WorkloadFile.read(workload), options["replies"] or [], options["max_minutes"]
    with run.showing_progress(out) as hooks:
        optimize_run(given, out, run.run_keys(options), regions, run_toml, replies, max_minutes, **hooks)
    run.print_closing_text(out)
    if (finished := open_run(out)).workload:
        print_result("\n" + workload_text(finished.workload, finished.model_verdict))


def _take_runs_options() -> None:
    """Gives the command the options of `run`, which typer reads from its signature and annotations."""
    own = list(inspect.signature(command).parameters.values())[:-1]
    shared = [found for found in inspect.signature(run.command).parameters.values() if found.name not in NOT_FOR_MODELS]
    command.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *shared)}


_take_runs_options()
