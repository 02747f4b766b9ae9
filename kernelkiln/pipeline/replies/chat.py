"""Chat Completions bodies, in and out. The endpoint and batch files share them."""

from typing import Any, Literal

from kernelkiln.errors import SetupError
from kernelkiln.records import Model, Prompt, Reply

MAX_ERROR_CHARACTERS = 400
FILTERED = "content_filter"


class BadBody(Exception):
    """A body that holds no completion."""

    def __init__(self, body: object) -> None:
        super().__init__(error_text(body) if field(body, "error") or field(body, "message") else "it holds no choices")
        self.body = body


class TooLong(SetupError):
    """The model's context does not hold the request."""


def request_body(prompt: Prompt, model: Model, limit_name: str) -> dict[str, Any]:
    """Unset parameters stay out: some servers refuse a null, and reasoning models a temperature."""
    body = {
        "model": model.name,
        "messages": [{"role": "system", "content": prompt.system}, {"role": "user", "content": prompt.user}],
        "temperature": model.temperature,
        limit_name: model.max_tokens,
        "reasoning_effort": model.reasoning_effort,
    }
    return {key: value for key, value in body.items() if value is not None} | model.extra_body


def read_reply(body: object, source: Literal["endpoint", "batch"]) -> Reply:
    choices = field(body, "choices")
    choice = choices[0] if isinstance(choices, list) and choices else None
    message = field(choice, "message")
    if field(choice, "error"):  # a gateway's word that the model behind it failed part way
        raise BadBody({"error": field(choice, "error")})
    if not isinstance(message, dict):
        raise BadBody(body)
    usage = field(body, "usage")
    sent, came, total = (_count(field(usage, f"{name}_tokens")) for name in ("prompt", "completion", "total"))
    if sent == 0:  # no prompt is empty, so the server does not count
        sent, came = None, came or None
    elif sent and came is not None and total:
        came = max(came, total - sent)  # some leave reasoning out of the completion
    content = message.get("content")
    if isinstance(content, list):
        content = "".join(_text(field(part, "text")) or "" for part in content)
    refusal = _text(message.get("refusal"))
    return Reply(
        text=_text(content) or refusal or "",
        source=source,
        model=_text(field(body, "model")),
        reasoning=_text(message.get("reasoning_content")) or _text(message.get("reasoning")),
        finish_reason="refusal" if refusal else _text(field(choice, "finish_reason")),
        prompt_tokens=sent,
        completion_tokens=came,
        cached_tokens=_count(field(usage, "prompt_tokens_details", "cached_tokens")),
        reasoning_tokens=_count(field(usage, "completion_tokens_details", "reasoning_tokens")),
    )


def as_asked(reply: Reply, model: Model, temperature: float | None) -> Reply:
    cost = model.prices.of_reply(reply) if model.prices else None
    return reply.model_copy(update={"cost": cost, "temperature": temperature})


def error_text(body: object) -> str:
    """The innermost message: servers nest it to different depths."""
    body = body[0] if isinstance(body, list) and body else body
    while inner := field(body, "error") or field(body, "message") or field(body, "detail"):
        body = inner
    return " ".join((_text(str(body)) or "").split())[:MAX_ERROR_CHARACTERS]


def field(value: object, *path: str) -> object:
    """Any level of a server's JSON may be missing, null or of another type."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _text(value: object) -> str | None:
    # JSON can spell half of a surrogate pair, which no file can hold.
    return value.encode(errors="replace").decode() if isinstance(value, str) and value else None


def _count(value: object) -> int | None:
    return value if type(value) is int and 0 <= value < 2**53 else None
