"""Loads a kernel of any form in a worker, and keeps the names of the GPU kernels that are its own."""

import contextlib
import importlib.util
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from kernelkiln.evaluator.building import extensions, triton_kernels
from kernelkiln.evaluator.building.cache import TRITON_ARCHIVE
from kernelkiln.evaluator.building.extensions import BuildFailed, Extension, ExtensionBuild, Library
from kernelkiln.evaluator.faults import Fault, shortage_in
from kernelkiln.evaluator.workers import channel
from kernelkiln.records import CUDA_FILE, LAUNCHER_FILE, Kernel
from kernelkiln.runtime import prebuilt_cubins
from kernelkiln.runtime.pybind import around

MODULE_NAME = "kernelkiln_candidate"


def ask_for_build(extension: Extension) -> ExtensionBuild:
    return ExtensionBuild.model_validate(channel.ask("extension", extension))


def uses_triton(kernel: Kernel) -> bool:
    """Only to spare other kernels the import."""
    return "triton" in kernel.files.get(LAUNCHER_FILE, "") and importlib.util.find_spec("triton") is not None


class LoadedKernel:
    def __init__(
        self,
        kernel: Kernel,
        build: Callable[[Extension], ExtensionBuild] = ask_for_build,
        open_library: Callable[[Extension, Any], Any] = extensions.open_library,
    ) -> None:
        self.kernel, self._build, self._open_library = kernel, build, open_library
        self.symbols: set[str] = set()
        """Those of its extensions and its Triton kernels."""
        self.failed_build: BuildFailed | None = None
        """The last build's failure, even if the kernel's code caught it."""
        self._libraries: dict[str, Any] = {}
        self._loaded: Any = None

    def load(self, task_module: ModuleType, prebuilt: Path | None = None, **names: object) -> None:
        """`prebuilt` holds what its build made. Its Python file starts with `names` defined."""
        if prebuilt and self.kernel.language == "tile":
            prebuilt_cubins.folders.append(prebuilt)
        for name, text in self.kernel.files.items():
            Path(Path(name).name).write_text(text, encoding="utf-8")
        if self.kernel.form == "pybind":
            self._loaded = self._obtain(extensions.from_pybind_file(CUDA_FILE, self.kernel.files[CUDA_FILE]))
            return
        spec = importlib.util.spec_from_file_location(MODULE_NAME, Path.cwd() / LAUNCHER_FILE)
        assert spec and spec.loader
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        vars(module).update(names)
        if self.kernel.form == "module":
            # KernelBench runs such a file among its task's names, and some rely on that.
            vars(module).update({name: value for name, value in vars(task_module).items() if name[:2] != "__"})
            extensions.intercept(self._obtain)
        if uses_triton(self.kernel):
            triton_kernels.watch(MODULE_NAME, self.symbols.add)
            if prebuilt and self.kernel.language != "tile":
                with contextlib.suppress(OSError):
                    shutil.unpack_archive(prebuilt / TRITON_ARCHIVE, os.environ["TRITON_CACHE_DIR"])
        spec.loader.exec_module(module)
        self._take_class(vars(module))

    def load_among(self, names: dict[str, Any]) -> None:
        """Runs a module's file in the task's own namespace, where it can change the task's sizes."""
        (file := Path.cwd() / LAUNCHER_FILE).write_text(self.kernel.files[LAUNCHER_FILE], encoding="utf-8")
        extensions.intercept(self._obtain)
        exec(compile(self.kernel.files[LAUNCHER_FILE], file, "exec"), names)
        self._take_class(names)

    def _take_class(self, names: dict[str, Any]) -> None:
        self._loaded = names.get("ModelNew")
        if not (isinstance(self._loaded, type) and issubclass(self._loaded, torch.nn.Module)):
            raise Fault("rejected", f"{LAUNCHER_FILE} must define ModelNew, a subclass of torch.nn.Module.")

    def model_class(self, task_module: ModuleType) -> Any:
        return around(self._loaded, vars(task_module)) if self.kernel.form == "pybind" else self._loaded

    def _obtain(self, extension: Extension) -> Any:
        if (key := extension.model_dump_json()) not in self._libraries:
            built = self._build(extension)
            self.failed_build = (
                BuildFailed("compile_error", built.error, shortage_in(built.error)) if built.error else None
            )
            if self.failed_build:
                raise self.failed_build
            library: Library | None = built.library
            self.symbols.update(library.symbols if library else ())
            self._libraries[key] = self._open_library(extension, library)
        return self._libraries[key]
