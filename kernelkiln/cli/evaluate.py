import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

from typer import Argument, Exit, Option

from kernelkiln.cli.eval_samples import entry_of, evaluate_samples, task_error
from kernelkiln.cli.options import BackwardOption, DTypeOption, ProtocolOption, ScaleOption
from kernelkiln.cli.output import say, say_json
from kernelkiln.errors import InputError
from kernelkiln.records import DEFAULT_TIMEOUT, Attempt, Cubins, Kernel, Settings, Task, Verdict
from kernelkiln.runs.kernelbench.text import score_lines
from kernelkiln.runs.storage.reader import Reader, attempt_number
from kernelkiln.runs.storage.store import RUN_FILE, write_run
from kernelkiln.runs.views.json_report import score_data, verdict_data
from kernelkiln.runs.views.terminal import one_line, verdict_text
from kernelkiln.runs.winners import Holder, read_winners, summary
from kernelkiln.tasks.formats.folder import TASK_FILE
from kernelkiln.tasks.kernel_reader import read_pairs
from kernelkiln.tasks.problems import sample_files
from kernelkiln.tasks.text import validate

KERNEL_REFUSED = 1
# A timeout or a failed build may come from this machine.
RECORDED = ("incorrect", "rejected", "crashed")


class _EvalItem(NamedTuple):
    task: Path | Task
    kernel: Path | Kernel
    names: Mapping[str, object]
    """What its line of JSON starts with."""
    heading: str
    attempt: int = 0
    """In a run, the one that holds this code's verdicts."""


def command(
    task: Annotated[str | None, Argument(metavar="TASK", help="A built-in name, a file or a folder; or a run.")] = None,
    kernel: Annotated[
        str | None, Argument(metavar="KERNEL", help="A folder, a .py or .cu file; or a run's task or attempt.")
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
    protocol: ProtocolOption = None,
    record: Annotated[bool, Option("--record", help="Given a run: store a GPU's refusals in it.")] = False,
    as_json: Annotated[bool, Option("--json", help="One line of JSON a kernel.")] = False,
) -> None:
    """Judge a kernel against a task, with no model. Given a run, judge its winners again, or one task's or attempt.

    Given a folder of samples under KernelBench's file names, judge them, and score them by its rules too.
    """
    from kernelkiln.evaluator.api import judge_pairs, task_settings

    settings = task_settings(rtol, atol, tf32, dtype, scale, backward)
    samples = sample_files(Path(kernel or task)) if task and not pairs_file else []
    scores = bool(validate(Settings, {"protocol": protocol}, "options").protocol or samples)
    if scores and (why := Task(name="", source="").as_set(settings).why_not_for_kernelbench):
        raise InputError(why)
    judge = functools.partial(
        judge_pairs, timeout=timeout, gpu=gpu, sanitize=sanitize, settings=settings, scores=scores
    )
    if record and (settings or pairs_file or not (task and Path(task).is_dir() and _is_run(Path(task), kernel))):
        raise InputError("--record needs a run's folder, and its tasks as they are.")
    if task and samples and (kernel or not _is_run(Path(task), None)):
        _leave(evaluate_samples(samples, Path(task) if kernel else None, judge, as_json))
        return

    winners = None
    cubins: tuple[Cubins, ...] = ()
    if task and not pairs_file and _is_run(Path(task), kernel):
        with Reader(Path(task)) as reader:
            if kernel and (number := attempt_number(kernel)):
                own = reader.task(reader.task_of(number))
                cases = [_stored(own, reader.attempt(int(number)), {"task": task, "kernel": kernel})]
            else:
                winners = read_winners(reader, kernel)
                cases = list(map(_held, winners.holders))
            cubins = reader.cubins(case.kernel for case in cases if isinstance(case.kernel, Kernel))
    elif pairs_file and not task:
        cases = [_given(*pair, headed=True) for pair in read_pairs(pairs_file)]
    elif task and kernel and not pairs_file:
        cases = [_given(Path(task), Path(kernel), headed=False)]
    else:
        raise InputError("Give either TASK and KERNEL, a run, a folder of KernelBench's samples, or --list PAIRS.tsv.")

    verdicts = []
    judged = judge([(case.task, case.kernel) for case in cases], cubins=cubins)
    for case, (verdict, score) in zip(cases, judged, strict=True):
        entry = entry_of(verdict, score)
        if as_json:
            scored = {"kernelbench": score_data(entry, task_error(entry))} if scores else {}
            say_json({**case.names, **verdict_data(verdict), **scored})
        else:
            unscored = ["KernelBench's rules need a GPU."] * (scores and not score and verdict.status != "bad_task")
            say("\n".join([case.heading + verdict_text(verdict), *score_lines(entry, task_error(entry)), *unscored]))
        if record and task and verdict.environment and verdict.status in RECORDED:
            with write_run(Path(task)) as store:
                store.add_verdict(case.attempt, verdict)
        verdicts.append(verdict)
    if winners and not as_json:
        changed = f"\nThe tasks' {' and '.join(settings)} changed here, so the two do not compare." * bool(settings)
        say(f"\n{summary(winners, verdicts)}{changed}")
    _leave(verdicts)


def _leave(verdicts: Sequence[Verdict]) -> None:
    if refusals := {verdict.status for verdict in verdicts if verdict.refused}:
        raise Exit(InputError.exit_status if refusals == {"bad_task"} else KERNEL_REFUSED)


def _is_run(path: Path, part: str | None) -> bool:
    """A task's folder may hold a run too, and a kernel's folder may have a number or a task's name for its own."""
    if not (path.suffix == Path(RUN_FILE).suffix or (path / RUN_FILE).is_file()):
        return False
    if not (part and Path(part).exists()):
        return True
    if (path / TASK_FILE).is_file():
        return False
    with Reader(path) as reader:
        return bool(attempt_number(part)) or part in reader.task_names


def _given(task: Path, kernel: Path, headed: bool) -> _EvalItem:
    return _EvalItem(task, kernel, {"task": str(task), "kernel": str(kernel)}, f"{task}, {kernel}\n" * headed)


def _held(holder: Holder) -> _EvalItem:
    task, attempt = holder.task, holder.attempt
    names = {"task": task.name, "kernel": str(attempt.id), "role": holder.role, "speedup_in_run": attempt.speedup}
    return _stored(task, attempt, names, f"{one_line(task.name)}, attempt {attempt.id}\n")


def _stored(task: Task, attempt: Attempt, names: Mapping[str, object], heading: str = "") -> _EvalItem:
    if not attempt.kernel:
        raise InputError(f"Attempt {attempt.id} has no code to judge: its status is {attempt.status}.")
    return _EvalItem(task.as_requested, attempt.kernel, names, heading, attempt.same_as or attempt.id)
