"""Reads keys and headers from the environment, and keeps them out of all that is stored or shown."""

import json
import os
import re
from collections.abc import Iterable
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from kernelkiln.records import Prompt, Reply

KEY_VARIABLE, URL_VARIABLE, HEADERS_VARIABLE = "OPENAI_API_KEY", "OPENAI_BASE_URL", "OPENAI_CUSTOM_HEADERS"
ACCOUNT_HEADERS = {"OpenAI-Organization": "OPENAI_ORG_ID", "OpenAI-Project": "OPENAI_PROJECT_ID"}
# A command reads its own key, and a batch's results come back without the run.toml that names the key's variable.
# So any variable with such a name counts, if its value is too long to be a word of a kernel.
NAMED_AS_A_KEY, MIN_UNNAMED_LENGTH = re.compile(r"(APIKEY|_KEY|_TOKEN)$"), 16
SECRET_IN_A_QUERY = re.compile(r"key|token|secret|sig|code", re.IGNORECASE)
# Local servers take words such as "none" for a key, and redacting those would garble messages.
MIN_SECRET_LENGTH = 8
REDACTED = "[key]"


def read_key(variable: str | None) -> str:
    return os.environ.get(variable, "").strip() if variable else ""


def custom_headers() -> dict[str, str]:
    """Parses OPENAI_CUSTOM_HEADERS as OpenAI's SDK does: one `Name: value` a line."""
    lines = (line.partition(":") for line in os.environ.get(HEADERS_VARIABLE, "").split("\n"))
    return {name.strip(): value.strip() for name, colon, value in lines if colon and name.strip()}


def environment_headers() -> dict[str, str]:
    """Gives the environment's headers. They are for the run's endpoint, and never for a model's own base_url."""
    account = {name: value for name, variable in ACCOUNT_HEADERS.items() if (value := read_key(variable))}
    return account | custom_headers()


class Secrets:
    """Redacts every model's key, the custom headers' values and passwords in addresses, which servers may echo."""

    def __init__(self, variables: Iterable[str | None] = (), addresses: Iterable[str | None] = ()) -> None:
        likely = map(read_key, filter(NAMED_AS_A_KEY.search, os.environ))
        values = {key for key in likely if len(key) >= MIN_UNNAMED_LENGTH}
        values.update(map(read_key, (KEY_VARIABLE, *variables)))
        for value in custom_headers().values():
            values |= {value, value.rpartition(" ")[2]}  # the token of "Bearer TOKEN"
        for address in filter(None, (*addresses, read_key(URL_VARIABLE))):
            values.update(_secrets_in(address))
        spellings = {found for value in values if len(value) >= MIN_SECRET_LENGTH for found in _spellings(value)}
        self._spellings = sorted(spellings, key=len, reverse=True)  # one may be a part of another

    def redact(self, text: str) -> str:
        return _redacted(text, self._spellings)

    def redact_json(self, value: object) -> object:
        """Redacts every string in an error's body. Call it before shortening a message, which could split a key."""
        if isinstance(value, dict):
            return {self.redact(key): self.redact_json(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return list(map(self.redact_json, value))
        return self.redact(value) if isinstance(value, str) else value

    def redact_reply(self, reply: Reply, prompt: Prompt) -> Reply:
        """Redacts a reply, except for what the prompt holds too: `X-Title: kernelkiln` would garble every import."""
        hidden = [found for found in self._spellings if found not in prompt.system and found not in prompt.user]
        texts = {name: getattr(reply, name) for name in ("text", "reasoning", "model", "finish_reason")}
        return reply.model_copy(update={name: _redacted(text, hidden) for name, text in texts.items() if text})


def _secrets_in(address: str) -> list[str]:
    try:
        parts = urlsplit(address)
    except ValueError:
        return []
    in_query = [value for name, value in parse_qsl(parts.query) if SECRET_IN_A_QUERY.search(name)]
    return [unquote(parts.password or parts.username or ""), *in_query]


def _spellings(secret: str) -> set[str]:
    """Gives a secret as it stands, and as JSON or a URL may escape it."""
    escaped = json.dumps(secret)[1:-1]
    return {secret, escaped, escaped.replace("/", "\\/"), quote(secret, safe="", errors="replace")}


def _redacted(text: str, spellings: Iterable[str]) -> str:
    for spelling in spellings:
        text = text.replace(spelling, REDACTED)
    return text
