"""Puts a request together: the policy's move, a model for it, and a prompt that fits that model."""

from collections import Counter, defaultdict
from typing import NamedTuple

from kernelkiln.pipeline.search.policies import POLICIES, Move
from kernelkiln.pipeline.search.prompt_builder import Drafter
from kernelkiln.pipeline.search.tree import Tree
from kernelkiln.records import Attempt, Intent, Model, Prompt, Settings


class Composed(NamedTuple):
    move: Move
    model: Model
    prompt: Prompt

    @property
    def columns(self) -> dict[str, object]:
        return {"model": self.model.name, "prompt": self.prompt, **self.move._asdict()}


class Composer:
    def __init__(self, settings: Settings, drafter: Drafter) -> None:
        self._policy, self._roster, self._drafter = POLICIES[settings.policy], settings.roster, drafter
        self._barred: dict[Tree, set[Move]] = defaultdict(set)
        self.asked: Counter[str | None] = Counter()

    def compose(self, tree: Tree, in_place_of: int | None = None) -> Composed | None:
        """None if not even a proposal fits."""
        nodes = [node for node in tree.visible if node.id != in_place_of]
        while not (composed := self._write(tree, move := self._policy(nodes, self._barred[tree]))):
            if move.intent == "propose":
                return None
            self._barred[tree].add(move)
        return composed

    def shorten(self, tree: Tree, attempt: Attempt, model: Model) -> Composed | None:
        """For a request that the server refused as too long. Its parents may have been judged again since."""
        assert attempt.prompt and attempt.intent
        self._drafter.note_refusal(model, attempt.prompt)
        move = Move(attempt.intent, attempt.parent, attempt.other_parent)
        parents = [tree.nodes[number] for number in (move.parent, move.other_parent) if number]
        holds = all(
            node.is_mendable or node.is_advised if move.intent == "repair" else node.time_us for node in parents
        )
        return (self._write(tree, move) if holds else None) or self.compose(tree, attempt.id)

    def model_for(self, tree: Tree, attempt: Attempt) -> Model:
        """The one that it names, unless that has left the run."""
        same = [model for model in self._roster if model.name == attempt.model]
        return (same or self._models(tree, attempt.intent))[0]

    def _write(self, tree: Tree, move: Move) -> Composed | None:
        for model in self._models(tree, move.intent):
            if prompt := self._drafter.write(tree, move, model):
                return Composed(move, model, prompt)
        return None

    def _models(self, tree: Tree, intent: Intent | None) -> list[Model]:
        """In turn: each task meets the models in their shares, and the tasks start with different ones."""
        able = [model for model in self._roster if not model.intents or intent in model.intents] or self._roster
        own = Counter(node.model for node in tree.nodes.values() if node.origin == "model")
        return sorted(able, key=lambda model: (own[model.name] / model.share, self.asked[model.name] / model.share))
