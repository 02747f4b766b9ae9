"""The backend that launches on a GPU, through the driver."""

import ctypes
import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any

import torch

from .arguments import convert
from .compiler import Source, compile_kernel
from .device import DeviceFacts
from .driver import check
from .errors import DriverError, LaunchError
from .launch import PORTABLE_CLUSTER_BLOCKS, Launch
from .signature import Parameter

LAUNCH_ADVICE = {
    "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES": "the block needs more registers than one SM has",
    "CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE": "the grid must fit on the GPU at once; see blocks_per_sm",
    "CUDA_ERROR_INVALID_VALUE": "check __launch_bounds__, and static plus dynamic shared memory",
}


@dataclass(frozen=True)
class _Loaded:
    function: Any
    parameters: tuple[Parameter, ...]


class GpuBackend:
    def device_facts(self) -> DeviceFacts:
        return _facts(torch.cuda.current_device())

    def launch(self, launch: Launch) -> None:
        device = torch.cuda.current_device()
        launch.check_limits(_facts(device))
        loaded = _load(launch.source, launch.kernel, device)
        converted = convert(launch.kernel, loaded.parameters, launch.arguments)
        for value in launch.arguments:
            if isinstance(value, torch.Tensor) and value.get_device() != device:
                raise LaunchError(f"{launch.kernel} got a tensor on {value.device}, but cuda:{device} is current.")
        if 0 in launch.grid:
            return

        _make_current(device)
        parts = [part if isinstance(part, bytes) else part.encode() for part in converted]
        content = ctypes.create_string_buffer(b"".join(parts))
        starts = itertools.accumulate(map(len, parts), initial=ctypes.addressof(content))
        pointers = (ctypes.c_void_p * (len(parts) + 1))(*starts)
        # The public current_stream() builds a Stream object, which costs more than the launch.
        stream = torch._C._cuda_getCurrentRawStream(device)
        try:
            check(_submit(launch, loaded.function, stream, ctypes.addressof(pointers)))
        except DriverError as error:
            advice = LAUNCH_ADVICE.get(str(error))
            raise LaunchError(
                f"Launching {launch.kernel} with grid={launch.grid}, block={launch.block} and "
                f"shared={launch.shared_bytes} failed: {error}" + (f" ({advice})." if advice else ".")
            ) from None

    def blocks_per_sm(self, source: Source, kernel: str, threads: int, shared_bytes: int) -> int:
        device = torch.cuda.current_device()
        function = _load(source, kernel, device).function
        _make_current(device)
        return int(check(_driver().cuOccupancyMaxActiveBlocksPerMultiprocessor(function, threads, shared_bytes)))

    def resources(self, source: Source, kernel: str) -> tuple[int, int, int]:
        """A thread's registers and bytes of local memory, and a block's bytes of static shared memory."""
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
def _load(source: Source, kernel: str, device: int) -> _Loaded:
    driver, facts = _driver(), _facts(device)
    binary = compile_kernel(source, kernel, facts.arch)
    _make_current(device)
    module = check(driver.cuModuleLoadData(binary.cubin))
    function = check(driver.cuModuleGetFunction(module, binary.symbol.encode()))
    # Without this a launch may ask for only 48 KB. It raises a limit and reserves nothing.
    attributes = driver.CUfunction_attribute
    static = check(driver.cuFuncGetAttribute(attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))
    dynamic = facts.max_shared_bytes_per_block - static
    check(driver.cuFuncSetAttribute(function, attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic))
    return _Loaded(function, binary.parameters)


def _submit(launch: Launch, function: Any, stream: int, pointers: int) -> Any:
    driver = _driver()
    if launch.cluster is None and not launch.cooperative:
        return driver.cuLaunchKernel(function, *launch.grid, *launch.block, launch.shared_bytes, stream, pointers, 0)

    attributes = []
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
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = launch.grid
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.block
    config.sharedMemBytes = launch.shared_bytes
    config.hStream = driver.CUstream(stream)
    config.attrs, config.numAttrs = attributes, len(attributes)
    return driver.cuLaunchKernelEx(config, function, pointers, 0)
