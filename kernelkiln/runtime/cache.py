"""Caches build results on disk. A cache that is missing, damaged or read-only costs time and nothing else."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

CHECKSUM_BYTES = 32

CUBINS = "cubins"


def cache_folder() -> Path:
    if named := os.environ.get("KERNELKILN_CACHE"):
        return Path(named)
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "kernelkiln"


def load(key: str) -> bytes | None:
    try:
        stored = (cache_folder() / CUBINS / key).read_bytes()
    except OSError:
        return None
    checksum, content = stored[:CHECKSUM_BYTES], stored[CHECKSUM_BYTES:]
    return content if hashlib.sha256(content).digest() == checksum else None


def save(key: str, content: bytes) -> None:
    folder = cache_folder() / CUBINS
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, suffix=".part", delete=False) as part:
            part.write(hashlib.sha256(content).digest() + content)
        Path(part.name).replace(folder / key)
