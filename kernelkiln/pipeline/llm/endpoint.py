"""The client for any OpenAI-compatible endpoint."""

import contextlib
import functools
import json
import time
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import parse_qs, urljoin, urlsplit

import httpx2

from kernelkiln.errors import SetupError
from kernelkiln.pipeline.llm import apis
from kernelkiln.pipeline.llm.bodies import BadBody, entries, error_levels, error_text, field, json_or_text
from kernelkiln.pipeline.llm.connection import CONNECT_SECONDS, Answer, Connection
from kernelkiln.pipeline.llm.failures import (
    FINISH_REASONS,
    BrokenOff,
    TooLong,
    TransientFailure,
    kind_of,
    needs_responses,
    refused_parameter,
)
from kernelkiln.pipeline.llm.keys import HEADERS_VARIABLE, KEY_VARIABLE, Secrets, environment_headers, read_key
from kernelkiln.pipeline.llm.partial import UNSTATED, Arrived, OverLimit, PartialReply, as_asked
from kernelkiln.pipeline.llm.providers import OPENAI_ADDRESS, endpoint_address, provider_at, server_name
from kernelkiln.pipeline.llm.retries import Retrier, asked_wait
from kernelkiln.prompts.render import prompt_tokens
from kernelkiln.records import Model, Prompt, Reply

# No tokenizer gets code into under this share of our estimate. A count below the least is a stub's, and means nothing.
CUT_SHARE, MIN_COUNTED_TOKENS = 0.55, 1000
# A server that drops a connection after this long was at work on the reply, even if it had sent none of it.
AT_WORK_SECONDS = 60
ADVICE = {
    401: "Check {}.",
    403: "Check that {} may use this model.",
    404: "Check --model, and the address, which usually ends in /v1. Some models need --api responses.",
}
# What a server may answer to a stream that it cannot give.
BAD_REQUEST_STATUSES = (400, 422, 501)
# These say nothing about the request, whatever their words.
OUTAGE_STATUSES = (429, 502, 503, 504)


class RequestRejected(SetupError):
    """An error that the server sent, in place of a reply or in the middle of one. Its body has no secret left."""

    def __init__(self, message: str, status: int | None, body: object, wait_seconds: float | None = None) -> None:
        super().__init__(message)
        self.status, self.body, self.wait_seconds = status, body, wait_seconds


