"""How many replies each task gets. One that has nothing left to gain stops, and the others get what it leaves."""

from kernelkiln.pipeline.search.tree import Tree
from kernelkiln.records import RECORDED_MODEL, Settings
from kernelkiln.runs import ranking

# Of --attempts. Or one task that no reply gets right would take all that is spare.
MAX_STRETCH = 3


class AttemptQuota:
    """The policies that are there to compare with get exactly their count."""

    def __init__(self, settings: Settings) -> None:
        self._attempts, self._patience = settings.attempts, settings.patience
        self._stops_early = settings.policy == "tree" and settings.patience > 0 and settings.model != RECORDED_MODEL
        self._balances: dict[str, int] = {}
        self.spare = 0

    def why_stopped(self, tree: Tree) -> str | None:
        best = tree.champion
        if not (self._stops_early and best):
            return None
        if best.is_at_limit and not _has_soft_floor(tree):
            return "it is at the hardware's limit"
        since = sum(node.origin == "model" and node.id > best.id and not node.is_waiting for node in tree.visible)
        return f"no gain in {since} replies" if since >= self._patience else None

    def note(self, tree: Tree) -> None:
        """A task gives only once its winner stands, since a leader that is refused sets it going again."""
        balance = self._attempts - tree.asked
        if balance > 0 and not (self.why_stopped(tree) and _is_settled(tree)):
            balance = 0
        self.spare += balance - self._balances.get(tree.name, 0)
        self._balances[tree.name] = balance

    def has_own(self, tree: Tree) -> bool:
        return tree.asked < self._attempts

    def may_borrow(self, tree: Tree) -> bool:
        return self._stops_early and tree.asked < MAX_STRETCH * self._attempts


def _has_soft_floor(tree: Tree) -> bool:
    return bool(tree.facts and tree.baselines and any(map(tree.baselines.has_soft_floor, tree.facts.shapes.values())))


def _is_settled(tree: Tree) -> bool:
    nodes = list(tree.nodes.values())
    return ranking.is_settled(nodes) and not any(node.is_waiting for node in nodes)
