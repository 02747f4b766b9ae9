"""Defines the verdict: what the judge found for one kernel."""

from collections.abc import Iterable
from typing import Annotated, Literal, Self, get_args

from pydantic import model_validator

from kernelkiln.records.base import Record, Shared
from kernelkiln.records.findings import Profile, Tuning
from kernelkiln.records.measurements import (
    JUDGE_VERSION,
    Environment,
    Interval,
    ShapeResult,
    SizeTiming,
    Timing,
    weighted_geomean,
)
from kernelkiln.records.peak_memory import highest_peak

Refused = Literal["compile_error", "incorrect", "rejected", "crashed", "timeout", "bad_task"]
Status = Literal["passed", "needs_gpu", Refused]
SanitizerTool = Literal["memcheck", "racecheck", "initcheck", "synccheck"]
FaultCode = Literal[
    "out_of_memory",
    "task_out_of_memory",
    "disk_full",
    "killed",
    "no_tile_compiler",
    "no_tile_driver",
    "incomplete_build",
    "in_range",
    SanitizerTool,
]
"""The cause of a refusal or a wait, for the causes that code acts on. Nothing is decided from the text of a reason."""

Weights = Literal["by_name", "by_value", "packed", "same_seed"]
"""How the task's weights reached the kernel's module, from the plainest way to the least tested."""


# The alignment that the widest common load needs, and the one that torch's allocator gives.
VECTOR_BYTES, ALLOCATOR_BYTES = 16, 512

OLDER_JUDGE = "older judge"


class Probe(Record):
    """What a kernel did with inputs that the task does not declare."""

    name: str
    outcome: Literal["right", "declined", "wrong", "crashed", "not_tried"]
    detail: str = ""
    layout: str | None = None
    """The input layout that was tried, as evaluator/correctness/layouts.py names it."""
    shape: str | None = None
    """The name of the undeclared shape that was tried."""


class Sanitized(Record):
    """Records that compute-sanitizer found no fault. The state is "incomplete" if some tool finished no shape."""

    state: Literal["passed", "incomplete", "unavailable"]
    detail: str


