"""Holds one task's attempts while a run works on them. Every change goes to the store first."""

from collections.abc import Iterable

from kernelkiln.evaluator.tuning.launcher import is_tunable
from kernelkiln.prompts.feedback import ledger_line
from kernelkiln.records import (
    Attempt,
    Cubins,
    Kernel,
    Prompt,
    Score,
    Settings,
    ShapeFacts,
    Verdict,
    Workload,
    is_leaner,
)
from kernelkiln.records.fingerprint import fingerprint
from kernelkiln.runs import ranking
from kernelkiln.runs.attempt_summary import AttemptSummary
from kernelkiln.runs.run import TaskRun
from kernelkiln.runs.storage.store import Store

# This many whole attempts are cached: the one under way, its parent and the best.
RECENT = 3
# Verdicts of one kernel differ by up to this share, so a smaller gain is none.
MIN_GAIN = 0.01


def attempts_of(task: str, settings: Settings, workload: Workload | None) -> int:
    return workload.profile.attempts_for(task, settings.attempts) if workload else settings.attempts


class Tree:
    """A task's state in the search. `nodes` has a summary of every attempt, and `attempt` reads a whole one.

    `visible` is what the search sees: attempts that suit the run's language, and in a cold run none from a seed.
    """

    def __init__(self, store: Store, stored: TaskRun, settings: Settings, workload: Workload | None = None) -> None:
        self.allowance = attempts_of(stored.task.name, settings, workload)
        """The replies to ask for, before any that other tasks leave."""
        self._store, self._cold, self.language = store, settings.cold, settings.language
        self._prefer = settings.prefer
        self._follows_protocol = settings.protocol is not None
        self.name, self.task, self.facts = stored.task.name, stored.task, stored.facts
        self.baselines, self.error = stored.baselines, stored.error
        self.nodes: dict[int, AttemptSummary] = {}
        self.ledger_lines: dict[int, str] = {}
        self.tunable: set[int] = set()
        for attempt in stored.attempts:
            self._summarize(attempt)
        self.asked = sum(attempt.origin == "model" for attempt in stored.attempts)
        self._recent: dict[int, Attempt] = {}
        self._originals: dict[str, int] | None = None
        self._update_visible()

    def _summarize(self, attempt: Attempt) -> None:
        self.nodes[attempt.id], self.ledger_lines[attempt.id] = AttemptSummary.of(attempt), ledger_line(attempt)
        self.tunable.discard(attempt.id)
        is_untuned = attempt.verdict and attempt.verdict.results and not attempt.verdict.tuning
        if is_untuned and attempt.origin != "tuned" and attempt.kernel and is_tunable(attempt.kernel):
            self.tunable.add(attempt.id)

    def _update_visible(self) -> None:
        hidden: set[int | None] = set()
        for node in self.nodes.values() if self._cold else ():
            if node.origin == "seed" or node.parent in hidden:
                hidden.add(node.id)
        self.visible = [node for node in self.nodes.values() if node.id not in hidden and self.can_use(node)]
        self.champion = champion(self.visible)

    def can_use(self, node: AttemptSummary) -> bool:
        """Whether the code suits the run's language. CUDA and Triton port to each other; Tile code differs too much."""
        return (node.language == "tile") == (self.language == "tile")

    @property
    def is_usable(self) -> bool:
        """Whether the task can take requests. KernelBench scores samples for some tasks that the judge cannot use."""
        return not self.error or (self._follows_protocol and self.facts is not None)

    @property
    def is_at_limit(self) -> bool:
        """Whether no kernel could beat the best one: in time, and in peak memory too if the run prefers that."""
        best, facts, baselines = self.champion, self.facts, self.baselines
        if not (best and best.is_at_limit):
            return False
        if facts and baselines and any(map(baselines.has_soft_floor, facts.shapes.values())):
            return False
        if self._prefer == "speed":
            return True
        least_bytes = [_new_output_bytes(case.facts) for case in facts.timed(self.task)] if facts else []
        return not is_leaner(max(least_bytes, default=0), best.peak_bytes)

    @property
    def replies_without_gain(self) -> int:
        """The replies since the best kernel. Those asked for under another preference had another aim."""
        best = self.champion.id if self.champion else 0
        later = (node for node in self.visible if node.origin == "model" and node.id > best)
        return sum(not node.waiting and node.asked_to_prefer == self._prefer for node in later)

    def attempt(self, number: int) -> Attempt:
        return self._cache(self._recent.get(number) or self._store.attempt(number))

    def cubins(self, kernels: Iterable[Kernel | None]) -> tuple[Cubins, ...]:
        return self._store.cubins(kernels)

    def add(self, origin: str, **columns: object) -> Attempt:
        self.asked += origin == "model"
        return self._reload(self._store.add_attempt(self.name, origin, **columns))

    def update(self, number: int, **columns: object) -> Attempt:
        self._store.update_attempt(number, **columns)
        if columns.get("kernel"):
            return self._reload(number)  # for the verdict that it may share with another
        return self._refresh(self.attempt(number).model_copy(update=columns))

    def revise(self, request: Attempt, **columns: object) -> Attempt:
        """Changes an open request, and raises its revision so that an answer to the old prompt can be told apart."""
        prompt = columns.get("prompt", request.prompt)
        assert isinstance(prompt, Prompt) and request.prompt
        kept = {"revision": request.prompt.revision + 1, "broken_tries": request.prompt.broken_tries}
        revised = prompt.model_copy(update=kept)
        return self.update(request.id, **columns | {"prompt": revised})

    def add_verdict(self, number: int, verdict: Verdict) -> Attempt:
        for other in self._store.add_verdict(number, verdict):
            if other != number:
                self._summarize(self._store.attempt(other))
                self._recent.pop(other, None)
        return self._reload(number)

    def add_score(self, number: int, score: Score) -> Attempt:
        self._store.add_score(number, score)
        return self._reload(number)

    def original_of(self, kernel: Kernel) -> int | None:
        """Returns the first attempt with this code, if there is one."""
        return self._fingerprints().get(fingerprint(kernel))

    def set_kernel(self, number: int, kernel: Kernel, idea: str) -> Attempt:
        original = number if self._follows_protocol else self._fingerprints().setdefault(fingerprint(kernel), number)
        return self.update(number, kernel=kernel, idea=idea, same_as=None if original == number else original)

    def _reload(self, number: int) -> Attempt:
        return self._refresh(self._store.attempt(number))

    def _refresh(self, attempt: Attempt) -> Attempt:
        self._summarize(attempt)
        self._update_visible()
        return self._cache(attempt)

    def _cache(self, attempt: Attempt) -> Attempt:
        self._recent.pop(attempt.id, None)
        self._recent[attempt.id] = attempt
        if len(self._recent) > RECENT:
            del self._recent[next(iter(self._recent))]
        return attempt

    def _fingerprints(self) -> dict[str, int]:
        if self._originals is None:
            self._originals = {}
            for node in self.nodes.values():
                if node.has_kernel and not node.same_as and (kernel := self.attempt(node.id).kernel):
                    self._originals.setdefault(fingerprint(kernel), node.id)
        return self._originals


def _new_output_bytes(facts: ShapeFacts) -> int:
    """Returns the bytes of the outputs that are not views, which every kernel must allocate."""
    return sum(output.size_bytes for place, output in enumerate(facts.outputs) if place not in facts.aliases)


def improves_on(attempt: AttemptSummary, other: AttemptSummary | None) -> bool:
    """Whether an attempt is clearly better by the run's preference. Among peaks that tie, time decides."""
    if not (attempt.time_us and other and other.time_us):
        return bool(attempt.time_us)
    if attempt.prefer == "memory":
        if is_leaner(attempt.peak_bytes, other.peak_bytes):
            return True
        if is_leaner(other.peak_bytes, attempt.peak_bytes):
            return False
    return attempt.time_us < (1 - MIN_GAIN) * other.time_us


def champion(attempts: Iterable[AttemptSummary]) -> AttemptSummary | None:
    """Returns the last attempt of the best tier that improved on those before it, so that noise changes nothing."""
    best, tier = None, ranking.tiers(attempts := list(attempts))
    for attempt in attempts:
        if tier.get(attempt.id) == 0 and improves_on(attempt, best):
            best = attempt
    return best
