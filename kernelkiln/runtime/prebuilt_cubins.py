"""Stores and finds the cubins that come with an export or a run, so that their kernels need no compiler."""

import dataclasses
import hashlib
import json
import tempfile
from pathlib import Path

from .signature import Parameter, ParameterKind
from .sources import Binary, Source

folders: list[Path] = []
"""The folders to search. Each holds a subfolder for each architecture."""


def find(source: Source, kernel: str, arch: str) -> Binary | None:
    """Finds a kernel's prebuilt cubin. Gives None if the source was edited, or its files are missing or damaged."""
    for folder in folders:
        stem = folder / arch / _name(source, kernel)
        try:
            cubin, facts = stem.with_suffix(".cubin").read_bytes(), json.loads(stem.with_suffix(".json").read_bytes())
            if hashlib.sha256(cubin).hexdigest() == facts["sha256"]:
                parameters = (Parameter(ParameterKind(kind), *rest) for kind, *rest in facts["parameters"])
                return Binary(cubin, facts["symbol"], tuple(parameters))
        except (OSError, ValueError, KeyError):
            continue
    return None


def save(folder: Path, source: Source, kernel: str, arch: str, binary: Binary) -> None:
    (folder / arch).mkdir(parents=True, exist_ok=True)
    stem = folder / arch / _name(source, kernel)
    facts = {
        "kernel": kernel,
        "symbol": binary.symbol,
        "parameters": list(map(dataclasses.astuple, binary.parameters)),
        "sha256": hashlib.sha256(binary.cubin).hexdigest(),
    }
    for suffix, content in ((".cubin", binary.cubin), (".json", f"{json.dumps(facts)}\n".encode())):
        with tempfile.NamedTemporaryFile(dir=stem.parent, delete=False) as part:
            part.write(content)
        Path(part.name).replace(stem.with_suffix(suffix))  # another process may be reading the folder


def _name(source: Source, kernel: str) -> str:
    return hashlib.sha256(json.dumps([source.text, source.flags, kernel]).encode()).hexdigest()[:24]
