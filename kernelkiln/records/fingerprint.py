"""Tells when two kernels are the same code, whatever their comments and blank lines."""

import functools
import hashlib
import re

from kernelkiln.records.kernels import CUDA_FILE, Kernel

QUOTED = r""""(?:\\[\s\S]|[^"\\\n])*+"|'(?:\\[\s\S]|[^'\\\n])*+'"""
# The first group is code or a literal, in which nothing is taken for a comment. A lone quote or slash is code too.
CUDA = re.compile(
    rf"""//.*|/\*[\s\S]*?(?:\*/|\Z)|([^"'/]++(?<!R)|[^"'/]*R"([^\s()\\]*)\([\s\S]*?\)\2"|[^"'/]++|{QUOTED}|.)"""
)
PYTHON = re.compile(rf"""#.*|([^"'#]++|(\"\"\"|''')(?:\\[\s\S]|[^\\])*?\2|{QUOTED}|.)""")


def fingerprint(kernel: Kernel) -> str:
    files = [(name, _python(text) if name.endswith(".py") else _cuda(text)) for name, text in kernel.files.items()]
    return hashlib.sha256(repr((kernel.form, sorted(files))).encode()).hexdigest()


def device_fingerprint(kernel: Kernel) -> str:
    """A fingerprint of the device code alone, which leaves out a native kernel's launcher."""
    return fingerprint(Kernel(files={CUDA_FILE: kernel.files[CUDA_FILE]}) if kernel.form == "native" else kernel)


@functools.lru_cache(64)
def _cuda(text: str) -> str:
    """Strips comments and blank lines. Line breaks stay, since they end directives."""
    code = "".join(kept or " " for kept, _ in CUDA.findall(text.replace("\\\n", "")))
    return "\n".join(filter(None, map(str.strip, code.split("\n"))))


def _python(text: str) -> str:
    code = "".join(kept for kept, _ in PYTHON.findall(text))
    return "\n".join(filter(None, map(str.rstrip, code.split("\n"))))
