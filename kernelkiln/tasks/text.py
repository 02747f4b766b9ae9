"""Reads the files that users write (code, TOML and JSON), and reports their mistakes as InputError."""

import contextlib
import difflib
import importlib.util
import io
import json
import os
import re
import tomllib
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from kernelkiln.errors import InputError

# Sources and settings go into prompts whole, and a megabyte is already past any model's context.
MAX_TEXT_BYTES = 2**20

FENCE_LINE = re.compile(r"\s*(`{3,}|~{3,})[\w+#. -]*")
# After one of these, a Markdown fence is part of a docstring, a comment or a raw string.
STRING_OR_COMMENT = re.compile(r'"""|\'\'\'|/\*|R"')
# Files that were joined with `cat` have a byte order mark before each part.
NOT_BLANK = re.compile(r"[^\s\ufeff]")
# What Notepad and other editors add to a name where the system hides its suffix.
ADDED_SUFFIXES = re.compile(r"(?:\.py)?(\.\w+?)(?:\1|\.txt)*\s*$")

Schema = TypeVar("Schema", bound=BaseModel)


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Reads UTF-8 or UTF-16 with any line ending, or a Python file in the encoding that it declares."""
    try:
        with path.open("rb") as file:
            content = b"" if (size := os.fstat(file.fileno()).st_size) > max_bytes else file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    if max(size, len(content)) > max_bytes:
        raise InputError(f"{path} is larger than the limit of {max_bytes // 2**20} MB.")
    try:
        # Despite its module, detect_encoding suits any text: it tells the UTFs apart by their first bytes alone.
        text = io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()
    except UnicodeDecodeError as error:
        try:
            text = importlib.util.decode_source(content)
        except (SyntaxError, UnicodeError, LookupError):
            line = error.object.count(b"\n", 0, error.start) + 1
            raise InputError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{path} holds zero bytes, so it is not UTF-8 text. Save the file as UTF-8.")
    return text


def read_code(path: Path) -> str:
    """Reads a source file. Of a model's answer pasted as Markdown, it gives the longest code block."""
    text = read_text(path)
    if "```" not in text and "~~~" not in text:
        return text
    from markdown_it import MarkdownIt  # here, since every command imports this file

    tokens = MarkdownIt("zero").enable("fence").parse(text)
    blocks = [(token.map[0], token.content) for token in tokens if token.type == "fence" and token.map]
    if not blocks or any(map(STRING_OR_COMMENT.search, text.split("\n")[: blocks[0][0]])):
        return text
    line, code = max(blocks, key=lambda block: block[1].count("\n"))
    if not code.strip():
        raise InputError(f"{path}, line {line + 1}: this Markdown fence opens no code. Delete the line.")
    return "\n" * (line + 1) + code  # so that errors give the file's own line numbers


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_code(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None


def read_json(path: Path) -> object:
    values = [value for _, value in json_values(read_code(path), path)]
    if len(values) != 1:
        raise InputError(f"{path} holds {len(values)} JSON values, where one object is expected.")
    return values[0]


def json_values(text: str, path: Path) -> Iterator[tuple[int, object]]:
    """Yields each entry of a JSON Lines file with its line. Pretty-printed entries, an array and fences read too."""
    decoder, position, line = json.JSONDecoder(), 0, 1
    while start := NOT_BLANK.search(text, position):
        line += text.count("\n", position, start.start())
        if fence := FENCE_LINE.match(text, start.start()):
            position = fence.end()
            continue
        try:
            value, position = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            raise InputError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None
        except (ValueError, RecursionError):
            raise InputError(f"{path}, line {line}: not valid JSON (a value is too long or too deep).") from None
        yield from ((line, entry) for entry in (value if isinstance(value, list) else [value]))
        line += text.count("\n", start.start(), position)


def normalized_name(name: str) -> str:
    """Lowers a file name's case, and drops a suffix that was added by mistake, as in Task.toml.txt."""
    return ADDED_SUFFIXES.sub(r"\1", name.strip().lower(), count=1)


def files_named_like(wanted: Path) -> list[Path]:
    """Gives `wanted` if it exists, even as a broken link, or else its neighbours with the same `normalized_name`."""
    if os.path.lexists(wanted):
        return [wanted]
    name = wanted.name.lower()
    stem = name.partition(".")[0]  # a quick test first, since a folder may hold thousands of tasks
    candidates = (other for other in names_in(wanted.parent) if stem in other.lower())
    return [wanted.parent / other for other in candidates if normalized_name(other) == name]


def refuse_link_out_of(folder: Path, file: Path) -> None:
    """Raises InputError if a task's file is elsewhere in truth, since it would be copied to a run and an export."""
    if not Path(os.path.realpath(file)).is_relative_to(folder.resolve()):
        raise InputError(f"{file} is a link out of the task's folder, and those are not followed. Copy the file there.")


def names_in(folder: Path) -> list[str]:
    """Lists a folder's entries in order. A folder that is missing or cannot be listed has none."""
    with contextlib.suppress(OSError):
        return sorted(entry.name for entry in os.scandir(folder))
    return []


def file_named_like(wanted: Path) -> Path:
    """Gives the one file that has `wanted`'s name or nearly so. If there is none, it gives `wanted`."""
    first, *others = files_named_like(wanted) or [wanted]
    if others:
        raise InputError(f"Both {first} and {others[0].name} could be meant as {wanted.name}. Remove one.")
    return first


def toml_string(text: str) -> str:
    """Quotes a string for TOML, which has JSON's escapes and also needs one for DEL."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def resolve_path(file: Path, name: str) -> Path:
    """Resolves a path written in `file`: from that file's folder if it exists there, or else from the current one."""
    found = file.parent / Path(name).expanduser()
    return found if found.exists() else Path(name)


def validate(schema: type[Schema], values: object, where: object) -> Schema:
    """Builds a pydantic model from a user's values, or raises InputError that names the first wrong key."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        problems = error.errors()
        # A misspelt key also leaves the right one missing; the misspelling says more.
        problem = next((found for found in problems if found["type"] == "extra_forbidden"), problems[0])
        keys = _keys_to(values, problem["loc"], problem["type"] == "missing")
        key = ".".join(keys)
        if problem["type"] != "extra_forbidden":
            message = re.sub("^Value error, | or instance of .*", "", problem["msg"])
            raise InputError(f"{where}: {key + ': ' if key else ''}{message}.") from None
        raise InputError(f"{where}: unknown key {key}.{_hint_for(schema, keys)}") from None


def _keys_to(values: Any, location: tuple[int | str, ...], is_missing: bool) -> list[str]:
    """Gives the keys that lead to an error, without the names of union members that pydantic puts among them."""
    keys = []
    for part in location:
        if (isinstance(values, dict) and part in values) or (isinstance(values, list) and isinstance(part, int)):
            keys.append(str(part + 1) if isinstance(part, int) else part)
            values = values[part]  # type: ignore[index]
    return [*keys, str(location[-1])] if is_missing else keys


def _hint_for(schema: type[BaseModel], keys: list[str]) -> str:
    if keys[-1].lower() in ("key", "api_key", "openai_api_key"):
        return " A key goes in an environment variable, never in a file."
    if len(keys) == 1:
        tables = [name for name, found in schema.model_fields.items() if keys[0] in _fields_of(found.annotation)]
        return f" It goes under [{tables[0]}]." if tables else suggest(keys[0], schema.model_fields)
    if keys[-1] in schema.model_fields:
        return " It goes at the top of the file, above the first table."
    outer = schema.model_fields[keys[0]].annotation
    return suggest(keys[-1], next(filter(None, map(_fields_of, (outer, *get_args(outer)))), ()))


def _fields_of(kind: object) -> Collection[str]:
    return kind.model_fields if isinstance(kind, type) and issubclass(kind, BaseModel) else ()


def suggest(word: str, known: Iterable[str]) -> str:
    """Gives a sentence to append to an error about an unknown name: the closest known name, or all of them."""
    choices = {name.lower(): name for name in sorted(known)}
    if close := difflib.get_close_matches(word.lower(), choices, n=1):
        return f" Did you mean {choices[close[0]]}?"
    return f" Choose from: {', '.join(choices.values())}." if choices else ""
