"""Rewrites the mangled C++ names in a stored message as the names that the kernel's source uses.

This reads only a function's name and its template arguments, by the Itanium C++ ABI. The demanglers at hand would
load torch, or pass a run file's text to native code.
"""

import re

# A sanitizer's report gives each place as a symbol and an offset into its machine code.
SYMBOL = re.compile(r"\b_Z(\w+)(?:\+0x[0-9a-f]+)?", re.ASCII)
LENGTH = re.compile(r"L?([1-9]\d{0,3})")
NUMBER = re.compile(r"L([abchijlmstxy])(n?)(\d+)E")
TYPES = {
    "a": "signed char", "b": "bool", "c": "char", "d": "double", "f": "float", "h": "unsigned char", "i": "int",
    "j": "unsigned int", "l": "long", "m": "unsigned long", "s": "short", "t": "unsigned short", "v": "void",
    "x": "long long", "y": "unsigned long long",
}  # fmt: skip


def demangled(text: str) -> str:
    """Parameter types are left out, and template arguments other than numbers and plain types become "…"."""
    return SYMBOL.sub(lambda found: _function(found[1]) or found[0], text)


def _function(code: str) -> str | None:
    is_nested = code.startswith("N")
    place = len(code) - len(code.removeprefix("N").lstrip("VK"))
    names: list[str] = []
    while (is_nested or not names) and (found := _name(code, place)):
        name, place = found
        names.append("(anonymous namespace)" if name.startswith("_GLOBAL__N") else name)
        if code.startswith("I", place):
            arguments, place = _template_arguments(code, place + 1)
            names[-1] += f"<{', '.join(arguments)}>"
    is_whole = not is_nested or code.startswith("E", place)
    return "::".join(names if is_whole else [*names, "…"]) if names else None


def _name(code: str, place: int) -> tuple[str, int] | None:
    """A name follows its length. Gives it with the place after it."""
    if (length := LENGTH.match(code, place)) and (end := length.end() + int(length[1])) <= len(code):
        return code[length.end() : end], end
    return None


def _template_arguments(code: str, place: int) -> tuple[list[str], int]:
    arguments: list[str] = []
    while not code.startswith("E", place):
        if number := NUMBER.match(code, place):
            kind, sign, digits = number.groups()
            argument = str(digits != "0").lower() if kind == "b" else "-" * bool(sign) + digits
            place = number.end()
        elif code[place : place + 1] in TYPES:
            argument, place = TYPES[code[place]], place + 1
        elif code[place : place + 1].isdigit() and (name := _name(code, place)) and not code.startswith("I", name[1]):
            argument, place = name
        else:
            return [*arguments, "…"], len(code)
        arguments.append(argument)
    return arguments, place + 1
