"""Makes a failure's reason readable: demangles its C++ names, and finds the source lines that it cites.

The demangler reads only a function's name and its template arguments, by the Itanium C++ ABI. The available
demanglers would load torch, or pass a run file's untrusted text to native code.
"""

import re
from typing import NamedTuple

from kernelkiln.records import CUDA_FILE, LAUNCHER_FILE, Attempt

# A sanitizer's report gives each location as a symbol and an offset into its machine code.
SYMBOL = re.compile(r"\b_Z(\w+)(?:\+0x[0-9a-f]+)?", re.ASCII)
NAME_LENGTH = re.compile(r"L?([1-9]\d{0,3})")
LITERAL = re.compile(r"L([abchijlmstxy])(n?)(\d+)E")
TYPES = {
    "a": "signed char", "b": "bool", "c": "char", "d": "double", "f": "float", "h": "unsigned char", "i": "int",
    "j": "unsigned int", "l": "long", "m": "unsigned long", "s": "short", "t": "unsigned short", "v": "void",
    "x": "long long", "y": "unsigned long long",
}  # fmt: skip
# Matches a file and line as the sanitizer, the compilers, Python's tracebacks and the judge write them.
FILE_AND_LINE = re.compile(
    rf'\b({re.escape(CUDA_FILE)}|{re.escape(LAUNCHER_FILE)})(?::|(\()|"?, line )(\d{{1,9}})\b(?(2)\))', re.ASCII
)


class SourceLine(NamedTuple):
    attempt: int
    file: str
    line: int


def reason_pieces(attempt: Attempt, judged_id: int) -> list[tuple[str, SourceLine | None]]:
    """Splits a reason into plain text and cited lines. The lines are in `judged_id`, the attempt that was judged."""
    text, files = demangled(attempt.reason), attempt.kernel.files if attempt.kernel else {}
    pieces: list[tuple[str, SourceLine | None]] = []
    end = 0
    for match in FILE_AND_LINE.finditer(text):
        file, line = match[1], int(match[3])
        if file in files and (judged_id != attempt.id or 1 <= line <= files[file].count("\n") + 1):
            pieces += [(text[end : match.start()], None), (match[0], SourceLine(judged_id, file, line))]
            end = match.end()
    return [*pieces, (text[end:], None)]


def demangled(text: str) -> str:
    """Demangles each symbol in `text`, without parameter types. A complex template argument becomes "…"."""
    return SYMBOL.sub(lambda found: _function_name(found[1]) or found[0], text)


def _function_name(symbol: str) -> str | None:
    is_nested = symbol.startswith("N")
    offset = len(symbol) - len(symbol.removeprefix("N").lstrip("VK"))
    names: list[str] = []
    while (is_nested or not names) and (found := _source_name(symbol, offset)):
        name, offset = found
        names.append("(anonymous namespace)" if name.startswith("_GLOBAL__N") else name)
        if symbol.startswith("I", offset):
            arguments, offset = _template_arguments(symbol, offset + 1)
            names[-1] += f"<{', '.join(arguments)}>"
    is_complete = not is_nested or symbol.startswith("E", offset)
    return "::".join(names if is_complete else [*names, "…"]) if names else None


def _source_name(symbol: str, offset: int) -> tuple[str, int] | None:
    """Reads a length-prefixed name at `offset`, and returns it with the offset that follows it."""
    if (length := NAME_LENGTH.match(symbol, offset)) and (end := length.end() + int(length[1])) <= len(symbol):
        return symbol[length.end() : end], end
    return None


def _template_arguments(symbol: str, offset: int) -> tuple[list[str], int]:
    arguments: list[str] = []
    while not symbol.startswith("E", offset):
        name = _source_name(symbol, offset)
        if number := LITERAL.match(symbol, offset):
            kind, sign, digits = number.groups()
            argument = str(digits != "0").lower() if kind == "b" else sign.replace("n", "-") + digits
            offset = number.end()
        elif symbol[offset : offset + 1] in TYPES:
            argument, offset = TYPES[symbol[offset]], offset + 1
        elif symbol[offset : offset + 1].isdigit() and name and not symbol.startswith("I", name[1]):
            argument, offset = name
        else:
            return [*arguments, "…"], len(symbol)
        arguments.append(argument)
    return arguments, offset + 1
