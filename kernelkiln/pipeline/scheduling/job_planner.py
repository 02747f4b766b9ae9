"""The work that a task has for the pool, as far as this machine can do it."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from kernelkiln.evaluator.service import Machine, jobs
from kernelkiln.pipeline.search.nodes import Node, champion
from kernelkiln.pipeline.search.tree import Tree
from kernelkiln.records import Settings
from kernelkiln.runs import ranking

# Tuning can gain a fifth and seldom more, so it is for the few kernels that are this near the best.
TUNED_PLACES, TUNED_MARGIN = 3, 0.25


class Step(NamedTuple):
    kind: Literal["prepare", "evaluate", "tune", "diagnose", "score", "confirm", "sanitize"]
    attempts: tuple[int, ...] = ()

    @property
    def informs_the_search(self) -> bool:
        return self.kind not in ("score", "confirm", "sanitize")

    @property
    def goes_beside_others(self) -> bool:
        """The other steps rewrite verdicts, so a task has one of them at a time."""
        return self.kind in ("evaluate", "score")


class JobPlanner:
    def __init__(self, settings: Settings, machine: Machine, confirms: bool, judges: bool) -> None:
        self._settings, self._machine, self._confirms, self._judges = settings, machine, confirms, judges
        self.profiles = settings.profile
        self.set_aside: set[Step] = set()
        """Those that are not to be tried again by this command."""

    def needs_preparing(self, tree: Tree) -> bool:
        lacks_facts = not tree.facts or tree.facts.lacks_writes
        return not tree.error and (lacks_facts or bool(self._machine.environment and not tree.baselines))

    def steps(self, tree: Tree) -> Iterator[Step]:
        """The most pressing first. Every step but a score builds on the verdicts."""
        if self.needs_preparing(tree):
            yield Step("prepare")
        elif self._judges and tree.is_usable:
            own = [] if tree.error else list(self._judging(tree))
            yield from (step for step in own if step.informs_the_search)
            yield from (step for step in self._scores(tree) if step not in self.set_aside)
            yield from (step for step in own if not step.informs_the_search)

    def _judging(self, tree: Tree) -> Iterator[Step]:
        verdicts = [Step("evaluate", (node.id,)) for node in tree.nodes.values() if self._needs_verdict(node)]
        if due := [step for step in verdicts if step not in self.set_aside]:
            yield from due
        elif self._machine.environment and (
            step := next((s for s in self._later(tree) if s not in self.set_aside), None)
        ):
            yield step

    def job(self, tree: Tree, step: Step) -> jobs.Job:
        if step.kind == "prepare":
            return jobs.Prepare(task=tree.task)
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
            "sanitize": {"kernel": first.kernel, "verdict": first.verdict},
        }
        common = {"kind": step.kind, "task": tree.task, "facts": tree.facts, "timeout": self._settings.timeout}
        cubins = tree.cubins([found.kernel for found in attempts])
        return jobs.JOBS.validate_python(common | own[step.kind] | {"cubins": cubins})

    def _needs_verdict(self, node: Node) -> bool:
        if not (node.has_kernel and self._machine.can_build) or node.same_as:
            return False
        if node.status == "needs_build" or node.built_for not in (None, self._machine.gpu.capability):
            return True
        here = self._machine.environment
        return here is not None and (node.is_provisional or node.built_with not in (None, here.nvrtc))

    def _scores(self, tree: Tree) -> Iterator[Step]:
        """After the verdict, which has built the kernel."""
        for node in tree.nodes.values() if self._settings.protocol and self._machine.environment else ():
            is_due = node.origin == "model" and node.has_kernel and not node.is_scored
            if is_due and (tree.error or not self._needs_verdict(node)):
                yield Step("score", (node.id,))

    def _later(self, tree: Tree) -> Iterator[Step]:
        nodes = list(tree.nodes.values())
        if self._settings.tune > 1:
            # A seed is a baseline, so it is tuned however it stands.
            seed = champion(node for node in nodes if node.origin == "seed")
            limit_us = (1 + TUNED_MARGIN) * ((tree.champion and tree.champion.time_us) or 0)
            near = [
                node
                for node in ranking.rank(tree.visible)
                if node.origin != "tuned" and (node.time_us or 0) <= limit_us
            ]
            yield from (Step("tune", (node.id,)) for node in (*near[:TUNED_PLACES], seed) if node and node.can_be_tuned)
        best = tree.champion
        if self.profiles and best and not best.is_profiled:
            yield Step("diagnose", (best.same_as or best.id,))
        if self._confirms:
            yield from self._towards_a_winner(nodes)

    def _towards_a_winner(self, nodes: list[Node]) -> Iterator[Step]:
        if finalists := ranking.finalists(nodes):
            yield Step("confirm", tuple(node.id for node in finalists))
        elif leader := ranking.confirmed_leader(nodes):
            if not leader.sanitizer:
                yield Step("sanitize", (leader.id,))
            # One that went without it, or did not get through it, has another try in each command.
            for node in (leader, *ranking.shipped(leader, ranking.rank(nodes))) if self._machine.has_sanitizer else ():
                if node.sanitizer and node.sanitizer.state != "passed":
                    yield Step("sanitize", (node.id,))
            specialists = ranking.specialists(nodes)
            if unconfirmed := [node.id for node in specialists if not node.confirmed_in]:
                yield Step("confirm", (leader.id, *unconfirmed)[: ranking.MAX_FINALISTS])
            else:
                yield from (Step("sanitize", (node.id,)) for node in specialists)
