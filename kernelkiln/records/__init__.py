"""Defines the types that every part shares. Runs store them as JSON, so a new field needs a default."""

# Every name imported here is exported.
# mypy: implicit-reexport
# ruff: noqa: F401
from kernelkiln.records.attempts import Attempt, BrokenTry, Example, Intent, Prompt, Reply
from kernelkiln.records.base import Positive, Record
from kernelkiln.records.cubins import Cubins
from kernelkiln.records.findings import LaunchFacts, Profile, Tuning
from kernelkiln.records.kernelbench import Problem, Score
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
    weighted_geomean,
)
from kernelkiln.records.settings import (
    DEFAULT_TIMEOUT,
    RECORDED_MODEL,
    Api,
    Budget,
    Destination,
    Model,
    Policy,
    Prices,
    Settings,
)
from kernelkiln.records.tasks import (
    CUDA_FILE,
    JUDGES_COPIES,
    LAUNCHER_FILE,
    MAX_SHAPES,
    NATIVE_LANGUAGES,
    OWN_WEIGHT,
    TASK_MODULE,
    Argument,
    Case,
    Domain,
    DType,
    Gradients,
    Kernel,
    Language,
    Seed,
    Shape,
    ShapeFacts,
    Size,
    SizeRange,
    Task,
    TaskFacts,
    TensorFacts,
    Tf32,
    Tolerance,
    Unscaled,
)
from kernelkiln.records.verdicts import FaultCode, Probe, Refused, Sanitized, SanitizerTool, Verdict, Weights
