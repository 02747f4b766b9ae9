from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from kernelkiln.cli.options import BackwardOption, DTypeOption, ScaleOption
from kernelkiln.cli.output import say, say_json
from kernelkiln.errors import InputError
from kernelkiln.records import DEFAULT_TIMEOUT, Kernel, Task
from kernelkiln.runs.reader import Reader
from kernelkiln.runs.report import verdict_data
from kernelkiln.runs.store import RUN_FILE
from kernelkiln.runs.terminal import verdict_text
from kernelkiln.tasks.formats.folder import TASK_FILE
from kernelkiln.tasks.kernel_reader import read_pairs

KERNEL_REFUSED = 1


def command(
    task: Annotated[str | None, Argument(metavar="TASK", help="A built-in name, a file or a folder; or a run.")] = None,
    kernel: Annotated[
        str | None, Argument(metavar="KERNEL", help="A folder, a .py or .cu file; or an attempt's number.")
    ] = None,
    pairs_file: Annotated[Path | None, Option("--list", metavar="PAIRS.tsv", help="TASK<tab>KERNEL lines.")] = None,
    timeout: Annotated[float, Option(metavar="S", help="Seconds that a kernel may run.")] = DEFAULT_TIMEOUT,
    gpu: Annotated[str | None, Option(metavar="NAME", help="What to build for without a GPU. Default: H100.")] = None,
    sanitize: Annotated[bool, Option("--sanitize", help="Also run compute-sanitizer, as for a winner.")] = False,
    rtol: Annotated[float | None, Option(metavar="R", help="A tolerance in place of the derived one.")] = None,
    atol: Annotated[float | None, Option(metavar="A", help="With --rtol. Default: R times the output's scale.")] = None,
    tf32: Annotated[bool | None, Option("--tf32/--no-tf32", help="Allow TF32. Default: the task's setting.")] = None,
    dtype: DTypeOption = None,
    scale: ScaleOption = None,
    backward: BackwardOption = None,
    as_json: Annotated[bool, Option("--json", help="One line of JSON a kernel.")] = False,
) -> None:
    """Judge a kernel against a task, with no model. Given a run and a number, judge that attempt again."""
    from kernelkiln.evaluator.pairs import evaluate_pairs, task_settings

    if pairs_file and not task:
        pairs = read_pairs(pairs_file)
    elif task and kernel and not pairs_file:
        pairs = [(Path(task), Path(kernel))]
    else:
        raise InputError("Give either TASK and KERNEL, or --list PAIRS.tsv.")

    refusals = set()
    stored = _stored_attempt(Path(task), kernel) if task and kernel else None
    verdicts = evaluate_pairs(
        [stored] if stored else pairs, timeout, gpu, sanitize, task_settings(rtol, atol, tf32, dtype, scale, backward)
    )
    for (task_path, kernel_path), verdict in zip(pairs, verdicts, strict=True):
        if as_json:
            say_json({"task": str(task_path), "kernel": str(kernel_path), **verdict_data(verdict)})
        else:
            say((f"{task_path}, {kernel_path}\n" if pairs_file else "") + verdict_text(verdict))
        if verdict.refused:
            refusals.add(verdict.status)
    if refusals:
        raise Exit(InputError.exit_status if refusals == {"bad_task"} else KERNEL_REFUSED)


def _stored_attempt(path: Path, number: str) -> tuple[Task, Kernel] | None:
    """A task's folder may hold a run too, and a kernel's folder may have a number for its name."""
    is_run_file = path.suffix == Path(RUN_FILE).suffix
    is_task_and_kernel = (path / TASK_FILE).is_file() and Path(number).exists()
    if not (number.isdecimal() and (is_run_file or (path / RUN_FILE).is_file())) or is_task_and_kernel:
        return None
    with Reader(path) as reader:
        task, attempt = reader.task(reader.task_of(number)), reader.attempt(int(number))
    if not attempt.kernel:
        raise InputError(f"Attempt {number} of {path} has no code to judge: its status is {attempt.status}.")
    return task.as_requested, attempt.kernel
