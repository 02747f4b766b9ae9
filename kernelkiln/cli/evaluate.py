"""The `eval` command: judges a kernel, a list of kernels, a run's winners, or a folder of KernelBench's samples."""

import contextlib
import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

from typer import Argument, Exit, Option

from kernelkiln.cli.eval_samples import evaluate_samples, summary_of, task_error
from kernelkiln.cli.options import BackwardOption, DTypeOption, FixedSizesOption, GpuOption, ProtocolOption, ScaleOption
from kernelkiln.cli.output import print_json, print_result
from kernelkiln.errors import InputError
from kernelkiln.records import DEFAULT_TIMEOUT, Attempt, Cubins, Kernel, Score, Settings, Task, Verdict
from kernelkiln.records.tuned import TunedVerdict
from kernelkiln.runs.kernelbench.text import score_lines
from kernelkiln.runs.storage.reader import Reader, attempt_number
from kernelkiln.runs.storage.store import RUN_FILE, write_run
from kernelkiln.runs.views.json_report import score_data, verdict_data
from kernelkiln.runs.views.terminal import one_line, verdict_text
from kernelkiln.runs.views.tuning_report import tuned_data, tuned_text
from kernelkiln.runs.winners import ShippedAttempt, read_winners, summary
from kernelkiln.tasks.finder import task_name
from kernelkiln.tasks.formats.folder import TASK_FILE
from kernelkiln.tasks.kernel_reader import read_kernel, read_pairs, read_seed
from kernelkiln.tasks.kernel_writer import check_kernel_folder
from kernelkiln.tasks.kernelbench_problems import sample_files
from kernelkiln.tasks.text import validate

KERNEL_REFUSED = 1
# The refusals that --record stores. A timeout or a failed build may be due to this machine.
RECORDED = ("incorrect", "rejected", "crashed")
MAX_FOLDER_NAME = 60


class _EvalItem(NamedTuple):
    task: Path | Task
    kernel: Path | Kernel
    names: Mapping[str, object]
    """The fields that its line of JSON starts with."""
    heading: str
    attempt: int = 0
    """In a run, the attempt that holds this code's verdicts."""


def command(
    task: Annotated[str | None, Argument(metavar="TASK", help="A built-in name, a file or a folder; or a run.")] = None,
    kernel: Annotated[
        str | None, Argument(metavar="KERNEL", help="A folder, a .py or .cu file; or a run's task or attempt.")
    ] = None,
    pairs_file: Annotated[Path | None, Option("--list", metavar="PAIRS.tsv", help="TASK<tab>KERNEL lines.")] = None,
    timeout: Annotated[float, Option(metavar="S", help="Seconds that a kernel may run.")] = DEFAULT_TIMEOUT,
    gpu: GpuOption = None,
    sanitize: Annotated[bool, Option("--sanitize", help="Also run compute-sanitizer, as for a winner.")] = False,
    tune: Annotated[bool, Option("--tune", help="Also tune its tune() settings, and judge the result.")] = False,
    max_settings: Annotated[
        int | None, Option(metavar="N", help=f"With --tune: settings to time per shape. Default: {Settings().tune}.")
    ] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="With --tune: write the tuned kernel here.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Let --out replace a kernel's files.")] = False,
    rtol: Annotated[float | None, Option(metavar="R", help="A tolerance in place of the derived one.")] = None,
    atol: Annotated[float | None, Option(metavar="A", help="With --rtol. Default: R times the output's scale.")] = None,
    tf32: Annotated[bool | None, Option("--tf32/--no-tf32", help="Allow TF32. Default: the task's setting.")] = None,
    dtype: DTypeOption = None,
    scale: ScaleOption = None,
    backward: BackwardOption = None,
    fixed_sizes: FixedSizesOption = None,
    protocol: ProtocolOption = None,
    record: Annotated[bool, Option("--record", help="Given a run: store a GPU's refusals in it.")] = False,
    as_json: Annotated[bool, Option("--json", help="One line of JSON a kernel.")] = False,
) -> None:
    """Judge a kernel against a task, with no model. Given a run, judge its winners again, or one task's or attempt.

    Given a folder of samples under KernelBench's file names, judge them, and score them by its rules too.
    """
    from kernelkiln.evaluator.api import judge_pairs, keep_tuned, task_settings, tuning_allowance

    allowance = tuning_allowance(tune, max_settings, out, overwrite)
    settings = task_settings(rtol, atol, tf32, dtype=dtype, scale=scale, backward=backward, fixed_sizes=fixed_sizes)
    samples = sample_files(Path(kernel or task)) if task and not pairs_file else []
    scores = bool(validate(Settings, {"protocol": protocol}, "options").protocol or samples)
    if scores and (why := Task(name="", source="").as_set(settings).why_not_for_kernelbench):
        raise InputError(why)
    if tune and (scores or record):
        raise InputError("--tune goes with neither --record nor KernelBench's scoring.")
    judge = functools.partial(judge_pairs, timeout=timeout, gpu=gpu, sanitize=sanitize, settings=settings)
    if record and (settings or pairs_file or not (task and Path(task).is_dir() and _is_run(Path(task), kernel))):
        raise InputError("--record needs a run's folder, and its tasks as they are.")
    if task and samples and (kernel or not _is_run(Path(task), None)):
        _exit_for(evaluate_samples(samples, Path(task) if kernel else None, judge, as_json))
        return

    winners = None
    cubins: tuple[Cubins, ...] = ()
    if task and not pairs_file and _is_run(Path(task), kernel):
        with Reader(Path(task)) as reader:
            if kernel and (number := attempt_number(kernel)):
                own = reader.task(reader.task_of(number))
                items = [_item_from_attempt(own, reader.attempt(int(number)), {"task": task, "kernel": kernel})]
            else:
                winners = read_winners(reader, kernel)
                items = list(map(_item_from_winner, winners.shipped))
            cubins = reader.cubins(item.kernel for item in items if isinstance(item.kernel, Kernel))
    elif pairs_file and not task:
        items = [_item_from_files(*pair, headed=True) for pair in read_pairs(pairs_file)]
    elif task and kernel and not pairs_file:
        items = [_item_from_files(Path(task), Path(kernel), headed=False)]
    else:
        raise InputError("Give either TASK and KERNEL, a run, a folder of KernelBench's samples, or --list PAIRS.tsv.")

    kernels = [item.kernel if isinstance(item.kernel, Kernel) else read_kernel(item.kernel) for item in items]
    folders = _tuned_folders(items, out, has_one_kernel=not (pairs_file or winners)) if out else []
    for folder in folders:
        check_kernel_folder(folder, overwrite)
    pairs, verdicts = [(item.task, own) for item, own in zip(items, kernels, strict=True)], []
    with contextlib.closing(judge(pairs, cubins=cubins, scores=scores, allowance=allowance)) as judged:
        for place, (item, (verdict, score)) in enumerate(zip(items, judged, strict=True)):
            try:
                verdict = keep_tuned(verdict, folders[place], overwrite) if folders else verdict
            finally:  # the tuned values are shown even if they cannot be written
                _print_outcome(item, kernels[place], verdict, score, scores, as_json)
            if record and task and verdict.environment and verdict.status in RECORDED:
                with write_run(Path(task)) as store:
                    store.add_verdict(item.attempt, verdict)
            verdicts.append(verdict)
    if winners and not as_json:
        print_result(f"\n{summary(winners, verdicts)}")
        if settings:
            print_result(
                f"The tasks' {' and '.join(settings)} changed here, so these figures do not compare with the run's."
            )
    _exit_for(verdicts)


