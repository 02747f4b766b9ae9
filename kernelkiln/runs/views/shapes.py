"""Converts a verdict's results at each timed shape to plain data, which is both stored and printed as JSON."""

from typing import Any

from kernelkiln.records import ShapeResult, Verdict


def shapes_data(verdict: Verdict | None) -> list[dict[str, Any]]:
    return [_shape_data(result) for result in verdict.results] if verdict else []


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
        "baseline_wall_us": result.least_baseline_wall_us,
        "speedup": result.speedup,
        "baselines_us": result.baselines_us,
        "floor_us": result.floor_us,
        "share_of_limit": result.share_of_limit,
        "less_work": result.less_work,
        "loses_in_wall_time": result.loses_in_wall_time,
        **result.model_dump(mode="json", include={"launches", "diagnosis"}),
    }
