"""Keeps keys out of all that is stored or shown. Servers echo them in their errors."""

import json
import os
from collections.abc import Iterable

from kernelkiln.records import Model

KEY_VARIABLE = "OPENAI_API_KEY"
# Local servers take words such as "none" for a key, and blanking those would garble messages.
MIN_SECRET_LENGTH = 8


def key_variable(model: Model) -> str | None:
    """A model with an address of its own is never sent the run's key."""
    return model.key_variable or (None if model.has_own_address else KEY_VARIABLE)


def read_key(variable: str | None) -> str:
    return os.environ.get(variable, "").strip() if variable else ""


def without_key(text: str, key: str) -> str:
    """As it stands, and as JSON may spell it."""
    escaped = json.dumps(key)[1:-1]
    for spelling in (key, escaped, escaped.replace("/", "\\/")) if len(key) >= MIN_SECRET_LENGTH else ():
        text = text.replace(spelling, "[key]")
    return text


def without_keys(text: str, roster: Iterable[Model]) -> str:
    for variable in {KEY_VARIABLE, *map(key_variable, roster)}:
        text = without_key(text, read_key(variable))
    return text
