"""Writes the prompt for a move, as full as the model's context allows."""

import dataclasses
from collections.abc import Iterator, Sequence

from kernelkiln.pipeline.search.nodes import Node
from kernelkiln.pipeline.search.policies import Move
from kernelkiln.pipeline.search.similar import SimilarKernels
from kernelkiln.pipeline.search.tree import Tree
from kernelkiln.prompts.render import Brief, Prompter, prompt_tokens
from kernelkiln.prompts.template_check import rehearse
from kernelkiln.records import Gpu, Model, Prompt, Settings
from kernelkiln.runs.ranking import rank

LEDGER_LINES, SHORT_LEDGER_LINES = 12, 3
EXAMPLES = {"propose": 2, "speed_up": 1}
# What is kept free for the reply, where max_tokens does not say.
REPLY_SHARE_OF_CONTEXT, MAX_REPLY_ROOM = 1 / 3, 32_000
# After a server has refused a prompt as too long, later ones keep under this share of it if they can.
SHARE_OF_REFUSED = 0.85


class Drafter:
    def __init__(self, settings: Settings, gpu: Gpu, shelf: SimilarKernels | None) -> None:
        self._prompter, self._gpu, self._shelf = Prompter(settings.templates, settings.hints), gpu, shelf
        self._is_blind = settings.policy == "best_of_n"
        self._protocol = settings.protocol
        self._is_unrehearsed = bool(settings.templates)
        self._refused: dict[str | None, int] = {}

    def note_refusal(self, model: Model, prompt: Prompt) -> None:
        size = prompt_tokens(prompt)
        self._refused[model.name] = min(size, self._refused.get(model.name, size))

    def write(self, tree: Tree, move: Move, model: Model) -> Prompt | None:
        """None if it does not fit, however bare."""
        room, refused = stated_room(model), self._refused.get(model.name, float("inf"))
        fitting = None
        for brief in self._briefs(tree, move):
            size = prompt_tokens(prompt := self._prompter.render(brief))
            if size <= room and size < refused:
                fitting = prompt
                if size <= SHARE_OF_REFUSED * refused:
                    break
        return fitting

    def _briefs(self, tree: Tree, move: Move) -> Iterator[Brief]:
        """From the fullest to the barest."""
        assert tree.facts
        brief = Brief(
            move.intent,
            tree.task,
            tree.facts,
            self._gpu,
            tree.baselines,
            language=tree.language,
            protocol=self._protocol,
        )
        if self._is_unrehearsed:
            self._is_unrehearsed = False
            rehearse(self._prompter, dataclasses.replace(brief, intent="propose"))
        known: list[Node] = []
        if not self._is_blind:
            strays = [n for n in tree.nodes.values() if n.asked_in == tree.language and not n.serves(tree.language)]
            told = sorted([*tree.visible, *strays], key=lambda node: node.id)
            known = [node for node in told if node.has_kernel or node.status == "no_code"]
            open_moves = [(n.intent, n.parent, n.other_parent) for n in tree.visible if n.status == "needs_reply"]
            brief = dataclasses.replace(
                brief,
                ledger=ledger(known, move, LEDGER_LINES),
                parent=tree.attempt(move.parent) if move.parent else None,
                other_parent=tree.attempt(move.other_parent) if move.other_parent else None,
                twin=open_moves.count(move),
            )
        examples = self._shelf.for_task(tree, EXAMPLES.get(move.intent, 0)) if self._shelf else []
        for count in range(len(examples), -1, -1):
            yield dataclasses.replace(brief, examples=examples[:count])
        yield (brief := dataclasses.replace(brief, guided=False))
        yield dataclasses.replace(brief, ledger=ledger(known, move, SHORT_LEDGER_LINES))
        yield dataclasses.replace(brief, ledger=(), short=True)


def stated_room(model: Model) -> float:
    """For the prompt, in tokens."""
    if not model.context_tokens:
        return float("inf")
    return model.context_tokens - (
        model.max_tokens or min(REPLY_SHARE_OF_CONTEXT * model.context_tokens, MAX_REPLY_ROOM)
    )


def ledger(nodes: Sequence[Node], move: Move, lines: int) -> list[str]:
    """The best, then what has been tried on this parent, then the latest. They stand in their own order."""
    latest = nodes[::-1]
    siblings = [node for node in latest if node.parent == move.parent]
    chosen = dict.fromkeys(node.id for node in (*rank(nodes)[: lines // 3], *siblings[: lines // 3], *latest))
    wanted = set(list(chosen)[:lines])
    return [node.line for node in nodes if node.id in wanted]
