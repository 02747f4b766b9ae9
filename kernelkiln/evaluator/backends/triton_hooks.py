"""Patches Triton in a worker, to learn which kernels a file defines and to compile them without a GPU."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from kernelkiln.evaluator.workers import channel
from kernelkiln.records import Gpu

WARP_THREADS = 32


def watch(module_name: str, found: Callable[[str], None]) -> None:
    """Reports each kernel that the module defines. What torch.compile generates belongs to other modules."""
    import triton

    define = triton.JITFunction.__init__

    @functools.wraps(define)
    def defining(self: Any, fn: Any, *args: Any, **kwargs: Any) -> None:
        define(self, fn, *args, **kwargs)
        if fn.__module__ == module_name:
            found(fn.__name__)

    triton.JITFunction.__init__ = defining
    triton.compiler.compile = channel.building()(triton.compiler.compile)


def compile_only(gpu: Gpu, launched: Callable[[], None]) -> None:
    """Makes every later launch compile its kernel for `gpu`, into Triton's cache, and run nothing."""
    import triton
    from triton.backends.compiler import GPUTarget

    def benchmark(call: Callable[[], object], **_: object) -> list[float]:
        call()
        return [1.0, 1.0, 1.0]  # an autotuner then compiles every setting, and its choice dies with this process

    major, minor = gpu.capability
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", 10 * major + minor, WARP_THREADS),
            get_benchmarker=lambda: benchmark,
        )
    )
    run = triton.JITFunction.run

    def compiling(self: Any, *args: Any, **kwargs: Any) -> Any:
        launched()
        return run(self, *args, **kwargs | {"warmup": True})

    triton.JITFunction.run = compiling
