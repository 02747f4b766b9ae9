"""The one place where files that users write are opened."""

import codecs
import difflib
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from kernelkiln.errors import InputError

# Sources and settings go into prompts whole, and a megabyte is already past any model's context.
MAX_TEXT_BYTES = 2**20

Schema = TypeVar("Schema", bound=BaseModel)


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Takes UTF-8, or UTF-16 with a byte order mark, and any line ending."""
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    if len(content) > max_bytes:
        raise InputError(f"{path} is larger than the limit of {max_bytes // 2**20} MB.")
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{path} holds zero bytes, so it is not UTF-8 text. Save the file as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None


def beside(file: Path, name: str) -> Path:
    """A path written in `file`: it starts at that file's folder if it exists there, else as it stands."""
    found = file.parent / Path(name).expanduser()
    return found if found.exists() else Path(name)


def validate(schema: type[Schema], values: dict[str, Any], where: object) -> Schema:
    """Builds the record, or names the first key that is wrong."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        problems = error.errors()
        # A misspelt key also leaves the right one missing; the misspelling says more.
        problem = next((found for found in problems if found["type"] == "extra_forbidden"), problems[0])
        key = ".".join(str(part + 1) if isinstance(part, int) else part for part in problem["loc"])
        if problem["type"] != "extra_forbidden":
            raise InputError(f"{where}: {key}: {problem['msg'].removeprefix('Value error, ')}.") from None
        hint = suggest(key, schema.model_fields) if len(problem["loc"]) == 1 else ""
        raise InputError(f"{where}: unknown key {key}.{hint}") from None


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence to append to an error about an unknown name."""
    choices = {name.lower(): name for name in sorted(known)}
    if close := difflib.get_close_matches(word.lower(), choices, n=1):
        return f" Did you mean {choices[close[0]]}?"
    return f" Choose from: {', '.join(choices.values())}." if choices else ""
