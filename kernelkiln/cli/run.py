from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from kernelkiln.cli.options import DTypeOption, ScaleOption
from kernelkiln.cli.output import say, tell
from kernelkiln.errors import InputError, SetupError
from kernelkiln.records import Settings
from kernelkiln.runs.summary import findings, next_steps

DEFAULTS = Settings()
INTERRUPTED = 130


def command(
    out: Annotated[Path, Option(metavar="DIR", help="The run's folder.")],
    tasks: Annotated[
        list[str] | None, Argument(metavar="[TASK...|run.toml]", help="Names, files or folders. None: the run's own.")
    ] = None,
    model: Annotated[str | None, Option(metavar="NAME", help="The model, or 'recorded' to play back replies.")] = None,
    base_url: Annotated[str | None, Option(metavar="URL", help="The endpoint. Default: OPENAI_BASE_URL.")] = None,
    attempts: Annotated[int | None, Option(metavar="N", help=f"Replies a task. Default: {DEFAULTS.attempts}.")] = None,
    seed: Annotated[list[Path] | None, Option(metavar="KERNEL", help="A kernel to start from and to beat.")] = None,
    batch: Annotated[bool, Option("--batch", help="Write requests.jsonl rather than call an endpoint.")] = False,
    replies: Annotated[list[Path] | None, Option(metavar="FILE", help="Import a batch's results.")] = None,
    max_minutes: Annotated[float | None, Option(metavar="M", help="Stop cleanly after this long.")] = None,
    width: Annotated[
        int | None, Option(metavar="N", help=f"Requests a task in each round. Default: {DEFAULTS.width}.")
    ] = None,
    gpu: Annotated[str | None, Option(metavar="NAME", help="What to build for without a GPU. Default: H100.")] = None,
    timeout: Annotated[
        float | None, Option(metavar="S", help=f"Seconds that a kernel may run. Default: {DEFAULTS.timeout:g}.")
    ] = None,
    temperature: Annotated[float | None, Option(metavar="T", help="Sent only if set.")] = None,
    max_tokens: Annotated[int | None, Option(metavar="N", help="The longest reply. Sent only if set.")] = None,
    reasoning_effort: Annotated[str | None, Option(metavar="LEVEL", help="Sent only if set.")] = None,
    dtype: DTypeOption = None,
    scale: ScaleOption = None,
) -> None:
    """Generate, judge and refine kernels. Repeat the command to resume."""
    from kernelkiln.pipeline.start import run

    try:
        result = run(
            tasks or [],
            out,
            model=model,
            base_url=base_url,
            attempts=attempts,
            seeds=seed or [],
            batch=batch,
            replies=replies or [],
            max_minutes=max_minutes,
            width=width,
            gpu=gpu,
            timeout=timeout,
            temperature=temperature,
            max_tokens=max_tokens,
            reasoning_effort=reasoning_effort,
            dtype=dtype,
            scale=scale,
            progress=tell,
        )
    except SetupError as error:
        raise SetupError(f"{error}\nThe run is whole: repeat the command to go on.") from None
    except KeyboardInterrupt:
        tell("Interrupted. The run is whole: repeat the command to go on.")
        raise Exit(INTERRUPTED) from None
    if all(part.error for part in result.tasks.values()):
        raise InputError("No task of this run can be used.")
    say("\n".join([*findings(result), "", "Next:", *(f"- {step}" for step in next_steps(result))]))
