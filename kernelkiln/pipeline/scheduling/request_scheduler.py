"""Decides which task gets the next request to a model, and whether its quota and the budgets allow one."""

from collections.abc import Collection, Iterable

from kernelkiln.errors import SetupError
from kernelkiln.pipeline.budget import BudgetTracker, StopReason
from kernelkiln.pipeline.llm.recorded import play_next
from kernelkiln.pipeline.progress_log import ProgressLog
from kernelkiln.pipeline.scheduling.job_planner import JobPlanner
from kernelkiln.pipeline.scheduling.outcomes import read_replies
from kernelkiln.pipeline.search.prompt_builder import RequestComposer
from kernelkiln.pipeline.search.tree import Tree
from kernelkiln.records import RECORDED_MODEL, Attempt, Model, Settings
from kernelkiln.runs import ranking

# A task gets at most this multiple of --attempts, or one that no reply gets right would take every spare attempt.
MAX_STRETCH = 3


class AttemptQuota:
    """Shares out the attempts. A task with nothing left to gain stops, and the others get what it leaves.

    Only the tree policy does this. The others exist for comparison, so they get exactly their count.
    """

    def __init__(self, settings: Settings) -> None:
        self._patience = settings.patience
        self._stops_early = settings.policy == "tree" and settings.patience > 0 and settings.model != RECORDED_MODEL
        self._balances: dict[str, int] = {}
        self.spare = 0

    def why_stopped(self, tree: Tree) -> str | None:
        if not (self._stops_early and tree.champion):
            return None
        if tree.is_at_limit:
            return "it is at the hardware's limit"
        since = tree.replies_without_gain
        return f"no gain in {since} replies" if since >= self._patience else None

    def note(self, tree: Tree) -> None:
        """Recounts a task's spare attempts. It has none until its winner is settled, since a refusal restarts it."""
        balance = tree.allowance - tree.asked
        if balance > 0 and not (self.why_stopped(tree) and _is_settled(tree)):
            balance = 0
        self.spare += balance - self._balances.get(tree.name, 0)
        self._balances[tree.name] = balance

    def has_attempts_left(self, tree: Tree) -> bool:
        return tree.asked < tree.allowance

    def may_borrow(self, tree: Tree) -> bool:
        return self._stops_early and tree.asked < MAX_STRETCH * tree.allowance


