"""Defines the types that every part shares. Runs store them as JSON, so a new field needs a default."""

# Every name imported here is exported.
# mypy: implicit-reexport
# ruff: noqa: F401
from kernelkiln.records.attempts import Attempt, BrokenTry, Example, Intent, Prompt, Reply
from kernelkiln.records.base import Positive, Record
from kernelkiln.records.cubins import Cubins
from kernelkiln.records.facts import (
    JUDGES_COPIES,
    OWN_WEIGHT,
    Alias,
    Argument,
    Case,
    DropoutDraw,
    Gradients,
    ShapeFacts,
    TaskFacts,
    TensorFacts,
    Tf32,
)
from kernelkiln.records.findings import LaunchFacts, Profile, Tuning
from kernelkiln.records.kernelbench import Problem, Score
from kernelkiln.records.kernels import CUDA_FILE, LAUNCHER_FILE, NATIVE_LANGUAGES, Kernel, Language, Seed
from kernelkiln.records.measurements import (
    JUDGE_VERSION,
    Baselines,
    Check,
    Environment,
    Gpu,
    Interval,
    ShapeBaselines,
    ShapeResult,
    SizeTiming,
    Timing,
    Work,
    weighted_geomean,
)
from kernelkiln.records.peak_memory import Preference, is_leaner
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
    BASELINE_NAME,
    MAX_DATA_BYTES,
    MAX_SHAPES,
    PYTORCH_BASELINE_NAMES,
    TASK_MODULE,
    AutocastType,
    DataFile,
    Domain,
    DType,
    FloatRange,
    Shape,
    Size,
    SizeRange,
    Task,
    Tolerance,
    Unscaled,
)
from kernelkiln.records.verdicts import FaultCode, Probe, Refused, Sanitized, SanitizerTool, Verdict, Weights
from kernelkiln.records.workloads import (
    CompileMode,
    ModelVerdict,
    PairedTimes,
    Phase,
    Region,
    RegionPattern,
    RegionUse,
    SwapVerdict,
    Workload,
    WorkloadProfile,
    WorkloadTimes,
)
