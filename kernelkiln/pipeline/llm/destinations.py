"""Remembers which server a run uses, without storing its address, so that resuming cannot move it unasked."""

import contextlib
import hashlib
import secrets

from kernelkiln.errors import InputError
from kernelkiln.pipeline.llm.providers import OPENAI_ADDRESS, endpoint_address, server_name
from kernelkiln.records import RECORDED_MODEL, Destination, Settings

# Makes it slow to find a private host's name by guessing, and takes some tens of milliseconds.
HASH_ROUNDS = 50_000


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
        has_own_key = any(model.key_variable and not model.has_own_address for model in settings.roster)
        if (address := endpoint_address(None)) or has_own_key:
            return server_at(address or OPENAI_ADDRESS)
    return None


def _sends_requests(settings: Settings) -> bool:
    return not settings.batch and settings.roster[0].name not in (None, RECORDED_MODEL)


def _all_have_own_address(settings: Settings) -> bool:
    return all(model.has_own_address for model in settings.roster)


def _digest(address: str, salt: str) -> str:
    return hashlib.pbkdf2_hmac("sha256", server_name(address).encode(), salt.encode(), HASH_ROUNDS).hex()