def _print_outcome(
    item: _EvalItem, kernel: Kernel, verdict: Verdict, score: Score | None, scores: bool, as_json: bool
) -> None:
    scored = summary_of(verdict, score)
    if as_json:
        kernelbench = {"kernelbench": score_data(scored, task_error(scored))} if scores else {}
        tuned = {"tuned": tuned_data(verdict.tuned)} if isinstance(verdict, TunedVerdict) else {}
        print_json({**item.names, **verdict_data(verdict), **kernelbench, **tuned})
        return
    print_result("\n".join([item.heading + verdict_text(verdict), *score_lines(scored, task_error(scored))]))
    if scores and not score and verdict.status != "bad_task":
        print_result("KernelBench's rules need a GPU.")
    if isinstance(verdict, TunedVerdict):
        print_result(f"\n{tuned_text(verdict, kernel)}" + ("\n" if item.heading else ""))


def _tuned_folders(items: Sequence[_EvalItem], out: Path, has_one_kernel: bool) -> list[Path]:
    """Returns a folder for each tuned kernel: `out` itself, or else one in it named after the task and the kernel."""
    if has_one_kernel:
        return [out]
    folders: dict[str, Path] = {}
    for item in items:
        task = task_name(item.task) if isinstance(item.task, Path) else item.task.name
        kernel = read_seed(item.kernel).name if isinstance(item.kernel, Path) else str(item.names["kernel"])
        name = stem = "-".join(
            re.sub(r"[^\w-]", "_", part, flags=re.ASCII)[:MAX_FOLDER_NAME] for part in (task, kernel)
        )
        count = 1
        while name.lower() in folders:
            name = f"{stem}-{(count := count + 1)}"
        folders[name.lower()] = out / name
    return list(folders.values())


def _exit_for(verdicts: Sequence[Verdict]) -> None:
    tuned = [verdict.tuned.verdict for verdict in verdicts if isinstance(verdict, TunedVerdict)]
    if refusals := {verdict.status for verdict in (*verdicts, *tuned) if verdict and verdict.refused}:
        raise Exit(InputError.exit_status if refusals == {"bad_task"} else KERNEL_REFUSED)


def _is_run(path: Path, part: str | None) -> bool:
    """Whether `path` means a run. A task's folder may hold one too, and a kernel's may be named like an attempt."""
    if not (path.suffix == Path(RUN_FILE).suffix or (path / RUN_FILE).is_file()):
        return False
    if not (part and Path(part).exists()):
        return True
    if (path / TASK_FILE).is_file():
        return False
    with Reader(path) as reader:
        return bool(attempt_number(part)) or part in reader.task_names


def _item_from_files(task: Path, kernel: Path, headed: bool) -> _EvalItem:
    return _EvalItem(task, kernel, {"task": str(task), "kernel": str(kernel)}, f"{task}, {kernel}\n" if headed else "")


def _item_from_winner(holder: ShippedAttempt) -> _EvalItem:
    task, attempt = holder.task, holder.attempt
    names = {"task": task.name, "kernel": str(attempt.id), "role": holder.role, "speedup_in_run": attempt.speedup}
    return _item_from_attempt(task, attempt, names, f"{one_line(task.name)}, attempt {attempt.id}\n")


def _item_from_attempt(task: Task, attempt: Attempt, names: Mapping[str, object], heading: str = "") -> _EvalItem:
    if not attempt.kernel:
        raise InputError(f"Attempt {attempt.id} has no code to judge: its status is {attempt.status}.")
    return _EvalItem(task.as_requested, attempt.kernel, names, heading, attempt.same_as or attempt.id)
