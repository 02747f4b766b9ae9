"""Has a language model write CUDA kernels for PyTorch operations, judges them, and exports the winners."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kernelkiln.errors import InputError, KilnError, SetupError
    from kernelkiln.evaluator.api import evaluate
    from kernelkiln.exporter.package import Export, export
    from kernelkiln.pipeline.start import run
    from kernelkiln.records import Attempt, Verdict
    from kernelkiln.runs.run import Run
    from kernelkiln.runs.storage.store import open_run
    from kernelkiln.tasks.capture.make_task import make_task
    from kernelkiln.workloads.api import optimize, profile

__version__ = "0.1.0"
__all__ = [
    "Attempt",
    "Export",
    "InputError",
    "KilnError",
    "Run",
    "SetupError",
    "Verdict",
    "evaluate",
    "export",
    "make_task",
    "open_run",
    "optimize",
    "profile",
    "run",
]

# Loaded at first use, so that a launcher's import of kernelkiln.runtime brings in nothing else.
_HOMES = {
    "Attempt": "records",
    "Export": "exporter.package",
    "InputError": "errors",
    "KilnError": "errors",
    "Run": "runs.run",
    "SetupError": "errors",
    "Verdict": "records",
    "evaluate": "evaluator.api",
    "export": "exporter.package",
    "make_task": "tasks.capture.make_task",
    "open_run": "runs.storage.store",
    "optimize": "workloads.api",
    "profile": "workloads.api",
    "run": "pipeline.start",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'kernelkiln' has no attribute {name!r}")
    return getattr(importlib.import_module(f"kernelkiln.{_HOMES[name]}"), name)
