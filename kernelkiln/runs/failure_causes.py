"""Groups failed attempts by what went wrong."""

import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from kernelkiln.runs.attempt_summary import AttemptSummary

MAX_CAUSE = 110
# Those that a view lists for each status.
MAX_CAUSES = 3
# The words that matter come this early, and the patterns below are then quick on any text.
SEARCHED_CHARACTERS = 1500
PLACE = re.compile(r"At shape [^:\n]*: ")
COMPILER_ERROR = re.compile(r"\berror(?: #[\w-]+)?: (.+)")
SENTENCE_END = re.compile(r"(?<=[a-z\d)\]])\.(?:\s|$)|\n|, from index|: got ")
PARTICULARS = re.compile(r'"[^"\n]*"|‘[^’\n]*’|\[[^\[\]\n]*\]|\b0x[\da-f]+|(?<![\w.])-?\d+(?:[.,]\d+)*(?:e[-+]?\d+)?\b')  # noqa: RUF001


class Cause(NamedTuple):
    words: str
    attempts: list[AttemptSummary]


class Failures(NamedTuple):
    status: str
    causes: list[Cause]
    """The most common first."""

    @property
    def total(self) -> int:
        return sum(len(cause.attempts) for cause in self.causes)


def cause_of(entry: AttemptSummary) -> str:
    """The first sentence of its reason, or the compiler's first error, without the names and numbers that vary."""
    reason = entry.reason[:SEARCHED_CHARACTERS].strip()
    if entry.status == "compile_error" and (error := COMPILER_ERROR.search(reason)):
        reason = error[1]
    elif place := PLACE.match(reason):
        reason = reason[place.end() :]
    words = " ".join(PARTICULARS.sub("…", SENTENCE_END.split(reason, maxsplit=1)[0]).split()).rstrip(":")
    short = textwrap.shorten(words, MAX_CAUSE, placeholder=" …") if len(words) > MAX_CAUSE else words
    return (short or "No reason given") + " (emulated)" * entry.emulated


def failures(entries: Iterable[AttemptSummary]) -> list[Failures]:
    """By status, the most common first."""
    found: dict[str, dict[str, list[AttemptSummary]]] = defaultdict(lambda: defaultdict(list))
    for entry in entries:
        if entry.failed:
            found[entry.status][cause_of(entry)].append(entry)
    groups = (
        Failures(status, sorted(map(Cause._make, causes.items()), key=lambda cause: -len(cause.attempts)))
        for status, causes in found.items()
    )
    return sorted(groups, key=lambda group: -group.total)
