"""Chooses what to ask for next. A policy sees open requests too, so that those of one round differ.

It never gives a `barred` move, which is one whose prompt does not fit. A proposal is always left.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from kernelkiln.pipeline.search.nodes import Node, champion
from kernelkiln.records import Intent, Policy

# A design that two repairs have not mended is seldom mended by a third.
MAX_REPAIRS = 2
# Each kind's chance of a new best before any is tried. Depth comes first.
PRIORS: dict[Intent, float] = {"speed_up": 0.5, "merge": 0.35, "propose": 0.3}
PRIOR_TRIES = 2
# What each later request leaves of a try's weight, so that a kind that failed early gets another turn.
MEMORY = 0.8
# What each child that did not beat it takes from a kernel's promise, and what an approach's runners-up keep of theirs.
FATIGUE, RUNNER_UP = 0.5, 0.6
# A merge needs a second kernel that is this much faster at some shape, or another approach this near overall.
SHAPE_GAIN, NEAR = 0.03, 0.15


class Move(NamedTuple):
    intent: Intent
    parent: int | None = None
    other_parent: int | None = None


def best_of_n(nodes: Sequence[Node], barred: Collection[Move]) -> Move:
    return Move("propose")


def chain(nodes: Sequence[Node], barred: Collection[Move]) -> Move:
    """Always the latest code, better or worse."""
    last = next((node for node in reversed(nodes) if node.origin == "model" and node.has_kernel), None)
    move = Move("propose")
    if last and last.time_us:
        tuned = champion([last, *(node for node in nodes if node.origin == "tuned" and node.parent == last.id)])
        move = Move("speed_up", (tuned or last).id)
    elif last and (last.is_mendable or last.is_advised):
        move = Move("repair", last.id)
    return Move("propose") if move in barred else move


def tree(nodes: Sequence[Node], barred: Collection[Move]) -> Move:
    """A repair if one is due. Otherwise the kind of move that has been paying, on the kernel with most promise."""
    family = _Family(nodes)
    if repair := next((move for move in family.repairs() if move not in barred), None):
        return repair
    best = champion(family.candidates)
    # The model starts with designs of its own, even where there is a seed.
    if not best or not any(node.origin == "model" and not node.is_waiting for node in nodes):
        return Move("propose")
    promising = sorted(family.candidates, key=lambda node: -family.promise(node, best))
    moves = [*(Move("speed_up", node.id) for node in promising), Move("propose")]
    if partner := family.partner(best):
        moves.append(Move("merge", best.id, partner.id))
    chances = family.chances()
    return max((move for move in moves if move not in barred), key=lambda move: chances[move.intent])


POLICIES: dict[Policy, Callable[[Sequence[Node], Collection[Move]], Move]] = {
    "tree": tree,
    "chain": chain,
    "best_of_n": best_of_n,
}


class _Family:
    """An approach is all that descends from one seed or proposal. A try is a request with its repairs and tuning."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._nodes = {node.id: node for node in nodes}
        self._approach: dict[int, int] = {}
        self._try: dict[int, int] = {}
        self._outcomes: dict[int, Node] = {}
        for node in nodes:
            parent = node.parent if node.parent in self._nodes else None
            self._approach[node.id] = self._approach[parent] if parent else node.id
            goes_on = node.intent == "repair" or node.origin == "tuned"
            first = self._try[node.id] = self._try[parent] if parent and goes_on else node.id
            if node.same_as not in self._nodes and node.improves_on(self._outcomes.get(first)):
                self._outcomes[first] = node
        self.candidates = sorted(self._outcomes.values(), key=lambda node: node.id)
        self._leaders: dict[int, Node] = {}
        for node in self.candidates:
            if node.improves_on(self._leaders.get(self._approach[node.id])):
                self._leaders[self._approach[node.id]] = node
        self._fruitless = Counter(
            node.parent
            for node in nodes
            if node.intent == "speed_up" and not self._beats(node.id, self._nodes.get(node.parent or 0))
        )

    def repairs(self) -> Iterator[Move]:
        parents = {node.parent for node in self._nodes.values()}
        repaired = Counter(self._try[node.id] for node in self._nodes.values() if node.intent == "repair")
        for node in reversed(self._nodes.values()):
            parent = self._nodes.get(node.parent or 0)
            # Advice may be about no fault at all, so a model that has heard it and kept its design is not asked again.
            advised = node.is_advised and not (node.intent == "repair" and parent and parent.is_advised)
            is_open = node.origin == "model" and node.id not in parents
            if is_open and (node.is_mendable or advised) and repaired[self._try[node.id]] < MAX_REPAIRS:
                yield Move("repair", node.id)

    def promise(self, node: Node, best: Node) -> float:
        nearness = 1 if node is best else min(0.99, (best.time_us or 0) / (node.time_us or 1)) ** 2
        leads = node is best or self._leaders[self._approach[node.id]] is node
        return nearness * (1 if leads else RUNNER_UP) / (1 + FATIGUE * self._fruitless[node.id])

    def partner(self, best: Node) -> Node | None:
        merged = [{node.parent, node.other_parent} for node in self._nodes.values() if node.intent == "merge"]
        ancestors = self._ancestors(best)

        def gain(node: Node) -> float:
            return max(1 - own / theirs for own, theirs in zip(node.shapes_us, best.shapes_us, strict=False))

        def brings_something(node: Node) -> bool:
            is_other = self._approach[node.id] not in {self._approach[number] for number in ancestors}
            is_near = (node.time_us or 0) <= (1 + NEAR) * (best.time_us or 0)
            return gain(node) > SHAPE_GAIN or (is_other and is_near)

        fresh = (node for node in self.candidates if node is not best and {best.id, node.id} not in merged)
        return max(filter(brings_something, fresh), key=gain, default=None)

    def chances(self) -> dict[Intent, float]:
        """An open request counts as one that did not pay."""
        paid, tried = dict.fromkeys(PRIORS, 0.0), dict.fromkeys(PRIORS, 0.0)
        best = None
        for node in self._nodes.values():
            if pays := self._beats(node.id, best):
                best = self._outcomes[node.id]
            if node.intent and node.intent in PRIORS:
                paid, tried = ({kind: MEMORY * count for kind, count in counts.items()} for counts in (paid, tried))
                paid[node.intent] += pays
                tried[node.intent] += 1
        return {
            kind: (paid[kind] + PRIOR_TRIES * prior) / (tried[kind] + PRIOR_TRIES) for kind, prior in PRIORS.items()
        }

    def _beats(self, first: int, other: Node | None) -> bool:
        return first in self._outcomes and self._outcomes[first].improves_on(other)

    def _ancestors(self, node: Node) -> set[int]:
        """Itself among them."""
        found = {node.id}
        for earlier in reversed(self._nodes.values()):
            if earlier.id in found:
                found.update(
                    number for number in (earlier.parent, earlier.other_parent) if number in self._nodes and number
                )
        return found
