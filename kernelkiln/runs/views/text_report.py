"""Builds the text that `show` prints for a run, a task, an attempt and a comparison."""

from collections import Counter

from kernelkiln.records import Verdict
from kernelkiln.runs import lineage
from kernelkiln.runs.attempt_detail import AttemptDetail
from kernelkiln.runs.attempt_summary import AttemptSummary
from kernelkiln.runs.comparison import Comparison
from kernelkiln.runs.failure_causes import MAX_CAUSES, failures
from kernelkiln.runs.kernelbench.metrics import metrics_of
from kernelkiln.runs.kernelbench.text import metrics_text, score_cell, score_lines
from kernelkiln.runs.leaderboard import Leaderboard, TaskLeaderboard
from kernelkiln.runs.run import TaskRun
from kernelkiln.runs.spending import amount
from kernelkiln.runs.totals import Totals
from kernelkiln.runs.views.failure_reasons import demangled
from kernelkiln.runs.views.formatting import (
    Row,
    counted,
    figure,
    memory,
    peak_memory_lines,
    remarks,
    shape_rows,
    share,
    span,
)
from kernelkiln.runs.views.run_summary import finding, findings, footnotes
from kernelkiln.runs.views.task_description import describe_task
from kernelkiln.runs.views.terminal import filled, one_line, sizes_text, table, verdict_text
from kernelkiln.runs.views.workload_report import workload_text

# With more attempts than this, the rankings would bury the overview, so each is left to `show RUN TASK`.
MAX_ATTEMPTS_LISTED = 200
# Deeper branches of the lineage tree are indented no further; their "from" column names the parent.
MAX_DRAWN_DEPTH = 12
MAX_CELL = 400
IDEA_COLUMN, NOTE_COLUMN = "idea, or fault", "note"


def run_text(run: Leaderboard) -> str:
    is_small = len(run.entries) <= MAX_ATTEMPTS_LISTED
    closing_lines = findings(run) if is_small else footnotes(run)
    sections = [f"{one_line(name)}\n{_ranking(task)}" for name, task in run.tasks.items() if is_small]
    overview = [_overview_row(task) | ({} if is_small else _note(task)) for task in run.tasks.values()]
    sections += [f"Winners\n{table(filled(overview), NOTE_COLUMN)}", _failures(run), _totals(Totals.of(run))]
    sections += ["\n".join(closing_lines), _kernelbench(run)]
    if run.workload:
        sections.append(workload_text(run.workload, run.model_verdict))
    sections.append("Add a task's name for its ranking, tree and shapes, or an attempt's number for its code.")
    return "\n\n".join(filter(None, sections))


def task_text(run: Leaderboard, task: TaskLeaderboard, stored: TaskRun, verdict: Verdict | None) -> str:
    """Describes one task. `verdict` is that of its leading attempt."""
    tree = table(filled(_tree_rows(task)), IDEA_COLUMN)
    sections = [f"{one_line(task.name)}\n{_ranking(task)}", f"Lineage\n{tree}" if task.entries else ""]
    if described := [f"  {label}: {one_line(text)}" for label, text in describe_task(stored)]:
        sections.append("\n".join(["The task", *described]))
    if task.leader and verdict:
        role = "winner" if task.winner else "leader, which has not won yet"
        lines = [f"The {role}, attempt {task.leader.id}, by shape", table(shape_rows(verdict))]
        notes = [*map(one_line, peak_memory_lines(verdict)), *remarks(verdict)]
        sections.append("\n".join([*lines, *(f"  {line}" for line in notes)]))
        sections.append(sizes_text(verdict))
    sections += [_failures(run), "\n".join([f"{one_line(task.name)}: {finding(task)}", *footnotes(run)])]
    sections.append(_kernelbench(run))
    return "\n\n".join(filter(None, sections))


