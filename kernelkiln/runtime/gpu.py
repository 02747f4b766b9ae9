"""Loads and launches kernels on a GPU, through the CUDA driver."""

import ctypes
import functools
import itertools
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from .arguments import Packer, convert
from .compiler import compile_kernel
from .driver import check
from .errors import DriverError, LaunchError, TileDriverError
from .launch import FIRST_MAJOR_WITH_CLUSTERS, PORTABLE_CLUSTER_BLOCKS, DeviceFacts, Launch
from .signature import Parameter
from .sources import Source
from .torch_compat import current_raw_stream
from .workspaces import workspace

# A grid follows the batch size, so a server meets thousands of distinct launches.
MAX_READY_LAUNCHES = 2**14
UNKNOWN_TO_THE_DRIVER = ("INVALID_IMAGE", "NO_BINARY_FOR_GPU", "NOT_SUPPORTED", "CALL_REQUIRES_NEWER_DRIVER")
LAUNCH_ADVICE = {
    "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES": "the block needs more registers than one SM has",
    "CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE": "the grid must fit on the GPU at once; see blocks_per_sm",
    "CUDA_ERROR_INVALID_VALUE": "check __launch_bounds__, and static plus dynamic shared memory",
}


@dataclass(frozen=True)
class _LoadedFunction:
    function: Any
    parameters: tuple[Parameter, ...]
    packer: Packer


class _LaunchBuffers:
    """The memory that the driver reads during one launch."""

    def __init__(self, launch: Launch, loaded: _LoadedFunction) -> None:
        self.config, self.stream, self.thread = _config(launch, loaded.function), 0, 0
        self.content = ctypes.create_string_buffer(sum(loaded.packer.sizes) + 1)
        starts = itertools.accumulate(loaded.packer.sizes, initial=ctypes.addressof(self.content))
        self.pointers = (ctypes.c_void_p * (len(loaded.parameters) + 1))(*starts)
        addresses = (self.config.getPtr(), int(loaded.function), ctypes.addressof(self.pointers))
        self.call = (*map(ctypes.c_void_p.from_param, addresses), None)
        """The arguments of cuLaunchKernelEx, converted once."""


class ReadyLaunch:
    """A launch on one device, with everything prepared that does not depend on its arguments."""

    def __init__(self, launch: Launch, device: int) -> None:
        launch.check_limits(_facts(device))
        # Before Hopper a kernel's wait does nothing, so it must start in order.
        is_dependent = launch.dependent and _facts(device).capability[0] >= FIRST_MAJOR_WITH_CLUSTERS
        self._launch, self._device = replace(launch, arguments=(), dependent=is_dependent), device
        self._loaded = _load(launch.source, launch.kernel, device)
        self._pack, self._is_empty = self._loaded.packer.pack, 0 in launch.grid
        self._context = ctypes.c_void_p(int(_primary_context(device)))
        self._make_current, self._submit = _library().cuCtxSetCurrent, _library().cuLaunchKernelEx
        self._current_stream = current_raw_stream
        # Other threads run during the driver's call, so each launch takes a slot for itself.
        self._idle: list[_LaunchBuffers] = []

    def __call__(self, arguments: Sequence[object]) -> None:
        self.submit(self.packed(arguments))

    def packed(self, arguments: Sequence[object]) -> bytes:
        """Checks the arguments against the kernel's parameters, and gives their bytes with no padding between them."""
        return self._pack(arguments, self._device) or self._convert(arguments)

    def submit(self, parameters: bytes) -> None:
        """Launches on the device's current stream."""
        if self._is_empty:
            return
        try:
            buffers = self._idle.pop()
        except IndexError:
            buffers = _LaunchBuffers(self._launch, self._loaded)
        buffers.content.raw = parameters
        if (stream := self._current_stream(self._device)) != buffers.stream:
            buffers.config.hStream, buffers.stream = _driver().CUstream(stream), stream
        # The context needs setting only on a new thread, or if another library changed it, which fails the launch.
        if (thread := threading.get_ident()) != buffers.thread or self._submit(*buffers.call):
            self._make_current(self._context)
            buffers.thread = thread
            if status := self._submit(*buffers.call):
                raise self._failure(_driver().CUresult(status).name)
        self._idle.append(buffers)

    def _convert(self, arguments: Sequence[object]) -> bytes:
        kernel, device = self._launch.kernel, self._device
        converted = convert(kernel, self._loaded.parameters, arguments)
        for value in arguments:
            if isinstance(value, torch.Tensor) and value.get_device() != device:
                raise LaunchError(f"{kernel} got a tensor on {value.device}, but cuda:{device} is current.")
        _make_current(device)
        return b"".join(part if isinstance(part, bytes) else part.encode() for part in converted)

    def _failure(self, error: str) -> LaunchError:
        launch, advice = self._launch, LAUNCH_ADVICE.get(error)
        return LaunchError(
            f"Launching {launch.kernel} with grid={launch.grid}, block={launch.block} and "
            f"shared={launch.shared_bytes} failed: {error}" + (f" ({advice})." if advice else ".")
        )


