"""Classifies a server's errors, for endpoints and batch files, and retries the transient ones."""

import contextlib
import email.utils
import json
import math
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from http import HTTPStatus
from typing import Literal

import tenacity

from kernelkiln.errors import SetupError
from kernelkiln.pipeline.llm.replies import FILTERED, LENGTH, field, storable
from kernelkiln.records import Reply

TRIES = 5
MAX_WAIT_SECONDS = 120
MAX_BACKOFF_SECONDS = 20

_backoff = tenacity.wait_exponential(multiplier=0.5, max=MAX_BACKOFF_SECONDS) + tenacity.wait_random(0, 0.5)
FailureKind = Literal["transient", "permanent", "too_long", "filtered", "cut_off"]

# Errors of these kinds are the attempt's outcome: a reply with this finish reason.
FINISH_REASONS: dict[FailureKind, str] = {"filtered": FILTERED, "cut_off": LENGTH}
MAX_ERROR_CHARACTERS = 400
RETRIED_STATUSES = (408, 409, 425, 429)  # These HTTP statuses are retried, as is every 5xx but 501.
NO_CREDIT_CODE = re.compile(r"insufficient_quota|spend_limit|usage_limit|billing|credit_balance")
NO_CREDIT_MESSAGE = re.compile(
    r"spend(ing)? (limit|cap)|insufficient (credit|balance|funds)|credit balance", re.IGNORECASE
)
TOO_LONG = re.compile(
    r"context.(length|size|window)|maximum model length|(prompt|input)( is)? too (long|large)|request_too_large"
    r"|input token count.{0,40}exceeds|string_too_long",
    re.IGNORECASE,
)
# OpenAI's 429 for one request that is larger than a whole minute's allowance of tokens. Waiting cannot help.
EXCEEDS_RATE_LIMIT = re.compile(r"request too large", re.IGNORECASE)
FILTERED_CODE = re.compile(r"content_filter|invalid_prompt|(content|cyber|bio)_policy|policy_violation|\brefusal\b")
FILTERED_MESSAGE = re.compile(r"blocked by content filter|content (filtering|management) policy", re.IGNORECASE)
CUT_OFF = re.compile(r"max_tokens_exceeded|model output limit was reached", re.IGNORECASE)
ONLY_RESPONSES = re.compile(
    r"(only|use)\b.{0,30}(v1/responses|responses api)|not supported in the v1/chat/completions"
    r"|chatCompletion operation does not work",
    re.IGNORECASE,
)
UNSUPPORTED = re.compile(
    r"unsupported|not support|n't support|unknown|unrecognized|unexpected (keyword|field|param)|deprecated"
    r"|not (permitted|allowed|implemented)|must be false"
    r"|only (be set to |be )?1(\.0)?\b(?!\.\d)",  # a temperature that the model fixes
    re.IGNORECASE,
)
PARAMETER = re.compile(
    r"\b(temperature|max_tokens|max_completion_tokens|stream_options|stream)(?:ing)?\b", re.IGNORECASE
)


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


class BadBody(Exception):
    """A body, or an event of a stream, that holds an error or no completion."""

    def __init__(self, body: object) -> None:
        super().__init__("the response holds no completion")
        self.body = body


class TransientFailure(SetupError):
    """A failure that has cost nothing and may be retried. `wait_seconds` is the wait that the server asked for."""

    def __init__(self, message: str, wait_seconds: float | None = None) -> None:
        super().__init__(message)
        self.wait_seconds = wait_seconds


class ReplyInterrupted(SetupError):
    """A reply was begun and not finished. `partial` serves only to count the tokens that it used."""

    def __init__(self, message: str, partial: Reply) -> None:
        super().__init__(message)
        self.partial = partial


class PromptTooLong(SetupError):
    """The model's context, or its limit on one request, does not hold the request."""


def classify_error(status: int | None, body: object, has_text: bool = False) -> FailureKind:
    """Classifies an error. If it came with HTTP status 200, a status among the body's codes is used instead.

    `has_text` says that a part of the reply came first. A full context has then cut the reply off.
    """
    levels = [found for level in error_levels(body) for found in (level, field(level, "metadata"))]
    codes = " ".join(str(field(level, key)) for level in levels for key in ("code", "type", "error_type"))
    message = error_text(body)
    if status in (200, None):
        status = int(number[0]) if (number := re.search(r"\b[45]\d\d\b", codes)) else None
    if NO_CREDIT_CODE.search(codes) or NO_CREDIT_MESSAGE.search(message):
        return "permanent"
    if CUT_OFF.search(f"{codes} {message}"):
        return "cut_off"
    if status == 413 or EXCEEDS_RATE_LIMIT.search(message):
        return "too_long"
    if status not in (401, 402, 403, 429) and TOO_LONG.search(f"{codes} {message}"):
        return "cut_off" if has_text else "too_long"
    # OpenRouter's moderation gives reasons, and its guardrails the patterns that matched.
    is_flagged = status == 403 and any(field(level, "reasons") or field(level, "patterns") for level in levels)
    if is_flagged or FILTERED_CODE.search(codes) or FILTERED_MESSAGE.search(message):
        return "filtered"
    if status is None or status in RETRIED_STATUSES or (status >= 500 and status != HTTPStatus.NOT_IMPLEMENTED):
        return "transient"
    return "permanent"


def needs_responses(body: object) -> bool:
    return bool(ONLY_RESPONSES.search(error_text(body)))


def refused_parameter(body: object) -> str | None:
    """Names the parameter that an error says the model does not support. A value out of range does not count."""
    message = error_text(body)
    stated = " ".join(str(field(level, "param")) for level in error_levels(body))
    if "stream_options" in f"{stated} {message}" or "include_usage" in message:
        return "stream_options"
    if "stream" in stated.split() or "verified to stream" in message:
        return "stream"
    found = PARAMETER.search(f"{stated} {message}") if UNSUPPORTED.search(message) else None
    return found[1].lower() if found else None


def json_or_text(text: str) -> object:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    return text


def error_levels(body: object) -> Iterator[object]:
    """Yields nested errors, outermost first. Gemini wraps one in a list, and OpenRouter nests one in metadata.raw."""
    while body := body[0] if isinstance(body, list) and body else body:
        yield body
        raw = field(body, "metadata", "raw")
        body = field(body, "error") or (json_or_text(raw) if isinstance(raw, str) else raw)


def error_text(body: object) -> str:
    """Joins the messages of an error's levels into one short line. With no message, it shows the innermost level."""
    levels = list(error_levels(body))
    found = (level if isinstance(level, str) else field(level, "message") or field(level, "detail") for level in levels)
    messages = dict.fromkeys(map(str, filter(None, found))) or map(str, levels[-1:])
    return " ".join(storable(": ".join(messages)).split())[:MAX_ERROR_CHARACTERS]