def attempt_text(detail: AttemptDetail) -> str:
    attempt, summary, task = detail.attempt, detail.entry, detail.part
    origin = f", {attempt.intent}" if attempt.intent else ""
    origin += f" of attempt {attempt.parent}" if attempt.parent else ""
    origin += f" and {attempt.other_parent}" if attempt.other_parent else ""
    origin += f", with the code and verdict of {attempt.same_as}" if attempt.same_as else ""
    rank = task.rank_of(summary)
    place = ", ".join(filter(None, [f"Rank {rank}" if rank else "", task.place_of(summary)]))
    heading = [
        f"Attempt {attempt.id} of {one_line(attempt.task)}{origin} [{task.provenance(summary)}]",
        one_line(attempt.idea),
        place + "".join(f" [{caution}]" for caution in task.cautions(summary)),
        f"To judge it again: {detail.command}" if detail.command else "",
    ]
    outcome = verdict_text(attempt.verdict) if attempt.verdict else f"{attempt.status} {attempt.reason}"
    if tuned := detail.tuned:
        outcome += f"\nAttempt {tuned.id} has the tuned values. This one's code and figures are from before tuning."
    outcome = "\n".join([outcome, *score_lines(summary, task.error)])
    texts = dict(attempt.kernel.files) if attempt.kernel else {}
    texts |= {f"diff against attempt {parent}": diff or "The same code." for parent, diff in detail.diffs.items()}
    if attempt.prompt:
        texts["prompt"] = f"{attempt.prompt.system}\n\n{attempt.prompt.user}"
    if attempt.reply:
        texts |= {"reasoning": attempt.reply.reasoning} if attempt.reply.reasoning else {}
        texts["reply"] = attempt.reply.text
    sections = (f"==== {name}\n{text.rstrip()}" for name, text in texts.items())
    return "\n\n".join(["\n".join(line.strip() for line in heading if line), outcome, *sections])


def comparison_text(comparison: Comparison) -> str:
    rows = [
        {
            "task": match.task,
            "A is": match.outcome,
            "A over B": "" if match.outcome == "same" else figure(match.speedup, "x"),
            **_comparison_cells("A", match.first),
            **_comparison_cells("B", match.second),
            "why": match.why,
        }
        for match in comparison.matches
    ]
    runs = (("A", comparison.first), ("B", comparison.second))
    counts = Counter(match.outcome for match in comparison.matches)
    tally = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
    heading = "\n".join(f"{side}: {run.folder}, {run.environment or 'not judged on a GPU'}" for side, run in runs)
    footer = f"A against B: {tally or 'no tasks'}. Winners whose intervals overlap are the same."
    return f"{heading}\n\n{table(filled(rows))}\n\n{footer}"


def _kernelbench(run: Leaderboard) -> str:
    return metrics_text(figures) if (figures := metrics_of(run)) else ""


def _comparison_cells(side: str, task: TaskLeaderboard | None) -> Row:
    cells = [""] * 6
    if task and (best := task.leader):
        peak, marks = memory(best.peak_bytes), ", ".join(_leader_marks(task, best))
        cells = [str(best.id), figure(best.time_us), span(best.interval_us), figure(best.speedup, "x"), peak, marks]
    headers = (f"{side} {name}" for name in ("attempt", "µs", "interval", "vs PyTorch", "peak", "marks"))
    return dict(zip(headers, cells, strict=True))


def _leader_marks(task: TaskLeaderboard, leader: AttemptSummary) -> list[str]:
    return [*filter(None, [task.doubt]), *task.cautions(leader)]


def _overview_row(task: TaskLeaderboard) -> Row:
    best, spent = task.leader, task.spending.money
    nothing = "cannot be used" if task.error else "nothing has passed"
    return {
        "task": task.name,
        "attempt": str(best.id) if best else "",
        "origin": ("tuned " if best.origin == "tuned" else "") + task.source_of(best).origin if best else "",
        "µs": figure(best.time_us if best else None),
        "vs eager": figure(best.over_eager if best else None, "x"),
        "vs compile": figure(best.over_compile if best else None, "x"),
        "speedup": figure(best.speedup if best else None, "x"),
        "vs seed": figure(task.over_seed(best) if best else None, "x"),
        "of limit": share(best.share_of_limit if best else None),
        "peak": memory(best.peak_bytes if best else None),
        "PyTorch peak": memory(best.baseline_peak_bytes if best else None),
        "passed": f"{task.statuses['passed']}/{len(task.entries)}",
        "cost": "" if spent is None else amount(spent),
        "marks": ", ".join(_leader_marks(task, best)) if best else nothing,
    }