class GpuBackend:
    def device_facts(self) -> DeviceFacts:
        return _facts(torch.cuda.current_device())

    def launch(self, launch: Launch) -> None:
        ready_launch(launch)(launch.arguments)

    def blocks_per_sm(self, source: Source, kernel: str, threads: int, shared_bytes: int) -> int:
        device = torch.cuda.current_device()
        function = _load(source, kernel, device).function
        _make_current(device)
        return int(check(_driver().cuOccupancyMaxActiveBlocksPerMultiprocessor(function, threads, shared_bytes)))

    def workspace(self, source: Source, count: int) -> torch.Tensor:
        return workspace(source, count)

    def resources(self, source: Source, kernel: str) -> tuple[int, int, int]:
        """Gives a thread's registers and bytes of local memory, and a block's bytes of static shared memory."""
        driver, function = _driver(), _load(source, kernel, torch.cuda.current_device()).function
        names = ("NUM_REGS", "LOCAL_SIZE_BYTES", "SHARED_SIZE_BYTES")
        attributes = (getattr(driver.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}") for name in names)
        registers, local, shared = (int(check(driver.cuFuncGetAttribute(found, function))) for found in attributes)
        return registers, local, shared


@functools.cache
def _driver() -> Any:
    from cuda.bindings import driver

    return driver


@functools.cache
def _library() -> ctypes.CDLL:
    """Opens the driver for the two calls in each launch, where the bindings' conversions would take microseconds."""
    return ctypes.CDLL("libcuda.so.1")


def ready_launch(launch: Launch) -> ReadyLaunch:
    """Gives the same object for every launch on the current device that differs only in its arguments."""
    config = (launch.grid, launch.block, launch.shared_bytes, launch.cluster, launch.cooperative, launch.dependent)
    return _ready(torch.cuda.current_device(), launch.source, launch.kernel, config)


@functools.lru_cache(MAX_READY_LAUNCHES)
def _ready(device: int, source: Source, kernel: str, config: tuple[Any, ...]) -> ReadyLaunch:
    return ReadyLaunch(Launch(source, kernel, (), *config), device)


@functools.cache
def _facts(device: int) -> DeviceFacts:
    found: Any = torch.cuda.get_device_properties(device)
    return DeviceFacts(
        name=found.name,
        capability=(found.major, found.minor),
        sm_count=found.multi_processor_count,
        max_threads_per_sm=found.max_threads_per_multi_processor,
        max_shared_bytes_per_block=found.shared_memory_per_block_optin,
        l2_bytes=found.L2_cache_size,
    )


@functools.cache
def _primary_context(device: int) -> Any:
    return check(_driver().cuDevicePrimaryCtxRetain(check(_driver().cuDeviceGet(device))))


def _make_current(device: int) -> None:
    # torch binds its context to a thread lazily, so a thread that has only allocated may have none.
    check(_driver().cuCtxSetCurrent(_primary_context(device)))


@functools.cache
def _load(source: Source, kernel: str, device: int) -> _LoadedFunction:
    driver, facts = _driver(), _facts(device)
    binary = compile_kernel(source, kernel, facts.arch)
    _make_current(device)
    try:
        module = check(driver.cuModuleLoadData(binary.cubin))
    except DriverError as error:
        if source.is_tile and any(name in str(error) for name in UNKNOWN_TO_THE_DRIVER):
            raise TileDriverError(f"This machine's driver cannot load CUDA Tile kernels: {error}") from None
        raise
    function = check(driver.cuModuleGetFunction(module, binary.symbol.encode()))
    if not source.is_tile:
        # By default a launch may ask for only 48 KB of shared memory. This raises the limit, and reserves nothing.
        attributes = driver.CUfunction_attribute
        static = check(driver.cuFuncGetAttribute(attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))
        dynamic = facts.max_shared_bytes_per_block - static
        check(driver.cuFuncSetAttribute(function, attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic))
    return _LoadedFunction(function, binary.parameters, Packer(binary.parameters))


def _config(launch: Launch, function: Any) -> Any:
    driver, attributes = _driver(), []
    if launch.cluster is not None:
        if math.prod(launch.cluster) > PORTABLE_CLUSTER_BLOCKS:
            allowed = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
            check(driver.cuFuncSetAttribute(function, allowed, 1))
        cluster = driver.CUlaunchAttribute()
        cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = launch.cluster
        attributes.append(cluster)
    if launch.cooperative:
        cooperative = driver.CUlaunchAttribute()
        cooperative.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
        cooperative.value.cooperative = 1
        attributes.append(cooperative)
    if launch.dependent:
        dependent = driver.CUlaunchAttribute()
        dependent.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        dependent.value.programmaticStreamSerializationAllowed = 1
        attributes.append(dependent)
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = launch.grid
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.block
    config.sharedMemBytes = launch.shared_bytes
    config.hStream = driver.CUstream(0)
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config
