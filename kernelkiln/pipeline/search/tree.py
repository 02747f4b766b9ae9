"""One task's attempts while a run works on them. Every change goes to the store first."""

from collections.abc import Iterable

from kernelkiln.pipeline.search.nodes import Node, champion
from kernelkiln.records import Attempt, Cubins, Kernel, Prompt, Score, Settings, Verdict
from kernelkiln.records.fingerprint import fingerprint
from kernelkiln.runs.run import TaskRun
from kernelkiln.runs.storage.store import Store

# Whole attempts that are kept at hand: the one under way, its parent and the best.
RECENT = 3


class Tree:
    """The search sees only what serves the run's language, and in a cold run no seeds, nor what came of them."""

    def __init__(self, store: Store, part: TaskRun, settings: Settings) -> None:
        self._store, self._cold, self.language = store, settings.cold, settings.language
        self._follows_protocol = settings.protocol is not None
        self.name, self.task, self.facts = part.task.name, part.task, part.facts
        self.baselines, self.error = part.baselines, part.error
        self.nodes = {attempt.id: Node.of(attempt) for attempt in part.attempts}
        self.asked = sum(attempt.origin == "model" for attempt in part.attempts)
        self._recent: dict[int, Attempt] = {}
        self._originals: dict[str, int] | None = None
        self._changed()

    def _changed(self) -> None:
        hidden: set[int | None] = set()
        for node in self.nodes.values() if self._cold else ():
            if node.origin == "seed" or node.parent in hidden:
                hidden.add(node.id)
        self.visible = [node for node in self.nodes.values() if node.id not in hidden and node.serves(self.language)]
        self.champion = champion(self.visible)

    @property
    def is_usable(self) -> bool:
        """KernelBench can score samples for some tasks that the judge cannot use."""
        return not self.error or (self._follows_protocol and self.facts is not None)

    def attempt(self, number: int) -> Attempt:
        return self._keep(self._recent.get(number) or self._store.attempt(number))

    def cubins(self, kernels: Iterable[Kernel | None]) -> tuple[Cubins, ...]:
        return self._store.cubins(kernels)

    def add(self, origin: str, **columns: object) -> Attempt:
        self.asked += origin == "model"
        return self._read_again(self._store.add_attempt(self.name, origin, **columns))

    def update(self, number: int, **columns: object) -> Attempt:
        self._store.update_attempt(number, **columns)
        if columns.get("kernel"):
            return self._read_again(number)  # for the verdict that it may share with another
        return self._note(self.attempt(number).model_copy(update=columns))

    def revise(self, request: Attempt, **columns: object) -> Attempt:
        """Changes an open request. Its new revision tells its answer from one to the request as it was."""
        prompt = columns.get("prompt", request.prompt)
        assert isinstance(prompt, Prompt) and request.prompt
        kept = {"revision": request.prompt.revision + 1, "broken_tries": request.prompt.broken_tries}
        revised = prompt.model_copy(update=kept)
        return self.update(request.id, **columns | {"prompt": revised})

    def add_verdict(self, number: int, verdict: Verdict) -> Attempt:
        for other in self._store.add_verdict(number, verdict):
            if other != number:
                self.nodes[other] = Node.of(self._store.attempt(other))
                self._recent.pop(other, None)
        return self._read_again(number)

    def add_score(self, number: int, score: Score) -> Attempt:
        self._store.add_score(number, score)
        return self._read_again(number)

    def original_of(self, kernel: Kernel) -> int | None:
        """The first attempt with this code."""
        return self._fingerprints().get(fingerprint(kernel))

    def give_kernel(self, number: int, kernel: Kernel, idea: str) -> Attempt:
        original = number if self._follows_protocol else self._fingerprints().setdefault(fingerprint(kernel), number)
        return self.update(number, kernel=kernel, idea=idea, same_as=None if original == number else original)

    def _read_again(self, number: int) -> Attempt:
        return self._note(self._store.attempt(number))

    def _note(self, attempt: Attempt) -> Attempt:
        self.nodes[attempt.id] = Node.of(attempt)
        self._changed()
        return self._keep(attempt)

    def _keep(self, attempt: Attempt) -> Attempt:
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
