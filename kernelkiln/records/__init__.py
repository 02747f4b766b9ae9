"""The types that every part shares. They are stored in runs as JSON, so a new field needs a default."""

from kernelkiln.records.attempts import (
    DEFAULT_TIMEOUT,
    MAX_TIMEOUT,
    RECORDED_MODEL,
    Attempt,
    Intent,
    Prompt,
    Reply,
    Settings,
)
from kernelkiln.records.base import Positive, Record
from kernelkiln.records.measurements import (
    JUDGE_VERSION,
    Baselines,
    Check,
    Environment,
    Gpu,
    Interval,
    ShapeBaselines,
    ShapeResult,
    Timing,
)
from kernelkiln.records.tasks import (
    CUDA_FILE,
    LAUNCHER_FILE,
    Argument,
    Case,
    Domain,
    Kernel,
    Seed,
    Shape,
    ShapeFacts,
    SizeRange,
    Task,
    TaskFacts,
    TensorFacts,
    Tolerance,
)
from kernelkiln.records.verdicts import Probe, Refused, Sanitized, Status, Verdict, Weights

__all__ = [
    "CUDA_FILE", "DEFAULT_TIMEOUT", "JUDGE_VERSION", "LAUNCHER_FILE", "MAX_TIMEOUT", "RECORDED_MODEL", "Argument",
    "Attempt", "Baselines", "Case", "Check", "Domain", "Environment", "Gpu", "Intent", "Interval", "Kernel",
    "Positive", "Probe", "Prompt", "Record", "Refused", "Reply", "Sanitized", "Seed", "Settings", "Shape",
    "ShapeBaselines", "ShapeFacts", "ShapeResult", "SizeRange", "Status", "Task", "TaskFacts", "TensorFacts",
    "Timing", "Tolerance", "Verdict", "Weights",
]  # fmt: skip
