"""Decides where each model's requests go and with which key, and remembers a run's server by a salted hash.

A run file may be untrusted. So addresses, commands and the names of keys come only from this command's options,
its run.toml and the environment. What the run has stored can forbid a request, and can never direct one.
"""

import contextlib
import hashlib
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from kernelkiln.errors import InputError, SetupError
from kernelkiln.pipeline.llm.command import Command, Program
from kernelkiln.pipeline.llm.endpoint import Endpoint, is_listed
from kernelkiln.pipeline.llm.keys import KEY_VARIABLE, Secrets, read_key
from kernelkiln.pipeline.llm.providers import OPENAI_ADDRESS, endpoint_address, server_name
from kernelkiln.records import RECORDED_MODEL, Destination, Model, Settings

# The fields of a stored extra_body that only shape a reply. Any other might choose a server or a model behind a
# gateway, give the model tools, or have the provider keep the prompt.
SAMPLING_FIELDS = frozenset({
    "chat_template_kwargs", "enable_thinking", "frequency_penalty", "include_reasoning", "logit_bias",
    "max_completion_tokens", "max_output_tokens", "max_tokens", "min_p", "min_tokens", "presence_penalty", "reasoning",
    "reasoning_effort", "repetition_penalty", "seed", "stop", "temperature", "text", "think", "thinking",
    "thinking_token_budget", "top_k", "top_p", "verbosity",
})  # fmt: skip
# Makes it slow to find a private host's name by guessing, and takes some tens of milliseconds.
HASH_ROUNDS = 50_000


def as_stored(extra_body: Mapping[str, object]) -> dict[str, object]:
    """Gives an extra_body as a run stores it. A field outside SAMPLING_FIELDS may be secret, and loses its value."""
    return {name: value if name in SAMPLING_FIELDS else None for name, value in extra_body.items()}


@dataclass(frozen=True)
class ModelAccess:
    """The address, command and key variable that this invocation was given, for the run or for one model."""

    base_url: str | None = None
    program: Program | None = None
    key_variable: str | None = None


