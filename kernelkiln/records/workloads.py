"""Defines what `profile` finds in a whole model, and what `optimize` decides about swapping kernels into it."""

import statistics
from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from kernelkiln.records.base import Record
from kernelkiln.records.measurements import Environment, Interval, median_interval

# No workload comes near these bounds. They keep the sums and ratios of a foreign run's figures finite.
MIN_WALL_US, MAX_TIME_US, MAX_CALLS = 1e-9, 1e18, 10**15

_Time = Annotated[float, Field(ge=0, le=MAX_TIME_US)]
_WallTime = Annotated[float, Field(ge=MIN_WALL_US, le=MAX_TIME_US)]
_Calls = Annotated[int, Field(ge=0, le=MAX_CALLS)]
CompileMode = Literal["eager", "compile", "tuned", "max-autotune"]


class RegionPattern(Record):
    """What a region of a Dynamo graph must be for a task to compute it. `export_runtime/region_patterns.py` matches."""

    fingerprint: str
    """A hash of the region's operators and arguments, with its integers left out."""
    formulas: tuple[str, ...]
    """Each of those integers, as arithmetic on the task's sizes."""
    sizes: dict[str, int]
    """For each of the task's sizes, the index of an integer that is equal to it."""
    inputs: tuple[str, ...]
    """The task's name for each tensor that the region takes, whether an argument or a parameter."""


class RegionUse(Record):
    """A region's calls in one phase, at about the same sizes. The times are of one call, with any backward pass."""

    phase: int
    shapes: tuple[tuple[int, ...], ...]
    """The shapes of the inputs that are no parameters, in the first of these calls."""
    calls: _Calls
    time_us: _Time
    floor_us: _Time

    @property
    def saving_us(self) -> float:
        """The most that a kernel could save in one call."""
        return max(0.0, self.time_us - self.floor_us)


class Region(Record):
    """A part of the model's graph. Equal parts, such as its layers, are one region. Regions can overlap."""

    name: str
    kind: Literal["module", "span", "library"]
    """A module's call, the operators between two library calls, or one matmul, convolution or attention call."""
    where: str
    """The path of the module in which it first occurs. It is empty for the model itself."""
    uses: tuple[RegionUse, ...]
    overlaps: tuple[str, ...] = ()
    pattern: RegionPattern | None = None
    why_no_task: str | None = None
    """Why no kernel can be asked for, if the region has no pattern."""

    @property
    def calls(self) -> int:
        return sum(use.calls for use in self.uses)

    @property
    def time_us(self) -> float:
        return sum(use.calls * use.time_us for use in self.uses)

    @property
    def floor_us(self) -> float:
        return sum(use.calls * use.floor_us for use in self.uses)

    @property
    def saving_us(self) -> float:
        """The most that a kernel could save in one run of the compiled model."""
        return sum(use.calls * use.saving_us for use in self.uses)


class Phase(Record):
    """The calls of the model that have about the same shapes, such as the decoding steps. Times are their sums.

    A backward pass counts with its call.
    """

    name: str
    calls: _Calls
    regions_us: _Time
    """The device time of the library calls and the spans between them."""
    wall_us: _Time | None = None
    idle_us: _Time | None = None
    """The part of `wall_us` in which the GPU did nothing. Both are measured, or None."""


class WorkloadTimes(Record):
    """The measured wall times of one `run(model)`."""

    eager_us: _Time
    compiled_us: _Time
    idle_us: _Time
    """The part of `compiled_us` in which the GPU did nothing."""
    outside_us: _Time | None = None
    """The part in which it worked outside the model's calls and their backward passes. Format 11 lacks it."""


