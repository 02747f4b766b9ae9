"""Puts text from a run into an exported file, so that it stays text there."""

import re

CODING_LINE = re.compile(r"\A((?:[ \t\f]*(?:#[^\r\n]*)?(?:\r\n?|\n))??[ \t\f]*#[^\r\n]*?coding[:=][ \t]*)[-\w.]+")


def words(text: object) -> str:
    """One line with no markup, for a comment below a file's second line."""
    return " ".join(re.sub(r"[^\w +.,:;'=%()/-]", " ", str(text)).split())


def markdown(text: object) -> str:
    """An underscore inside a word is no emphasis."""
    return re.sub(r"(?<![^\W_])_|_(?![^\W_])", r"\\_", words(text))


def markdown_code(text: object) -> str:
    """For between backticks, in a table too."""
    return "".join(own if own.isprintable() and own not in "`|" else " " for own in str(text))


def python_string(text: str) -> str:
    """A literal that keeps the text's lines."""
    escaped = text.rstrip().replace("\\", "\\\\").replace('"""', '\\"\\"\\"')
    return '"""\\\n' + escaped.replace("\r", "\\r").replace("\0", "\\x00") + '\n"""'


def python_file(source: str) -> str:
    """A task was judged as text. It is written as UTF-8, whatever encoding its first lines declare."""
    return CODING_LINE.sub(r"\1utf-8", source)
