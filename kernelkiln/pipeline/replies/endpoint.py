"""The client for any OpenAI-compatible endpoint."""

import contextlib
import email.utils
import json
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from urllib.parse import urlsplit

import openai
import tenacity

from kernelkiln.errors import InputError, SetupError
from kernelkiln.pipeline.replies.chat import (
    FILTERED,
    BadBody,
    TooLong,
    as_asked,
    error_text,
    field,
    read_reply,
    request_body,
)
from kernelkiln.pipeline.replies.failures import kind_of, refused_parameter
from kernelkiln.pipeline.replies.keys import KEY_VARIABLE, key_variable, read_key, without_key
from kernelkiln.prompts.render import prompt_tokens
from kernelkiln.records import Model, Prompt, Reply

URL_VARIABLE = "OPENAI_BASE_URL"
# A reasoning model can think for many minutes before its first byte.
REPLY_SECONDS = 1800
CONNECT_SECONDS = 10
TRIES = 5
MAX_WAIT_SECONDS = 120
MAX_BACKOFF_SECONDS = 20
LIMIT_NAMES = ("max_completion_tokens", "max_tokens")
# No tokenizer gets code into under this share of our estimate. A count below the least is a stub's, and means nothing.
CUT_SHARE, MIN_COUNTED_TOKENS = 0.55, 1000
ADVICE = {
    401: "Check {}.",
    403: "Check that {} may use this model.",
    404: "Check --model, and the address, which usually ends in /v1.",
}

_backoff = tenacity.wait_exponential(multiplier=0.5, max=MAX_BACKOFF_SECONDS) + tenacity.wait_random(0, 0.5)


class _Passing(SetupError):
    """A failure that may heal, with the wait that the server asked for."""

    def __init__(self, message: str, wait_seconds: float | None = None) -> None:
        super().__init__(message)
        self.wait_seconds = wait_seconds


class _Lasting(SetupError):
    """One that would come again, unless the request went without the parameter."""

    def __init__(self, message: str, parameter: str | None) -> None:
        super().__init__(message)
        self.parameter = parameter


class _Filtered(SetupError):
    """The provider will not answer this prompt, which is an outcome of the attempt."""


def endpoint_address(base_url: str | None) -> str | None:
    """None stands for OpenAI's own."""
    address = (base_url or os.environ.get(URL_VARIABLE, "")).strip()
    if not address:
        return None
    with contextlib.suppress(ValueError):
        parts = urlsplit(address)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return address
    raise InputError("The endpoint's address must be a URL such as http://127.0.0.1:8000/v1.")


def is_openai(address: str | None) -> bool:
    return address is None or str(urlsplit(address).hostname).endswith((".openai.com", ".openai.azure.com"))


def endpoint_of(model: Model, base_url: str | None, notify: Callable[[str], None]) -> "Endpoint":
    if model.key_variable and not read_key(model.key_variable):
        raise SetupError(f"{model.key_variable}, which should hold the key for {model.name}, is not set.")
    return Endpoint(base_url, key_variable(model), notify)


