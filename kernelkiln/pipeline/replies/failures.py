"""What a server's error means for the request. Endpoints and batch files share this."""

import re
from collections.abc import Iterator
from typing import Literal

from kernelkiln.pipeline.replies.chat import error_text, field

Kind = Literal["passing", "lasting", "too_long", "filtered"]

PASSING_STATUSES = (408, 409, 425, 429)
NO_CREDIT_CODE = re.compile(r"insufficient_quota|spend_limit|usage_limit|billing|credit_balance")
NO_CREDIT_WORDS = re.compile(
    r"spend(ing)? (limit|cap)|insufficient (credit|balance|funds)|credit balance", re.IGNORECASE
)
TOO_LONG = re.compile(
    r"context.(length|size|window)|maximum model length|(prompt|input)( is)? too (long|large)|request_too_large"
    r"|input token count.{0,40}exceeds",
    re.IGNORECASE,
)
FILTERED_CODE = re.compile(r"content_filter|content_policy|invalid_prompt|cyber_policy|policy_violation")


def kind_of(status: int | None, body: object) -> Kind:
    """An error can come with status 200, and then its own code may be the status that it should have had."""
    codes = " ".join(str(field(level, key)) for level in _levels(body) for key in ("code", "type"))
    words = error_text(body)
    if status in (200, None):
        status = int(number[0]) if (number := re.search(r"\b[45]\d\d\b", codes)) else None
    if NO_CREDIT_CODE.search(codes) or NO_CREDIT_WORDS.search(words):
        return "lasting"
    if status == 413 or (status not in (401, 402, 403, 429) and TOO_LONG.search(f"{codes} {words}")):
        return "too_long"
    if FILTERED_CODE.search(codes):
        return "filtered"
    return "passing" if status is None or status >= 500 or status in PASSING_STATUSES else "lasting"


def refused_parameter(body: object) -> str | None:
    """One that the model does not take at all, as against a value that is out of range."""
    words = error_text(body)
    if not re.search(r"unsupported|not support|unknown|unrecognized|not permitted|deprecated", words, re.IGNORECASE):
        return None
    named = " ".join([*(str(field(level, "param")) for level in _levels(body)), words])
    found = re.search(r"\b(temperature|max_tokens|max_completion_tokens)\b", named)
    return found[0] if found else None


def _levels(body: object) -> Iterator[object]:
    body = body[0] if isinstance(body, list) and body else body
    while isinstance(body, dict):
        yield body
        body = body.get("error")
