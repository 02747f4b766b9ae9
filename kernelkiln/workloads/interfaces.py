"""Declares the workers that run a whole model. The caller imports this file, and so not torch."""

from pathlib import Path
from typing import Annotated, Protocol

from pydantic import Field

from kernelkiln.evaluator.confinement.allowlist import TaskModules
from kernelkiln.records import Environment, Record, Task, WorkloadProfile
from kernelkiln.records.workloads import MAX_CALLS

_Count = Annotated[int, Field(ge=0, le=MAX_CALLS)]


class Profiled(Record):
    profile: WorkloadProfile
    tasks: dict[str, Task]


class ModelDevice(Record):
    name: str
    environment: Environment | None


class FoundPhases(Record):
    entry_points: tuple[str, ...]
    is_timed: bool
    """False without a GPU, where times are estimated."""
    copies: int
    """How many compiled copies of the model may exist at once."""


class PhaseTimes(Record):
    wall_us: float
    idle_us: float


class BusyTimes(Record):
    """The time in which the GPU works, in one compiled run."""

    total_us: float
    outside_us: float
    phases: dict[str, PhaseTimes]
    """By `phase_key`."""


class WholeTimes(Record):
    eager_us: float
    compiled_us: float
    busy: BusyTimes


class RecordedPhases(Record):
    keys: tuple[str, ...]
    """The `phase_key` of every phase."""
    notes: tuple[str, ...]
    copies: int
    """How many compiled copies of the model may exist at once."""


class SwapCounts(Record):
    by_phase: dict[str, dict[str, _Count]]
    """By `phase_key`, the replacements in the first call of that kind."""
    total: dict[str, _Count]
    """The replacements in one whole run."""
    why_no_kernel: dict[str, str]
    """The reason for each operation that was called, and never ran its kernel."""


class OwnCodeApi(Protocol):
    """Implemented, and documented, by `own_code_worker.OwnCodeWorker`."""

    def open(self, hardware: str, variables: dict[str, str], folder: Path) -> ModelDevice: ...
    def take_snapshot(self, file: Path, source: str, snapshot: Path) -> TaskModules: ...
    def find_phases(self, snapshot: Path) -> FoundPhases: ...
    def trace_regions(self, snapshot: Path) -> None: ...
    def time_regions(self) -> None: ...
    def profile(self, name: str, digest: str, whole: WholeTimes | None) -> Profiled: ...
    def warm_up(self, snapshot: Path, compiled: list[str]) -> None: ...
    def wall_us(self) -> float: ...
    def busy_times(self) -> BusyTimes: ...
    def record_calls(self, snapshot: Path, calls: Path) -> RecordedPhases: ...
    def allow_errors_of(self, results: Path) -> None: ...
    def why_inaccurate(self, results: Path) -> str | None: ...


class VariantApi(Protocol):
    """Implemented, and documented, by `judging.variant_worker.VariantWorker`."""

    def use_compile_cache(self, folder: Path, is_writable: bool) -> None: ...
    def load(self, snapshot: Path, device: str, entry_points: list[str], mode: str) -> None: ...
    def swap_in(self, package: Path, operations: list[str]) -> None: ...
    def replay(self, calls: Path, results: Path) -> None: ...
    def warm_up(self) -> SwapCounts: ...
    def run(self) -> None: ...
    def run_uncompiled(self) -> None: ...


def new_own_code_worker() -> OwnCodeApi:
    from kernelkiln.workloads.own_code_worker import OwnCodeWorker

    return OwnCodeWorker()


def new_variant_worker() -> VariantApi:
    from kernelkiln.workloads.judging.variant_worker import VariantWorker

    return VariantWorker()
