"""Sends prompts to any OpenAI-compatible endpoint, and adapts each request to what the server supports."""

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
from kernelkiln.pipeline.llm.connection import CONNECT_SECONDS, Connection, HttpResponse
from kernelkiln.pipeline.llm.keys import HEADERS_VARIABLE, KEY_VARIABLE, Secrets, environment_headers, read_key
from kernelkiln.pipeline.llm.providers import OPENAI_ADDRESS, endpoint_address, provider_at, server_name
from kernelkiln.pipeline.llm.replies import UNSTATED, OnProgress, OverLimit, PartialReply, annotate, entries, field
from kernelkiln.pipeline.llm.retries import (
    FINISH_REASONS,
    BadBody,
    PromptTooLong,
    ReplyInterrupted,
    Retrier,
    TransientFailure,
    classify_error,
    error_levels,
    error_text,
    json_or_text,
    needs_responses,
    refused_parameter,
    retry_after_seconds,
)
from kernelkiln.prompts.render import prompt_tokens
from kernelkiln.records import Model, Prompt, Reply

# A server that counts under this share of our estimate has cut the prompt. Counts below the minimum come from stubs.
TRUNCATED_SHARE, MIN_COUNTED_TOKENS = 0.55, 1000
# A server that drops a connection after this long was at work on the reply, even if it had sent none of it.
GENERATING_SECONDS = 60
ADVICE = {
    401: "Check {}.",
    403: "Check that {} may use this model.",
    404: "Check --model, and the address, which usually ends in /v1. Some models need --api responses.",
}
# A server that cannot stream may answer with one of these.
BAD_REQUEST_STATUSES = (400, 422, 501)
# These statuses never mean that a parameter is unsupported, whatever their message says.
OUTAGE_STATUSES = (429, 502, 503, 504)


class RequestRejected(SetupError):
    """An error that the server sent, in place of a reply or in the middle of one. Secrets in `body` are redacted."""

    def __init__(self, message: str, status: int | None, body: object, wait_seconds: float | None = None) -> None:
        super().__init__(message)
        self.status, self.body, self.wait_seconds = status, body, wait_seconds