def _note(task: TaskLeaderboard) -> Row:
    """Returns the task's error or why it stopped. A small run prints these below the table instead."""
    return {NOTE_COLUMN: (task.error or (f"stopped: {task.stopped}" if task.stopped else ""))[:MAX_CELL]}


def _totals(totals: Totals) -> str:
    seeds = f", {totals.seed_winners} of them won by a seed" if totals.seed_winners else ""
    unconfirmed = f", {totals.unconfirmed_winners} unconfirmed" if totals.unconfirmed_winners else ""
    lines = [f"Tasks with a winner: {totals.tasks_with_winner} of {totals.tasks}{seeds}{unconfirmed}."]
    if totals.correctness_rate is not None:
        judged = f"{totals.replies_passed:,} of {totals.replies_judged:,} judged"
        lines.append(f"Correct replies: {share(totals.correctness_rate)} ({judged}).")
    if totals.geomean:
        mean = f"Geometric mean: {figure(totals.geomean, 'x')}"
        if totals.tasks_with_winner < totals.tasks:
            mean += f" with 1x for a task without a winner, and {figure(totals.geomean_of_winners, 'x')} of the winners"
        above = ", ".join(f"{threshold}x: {share(value)}" for threshold, value in totals.share_above.items())
        lines += [f"{mean}.", f"Tasks above {above}."]
    return "\n".join(lines)


def _failures(run: Leaderboard) -> str:
    lines = []
    for group in failures(run.entries):
        lines.append(f"  {group.total:,} {group.status}")
        for cause in group.causes[:MAX_CAUSES]:
            lines.append(f"    {len(cause.attempts):,}: {cause.words} (as attempt {cause.attempts[0].id})")
        if rest := group.causes[MAX_CAUSES:]:
            lines.append(f"    and {counted(len(rest), 'other cause')}")
    return "\n".join(["Failures", *lines]) if lines else ""


def _ranking(task: TaskLeaderboard) -> str:
    rows = [
        {
            "rank": task.rank_of(summary),
            "attempt": str(summary.id),
            "origin": summary.origin,
            "status": task.place_of(summary) or summary.status,
            "µs": figure(summary.time_us),
            "interval": span(summary.interval_us),
            "speedup": figure(summary.speedup, "x"),
            "vs seed": figure(task.over_seed(summary), "x"),
            "peak": memory(summary.peak_bytes),
            "KernelBench": score_cell(summary),
            "marks": ", ".join(task.cautions(summary)),
            IDEA_COLUMN: _idea_or_fault(summary),
        }
        for summary in task.best_first
    ]
    return table(filled(rows), IDEA_COLUMN)


def _tree_rows(task: TaskLeaderboard) -> list[Row]:
    rows = []
    indents: list[str] = []
    for summary, depth, is_last in lineage.walk(task.entries.values()):
        indents[max(0, depth - 1) :] = ["  " if is_last else "│ "] if depth else []
        branch = "".join(indents[: min(depth, MAX_DRAWN_DEPTH) - 1]) + ("└ " if is_last else "├ ") if depth else ""
        rows.append(
            {
                "attempt": f"{branch}{summary.id}",
                "move": summary.intent or summary.origin,
                "from": "+".join(str(number) for number in (summary.parent, summary.other_parent) if number),
                "status": task.place_of(summary) or summary.status,
                "speedup": figure(summary.speedup, "x"),
                "peak": memory(summary.peak_bytes) if summary.prefer == "memory" else "",
                "marks": ", ".join(task.cautions(summary)),
                IDEA_COLUMN: _idea_or_fault(summary),
            }
        )
    return rows


def _idea_or_fault(summary: AttemptSummary) -> str:
    return " ".join((demangled(summary.reason) if summary.failed else summary.idea)[:MAX_CELL].split())
