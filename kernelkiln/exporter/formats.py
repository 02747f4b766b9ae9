"""The winners in other projects' formats."""

import ast
import base64
import hashlib
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from kernelkiln.errors import InputError
from kernelkiln.exporter import sources
from kernelkiln.exporter.choice import Entry
from kernelkiln.exporter.contents import HERE, RUNTIME, Files, Operation, package_files, render, within
from kernelkiln.exporter.imports import in_one_file
from kernelkiln.records import CUDA_FILE, LAUNCHER_FILE, TASK_MODULE, Kernel, Task
from kernelkiln.tasks.source import defined_names
from kernelkiln.tasks.text import suggest

FOLDER = "formats"
HUB_VARIANT = "build/torch-cuda"
NO_PROMPT = "This is a seed kernel, so no prompt of the run produced it.\n"
FUTURE_IMPORT = re.compile(r"(?m)^from __future__ import .*\n")


def one_file(entry: Entry) -> str:
    """The winner as a ModelNew file that needs only torch and, but for Triton, nvcc."""
    winner = entry.kernels[0]
    return model_new(entry.task, winner.kernel, winner.attempt.id, winner.provenance)


def model_new(own_task: Task, kernel: Kernel, number: int, provenance: str) -> str:
    task = own_task.source
    launcher = kernel.files.get(LAUNCHER_FILE, "")
    reads_the_task = TASK_MODULE in launcher or sources.global_names(launcher) & defined_names(ast.parse(task))
    text = render(
        "model_new.py",
        heading=f"{own_task.name}, attempt {number}: {provenance}",
        kernel=kernel,
        form=kernel.form,
        task=task if reads_the_task or kernel.form == "pybind" else "",
        cuda=_quoted(kernel.files.get(CUDA_FILE, "")),
        host=_quoted(_text(HERE / "templates/launch.cu")),
        launcher=in_one_file(launcher),
        has_prepare=bool(re.search(r"\bdef prepare\(", launcher)),
        has_tensor_maps="TensorMap" in launcher,
        pybind=_text(RUNTIME / "pybind.py").partition('"""\n')[2],
    )
    return "".join(dict.fromkeys(FUTURE_IMPORT.findall(text))) + FUTURE_IMPORT.sub("", text)


def _kernelbench(_: str, operations: Sequence[Operation]) -> Files:
    return {f"{operation.module}.py": one_file(operation.entries[0]) for operation in operations}


def _gpucodeforces(_: str, operations: Sequence[Operation]) -> Files:
    files: Files = {}
    for operation in operations:
        entry = operation.entries[0]
        winner, attempts = entry.kernels[0].attempt, {attempt.id: attempt for attempt in entry.part.attempts}
        prompt = (attempts[winner.parent] if winner.origin == "tuned" and winner.parent else winner).prompt
        own = {
            "example_torchcode.py": entry.task.source,
            "example_cudacode.py": one_file(entry),
            "prompt.txt": f"{prompt.system}\n\n{prompt.user}\n" if prompt else NO_PROMPT,
            "run_code.py": render("run_code.py", task=entry.task, case=operation.spec.cases[0]),
        }
        files |= within(operation.module, own)
    return files


def _hub(package: str, operations: Sequence[Operation]) -> Files:
    files = package_files(operations)
    hashes = {
        name: hashlib.sha256(own.encode() if isinstance(own, str) else own).digest() for name, own in files.items()
    }
    digests = {name: base64.b64encode(hashes[name]).decode() for name in sorted(hashes)}
    metadata = {
        # The loader takes two folders of one id for the same build.
        "id": f"_{package}_cuda_{hashlib.sha256(repr(digests).encode()).hexdigest()[:12]}",
        "name": re.sub("_+", "-", package) + "-kernels" * (len(package) < 2),
        "version": 1,
        "license": "NOASSERTION",
        "python-depends": [],
        "backend": {"type": "cuda"},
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


def _quoted(text: str) -> str:
    return '"""\\\n' + text.replace("\\", "\\\\").replace('"""', '\\"\\"\\"').rstrip() + '\n"""'


def _text(file: Path) -> str:
    return file.read_text(encoding="utf-8")
