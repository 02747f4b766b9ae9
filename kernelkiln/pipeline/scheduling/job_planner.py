"""Lists the steps that a task needs next, as far as this machine can do them, and builds the job for each."""

from collections.abc import Iterator
from itertools import islice
from typing import Literal, NamedTuple

from kernelkiln.evaluator.service import Machine, jobs
from kernelkiln.pipeline.progress_log import ProgressLog
from kernelkiln.pipeline.search.tree import Tree, champion
from kernelkiln.records import Settings
from kernelkiln.runs import ranking
from kernelkiln.runs.attempt_summary import AttemptSummary

# Tuning can gain a fifth and seldom more, so only this many kernels, this near the best, are tuned.
TUNED_PLACES, TUNED_MARGIN = 3, 0.25


class Step(NamedTuple):
    kind: Literal["prepare", "evaluate", "tune", "diagnose", "score", "confirm", "sanitize"]
    attempts: tuple[int, ...] = ()

    @property
    def informs_search(self) -> bool:
        return self.kind not in ("score", "confirm", "sanitize")

    @property
    def can_run_concurrently(self) -> bool:
        """Whether other steps of the task may run meanwhile. Those that rewrite verdicts run one at a time."""
        return self.kind in ("evaluate", "score")


class JobPlanner:
    def __init__(self, settings: Settings, machine: Machine, confirms: bool, judges: bool, log: ProgressLog) -> None:
        self._settings, self._machine, self._confirms, self._judges = settings, machine, confirms, judges
        self._log, self._profiles = log, settings.profile
        self._dropped: set[Step] = set()

    def drop_if_futile(self, tree: Tree, step: Step, result: jobs.JobResult) -> bool:
        """Drops a finished step that this command should not try again, and returns whether it did."""
        if not isinstance(result, jobs.JobFailed):
            if step.kind != "sanitize":  # a sanitizer that is installed may still be unable to run
                return False
        elif result.cause == "missing_tool" and step.kind == "diagnose":
            if self._profiles:
                self._log.add(f"Diagnoses go without Nsight Compute: {result.reason}")
            self._profiles = False
        elif result.cause == "missing_tool" and step.attempts:
            self._log.add(f"{tree.name}: attempt {step.attempts[0]} waits. {result.reason}")
        elif result.cause == "machine" and step.kind in ("tune", "diagnose"):
            self._log.add(f"{tree.name}: attempt {step.attempts[0]}: could not {step.kind} it. {result.reason}")
        else:
            return False
        self._dropped.add(step)
        return True

    def needs_preparing(self, tree: Tree) -> bool:
        lacks_facts = not tree.facts or tree.facts.lacks_writes
        return not tree.error and (lacks_facts or bool(self._machine.environment and not tree.baselines))

    def steps(self, tree: Tree) -> Iterator[Step]:
        """Yields the task's steps, the most urgent first. Every step but a score builds on the verdicts."""
        if self.needs_preparing(tree):
            yield Step("prepare")
        elif self._judges and tree.is_usable:
            own = [] if tree.error else list(self._judging_steps(tree))
            yield from (step for step in own if step.informs_search)
            yield from (step for step in self._scoring_steps(tree) if step not in self._dropped)
            yield from (step for step in own if not step.informs_search)

    def _judging_steps(self, tree: Tree) -> Iterator[Step]:
        verdicts = [Step("evaluate", (node.id,)) for node in tree.nodes.values() if self._needs_verdict(node)]
        if due := [step for step in verdicts if step not in self._dropped]:
            yield from due
        elif self._machine.environment:
            yield from islice((step for step in self._steps_after_verdicts(tree) if step not in self._dropped), 1)

    def job(self, tree: Tree, step: Step) -> jobs.Job:
        if step.kind == "prepare":
            # A task keeps the ranges that it began with, since its kernels were written for those.
            return jobs.Prepare(task=tree.task, infers_ranges=not (tree.facts or self._settings.protocol))
        first, *_ = attempts = [tree.attempt(number) for number in step.attempts]
        own: dict[str, dict[str, object]] = {
            "evaluate": {"kernel": first.kernel, "baselines": tree.baselines, "allowance": self._settings.tune},
            "tune": {"kernel": first.kernel, "allowance": self._settings.tune},
            "diagnose": {"kernel": first.kernel},
            "score": {"kernel": first.kernel},
            "confirm": {
                "finalists": [(found.kernel, found.verdict) for found in attempts],
                "baselines": tree.baselines,
            },
            "sanitize": {"kernel": first.kernel, "verdict": first.verdict, "times_sizes": True},
        }
        common = {"kind": step.kind, "task": tree.task, "facts": tree.facts, "timeout": self._settings.timeout}
        cubins = tree.cubins([found.kernel for found in attempts])
        return jobs.JOBS.validate_python(common | own[step.kind] | {"cubins": cubins})

    def _needs_verdict(self, node: AttemptSummary) -> bool:
        if not (node.has_kernel and self._machine.can_build) or node.same_as:
            return False
        if node.status == "needs_build" or node.built_for not in (None, self._machine.gpu.capability):
            return True
        here = self._machine.environment
        return here is not None and (node.is_provisional or node.built_with not in (None, here.nvrtc))

    def _scoring_steps(self, tree: Tree) -> Iterator[Step]:
        """Yields KernelBench's scoring of each sample, once the job for its verdict has built the kernel."""
        for node in tree.nodes.values() if self._settings.protocol and self._machine.environment else ():
            is_due = node.origin == "model" and node.has_kernel and not node.kernelbench
            if is_due and (tree.error or not self._needs_verdict(node)):
                yield Step("score", (node.id,))

    def _steps_after_verdicts(self, tree: Tree) -> Iterator[Step]:
        nodes, best = list(tree.nodes.values()), tree.champion
        if self._settings.tune > 1:
            # A seed is a baseline, so the best one is tuned whatever its rank.
            seed = champion(node for node in nodes if node.origin == "seed")
            limit_us = (1 + TUNED_MARGIN) * ((best.time_us or 0) if best else 0)
            # Under --prefer memory, a faster kernel that needs more memory cannot win.
            tier = ranking.tiers(tree.visible)
            untuned = (node for node in ranking.rank(tree.visible) if node.origin != "tuned" and tier[node.id] == 0)
            near = [node for node in untuned if (node.time_us or 0) <= limit_us][:TUNED_PLACES]
            yield from (Step("tune", (node.id,)) for node in (*near, seed) if node and node.id in tree.tunable)
        if self._profiles and best and not best.is_profiled:
            yield Step("diagnose", (best.same_as or best.id,))
        if self._confirms:
            yield from self._verification_steps(nodes)

    def _verification_steps(self, nodes: list[AttemptSummary]) -> Iterator[Step]:
        if finalists := ranking.finalists(nodes):
            yield Step("confirm", tuple(node.id for node in finalists))
        elif leader := ranking.confirmed_leader(nodes):
            if not leader.sanitizer:
                yield Step("sanitize", (leader.id,))
            # A shipping kernel whose sanitizing was unavailable or incomplete gets another try in each command.
            for node in (leader, *ranking.shipped(leader, ranking.rank(nodes))) if self._machine.has_sanitizer else ():
                if node.sanitizer and node.sanitizer.state != "passed":
                    yield Step("sanitize", (node.id,))
            specialists = ranking.specialists(nodes)
            if unconfirmed := [node.id for node in specialists if not node.confirmed_in]:
                yield Step("confirm", (leader.id, *unconfirmed)[: ranking.MAX_FINALISTS])
            else:
                yield from (Step("sanitize", (node.id,)) for node in specialists)
