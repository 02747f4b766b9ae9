"""The `eval` command: judges a kernel, a list of kernels, a run's winners, or a folder of KernelBench's samples."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

from typer import Argument, Exit, Option

from kernelkiln.cli.options import BackwardOption, DTypeOption, GpuOption, ProtocolOption, ScaleOption
from kernelkiln.cli.output import print_json, print_result
from kernelkiln.errors import InputError
from kernelkiln.records import DEFAULT_TIMEOUT, Attempt, Cubins, Kernel, Problem, Score, Settings, Task, Verdict
from kernelkiln.runs.attempt_summary import AttemptSummary
from kernelkiln.runs.kernelbench.metrics import KernelBenchMetrics
from kernelkiln.runs.kernelbench.samples import TaskSamples
from kernelkiln.runs.kernelbench.text import metrics_text, score_cell, score_lines
from kernelkiln.runs.storage.reader import Reader, attempt_number
from kernelkiln.runs.storage.store import RUN_FILE, write_run
from kernelkiln.runs.views.formatting import figure
from kernelkiln.runs.views.json_report import score_data, verdict_data
from kernelkiln.runs.views.terminal import one_line, verdict_text
from kernelkiln.runs.winners import ShippedAttempt, read_winners, summary
from kernelkiln.tasks.finder import task_name
from kernelkiln.tasks.formats.folder import TASK_FILE
from kernelkiln.tasks.kernel_reader import read_kernel, read_pairs
from kernelkiln.tasks.kernelbench_problems import TASKS_FOLDER, SampleFile, sample_files, tasks_for
from kernelkiln.tasks.text import validate

if TYPE_CHECKING:
    from kernelkiln.evaluator.api import Outcomes

KERNEL_REFUSED = 1
# The refusals that --record stores. A timeout or a failed build may be due to this machine.
RECORDED = ("incorrect", "rejected", "crashed")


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
    rtol: Annotated[float | None, Option(metavar="R", help="A tolerance in place of the derived one.")] = None,
    atol: Annotated[float | None, Option(metavar="A", help="With --rtol. Default: R times the output's scale.")] = None,
    tf32: Annotated[bool | None, Option("--tf32/--no-tf32", help="Allow TF32. Default: the task's setting.")] = None,
    dtype: DTypeOption = None,
    scale: ScaleOption = None,
    backward: BackwardOption = None,
    protocol: ProtocolOption = None,
    record: Annotated[bool, Option("--record", help="Given a run: store a GPU's refusals in it.")] = False,
    as_json: Annotated[bool, Option("--json", help="One line of JSON a kernel.")] = False,
) -> None:
    """Judge a kernel against a task, with no model. Given a run, judge its winners again, or one task's or attempt.

    Given a folder of samples under KernelBench's file names, judge them, and score them by its rules too.
    """
    from kernelkiln.evaluator.api import judge_pairs, task_settings

    settings = task_settings(rtol, atol, tf32, dtype=dtype, scale=scale, backward=backward)
    samples = sample_files(Path(kernel or task)) if task and not pairs_file else []
    scores = bool(validate(Settings, {"protocol": protocol}, "options").protocol or samples)
    if scores and (why := Task(name="", source="").as_set(settings).why_not_for_kernelbench):
        raise InputError(why)
    judge = functools.partial(judge_pairs, timeout=timeout, gpu=gpu, sanitize=sanitize, settings=settings)
    if record and (settings or pairs_file or not (task and Path(task).is_dir() and _is_run(Path(task), kernel))):
        raise InputError("--record needs a run's folder, and its tasks as they are.")
    if task and samples and (kernel or not _is_run(Path(task), None)):
        _exit_for(_evaluate_samples(samples, Path(task) if kernel else None, judge, as_json))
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

    pairs, verdicts = [(item.task, item.kernel) for item in items], []
    with contextlib.closing(judge(pairs, cubins=cubins, scores=scores)) as judged:
        for item, (verdict, score) in zip(items, judged, strict=True):
            scored = _summary_of(verdict, score)
            if as_json:
                kernelbench = {"kernelbench": score_data(scored, _task_error(scored))} if scores else {}
                print_json({**item.names, **verdict_data(verdict), **kernelbench})
            else:
                print_result(
                    "\n".join([item.heading + verdict_text(verdict), *score_lines(scored, _task_error(scored))])
                )
                if scores and not score and verdict.status != "bad_task":
                    print_result("KernelBench's rules need a GPU.")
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


def _exit_for(verdicts: Sequence[Verdict]) -> None:
    if refusals := {verdict.status for verdict in verdicts if verdict.refused}:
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


def _evaluate_samples(
    samples: Sequence[SampleFile], tasks_at: Path | None, judge: Callable[..., "Outcomes"], as_json: bool
) -> list[Verdict]:
    """Judges a folder of samples. Prints a line for each as it is judged, and then KernelBench's figures."""
    folder = samples[0].path.parent
    if not (tasks_at or (folder / TASKS_FOLDER).is_dir()):
        raise InputError(f"{folder} holds samples and no tasks. Name those first: kernelkiln eval KERNELBENCH {folder}")
    tasks = tasks_for(samples, tasks_at or folder / TASKS_FOLDER)
    kernels = {sample: _read_sample(sample.path) for sample in samples}
    pairs = [(tasks[sample.problem], own) for sample, own in kernels.items() if isinstance(own, Kernel)]
    summaries: dict[Problem, dict[int, AttemptSummary]] = {problem: {} for problem in tasks}
    verdicts = []
    with contextlib.closing(judge(pairs, scores=True, must_score=False)) as judged:
        for (problem, number, path), kernel in kernels.items():
            verdict, score = next(judged) if isinstance(kernel, Kernel) else (kernel, None)
            scored = summaries[problem][number] = _summary_of(verdict, score, has_code=isinstance(kernel, Kernel))
            if as_json:
                names = {"task": str(tasks[problem]), "kernel": str(path), **problem._asdict(), "sample": number}
                print_json({**names, **verdict_data(verdict), "kernelbench": score_data(scored, _task_error(scored))})
            else:
                kernelbench = f"; by KernelBench's rules, {score_cell(scored)}" if score else ""
                print_result(f"{path.name}: {verdict.status} {figure(verdict.speedup, 'x')}".rstrip() + kernelbench)
            verdicts.append(verdict)
    if not as_json:
        sampled = [_sampled(task_name(tasks[problem]), problem, own, samples) for problem, own in summaries.items()]
        print_result(f"\n{metrics_text(KernelBenchMetrics.of(sampled))}")
    return verdicts


def _summary_of(verdict: Verdict, score: Score | None, has_code: bool = True) -> AttemptSummary:
    outcome = {"verdict": verdict, "kernelbench": score} if has_code else {"no_code": verdict.reason}
    return AttemptSummary.of(Attempt.model_validate({"id": 0, "task": "", "origin": "model"} | outcome))


def _task_error(scored: AttemptSummary) -> str | None:
    return scored.reason if scored.status == "bad_task" else None


def _read_sample(path: Path) -> Kernel | Verdict:
    """Reads a sample. A file that cannot be read gives a verdict, so that only that sample fails."""
    try:
        return read_kernel(path)
    except InputError as error:
        return Verdict(status="compile_error", reason=str(error))


def _sampled(
    name: str, problem: Problem, scored: dict[int, AttemptSummary], samples: Sequence[SampleFile]
) -> TaskSamples:
    """Collects a task's samples. A reply without code leaves no file, so the count comes from the whole level."""
    numbers = [sample.number for sample in samples if sample.problem.level == problem.level]
    error = next(filter(None, map(_task_error, scored.values())), None)
    return TaskSamples(name, problem, error, scored, max(numbers) - min(numbers) + 1, min(numbers))
