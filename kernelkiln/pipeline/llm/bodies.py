"""Reads values and error messages out of a server's JSON, of which any level may be missing, null or another type."""

import contextlib
import json
from collections.abc import Iterator

MAX_ERROR_CHARACTERS = 400


class BadBody(Exception):
    """A body, or an event of a stream, that holds an error or no completion."""

    def __init__(self, body: object) -> None:
        super().__init__("it holds no completion")
        self.body = body


def field(value: object, *path: str) -> object:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def entries(value: object) -> list[object]:
    return value if isinstance(value, list) else []


def text_of(value: object) -> str:
    return value if isinstance(value, str) else ""


def count_of(value: object) -> int | None:
    return value if type(value) is int and 0 <= value < 2**53 else None


def storable(text: str) -> str:
    """JSON can spell a character as two surrogates, which a stream may send apart. No file can hold a lone one."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass").encode(errors="replace").decode()


def json_or_text(text: str) -> object:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    return text


def error_levels(body: object) -> Iterator[object]:
    """From the outside in. Gemini wraps its error in a list, and OpenRouter nests its provider's in metadata.raw."""
    while body := body[0] if isinstance(body, list) and body else body:
        yield body
        raw = field(body, "metadata", "raw")
        body = field(body, "error") or (json_or_text(raw) if isinstance(raw, str) else raw)


def error_text(body: object) -> str:
    """The message of each level that has one, or else the innermost level as it stands."""
    levels = list(error_levels(body))
    found = (level if isinstance(level, str) else field(level, "message") or field(level, "detail") for level in levels)
    messages = dict.fromkeys(map(str, filter(None, found))) or map(str, levels[-1:])
    return " ".join(storable(": ".join(messages)).split())[:MAX_ERROR_CHARACTERS]
