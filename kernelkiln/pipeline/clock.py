"""A command's time limit, and the run's budget of hours, which all its commands share."""

import math
import time

from kernelkiln.errors import OutOfTime
from kernelkiln.runs.storage.store import Store

# The end of the hours is kept for the requests in flight, and for confirming winners.
CLOSING_SHARE, MAX_CLOSING_SECONDS = 0.1, 1800
# A killed command loses at most this much of its count.
KEEP_SECONDS = 10


class Clock:
    """`began` is the command's monotonic start, and `earlier_seconds` what the run had used by then."""

    def __init__(self, began: float, max_minutes: float | None, hours: float | None, earlier_seconds: float) -> None:
        self._began, self._earlier, self._kept = began, earlier_seconds, began
        self._max_minutes, self._hours = max_minutes, hours
        budget = 3600 * (hours or math.inf)
        self._budget_ends = began + budget - earlier_seconds
        self._closing = self._budget_ends - min(CLOSING_SHARE * budget, MAX_CLOSING_SECONDS)
        self.deadline = min(self._budget_ends, began + 60 * (max_minutes or math.inf))

    @property
    def why_stopped(self) -> str | None:
        """Why no more requests go out, if so."""
        return f"the budget of {self._hours:g} hours is used" if time.monotonic() >= self._closing else None

    @property
    def last_words(self) -> str:
        if self.deadline == self._budget_ends:
            return f"Stopped at the budget of {self._hours:g} hours. Raise it to go on."
        return f"Stopped at the limit of {self._max_minutes:g} minutes. Repeat the command to go on."

    def check(self) -> None:
        if time.monotonic() >= self.deadline:
            raise OutOfTime

    def keep(self, store: Store, now: bool = True) -> None:
        if now or time.monotonic() - self._kept >= KEEP_SECONDS:
            self._kept = time.monotonic()
            store.set_seconds(self._earlier + self._kept - self._began)
