"""Defines `kernelkiln run`, which starts or resumes a search for kernels."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Exit, Option

from kernelkiln.cli.options import (
    BackwardOption,
    BaseUrlOption,
    DTypeOption,
    FixedSizesOption,
    GpuOption,
    ProtocolOption,
    ScaleOption,
)
from kernelkiln.cli.output import print_result, tell
from kernelkiln.errors import InputError, SetupError
from kernelkiln.records import Settings
from kernelkiln.runs.storage.reader import open_leaderboard
from kernelkiln.runs.storage.store import holds_a_run
from kernelkiln.runs.views.run_summary import closing_text

DEFAULTS = Settings()
INTERRUPTED, TERMINATED = 130, 143
# Every other parameter of `command` is passed on as the run.toml key of the same name.
NOT_RUN_KEYS = ("out", "tasks", "seed", "replies", "max_minutes", "dry_run")
HOW_TO_RESUME = "The run is saved: repeat the command to resume it."


def command(
    context: Context,
    out: Annotated[Path | None, Option(metavar="DIR", help="The folder in which the run is kept.")] = None,
    tasks: Annotated[
        list[str] | None,
        Argument(metavar="[TASK...|run.toml]", help="Built-in tasks, files, folders or globs. Give none to resume."),
    ] = None,
    model: Annotated[str | None, Option(metavar="NAME", help="The model, or 'recorded' to play back replies.")] = None,
    base_url: BaseUrlOption = None,
    command: Annotated[
        str | None, Option(metavar="PROGRAM", help="Use a program as the model: prompt on stdin, reply on stdout.")
    ] = None,
    api: Annotated[str | None, Option(metavar="NAME", help="The endpoint's API: chat (default) or responses.")] = None,
    stream: Annotated[bool | None, Option(help="Stream the model's replies (default), or receive them whole.")] = None,
    attempts: Annotated[
        int | None, Option(metavar="N", help=f"Replies to request for each task. Default: {DEFAULTS.attempts}.")
    ] = None,
    seed: Annotated[list[Path] | None, Option(metavar="KERNEL", help="A kernel to start from and to beat.")] = None,
    batch: Annotated[bool | None, Option("--batch", help="Write requests.jsonl rather than call an endpoint.")] = None,
    replies: Annotated[list[Path] | None, Option(metavar="FILE", help="Import the results of a --batch.")] = None,
    max_minutes: Annotated[float | None, Option(metavar="M", help="Stop cleanly after this many minutes.")] = None,
    width: Annotated[
        int | None, Option(metavar="N", help=f"Concurrent requests for each task. Default: {DEFAULTS.width}.")
    ] = None,
    gpu: GpuOption = None,
    timeout: Annotated[
        float | None, Option(metavar="S", help=f"Seconds that a kernel may run. Default: {DEFAULTS.timeout:g}.")
    ] = None,
    temperature: Annotated[float | None, Option(metavar="T", help="Sampling temperature; sent only if set.")] = None,
    max_tokens: Annotated[int | None, Option(metavar="N", help="Most tokens in a reply; sent only if set.")] = None,
    reasoning_effort: Annotated[
        str | None, Option(metavar="LEVEL", help="How hard the model reasons, such as high; sent only if set.")
    ] = None,
    context_tokens: Annotated[int | None, Option(metavar="N", help="Fit prompts to a context of this size.")] = None,
    language: Annotated[
        str | None, Option(metavar="NAME", help="What the model writes: cuda (default), tile, load_inline or triton.")
    ] = None,
    protocol: ProtocolOption = None,
    until: Annotated[
        str | None, Option(metavar="STAGE", help="With 'replied', collect replies without judging them or using a GPU.")
    ] = None,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Build and judge on this Ray cluster.")] = None,
    prefer: Annotated[
        str | None, Option(metavar="WHAT", help="Rank by speed (default), or by peak memory and then by speed.")
    ] = None,
    policy: Annotated[str | None, Option(metavar="NAME", help="Search by tree (default), chain or best-of-n.")] = None,
    patience: Annotated[
        int | None,
        Option(metavar="N", help=f"Stop a task after N replies without gain; 0 never. Default: {DEFAULTS.patience}."),
    ] = None,
    tune: Annotated[
        int | None, Option(metavar="N", help=f"Tuning settings to time per shape, or 0. Default: {DEFAULTS.tune}.")
    ] = None,
    hints: Annotated[list[str] | None, Option("--hint", metavar="TEXT", help="Advice to put in every prompt.")] = None,
    learn_from: Annotated[
        list[Path] | None, Option(metavar="RUN", help="Show the model that run's winners for similar tasks.")
    ] = None,
    cold: Annotated[bool | None, Option("--cold", help="Show the model no seeds and no other task's winners.")] = None,
    devices: Annotated[str | None, Option(metavar="0,1", help="The GPUs to use. Default: every idle one.")] = None,
    confirm: Annotated[
        bool | None, Option(help="Re-time and sanitize the best kernels now (default), or in a later command.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Show the first prompt and a cost estimate, and stop.")] = False,
    dtype: DTypeOption = None,
    scale: ScaleOption = None,
    backward: BackwardOption = None,
    fixed_sizes: FixedSizesOption = None,
) -> None:
    """Generate, judge and refine kernels. Repeat the command to resume. Budgets and models go in a run.toml."""
    from kernelkiln.pipeline.dry_run import preview
    from kernelkiln.pipeline.run_config import read_run_config
    from kernelkiln.pipeline.start import advance

    options, tasks, seeds = run_keys(context.params), tasks or [], seed or []
    if dry_run:
        print_result(preview(read_run_config(tasks, seeds, options, out)))
        return
    if out is None:
        raise InputError("Missing option --out: name the run's folder.")
    with showing_progress(out) as hooks:
        advance(tasks, out, options, seeds, replies or [], max_minutes, **hooks)
    print_closing_text(out)


def run_keys(parameters: Mapping[str, Any]) -> dict[str, Any]:
    options = {key: value for key, value in parameters.items() if key not in NOT_RUN_KEYS}
    return options | {key: options[key] or None for key in ("hints", "learn_from")}  # [] would override a run.toml's


@contextlib.contextmanager
def showing_progress(out: Path) -> Iterator[dict[str, Any]]:
    """Gives the arguments of `advance` that show its progress, and says how to resume if it is cut short."""
    from kernelkiln.cli.progress import progress_display
    from kernelkiln.pipeline.signals import Terminated

    def how_to_resume() -> str:
        return HOW_TO_RESUME if holds_a_run(out) else "No run was started."

    try:
        with progress_display() as display:
            # The closing text counts the kernels that only wait for a GPU.
            yield {"progress": display.tell, "watch": display.watch, "logs_waiting": False}
    except SetupError as error:
        raise SetupError(f"{error}\n{how_to_resume()}") from None
    except (KeyboardInterrupt, Terminated) as stop:
        tell(f"Interrupted. {how_to_resume()}")
        raise Exit(TERMINATED if isinstance(stop, Terminated) else INTERRUPTED) from None


def print_closing_text(out: Path) -> None:
    from kernelkiln.evaluator.gpu.known_gpus import DEFAULT_GPU, known_gpu

    run = open_leaderboard(out)
    has_samples = run.settings.protocol and run.entries
    if all(task.error for task in run.tasks.values()) and not has_samples:
        raise InputError("No task of this run can be used.")
    target = run.environment.gpu if run.environment else known_gpu(run.settings.gpu or DEFAULT_GPU)
    print_result(closing_text(run, target))
