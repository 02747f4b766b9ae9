"""Summarises the device library for prompts, from the `///` comments in its headers."""

import functools
import re
from pathlib import Path
from typing import NamedTuple

# Importing kernelkiln.runtime would load torch.
INCLUDE_FOLDER = Path(__file__).parents[1] / "runtime/include"

# Each header, in the order of teaching, and whether only tasks with matmuls, convolutions or attention are told of it.
HEADERS = {
    "shared": True, "convert": False, "reduce": False, "cluster": False, "grid": False,
    "copy": True, "mma": True, "barrier": True, "tma": True, "wgmma": True,
}  # fmt: skip
OPENING = re.compile(
    r"(?P<subject>(?://.*\n)+?)// Architectures: (?:all|(?P<least>\d+\.\d) (?P<rule>and newer|only))\.\n"
)
DECLARATION = re.compile(r"^(?P<indent> *)(?P<comment>(?: *///.*\n)+)(?P<head>[^{]+)\{", re.MULTILINE)


class Header(NamedTuple):
    name: str
    least: tuple[int, ...]
    """The lowest compute capability that it works on."""
    is_exclusive: bool
    """Whether it works on no other."""
    summary: str

    def works_on(self, capability: tuple[int, int]) -> bool:
        return capability == self.least if self.is_exclusive else capability >= self.least


@functools.cache
def read_header(topic: str) -> Header:
    name = f"kernelkiln_{topic}.h"
    opening = OPENING.match(text := (INCLUDE_FOLDER / name).read_text(encoding="utf-8"))
    assert opening, f"{name} must begin with its subject and its architectures"
    lines, is_in_struct = [f"#include <{name}>", _comment(opening["subject"])], False
    for found in DECLARATION.finditer(text):
        if is_in_struct and not found["indent"]:
            lines.append("};")
        head = " ".join(found["head"].replace("KILN_INLINE", "").split())
        is_in_struct = bool(found["indent"])
        opens = bool(re.search(r"\bstruct \w+$", head)) and text[found.end() :].lstrip().startswith("///")
        own = (_comment(found["comment"]), f"{head} {{" if opens else f"{head};")
        lines += (found["indent"] + line for line in own if line)
    least = tuple(map(int, (opening["least"] or "0.0").split(".")))
    return Header(name, least, opening["rule"] == "only", "\n".join(lines + ["};"] * is_in_struct))


def _comment(text: str) -> str:
    """Joins a comment's lines, which saves tokens."""
    words = re.sub(r"(?m)^ *///?", "", text).split()
    return " ".join(["//", *words]) if words else ""


def library_summary(capability: tuple[int, int], has_matmuls: bool) -> str:
    """Lists the declarations that this GPU has, and that this kind of task may need."""
    wanted = (read_header(topic) for topic, is_for_matmuls in HEADERS.items() if has_matmuls or not is_for_matmuls)
    return "\n\n".join(header.summary for header in wanted if header.works_on(capability))
