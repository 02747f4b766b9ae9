"""The Responses API: a request's body, and reading a response or an event of its stream."""

from typing import Any

from kernelkiln.pipeline.llm.bodies import BadBody, entries, field, text_of
from kernelkiln.pipeline.llm.partial import LENGTH, STOP, PartialReply, ReplyChunk
from kernelkiln.records import Model, Prompt

PATH = "responses"
DELTAS: dict[str, ReplyChunk] = {
    "response.output_text.delta": "text",
    "response.reasoning_text.delta": "reasoning",
    "response.reasoning_summary_text.delta": "reasoning",
    "response.refusal.delta": "refusal",
}
LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


def request_fields(prompt: Prompt, model: Model) -> dict[str, Any]:
    return {
        "model": model.name,
        "instructions": prompt.system,
        "input": prompt.user,
        "temperature": model.temperature,
        "max_output_tokens": model.max_tokens,
        "reasoning": {"effort": model.reasoning_effort} if model.reasoning_effort else None,
        "store": False,  # this API keeps prompts and replies unless it is told not to
    }


def is_response(body: object) -> bool:
    return field(body, "object") == "response" or isinstance(field(body, "output"), list)


def is_event(event: object) -> bool:
    kind = text_of(field(event, "type"))
    return kind == "error" or kind.startswith("response.")


def read_response(body: object, partial: PartialReply) -> None:
    partial.model = text_of(field(body, "model")) or partial.model
    partial.note_usage(field(body, "usage"), "input", "output")
    messages, thoughts = (
        [item for item in entries(field(body, "output")) if field(item, "type") == kind]
        for kind in ("message", "reasoning")
    )
    partial.replace("reasoning", _joined(thoughts, "content", "text") or _joined(thoughts, "summary", "text"))
    partial.replace("text", _joined(messages, "content", "text"))
    partial.replace("refusal", _joined(messages, "content", "refusal"))
    status = field(body, "status") or "completed"
    if field(body, "error") or status not in ("completed", "incomplete"):
        error = field(body, "error") or f"The response is {status}."
        raise BadBody({"error": error, "error_type": field(body, "error_type")})
    reason = text_of(field(body, "incomplete_details", "reason")) or "incomplete"
    partial.finish_reason = STOP if status == "completed" else LENGTH if reason == "max_output_tokens" else reason


def read_event(event: object, partial: PartialReply) -> None:
    kind, response = text_of(field(event, "type")), field(event, "response")
    if kind.endswith("error"):
        raise BadBody(event)
    if kind in DELTAS:
        partial.add(DELTAS[kind], text_of(field(event, "delta")))
    elif kind in LAST_EVENTS and isinstance(response, dict):
        read_response(response | {"status": kind.removeprefix("response.")}, partial)
    # response.created also comes before a rate limit's error, so it does not show that the model has started.
    partial.has_begun |= kind == "response.output_item.added"


def _joined(items: list[object], parts: str, key: str) -> str:
    texts = ("".join(text_of(field(part, key)) for part in entries(field(item, parts))) for item in items)
    return "\n\n".join(filter(None, texts))
