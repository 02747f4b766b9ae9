"""Endpoints' addresses, and what their providers are documented to do differently from other servers."""

import contextlib
import math
from dataclasses import dataclass
from urllib.parse import urlsplit

from kernelkiln.errors import InputError
from kernelkiln.pipeline.llm.keys import KEY_VARIABLE, URL_VARIABLE, read_key

OPENAI_ADDRESS = "https://api.openai.com/v1"
DEFAULT_PORTS = {"http": 80, "https": 443}


@dataclass(frozen=True)
class Provider:
    limit_names: tuple[str, str] = ("max_tokens", "max_completion_tokens")
    """The one to try first, and the other. OpenAI's reasoning models refuse max_tokens, and Ollama knows only that."""
    lists_models: bool = True
    """Whether GET /models gives the names that a request can use."""
    takes_reasoning_effort: bool = True
    max_temperature: float = math.inf
    """It silently lowers a higher one to this."""


_OPENAI = Provider(limit_names=("max_completion_tokens", "max_tokens"))
# A request names a deployment, and the list has the models that could be deployed.
_AZURE = Provider(limit_names=_OPENAI.limit_names, lists_models=False)
BY_DOMAIN = {
    "openai.com": _OPENAI,
    "openai.azure.com": _AZURE,
    "cognitiveservices.azure.com": _AZURE,
    "services.ai.azure.com": _AZURE,
    # Its list belongs to its native API, which takes the key in another header.
    "anthropic.com": Provider(lists_models=False, takes_reasoning_effort=False, max_temperature=1),
}


def provider_at(address: str) -> Provider:
    host = f".{urlsplit(address).hostname}"
    return next((found for domain, found in BY_DOMAIN.items() if host.endswith(f".{domain}")), Provider())


def checked_address(address: str) -> str:
    """Raises ValueError, which does not repeat the address, since that may hold a password."""
    with contextlib.suppress(ValueError):
        parts = urlsplit(address := address.strip())
        if parts.scheme in DEFAULT_PORTS and parts.hostname and parts.port != 0 and address.isprintable():
            return address
    raise ValueError("it must be a URL such as http://127.0.0.1:8000/v1")


def endpoint_address(base_url: str | None) -> str | None:
    """Without `base_url` the environment's, or OpenAI's if the environment has only a key. None if it has neither."""
    if base_url is None and not read_key(URL_VARIABLE):
        return OPENAI_ADDRESS if read_key(KEY_VARIABLE) else None
    try:
        return checked_address(read_key(URL_VARIABLE) if base_url is None else base_url)
    except ValueError as error:
        raise InputError(f"{URL_VARIABLE if base_url is None else 'The address'} cannot be used: {error}.") from None


def server_name(address: str) -> str:
    """The address without its password and its query, spelled in one way."""
    parts = urlsplit(address)
    host = parts.netloc.rpartition("@")[2].lower().removesuffix(f":{DEFAULT_PORTS.get(parts.scheme)}")
    return f"{parts.scheme}://{host}{parts.path.rstrip('/')}"
