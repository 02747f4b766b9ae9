"""Chooses what to ask for next. A policy sees open requests too, so that the requests of one round differ.

A policy never returns a `barred` move, which is one whose prompt does not fit. It can always fall back on a proposal.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from kernelkiln.pipeline.search.tree import champion, improves_on
from kernelkiln.records import Intent, Policy, is_leaner
from kernelkiln.runs import lineage
from kernelkiln.runs.attempt_summary import AttemptSummary

# A design that two repairs have not fixed is seldom fixed by a third.
MAX_REPAIRS = 2
# The prior chance that each intent gives a new best, worth PRIOR_TRIES tries. Improving a good kernel comes first.
PRIORS: dict[Intent, float] = {"speed_up": 0.5, "merge": 0.35, "propose": 0.3}
PRIOR_TRIES = 2
# Each later request multiplies a try's weight by this, so that an intent that failed early gets another turn.
DECAY = 0.8
# A kernel's priority as a parent is divided by 1 + FAILED_CHILD_PENALTY for each speed-up of it that was no better,
# and multiplied by RUNNER_UP_WEIGHT unless it is the best of its approach.
FAILED_CHILD_PENALTY, RUNNER_UP_WEIGHT = 0.5, 0.6
# A merge needs a second kernel that is this much faster at some shape, or another approach this near overall.
SHAPE_GAIN, NEAR = 0.03, 0.15


class Move(NamedTuple):
    """What to ask for: an intent, and the attempts to start from."""

    intent: Intent
    parent: int | None = None
    other_parent: int | None = None


def best_of_n(nodes: Sequence[AttemptSummary], barred: Collection[Move]) -> Move:
    return Move("propose")


def chain(nodes: Sequence[AttemptSummary], barred: Collection[Move]) -> Move:
    """Always builds on the latest code, whether it was better or worse."""
    last = next((node for node in reversed(nodes) if node.origin == "model" and node.has_kernel), None)
    move = Move("propose")
    if last and last.time_us:
        tuned = champion([last, *(node for node in nodes if node.origin == "tuned" and node.parent == last.id)])
        move = Move("speed_up", (tuned or last).id)
    elif last and (last.is_repairable or last.is_advised):
        move = Move("repair", last.id)
    return Move("propose") if move in barred else move


def tree(nodes: Sequence[AttemptSummary], barred: Collection[Move]) -> Move:
    """Repairs if a repair is due. Otherwise takes the intent that has been succeeding, on the best parent for it."""
    history = _SearchHistory(nodes)
    if repair := next((move for move in history.repairs() if move not in barred), None):
        return repair
    best = champion(history.candidates)
    # The model starts with designs of its own, even where there is a seed.
    if not best or not any(node.origin == "model" and not node.waiting for node in nodes):
        return Move("propose")
    parents = sorted(history.candidates, key=lambda node: -history.priority(node, best))
    moves = [*(Move("speed_up", node.id) for node in parents), Move("propose")]
    if merge_partner := history.merge_partner(best):
        moves.append(Move("merge", best.id, merge_partner.id))
    success_rates = history.success_rates()
    return max((move for move in moves if move not in barred), key=lambda move: success_rates[move.intent])


def _needs_more_memory(node: AttemptSummary, best: AttemptSummary) -> bool:
    return node.prefer == "memory" and is_leaner(best.peak_bytes, node.peak_bytes)


def _share_of_best(node: AttemptSummary, best: AttemptSummary) -> float:
    """Returns the best kernel's figure over this one's: that of peak memory if it sets them apart, or else of time."""
    if _needs_more_memory(node, best):
        return (best.peak_bytes or 0) / (node.peak_bytes or math.inf)
    return (best.time_us or 0) / (node.time_us or 1)


POLICIES: dict[Policy, Callable[[Sequence[AttemptSummary], Collection[Move]], Move]] = {
    "tree": tree,
    "chain": chain,
    "best_of_n": best_of_n,
}


class _SearchHistory:
    """Groups a task's attempts into approaches and tries.

    An approach is all that descends from one seed or proposal. A try is one request with its repairs and tuning.
    """

    def __init__(self, nodes: Sequence[AttemptSummary]) -> None:
        self._nodes = {node.id: node for node in nodes}
        self._approach: dict[int, int] = {}
        self._try: dict[int, int] = {}
        self._best_of_try: dict[int, AttemptSummary] = {}
        for node in nodes:
            parent = node.parent if node.parent in self._approach else None  # a rewritten request's may be newer
            self._approach[node.id] = self._approach[parent] if parent else node.id
            continues = node.intent == "repair" or node.origin == "tuned"
            first = self._try[node.id] = self._try[parent] if parent and continues else node.id
            if node.same_as not in self._nodes and improves_on(node, self._best_of_try.get(first)):
                self._best_of_try[first] = node
        self.candidates = sorted(self._best_of_try.values(), key=lambda node: node.id)
        self._leaders: dict[int, AttemptSummary] = {}
        for node in self.candidates:
            if improves_on(node, self._leaders.get(self._approach[node.id])):
                self._leaders[self._approach[node.id]] = node
        self._failed_children = Counter(
            node.parent
            for node in nodes
            if node.intent == "speed_up" and not self._try_beats(node.id, self._nodes.get(node.parent or 0))
        )

    def repairs(self) -> Iterator[Move]:
        parents = {node.parent for node in self._nodes.values()}
        repaired = Counter(self._try[node.id] for node in self._nodes.values() if node.intent == "repair")
        for node in reversed(self._nodes.values()):
            parent = self._nodes.get(node.parent or 0)
            # Advice may be about no fault at all, so a model that has heard it and kept its design is not asked again.
            advised = node.is_advised and not (node.intent == "repair" and parent and parent.is_advised)
            # A seed that is right at the named shapes is worth extending to the ranges.
            is_wanted = node.origin == "model" or (node.origin == "seed" and node.code == "in_range")
            is_open = is_wanted and node.id not in parents
            if is_open and (node.is_repairable or advised) and repaired[self._try[node.id]] < MAX_REPAIRS:
                yield Move("repair", node.id)

    def priority(self, node: AttemptSummary, best: AttemptSummary) -> float:
        nearness = 1 if node is best else min(0.99, _share_of_best(node, best)) ** 2
        leads = node is best or self._leaders[self._approach[node.id]] is node
        penalty = 1 + FAILED_CHILD_PENALTY * self._failed_children[node.id]
        return nearness * (1 if leads else RUNNER_UP_WEIGHT) / penalty

    def merge_partner(self, best: AttemptSummary) -> AttemptSummary | None:
        merged = [{node.parent, node.other_parent} for node in self._nodes.values() if node.intent == "merge"]
        ancestors = lineage.ancestry(best, self._nodes)

        def gain(node: AttemptSummary) -> float:
            return max(1 - own / theirs for own, theirs in zip(node.shapes_us, best.shapes_us, strict=False))

        def is_complementary(node: AttemptSummary) -> bool:
            is_other = self._approach[node.id] not in {self._approach[number] for number in ancestors}
            is_near = (node.time_us or 0) <= (1 + NEAR) * (best.time_us or 0)
            return gain(node) > SHAPE_GAIN or (is_other and is_near and not _needs_more_memory(node, best))

        fresh = (node for node in self.candidates if node is not best and {best.id, node.id} not in merged)
        return max(filter(is_complementary, fresh), key=gain, default=None)

    def success_rates(self) -> dict[Intent, float]:
        """Estimates each intent's chance of giving a new best. An open request counts as one that did not."""
        wins, tried = dict.fromkeys(PRIORS, 0.0), dict.fromkeys(PRIORS, 0.0)
        best = None
        for node in self._nodes.values():
            if succeeded := self._try_beats(node.id, best):
                best = self._best_of_try[node.id]
            if node.intent and node.intent in PRIORS:
                wins, tried = ({kind: DECAY * count for kind, count in counts.items()} for counts in (wins, tried))
                wins[node.intent] += succeeded
                tried[node.intent] += 1
        return {
            kind: (wins[kind] + PRIOR_TRIES * prior) / (tried[kind] + PRIOR_TRIES) for kind, prior in PRIORS.items()
        }

    def _try_beats(self, first: int, other: AttemptSummary | None) -> bool:
        return first in self._best_of_try and improves_on(self._best_of_try[first], other)
