"""Defines GPUs and environments, the times measured in them, and those times' confidence intervals."""

import functools
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from kernelkiln.records.base import Positive, Record, Shared
from kernelkiln.records.facts import ShapeFacts
from kernelkiln.records.findings import LaunchFacts
from kernelkiln.records.tasks import Shape

# Raise this when a rule or the timing changes so that earlier verdicts cannot be ranked with new ones.
JUDGE_VERSION = 4

# The probability that the true median lies outside its interval, on each side.
TAIL = 0.025
# More samples do not remove what differs between two processes, such as where their memory lies.
# An interval is at least this share of the median plus this time, each way: see benchmarks/repeatability.py.
PROCESS_NOISE, PROCESS_NOISE_US = 0.006, 0.08
# Wall times within this share count as equal: each is a single mean, on a host that does other things too.
WALL_NOISE = 0.05
# About the least time that any kernel takes with a cold cache: see the small shapes in docs/results.md.
LAUNCH_US = 1.5


def weighted_geomean(pairs: Iterable[tuple[float, float]]) -> float:
    """Returns the geometric mean of (value, weight) pairs."""
    values, weights = zip(*pairs, strict=True)
    return math.exp(statistics.fmean(map(math.log, values), weights))


class Interval(NamedTuple):
    low: float
    high: float

    def beats(self, other: "Interval") -> bool:
        """Whether this interval lies wholly below the other. Intervals that overlap are a tie."""
        return self.high < other.low


def median_interval(samples_us: Sequence[float]) -> Interval:
    """Returns the 95% interval of the median, from order statistics, which assume no distribution."""
    ordered, outside = sorted(samples_us), _outside_each_end(len(samples_us))
    return Interval(ordered[outside], ordered[-1 - outside])


@functools.cache
def _outside_each_end(count: int) -> int:
    outside, ways = 0, 1
    while (ways := ways + math.comb(count, outside + 1)) / 2**count <= TAIL:
        outside += 1
    return outside


def reported_interval(samples_us: Sequence[float]) -> Interval:
    """Returns the median's interval, widened to at least the noise between processes."""
    found, median = median_interval(samples_us), statistics.median(samples_us)
    noise = min(PROCESS_NOISE * median + PROCESS_NOISE_US, median / 2)
    return Interval(min(found.low, median - noise), max(found.high, median + noise))


class Gpu(Record):
    name: str
    capability: tuple[int, int]
    sm_count: int
    max_threads_per_sm: int
    max_shared_bytes_per_block: int
    l2_bytes: int

    @staticmethod
    def generic_name(capability: tuple[int, int]) -> str:
        return f"sm_{capability[0]}{capability[1]} GPU"

    @property
    def is_generic(self) -> bool:
        """Whether only the compute capability is known, so that the count of SMs and the L2 size are assumed."""
        return self.name == self.generic_name(self.capability)


class Environment(Record):
    """The GPU, library versions and judge of a measurement. Times are compared only if all of these are equal."""

    gpu: Gpu
    torch: str
    triton: str | None
    nvrtc: str
    driver_cuda: str
    timer: Literal["cupti", "events"] = "cupti"
    judge: int = 1

    @property
    def has_older_judge(self) -> bool:
        return self.judge < JUDGE_VERSION

    def __str__(self) -> str:
        events = ", timed with CUDA events" if self.timer == "events" else ""
        return f"{self.gpu.name}, torch {self.torch}, NVRTC {self.nvrtc}{events}"


class Check(Record):
    """One finding of `doctor`. An absent component limits what this machine can do; a broken one fails `doctor`."""

    name: str
    state: Literal["ok", "absent", "broken"]
    found: str
    remedy: str = ""


class Timing(Record):
    samples_us: tuple[Positive, ...] = Field(min_length=2)
    wall_us: Positive
    own_share: float | None = None
    """The part of the GPU's work that the candidate's own kernels did, where the timer can tell."""
    peak_bytes: int | None = Field(default=None, ge=0)
    """The most GPU memory that a call holds beyond its inputs and weights, with its outputs and kept scratch space.

    At a backward shape it covers a forward call and the backward call after it, with what the first saved.
    """

    @property
    def interval_us(self) -> Interval:
        return reported_interval(self.samples_us)

    @property
    def median_us(self) -> float:
        return statistics.median(self.samples_us)

    @property
    def spread(self) -> float:
        """The interquartile range as a share of the median."""
        low, _, high = statistics.quantiles(self.samples_us, n=4, method="inclusive")
        return (high - low) / self.median_us


