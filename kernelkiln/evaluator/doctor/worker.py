"""The worker behind `kernelkiln doctor`, which tests the driver, the GPU, the compilers and the tools by using them."""

import os
import shutil
import sysconfig
from pathlib import Path

import torch

from kernelkiln.evaluator.building.compilers import CompilerWorker
from kernelkiln.evaluator.emulation.program import HostProgram, NotEmulated
from kernelkiln.evaluator.gpu.hardware import GpuHardware
from kernelkiln.evaluator.gpu.known_gpus import DEFAULT_GPU, known_gpu
from kernelkiln.evaluator.timing.timer import CuptiTimer
from kernelkiln.evaluator.tools.nsight import NSIGHT
from kernelkiln.evaluator.tools.sanitizer import SANITIZER
from kernelkiln.records import Check
from kernelkiln.runtime import CompileError, DeviceFacts, ToolchainError
from kernelkiln.runtime.compiler import compile_kernel
from kernelkiln.runtime.driver import check
from kernelkiln.runtime.errors import TileCompilerError
from kernelkiln.runtime.sources import Source
from kernelkiln.runtime.tile import check_toolchain
from kernelkiln.runtime.toolchain import REMEDY, find_toolchain

# CUDA 13.0, which came with driver 580, in the form that cuDriverGetVersion returns.
MIN_DRIVER_CUDA = 13000
TEST_BUFFER_BYTES = 2**21
TEST_SOURCE = Source("test.cu", "#include <cuda_bf16.h>\n__global__ void test(__nv_bfloat16* y) { *y = 1; }")


class DoctorWorker:
    def checks(self) -> list[Check]:
        driver = _driver()
        gpu = _gpu(driver)
        nvrtc = _nvrtc()
        return [
            driver,
            gpu,
            nvrtc,
            _host_compiler(gpu),
            _emulator(),
            _profiler(gpu, nvrtc),
            _other_processes(gpu),
            _nvcc(),
            _tile(gpu),
            _toolkit_program("sanitizer", SANITIZER, "Winners will be marked as not sanitized, and not exported."),
            _toolkit_program("Nsight Compute", NSIGHT, "Diagnoses will go without hardware counters."),
        ]

    def share_buffer(self) -> str:
        self._hardware = GpuHardware()
        return self._hardware.share(TEST_BUFFER_BYTES)[0]

    def open_buffer(self, name: str) -> None:
        GpuHardware().open_shared(name)(0, TEST_BUFFER_BYTES).zero_().cpu()


def _driver() -> Check:
    try:
        from cuda.bindings import driver

        version = check(driver.cuDriverGetVersion())
    except (ImportError, RuntimeError):
        remedy = "To judge kernels here, install NVIDIA's driver, 580 or newer. In a container, pass the GPU in."
        return Check(name="driver", state="absent", found="no NVIDIA driver", remedy=remedy)
    found = f"supports CUDA {version // 1000}.{version % 1000 // 10}"
    if version < MIN_DRIVER_CUDA:
        return Check(name="driver", state="broken", found=found, remedy="Upgrade it to 580 or newer, for CUDA 13.")
    return Check(name="driver", state="ok", found=found)


