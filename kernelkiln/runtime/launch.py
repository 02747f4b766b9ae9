"""Describes a GPU, a launch with the limits that it must keep, and the backend that carries launches out."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from .errors import LaunchError
from .sources import Source
from .tensor_map import TensorMap

# From Hopper on, a chip's own instructions (wgmma, setmaxnreg) exist only in its "a" target.
FIRST_MAJOR_WITH_OWN_TARGET = 9
Dims = tuple[int, int, int]

# These limits are the same on every GPU that CUDA 13 supports.
MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_BLOCK = (1024, 1024, 64)
MAX_THREADS_PER_BLOCK = 1024
# Clusters and TMA came with Hopper. Sizes above the portable one need a function attribute.
FIRST_MAJOR_WITH_CLUSTERS = 9
PORTABLE_CLUSTER_BLOCKS = 8
MAX_CLUSTER_BLOCKS = 16


@dataclass(frozen=True)
class DeviceFacts:
    name: str
    capability: tuple[int, int]
    sm_count: int
    max_threads_per_sm: int
    max_shared_bytes_per_block: int
    l2_bytes: int

    @property
    def arch(self) -> str:
        major, minor = self.capability
        return f"sm_{major}{minor}" + ("a" if major >= FIRST_MAJOR_WITH_OWN_TARGET else "")


@dataclass(slots=True)
class Launch:
    source: Source
    kernel: str
    arguments: Sequence[object]
    grid: Dims
    block: Dims
    shared_bytes: int
    cluster: Dims | None
    cooperative: bool
    dependent: bool = False
    """Whether it may start before the kernel ahead of it has ended (programmatic dependent launch)."""

    def check_limits(self, facts: DeviceFacts) -> None:
        if problem := self._problem(facts):
            raise LaunchError(f"Cannot launch {self.kernel}: {problem}.")

    def _problem(self, facts: DeviceFacts) -> str | None:
        if min(self.grid) < 0 or any(map(operator.gt, self.grid, MAX_GRID)):
            return f"grid={self.grid} is outside the limits, {MAX_GRID}"
        options = self.shared_bytes, self.cluster, self.cooperative, self.dependent
        if self.source.is_tile and (self.block != (1, 1, 1) or any(options)):
            return "a Tile kernel takes only grid=, since its compiler chooses threads, shared memory and clusters"
        if min(self.block) < 1 or any(map(operator.gt, self.block, MAX_BLOCK)):
            return f"block={self.block} is outside the limits, (1, 1, 1) to {MAX_BLOCK}"
        if math.prod(self.block) > MAX_THREADS_PER_BLOCK:
            return f"block={self.block} has more than {MAX_THREADS_PER_BLOCK} threads"
        if not 0 <= self.shared_bytes <= facts.max_shared_bytes_per_block:
            return f"shared={self.shared_bytes} is outside 0 to {facts.max_shared_bytes_per_block} bytes"
        is_before_hopper = facts.capability[0] < FIRST_MAJOR_WITH_CLUSTERS
        if is_before_hopper and any(isinstance(argument, TensorMap) for argument in self.arguments):
            return f"{facts.name} has no TMA, so it takes no TensorMap"
        if self.cluster is None:
            return None
        if is_before_hopper:
            return f"{facts.name} has no clusters"
        if min(self.cluster) < 1 or math.prod(self.cluster) > MAX_CLUSTER_BLOCKS:
            return f"cluster={self.cluster} must hold from 1 to {MAX_CLUSTER_BLOCKS} blocks"
        if any(map(operator.mod, self.grid, self.cluster)):
            return f"grid={self.grid} is no multiple of cluster={self.cluster}"
        return None


class Backend(Protocol):
    def device_facts(self) -> DeviceFacts: ...

    def launch(self, launch: Launch) -> None: ...

    def blocks_per_sm(self, source: Source, kernel: str, threads: int, shared_bytes: int) -> int: ...

    def workspace(self, source: Source, count: int) -> torch.Tensor: ...


def to_dims(name: str, value: int | Sequence[int]) -> Dims:
    if type(value) is int:
        return (value, 1, 1)
    try:
        sizes = [operator.index(size) for size in (value if isinstance(value, Sequence) else [value])]
    except TypeError:
        sizes = []
    if not 1 <= len(sizes) <= 3:
        raise LaunchError(f"{name}={value!r} must be an integer, or a tuple of up to three.")
    x, y, z, *_ = *sizes, 1, 1
    return (x, y, z)
