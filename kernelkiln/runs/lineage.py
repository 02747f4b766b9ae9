"""A task's attempts as a tree. A merge hangs from its first parent."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, TypeVar

from kernelkiln.records import Attempt
from kernelkiln.runs.attempt_summary import AttemptSummary

Member = TypeVar("Member", Attempt, AttemptSummary)


class Branch(NamedTuple):
    entry: AttemptSummary
    depth: int
    is_last: bool
    """Of its parent's children."""


def walk(entries: Iterable[AttemptSummary]) -> Iterator[Branch]:
    """Each before its children, and without recursion, since a chain is as deep as it is long."""
    known = {entry.id: entry for entry in entries}
    children: dict[int | None, list[AttemptSummary]] = defaultdict(list)
    for entry in known.values():
        children[entry.parent if entry.parent in known else None].append(entry)

    def below(number: int | None, depth: int) -> list[Branch]:
        return [Branch(child, depth, child is children[number][-1]) for child in reversed(children[number])]

    waiting = below(None, 0)
    while waiting:
        yield (branch := waiting.pop())
        waiting += below(branch.entry.id, branch.depth + 1)


def source_of(member: Member, known: Mapping[int, Member]) -> Member:
    """The attempt that wrote its code, which for a tuned kernel is its parent."""
    return known.get(member.parent or 0, member) if member.origin == "tuned" else member


def provenance(member: Member, known: Mapping[int, Member]) -> str:
    source = source_of(member, known)
    return member.label if source is member else f"{member.label}: {source.label}"


def ancestry(entry: AttemptSummary, entries: Mapping[int, AttemptSummary]) -> set[int]:
    """Itself, and all that it came from by either parent."""
    found, waiting = set(), [entry.id]
    while waiting:
        if (number := waiting.pop()) not in found and number in entries:
            found.add(number)
            waiting += filter(None, (entries[number].parent, entries[number].other_parent))
    return found