class RequestScheduler:
    """With `waits_for_gpu`, a kernel that needs a GPU holds up its task. A run that has had no GPU does not wait."""

    def __init__(
        self,
        settings: Settings,
        planner: JobPlanner,
        composer: RequestComposer,
        budget: BudgetTracker,
        log: ProgressLog,
        waits_for_gpu: bool,
    ) -> None:
        self._settings, self._planner, self._composer, self._budget = settings, planner, composer, budget
        self._log, self._waits_for_gpu = log, waits_for_gpu
        self._quota = AttemptQuota(settings)
        self._trees: set[Tree] = set()
        self._ready: dict[Tree, None] = {}
        self._on_hold: dict[Tree, None] = {}
        """The tasks that wait for spare attempts, or for the other tasks to be prepared."""
        self._no_prompt_fits: set[Tree] = set()
        self._was_preparing = False
        self.failure: SetupError | None = None

    def count_attempts(self, trees: Iterable[Tree]) -> None:
        """Counts all the run's tasks, since those that this command leaves alone have given and taken attempts too."""
        for tree in trees:
            self._quota.note(tree)

    def note_change(self, tree: Tree) -> None:
        self._trees.add(tree)
        self._ready[tree] = None
        before = self._quota.spare
        self._quota.note(tree)
        if self._quota.spare > max(0, before):
            self._release()

    def is_searching(self, tree: Tree) -> bool:
        return tree in self._ready or any(node.status == "needs_reply" for node in tree.nodes.values())

    def wants_more(self, tree: Tree) -> bool:
        """Whether the task waits only for room in the queue, or for the other tasks to be prepared."""
        return tree in self._ready or (tree in self._on_hold and self._quota.has_attempts_left(tree))

    def why_stopped(self, tree: Tree) -> StopReason | None:
        if tree in self._no_prompt_fits:
            return StopReason("no prompt fits the model's context")
        if stopped := self._quota.why_stopped(tree):
            return StopReason(stopped)
        shortfall = self._budget.shortfall
        return StopReason(shortfall, is_budget=True) if shortfall and self._quota.has_attempts_left(tree) else None

    def open_requests(self, room: float, is_preparing: bool) -> list[tuple[Tree, Attempt]]:
        """Opens up to `room` requests, for the tasks that have had the least share of their own."""
        if self._was_preparing and not is_preparing:
            self._release()
        self._was_preparing = is_preparing
        opened: list[tuple[Tree, Attempt]] = []
        rounds: set[Tree] = set()
        while self._ready and len(opened) < room:
            tree = min(self._ready, key=lambda tree: (tree.asked / max(tree.allowance, 1), -tree.allowance))
            if not self._is_ready(tree, tree in rounds):
                del self._ready[tree]
            elif self._settings.model == RECORDED_MODEL:
                if played := play_next(tree):
                    read_replies(tree, self._log)
                    opened.append((tree, played))
                else:
                    del self._ready[tree]
            elif attempt := self._open(tree, is_preparing):
                opened.append((tree, attempt))
                rounds.add(tree)
            elif tree in self._ready:
                break  # a budget has no room
        return opened

    def shorten(self, tree: Tree, attempt: Attempt, model: Model, why: str) -> Attempt | None:
        """Rewrites a request that the server refused as too long. Returns None if no shorter prompt can be written."""
        if not (request := self._composer.shorten(tree, attempt, model)):
            self._give_up(tree, f"{why} No shorter prompt can be written: lower --max-tokens, or use a longer context.")
            return None
        self._log.add_for_attempt(attempt, "too long for the model's context, and written again shorter")
        return tree.revise(attempt, **request.columns)

    def _is_ready(self, tree: Tree, in_round: bool) -> bool:
        is_prepared = tree.is_usable and not self._planner.needs_preparing(tree)
        if not is_prepared or tree in self._no_prompt_fits or self._quota.why_stopped(tree):
            return False
        if not self._quota.has_attempts_left(tree):
            if not self._quota.may_borrow(tree):
                return False
            if self._quota.spare <= 0:
                self._on_hold[tree] = None
                return False
        if self._settings.policy == "best_of_n" or self._settings.model == RECORDED_MODEL:
            return True
        steps = [step for step in self._planner.steps(tree) if step.informs_search]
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
        """Returns the attempts whose outcomes the next prompt should wait for."""
        return [
            node.id
            for node in tree.visible
            if node.status == "needs_reply"
            or (node.same_as or node.id) in due
            or (node.waiting and self._waits_for_gpu)
        ]

    def _open(self, tree: Tree, is_preparing: bool) -> Attempt | None:
        if not (request := self._composer.compose(tree)):
            self._give_up(tree, f"No prompt for {tree.name} fits in the model's context beside its reply.")
            return None
        charge = self._budget.expected(request.prompt, request.model)
        if is_preparing and tree.asked and tree.asked + 1 > self._budget.even_share(charge, len(self._trees)):
            self._on_hold[tree] = self._ready.pop(tree)  # or the first tasks would leave nothing for the last
            return None
        if not self._budget.has_room(charge):
            return None
        attempt = tree.add("model", **request.columns)
        self._budget.reserve(attempt.id, charge)
        self._composer.count_request(request.model)
        self._quota.note(tree)
        return attempt

    def _give_up(self, tree: Tree, why: str) -> None:
        self._no_prompt_fits.add(tree)
        self._ready.pop(tree, None)
        self._log.add(f"{tree.name}: {why}")
        self.failure = self.failure or SetupError(why)

    def _release(self) -> None:
        self._ready |= self._on_hold
        self._on_hold = {}


def _is_settled(tree: Tree) -> bool:
    nodes = list(tree.nodes.values())
    return ranking.is_settled(nodes) and not any(node.waiting for node in nodes)