class ModelRoutes:
    """Opens each model's client. `extra_bodies` are those given to this command, by model, and under None for all.

    `destination` is the run's stored one. `names_models` says that this command named the models, and not the run.
    """

    def __init__(
        self,
        shared: ModelAccess,
        by_model: Mapping[str | None, ModelAccess],
        extra_bodies: Mapping[str | None, Mapping[str, object]],
        destination: Destination | None,
        names_models: bool,
    ) -> None:
        self._shared, self._by_model, self._extra_bodies = shared, by_model, extra_bodies
        self._destination, self._names_models = destination, names_models
        given = (shared, *by_model.values())
        self.secrets = Secrets([access.key_variable for access in given], [access.base_url for access in given])

    def open(self, model: Model, notify: Callable[[str], None]) -> Endpoint | Command:
        """Opens a model's client. Raises SetupError, with the remedy, unless this command was told where it is."""
        own = self._by_model.get(model.name, ModelAccess())
        if model.has_own_address and not (own.base_url or own.program):
            raise SetupError(
                f"A run does not keep the address or the command of {model.name}. Name the run.toml that has it."
            )
        if program := own.program or (None if own.base_url else self._shared.program):
            return Command(program, notify, self.secrets)
        if model.key_variable and not own.key_variable:
            raise SetupError(f"A run file cannot choose the key for {model.name}. Name the run.toml with key_variable.")
        if own.key_variable and not read_key(own.key_variable):
            raise SetupError(f"{own.key_variable}, which should hold the key for {model.name}, is not set.")
        self.with_extra_body(model)  # raises now, before any request is sent
        if own.base_url:
            return Endpoint(own.base_url, own.key_variable, notify, is_own=True, secrets=self.secrets)
        if self._destination and self._destination.kind == "command":
            raise SetupError(
                f"A run does not keep its model's command. Give --model {model.name} and --command again, or name the "
                "run.toml that has them. To move the run to a server, give --base-url."
            )
        endpoint = Endpoint(self._shared.base_url, own.key_variable or KEY_VARIABLE, notify, secrets=self.secrets)
        if not self._shared.base_url and (reason := self._server_mismatch(endpoint, model)):
            endpoint.close()
            raise SetupError(
                f"{reason}, so nothing was sent to {endpoint.name}. Give the run's own server again, with --base-url "
                f"or its run.toml. To move the run, give --base-url {endpoint.name}."
            )
        return endpoint

    def with_extra_body(self, model: Model) -> Model:
        """Puts back the values that the run does not keep. Raises SetupError if this command was not given them."""
        given = self._extra_bodies.get(model.name, self._extra_bodies.get(None))
        if given is not None and as_stored(given) == model.extra_body:
            return model.model_copy(update={"extra_body": given})
        if unchecked := sorted(model.extra_body.keys() - SAMPLING_FIELDS):
            raise SetupError(
                f"The run's stored extra_body sets {', '.join(unchecked)}, which could change where requests go or "
                "what the model may do. Name a run.toml that has that extra_body, or one with extra_body = {}."
            )
        return model

    def note_answer(self, model: Model) -> Destination | None:
        """Gives the server that has just answered as the destination to store, if the run had no known one."""
        is_unknown = not self._destination or self._destination.kind == "unknown"
        if is_unknown and not model.has_own_address:
            self._destination = server_at(endpoint_address(None) or OPENAI_ADDRESS)
            return self._destination
        return None

    def _server_mismatch(self, endpoint: Endpoint, model: Model) -> str | None:
        """Gives the reason why the environment's server may not be the run's, or None if it may be used."""
        if not self._destination or is_at(self._destination, endpoint.address):
            return None
        if self._destination.kind != "unknown":
            return "This run has used another server than the environment's"
        listed = []
        with contextlib.suppress(SetupError):
            listed = endpoint.list_models()
        if (listed or not self._names_models) and not is_listed(str(model.name), listed):
            return f"This run did not record its server, and the environment's does not list {model.name}"
        return None


def server_at(address: str) -> Destination:
    salt = secrets.token_hex(8)
    return Destination(kind="server", salt=salt, digest=_digest(address, salt))


def is_at(destination: Destination | None, address: str) -> bool:
    return destination is not None and destination.digest == _digest(address, destination.salt)


def next_destination(
    settings: Settings, base_url: str | None, has_command: bool, asked_with: Settings | None
) -> Destination | None:
    """Gives the destination to store. Once it is set, only an explicit address or command changes it.

    `asked_with` are the run's stored settings, if it has made any request.
    """
    stored = settings.destination
    if has_command:
        return Destination(kind="command")
    if base_url:
        return stored if is_at(stored, base_url) else server_at(base_url)
    if stored:
        return stored
    if asked_with and _sends_requests(asked_with) and "destination" not in asked_with.model_fields_set:
        return Destination(kind="none" if _all_have_own_address(asked_with) else "unknown")
    if not _sends_requests(settings):
        return None
    if _all_have_own_address(settings):
        return Destination(kind="none")
    with contextlib.suppress(InputError):  # a bad address is reported if a request needs it
        has_own_key = any(model.key_variable and not model.has_own_address for model in settings.resolved_models)
        if (address := endpoint_address(None)) or has_own_key:
            return server_at(address or OPENAI_ADDRESS)
    return None


def _sends_requests(settings: Settings) -> bool:
    return not settings.batch and settings.resolved_models[0].name not in (None, RECORDED_MODEL)


def _all_have_own_address(settings: Settings) -> bool:
    return all(model.has_own_address for model in settings.resolved_models)


def _digest(address: str, salt: str) -> str:
    return hashlib.pbkdf2_hmac("sha256", server_name(address).encode(), salt.encode(), HASH_ROUNDS).hex()
