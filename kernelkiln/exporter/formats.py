"""The winners in other projects' formats."""

import base64
import hashlib
import json
import re
from collections.abc import Callable, Sequence

from kernelkiln.errors import InputError
from kernelkiln.exporter.contents import Files, Operation, as_bytes, digest_of, package_files, render, within
from kernelkiln.exporter.names import script_name
from kernelkiln.exporter.one_file import model_new
from kernelkiln.exporter.quoting import python_file
from kernelkiln.exporter.selection import Entry
from kernelkiln.runs.lineage import source_of
from kernelkiln.tasks.text import suggest

FOLDER = "formats"
HUB_VARIANT = "build/torch-cuda"
NO_PROMPT = "This is a seed kernel, so no prompt of the run produced it.\n"
# The loader refuses a GPU that is not listed. The package compiles for any that CUDA 13 supports, and "+PTX" is
# how the format says "and newer".
ANY_ARCHITECTURE = "7.5+PTX"


def one_file(entry: Entry) -> str:
    winner = entry.kernels[0]
    return model_new(entry.task, winner.kernel, winner.attempt.id, winner.provenance)


def _kernelbench(_: str, operations: Sequence[Operation]) -> Files:
    return {script_name(operation.module): one_file(operation.entries[0]) for operation in operations}


def _gpucodeforces(_: str, operations: Sequence[Operation]) -> Files:
    files: Files = {}
    for operation in operations:
        entry = operation.entries[0]
        winner, attempts = entry.kernels[0].attempt, {attempt.id: attempt for attempt in entry.part.attempts}
        prompt = source_of(winner, attempts).prompt
        own = {
            "example_torchcode.py": python_file(entry.task.source),
            "example_cudacode.py": one_file(entry),
            "prompt.txt": f"{prompt.system}\n\n{prompt.user}\n" if prompt else NO_PROMPT,
            "run_code.py": render("run_code.py", task=entry.task, case=operation.spec.cases[0]),
        }
        files |= within(operation.module, own)
    return files


def _hub(package: str, operations: Sequence[Operation]) -> Files:
    files = package_files(operations)
    digests = {
        name: base64.b64encode(hashlib.sha256(as_bytes(files[name])).digest()).decode() for name in sorted(files)
    }
    measured = sorted({entry.environment.gpu.capability for own in operations for entry in own.entries})
    metadata = {
        # The loader takes two folders of one id for the same build.
        "id": f"_{package}_cuda_{digest_of(files)}",
        "name": re.sub("_+", "-", package) + "-kernels" * (len(package) < 2),
        "version": 1,
        "license": "NOASSERTION",
        "python-depends": [],
        "backend": {"type": "cuda", "archs": [ANY_ARCHITECTURE, *(f"{major}.{minor}" for major, minor in measured)]},
        "digest": {"algorithm": "sha256", "files": digests},
    }
    return within(HUB_VARIANT, files | {"metadata.json": json.dumps(metadata, indent=2) + "\n"})


WRITERS: dict[str, Callable[[str, Sequence[Operation]], Files]] = {
    "kernelbench": _kernelbench,
    "gpucodeforces": _gpucodeforces,
    "kernels": _hub,
}
OTHER_NAMES = {"hf": "kernels", "huggingface": "kernels"}
# Their files are built by load_inline where they run.
FROM_SOURCE = ("kernelbench", "gpucodeforces")


def held(name: str, operations: Sequence[Operation]) -> list[Operation]:
    """Those that the format can hold."""
    return [own for own in operations if name not in FROM_SOURCE or own.entries[0].kernels[0].kernel.language != "tile"]


def write(name: str, package: str, operations: Sequence[Operation]) -> Files:
    return WRITERS[name](package, held(name, operations))


def known(wanted: Sequence[str]) -> list[str]:
    names = [name.strip().lower() for text in wanted for name in text.split(",")]
    for name in names:
        if OTHER_NAMES.get(name, name) not in WRITERS:
            raise InputError(f"There is no format {name!r}.{suggest(name, WRITERS)}")
    return list(dict.fromkeys(OTHER_NAMES.get(name, name) for name in names))
