from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from kernelkiln.cli.options import BackwardOption, DTypeOption, ProtocolOption, ScaleOption
from kernelkiln.cli.output import say, tell
from kernelkiln.errors import InputError, SetupError
from kernelkiln.records import Settings
from kernelkiln.runs.kernelbench.figures import figures_of
from kernelkiln.runs.kernelbench.text import figures_text
from kernelkiln.runs.storage.reader import open_board
from kernelkiln.runs.views.run_summary import findings, next_steps

DEFAULTS = Settings()
INTERRUPTED, TERMINATED = 130, 143


def command(
    out: Annotated[Path | None, Option(metavar="DIR", help="The run's folder.")] = None,
    tasks: Annotated[
        list[str] | None,
        Argument(metavar="[TASK...|run.toml]", help="Names, files, folders or globs. None: the run's own."),
    ] = None,
    model: Annotated[str | None, Option(metavar="NAME", help="The model, or 'recorded' to play back replies.")] = None,
    base_url: Annotated[str | None, Option(metavar="URL", help="The endpoint. Default: OPENAI_BASE_URL.")] = None,
    model_command: Annotated[
        str | None,
        Option("--command", metavar="COMMAND", help="A model that reads the prompt on stdin and prints the reply."),
    ] = None,
    api: Annotated[str | None, Option(metavar="NAME", help="The endpoint's: chat (the default) or responses.")] = None,
    stream: Annotated[
        bool | None, Option("--stream/--no-stream", help="Receive replies as they are written (the default), or whole.")
    ] = None,
    attempts: Annotated[int | None, Option(metavar="N", help=f"Replies a task. Default: {DEFAULTS.attempts}.")] = None,
    seed: Annotated[list[Path] | None, Option(metavar="KERNEL", help="A kernel to start from and to beat.")] = None,
    batch: Annotated[bool, Option("--batch", help="Write requests.jsonl rather than call an endpoint.")] = False,
    replies: Annotated[list[Path] | None, Option(metavar="FILE", help="Import a batch's results.")] = None,
    max_minutes: Annotated[float | None, Option(metavar="M", help="Stop cleanly after this long.")] = None,
    width: Annotated[
        int | None, Option(metavar="N", help=f"Requests a task at once. Default: {DEFAULTS.width}.")
    ] = None,
    gpu: Annotated[str | None, Option(metavar="NAME", help="What to build for without a GPU. Default: H100.")] = None,
    timeout: Annotated[
        float | None, Option(metavar="S", help=f"Seconds that a kernel may run. Default: {DEFAULTS.timeout:g}.")
    ] = None,
    temperature: Annotated[float | None, Option(metavar="T", help="Sent only if set.")] = None,
    max_tokens: Annotated[int | None, Option(metavar="N", help="The longest reply. Sent only if set.")] = None,
    reasoning_effort: Annotated[str | None, Option(metavar="LEVEL", help="Sent only if set.")] = None,
    context_tokens: Annotated[
        int | None, Option(metavar="N", help="The model's context, which prompts are made to fit.")
    ] = None,
    language: Annotated[
        str | None,
        Option(metavar="NAME", help="What the model writes: cuda (the default), tile, load_inline or triton."),
    ] = None,
    protocol: ProtocolOption = None,
    until: Annotated[
        str | None, Option(metavar="STAGE", help="replied: only ask the model, and leave the GPU to its server.")
    ] = None,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Build and judge on this Ray cluster.")] = None,
    policy: Annotated[str | None, Option(metavar="NAME", help="tree (the default), chain or best-of-n.")] = None,
    patience: Annotated[
        int | None,
        Option(metavar="N", help=f"Stop a task after N replies without gain; 0 never. Default: {DEFAULTS.patience}."),
    ] = None,
    tune: Annotated[
        int | None, Option(metavar="N", help=f"Settings to time at each shape; 0 for none. Default: {DEFAULTS.tune}.")
    ] = None,
    hint: Annotated[list[str] | None, Option(metavar="TEXT", help="Advice to put in every prompt.")] = None,
    learn_from: Annotated[list[Path] | None, Option(metavar="RUN", help="Show its winners for similar tasks.")] = None,
    cold: Annotated[bool, Option("--cold", help="Show the model no seeds and no other task's winners.")] = False,
    devices: Annotated[str | None, Option(metavar="0,1", help="The GPUs to use. Default: every idle one.")] = None,
    confirm: Annotated[
        bool | None,
        Option("--confirm/--no-confirm", help="Confirm and sanitize leaders (the default), or leave that for later."),
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Show the first prompt and an estimate, and stop.")] = False,
    dtype: DTypeOption = None,
    scale: ScaleOption = None,
    backward: BackwardOption = None,
) -> None:
    """Generate, judge and refine kernels. Repeat the command to resume. Budgets and models go in a run.toml."""
    from kernelkiln.cli.progress import progress_display
    from kernelkiln.pipeline.dry_run import preview
    from kernelkiln.pipeline.run_config import read_request
    from kernelkiln.pipeline.signals import Terminated
    from kernelkiln.pipeline.start import advance

    options = {
        "model": model,
        "base_url": base_url,
        "command": model_command,
        "api": api,
        "stream": stream,
        "attempts": attempts,
        "batch": batch or None,
        "width": width,
        "gpu": gpu,
        "timeout": timeout,
        "temperature": temperature,
        "max_tokens": max_tokens,
        "reasoning_effort": reasoning_effort,
        "context_tokens": context_tokens,
        "language": language,
        "protocol": protocol,
        "until": until,
        "ray": ray,
        "policy": policy,
        "patience": patience,
        "tune": tune,
        "hints": hint or None,
        "learn_from": learn_from or None,
        "cold": cold or None,
        "devices": devices,
        "confirm": confirm,
        "dtype": dtype,
        "scale": scale,
        "backward": backward,
    }
    if dry_run:
        say(preview(read_request(tasks or [], seed or [], options, out)))
        return
    if out is None:
        raise InputError("Missing option --out: name the run's folder.")
    try:
        with progress_display() as display:
            advance(
                tasks or [], out, options, seed or [], replies or [], max_minutes, display.tell, watch=display.watch
            )
    except SetupError as error:
        raise SetupError(f"{error}\nThe run is whole: repeat the command to go on.") from None
    except (KeyboardInterrupt, Terminated) as stop:
        tell("Interrupted. The run is whole: repeat the command to go on.")
        raise Exit(TERMINATED if isinstance(stop, Terminated) else INTERRUPTED) from None
    result = open_board(out)
    has_samples = result.settings.protocol and result.entries
    if all(part.error for part in result.tasks.values()) and not has_samples:
        raise InputError("No task of this run can be used.")
    scores = ["", figures_text(figures, with_differences=False)] if (figures := figures_of(result)) else []
    say("\n".join([*findings(result), *scores, "", "Next:", *(f"- {step}" for step in next_steps(result))]))
