"""Why an attempt failed, with a link for each line of code that the reason names."""

import re
from typing import NamedTuple

from kernelkiln.records import CUDA_FILE, LAUNCHER_FILE, Attempt
from kernelkiln.runs.code_refusals import refused_for
from kernelkiln.runs.views.demangle import demangled

# As the sanitizer, the compilers, Python's tracebacks and the judge write it.
PLACE = re.compile(
    rf'\b({re.escape(CUDA_FILE)}|{re.escape(LAUNCHER_FILE)})(?::|(\()|"?, line )(\d{{1,9}})\b(?(2)\))', re.ASCII
)


class SourceLine(NamedTuple):
    attempt: int
    file: str
    line: int


def reason_pieces(attempt: Attempt) -> list[tuple[str, SourceLine | None]]:
    """The reason's text in order. A verdict that came from another attempt names the lines of that one's files."""
    text, files = demangled(attempt.reason), attempt.kernel.files if attempt.kernel else {}
    judged = refused_for(text) or attempt.same_as or attempt.id
    pieces: list[tuple[str, SourceLine | None]] = []
    end = 0
    for found in PLACE.finditer(text):
        file, line = found[1], int(found[3])
        if file in files and (judged != attempt.id or 1 <= line <= files[file].count("\n") + 1):
            pieces += [(text[end : found.start()], None), (found[0], SourceLine(judged, file, line))]
            end = found.end()
    return [*pieces, (text[end:], None)]
