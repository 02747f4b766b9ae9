"""The one place where files that users write are opened."""

import codecs
import contextlib
import difflib
import io
import itertools
import json
import os
import re
import textwrap
import tokenize
import tomllib
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from kernelkiln.errors import InputError

# Sources and settings go into prompts whole, and a megabyte is already past any model's context.
MAX_TEXT_BYTES = 2**20

FENCE = re.compile(r"\s*(`{3,}|~{3,})[\w+#. -]*")
OPENS_A_QUOTATION = ('"""', "'''", "/*", 'R"')
NOT_BLANK = re.compile(r"[^\s\ufeff]")
TOML_FIXES = (
    (r"\xa0", "The line has a non-breaking space: type the space again."),
    (r"[\u201c\u201d\u2018\u2019]", 'Use straight quotes, as in "this".'),
    (r"\\", "Write a path with forward slashes, or in single quotes."),
    (r"=\s*(True|False)\b", "Write true and false in lower case."),
    (r"=\s*\(", "Write a list in square brackets."),
    (r"^\s*\w+\s*:|[{,]\s*\"?\w+\"?\s*:", "Write key = value."),
    (r"\d\s*\*", "Write the number out, since TOML has no arithmetic."),
    (r"=\s*\[?\s*(?!true|false)[A-Za-z./~]", "Put text in quotes."),
)

# What Notepad and other editors add to a name where the system hides its suffix.
ADDED_SUFFIXES = re.compile(r"(?:\.py)?(\.\w+?)(?:\1|\.txt)*\s*$")

Schema = TypeVar("Schema", bound=BaseModel)


def decode(content: bytes, errors: str = "strict") -> str:
    """UTF-8, UTF-16 with a byte order mark, or what a Python file's first lines declare."""
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return content.decode(encoding)
    except UnicodeDecodeError:
        with contextlib.suppress(SyntaxError, UnicodeError, LookupError):
            return content.decode(tokenize.detect_encoding(io.BytesIO(content).readline)[0])
        return content.decode(encoding, errors)


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """With any line ending."""
    try:
        with path.open("rb") as file:
            content = b"" if (size := os.fstat(file.fileno()).st_size) > max_bytes else file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    if max(size, len(content)) > max_bytes:
        raise InputError(f"{path} is larger than the limit of {max_bytes // 2**20} MB.")
    try:
        text = decode(content)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{path} holds zero bytes, so it is not UTF-8 text. Save the file as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_code(path: Path) -> str:
    """For a file that is one whole. In a list of entries every fenced block counts, not only the longest."""
    return without_fences(read_text(path))


def without_fences(text: str) -> str:
    """The longest fenced block of a pasted answer, on its own lines. A fence in a comment or a string stays."""
    lines = text.split("\n")
    fences = [number for number, line in enumerate(lines) if FENCE.fullmatch(line)]
    if not fences or any(opener in line for line in lines[: fences[0]] for opener in OPENS_A_QUOTATION):
        return text
    if len(fences) == 1 and not "".join(lines[fences[0] + 1 :]).strip():  # only its end was copied
        return "\n".join(lines[: fences[0]]) + "\n"
    blocks = itertools.zip_longest(fences[::2], fences[1::2], fillvalue=len(lines))
    start, end = max(blocks, key=lambda block: block[1] - block[0])
    return "\n" * (start + 1) + textwrap.dedent("\n".join(lines[start + 1 : end])) + "\n"


def read_toml(path: Path) -> dict[str, Any]:
    text = read_code(path)
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        number = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(number[1]) - 1] if number else text.rstrip().rpartition("\n")[2]
        hint = next((f" {fix}" for sign, fix in TOML_FIXES if re.search(sign, line)), "")
        raise InputError(f"{path} is not valid TOML: {error}.{hint}") from None


def read_json(path: Path) -> object:
    values = [value for _, value in json_values(read_code(path), path)]
    if len(values) != 1:
        raise InputError(f"{path} holds {len(values)} JSON values, where one object is expected.")
    return values[0]


