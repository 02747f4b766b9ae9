"""What `show` prints for a run, a task, an attempt and a comparison."""

from collections import Counter

from kernelkiln.records import Verdict
from kernelkiln.runs import lineage
from kernelkiln.runs.attempt_detail import AttemptDetail
from kernelkiln.runs.attempt_summary import AttemptSummary
from kernelkiln.runs.comparison import Comparison
from kernelkiln.runs.failure_causes import MAX_CAUSES, failures
from kernelkiln.runs.kernelbench.figures import figures_of
from kernelkiln.runs.kernelbench.text import figures_text, score_cell, score_lines
from kernelkiln.runs.leaderboard import Leaderboard, TaskLeaderboard
from kernelkiln.runs.spending import amount
from kernelkiln.runs.totals import Totals
from kernelkiln.runs.views.demangle import demangled
from kernelkiln.runs.views.run_summary import finding, findings, footnotes
from kernelkiln.runs.views.tables import Row, counted, figure, remarks, shape_rows, share, span
from kernelkiln.runs.views.terminal import filled, one_line, table, verdict_text

# Past this a run's rankings would bury its overview, and each is left to `show RUN TASK`.
MAX_ATTEMPTS_LISTED = 200
# A deeper branch is drawn no further right, and its "from" column says where it hangs.
MAX_DRAWN_DEPTH = 12
MAX_CELL = 400
STORY, NOTE = "idea, or fault", "note"


def run_text(board: Leaderboard) -> str:
    is_small = len(board.entries) <= MAX_ATTEMPTS_LISTED
    last_words = findings(board) if is_small else footnotes(board)
    sections = [f"{one_line(name)}\n{_ranking(part)}" for name, part in board.tasks.items() if is_small]
    overview = [_overview_row(part) | ({} if is_small else _note(part)) for part in board.tasks.values()]
    sections.append(f"Winners\n{table(filled(overview), NOTE)}")
    sections += [
        _failures(board),
        "\n".join(_totals(Totals.of(board))),
        "\n".join(last_words),
        _kernelbench(board),
    ]
    sections.append("Add a task's name for its ranking, tree and shapes, or an attempt's number for its code.")
    return "\n\n".join(filter(None, sections))


def task_text(board: Leaderboard, part: TaskLeaderboard, verdict: Verdict | None) -> str:
    """The verdict is its leader's."""
    tree = table(filled(_tree_rows(part)), STORY)
    sections = [f"{one_line(part.name)}\n{_ranking(part)}", f"Lineage\n{tree}" * bool(part.entries)]
    if part.leader and verdict:
        who = "winner" if part.winner else "leader, which has not won yet"
        lines = [f"The {who}, attempt {part.leader.id}, by shape", table(shape_rows(verdict))]
        sections.append("\n".join([*lines, *(f"  {line}" for line in remarks(verdict))]))
    sections += [_failures(board), "\n".join([f"{one_line(part.name)}: {finding(part)}", *footnotes(board)])]
    sections.append(_kernelbench(board))
    return "\n\n".join(filter(None, sections))


def attempt_text(dossier: AttemptDetail) -> str:
    attempt, entry, part = dossier.attempt, dossier.entry, dossier.part
    origin = f", {attempt.intent}" if attempt.intent else ""
    origin += f" of attempt {attempt.parent}" if attempt.parent else ""
    origin += f" and {attempt.other_parent}" if attempt.other_parent else ""
    origin += f", with the code and verdict of {attempt.same_as}" if attempt.same_as else ""
    place = ", ".join(filter(None, [part.rank_of(entry) and f"Rank {part.rank_of(entry)}", part.place_of(entry)]))
    heading = [
        f"Attempt {attempt.id} of {one_line(attempt.task)}{origin} [{part.provenance(entry)}]",
        one_line(attempt.idea),
        place + "".join(f" [{caution}]" for caution in part.cautions(entry)),
        dossier.command and f"To judge it again: {dossier.command}",
    ]
    outcome = verdict_text(attempt.verdict) if attempt.verdict else f"{attempt.status} {attempt.reason}"
    if tuned := dossier.tuned:
        outcome += f"\nAttempt {tuned.id} has the tuned values. This one's code and figures are from before tuning."
    outcome = "\n".join([outcome, *score_lines(entry, part.error)])
    texts = dict(attempt.kernel.files) if attempt.kernel else {}
    texts |= {f"diff against attempt {parent}": diff or "The same code." for parent, diff in dossier.diffs.items()}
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
            "A over B": figure(match.speedup, "x") * (match.outcome != "same"),
            **_side("A", match.first),
            **_side("B", match.second),
            "why": match.why,
        }
        for match in comparison.matches
    ]
    runs = (("A", comparison.first), ("B", comparison.second))
    counts = Counter(match.outcome for match in comparison.matches)
    tally = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
    return "\n".join(
        [
            *(f"{side}: {board.folder}, {board.environment or 'not judged on a GPU'}" for side, board in runs),
            f"\n{table(filled(rows))}\n",
            f"A against B: {tally or 'no tasks'}. Winners whose intervals overlap are the same.",
        ]
    )


