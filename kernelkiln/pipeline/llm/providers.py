"""Resolves endpoints' addresses, and lists what each provider is documented to do differently."""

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
    """The token limit's names, in the order tried. OpenAI's reasoning models refuse max_tokens; Ollama needs it."""
    lists_models: bool = True
    """Whether GET /models gives the names that a request can use."""
    takes_reasoning_effort: bool = True
    max_temperature: float = math.inf
    """The provider silently lowers a higher temperature to this."""


_OPENAI = Provider(limit_names=("max_completion_tokens", "max_tokens"))
# On Azure a request names a deployment, while the list has the models that could be deployed.
_AZURE = Provider(limit_names=_OPENAI.limit_names, lists_models=False)
BY_DOMAIN = {
    "openai.com": _OPENAI,
    "openai.azure.com": _AZURE,
    "cognitiveservices.azure.com": _AZURE,
    "services.ai.azure.com": _AZURE,
    # Anthropic's list of models belongs to its native API, which takes the key in another header.
    "anthropic.com": Provider(lists_models=False, takes_reasoning_effort=False, max_temperature=1),
}


def provider_at(address: str) -> Provider:
    host = f".{urlsplit(address).hostname}"
    return next((found for domain, found in BY_DOMAIN.items() if host.endswith(f".{domain}")), Provider())


def checked_address(address: str) -> str:
    """Gives a valid address stripped, or raises ValueError without quoting it, since it may hold a password."""
    with contextlib.suppress(ValueError):
        parts = urlsplit(address := address.strip())
        if parts.scheme in DEFAULT_PORTS and parts.hostname and parts.port != 0 and address.isprintable():
            return address
    raise ValueError("it must be a URL such as http://127.0.0.1:8000/v1")


def endpoint_address(base_url: str | None) -> str | None:
    """Gives `base_url`, or else OPENAI_BASE_URL, or else OpenAI's address if only a key is set, or else None."""
    if base_url is None and not read_key(URL_VARIABLE):
        return OPENAI_ADDRESS if read_key(KEY_VARIABLE) else None
    try:
        return checked_address(read_key(URL_VARIABLE) if base_url is None else base_url)
    except ValueError as error:
        raise InputError(f"{URL_VARIABLE if base_url is None else 'The address'} cannot be used: {error}.") from None


def server_name(address: str) -> str:
    """Normalises an address for showing and comparing, and drops its password and its query."""
    parts = urlsplit(address)
    host = parts.netloc.rpartition("@")[2].lower().removesuffix(f":{DEFAULT_PORTS.get(parts.scheme)}")
    return f"{parts.scheme}://{host}{parts.path.rstrip('/')}"