def json_values(text: str, path: Path) -> Iterator[tuple[int, object]]:
    """Each value with its line. One a line is the format; pretty-printed ones, an array and fences work too."""
    decoder, position, line = json.JSONDecoder(), 0, 1
    while start := NOT_BLANK.search(text, position):
        line += text.count("\n", position, start.start())
        if fence := FENCE.match(text, start.start()):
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


def meant_name(name: str) -> str:
    """In lower case, and without a suffix that was added by mistake, as in Task.toml.txt."""
    return ADDED_SUFFIXES.sub(r"\1", name.strip().lower(), count=1)


def files_meant_as(wanted: Path) -> list[Path]:
    """That file if it is there, even as a broken link. Otherwise those beside it with the same `meant_name`."""
    if os.path.lexists(wanted):
        return [wanted]
    meant = wanted.name.lower()
    stem = meant.partition(".")[0]  # a quick test first, since a folder may hold thousands of tasks
    return [
        wanted.parent / name for name in names_in(wanted.parent) if stem in name.lower() and meant_name(name) == meant
    ]


def names_in(folder: Path) -> list[str]:
    """Empty for a folder that is missing or cannot be listed."""
    with contextlib.suppress(OSError):
        return sorted(entry.name for entry in os.scandir(folder))
    return []


def saved_as(wanted: Path) -> Path:
    """The one file that is meant as `wanted`, or else that path."""
    first, *others = files_meant_as(wanted) or [wanted]
    if others:
        raise InputError(f"Both {first} and {others[0].name} could be meant as {wanted.name}. Remove one.")
    return first


def toml_string(text: str) -> str:
    """JSON's escapes are TOML's too, but TOML also needs one for DEL."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def beside(file: Path, name: str) -> Path:
    """A path written in `file`: it starts at that file's folder if it exists there, else as it stands."""
    found = file.parent / Path(name).expanduser()
    return found if found.exists() else Path(name)


def validate(schema: type[Schema], values: object, where: object) -> Schema:
    """Builds the record, or names the first key that is wrong."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        problems = error.errors()
        # A misspelt key also leaves the right one missing; the misspelling says more.
        problem = next((found for found in problems if found["type"] == "extra_forbidden"), problems[0])
        keys = _keys_to(values, problem["loc"], problem["type"] == "missing")
        key = ".".join(keys)
        if problem["type"] != "extra_forbidden":
            words = re.sub("^Value error, | or instance of .*", "", problem["msg"])
            raise InputError(f"{where}: {key + ': ' if key else ''}{words}.") from None
        raise InputError(f"{where}: unknown key {key}.{_hint_for(schema, keys)}") from None


def _keys_to(values: Any, place: tuple[int | str, ...], is_missing: bool) -> list[str]:
    """Less the names of a union's members, which pydantic puts among them."""
    keys = []
    for part in place:
        if (isinstance(values, dict) and part in values) or (isinstance(values, list) and isinstance(part, int)):
            keys.append(str(part + 1) if isinstance(part, int) else part)
            values = values[part]  # type: ignore[index]
    return [*keys, str(place[-1])] if is_missing else keys


def _hint_for(schema: type[BaseModel], keys: list[str]) -> str:
    if keys[-1].lower() in ("key", "api_key", "openai_api_key"):
        return " A key goes in an environment variable, never in a file."
    if len(keys) == 1:
        homes = [name for name, found in schema.model_fields.items() if keys[0] in _fields_of(found.annotation)]
        return f" It goes under [{homes[0]}]." if homes else suggest(keys[0], schema.model_fields)
    if keys[-1] in schema.model_fields:
        return " It goes at the top of the file, above the first table."
    outer = schema.model_fields[keys[0]].annotation
    return suggest(keys[-1], next(filter(None, map(_fields_of, (outer, *get_args(outer)))), ()))


def _fields_of(kind: object) -> Collection[str]:
    return kind.model_fields if isinstance(kind, type) and issubclass(kind, BaseModel) else ()


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence to append to an error about an unknown name."""
    choices = {name.lower(): name for name in sorted(known)}
    if close := difflib.get_close_matches(word.lower(), choices, n=1):
        return f" Did you mean {choices[close[0]]}?"
    return f" Choose from: {', '.join(choices.values())}." if choices else ""
