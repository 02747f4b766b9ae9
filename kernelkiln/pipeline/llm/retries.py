"""Retries a request after a TransientFailure. `failures.classify_error` decides which errors are transient."""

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
    """Retries one model's requests: for `retry_minutes` once it has answered, and else TRIES times in all."""

    def __init__(self, notify: Callable[[str], None]) -> None:
        self._notify = notify
        self.has_answered = False  # A model that has never answered is more likely set up wrongly than down.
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


def retry_after_seconds(headers: Mapping[str, str]) -> float | None:
    """Reads the seconds to wait from retry-after-ms, or from Retry-After as seconds or a date."""
    parsers = (
        lambda: float(headers["retry-after-ms"]) / 1000,
        lambda: float(headers["retry-after"]),
        lambda: email.utils.parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time(),
    )
    for parse in parsers:
        with contextlib.suppress(KeyError, ValueError, OverflowError):
            if not math.isnan(seconds := parse()):  # type: ignore[no-untyped-call]
                return float(min(max(seconds, 0), MAX_WAIT_SECONDS))
    return None


def _wait(state: tenacity.RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    requested = error.wait_seconds if isinstance(error, TransientFailure) else None
    if requested is None:
        return _backoff(state)
    return requested if state.attempt_number < TRIES else max(requested, _backoff(state))