class Endpoint:
    """One model's thread-safe client. `is_own` marks a model's own base_url, which gets no OPENAI_* header."""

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
        self._variable, self._notify_once = variable or "the model's key_variable", functools.cache(notify)
        self._secrets, self._provider = secrets or Secrets([variable], [address]), provider_at(address)
        self._connection = Connection(address, _headers(address, variable, is_own))
        self._retrier = Retrier(self._notify_once)
        self._refused: set[str] = set()
        """The parameters that the server has refused, and "chat" if it has refused that API."""
        self.address, self.name = address, self._secrets.redact(server_name(address))

    def complete(self, prompt: Prompt, model: Model, on_progress: OnProgress = lambda _: None) -> Reply:
        """Gets a reply, with retries. ReplyInterrupted has used tokens, so retrying is left to the caller's budget."""
        reply = self._retrier.run(lambda: self.complete_once(prompt, model, on_progress), model.retry_minutes)
        if MIN_COUNTED_TOKENS <= (reply.prompt_tokens or 0) < TRUNCATED_SHARE * prompt_tokens(prompt):
            self._notify_once(
                f"{self.name} counted far fewer tokens than a prompt has, so it may be cutting prompts short, as "
                "Ollama does. Raise the server's context, or give its size as --context-tokens."
            )
        return reply

    def complete_once(self, prompt: Prompt, model: Model, on_progress: OnProgress = lambda _: None) -> Reply:
        """Gets a reply without retries, except that a request is resent without a parameter that is refused."""
        effective, partial = self._effective_options(model), PartialReply("endpoint", on_progress)
        body = self._body(prompt, effective)
        try:
            self._receive(effective, body, partial)
        except OverLimit as limit:
            reply = partial.as_reply(limit.finish_reason)
        except RequestRejected as error:
            if not partial.has_begun and self._drop_refused_parameter(error, effective, body):
                return self.complete_once(prompt, model, on_progress)
            reply = self._outcome_of(error, partial, "stream" in body)
        else:
            reply = partial.as_reply()
        reply = self._secrets.redact_reply(reply, prompt)
        reply = reply.model_copy(update={"model": reply.model or model.name})
        return annotate(reply, prompt, model, effective.temperature)

    def list_models(self) -> list[str]:
        """Lists the server's models. The list is empty for a provider whose own does not give usable names."""
        if not self._provider.lists_models:
            return []
        try:
            with self._request("models", None, CONNECT_SECONDS, CONNECT_SECONDS) as response:
                listed = field(self._secrets.redact_json(json.loads(response.text())), "data")
        except OverLimit:
            raise SetupError(f"{self.name} did not finish its list of models. Check that the server runs.") from None
        return [str(field(model, "id")) for model in entries(listed)]

    def close(self) -> None:
        self._retrier.closed.set()
        self._connection.close()

    def _effective_options(self, model: Model) -> Model:
        """Gives the model's options as this server will apply them, so that a reply records its real temperature."""
        changes: dict[str, object] = {"api": "responses"} if "chat" in self._refused else {}
        if "temperature" in self._refused:
            changes["temperature"] = None
        elif (model.temperature or 0) > (highest := self._provider.max_temperature):
            changes["temperature"] = highest
            self._notify_once(f"{self.name} takes no temperature above {highest:g}, so {model.name} is asked at that.")
        if model.reasoning_effort and not self._provider.takes_reasoning_effort:
            changes["reasoning_effort"] = None
            self._notify_once(f"{self.name} ignores reasoning_effort, so none is sent. Set thinking in extra_body.")
        return model.model_copy(update=changes)

    def _body(self, prompt: Prompt, model: Model) -> dict[str, Any]:
        preferred, other = self._provider.limit_names
        body = apis.request_body(prompt, model, other if preferred in self._refused else preferred)
        if not model.stream or "stream" in self._refused:
            return body
        wants_counts = model.api == "chat" and "stream_options" not in self._refused
        return {"stream": True} | ({"stream_options": {"include_usage": True}} if wants_counts else {}) | body

    def _receive(self, model: Model, body: dict[str, Any], partial: PartialReply) -> None:
        began, limits = time.monotonic(), (60 * model.idle_minutes, 60 * model.reply_minutes)
        try:
            with self._request(apis.PATHS[model.api], body, *limits) as response:
                if response.is_stream:
                    self._read_stream(response, model, partial)
                else:
                    apis.read_body(json.loads(response.text()), partial)
        except (TransientFailure, OverLimit) as error:
            if partial.finish_reason:
                return  # only the counts, which come after the reply's end, are lost
            was_generating = isinstance(error, _ConnectionLost) and time.monotonic() - began >= GENERATING_SECONDS
            may_be_billed = partial.has_begun or was_generating or isinstance(error, _IdleTimeout)
            if isinstance(error, TransientFailure) and may_be_billed:
                raise self._broken_off(error, partial) from None
            raise

    def _read_stream(self, response: HttpResponse, model: Model, partial: PartialReply) -> None:
        for data in response.events():
            if data == "[DONE]":
                if model.api == "chat" and partial.characters:
                    partial.finish_reason = partial.finish_reason or UNSTATED
                break
            try:
                event = json.loads(data)
            except ValueError:
                raise _ConnectionLost(f"{self.name} sent a broken event in its stream.") from None
            apis.read_event(event, partial)
            if partial.finish_reason and model.api == "responses":
                break
        if not partial.finish_reason:
            raise _ConnectionLost(f"{self.name} ended its stream before the reply's end.")

    @contextlib.contextmanager
    def _request(self, path: str, body: object, idle_seconds: float, total_seconds: float) -> Iterator[HttpResponse]:
        """Yields a successful response. A failure, also while the caller reads it, is raised as a SetupError."""
        try:
            with self._connection.request(path, body, idle_seconds, total_seconds) as response:
                if not httpx2.codes.is_success(response.status):
                    raise self._http_error(response)
                yield response
        except BadBody as error:
            found = self._secrets.redact_json(error.body)
            message = f"{self.name} answered without a completion: {error_text(found)}"
            raise RequestRejected(message, None, found) from None
        except httpx2.ReadTimeout:
            raise _IdleTimeout(f"{self.name} sent nothing for {idle_seconds:g} seconds (idle_minutes).") from None
        except httpx2.RequestError as error:
            cause = self._secrets.redact(str(error) or type(error).__name__).rstrip(".")
            if isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.ProxyError):
                advice = "Check the address, and that the server runs."
                raise TransientFailure(f"Cannot reach {self.name}: {cause}. {advice}") from None
            raise _ConnectionLost(f"The connection to {self.name} was lost: {cause}.") from None
        except (ValueError, RecursionError):
            raise TransientFailure(f"{self.name} did not answer in JSON. The address usually ends in /v1.") from None

    def _http_error(self, response: HttpResponse) -> SetupError:
        if httpx2.codes.is_redirect(response.status):
            target = self._secrets.redact(server_name(urljoin(self.name, response.headers.get("location", ""))))
            return SetupError(
                f"{self.name} answered {response.status}, a redirect to {target}, which is not followed. "
                "If your key and your task may go there, give that server's address."
            )
        self._retrier.has_answered |= response.status == 429  # a rate limit shows that the address is right
        text = ""
        with contextlib.suppress(OverLimit, httpx2.RequestError):  # the status still says what happened
            text = next(response.events(), "") if response.is_stream else response.text()
        body = self._secrets.redact_json(json_or_text(text))
        advice = ADVICE.get(response.status, "").format(self._variable)
        message = f"{self.name} answered {response.status}: {error_text(body)} {advice}".strip()
        return RequestRejected(message, response.status, body, retry_after_seconds(response.headers))

    def _drop_refused_parameter(self, error: RequestRejected, model: Model, body: dict[str, Any]) -> bool:
        """Remembers the parameter that the server refused. Gives False if there is none that can be left out."""
        kind = classify_error(error.status, error.body)
        if error.status in OUTAGE_STATUSES or kind not in ("permanent", "transient"):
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
            self._notify_once(note)
        return True

    def _outcome_of(self, error: RequestRejected, partial: PartialReply, was_streamed: bool) -> Reply:
        """Gives a filtered or cut-off reply as the attempt's outcome, and raises any other error by its kind."""
        kind = classify_error(error.status, error.body, has_text=bool(partial.characters))
        if kind in FINISH_REASONS:
            return partial.as_reply(FINISH_REASONS[kind])
        if kind == "too_long":
            raise PromptTooLong(str(error))
        if partial.has_begun:
            raise self._broken_off(error, partial)
        if kind == "transient":
            raise TransientFailure(str(error), error.wait_seconds)
        is_explained = self._retrier.has_answered or any(field(level, "param") for level in error_levels(error.body))
        may_be_streaming = was_streamed and error.status in BAD_REQUEST_STATUSES and not is_explained
        raise SetupError(f"{error} If the server cannot stream, give --no-stream." if may_be_streaming else str(error))

    def _broken_off(self, error: SetupError, partial: PartialReply) -> ReplyInterrupted:
        self._retrier.has_answered = True
        return ReplyInterrupted(str(error), partial.as_reply())


class _ConnectionLost(TransientFailure):
    """The connection or the stream ended early."""


class _IdleTimeout(TransientFailure):
    """The server took the request, and then sent nothing for too long."""


def _headers(address: str, variable: str | None, is_own: bool) -> dict[str, str]:
    key, others = read_key(variable) or "none", {} if is_own else environment_headers()  # local servers want no key
    for source, text in ((variable, key), (HEADERS_VARIABLE, "".join([*others, *others.values()]))):
        if not (text.isascii() and text.isprintable()):
            raise SetupError(f"{source} holds a character that no key or header has. Copy it again.")
    # Azure's dated APIs take a key only in their own header.
    has_api_version = "api-version" in parse_qs(urlsplit(address).query)
    return ({"api-key": key} if has_api_version else {"Authorization": f"Bearer {key}"}) | others


def is_listed(name: str, listed: list[str]) -> bool:
    """Says whether a list has a model. Gemini lists models/NAME, Ollama NAME:latest; OpenRouter takes NAME:nitro."""
    known = {found for entry in listed for found in (entry, entry.removeprefix("models/").removesuffix(":latest"))}
    return name in known or ("/" in name and name.partition(":")[0] in known)
