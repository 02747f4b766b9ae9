"""Chat Completions: a request's body, and reading a completion or a chunk of its stream."""

from typing import Any

from kernelkiln.pipeline.llm.bodies import BadBody, entries, field, text_of
from kernelkiln.pipeline.llm.partial import FILTERED, PartialReply
from kernelkiln.records import Model, Prompt

PATH = "chat/completions"
# Finish reasons by which OpenRouter, vLLM and DeepSeek say that the server failed, and not the model.
SERVER_FAILURES = ("error", "abort", "aborted", "insufficient_system_resource")


def request_fields(prompt: Prompt, model: Model, limit_name: str) -> dict[str, Any]:
    return {
        "model": model.name,
        "messages": [{"role": "system", "content": prompt.system}, {"role": "user", "content": prompt.user}],
        "temperature": model.temperature,
        limit_name: model.max_tokens,
        "reasoning_effort": model.reasoning_effort,
    }


def read_completion(body: object, partial: PartialReply) -> None:
    read_chunk(body, partial)
    if not (isinstance(field(_choice(body), "message"), dict) or partial.finish_reason):
        raise BadBody(body)


def read_chunk(chunk: object, partial: PartialReply) -> None:
    """A chunk may hold no choice, or a choice without text: Azure sends its filter's findings so."""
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
