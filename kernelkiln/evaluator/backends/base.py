"""Defines what a backend says about its form of kernel, and the loading that the forms share."""

import contextlib
import importlib.util
import os
import shutil
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from kernelkiln.evaluator.backends import triton_hooks
from kernelkiln.evaluator.building import libraries
from kernelkiln.evaluator.building.cache import TRITON_ARCHIVE
from kernelkiln.evaluator.building.extensions import BuildFailed, Extension, ExtensionBuild
from kernelkiln.evaluator.faults import Fault
from kernelkiln.evaluator.workers import channel
from kernelkiln.records import LAUNCHER_FILE, Kernel, Refused

MODULE_NAME = "kernelkiln_candidate"

Names = Mapping[str, object] | None


class FormBackend:
    """One kernel, with the rules of its form. Any process may read the rules; only a worker may load the kernel."""

    launches_through_runtime = False
    """If so, each launch is counted, checked and put on the current stream. Otherwise only the trace shows it."""
    accepts_loose_scalars = True
    """Whether any tensor of one element will do for a scalar output."""
    stores_cubins = False
    """Whether its cubins travel with the run, since a GPU's machine may lack their compiler."""
    final_in_dry_run: tuple[Refused, ...] = ("compile_error", "timeout")
    """The refusals that no GPU need confirm. On real tensors a file may take another path, such as a fallback."""
    why_not_emulated: str | None = "Only the native form is emulated"

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.build_extension: Callable[[Extension], ExtensionBuild] = _ask_caller_to_build
        self.open_library: Callable[..., object] = libraries.open_library
        self.symbols: set[str] = set()
        """The names of the GPU kernels in its extensions and its Triton code."""
        self.failed_build: BuildFailed | None = None
        """The last build's failure, even if the kernel's code caught it."""
        self._libraries: dict[str, Any] = {}
        self._loaded: Any = None

    @property
    def imports_triton(self) -> bool:
        """Whether the file mentions Triton, as one in any form may. Other files are spared its slow import."""
        return "triton" in self.kernel.files.get(LAUNCHER_FILE, "") and importlib.util.find_spec("triton") is not None

    def load(self, task_module: ModuleType, prebuilt: Path | None = None, names: Names = None) -> None:
        """Runs the kernel's Python file with `names` defined. `prebuilt` is the folder of what its build made."""
        self._write_files()
        spec = importlib.util.spec_from_file_location(MODULE_NAME, Path.cwd() / LAUNCHER_FILE)
        assert spec and spec.loader
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        vars(module).update(names or {})
        if self.imports_triton:
            triton_hooks.watch(MODULE_NAME, self.symbols.add)
        if prebuilt:
            self._use_prebuilt(prebuilt)
        spec.loader.exec_module(module)
        self._find_class(vars(module))

    def load_as_kernelbench(self, task_module: ModuleType, prebuilt: Path) -> None:
        self.load(task_module, prebuilt)

    def model_class(self, task_module: ModuleType) -> Any:
        return self._loaded

    def _use_prebuilt(self, folder: Path) -> None:
        if self.imports_triton:
            with contextlib.suppress(OSError):
                shutil.unpack_archive(folder / TRITON_ARCHIVE, os.environ["TRITON_CACHE_DIR"])

    def _write_files(self) -> None:
        for name, text in self.kernel.files.items():
            Path(Path(name).name).write_text(text, encoding="utf-8")

    def _find_class(self, names: dict[str, Any]) -> None:
        import torch

        self._loaded = names.get("ModelNew")
        if not (isinstance(self._loaded, type) and issubclass(self._loaded, torch.nn.Module)):
            raise Fault("rejected", f"{LAUNCHER_FILE} must define ModelNew, a subclass of torch.nn.Module.")

    def _load_extension(self, extension: Extension) -> Any:
        if (key := extension.model_dump_json()) not in self._libraries:
            built, self.failed_build = self.build_extension(extension), None
            if built.error:
                self.failed_build = BuildFailed("compile_error", built.error, built.code)
                raise self.failed_build
            self.symbols.update(built.library.symbols if built.library else ())
            self._libraries[key] = self.open_library(extension.options, built.library.file if built.library else None)
        return self._libraries[key]


def _ask_caller_to_build(extension: Extension) -> ExtensionBuild:
    return ExtensionBuild.model_validate(channel.ask("extension", extension))
