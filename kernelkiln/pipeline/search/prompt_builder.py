"""Composes a request: the policy's move, a model for it, and the fullest prompt that fits that model's context."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kernelkiln.pipeline.search.policies import POLICIES, Move
from kernelkiln.pipeline.search.similar import SimilarKernels
from kernelkiln.pipeline.search.tree import Tree
from kernelkiln.prompts.render import PromptContext, PromptRenderer, check_templates, prompt_tokens
from kernelkiln.records import Attempt, Gpu, Intent, Model, Prompt, Settings
from kernelkiln.runs.attempt_summary import AttemptSummary
from kernelkiln.runs.ranking import rank

LEDGER_LINES, SHORT_LEDGER_LINES = 12, 3
EXAMPLES = {"propose": 2, "speed_up": 1}
# This much of the context is kept free for the reply, where max_tokens is not set.
REPLY_SHARE_OF_CONTEXT, MAX_REPLY_ROOM = 1 / 3, 32_000
# After a server has refused a prompt as too long, later ones keep under this share of it if they can.
SHARE_OF_REFUSED = 0.85


class PromptBuilder:
    def __init__(self, settings: Settings, gpu: Gpu, similar: SimilarKernels | None) -> None:
        self._prompter, self._gpu, self._similar = PromptRenderer(settings.templates, settings.hints), gpu, similar
        self._hides_history = settings.policy == "best_of_n"
        self._protocol, self._prefer = settings.protocol, settings.prefer
        self._templates_unchecked = bool(settings.templates)
        self._refused: dict[str | None, int] = {}

    def note_refusal(self, model: Model, prompt: Prompt) -> None:
        size = prompt_tokens(prompt)
        self._refused[model.name] = min(size, self._refused.get(model.name, size))

    def build(self, tree: Tree, move: Move, model: Model) -> Prompt | None:
        """Returns the fullest prompt that fits the model, or None if not even the barest does."""
        room, refused = _prompt_room(model), self._refused.get(model.name, float("inf"))
        fitting = None
        for brief in self._briefs(tree, move):
            size = prompt_tokens(prompt := self._prompter.render(brief))
            if size <= room and size < refused:
                fitting = prompt.model_copy(update={"prefer": self._prefer})
                if size <= SHARE_OF_REFUSED * refused:
                    break
        return fitting

    def _briefs(self, tree: Tree, move: Move) -> Iterator[PromptContext]:
        """Yields what the templates are given, from the fullest version to the barest."""
        assert tree.facts
        brief = PromptContext(
            move.intent,
            tree.task,
            tree.facts,
            self._gpu,
            tree.baselines,
            language=tree.language,
            protocol=self._protocol,
            prefers_memory=self._prefer == "memory",
        )
        if self._templates_unchecked:
            self._templates_unchecked = False
            check_templates(self._prompter, dataclasses.replace(brief, intent="propose"))
        known: list[AttemptSummary] = []
        if not self._hides_history:
            wrong_language = [n for n in tree.nodes.values() if n.asked_in == tree.language and not tree.can_use(n)]
            listed = sorted([*tree.visible, *wrong_language], key=lambda node: node.id)
            known = [node for node in listed if node.has_kernel or node.status == "no_code"]
            open_moves = [(n.intent, n.parent, n.other_parent) for n in tree.visible if n.status == "needs_reply"]
            brief = dataclasses.replace(
                brief,
                ledger=_ledger(tree, known, move, LEDGER_LINES),
                parent=tree.attempt(move.parent) if move.parent else None,
                other_parent=tree.attempt(move.other_parent) if move.other_parent else None,
                twin=open_moves.count(move),
            )
        examples = self._similar.for_task(tree, EXAMPLES.get(move.intent, 0)) if self._similar else []
        for count in range(len(examples), -1, -1):
            yield dataclasses.replace(brief, examples=examples[:count])
        yield (brief := dataclasses.replace(brief, guided=False))
        yield dataclasses.replace(brief, ledger=_ledger(tree, known, move, SHORT_LEDGER_LINES))
        yield dataclasses.replace(brief, ledger=(), short=True)


class ComposedRequest(NamedTuple):
    move: Move
    model: Model
    prompt: Prompt

    @property
    def columns(self) -> dict[str, object]:
        return {"model": self.model.name, "prompt": self.prompt, **self.move._asdict()}


class RequestComposer:
    def __init__(self, settings: Settings, builder: PromptBuilder) -> None:
        self._policy, self._roster, self._builder = POLICIES[settings.policy], settings.resolved_models, builder
        self._barred: dict[Tree, set[Move]] = defaultdict(set)
        self._asked: Counter[str | None] = Counter()

    def count_request(self, model: Model) -> None:
        self._asked[model.name] += 1

    def compose(self, tree: Tree, in_place_of: int | None = None) -> ComposedRequest | None:
        """Composes the task's next request, or returns None if not even a proposal fits."""
        nodes = [node for node in tree.visible if node.id != in_place_of]
        while not (request := self._first_that_fits(tree, move := self._policy(nodes, self._barred[tree]))):
            if move.intent == "propose":
                return None
            self._barred[tree].add(move)
        return request

    def shorten(self, tree: Tree, attempt: Attempt, model: Model) -> ComposedRequest | None:
        """Recomposes a request that the server refused as too long. Its parents may have been judged again since."""
        assert attempt.prompt and attempt.intent
        self._builder.note_refusal(model, attempt.prompt)
        move = Move(attempt.intent, attempt.parent, attempt.other_parent)
        parents = [tree.nodes[number] for number in (move.parent, move.other_parent) if number]
        holds = all(
            node.is_repairable or node.is_advised if move.intent == "repair" else node.time_us for node in parents
        )
        return (self._first_that_fits(tree, move) if holds else None) or self.compose(tree, attempt.id)

    def model_for(self, tree: Tree, attempt: Attempt) -> Model:
        """Returns the model that the attempt names, or another if that one has left the run."""
        same = [model for model in self._roster if model.name == attempt.model]
        return (same or self._models(tree, attempt.intent))[0]

    def _first_that_fits(self, tree: Tree, move: Move) -> ComposedRequest | None:
        for model in self._models(tree, move.intent):
            if prompt := self._builder.build(tree, move, model):
                return ComposedRequest(move, model, prompt)
        return None

    def _models(self, tree: Tree, intent: Intent | None) -> list[Model]:
        """Orders the models so that each task uses them in their shares, and the tasks start with different ones."""
        able = [model for model in self._roster if not model.intents or intent in model.intents] or self._roster
        own = Counter(node.model for node in tree.nodes.values() if node.origin == "model")
        return sorted(able, key=lambda model: (own[model.name] / model.share, self._asked[model.name] / model.share))


def _prompt_room(model: Model) -> float:
    """Returns how many tokens the prompt may have."""
    if not model.context_tokens:
        return float("inf")
    reply_room = model.max_tokens or min(REPLY_SHARE_OF_CONTEXT * model.context_tokens, MAX_REPLY_ROOM)
    return model.context_tokens - reply_room


def _ledger(tree: Tree, nodes: Sequence[AttemptSummary], move: Move, lines: int) -> list[str]:
    """Lists earlier attempts in order, choosing the best, then those with this move's parent, then the latest."""
    latest = nodes[::-1]
    siblings = [node for node in latest if node.parent == move.parent]
    chosen = dict.fromkeys(node.id for node in (*rank(nodes)[: lines // 3], *siblings[: lines // 3], *latest))
    wanted = set(list(chosen)[:lines])
    return [tree.ledger_lines[node.id] for node in nodes if node.id in wanted]