class WorkloadProfile(Record):
    """Where a workload's time goes. It holds none of the model's weights or data."""

    name: str
    digest: str
    """A hash of the workload's file, or of a live model's classes and the shapes of its weights."""
    gpu: str
    times: WorkloadTimes | None = None
    """None without a GPU. Every other time is then an estimate for `gpu`."""
    entry_points: tuple[str, ...]
    """The paths of the modules that the workload calls directly. The model's own is empty."""
    phases: tuple[Phase, ...]
    regions: tuple[Region, ...]
    """By the time that could be saved, greatest first."""
    searched: tuple[str, ...] = ()
    """The regions that are tasks of the run."""
    notes: tuple[str, ...] = ()
    """Graph breaks, and regions that could not be timed."""

    @model_validator(mode="after")
    def _check_references(self) -> Self:
        names = {region.name for region in self.regions}
        if len(names) < len(self.regions):
            raise ValueError("two regions have the same name")
        if not names.issuperset(self.searched):
            raise ValueError("a searched region is not among the regions")
        if any(not 0 <= use.phase < len(self.phases) for region in self.regions for use in region.uses):
            raise ValueError("a region is used in a phase that does not exist")
        return self

    @property
    def is_estimated(self) -> bool:
        return self.times is None

    @property
    def regions_us(self) -> float:
        return sum(phase.regions_us for phase in self.phases)

    def region(self, name: str) -> Region:
        return next(region for region in self.regions if region.name == name)

    def attempts_for(self, task: str, attempts: int) -> int:
        """Shares out `attempts` for each searched region by what each could save. Every one gets at least one."""
        total = sum(self.region(name).saving_us for name in self.searched)
        if task not in self.searched or not total or not attempts:
            return attempts
        return max(1, round(attempts * len(self.searched) * self.region(task).saving_us / total))


class PairedTimes(Record):
    """The wall times of `run(model)` for two variants of a model, one of each from every round."""

    before_us: tuple[_WallTime, ...] = Field(min_length=2)
    after_us: tuple[_WallTime, ...] = Field(min_length=2)

    @model_validator(mode="after")
    def _check_rounds(self) -> Self:
        if len(self.before_us) != len(self.after_us):
            raise ValueError("each round needs a time of both variants")
        return self

    @property
    def _ratios(self) -> list[float]:
        return [before / after for before, after in zip(self.before_us, self.after_us, strict=True)]

    @property
    def speedup(self) -> float:
        return statistics.median(self._ratios)

    @property
    def interval(self) -> Interval:
        """The 95% interval of the speedup."""
        return median_interval(self._ratios)


class SwapVerdict(Record):
    """Whether one region's winner stays in the model."""

    region: str
    attempt: int | None
    kept: bool
    reason: str
    replacements: _Calls = 0
    """The calls of the region that it took over in one `run(model)`."""
    kernel_us: _Time | None = None
    """The kernel's device time for all the region's calls, from its own verdict."""
    times: PairedTimes | None = None
    """The whole workload without this swap and with it, if it came to be timed."""


class ModelVerdict(Record):
    """The judgement of the whole model, which holds while each task has the winner that `swaps` names."""

    environment: Environment
    baselines_us: dict[CompileMode, _WallTime]
    """Empty if no region had a winner to try, so that nothing was timed."""
    baseline: CompileMode
    """The fastest way to run the model with PyTorch alone."""
    swaps: tuple[SwapVerdict, ...]
    """In the order in which they were tried. Where kept swaps overlap, the later one is applied."""
    times: PairedTimes | None = None
    """The baseline against the model with all kept swaps. None if none was kept."""
    replacements: dict[str, dict[str, _Calls]] = {}
    """For each kind of call of the model, how often each kept swap ran in the first such call."""
    notes: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _check_baseline(self) -> Self:
        if self.baselines_us and self.baseline not in self.baselines_us:
            raise ValueError("the baseline has no time")
        return self

    @property
    def kept(self) -> list[SwapVerdict]:
        return [swap for swap in self.swaps if swap.kept]


class Workload(Record):
    """The part of a run that `optimize` adds."""

    profile: WorkloadProfile
    verdict: ModelVerdict | None = None

    @model_validator(mode="after")
    def _check_swaps(self) -> Self:
        names = {region.name for region in self.profile.regions}
        if self.verdict and not names.issuperset(swap.region for swap in self.verdict.swaps):
            raise ValueError("a swap's region is not in the profile")
        return self

    def standing_verdict(self, environment: Environment | None, winners: Mapping[str, int]) -> ModelVerdict | None:
        """Gives the verdict, unless the run has since moved to another GPU or a region has another winner."""
        verdict = self.verdict
        is_current = verdict and all(winners.get(swap.region) == swap.attempt for swap in verdict.swaps)
        return verdict if verdict and is_current and verdict.environment == environment else None
