"""Summarises a run: what it found, what it waits for, and what to do next. `kernelkiln run` ends with this text."""

import itertools
import re
import shlex
from collections import Counter
from pathlib import Path

from kernelkiln.records import RECORDED_MODEL, Gpu, Settings, is_leaner
from kernelkiln.runs.attempt_summary import AttemptSummary
from kernelkiln.runs.kernelbench.metrics import metrics_of
from kernelkiln.runs.kernelbench.samples import awaits_score
from kernelkiln.runs.kernelbench.text import metrics_text
from kernelkiln.runs.leaderboard import Leaderboard, TaskLeaderboard
from kernelkiln.runs.ranking import awaits_confirming, specialists
from kernelkiln.runs.views.formatting import counted, memory, memory_ranking_note, older_judge
from kernelkiln.runs.views.terminal import one_line

MAX_TIES_NAMED = 8
REQUESTS_FILE = "requests.jsonl"
ENVIRONMENT_CHANGED = "Attempts that were judged on another GPU or with other versions wait to be judged again."
# A run measured on a GPU. A source checkout has it, and an installed wheel does not.
EXAMPLE_RUN = Path(__file__).resolve().parents[3] / "runs/sixteen"


def request_files(folder: Path) -> list[Path]:
    """Lists a run's batch request files in order: requests.jsonl, then its parts, which are numbered from 2."""
    found = (file for file in folder.glob("requests*.jsonl") if re.fullmatch(r"requests(\.part\d+)?\.jsonl", file.name))
    return sorted(found, key=lambda file: (len(file.name), file.name))


def closing_text(run: Leaderboard, target: Gpu) -> str:
    """Builds all that `kernelkiln run` prints at its end. `target` is the GPU that it builds for without one."""
    waiting = [one for one in run.entries if one.status == "needs_gpu" and not one.same_as]
    is_unmeasured = bool(waiting) and not run.environment
    lines, steps = findings(run), next_steps(run, with_views=not is_unmeasured)
    if is_unmeasured:
        lines += ["", *_work_without_gpu(waiting, target)]
        if any(attempt.failed for attempt in run.entries) or not EXAMPLE_RUN.is_dir():
            steps.append(f"See each attempt's verdict: kernelkiln show {shlex.quote(str(run.folder))}")
        if EXAMPLE_RUN.is_dir():
            example = EXAMPLE_RUN.relative_to(Path.cwd()) if EXAMPLE_RUN.is_relative_to(Path.cwd()) else EXAMPLE_RUN
            steps.append(f"See a run that was measured on a GPU: kernelkiln show {shlex.quote(str(example))}")
    if figures := metrics_of(run):
        lines += ["", metrics_text(figures, with_differences=False)]
    return "\n".join([*lines, "", "Next:", *(f"- {step}" for step in steps)])


def _work_without_gpu(waiting: list[AttemptSummary], target: Gpu) -> list[str]:
    """Counts what was compiled and emulated of the kernels that wait for a GPU, from what their verdicts record."""
    # A verdict that waits for a GPU has a fault code only if its build was incomplete.
    compiled = [one for one in waiting if one.built_for == target.capability and not one.code]
    emulated = [one for one in waiting if one.emulated]
    unchecked = counted(len(waiting) - len(emulated), "kernel")
    return [
        f"Compiled for {target.name} with no error: {_by_origin(compiled, waiting)}.",
        f"Emulated on the CPU, at small shapes: {_by_origin(emulated, waiting)}.",
        "Nothing was timed." + (f" The results of {unchecked} are unchecked." if len(emulated) < len(waiting) else ""),
    ]


def _by_origin(some: list[AttemptSummary], waiting: list[AttemptSummary]) -> str:
    """Counts `some` as in "0 replies and 3 seed kernels", leaving out a kind that `waiting` has none of."""
    nouns = {"model": ("reply", "replies"), "seed": ("seed kernel", "seed kernels")}
    counts, present = Counter(one.origin for one in some), {one.origin for one in waiting}
    return " and ".join(counted(counts[origin], *nouns[origin]) for origin in nouns if origin in present)


def findings(run: Leaderboard) -> list[str]:
    return [*(f"{one_line(name)}: {finding(task)}" for name, task in run.tasks.items()), *footnotes(run)]


def footnotes(run: Leaderboard) -> list[str]:
    """Lists what applies to every task: the spending, the GPU, an older judge, and recorded replies."""
    lines = [f"Spent: {run.spending}."] if run.spending.replies else []
    if run.environment:
        lines.append(f"Speedups are device time against the fastest PyTorch baseline, on {run.environment}.")
    if run.settings.prefer == "memory":
        lines.append(memory_ranking_note())
    if run.environment and run.environment.has_older_judge:
        lines.append(f"{older_judge(run.environment)} Resuming the run on a GPU judges it afresh.")
    if any(attempt.recorded for attempt in run.entries):
        lines.append("The replies are recorded ones, played back; every verdict is this run's own.")
    return [*lines, ENVIRONMENT_CHANGED] if run.environment_changed else lines


