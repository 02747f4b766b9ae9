"""Chooses between Chat Completions and the Responses API. Endpoints and batch files share this."""

from typing import Any

from kernelkiln.pipeline.llm import chat, responses
from kernelkiln.pipeline.llm.partial import PartialReply
from kernelkiln.records import Api, Model, Prompt

PATHS: dict[Api, str] = {"chat": chat.PATH, "responses": responses.PATH}


def request_body(prompt: Prompt, model: Model, limit_name: str = "max_completion_tokens") -> dict[str, Any]:
    """Unset parameters stay out: some servers refuse a null, and reasoning models a temperature."""
    is_chat = model.api == "chat"
    fields = chat.request_fields(prompt, model, limit_name) if is_chat else responses.request_fields(prompt, model)
    body = {key: value for key, value in fields.items() if value is not None}
    for key, extra in model.extra_body.items():
        own = body.get(key)
        body[key] = own | extra if isinstance(own, dict) and isinstance(extra, dict) else extra
    return body


def read_body(body: object, partial: PartialReply) -> None:
    """By its shape, since a batch's results may be from before the run's API was changed."""
    (responses.read_response if responses.is_response(body) else chat.read_completion)(body, partial)


def read_event(event: object, partial: PartialReply) -> None:
    (responses.read_event if responses.is_event(event) else chat.read_chunk)(event, partial)
