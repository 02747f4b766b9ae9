"""Groups failed attempts by what went wrong."""

import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from kernelkiln.runs.attempt_summary import AttemptSummary

MAX_CAUSE = 110
# A view lists this many causes for each status.
MAX_CAUSES = 3
# A cause is stated within this many characters, and the limit keeps the patterns below quick on any text.
SEARCHED_CHARACTERS = 1500
SHAPE_PREFIX = re.compile(r"At shape [^:\n]*: ")
COMPILER_ERROR = re.compile(r"\berror(?: #[\w-]+)?: (.+)")
SENTENCE_END = re.compile(r"(?<=[a-z\d)\]])\.(?:\s|$)|\n|, from index|: got ")
SPECIFICS = re.compile(r'"[^"\n]*"|‘[^’\n]*’|\[[^\[\]\n]*\]|\b0x[\da-f]+|(?<![\w.])-?\d+(?:[.,]\d+)*(?:e[-+]?\d+)?\b')  # noqa: RUF001


class Cause(NamedTuple):
    words: str
    attempts: list[AttemptSummary]


class Failures(NamedTuple):
    status: str
    causes: list[Cause]
    """The most common cause comes first."""

    @property
    def total(self) -> int:
        return sum(len(cause.attempts) for cause in self.causes)


def cause_of(attempt: AttemptSummary) -> str:
    """Returns the reason's first sentence, or the compiler's first error, without the names and numbers that vary."""
    reason = attempt.reason[:SEARCHED_CHARACTERS].strip()
    if attempt.status == "compile_error" and (error := COMPILER_ERROR.search(reason)):
        reason = error[1]
    elif place := SHAPE_PREFIX.match(reason):
        reason = reason[place.end() :]
    text = " ".join(SPECIFICS.sub("…", SENTENCE_END.split(reason, maxsplit=1)[0]).split()).rstrip(":")
    short = textwrap.shorten(text, MAX_CAUSE, placeholder=" …") if len(text) > MAX_CAUSE else text
    return (short or "No reason given") + (" (emulated)" if attempt.emulated else "")


def failures(attempts: Iterable[AttemptSummary]) -> list[Failures]:
    """Groups the failed attempts by status and then by cause, the most common first."""
    found: dict[str, dict[str, list[AttemptSummary]]] = defaultdict(lambda: defaultdict(list))
    for attempt in attempts:
        if attempt.failed:
            found[attempt.status][cause_of(attempt)].append(attempt)
    groups = (
        Failures(status, sorted(map(Cause._make, causes.items()), key=lambda cause: -len(cause.attempts)))
        for status, causes in found.items()
    )
    return sorted(groups, key=lambda group: -group.total)
