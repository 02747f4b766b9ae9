"""Reports a run's progress in lines, each held back until what it describes has been stored."""

import textwrap
from collections.abc import Callable

from kernelkiln.records import Attempt
from kernelkiln.runs.views.formatting import memory

ProgressCallback = Callable[[str], None]

MAX_REASON = 200


def shortened(text: str) -> str:
    return textwrap.shorten(text, MAX_REASON)


class ProgressLog:
    def __init__(self, progress: ProgressCallback, logs_waiting: bool = True) -> None:
        """Without `logs_waiting`, a kernel that only waits for a GPU gets no line."""
        self._progress, self._logs_waiting = progress, logs_waiting
        self._lines: list[str] = []

    def add(self, *lines: str) -> None:
        self._lines += lines

    def add_for_attempt(self, attempt: Attempt, text: str) -> None:
        kind = " (recorded)" if attempt.recorded else "" if attempt.origin == "model" else f" ({attempt.origin})"
        self.add(f"{attempt.task}: attempt {attempt.id}{kind}: {text}")

    def add_verdict(self, attempt: Attempt, success_text: str | None = None) -> None:
        has_finding = attempt.advice or (attempt.verdict and attempt.verdict.code)
        if attempt.speedup:
            shows_peak = attempt.prefer == "memory" and attempt.peak_bytes is not None
            peak = f", peak {memory(attempt.peak_bytes)}" if shows_peak else ""
            self.add_for_attempt(attempt, success_text or f"passed, {attempt.speedup:.2f}x{peak}, unconfirmed")
        elif self._logs_waiting or attempt.status != "needs_gpu" or has_finding:
            reason = f"Advice: {attempt.advice[0]}" if attempt.advice and attempt.waiting else attempt.reason
            self.add_for_attempt(attempt, f"{attempt.status}: {shortened(reason)}")

    def publish(self) -> None:
        lines, self._lines = self._lines, []
        for line in lines:
            self._progress(line)
