"""What a server's error means for the request. Endpoints and batch files share this."""

import re
from http import HTTPStatus
from typing import Literal

from kernelkiln.errors import SetupError
from kernelkiln.pipeline.llm.bodies import error_levels, error_text, field
from kernelkiln.pipeline.llm.partial import FILTERED, LENGTH
from kernelkiln.records import Reply

FailureKind = Literal["passing", "lasting", "too_long", "filtered", "cut_off"]

# Errors of these kinds are the attempt's outcome: a reply with this finish reason.
FINISH_REASONS: dict[FailureKind, str] = {"filtered": FILTERED, "cut_off": LENGTH}
PASSING_STATUSES = (408, 409, 425, 429)
NO_CREDIT_CODE = re.compile(r"insufficient_quota|spend_limit|usage_limit|billing|credit_balance")
NO_CREDIT_WORDS = re.compile(
    r"spend(ing)? (limit|cap)|insufficient (credit|balance|funds)|credit balance", re.IGNORECASE
)
TOO_LONG = re.compile(
    r"context.(length|size|window)|maximum model length|(prompt|input)( is)? too (long|large)|request_too_large"
    r"|input token count.{0,40}exceeds|string_too_long",
    re.IGNORECASE,
)
# OpenAI's 429 for one request that is larger than a whole minute's allowance of tokens. No wait heals it.
OVER_THE_RATE_ALONE = re.compile(r"request too large", re.IGNORECASE)
FILTERED_CODE = re.compile(r"content_filter|invalid_prompt|(content|cyber|bio)_policy|policy_violation|\brefusal\b")
FILTERED_WORDS = re.compile(r"blocked by content filter|content (filtering|management) policy", re.IGNORECASE)
CUT_OFF = re.compile(r"max_tokens_exceeded|model output limit was reached", re.IGNORECASE)
ONLY_RESPONSES = re.compile(
    r"(only|use)\b.{0,30}(v1/responses|responses api)|not supported in the v1/chat/completions"
    r"|chatCompletion operation does not work",
    re.IGNORECASE,
)
REFUSES = re.compile(
    r"unsupported|not support|n't support|unknown|unrecognized|unexpected (keyword|field|param)|deprecated"
    r"|not (permitted|allowed|implemented)|must be false"
    r"|only (be set to |be )?1(\.0)?\b(?!\.\d)",  # a temperature that the model fixes
    re.IGNORECASE,
)
PARAMETER = re.compile(
    r"\b(temperature|max_tokens|max_completion_tokens|stream_options|stream)(?:ing)?\b", re.IGNORECASE
)


class TransientFailure(SetupError):
    """A failure that may heal and has cost nothing, with the wait that the server asked for."""

    def __init__(self, message: str, wait_seconds: float | None = None) -> None:
        super().__init__(message)
        self.wait_seconds = wait_seconds


class BrokenOff(SetupError):
    """A reply that was begun and not finished. `partial` is only for counting what it used."""

    def __init__(self, message: str, partial: Reply) -> None:
        super().__init__(message)
        self.partial = partial


class TooLong(SetupError):
    """The model's context, or its limit on one request, does not hold the request."""


def kind_of(status: int | None, body: object, has_text: bool = False) -> FailureKind:
    """An error can come with status 200, and then its own code may be the status that it should have had.

    `has_text` says that a part of the reply came first. A full context has then cut the reply off.
    """
    levels = [found for level in error_levels(body) for found in (level, field(level, "metadata"))]
    codes = " ".join(str(field(level, key)) for level in levels for key in ("code", "type", "error_type"))
    words = error_text(body)
    if status in (200, None):
        status = int(number[0]) if (number := re.search(r"\b[45]\d\d\b", codes)) else None
    if NO_CREDIT_CODE.search(codes) or NO_CREDIT_WORDS.search(words):
        return "lasting"
    if CUT_OFF.search(f"{codes} {words}"):
        return "cut_off"
    if status == 413 or OVER_THE_RATE_ALONE.search(words):
        return "too_long"
    if status not in (401, 402, 403, 429) and TOO_LONG.search(f"{codes} {words}"):
        return "cut_off" if has_text else "too_long"
    # OpenRouter's moderation gives reasons, and its guardrails the patterns that matched.
    is_flagged = status == 403 and any(field(level, "reasons") or field(level, "patterns") for level in levels)
    if is_flagged or FILTERED_CODE.search(codes) or FILTERED_WORDS.search(words):
        return "filtered"
    may_heal = status is None or status in PASSING_STATUSES or (status >= 500 and status != HTTPStatus.NOT_IMPLEMENTED)
    return "passing" if may_heal else "lasting"


def needs_responses(body: object) -> bool:
    return bool(ONLY_RESPONSES.search(error_text(body)))


def refused_parameter(body: object) -> str | None:
    """One that the model does not take at all, as against a value that is out of range."""
    words = error_text(body)
    stated = " ".join(str(field(level, "param")) for level in error_levels(body))
    if "stream_options" in f"{stated} {words}" or "include_usage" in words:
        return "stream_options"
    if "stream" in stated.split() or "verified to stream" in words:
        return "stream"
    found = PARAMETER.search(f"{stated} {words}") if REFUSES.search(words) else None
    return found[1].lower() if found else None
