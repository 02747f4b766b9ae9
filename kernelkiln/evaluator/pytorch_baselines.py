"""Lists the PyTorch baselines that every kernel is timed against."""

from typing import Any

from kernelkiln.records import ShapeFacts

BASELINES: dict[str, dict[str, Any] | None] = {
    "eager": None,
    "compile": {},
    "tuned": {"coordinate_descent_tuning": True},
    # These are the options of the mode "max-autotune-no-cudagraphs".
    "max-autotune": {"coordinate_descent_tuning": True, "max_autotune": True},
}
"""Maps each baseline's name to its options for torch.compile, or to None if it is not compiled."""


def is_timed_at(baseline: str, facts: ShapeFacts) -> bool:
    """Autotuning chooses among the kernels for matmuls and convolutions, so a shape without those is spared it."""
    return baseline != "max-autotune" or facts.flops > 0


def whole_model_options(baseline: str) -> dict[str, Any] | None:
    """Adds CUDA graphs, since a whole model is timed by the wall clock. Inductor ignores that without a GPU."""
    return None if (options := BASELINES[baseline]) is None else options | {"triton.cudagraphs": True}