class Endpoint:
    """For one model. Threads may share it. `is_own` marks a model's own address, which gets no OPENAI_ header."""

    def __init__(
        self,
        base_url: str | None,
        variable: str | None = KEY_VARIABLE,
        notify: Callable[[str], None] = lambda _: None,
        is_own: bool = False,
        secrets: Secrets | None = None,
    ) -> None:
        address = endpoint_address(base_url) or (OPENAI_ADDRESS if read_key(variable) else None)
        if not address:
            raise SetupError(f"No endpoint is set. Set {variable} for OpenAI, or give --base-url for another server.")
        self._variable, self._say_once = variable or "the model's key_variable", functools.cache(notify)
        self._secrets, self._provider = secrets or Secrets([variable], [address]), provider_at(address)
        self._connection = Connection(address, _headers(address, variable, is_own))
        self._retrier = Retrier(self._say_once)
        self._refused: set[str] = set()
        """The parameters that the server has refused, and "chat" if it has refused that API."""
        self.address, self.name = address, self._secrets.blank(server_name(address))

    def complete(self, prompt: Prompt, model: Model, arrived: Arrived = lambda _: None) -> Reply:
        """A reply that broke off has used tokens, so BrokenOff leaves trying again to the caller and its budget."""
        reply = self._retrier.run(lambda: self.complete_once(prompt, model, arrived), model.retry_minutes)
        if MIN_COUNTED_TOKENS <= (reply.prompt_tokens or 0) < CUT_SHARE * prompt_tokens(prompt):
            self._say_once(
                f"{self.name} counted far fewer tokens than a prompt has, so it may be cutting prompts short, as "
                "Ollama does. Raise the server's context, or give its size as --context-tokens."
            )
        return reply

    def complete_once(self, prompt: Prompt, model: Model, arrived: Arrived = lambda _: None) -> Reply:
        """Waits out no failure. Only a request with a part that the server refuses goes again, without that part."""
        asked, partial = self._as_taken(model), PartialReply("endpoint", arrived)
        body = self._body(prompt, asked)
        try:
            self._receive(asked, body, partial)
        except OverLimit as limit:
            reply = partial.as_reply(limit.finish_reason)
        except RequestRejected as error:
            if not partial.has_begun and self._learn_from(error, asked, body):
                return self.complete_once(prompt, model, arrived)
            reply = self._outcome_of(error, partial, "stream" in body)
        else:
            reply = partial.as_reply()
        reply = self._secrets.blank_reply(reply, prompt)
        return as_asked(reply.model_copy(update={"model": reply.model or model.name}), prompt, model, asked.temperature)

    def list_models(self) -> list[str]:
        """Empty for a provider whose list does not tell what a request can name."""
        if not self._provider.lists_models:
            return []
        try:
            with self._request("models", None, CONNECT_SECONDS, CONNECT_SECONDS) as answer:
                listed = field(self._secrets.blank_json(json.loads(answer.text())), "data")
        except OverLimit:
            raise SetupError(f"{self.name} did not finish its list of models. Check that the server runs.") from None
        return [str(field(model, "id")) for model in entries(listed)]

    def close(self) -> None:
        self._retrier.closed.set()
        self._connection.close()

    def _as_taken(self, model: Model) -> Model:
        """The model's options as they will take effect here, so that a reply records the temperature that it had."""
        changes: dict[str, object] = {"api": "responses"} if "chat" in self._refused else {}
        if "temperature" in self._refused:
            changes["temperature"] = None
        elif (model.temperature or 0) > (highest := self._provider.max_temperature):
            changes["temperature"] = highest
            self._say_once(f"{self.name} takes no temperature above {highest:g}, so {model.name} is asked at that.")
        if model.reasoning_effort and not self._provider.takes_reasoning_effort:
            changes["reasoning_effort"] = None
            self._say_once(f"{self.name} ignores reasoning_effort, so none is sent. Set thinking in extra_body.")
        return model.model_copy(update=changes)

    def _body(self, prompt: Prompt, model: Model) -> dict[str, Any]:
        names = self._provider.limit_names
        body = apis.request_body(prompt, model, names[names[0] in self._refused])
        if not model.stream or "stream" in self._refused:
            return body
        wants_counts = model.api == "chat" and "stream_options" not in self._refused
        return {"stream": True} | ({"stream_options": {"include_usage": True}} if wants_counts else {}) | body

    def _receive(self, model: Model, body: dict[str, Any], partial: PartialReply) -> None:
        began, limits = time.monotonic(), (60 * model.idle_minutes, 60 * model.reply_minutes)
        try:
            with self._request(apis.PATHS[model.api], body, *limits) as answer:
                if answer.is_stream:
                    self._read_stream(answer, model, partial)
                else:
                    apis.read_body(json.loads(answer.text()), partial)
        except (TransientFailure, OverLimit) as error:
            if partial.finish_reason:
                return  # only the counts, which come after the reply's end, are lost
            was_at_work = isinstance(error, _Dropped) and time.monotonic() - began >= AT_WORK_SECONDS
            if isinstance(error, TransientFailure) and (partial.has_begun or was_at_work or isinstance(error, _Silent)):
                raise self._broken_off(error, partial) from None
            raise

    def _read_stream(self, answer: Answer, model: Model, partial: PartialReply) -> None:
        for data in answer.events():
            if data == "[DONE]":
                if model.api == "chat" and partial.characters:
                    partial.finish_reason = partial.finish_reason or UNSTATED
                break
            try:
                event = json.loads(data)
            except ValueError:
                raise _Dropped(f"{self.name} sent a broken event in its stream.") from None
            apis.read_event(event, partial)
            if partial.finish_reason and model.api == "responses":
                break
        if not partial.finish_reason:
            raise _Dropped(f"{self.name} ended its stream before the reply's end.")

    @contextlib.contextmanager
    def _request(self, path: str, body: object, idle_seconds: float, total_seconds: float) -> Iterator[Answer]:
        """Gives a successful answer, and words each failure, also of reading that answer."""
        try:
            with self._connection.request(path, body, idle_seconds, total_seconds) as answer:
                if not httpx2.codes.is_success(answer.status):
                    raise self._refusal(answer)
                yield answer
        except BadBody as error:
            found = self._secrets.blank_json(error.body)
            raise RequestRejected(
                f"{self.name} answered without a completion: {error_text(found)}", None, found
            ) from None
        except httpx2.ReadTimeout:
            raise _Silent(f"{self.name} sent nothing for {idle_seconds:g} seconds (idle_minutes).") from None
        except httpx2.RequestError as error:
            cause = self._secrets.blank(str(error) or type(error).__name__).rstrip(".")
            if isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.ProxyError):
                advice = "Check the address, and that the server runs."
                raise TransientFailure(f"Cannot reach {self.name}: {cause}. {advice}") from None
            raise _Dropped(f"The connection to {self.name} was lost: {cause}.") from None
        except (ValueError, RecursionError):
            raise TransientFailure(f"{self.name} did not answer in JSON. The address usually ends in /v1.") from None

    def _refusal(self, answer: Answer) -> SetupError:
        if httpx2.codes.is_redirect(answer.status):
            onward = self._secrets.blank(server_name(urljoin(self.name, answer.headers.get("location", ""))))
            return SetupError(
                f"{self.name} answered {answer.status}, a redirect to {onward}, which is not followed. "
                "If your key and your task may go there, give that server's address."
            )
        self._retrier.has_answered |= answer.status == 429  # which shows that the address is right
        text = ""
        with contextlib.suppress(OverLimit, httpx2.RequestError):  # the status still says what happened
            text = next(answer.events(), "") if answer.is_stream else answer.text()
        body = self._secrets.blank_json(json_or_text(text))
        advice = ADVICE.get(answer.status, "").format(self._variable)
        message = f"{self.name} answered {answer.status}: {error_text(body)} {advice}".strip()
        return RequestRejected(message, answer.status, body, asked_wait(answer.headers))

    def _learn_from(self, error: RequestRejected, model: Model, body: dict[str, Any]) -> bool:
        """Notes the part of the request that the server refused. False if there is none that can be left out."""
        if error.status in OUTAGE_STATUSES or kind_of(error.status, error.body) not in ("lasting", "passing"):
            return False
        notes = {
            "chat": f'{model.name} needs the Responses API, which is used now. Set api = "responses" to start there.',
            "temperature": f"{model.name} takes no temperature, so none is sent.",
            "stream": f"{self.name} does not stream {model.name}, so each reply comes whole.",
            "stream_options": None,
            self._provider.limit_names[0]: None,
        }
        name = "chat" if model.api == "chat" and needs_responses(error.body) else refused_parameter(error.body)
        if name not in notes or name not in (*body, model.api) or name in model.extra_body:
            return False
        self._refused.add(name)
        if note := notes[name]:
            self._say_once(note)
        return True

    def _outcome_of(self, error: RequestRejected, partial: PartialReply, was_streamed: bool) -> Reply:
        """A filtered or cut-off reply is the attempt's outcome. Any other error is raised, as what it means."""
        kind = kind_of(error.status, error.body, has_text=bool(partial.characters))
        if kind in FINISH_REASONS:
            return partial.as_reply(FINISH_REASONS[kind])
        if kind == "too_long":
            raise TooLong(str(error))
        if partial.has_begun:
            raise self._broken_off(error, partial)
        if kind == "passing":
            raise TransientFailure(str(error), error.wait_seconds)
        is_explained = self._retrier.has_answered or any(field(level, "param") for level in error_levels(error.body))
        may_be_streaming = was_streamed and error.status in BAD_REQUEST_STATUSES and not is_explained
        raise SetupError(f"{error}{' If the server cannot stream, give --no-stream.' * may_be_streaming}")

    def _broken_off(self, error: SetupError, partial: PartialReply) -> BrokenOff:
        self._retrier.has_answered = True
        return BrokenOff(str(error), partial.as_reply())


class _Dropped(TransientFailure):
    """The connection or the stream ended early."""


class _Silent(TransientFailure):
    """The server took the request, and then sent nothing for too long."""


def _headers(address: str, variable: str | None, is_own: bool) -> dict[str, str]:
    key, others = read_key(variable) or "none", {} if is_own else environment_headers()  # local servers want no key
    for source, text in ((variable, key), (HEADERS_VARIABLE, "".join([*others, *others.values()]))):
        if not (text.isascii() and text.isprintable()):
            raise SetupError(f"{source} holds a character that no key or header has. Copy it again.")
    # Azure's dated APIs take a key only in their own header.
    is_dated = "api-version" in parse_qs(urlsplit(address).query)
    return ({"api-key": key} if is_dated else {"Authorization": f"Bearer {key}"}) | others


def is_listed(name: str, listed: list[str]) -> bool:
    """Gemini lists models/NAME, and Ollama NAME:latest. OpenRouter takes variants, such as NAME:nitro."""
    known = {found for entry in listed for found in (entry, entry.removeprefix("models/").removesuffix(":latest"))}
    return name in known or ("/" in name and name.partition(":")[0] in known)
