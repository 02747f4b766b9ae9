"""Lists the PyTorch baselines that every kernel is timed against."""

from typing import Any

BASELINES: dict[str, dict[str, Any] | None] = {
    "eager": None,
    "compile": {},
    "tuned": {"coordinate_descent_tuning": True},
}
"""Maps each baseline's name to its options for torch.compile, or to None if it is not compiled."""
