"""Tries a request again after a failure that may heal and has cost nothing."""

import contextlib
import email.utils
import math
import threading
import time
from collections.abc import Callable, Mapping

import tenacity

from kernelkiln.pipeline.llm.failures import TransientFailure
from kernelkiln.records import Reply

TRIES = 5
MAX_WAIT_SECONDS = 120
MAX_BACKOFF_SECONDS = 20

_backoff = tenacity.wait_exponential(multiplier=0.5, max=MAX_BACKOFF_SECONDS) + tenacity.wait_random(0, 0.5)


class Retrier:
    """For one model. One that has answered is waited for. One that never has is more likely set up wrongly."""

    def __init__(self, notify: Callable[[str], None]) -> None:
        self._notify = notify
        self.has_answered = False
        self.closed = threading.Event()

    def run(self, ask: Callable[[], Reply], retry_minutes: float) -> Reply:
        def gives_up(state: tenacity.RetryCallState) -> bool:
            is_worth_waiting = self.has_answered and (state.seconds_since_start or 0) < 60 * retry_minutes
            return self.closed.is_set() or (state.attempt_number >= TRIES and not is_worth_waiting)

        def announce(state: tenacity.RetryCallState) -> None:
            if state.attempt_number >= TRIES and state.outcome:
                self._notify(f"{state.outcome.exception()} Trying again for up to {retry_minutes:g} minutes.")

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(TransientFailure),
            stop=gives_up,
            wait=_wait,
            sleep=tenacity.sleep_using_event(self.closed),
            before_sleep=announce,
            reraise=True,
        )
        reply: Reply = retrying(ask)
        self.has_answered = True
        return reply


def asked_wait(headers: Mapping[str, str]) -> float | None:
    """Seconds, from retry-after-ms, or from Retry-After as seconds or a date."""
    readings = (
        lambda: float(headers["retry-after-ms"]) / 1000,
        lambda: float(headers["retry-after"]),
        lambda: email.utils.parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time(),
    )
    for reading in readings:
        with contextlib.suppress(KeyError, ValueError, OverflowError):
            if not math.isnan(seconds := reading()):  # type: ignore[no-untyped-call]
                return float(min(max(seconds, 0), MAX_WAIT_SECONDS))
    return None


def _wait(state: tenacity.RetryCallState) -> float:
    error = state.outcome and state.outcome.exception()
    asked = error.wait_seconds if isinstance(error, TransientFailure) else None
    if asked is None:
        return _backoff(state)
    return asked if state.attempt_number < TRIES else max(asked, _backoff(state))
