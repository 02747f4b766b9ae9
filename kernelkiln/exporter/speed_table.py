"""Decides from a run's times what an export runs at each size: the winner, a specialist or PyTorch."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from kernelkiln.exporter.export_runtime import spec
from kernelkiln.exporter.selection import Selection
from kernelkiln.records import Case, Shape, SizeTiming
from kernelkiln.records.measurements import LAUNCH_US
from kernelkiln.runs import ranking

# PyTorch runs only if it wins by more than the noise of these short measurements. Wall times have the more.
DEVICE_MARGIN, DEVICE_MARGIN_US, WALL_MARGIN = 0.05, 0.3, 0.1
# benchmarks/host_time.py measures these ratios, here rounded up. The host's time for torch.autograd.Function, and for a
# copy, is in replayed calls of one kernel. The last is the device time of a copy of rows with gaps, over a dense one's.
AUTOGRAD_CALLS, COPY_CALLS, STRIDED_COPY_SLOWDOWN = 1.5, 1, 2
TIMES = {"eager": "wall time", "training": "wall time with autograd", "graph": "device time"}


class _Times(NamedTuple):
    """One kernel's times at one size, as its export will have them. A run of an older format has no wall times."""

    kernel: int
    device_us: float
    eager_device_us: float
    wall_us: float | None = None
    eager_wall_us: float | None = None


