"""A run's progress, in lines. They are held back until what they tell of is stored."""

import textwrap
from collections.abc import Callable

from kernelkiln.records import Attempt

Progress = Callable[[str], None]

MAX_REASON = 200


def shortened(words: str) -> str:
    return textwrap.shorten(words, MAX_REASON)


class ProgressLog:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._lines: list[str] = []

    def add(self, *lines: str) -> None:
        self._lines += lines

    def of_attempt(self, attempt: Attempt, words: str) -> None:
        kind = " (recorded)" if attempt.recorded else "" if attempt.origin == "model" else f" ({attempt.origin})"
        self.add(f"{attempt.task}: attempt {attempt.id}{kind}: {words}")

    def of_verdict(self, attempt: Attempt, good_news: str | None = None) -> None:
        if attempt.speedup:
            self.of_attempt(attempt, good_news or f"passed, {attempt.speedup:.2f}x, unconfirmed")
        else:
            reason = f"Advice: {attempt.advice[0]}" if attempt.advice and attempt.waiting else attempt.reason
            self.of_attempt(attempt, f"{attempt.status}: {shortened(reason)}")

    def publish(self) -> None:
        lines, self._lines = self._lines, []
        for line in lines:
            self._progress(line)
