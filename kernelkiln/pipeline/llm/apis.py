"""Writes requests and reads replies in the Chat Completions and Responses APIs, for endpoints and batch files."""

from typing import Any

from kernelkiln.pipeline.llm.replies import FILTERED, LENGTH, STOP, PartialReply, ReplyPart, entries, field, text_of
from kernelkiln.pipeline.llm.retries import BadBody
from kernelkiln.records import Api, Model, Prompt

PATHS: dict[Api, str] = {"chat": "chat/completions", "responses": "responses"}
# Finish reasons by which OpenRouter, vLLM and DeepSeek say that the server failed, and not the model.
SERVER_FAILURES = ("error", "abort", "aborted", "insufficient_system_resource")
# The Responses API's events that add to a part of the reply, and those that end it.
DELTAS: dict[str, ReplyPart] = {
    "response.output_text.delta": "text",
    "response.reasoning_text.delta": "reasoning",
    "response.reasoning_summary_text.delta": "reasoning",
    "response.refusal.delta": "refusal",
}
LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


def request_body(prompt: Prompt, model: Model, limit_name: str = "max_completion_tokens") -> dict[str, Any]:
    """Builds a request's JSON without unset parameters, since servers may refuse a null or any temperature."""
    fields: dict[str, Any] = {"model": model.name}
    if model.api == "chat":
        fields["messages"] = [{"role": "system", "content": prompt.system}, {"role": "user", "content": prompt.user}]
        fields["temperature"] = model.temperature
        fields[limit_name] = model.max_tokens
        fields["reasoning_effort"] = model.reasoning_effort
    else:
        fields["instructions"], fields["input"] = prompt.system, prompt.user
        fields["temperature"] = model.temperature
        fields["max_output_tokens"] = model.max_tokens
        fields["reasoning"] = {"effort": model.reasoning_effort} if model.reasoning_effort else None
        fields["store"] = False  # this API keeps prompts and replies unless it is told not to
    body = {key: value for key, value in fields.items() if value is not None}
    for key, extra in model.extra_body.items():
        own = body.get(key)
        body[key] = own | extra if isinstance(own, dict) and isinstance(extra, dict) else extra
    return body


def read_body(body: object, partial: PartialReply) -> None:
    """Reads a whole reply of either API, since a batch's results may be from before the run's API was changed."""
    if field(body, "object") == "response" or isinstance(field(body, "output"), list):
        _read_response(body, partial)
        return
    _read_chat_chunk(body, partial)
    if not (isinstance(field(_choice(body), "message"), dict) or partial.finish_reason):
        raise BadBody(body)


def read_event(event: object, partial: PartialReply) -> None:
    """Reads one event of either API's stream."""
    kind = text_of(field(event, "type"))
    (_read_responses_event if kind == "error" or kind.startswith("response.") else _read_chat_chunk)(event, partial)


def _read_chat_chunk(chunk: object, partial: PartialReply) -> None:
    """Reads a streamed chunk or a whole completion. Azure's filter sends chunks with no choice, or with no text."""
    choice = _choice(chunk)
    partial.model = text_of(field(chunk, "model")) or partial.model
    partial.note_usage(field(chunk, "usage"), "prompt", "completion")
    delta = field(choice, "delta")
    message, take = (delta, partial.add) if isinstance(delta, dict) else (field(choice, "message"), partial.replace)
    content = field(message, "content")
    take("reasoning", text_of(field(message, "reasoning_content")) or text_of(field(message, "reasoning")))
    take("text", text_of(content) or "".join(text_of(field(part, "text")) for part in entries(content)))
    take("refusal", text_of(field(message, "refusal")))
    if error := field(chunk, "error") or field(choice, "error"):
        raise BadBody({"error": error})
    if field(chunk, "object") == "error" or not isinstance(chunk, dict):
        raise BadBody(chunk)
    partial.has_begun |= isinstance(message, dict)
    reason = text_of(field(choice, "finish_reason"))
    if reason.lower() in SERVER_FAILURES:
        raise BadBody({"error": f"The server gave up on the reply, with the finish reason {reason}."})
    if reason:
        partial.finish_reason = FILTERED if reason.startswith(FILTERED) else reason  # Gemini appends its cause


def _choice(body: object) -> object:
    return next(iter(entries(field(body, "choices"))), None)


def _read_response(body: object, partial: PartialReply) -> None:
    partial.model = text_of(field(body, "model")) or partial.model
    partial.note_usage(field(body, "usage"), "input", "output")
    messages, reasoning = (
        [item for item in entries(field(body, "output")) if field(item, "type") == kind]
        for kind in ("message", "reasoning")
    )
    partial.replace("reasoning", _joined(reasoning, "content", "text") or _joined(reasoning, "summary", "text"))
    partial.replace("text", _joined(messages, "content", "text"))
    partial.replace("refusal", _joined(messages, "content", "refusal"))
    status = field(body, "status") or "completed"
    if field(body, "error") or status not in ("completed", "incomplete"):
        error = field(body, "error") or f"The response is {status}."
        raise BadBody({"error": error, "error_type": field(body, "error_type")})
    reason = text_of(field(body, "incomplete_details", "reason")) or "incomplete"
    partial.finish_reason = STOP if status == "completed" else LENGTH if reason == "max_output_tokens" else reason


def _read_responses_event(event: object, partial: PartialReply) -> None:
    kind, response = text_of(field(event, "type")), field(event, "response")
    if kind.endswith("error"):
        raise BadBody(event)
    if kind in DELTAS:
        partial.add(DELTAS[kind], text_of(field(event, "delta")))
    elif kind in LAST_EVENTS and isinstance(response, dict):
        _read_response(response | {"status": kind.removeprefix("response.")}, partial)
    # response.created also comes before a rate limit's error, so it does not show that the model has started.
    partial.has_begun |= kind == "response.output_item.added"


def _joined(items: list[object], parts: str, key: str) -> str:
    texts = ("".join(text_of(field(part, key)) for part in entries(field(item, parts))) for item in items)
    return "\n\n".join(filter(None, texts))