class SpeedTable:
    """The timed sizes of one run's kernels. `kernels` are those of the selection, by their indices in the export."""

    def __init__(self, selection: Selection, kernels: Mapping[int, spec.KernelSpec]) -> None:
        self._selection, self._task, self._kernels = selection, selection.task, kernels
        self._shapes: dict[str, Shape] = {}
        self._times: dict[str, dict[int, _Times]] = {}
        for shape, times in self._measured():
            self._shapes[shape.name] = shape
            self._times.setdefault(shape.name, {})[times.kernel] = times
        winner = selection.winner.attempt
        # The user asked for this kernel whatever its speed: by --prefer memory, or by --allow-slower.
        self._is_forced = winner.prefer == "memory" or bool(ranking.loss_to_pytorch(winner))

    def at_shape(self, case: Case, forward: int | None, backward: int | None) -> tuple[spec.TimedSize, ...]:
        """Gives a named shape's own entry, if it was timed."""
        if forward not in self._times.get(case.name, {}):
            return ()
        assert forward is not None
        return (self._entry(case.shape, {}, self._times[case.name][forward], backward),)

    def over_ranges(
        self, whole: spec.VerifiedCase, named: Sequence[spec.VerifiedCase], has_specialists: bool
    ) -> tuple[spec.TimedSize, ...]:
        """Gives an entry for each timed size that has this case's sizes outside the ranges."""
        # A named shape need not set a size that has its value from the task's file.
        solved = {case.name: whole.sizes_for(_dimensions(whole), _dimensions(case)) or {} for case in named}
        group, found = self._task.unranged_sizes(Shape(name="", sizes=dict(whole.sizes))), []
        for name, shape in self._shapes.items():
            known = {**solved.get(name, {}), **shape.sizes}
            sizes = {key: size for key in whole.ranges if type(size := known.get(key)) is int}
            if shape.backward or self._task.unranged_sizes(shape) != group or whole.forward not in self._times[name]:
                continue
            assert whole.forward is not None
            times = self._fastest(name, whole.forward) if has_specialists else self._times[name][whole.forward]
            if len(sizes) == len(whole.ranges):
                found.append((self._entry(shape, sizes, times, whole.backward), times))
        found.sort(key=lambda pair: pair[0].work)
        losing = {entry.name for (entry, own), (_, above) in itertools.pairwise(found) if _may_lose(entry, own, above)}
        return tuple(dataclasses.replace(entry, loses_above=entry.name in losing) for entry, _ in found)

    def _measured(self) -> Iterator[tuple[Shape, _Times]]:
        named = {shape.name: shape for shape in self._task.timed_shapes}
        for (index, kernel), selected in zip(self._kernels.items(), self._selection.kernels, strict=True):
            for result in selected.verdict.results:
                if result.shape in named and (eager_us := result.baselines_us.get("eager")):
                    yield named[result.shape], _Times(index, result.timing.median_us, eager_us)
            for timing in selected.verdict.size_timings:
                walls = _wall_us(timing, kernel), timing.eager_wall_us
                yield timing.shape, _Times(index, timing.device_us, timing.eager_device_us, *walls)

    def _fastest(self, name: str, winner: int) -> _Times:
        """A specialist must gain as the ranking requires, and must take every call that the winner would."""
        own, usual = self._times[name][winner], self._kernels[winner]
        gain_us = max(ranking.SHAPE_GAIN * own.device_us, ranking.SHAPE_GAIN_US)

        def is_better(other: _Times) -> bool:
            kernel = self._kernels[other.kernel]
            fits = kernel.alignment <= usual.alignment and kernel.capturable and kernel.follows_the_stream
            is_quick = (other.wall_us or 0) <= (1 + WALL_MARGIN) * (own.wall_us or 0)
            return fits and is_quick and other.device_us < own.device_us - gain_us and not self._is_forced

        return min(filter(is_better, self._times[name].values()), key=lambda times: times.device_us, default=own)

    def _entry(self, shape: Shape, sizes: dict[str, int], own: _Times, backward: int | None) -> spec.TimedSize:
        slower: dict[spec.CallMode, tuple[float, float]] = {}
        if own.device_us > (1 + DEVICE_MARGIN) * own.eager_device_us + DEVICE_MARGIN_US:
            slower["graph"] = own.eager_device_us, own.device_us
        if own.wall_us and own.eager_wall_us:
            wall_us, eager_us = self._with_host_work(own, AUTOGRAD_CALLS), own.eager_wall_us
            gradients = self._times.get(shape.for_backward.name, {}).get(-1 if backward is None else backward)
            if gradients and gradients.wall_us and gradients.eager_wall_us:
                wall_us, eager_us = wall_us + gradients.wall_us, eager_us + gradients.eager_wall_us
            walls: dict[spec.CallMode, tuple[float, float]]
            walls = {"eager": (own.eager_wall_us, own.wall_us), "training": (eager_us, wall_us)}
            slower |= {mode: pair for mode, pair in walls.items() if pair[1] > (1 + WALL_MARGIN) * pair[0]}
        reasons = {
            mode: f"{spec.PYTORCH_IS_FASTER} at {shape.name}, with {theirs:.1f} against {ours:.1f} µs of {TIMES[mode]}"
            for mode, (theirs, ours) in slower.items()
        }
        return spec.TimedSize(
            shape.name, sizes, own.kernel, {} if self._is_forced else reasons, self._copies(shape, own)
        )

    def _with_host_work(self, own: _Times, calls: float) -> float:
        """Gives the wall time of a call to which the host adds as much as for `calls` calls of one kernel."""
        everywhere = [times for found in self._times.values() for times in found.values()]
        host_us = min(times.wall_us for times in everywhere if times.kernel == own.kernel and times.wall_us)
        call_us = min(time_us for times in everywhere for time_us in (times.wall_us, times.eager_wall_us) if time_us)
        return max(own.wall_us or 0, host_us + calls * call_us)

    def _copies(self, shape: Shape, own: _Times) -> float:
        """Estimates the share of its inputs' bytes that a call can copy, and still be no slower than eager PyTorch."""
        facts, baselines = self._selection.facts, self._selection.task_run.baselines
        known = facts.shapes | {case.name: case.facts for case in facts.timed_sizes}
        if not baselines or shape.name not in known:
            return 0
        if own.eager_wall_us and self._with_host_work(own, COPY_CALLS) > own.eager_wall_us:
            return 0
        tensors = [given.tensor for given in known[shape.name].inputs if given.tensor]
        gain_us = max(own.eager_device_us, own.eager_wall_us or 0) - own.device_us - LAUNCH_US * len(tensors)
        copy_us = 2 * sum(tensor.size_bytes for tensor in tensors) / baselines.copy_gb_per_s / 1e3
        return round(min(max(gain_us / (STRIDED_COPY_SLOWDOWN * copy_us), 0), 1), 3) if copy_us else 0


def _may_lose(entry: spec.TimedSize, own: _Times, above: _Times) -> bool:
    """Whether a kernel that lost on the device may outlast eager PyTorch's host time before the next timed size."""
    if "graph" not in entry.slower or not (above.wall_us and own.eager_wall_us):
        return False
    return above.wall_us > (1 + WALL_MARGIN) * own.eager_wall_us


def _dimensions(case: spec.VerifiedCase) -> object:
    return [case.init, [value.shape if isinstance(value, spec.TensorSpec) else value for value in case.values]]


def _wall_us(timing: SizeTiming, kernel: spec.KernelSpec) -> float:
    is_replayed = kernel.recordable and kernel.capturable and not kernel.state_changes.in_calls
    return (is_replayed and timing.replayed_wall_us) or timing.wall_us
