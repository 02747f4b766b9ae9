"""A run's facts as plain data, which every view shares."""

from typing import Any

from kernelkiln.records import Attempt, ShapeResult, Verdict
from kernelkiln.runs.run import Run, TaskRun


def verdict_data(verdict: Verdict) -> dict[str, Any]:
    return {
        "status": verdict.status,
        "reason": verdict.reason,
        "time_us": verdict.time_us,
        "speedup": verdict.speedup,
        "interval_us": verdict.interval_us,
        "against_pytorch": verdict.against_pytorch,
        "marks": verdict.marks,
        "largest_error": verdict.largest_error,
        **verdict.model_dump(
            mode="json",
            include={
                "precision",
                "weights",
                "lacks",
                "probes",
                "sanitizer",
                "scale",
                "emulated",
                "advice",
                "tuning",
                "profile",
            },
        ),
        "shapes": [_shape_data(result) for result in verdict.results],
        "notes": list(verdict.notes),
        "environment": verdict.environment and verdict.environment.model_dump(mode="json"),
    }


def _shape_data(result: ShapeResult) -> dict[str, Any]:
    return {
        "shape": result.shape,
        "weight": result.weight,
        "time_us": result.timing.median_us,
        "interval_us": result.timing.interval_us,
        "samples": len(result.timing.samples_us),
        "spread": result.timing.spread,
        "own_share": result.timing.own_share,
        "wall_us": result.timing.wall_us,
        "speedup": result.speedup,
        "baselines_us": result.baselines_us,
        "floor_us": result.floor_us,
        "share_of_limit": result.share_of_limit,
        "less_work": result.less_work,
        "loses_in_wall_time": result.loses_in_wall_time,
        **result.model_dump(mode="json", include={"launches", "diagnosis"}),
    }


def over_seed(attempt: Attempt, seed: Attempt | None) -> float | None:
    return seed.time_us / attempt.time_us if seed and seed.time_us and attempt.time_us else None


def attempt_data(attempt: Attempt, seed: Attempt | None) -> dict[str, Any]:
    verdict = attempt.verdict
    return {
        "id": attempt.id,
        "task": attempt.task,
        "origin": attempt.origin,
        "parent": attempt.parent,
        "other_parent": attempt.other_parent,
        "same_as": attempt.same_as,
        "intent": attempt.intent,
        "model": attempt.model,
        "status": attempt.status,
        "time_us": attempt.time_us,
        "speedup": attempt.speedup,
        "speedup_over_seed": over_seed(attempt, seed),
        "interval_us": verdict and verdict.interval_us,
        "confirmed": bool(verdict and verdict.confirmed_in),
        "marks": verdict.marks if verdict else [],
        "label": attempt.label,
        "idea": attempt.idea,
        "reason": attempt.reason,
        "shapes": [_shape_data(result) for result in verdict.results] if verdict else [],
    }


def whole_attempt_data(attempt: Attempt, seed: Attempt | None) -> dict[str, Any]:
    return {
        **attempt_data(attempt, seed),
        **attempt.model_dump(mode="json", include={"prompt", "reply"}),
        "files": attempt.kernel and attempt.kernel.files,
        "verdict": attempt.verdict and verdict_data(attempt.verdict),
    }


def best_first(part: TaskRun) -> list[Attempt]:
    """The ranking, then the rest in their order."""
    return [*part.ranking, *(attempt for attempt in part.attempts if attempt.status != "passed" or attempt.same_as)]


def run_data(run: Run) -> dict[str, Any]:
    seeds = {name: part.best_seed for name, part in run.tasks.items()}
    return {
        "environment": run.environment and run.environment.model_dump(mode="json"),
        "settings": run.settings.model_dump(mode="json"),
        "spending": run.spending.model_dump(mode="json"),
        "tasks": [
            {
                "name": name,
                "error": part.error,
                "stopped": part.stopped,
                "winner": part.winner and part.winner.id,
                "ranking": [attempt.id for attempt in part.ranking],
                "tied": [attempt.id for attempt in part.tied],
            }
            for name, part in run.tasks.items()
        ],
        "attempts": [attempt_data(attempt, seeds[attempt.task]) for attempt in run.attempts],
    }
