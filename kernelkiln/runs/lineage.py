"""Walks a task's attempts as a tree. A merge is a child of its first parent."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from kernelkiln.runs.attempt_summary import AttemptOrSummary, AttemptSummary


class Branch(NamedTuple):
    entry: AttemptSummary
    depth: int
    is_last: bool
    """Whether the attempt is its parent's last child."""


def walk(attempts: Iterable[AttemptSummary]) -> Iterator[Branch]:
    """Yields each attempt before its children. It does not recurse, since a chain can be thousands deep."""
    known = {attempt.id: attempt for attempt in attempts}
    children: dict[int | None, list[AttemptSummary]] = defaultdict(list)
    for attempt in known.values():
        children[attempt.parent if attempt.parent in known else None].append(attempt)

    def below(number: int | None, depth: int) -> list[Branch]:
        return [Branch(child, depth, child is children[number][-1]) for child in reversed(children[number])]

    waiting = below(None, 0)
    while waiting:
        yield (branch := waiting.pop())
        waiting += below(branch.entry.id, branch.depth + 1)


def source_of(attempt: AttemptOrSummary, known: Mapping[int, AttemptOrSummary]) -> AttemptOrSummary:
    """Returns the attempt that wrote this one's code: the parent of a tuned kernel, and otherwise itself."""
    return known.get(attempt.parent or 0, attempt) if attempt.origin == "tuned" else attempt


def provenance(attempt: AttemptOrSummary, known: Mapping[int, AttemptOrSummary]) -> str:
    source = source_of(attempt, known)
    return attempt.label if source is attempt else f"{attempt.label}: {source.label}"


def ancestry(attempt: AttemptSummary, attempts: Mapping[int, AttemptSummary]) -> set[int]:
    """Returns the ids of the attempt and of all its ancestors, through either parent."""
    found, waiting = set(), [attempt.id]
    while waiting:
        if (number := waiting.pop()) not in found and number in attempts:
            found.add(number)
            waiting += filter(None, (attempts[number].parent, attempts[number].other_parent))
    return found
