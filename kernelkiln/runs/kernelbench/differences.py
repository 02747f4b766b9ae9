"""Where KernelBench's rules and the judge disagree about a sample, and why."""

from typing import Literal, NamedTuple

from kernelkiln.records import Score
from kernelkiln.runs.attempt_summary import AttemptSummary
from kernelkiln.runs.kernelbench.samples import claimed_speedup, is_above
from kernelkiln.runs.views.tables import figure

DifferenceKind = Literal[
    "judge_refuses", "judge_accepts", "not_judged", "judge_not_faster", "judge_faster", "sizes_differ"
]
HEADINGS: dict[DifferenceKind, str] = {
    "judge_refuses": "Correct by KernelBench's rules, and refused by the judge",
    "judge_accepts": "Not correct by KernelBench's rules, and passed by the judge",
    "not_judged": "Correct by KernelBench's rules, on a task that the judge cannot use",
    "judge_not_faster": "Faster by KernelBench's rules, and not by the judge",
    "judge_faster": "Faster by the judge, and not by KernelBench's rules",
    "sizes_differ": "On the same side of PyTorch, by very different amounts",
}
# Two honest timers of one call seldom differ by more than a fifth.
NOTABLE_RATIO = 1.5
OTHER_MODE = " KernelBench runs the task in training mode, and the judge in eval mode."


class Difference(NamedTuple):
    kind: DifferenceKind
    reason: str


def difference(entry: AttemptSummary, task_error: str | None) -> Difference | None:
    """None where they agree, or where either has yet to speak."""
    if not (score := entry.kernelbench):
        return None
    if task_error:
        return Difference("not_judged", task_error) if score.correct else None
    mode = OTHER_MODE * score.in_other_mode
    if score.correct and entry.failed:
        return Difference("judge_refuses", f"{entry.status}: {entry.reason}{mode}")
    if entry.status != "passed":
        return None
    if not score.correct:
        return Difference("judge_accepts", score.reason + mode)
    if kind := _of_speeds(entry):
        return Difference(kind, _why_speeds_differ(entry, score, kind) + mode)
    return None


def _of_speeds(entry: AttemptSummary) -> DifferenceKind | None:
    claimed = claimed_speedup(entry)
    if (claimed > 1) != is_above(entry, 1):
        return "judge_not_faster" if claimed > 1 else "judge_faster"
    is_far = claimed and entry.speedup and not 1 / NOTABLE_RATIO <= claimed / entry.speedup <= NOTABLE_RATIO
    return "sizes_differ" if is_far else None


def _why_speeds_differ(entry: AttemptSummary, score: Score, kind: DifferenceKind) -> str:
    if not score.speedup:
        return f"KernelBench's rules give it no speedup. {score.reason}"
    both = f"{figure(score.speedup, 'x')} there, and {figure(entry.speedup, 'x')} here."
    over_eager, own_us = entry.over_eager or 0, figure(entry.time_us)
    if kind == "judge_not_faster" and "ties PyTorch" in entry.marks and over_eager <= NOTABLE_RATIO:
        return f"{both} It ties with PyTorch: their intervals overlap."
    agree_on_eager = over_eager > 1 if kind == "judge_not_faster" else over_eager * NOTABLE_RATIO >= score.speedup
    if agree_on_eager and score.speedup > (entry.speedup or 0) and (entry.over_compile or over_eager) < over_eager:
        return f"{both} It is {figure(over_eager, 'x')} eager here too, but the judge's baseline is torch.compile."
    if len(entry.shapes_us) > 1:
        return f"{both} KernelBench times the file's own sizes, and the judge takes a mean over the task's shapes."
    return (
        f"{both} Its timer counts the host's time between launches, and gives {figure(score.time_us)} µs against "
        f"eager's {figure(score.eager_us)}. Device time is {own_us} µs against "
        f"{figure(entry.rivals.eager_us if entry.rivals else None)}."
    )
