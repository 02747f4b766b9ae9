"""Works out what the `apply` of a model's export does: how it compiles the model, and which regions it swaps."""

from collections.abc import Mapping
from typing import Any

from kernelkiln.evaluator.pytorch_baselines import whole_model_options
from kernelkiln.exporter.contents import TaskExport
from kernelkiln.records import RegionPattern
from kernelkiln.runs.run import Run

NOT_JUDGED = "`kernelkiln optimize` has not judged the whole model with these winners on the run's GPU"
NO_GAIN = "No kernel made the whole model faster"
INCOMPLETE = "The whole model was judged with {}, which is not in this export"


def swap_plan(run: Run, operations: Mapping[str, TaskExport], offers_all: bool) -> dict[str, Any]:
    """Gives the values for swaps.py.j2. Only the set of swaps that was judged is applied, so it is all or none.

    `offers_all` lists every winner instead, for the judge to choose from.
    """
    assert run.workload
    profile, verdict = run.workload.profile, run.model_verdict
    names = [swap.region for swap in reversed(verdict.kept)] if verdict else []
    missing = next((INCOMPLETE.format(name) for name in names if name not in operations), None)
    why_none = NOT_JUDGED if not verdict else NO_GAIN if not names else missing
    if offers_all:
        names, why_none = [name for name in profile.searched if name in operations], None
    patterns = {name: pattern for name in names if not why_none and (pattern := profile.region(name).pattern)}
    return {
        "entry_points": profile.entry_points,
        "options": whole_model_options(verdict.baseline) if verdict else None,
        "swaps": [_swap(pattern, operations[name]) for name, pattern in patterns.items()],
        "replacements": verdict.replacements if verdict else {},
        "why_none": why_none,
        "verdict": None if why_none else verdict,
    }


def _swap(pattern: RegionPattern, operation: TaskExport) -> dict[str, Any]:
    """Gives the fields of a `graph_rewriting.Swap`."""
    task = operation.task
    has_ranges = any(case.ranges for case in operation.spec.cases)
    return {
        "operation": operation.module,
        **dict(pattern),
        "shapes": [shape.sizes for shape in task.forward_shapes],
        "ranges": {name: (own.min, own.max, own.multiple_of) for name, own in task.ranges.items() if has_ranges},
    }
