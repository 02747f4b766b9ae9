"""Groups the equal regions of all a workload's graphs, and ranks the groups by the time that could be saved."""

import collections
import functools
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch.fx import Node

from kernelkiln.exporter.export_runtime.graph_nodes import NodeRole, is_library_call, short_name
from kernelkiln.exporter.export_runtime.graph_regions import GraphRegion, is_parameter
from kernelkiln.exporter.export_runtime.region_patterns import matched_sizes
from kernelkiln.records import Region, RegionPattern, RegionUse, Shape, Task
from kernelkiln.tasks.capture.checks import first_line
from kernelkiln.workloads.regions.costs import RegionCosts
from kernelkiln.workloads.regions.formulas import NoTask, pattern_of
from kernelkiln.workloads.regions.forward_source import common_path, input_names, unique_name
from kernelkiln.workloads.regions.recorder import GraphCalls, RegionCall, TracedGraph, result_tensors
from kernelkiln.workloads.regions.region_task import RegionTaskWriter

# Up to this many rows, as in decoding, a matmul is bound by memory and needs another kernel than a prompt's.
FEW_ROWS = 16
# Each shape is timed against several baselines. The ranges cover the rest.
MAX_TASK_SHAPES = 6
# Times are rounded to nanoseconds, so that a region at its floor saves exactly nothing.
TIME_DIGITS = 3
NAMED_OPERATORS = 3
CASTS = ("to", "float", "type_as", "contiguous", "clone", "getitem")


@dataclass
class _Occurrence:
    """The equal regions of one graph, in calls of about one size."""

    regions: list[GraphRegion]
    call: RegionCall

    @property
    def count(self) -> int:
        return len(self.regions) * self.call.calls.count

    @property
    def open_sizes(self) -> int:
        return len({str(size) for size in self.call.region.integers() if isinstance(size, torch.SymInt)})

    @property
    def has_few_rows(self) -> bool:
        results = result_tensors(self.call.calls, self.call.region.outputs)
        return not results or min(math.prod(tensor.shape[:-1]) for tensor in results) <= FEW_ROWS


@dataclass(eq=False)
class _RegionGroup:
    first: _Occurrence
    pattern: RegionPattern | None = None
    writer: RegionTaskWriter | None = None
    why_no_task: str | None = None
    members: list[tuple[_Occurrence, dict[str, int]]] = field(default_factory=list)

    def take(self, other: _Occurrence) -> bool:
        """Adds an occurrence with its sizes, if it belongs here."""
        if self.pattern:
            sizes = matched_sizes(self.pattern.sizes, self.pattern.formulas, other.call.integers)
        else:
            sizes = {} if other.call.integers == self.first.call.integers else None
        if sizes is None or other.has_few_rows != self.first.has_few_rows:
            return False
        self.members.append((other, sizes))
        return True


