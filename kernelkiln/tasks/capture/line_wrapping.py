"""Breaks long lines of generated Python at their brackets."""

import ast
import itertools
import re
from collections.abc import Iterator

MAX_LINE = 120
TOKEN = re.compile(r"""\"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|#.*|\bfor\b|[][(){},]""")


def wrapped(source: str) -> str:
    """Wraps a definition, or leaves it if that would change its meaning, as inside a string of several lines."""
    result = "\n".join(part for line in source.split("\n") for part in _wrap(line))
    try:
        return result if result == source or ast.dump(ast.parse(result)) == ast.dump(ast.parse(source)) else source
    except SyntaxError:
        return source


def _wrap(line: str) -> Iterator[str]:
    groups = list(_outer_brackets(line)) if len(line) > MAX_LINE else []
    cuts = max(groups, key=lambda group: group[-1] - group[0], default=[0, 0])
    if cuts[-1] - cuts[0] < 2:
        yield line
        return
    indent = line[: len(line) - len(line.lstrip())]
    inside = f"{indent}    {line[cuts[0] + 1 : cuts[-1]]}"
    yield line[: cuts[0] + 1]
    if len(inside) <= MAX_LINE or len(cuts) == 2:
        yield from _wrap(inside)
    else:
        for item in filter(None, (line[start + 1 : end].strip() for start, end in itertools.pairwise(cuts))):
            yield from _wrap(f"{indent}    {item},")
    yield from _wrap(indent + line[cuts[-1] :])


def _outer_brackets(line: str) -> Iterator[list[int]]:
    """Yields the positions of each outermost pair of brackets, with those of the commas between its items."""
    depth, cuts, is_comprehension = 0, list[int](), False
    for token in TOKEN.finditer(line):
        if token[0] in "([{":
            depth += 1
            if depth == 1:
                cuts, is_comprehension = [token.start()], False
        elif token[0] in ")]}" and depth:
            depth -= 1
            if not depth:
                yield [*(cuts[:1] if is_comprehension else cuts), token.start()]
        elif depth == 1:
            is_comprehension |= token[0] == "for"
            cuts += [token.start()] if token[0] == "," else []
