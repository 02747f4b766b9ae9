"""`eval` of a folder of samples under KernelBench's file names."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

from kernelkiln.cli.output import say, say_json
from kernelkiln.errors import InputError
from kernelkiln.records import Attempt, Kernel, Problem, Score, Verdict
from kernelkiln.runs.attempt_summary import AttemptSummary
from kernelkiln.runs.kernelbench.figures import Figures
from kernelkiln.runs.kernelbench.samples import Sampled
from kernelkiln.runs.kernelbench.text import figures_text, score_cell
from kernelkiln.runs.views.json_report import score_data, verdict_data
from kernelkiln.runs.views.tables import figure
from kernelkiln.tasks.finder import task_name
from kernelkiln.tasks.kernel_reader import read_kernel
from kernelkiln.tasks.problems import TASKS_FOLDER, SampleFile, tasks_for
from kernelkiln.tasks.task_reader import read_task

Pairs = Sequence[tuple[Path, Kernel]]
Outcomes = Iterator[tuple[Verdict, Score | None]]


class JudgePairs(Protocol):
    def __call__(self, pairs: Pairs, /, *, scores: bool) -> Outcomes: ...


def evaluate_samples(
    samples: Sequence[SampleFile], tasks_at: Path | None, judge: JudgePairs, as_json: bool
) -> list[Verdict]:
    """Prints a line a sample as it is judged, and then the figures."""
    folder = samples[0].path.parent
    if not (tasks_at or (folder / TASKS_FOLDER).is_dir()):
        raise InputError(f"{folder} holds samples and no tasks. Name those first: kernelkiln eval KERNELBENCH {folder}")
    tasks = tasks_for(samples, tasks_at or folder / TASKS_FOLDER)
    kernels = {sample: _read(sample.path) for sample in samples}
    judged = _judged(
        judge, [(tasks[sample.problem], own) for sample, own in kernels.items() if isinstance(own, Kernel)]
    )
    entries: dict[Problem, dict[int, AttemptSummary]] = {problem: {} for problem in tasks}
    verdicts = []
    for (problem, number, path), kernel in kernels.items():
        verdict, score = next(judged) if isinstance(kernel, Kernel) else (kernel, None)
        entry = entries[problem][number] = entry_of(verdict, score, has_code=isinstance(kernel, Kernel))
        if as_json:
            names = {"task": str(tasks[problem]), "kernel": str(path), **problem._asdict(), "sample": number}
            say_json({**names, **verdict_data(verdict), "kernelbench": score_data(entry, task_error(entry))})
        else:
            theirs = f"; by KernelBench's rules, {score_cell(entry)}" * bool(score)
            say(f"{path.name}: {verdict.status} {figure(verdict.speedup, 'x')}".rstrip() + theirs)
        verdicts.append(verdict)
    if not as_json:
        sampled = [_sampled(task_name(tasks[problem]), problem, own, samples) for problem, own in entries.items()]
        say(f"\n{figures_text(Figures.of(sampled))}")
    return verdicts


def entry_of(verdict: Verdict, score: Score | None, has_code: bool = True) -> AttemptSummary:
    outcome = {"verdict": verdict, "kernelbench": score} if has_code else {"no_code": verdict.reason}
    return AttemptSummary.of(Attempt.model_validate({"id": 0, "task": "", "origin": "model"} | outcome))


def task_error(entry: AttemptSummary) -> str | None:
    return entry.reason if entry.status == "bad_task" else None


def _judged(judge: JudgePairs, pairs: Pairs) -> Outcomes:
    """A task that KernelBench's rules cannot score, such as one in float64, still gets its verdicts."""
    scorable = {task: _can_be_scored(task) for task in {task for task, _ in pairs}}
    for scores, alike in itertools.groupby(pairs, lambda pair: scorable[pair[0]]):
        yield from judge(list(alike), scores=scores)


def _can_be_scored(task: Path) -> bool:
    with contextlib.suppress(InputError):  # its verdict will say what is wrong
        return not read_task(task).why_not_for_kernelbench
    return True


def _read(path: Path) -> Kernel | Verdict:
    """One file that cannot be read is one sample that failed."""
    try:
        return read_kernel(path)
    except InputError as error:
        return Verdict(status="compile_error", reason=str(error))


def _sampled(name: str, problem: Problem, entries: dict[int, AttemptSummary], samples: Sequence[SampleFile]) -> Sampled:
    """KernelBench writes no file for a reply without code, so each task is taken to have been asked as often."""
    numbers = [sample.number for sample in samples if sample.problem.level == problem.level]
    error = next(filter(None, map(task_error, entries.values())), None)
    return Sampled(name, problem, error, entries, max(numbers) - min(numbers) + 1, min(numbers))