def _kernelbench(board: Leaderboard) -> str:
    return figures_text(figures) if (figures := figures_of(board)) else ""


def _side(side: str, part: TaskLeaderboard | None) -> Row:
    cells = ["", "", "", "", ""]
    if part and (best := part.leader):
        marks = ", ".join(_leader_marks(part, best))
        cells = [str(best.id), figure(best.time_us), span(best.interval_us), figure(best.speedup, "x"), marks]
    heads = (f"{side} {head}" for head in ("attempt", "µs", "interval", "vs PyTorch", "marks"))
    return dict(zip(heads, cells, strict=True))


def _leader_marks(part: TaskLeaderboard, leader: AttemptSummary) -> list[str]:
    return [*filter(None, [part.doubt]), *part.cautions(leader)]


def _overview_row(part: TaskLeaderboard) -> Row:
    best, spent = part.leader, part.spending.money
    nothing = "cannot be used" if part.error else "nothing has passed"
    return {
        "task": part.name,
        "attempt": str(best.id) if best else "",
        "origin": ("tuned " * (best.origin == "tuned") + part.source_of(best).origin) if best else "",
        "µs": figure(best.time_us if best else None),
        "vs eager": figure(best.over_eager if best else None, "x"),
        "vs compile": figure(best.over_compile if best else None, "x"),
        "speedup": figure(best.speedup if best else None, "x"),
        "vs seed": figure(part.over_seed(best) if best else None, "x"),
        "of limit": share(best.share_of_limit if best else None),
        "passed": f"{part.statuses['passed']}/{len(part.entries)}",
        "cost": "" if spent is None else amount(spent),
        "marks": ", ".join(_leader_marks(part, best)) if best else nothing,
    }


def _note(part: TaskLeaderboard) -> Row:
    """What the lines under a small run's table would say."""
    return {NOTE: (part.error or (f"stopped: {part.stopped}" if part.stopped else ""))[:MAX_CELL]}


def _totals(totals: Totals) -> list[str]:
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
        above = ", ".join(f"{bar}x: {share(part)}" for bar, part in totals.share_above.items())
        lines += [f"{mean}.", f"Tasks above {above}."]
    return lines


def _failures(board: Leaderboard) -> str:
    lines = []
    for group in failures(board.entries):
        lines.append(f"  {group.total:,} {group.status}")
        for cause in group.causes[:MAX_CAUSES]:
            lines.append(f"    {len(cause.attempts):,}: {cause.words} (as attempt {cause.attempts[0].id})")
        if rest := group.causes[MAX_CAUSES:]:
            lines.append(f"    and {counted(len(rest), 'other cause')}")
    return "\n".join(["Failures", *lines]) if lines else ""


def _ranking(part: TaskLeaderboard) -> str:
    rows = [
        {
            "rank": part.rank_of(entry),
            "attempt": str(entry.id),
            "origin": entry.origin,
            "status": part.place_of(entry) or entry.status,
            "µs": figure(entry.time_us),
            "interval": span(entry.interval_us),
            "speedup": figure(entry.speedup, "x"),
            "vs seed": figure(part.over_seed(entry), "x"),
            "KernelBench": score_cell(entry),
            "marks": ", ".join(part.cautions(entry)),
            STORY: _story(entry),
        }
        for entry in part.best_first
    ]
    return table(filled(rows), STORY)


def _tree_rows(part: TaskLeaderboard) -> list[Row]:
    rows = []
    stems: list[str] = []
    for entry, depth, is_last in lineage.walk(part.entries.values()):
        stems[max(0, depth - 1) :] = ["  " if is_last else "│ "] * bool(depth)
        twig = "".join(stems[: min(depth, MAX_DRAWN_DEPTH) - 1]) + ("└ " if is_last else "├ ") if depth else ""
        rows.append(
            {
                "attempt": f"{twig}{entry.id}",
                "move": entry.intent or entry.origin,
                "from": "+".join(str(number) for number in (entry.parent, entry.other_parent) if number),
                "status": part.place_of(entry) or entry.status,
                "speedup": figure(entry.speedup, "x"),
                "marks": ", ".join(part.cautions(entry)),
                STORY: _story(entry),
            }
        )
    return rows


def _story(entry: AttemptSummary) -> str:
    return " ".join((demangled(entry.reason) if entry.failed else entry.idea)[:MAX_CELL].split())