def _gpu(driver: Check) -> Check:
    if torch.cuda.is_available():
        return Check(name="GPU", state="ok", found=f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    if driver.state == "ok" and torch.version.cuda is None:
        remedy = "Install a CUDA 13 build of torch: https://pytorch.org/get-started/locally/"
        return Check(name="GPU", state="broken", found=f"torch {torch.__version__} has no CUDA", remedy=remedy)
    remedy = "Kernels are built here, and wait as needs_gpu. Copy the run's folder to a machine with a GPU."
    if driver.state == "ok":
        remedy = "Check nvidia-smi and CUDA_VISIBLE_DEVICES."
    return Check(name="GPU", state="absent", found=f"torch {torch.__version__} sees no GPU", remedy=remedy)


def _nvrtc() -> Check:
    try:
        compile_kernel(TEST_SOURCE, "test", "sm_90a")
    except (ToolchainError, CompileError) as error:
        found = str(error).removesuffix(REMEDY).strip().splitlines()[0]
        return Check(name="NVRTC", state="broken", found=found, remedy=REMEDY)
    return Check(name="NVRTC", state="ok", found=f"{find_toolchain().version}, and a test kernel compiles")


def _host_compiler(gpu: Check) -> Check:
    """Looks for a C compiler. Triton builds its launchers with one, so the torch.compile baselines need it."""
    compiler = shutil.which(os.environ.get("CC") or "gcc") or shutil.which("clang")
    if compiler and Path(sysconfig.get_path("include"), "Python.h").exists():
        return Check(name="C compiler", state="ok", found=compiler)
    return Check(
        name="C compiler",
        state="broken" if gpu.state == "ok" else "absent",
        found="Python.h is missing" if compiler else "none on PATH",
        remedy="The torch.compile baselines need both. On Debian or Ubuntu: apt install g++ python3-dev",
    )


def _emulator() -> Check:
    remedy = "Without a GPU, kernels are then built and not run. On Debian or Ubuntu: apt install g++"
    try:
        HostProgram(TEST_SOURCE, "test", DeviceFacts(**known_gpu(DEFAULT_GPU).model_dump()))
    except (NotEmulated, OSError) as error:
        return Check(name="emulator", state="absent", found=f"needs binutils and g++ 11 or up: {error}", remedy=remedy)
    return Check(name="emulator", state="ok", found="g++ builds a test kernel for the CPU")


def _profiler(gpu: Check, nvrtc: Check) -> Check:
    if gpu.state != "ok" or nvrtc.state != "ok":
        return Check(name="profiler", state="absent", found="not tried", remedy="It needs a GPU and NVRTC.")
    try:
        works = CuptiTimer().works
    except Exception as error:
        return Check(name="profiler", state="broken", found=str(error), remedy="The GPU could not run a test kernel.")
    if works:
        return Check(name="profiler", state="ok", found="CUPTI timed a test kernel")
    remedy = "Times will come from CUDA events. CUPTI takes one user at a time, so run outside other profilers."
    return Check(name="profiler", state="absent", found="CUPTI recorded nothing", remedy=remedy)


def _nvcc() -> Check:
    if problem := CompilerWorker().extension_toolchain()[1]:
        remedy = "Only kernels in the load_inline and pybind forms need it."
        return Check(name="extensions", state="absent", found=problem, remedy=remedy)
    return Check(name="extensions", state="ok", found="nvcc and a C++ compiler")


def _tile(gpu: Check) -> Check:
    major, minor = torch.cuda.get_device_capability() if gpu.state == "ok" else known_gpu(DEFAULT_GPU).capability
    try:
        nvcc = check_toolchain(f"sm_{major}{minor}")
    except ToolchainError as error:
        remedy = "Only --language tile needs it, and not where a run was built elsewhere."
        if isinstance(error, TileCompilerError) and error.remedy:
            remedy += f" {error.remedy}"
        return Check(name="Tile", state="absent", found=str(error.args[0]), remedy=remedy)
    return Check(name="Tile", state="ok", found=f"nvcc {nvcc.version} at {nvcc.program}, and a test kernel compiles")


def _toolkit_program(name: str, program: str, consequence: str) -> Check:
    if found := GpuHardware().find_tool(program):
        return Check(name=name, state="ok", found=found)
    remedy = f"{consequence} It comes with the CUDA toolkit."
    return Check(name=name, state="absent", found=f"no {program} on PATH", remedy=remedy)


def _other_processes(gpu: Check) -> Check:
    count = GpuHardware().count_processes() if gpu.state == "ok" else None
    if count is None:
        return Check(name="GPU to itself", state="absent", found="not known", remedy="It needs a GPU and NVML.")
    if count > 1:
        remedy = "Times will be marked as from a shared GPU. See nvidia-smi."
        return Check(name="GPU to itself", state="absent", found=f"{count - 1} other processes", remedy=remedy)
    return Check(name="GPU to itself", state="ok", found="no other process uses it")