class Endpoint:
    """For one model. Threads may share it."""

    def __init__(
        self, base_url: str | None, variable: str | None = KEY_VARIABLE, notify: Callable[[str], None] = lambda _: None
    ) -> None:
        address = endpoint_address(base_url)
        self._key, self._variable, self._notify = read_key(variable), variable or "the model's key_variable", notify
        if not (self._key or address):
            raise SetupError(f"No endpoint is set. Set {variable} for OpenAI, or give --base-url for another server.")
        if not (self._key.isascii() and self._key.isprintable()):
            raise SetupError(f"{variable} holds a character that no key has. Copy it again.")
        # OpenAI's reasoning models refuse the older name, and several other servers know only that one.
        self._limit_names = LIMIT_NAMES if is_openai(address) else LIMIT_NAMES[::-1]
        self._refused: set[str] = set()
        self._said: set[str] = set()
        self._has_answered = False
        self._closed = threading.Event()
        self._client = openai.OpenAI(
            base_url=address,
            api_key=self._key or "none",  # local servers want none, and the SDK insists on one
            max_retries=0,  # its own retries would multiply ours
            timeout=openai.Timeout(REPLY_SECONDS, connect=CONNECT_SECONDS),
        )
        parts = urlsplit(str(self._client.base_url))
        self.name = without_key(
            f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}", self._key
        )

    def complete(self, prompt: Prompt, model: Model) -> Reply:
        """An endpoint that has worked is waited for. One that never has is more likely a wrong address."""

        def gives_up(state: tenacity.RetryCallState) -> bool:
            is_worth_waiting = self._has_answered and (state.seconds_since_start or 0) < 60 * model.retry_minutes
            return self._closed.is_set() or (state.attempt_number >= TRIES and not is_worth_waiting)

        def announce(state: tenacity.RetryCallState) -> None:
            if state.attempt_number >= TRIES and state.outcome:
                self._say_once(f"{state.outcome.exception()} Trying again for up to {model.retry_minutes:g} minutes.")

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_Passing),
            stop=gives_up,
            wait=_wait,
            sleep=tenacity.sleep_using_event(self._closed),
            before_sleep=announce,
            reraise=True,
        )
        reply: Reply = retrying(self._complete_once, prompt, model)
        self._has_answered = True
        if MIN_COUNTED_TOKENS <= (reply.prompt_tokens or 0) < CUT_SHARE * prompt_tokens(prompt):
            self._say_once(
                f"{self.name} counted far fewer tokens than a prompt has, so it may be cutting prompts short, as "
                "Ollama does. Raise the server's context, or give its size as --context-tokens."
            )
        return reply

    def list_models(self) -> list[str]:
        with self._explained_failures():
            answer = self._client.models.with_raw_response.list(timeout=CONNECT_SECONDS)
            listed = field(json.loads(without_key(answer.text, self._key)), "data")
        return [str(field(model, "id")) for model in listed] if isinstance(listed, list) else []

    def close(self) -> None:
        self._closed.set()
        self._client.close()

    def _complete_once(self, prompt: Prompt, model: Model) -> Reply:
        limit_name = self._limit_names[self._limit_names[0] in self._refused]
        asked = model.model_copy(update={"temperature": None}) if "temperature" in self._refused else model
        body = request_body(prompt, asked, limit_name)
        try:
            with self._explained_failures():
                # The raw body, because the SDK's own parsing lets HTML and error objects through as replies.
                answer = self._client.chat.completions.with_raw_response.create(
                    model=body["model"], messages=[], extra_body=body
                )
                reply = read_reply(json.loads(without_key(answer.text, self._key)), "endpoint")
        except _Filtered:
            reply = Reply(text="", source="endpoint", finish_reason=FILTERED)
        except _Lasting as error:
            name = error.parameter
            if name not in ("temperature", self._limit_names[0]) or name not in body or name in model.extra_body:
                raise
            self._refused.add(name)
            if name == "temperature":
                self._say_once(f"{model.name} takes no temperature, so none is sent.")
            return self._complete_once(prompt, model)
        return as_asked(reply.model_copy(update={"model": reply.model or model.name}), model, asked.temperature)

    @contextlib.contextmanager
    def _explained_failures(self) -> Iterator[None]:
        try:
            yield
        except openai.APIStatusError as error:
            self._has_answered |= error.status_code == 429  # which shows that the address is right
            body: object = without_key(error.response.text, self._key)
            with contextlib.suppress(ValueError, RecursionError):
                body = json.loads(str(body))
            advice = ADVICE.get(error.status_code, "").format(self._variable)
            message = f"{self.name} answered {error.status_code}: {error_text(body)} {advice}".strip()
            raise _failure(message, error.status_code, body, asked_wait(error.response.headers)) from None
        except openai.APIConnectionError as error:
            cause = without_key(str(error.__cause__ or error), self._key).rstrip(".")
            raise _Passing(f"Cannot reach {self.name}: {cause}. Check the address, and that the server runs.") from None
        except BadBody as error:
            raise _failure(f"{self.name} answered without a completion: {error}", None, error.body) from None
        except (ValueError, RecursionError):
            raise _Passing(f"{self.name} did not answer in JSON. The address usually ends in /v1.") from None

    def _say_once(self, words: str) -> None:
        if words not in self._said:
            self._said.add(words)
            self._notify(words)


def _failure(message: str, status: int | None, body: object, wait_seconds: float | None = None) -> SetupError:
    match kind_of(status, body):
        case "passing":
            return _Passing(message, wait_seconds)
        case "too_long":
            return TooLong(message)
        case "filtered":
            return _Filtered(message)
    return _Lasting(message, refused_parameter(body))


def asked_wait(headers: Mapping[str, str]) -> float | None:
    """Seconds, from retry-after-ms, or from Retry-After as seconds or a date."""
    readings = (
        lambda: float(headers["retry-after-ms"]) / 1000,
        lambda: float(headers["retry-after"]),
        lambda: email.utils.parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time(),
    )
    for reading in readings:
        with contextlib.suppress(KeyError, ValueError, OverflowError):
            if not math.isnan(seconds := reading()):  # type: ignore[no-untyped-call]
                return float(min(max(seconds, 0), MAX_WAIT_SECONDS))
    return None


def _wait(state: tenacity.RetryCallState) -> float:
    error = state.outcome and state.outcome.exception()
    asked = error.wait_seconds if isinstance(error, _Passing) else None
    if asked is None:
        return _backoff(state)
    return asked if state.attempt_number < TRIES else max(asked, _backoff(state))
