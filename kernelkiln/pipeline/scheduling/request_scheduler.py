"""Opens requests: for which task, when, and whether the budgets allow it."""

from collections.abc import Collection, Iterable

from kernelkiln.errors import SetupError
from kernelkiln.pipeline.budget import BudgetTracker
from kernelkiln.pipeline.llm.recorded import play_next
from kernelkiln.pipeline.progress_log import ProgressLog
from kernelkiln.pipeline.scheduling.job_planner import JobPlanner
from kernelkiln.pipeline.scheduling.outcomes import read_replies
from kernelkiln.pipeline.search.attempt_quota import AttemptQuota
from kernelkiln.pipeline.search.composer import Composer
from kernelkiln.pipeline.search.tree import Tree
from kernelkiln.records import RECORDED_MODEL, Attempt, Model, Settings


class RequestScheduler:
    """With `waits_for_gpu`, a kernel that needs a GPU holds up its task. A run that never met one does not wait."""

    def __init__(
        self,
        settings: Settings,
        agenda: JobPlanner,
        composer: Composer,
        purse: BudgetTracker,
        news: ProgressLog,
        waits_for_gpu: bool,
    ) -> None:
        self._settings, self._agenda, self._composer, self._purse = settings, agenda, composer, purse
        self._news, self._waits_for_gpu = news, waits_for_gpu
        self._allowances = AttemptQuota(settings)
        self._trees: set[Tree] = set()
        self._wanting: dict[Tree, None] = {}
        self._held: dict[Tree, None] = {}
        """Those that wait for spare attempts, or for the other tasks to be prepared."""
        self._unfit: set[Tree] = set()
        self._was_preparing = False
        self.shortfall: str | None = None
        self.failure: SetupError | None = None

    def count_in(self, trees: Iterable[Tree]) -> None:
        """Tasks that this command leaves alone have given and taken attempts too."""
        for tree in trees:
            self._allowances.note(tree)

    def notice(self, tree: Tree) -> None:
        self._trees.add(tree)
        self._wanting[tree] = None
        before = self._allowances.spare
        self._allowances.note(tree)
        if self._allowances.spare > max(0, before):
            self._release()

    def is_searching(self, tree: Tree) -> bool:
        return tree in self._wanting or any(node.status == "needs_reply" for node in tree.nodes.values())

    def wants_more(self, tree: Tree) -> bool:
        """It waits for room, or for the other tasks to be prepared."""
        return tree in self._wanting or (tree in self._held and self._allowances.has_own(tree))

    def why_stopped(self, tree: Tree) -> str | None:
        if tree in self._unfit:
            return "no prompt fits the model's context"
        stopped = self._allowances.why_stopped(tree)
        return stopped or (self.shortfall if self._allowances.has_own(tree) else None)

    def ask(self, room: float, is_preparing: bool) -> list[tuple[Tree, Attempt]]:
        """Opens up to `room` requests, for the tasks that have had fewest."""
        if self._was_preparing and not is_preparing:
            self._release()
        self._was_preparing = is_preparing
        opened: list[tuple[Tree, Attempt]] = []
        rounds: set[Tree] = set()
        while self._wanting and len(opened) < room:
            tree = min(self._wanting, key=lambda tree: tree.asked)
            if not self._wants(tree, tree in rounds):
                del self._wanting[tree]
            elif self._settings.model == RECORDED_MODEL:
                if played := play_next(tree):
                    read_replies(tree, self._news)
                    opened.append((tree, played))
                else:
                    del self._wanting[tree]
            elif attempt := self._open(tree, is_preparing):
                opened.append((tree, attempt))
                rounds.add(tree)
            elif tree in self._wanting:
                break  # for the budget
        return opened

    def shorten(self, tree: Tree, attempt: Attempt, model: Model, why: str) -> Attempt | None:
        """Writes a request again that the server refused as too long. None if it cannot be shorter."""
        if not (composed := self._composer.shorten(tree, attempt, model)):
            self._give_up(tree, f"{why} No shorter prompt can be written: lower --max-tokens, or use a longer context.")
            return None
        self._news.of_attempt(attempt, "too long for the model's context, and written again shorter")
        return tree.revise(attempt, **composed.columns)

    def _wants(self, tree: Tree, in_round: bool) -> bool:
        if (
            not tree.is_usable
            or self._agenda.needs_preparing(tree)
            or tree in self._unfit
            or self._allowances.why_stopped(tree)
        ):
            return False
        if not self._allowances.has_own(tree):
            if not self._allowances.may_borrow(tree):
                return False
            if self._allowances.spare <= 0:
                self._held[tree] = None
                return False
        if self._settings.policy == "best_of_n" or self._settings.model == RECORDED_MODEL:
            return True
        steps = [step for step in self._agenda.steps(tree) if step.informs_the_search]
        if any(step.kind != "evaluate" for step in steps):
            return False
        pending = self._pending(tree, {step.attempts[0] for step in steps})
        if any(tree.nodes[number].origin != "model" for number in pending):
            return False
        # A batch is worth its wait only when it is whole, so it goes in rounds.
        if self._settings.batch and pending and not in_round:
            return False
        return len(pending) < (1 if self._settings.policy == "chain" else self._settings.width)

    def _pending(self, tree: Tree, due: Collection[int]) -> list[int]:
        """Those whose outcome the next prompt should know."""
        return [
            node.id
            for node in tree.visible
            if node.status == "needs_reply"
            or (node.same_as or node.id) in due
            or (node.is_waiting and self._waits_for_gpu)
        ]

    def _open(self, tree: Tree, is_preparing: bool) -> Attempt | None:
        if not (composed := self._composer.compose(tree)):
            self._give_up(tree, f"No prompt for {tree.name} fits in the model's context beside its reply.")
            return None
        charge = self._purse.expected(composed.prompt, composed.model)
        if is_preparing and tree.asked and tree.asked + 1 > self._purse.even_share(charge, len(self._trees)):
            self._held[tree] = self._wanting.pop(tree)  # or the first tasks would leave nothing for the last
            return None
        self.shortfall = self._purse.shortfall(charge)
        if self.shortfall:
            return None
        attempt = tree.add("model", **composed.columns)
        self._purse.reserve(attempt.id, charge)
        self._composer.asked[composed.model.name] += 1
        self._allowances.note(tree)
        return attempt

    def _give_up(self, tree: Tree, why: str) -> None:
        self._unfit.add(tree)
        self._wanting.pop(tree, None)
        self._news.add(f"{tree.name}: {why}")
        self.failure = self.failure or SetupError(why)

    def _release(self) -> None:
        self._wanting |= self._held
        self._held = {}
