"""Gives each form of kernel a backend. The caller imports this, so torch and the runtime are imported in methods."""

import os
from pathlib import Path
from types import ModuleType
from typing import Any

from kernelkiln.evaluator.backends.base import FormBackend, Names
from kernelkiln.evaluator.building import extensions
from kernelkiln.records import CUDA_FILE, LAUNCHER_FILE, Kernel, Language


class NvrtcBackend(FormBackend):
    """The native form in CUDA C++: kernel.cu, which NVRTC compiles, and a launcher that uses kernelkiln.runtime."""

    launches_through_runtime = True
    accepts_loose_scalars = False
    # A launcher can crash on fake CUDA tensors and work on real ones.
    final_in_dry_run = ("compile_error", "timeout", "incorrect", "rejected")
    why_not_emulated: str | None = None


class TileBackend(NvrtcBackend):
    """The native form in CUDA Tile C++, which nvcc compiles."""

    stores_cubins = True
    why_not_emulated = "Tile kernels are not emulated"

    def _use_prebuilt(self, folder: Path) -> None:
        from kernelkiln.runtime import prebuilt_cubins

        prebuilt_cubins.folders.append(folder)


class LoadInlineBackend(FormBackend):
    """One Python file that defines ModelNew, and builds extensions with torch's `load_inline` or `load`."""

    def load(self, task_module: ModuleType, prebuilt: Path | None = None, names: Names = None) -> None:
        extensions.intercept(self._load_extension)
        # KernelBench runs such a file among its task's names, and some files rely on that.
        inherited = {name: value for name, value in vars(task_module).items() if not name.startswith("__")}
        super().load(task_module, prebuilt, names={**(names or {}), **inherited})

    def load_as_kernelbench(self, task_module: ModuleType, prebuilt: Path) -> None:
        """Runs the file in the task's own namespace, where it can change the task's sizes."""
        vars(task_module).update(os=os, BUILD_DIRECTORY=str(Path.cwd()))
        self._write_files()
        extensions.intercept(self._load_extension)
        exec(compile(self.kernel.files[LAUNCHER_FILE], Path.cwd() / LAUNCHER_FILE, "exec"), vars(task_module))
        self._find_class(vars(task_module))


class TritonBackend(LoadInlineBackend):
    """One Python file that defines ModelNew and Triton kernels. It may build extensions too."""

    def load_as_kernelbench(self, task_module: ModuleType, prebuilt: Path) -> None:
        self.load(ModuleType("nothing"), prebuilt)  # KernelBench gives this form none of the task's names


class PybindBackend(FormBackend):
    """One CUDA file that binds a `forward` with pybind11. The task's own module is wrapped around it."""

    def load(self, task_module: ModuleType, prebuilt: Path | None = None, names: Names = None) -> None:
        self._write_files()
        self._loaded = self._load_extension(extensions.from_pybind_file(CUDA_FILE, self.kernel.files[CUDA_FILE]))

    def model_class(self, task_module: ModuleType) -> Any:
        from kernelkiln.runtime.pybind import around

        return around(self._loaded, vars(task_module))


BACKENDS: dict[tuple[str, Language], type[FormBackend]] = {
    ("native", "cuda"): NvrtcBackend,
    ("native", "tile"): TileBackend,
    ("module", "load_inline"): LoadInlineBackend,
    ("module", "triton"): TritonBackend,
    ("pybind", "load_inline"): PybindBackend,
}


def backend_of(kernel: Kernel) -> FormBackend:
    return BACKENDS[kernel.form, kernel.language](kernel)