class SizeTiming(Record):
    """Times at one size of a kernel that ships, and of eager PyTorch, which an export can run in its place."""

    shape: Shape
    device_us: Positive
    eager_device_us: Positive
    wall_us: Positive
    """The time of each of many calls in a row: the host's or the GPU's, whichever is longer."""
    eager_wall_us: Positive
    replayed_wall_us: Positive | None = None
    """The wall time when the launches are replayed without the launcher's Python, if they can be."""

    @property
    def speedup(self) -> float:
        return self.eager_device_us / self.device_us

    @property
    def wall_speedup(self) -> float:
        return self.eager_wall_us / (self.replayed_wall_us or self.wall_us)


class Work(Record):
    """The bytes that a call must read and write, and the floating-point operations of its matmuls and convolutions."""

    bytes_moved: int
    flops: int

    @staticmethod
    def dense(facts: ShapeFacts) -> "Work":
        """Returns the work of a call that needs every element of its tensors."""
        return Work(bytes_moved=facts.bytes_moved, flops=facts.flops)


class ShapeBaselines(Record):
    timings: dict[str, Timing]
    floor_us: float
    """The longer of the times that the task's bytes and its operations take at the measured rates."""
    work: Work | None = None
    """What the floor counts. Before version 4 of the judge, it counted every element."""

    @property
    def fastest(self) -> str:
        return min(self.timings, key=lambda name: self.timings[name].median_us)


class Baselines(Record):
    """PyTorch's times for one task in one environment, and the measured rates that give its floors."""

    environment: Environment
    copy_gb_per_s: float
    tflop_per_s: dict[str, float] = {}
    """The rate of a large matmul, in each precision in which the task has matmuls."""
    shapes: dict[str, ShapeBaselines]
    notes: tuple[str, ...] = ()

    def has_soft_floor(self, facts: ShapeFacts) -> bool:
        """Whether float32 matmuls set the floor. cuBLAS runs those without tensor cores, so a kernel may beat it."""
        rate = self.tflop_per_s.get("float32") if facts.precision == "float32" else None
        work = self.work_of(facts)
        return rate is not None and work.flops / rate / 1e3 > work.bytes_moved / self.copy_gb_per_s

    def work_of(self, facts: ShapeFacts) -> Work:
        """Returns the work that a shape's floor counts."""
        timed = self.shapes.get(facts.name)
        return (timed and timed.work) or Work.dense(facts)


class ShapeResult(Record):
    shape: str
    weight: float
    timing: Timing
    baselines_us: dict[str, float]
    floor_us: float
    fastest_baseline: Annotated[Timing | None, Shared] = None
    least_baseline_wall_us: float | None = None
    baselines_peak_bytes: dict[str, int] = {}
    less_work: bool = False
    """The kernel twice took well under the floor, so it skips work or has a cheaper algorithm than the reference."""
    launches: Annotated[tuple[LaunchFacts, ...], Shared] = ()
    """Launches are recorded for the native form only."""
    diagnosis: tuple[str, ...] = ()

    @property
    def is_at_limit(self) -> bool:
        """Whether the kernel ties with the floor plus one launch, and no baseline shows that there is more to gain."""
        return not self.less_work and self.speedup >= 1 and self.timing.interval_us.low <= self.floor_us + LAUNCH_US

    @property
    def share_of_limit(self) -> float:
        return self.floor_us / self.timing.median_us

    @property
    def loses_in_wall_time(self) -> bool:
        """Whether the kernel beats the baselines in device time, yet loses to them in wall time."""
        baseline, wall_us = self.fastest_baseline, self.least_baseline_wall_us
        wins = baseline is not None and self.timing.interval_us.beats(baseline.interval_us)
        return wins and wall_us is not None and self.timing.wall_us > (1 + WALL_NOISE) * wall_us

    @property
    def speedup(self) -> float:
        return min(self.baselines_us.values()) / self.timing.median_us
