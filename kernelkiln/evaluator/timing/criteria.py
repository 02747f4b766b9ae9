"""Decides from timing samples whether there are enough, whether to believe them, and whether a rule was broken."""

import statistics
from collections.abc import Collection, Sequence
from typing import NamedTuple

from kernelkiln.evaluator.correctness.rules import check_kernel_launched
from kernelkiln.evaluator.faults import Fault
from kernelkiln.numerics.trace import Sample
from kernelkiln.records import TensorFacts
from kernelkiln.records.measurements import Timing, median_interval

# The median's interval is tight at this width. The GPU's clock steps by 32 ns, so short kernels get two steps.
TIGHT_WIDTH, TIGHT_WIDTH_US = 0.01, 0.065
# The profiler may drop a record or two; more than that means that something tampered with the trace.
MIN_SHARE_SEEN = 0.8
# Pure reads, and writes that end in L2, go a little under the floor, but not this far.
WELL_UNDER_FLOOR = 0.6
# Calls run back to back also pay for the gaps between launches, and for writing back each other's results.
CLOCK_FACTOR = 1.6
GAP_US = 5
# With less than this share of the time spent waiting, the host was the bottleneck, and says nothing of the GPU.
MIN_WAITING_SHARE = 0.25


class WallTime(NamedTuple):
    """The time of back-to-back calls by the caller's clock, which the kernel's process cannot tamper with."""

    call_us: float
    waiting_share: float
    calls: int = 1

    def without_delay(self, delay_us: float) -> "WallTime":
        """Returns the time as it would have been, had the host not delayed the wait for the GPU by `delay_us`."""
        total_us = self.call_us * self.calls
        removed_us = min(delay_us, self.waiting_share * total_us)
        left_us = total_us - removed_us
        return WallTime(left_us / self.calls, (self.waiting_share * total_us - removed_us) / (left_us or 1), self.calls)


def is_tight(samples: Sequence[Sample]) -> bool:
    times = [sample.time_us for sample in samples]
    low, high = median_interval(times)
    return high - low <= max(TIGHT_WIDTH * statistics.median(times), TIGHT_WIDTH_US)


def is_well_under(time_us: float, floor_us: float) -> bool:
    return time_us < WELL_UNDER_FLOOR * floor_us


def restoring_us(tensors: Collection[TensorFacts], copy_gb_per_s: float) -> float:
    """Returns the most that putting these tensors back after each call adds to the wall time."""
    return sum(CLOCK_FACTOR * 2 * tensor.size_bytes / copy_gb_per_s / 1e3 + GAP_US for tensor in tensors)


def agrees_with_wall(samples: Sequence[Sample], wall: WallTime, restore_us: float = 0) -> bool:
    """Whether the device times that a worker reported account for the wall time that the caller saw."""
    claimed = statistics.median(CLOCK_FACTOR * sample.time_us + GAP_US * sample.activities for sample in samples)
    return wall.waiting_share < MIN_WAITING_SHARE or wall.call_us <= claimed + restore_us


def baseline_to_beat(stored: Timing, fresh: Timing) -> Timing:
    """Takes the clearly faster timing. torch.compile's tuning varies, and an unlucky run is no kernel's gain."""
    is_faster = stored.interval_us.beats(fresh.interval_us)
    return stored if is_faster else fresh.model_copy(update={"peak_bytes": stored.peak_bytes})


def own_share(samples: Sequence[Sample]) -> float | None:
    shares = [sample.own_share for sample in samples if sample.own_share is not None]
    return statistics.median(shares) if shares else None


def check_calls_were_traced(samples: Sequence[Sample], calls: int) -> None:
    if not MIN_SHARE_SEEN * calls <= len(samples) <= calls:
        raise Fault("rejected", f"The profiler saw GPU work in {len(samples)} of {calls} calls.")


def check_own_kernels_ran(samples: Sequence[Sample], backward: bool = False) -> None:
    check_kernel_launched(own_share(samples) != 0, backward)


def check_streams_joined(samples: Sequence[Sample]) -> None:
    if sum(not sample.joined for sample in samples) > len(samples) / 2:
        raise Fault(
            "rejected",
            "It left work running on another stream that the caller's stream does not wait for, "
            "so the caller would read an unfinished result.",
        )
