"""What a run found, what it waits for, and what to do next."""

import re
import shlex
from collections import Counter
from pathlib import Path

from kernelkiln.records import RECORDED_MODEL
from kernelkiln.runs.attempt_summary import AttemptSummary
from kernelkiln.runs.kernelbench.samples import awaits_score
from kernelkiln.runs.leaderboard import Leaderboard, TaskLeaderboard
from kernelkiln.runs.ranking import awaits_confirming, specialists
from kernelkiln.runs.views.tables import older_judge
from kernelkiln.runs.views.terminal import one_line

MAX_TIES_NAMED = 8
REQUESTS_FILE = "requests.jsonl"
MOVED = "Some attempts were judged on another GPU or with other versions. They wait until the run judges them again."


def request_files(folder: Path) -> list[Path]:
    """The first is requests.jsonl, and any others are numbered from 2."""
    found = (file for file in folder.glob("requests*.jsonl") if re.fullmatch(r"requests(\.part\d+)?\.jsonl", file.name))
    return sorted(found, key=lambda file: (len(file.name), file.name))


def findings(board: Leaderboard) -> list[str]:
    return [*(f"{one_line(name)}: {finding(part)}" for name, part in board.tasks.items()), *footnotes(board)]


def footnotes(board: Leaderboard) -> list[str]:
    lines = [f"Spent: {board.spending}."] if board.spending.replies else []
    if board.environment:
        lines.append(f"Speedups are device time against the fastest PyTorch baseline, on {board.environment}.")
    if board.environment and board.environment.has_older_judge:
        lines.append(f"{older_judge(board.environment)} Resuming the run on a GPU judges it afresh.")
    if any(entry.recorded for entry in board.entries):
        lines.append("The replies are recorded ones, played back; every verdict is this run's own.")
    return lines + [MOVED] * board.has_moved


def finding(part: TaskLeaderboard) -> str:
    if part.error:
        return f"cannot be used. {part.error}"
    counts = ", ".join(f"{count} {status}" for status, count in part.statuses.most_common())
    stopped = f" Stopped: {one_line(part.stopped)}." if part.stopped else ""
    if not (winner := part.winner):
        leads = "".join(f"; attempt {a.id} leads at {a.speedup:.2f}x, {_lacks(a)}" for a in part.ranking[:1])
        right = sum(a.emulated and a.waiting and not a.is_advised for a in part.entries.values())
        emulated = f"; {right} right where the CPU could emulate {'it' if right == 1 else 'them'}" if right else ""
        return f"no winner yet ({counts or 'no attempts'}){leads}{emulated}.{stopped}"
    gain = part.over_seed(winner)
    seed = f" and {gain:.2f}x the seed" if gain and winner.origin != "seed" else ""
    named = f"{len(part.tied):,} others" if len(part.tied) > MAX_TIES_NAMED else ", ".join(map(str, part.tied))
    tied = f", tied with {named}" if named else ""
    marks = f" Marked: {', '.join(cautions)}." if (cautions := part.cautions(winner)) else ""
    wins = f"attempt {winner.id} wins at {winner.speedup:.2f}x PyTorch{seed}{tied}"
    loses = " PyTorch is faster." if (winner.speedup or 0) < 1 and "ties PyTorch" not in winner.marks else ""
    best = next(iter(part.challengers.values()), None)
    challenged = f" Attempt {best.id} challenges it at {best.speedup:.2f}x, {_lacks(best)}." if best else ""
    return f"{wins} [{part.provenance(winner)}] ({counts}).{loses}{marks}{challenged}{stopped}"


def _lacks(entry: AttemptSummary) -> str:
    return "not yet verified as a winner" if entry.confirmed_in else "unconfirmed"


def next_steps(run: Leaderboard, named: Path | None = None, with_views: bool = True) -> list[str]:
    """`named` stands for the run's folder in the commands. No text that the run stores goes into them."""
    named = named or run.folder
    folder = shlex.quote(str(named))
    resume = f"kernelkiln run --out {folder}"
    usable = [part for part in run.tasks.values() if not part.error]
    waiting = Counter(entry.status for part in usable for entry in part.entries.values())
    sampled = run.entries if run.settings.protocol else []  # even where the judge cannot use the task
    waiting["needs_reply"] += sum(
        entry.status == "needs_reply" and bool(run.tasks[entry.task].error) for entry in sampled
    )
    steps = []
    if (count := waiting["needs_reply"]) and run.settings.batch:
        files = [named / file.name for file in request_files(run.folder)] or [named / REQUESTS_FILE]
        steps.append(
            f"{_waits(count, 'request')} in {', '.join(map(str, files))}. Submit {'each' if files[1:] else 'it'} as a "
            f"batch, then: {resume} --replies RESULTS.jsonl"
        )
    elif count:
        steps.append(f"{_waits(count, 'request')} for the model. Repeat the command to go on.")
    if count := waiting["needs_build"]:
        steps.append(f"{_waits(count, 'kernel')} to be built and judged. To go on: {resume}")
    if count := waiting["needs_gpu"]:
        where = "On a machine with one" if run.environment else "Copy the folder to a machine with one, and there"
        steps.append(f"{_waits(count, 'kernel')} for a GPU. {where}: {resume}")
    if count := sum(awaits_score(entry) and entry.status != "needs_reply" for entry in sampled):
        steps.append(
            f"{_waits(count, 'sample')} to be scored by KernelBench's rules. On a machine with a GPU: {resume}"
        )
    if any(awaits_confirming(list(part.entries.values())) for part in usable):
        steps.append(f"A leader waits to be confirmed. On a machine with the GPU: {resume}")
    elif any(specialists(list(part.entries.values())) for part in usable):
        steps.append(f"A kernel that may beat its winner at one shape waits to be verified. With the GPU: {resume}")
    if usable and not steps and run.settings.model != RECORDED_MODEL:
        steps.append(f"To search further, {_more(usable, run.settings.attempts)}.")
    if with_views:
        steps.append(f"See the ranking, or any attempt: kernelkiln show {folder} [TASK|ATTEMPT]")
        steps.append(f"See it in a browser: kernelkiln show {folder} --serve")
    if any(part.winner for part in usable):
        steps.append(f"Write the winners as a package: kernelkiln export {folder} --out my_kernels")
    if any(entry.reply for entry in sampled):
        steps.append(
            f"Write every sample as a file: kernelkiln export {folder} --out samples --format kernelbench --all"
        )
    if run.settings.model == RECORDED_MODEL:
        steps.append("Use your own model: kernelkiln run TASK --out DIR --model NAME [--base-url URL]")
    return steps


def _more(usable: list[TaskLeaderboard], attempts: int) -> str:
    reasons = [part.stopped or "" for part in usable]
    if any("budget" in reason for reason in reasons):
        return "raise the [budget] in a run.toml, and run that"
    return f"repeat the command with --attempts above {attempts}" + " and --patience 0" * all(reasons)


def _waits(count: int, noun: str) -> str:
    return f"1 {noun} waits" if count == 1 else f"{count} {noun}s wait"