class RegionCatalogue:
    """`regions` are ranked, and `tasks` has those that can be one."""

    def __init__(
        self, model: torch.nn.Module, graphs: Sequence[GraphCalls], phases: Sequence[str], costs: RegionCosts
    ) -> None:
        self._phases, self._costs = list(phases), costs
        self._weights = {id(weight): path for path, weight in model.named_parameters()}
        by_fingerprint: dict[str, list[_RegionGroup]] = collections.defaultdict(list)
        distinct = functools.cache(_distinct_regions)
        occurrences = (own for calls in graphs for own in _occurrences(calls, distinct(calls.graph)))
        # A pattern with more open sizes also matches the graphs in which some of them are 1.
        for found in sorted(occurrences, key=lambda own: -own.open_sizes):
            groups = by_fingerprint[found.call.region.fingerprint]
            if not any(group.take(found) for group in groups):
                groups.append(self._new_group(found))
        unnamed = {group: self._region(group) for group in itertools.chain(*by_fingerprint.values())}
        names: dict[_RegionGroup, str] = {}
        for group in sorted(unnamed, key=lambda own: (-unnamed[own].saving_us, -unnamed[own].time_us)):
            names[group] = unique_name(unnamed[group].name, names.values(), ("apply", "remove", "explain"))
        nodes = {
            group: {n for own, _ in group.members for region in own.regions for n in region.body} for group in names
        }
        self.regions: list[Region] = []
        self.tasks: dict[str, Task] = {}
        for group, name in names.items():
            overlaps = (names[other] for other in names if other is not group and nodes[other] & nodes[group])
            self.regions.append(region := unnamed[group].model_copy(update={"name": name, "overlaps": (*overlaps,)}))
            if group.writer:
                self.tasks[name] = group.writer.task(name, _description(region), _shapes(group, region))

    def _new_group(self, found: _Occurrence) -> _RegionGroup:
        region, samples = found.call.region, found.call.calls.samples
        try:
            if region.why_not_replaceable:
                raise NoTask(region.why_not_replaceable)
            weights = {
                node: self._weights.get(id(samples[node]), "weight") for node in filter(is_parameter, region.inputs)
            }
            pattern = pattern_of(found.call, input_names(region, weights))
            if not (group := _RegionGroup(found, pattern, RegionTaskWriter(found.call, pattern))).take(found):
                raise NoTask("its sizes follow its inputs' shapes in no simple way")
        except Exception as error:  # one odd operator must not cost the whole profile
            why = str(error) if isinstance(error, NoTask) else f"it cannot be run alone ({first_line(error)})"
            group = _RegionGroup(found, why_no_task=why, members=[(found, {})])
        return group

    def _region(self, group: _RegionGroup) -> Region:
        first = group.first.call.region
        return Region(
            name=self._title(first),
            kind=first.kind,
            where=common_path(first.body),
            uses=tuple(self._use(found) for found, _ in group.members),
            pattern=group.pattern,
            why_no_task=group.why_no_task,
        )

    def _use(self, found: _Occurrence) -> RegionUse:
        calls, first = found.call.calls, found.call.region
        costs = [self._costs.of(region, calls) for region in found.regions]
        arguments = result_tensors(calls, [node for node in first.inputs if not is_parameter(node)])
        return RegionUse(
            phase=self._phases.index(calls.phase),
            shapes=tuple(tuple(tensor.shape) for tensor in arguments),
            calls=found.count,
            time_us=round(sum(cost.time_us for cost in costs) / len(costs), TIME_DIGITS),
            floor_us=round(costs[0].floor_us, TIME_DIGITS),
        )

    def _title(self, region: GraphRegion) -> str:
        if region.kind == "module":
            return re.sub(
                r"(?<=[A-Za-z0-9])(?=[A-Z][a-z]{2})|(?<=[a-z0-9])(?=[A-Z]{3})",
                "_",
                region.title or "graph",
            ).lower()
        operators = dict.fromkeys(short_name(node) for node in region.body if region.roles[node] is not NodeRole.VIEW)
        named = [name for name in operators if name not in CASTS] or list(operators)
        return "_".join(name.strip("_") for name in named[:NAMED_OPERATORS]).lower()


def _occurrences(calls: GraphCalls, regions: Sequence[GraphRegion]) -> Iterator[_Occurrence]:
    equal: dict[GraphRegion, list[GraphRegion]] = collections.defaultdict(list)
    for region in regions:
        equal[calls.graph.first_equal[region]].append(region)
    return (_Occurrence(same, RegionCall(first, calls)) for first, same in equal.items())


def _distinct_regions(graph: TracedGraph) -> list[GraphRegion]:
    """Leaves out a second name for the same nodes, and a module that holds several equal blocks."""
    by_nodes: dict[tuple[Node, ...], GraphRegion] = {}
    for region in graph.regions:
        by_nodes.setdefault(tuple(region.body), region)
    blocks = [own for own in by_nodes.values() if sum(map(is_library_call, own.body)) > 1]

    def holds_repeats(region: GraphRegion) -> bool:
        inner = [own.fingerprint for own in blocks if own is not region and set(own.body) <= set(region.body)]
        return len(set(inner)) < len(inner)

    return [region for region in by_nodes.values() if region not in blocks or not holds_repeats(region)]


def _shapes(group: _RegionGroup, region: Region) -> list[Shape]:
    calls, times = collections.Counter[tuple[tuple[str, int], ...]](), collections.defaultdict[object, float](float)
    for (_, sizes), use in zip(group.members, region.uses, strict=True):
        calls[tuple(sizes.items())] += use.calls
        times[tuple(sizes.items())] += use.calls * use.time_us
    kept = sorted(calls, key=lambda sizes: -times[sizes])[:MAX_TASK_SHAPES]
    return [Shape(name=f"shape_{place + 1}", sizes=dict(own), weight=calls[own]) for place, own in enumerate(kept)]


def _description(region: Region) -> str:
    return (
        f"A part of a model{f' ({region.where})' if region.where else ''}, which one run of that model calls "
        f"{region.calls} times. Each shape's weight is its number of calls."
    )