def finding(task: TaskLeaderboard) -> str:
    """Describes a task's outcome in one line: its winner or leader, and the count of attempts in each status."""
    if task.error:
        return f"cannot be used. {task.error}"
    counts = ", ".join(f"{count} {status}" for status, count in task.statuses.most_common())
    stopped = f" Stopped: {one_line(task.stopped)}." if task.stopped else ""
    if not (winner := task.winner):
        leads = "".join(
            f"; attempt {a.id} leads at {a.speedup:.2f}x{_peak(a)}, {_pending_step(a)}" for a in task.ranking[:1]
        )
        matched = sum(a.emulated and a.waiting and not a.is_advised for a in task.entries.values())
        emulated = f"; {matched} passed CPU emulation" if matched else ""
        return f"no winner yet ({counts or 'no attempts'}){leads}{emulated}.{stopped}"
    gain = task.over_seed(winner)
    seed = f" and {gain:.2f}x the seed" if gain and winner.origin != "seed" else ""
    ties = f"{len(task.tied):,} others" if len(task.tied) > MAX_TIES_NAMED else ", ".join(map(str, task.tied))
    tied = f", tied with {ties}" if ties else ""
    marks = f" Marked: {', '.join(cautions)}." if (cautions := task.cautions(winner)) else ""
    wins = f"attempt {winner.id} wins at {winner.speedup:.2f}x PyTorch{seed}{_peak(winner)}{tied}"
    loses = " PyTorch is faster." if (winner.speedup or 0) < 1 and not winner.ties_pytorch else ""
    if winner.prefer == "memory" and winner.peak_bytes and is_leaner(winner.baseline_peak_bytes, winner.peak_bytes):
        loses += " PyTorch needs less memory."
    challenged = "".join(
        f" Attempt {best.id} challenges it at {best.speedup:.2f}x{_peak(best)}, {_pending_step(best)}."
        for best in itertools.islice(task.challengers.values(), 1)
    )
    return f"{wins} [{task.provenance(winner)}] ({counts}).{loses}{marks}{challenged}{stopped}"


def _peak(attempt: AttemptSummary) -> str:
    """Gives the peak memory where the run ranks by it."""
    if attempt.prefer != "memory" or attempt.peak_bytes is None:
        return ""
    theirs = "" if attempt.baseline_peak_bytes is None else f" against PyTorch's {memory(attempt.baseline_peak_bytes)}"
    return f", with a peak of {memory(attempt.peak_bytes)}{theirs}"


def _pending_step(attempt: AttemptSummary) -> str:
    return "not yet verified as a winner" if attempt.confirmed_in else "unconfirmed"


def next_steps(run: Leaderboard, shown_folder: Path | None = None, with_views: bool = True) -> list[str]:
    """Suggests what to do next. Each command ends its step, calls the run `shown_folder`, and holds no stored text."""
    shown_folder = shown_folder or run.folder
    folder = shlex.quote(str(shown_folder))
    resume = f"kernelkiln {'optimize WORKLOAD.py' if run.workload else 'run'} --out {folder}"
    usable = [task for task in run.tasks.values() if not task.error]
    waiting = Counter(attempt.status for task in usable for attempt in task.entries.values())
    samples = run.entries if run.settings.protocol else []  # KernelBench scores even tasks that the judge cannot use
    waiting["needs_reply"] += sum(one.status == "needs_reply" for one in samples if run.tasks[one.task].error)
    steps = []
    if (count := waiting["needs_reply"]) and run.settings.batch:
        files = [shown_folder / file.name for file in request_files(run.folder)] or [shown_folder / REQUESTS_FILE]
        submit = f"Submit {'each' if files[1:] else 'it'} as a batch, then: {resume} --replies RESULTS.jsonl"
        steps.append(f"{_waiting(count, 'request')} in {', '.join(map(str, files))}. {submit}")
    elif count:
        steps.append(f"{_waiting(count, 'request')} for the model. Repeat the command to go on.")
    if count := waiting["needs_build"]:
        steps.append(f"{_waiting(count, 'kernel')} to be built and judged. To go on: {resume}")
    if count := waiting["needs_gpu"]:
        steps.append(f"{_waiting(count, 'kernel')} for a GPU. With this folder on a machine that has one: {resume}")
    if count := sum(awaits_score(attempt) and attempt.status != "needs_reply" for attempt in samples):
        steps.append(f"{_waiting(count, 'sample')} to be scored by KernelBench's rules. With a GPU: {resume}")
    if any(awaits_confirming(list(task.entries.values())) for task in usable):
        best = "fastest" if run.settings.prefer == "speed" else "best"
        steps.append(f"The {best} kernel of a task waits to be confirmed. On a machine with the GPU: {resume}")
    elif any(specialists(list(task.entries.values())) for task in usable):
        steps.append(f"A kernel that may beat its winner at one shape waits to be verified. With the GPU: {resume}")
    if usable and not steps and run.settings.model != RECORDED_MODEL:
        steps.append(f"To search further, {_how_to_search_further(usable, run.settings)}.")
    if with_views:
        steps.append(f"See the ranking, or any attempt: kernelkiln show {folder} [TASK|ATTEMPT]")
        steps.append(f"See it in a browser: kernelkiln show {folder} --serve")
    if any(task.winner for task in usable):
        steps.append(f"Write the winners as a package: kernelkiln export {folder} --out my_kernels")
    if any(attempt.reply for attempt in samples):
        steps.append(f"Write every sample: kernelkiln export {folder} --out samples --format kernelbench --all")
    if run.settings.model == RECORDED_MODEL and run.environment:
        steps.append("Use your own model: kernelkiln run TASK --out DIR --model NAME [--base-url URL]")
    return steps


def _how_to_search_further(usable: list[TaskLeaderboard], settings: Settings) -> str:
    if any(task.out_of_budget for task in usable):
        return "raise the [budget] in a run.toml, and run that"
    patience = " and --patience 0" if all(task.stopped for task in usable) else ""
    return f"repeat the command with --attempts above {settings.attempts}{patience}"


def _waiting(count: int, noun: str) -> str:
    return f"1 {noun} waits" if count == 1 else f"{count} {noun}s wait"
