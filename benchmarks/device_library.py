"""Times what the device library adds to a build and, on a Hopper GPU, the prompts' matmul example beside cuBLAS."""

import functools
import os
import runpy
import statistics
import tempfile
import time

import torch
from plain_process import device_us

from kernelkiln.evaluator.timing.timer import CuptiTimer
from kernelkiln.prompts.device_library import HEADERS, read_header
from kernelkiln.prompts.render import WGMMA_EXAMPLE
from kernelkiln.runtime.compiler import compile_kernel
from kernelkiln.runtime.sources import Source

BUILDS, SIDE = 7, 4096


def build_seconds(text: str, kernel: str) -> float:
    times = []
    for number in range(BUILDS):
        began = time.perf_counter()
        compile_kernel(Source(f"kernel_{number}.cu", text), kernel, "sm_90a")
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def main() -> None:
    idle, includes = "__global__ void idle() {}", "".join(f"#include <{read_header(own).name}>\n" for own in HEADERS)
    print(f"An empty kernel builds in {build_seconds(idle, 'idle'):.2f} s.")
    print(f"With every header: {build_seconds(includes + idle, 'idle'):.2f} s.")
    print(f"The example: {build_seconds((WGMMA_EXAMPLE / 'kernel.cu').read_text(), 'matmul<256, 4>'):.2f} s.")
    if torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0):
        example, timer = runpy.run_path(str(WGMMA_EXAMPLE / "model.py"))["ModelNew"](), CuptiTimer()
        a, b = (torch.randn(SIDE, SIDE, device="cuda").bfloat16() for _ in range(2))
        for name, call in (("The example", functools.partial(example, a, b)), ("cuBLAS", lambda: a @ b.T)):
            print(f"{name}: {device_us(timer, call):.1f} µs")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["KERNELKILN_CACHE"]:
        main()