class Verdict(Record):
    """The outcome of judging one kernel: a pass with its times, a refusal with its reason, or "needs_gpu"."""

    status: Status
    reason: str
    code: FaultCode | None = None
    inherited_from: int | None = None
    """The attempt in which the fault was found, if this attempt is refused for sharing its code."""
    environment: Annotated[Environment | None, Shared] = None
    """The environment is None where no GPU took part."""
    results: tuple[ShapeResult, ...] = ()
    largest_error: float | None = None
    notes: tuple[str, ...] = ()
    precision: str | None = None
    weights: Weights = "by_name"
    renamed: Annotated[tuple[tuple[str, str], ...], Shared] = ()
    """Each weight that the kernel's module holds under another name, with that name."""
    lacks: Literal["forward", "backward"] | None = None
    """The pass of the task that the kernel leaves to PyTorch."""
    probes: Annotated[tuple[Probe, ...], Shared] = ()
    not_capturable: str | None = None
    """Why the kernel could not be captured in a CUDA graph, and so was not replayed."""
    rechecked_by: int | None = None
    """The version of a later judge whose checks the kernel has also passed. The times are still the earlier judge's."""
    shared_gpu: bool = False
    confirmed_in: int | None = None
    """The number of the interleaved measurement that these times come from."""
    sanitizer: Sanitized | None = None
    size_timings: tuple[SizeTiming, ...] = ()
    """These are measured for a run's winners and specialists, once they have been sanitized."""
    scale: float | None = None
    """The factor by which the task was shrunk, if it was."""
    emulated: bool = False
    """The kernel ran on the CPU. Whatever that showed, a GPU judges it again."""
    advice: tuple[str, ...] = ()
    """What emulation found that may be a fault, and may not."""
    built_for: tuple[int, int] | None = None
    """Where no GPU took part, the compute capability that the kernel was built for."""
    built_with: str | None = None
    """For a build that failed on a GPU's machine, the version of NVRTC."""
    tuning: Tuning | None = None
    profile: Profile | None = None

    @model_validator(mode="after")
    def _check_times(self) -> Self:
        if (self.status == "passed") != bool(self.results and self.environment):
            raise ValueError("a verdict holds times if, and only if, it passed on a GPU")
        return self

    @property
    def refused(self) -> bool:
        return self.status not in ("passed", "needs_gpu")

    @property
    def sanitizer_tool(self) -> str | None:
        """The tool of compute-sanitizer whose finding refused the kernel, directly or by inheritance."""
        return self.code if self.status == "rejected" and self.code in get_args(SanitizerTool) else None

    @property
    def is_sanitized(self) -> bool:
        return self.sanitizer is not None and self.sanitizer.state == "passed"

    @property
    def is_of_older_judge(self) -> bool:
        return self.environment is not None and self.environment.has_older_judge

    @property
    def is_provisional(self) -> bool:
        """Whether a GPU must judge the kernel again. A launcher can fail on fake CUDA tensors and work on real ones."""
        return self.environment is None and (self.emulated or self.status in ("needs_gpu", "crashed"))

    @property
    def time_us(self) -> float | None:
        """The device time, as a weighted geometric mean over the timed shapes."""
        return self._mean(result.timing.median_us for result in self.results)

    @property
    def speedup(self) -> float | None:
        """The weighted geometric mean of the speedups over each shape's fastest PyTorch baseline."""
        return self._mean(result.speedup for result in self.results)

    @property
    def share_of_limit(self) -> float | None:
        """The weighted geometric mean of floor over time, or None for a task that has no floor."""
        shares = [result.share_of_limit for result in self.results]
        return self._mean(shares) if all(shares) else None

    @property
    def interval_us(self) -> Interval | None:
        return self._mean_interval([result.timing for result in self.results])

    @property
    def against_pytorch(self) -> Literal["faster", "same", "slower"] | None:
        own = self.interval_us
        theirs = self._mean_interval([result.fastest_baseline for result in self.results if result.fastest_baseline])
        if not (own and theirs):
            return None
        return "faster" if own.beats(theirs) else "slower" if theirs.beats(own) else "same"

    @property
    def peak_bytes(self) -> int | None:
        """The peak memory of a call, at the timed shape where it is highest."""
        return highest_peak(result.timing.peak_bytes for result in self.results)

    @property
    def baseline_peak_bytes(self) -> int | None:
        """As `peak_bytes`, for whichever PyTorch baseline needs least at each shape."""
        return highest_peak(min(result.baselines_peak_bytes.values(), default=None) for result in self.results)

    @property
    def diagnoses(self) -> dict[str, list[str]]:
        """For each timed shape, what holds the kernel back."""
        counted = self.profile.findings if self.profile else {}
        found = {
            result.shape: [*result.diagnosis, *(f"Nsight Compute: {line}" for line in counted.get(result.shape, ()))]
            for result in self.results
        }
        return {shape: lines for shape, lines in found.items() if lines}

    @property
    def alignment_bytes(self) -> int:
        """The input alignment at which the kernel can be trusted."""
        failed = any(probe.layout == "barely_aligned" and probe.outcome != "right" for probe in self.probes)
        return ALLOCATOR_BYTES if failed else VECTOR_BYTES

    @property
    def follows_the_stream(self) -> bool:
        """Whether probes show that the kernel launches on the current stream. The native form is not probed for it."""
        outcomes = {probe.outcome for probe in self.probes if probe.layout == "other_stream"}
        return outcomes == {"right"} and self.not_capturable is None  # a launch on the default stream fails a capture

    @property
    def marks(self) -> list[str]:
        """The caveats that a reader should know before believing the speedup."""
        applies = {
            "ties PyTorch": self.against_pytorch == "same",
            "less work": any(result.less_work for result in self.results),
            "slower in wall time": any(result.loses_in_wall_time for result in self.results),
            f"no {self.lacks}": self.lacks is not None,
            "same-seed weights": self.weights == "same_seed",
            "wrong on undeclared inputs": any(
                probe.outcome in ("wrong", "crashed") and probe.layout != "other_stream" for probe in self.probes
            ),
            "timed with events": bool(self.results and self.environment and self.environment.timer == "events"),
            f"scaled to {self.scale or 1:g}": self.scale is not None,
            "emulated": self.emulated,
            "shared GPU": self.shared_gpu,
            "not sanitized": self.sanitizer is not None and not self.is_sanitized,
            "no CUDA graph": self.not_capturable is not None,
            OLDER_JUDGE: self.is_of_older_judge and self.rechecked_by != JUDGE_VERSION,
        }
        return [mark for mark, holds in applies.items() if holds]

    def _mean_interval(self, timings: list[Timing]) -> Interval | None:
        if not timings:
            return None
        weights = [result.weight for result in self.results]
        ends = zip(*(timing.interval_us for timing in timings), strict=True)
        return Interval(*(weighted_geomean(zip(end, weights, strict=True)) for end in ends))

    def _mean(self, values: Iterable[float]) -> float | None:
        weights = [result.weight for result in self.results]
        return weighted_geomean(zip(values, weights, strict=True)) if weights else None
