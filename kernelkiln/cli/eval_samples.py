"""The part of `eval` that judges a folder of KernelBench's samples, and prints its figures."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from kernelkiln.cli.output import print_json, print_result
from kernelkiln.errors import InputError
from kernelkiln.records import Attempt, Kernel, Problem, Score, Verdict
from kernelkiln.runs.attempt_summary import AttemptSummary
from kernelkiln.runs.kernelbench.metrics import KernelBenchMetrics
from kernelkiln.runs.kernelbench.samples import TaskSamples
from kernelkiln.runs.kernelbench.text import metrics_text, score_cell
from kernelkiln.runs.views.formatting import figure
from kernelkiln.runs.views.json_report import score_data, verdict_data
from kernelkiln.tasks.finder import task_name
from kernelkiln.tasks.kernel_reader import read_kernel
from kernelkiln.tasks.kernelbench_problems import TASKS_FOLDER, SampleFile, tasks_for

if TYPE_CHECKING:
    from kernelkiln.evaluator.api import Outcomes


def evaluate_samples(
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
            scored = summaries[problem][number] = summary_of(verdict, score, has_code=isinstance(kernel, Kernel))
            if as_json:
                names = {"task": str(tasks[problem]), "kernel": str(path), **problem._asdict(), "sample": number}
                print_json({**names, **verdict_data(verdict), "kernelbench": score_data(scored, task_error(scored))})
            else:
                kernelbench = f"; by KernelBench's rules, {score_cell(scored)}" if score else ""
                print_result(f"{path.name}: {verdict.status} {figure(verdict.speedup, 'x')}".rstrip() + kernelbench)
            verdicts.append(verdict)
    if not as_json:
        sampled = [_sampled(task_name(tasks[problem]), problem, own, samples) for problem, own in summaries.items()]
        print_result(f"\n{metrics_text(KernelBenchMetrics.of(sampled))}")
    return verdicts


def summary_of(verdict: Verdict, score: Score | None, has_code: bool = True) -> AttemptSummary:
    outcome = {"verdict": verdict, "kernelbench": score} if has_code else {"no_code": verdict.reason}
    return AttemptSummary.of(Attempt.model_validate({"id": 0, "task": "", "origin": "model"} | outcome))


def task_error(scored: AttemptSummary) -> str | None:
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
    error = next(filter(None, map(task_error, scored.values())), None)
    return TaskSamples(name, problem, error, scored, max(numbers) - min(numbers) + 1, min(numbers))
