"""Code and diffs as lines of escaped HTML."""

import functools

import pygments
from markupsafe import Markup, escape
from pygments.formatters import HtmlFormatter
from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name

# The lexers' patterns are slow on some texts past these sizes, which are then shown without colour.
MAX_COLOURED, MAX_COLOURED_LINE = 100_000, 1000
DIFF_KINDS = {"+": "added", "-": "removed", "@": "hunk"}


@functools.lru_cache(maxsize=64)
def code_lines(name: str, text: str) -> list[Markup]:
    text = text.replace("\r\n", "\n").removesuffix("\n")
    lines = text.split("\n")
    would_change = "\r" in text or text.startswith("\ufeff")  # Pygments rewrites the one and drops the other
    if would_change or len(text) > MAX_COLOURED or max(map(len, lines)) > MAX_COLOURED_LINE:
        return [escape(line) for line in lines]
    coloured = pygments.highlight(f"{text}\n", _lexer(name.endswith(".py")), HtmlFormatter(nowrap=True))
    return [Markup(line) for line in coloured.removesuffix("\n").split("\n")]


def diff_lines(diff: str) -> list[tuple[str, str]]:
    """Each line with its kind."""
    return [
        ("file" if line.startswith(("--- attempt-", "+++ attempt-")) else DIFF_KINDS.get(line[:1], ""), line)
        for line in diff.split("\n")
    ]


@functools.cache
def _lexer(is_python: bool) -> Lexer:
    return get_lexer_by_name("python" if is_python else "cuda", stripnl=False)
