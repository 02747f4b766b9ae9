"""Gathers what the views show of one attempt: its checks, its diffs and the command that judges it again."""

import difflib
import re
import shlex
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

from kernelkiln.records import DEFAULT_TIMEOUT, Attempt, Settings, Task, Verdict
from kernelkiln.runs.attempt_summary import AttemptSummary
from kernelkiln.runs.leaderboard import TaskLeaderboard

# Finding the shortest diff takes time that grows with the square of the lines, or worse.
MAX_DIFF_LINES = 4000
KERNEL_FUNCTION = re.compile(r"__global__(?>[^;{]{0,400}?\b(?!__)(\w+)\s*\()(?=[^;{]{0,2000}+\{)")
# A stored GPU name goes into a command only if it matches this. No other stored text goes into one.
GPU_NAME = re.compile(r"\w[\w. ]{0,40}", re.ASCII)
ATTRIBUTE = re.compile(r"__(?:launch_bounds|cluster_dims|maxnreg)__\s*\((?:[^()]|\([^()]{0,200}\)){0,200}\)")


class CheckResult(NamedTuple):
    state: Literal["passed", "failed", "doubt", "not done"]
    name: str
    detail: str


@dataclass(frozen=True)
class AttemptDetail:
    """A whole attempt with its task, its task's leaderboard and its parents."""

    run: Path
    settings: Settings
    task: Task
    part: TaskLeaderboard
    attempt: Attempt
    parents: tuple[Attempt, ...]

    @cached_property
    def entry(self) -> AttemptSummary:
        return AttemptSummary.of(self.attempt)

    @property
    def kernel_names(self) -> list[str]:
        """The kernels that the attempt was seen to launch, or else those that its source defines."""
        verdict, kernel = self.attempt.verdict, self.attempt.kernel
        results = verdict.results if verdict else ()
        launched = [launch.kernel.partition("<")[0] for result in results for launch in result.launches]
        source = "\n".join(kernel.files.values()) if kernel else ""
        return list(dict.fromkeys(launched or KERNEL_FUNCTION.findall(ATTRIBUTE.sub("", source))))

    @property
    def command(self) -> str | None:
        """The command that judges the attempt again as the run did."""
        if not self.attempt.kernel:
            return None
        return shlex.join(["kernelkiln", "eval", str(self.run), str(self.attempt.id), *self.eval_options])

    @property
    def eval_options(self) -> list[str]:
        """The options for those settings of the run that `eval` takes from neither the task nor the kernel."""
        timeout, gpu, verdict = self.settings.timeout, self.settings.gpu or "", self.attempt.verdict
        options = [] if timeout == DEFAULT_TIMEOUT else ["--timeout", f"{timeout:g}"]
        options += ["--gpu", gpu] if GPU_NAME.fullmatch(gpu) else []
        return [*options, "--sanitize"] if verdict and (verdict.sanitizer or verdict.sanitizer_tool) else options

    @property
    def tuned(self) -> AttemptSummary | None:
        """The attempt that holds the values which tuning chose for this one."""
        children = (child for child in self.part.entries.values() if child.parent == self.attempt.id)
        return next((child for child in children if child.origin == "tuned"), None)

    @cached_property
    def diffs(self) -> dict[int, str]:
        """A unified diff against each parent that has code, by the parent's id. It is empty if nothing changed."""
        return {
            parent.id: _diff(parent, self.attempt) for parent in self.parents if parent.kernel and self.attempt.kernel
        }

    @property
    def checks(self) -> list[CheckResult]:
        """The checks that the verdict records. None is assumed to have been made."""
        if not (verdict := self.attempt.verdict):
            return []
        advice = [CheckResult("doubt", "Emulation", text) for text in verdict.advice]
        if verdict.refused:
            where = " in emulation on the CPU" if verdict.emulated else ""
            name = verdict.status.replace("_", " ").capitalize() + where
            return [CheckResult("failed", name, verdict.reason), *advice]
        if not verdict.results:
            return [CheckResult("not done", "Not judged on a GPU", verdict.reason), *advice]
        return [
            CheckResult("passed", "Correct", verdict.reason),
            *_probes(verdict),
            _confirmation(verdict),
            _sanitizer(verdict),
            *(CheckResult("doubt", "Note", note) for note in verdict.notes),
        ]


def _probes(verdict: Verdict) -> list[CheckResult]:
    def named(outcome: str) -> str:
        found = (probe for probe in verdict.probes if probe.outcome == outcome)
        failed = outcome in ("wrong", "crashed")
        return "; ".join(f"{probe.name} ({probe.detail})" if failed else probe.name for probe in found)

    findings = [
        CheckResult("passed", "Right outside the task", named("right")),
        CheckResult("passed", "Declines outside the task", named("declined")),
        CheckResult("doubt", "Silently wrong outside the task", named("wrong")),
        CheckResult("doubt", "Crashes outside the task", named("crashed")),
        CheckResult("not done", "Not probed", named("not_tried")),
    ]
    return [finding for finding in findings if finding.detail]


def _confirmation(verdict: Verdict) -> CheckResult:
    if verdict.confirmed_in:
        return CheckResult(
            "passed", "Confirmed", "Timed again in a new process, interleaved with the fastest baseline."
        )
    return CheckResult("not done", "Unconfirmed", "Timed once. Only a task's leaders are timed again.")


def _sanitizer(verdict: Verdict) -> CheckResult:
    if not (found := verdict.sanitizer):
        return CheckResult(
            "not done", "Not sanitized", "compute-sanitizer runs only on kernels that an export would ship."
        )
    return CheckResult("passed" if found.state == "passed" else "doubt", "Sanitizer", found.detail)


def _diff(parent: Attempt, child: Attempt) -> str:
    assert parent.kernel and child.kernel
    lines: list[str] = []
    for name in dict.fromkeys([*child.kernel.files, *parent.kernel.files]):
        before, after = (_lines(kernel.files.get(name, "")) for kernel in (parent.kernel, child.kernel))
        names = f"attempt-{parent.id}/{name}", f"attempt-{child.id}/{name}"
        if before != after and max(len(before), len(after)) > MAX_DIFF_LINES:
            lines.append(f"{name} differs, and has over {MAX_DIFF_LINES:,} lines, which is too long to compare.")
        else:
            lines += difflib.unified_diff(before, after, *names, lineterm="")
    return "\n".join(lines)


def _lines(text: str) -> list[str]:
    return text.removesuffix("\n").split("\n") if text else []
