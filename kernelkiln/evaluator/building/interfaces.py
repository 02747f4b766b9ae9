"""Declares the methods of the two workers that build a kernel: the dry run of its launcher, and the compilers."""

from pathlib import Path
from typing import Protocol

from kernelkiln.evaluator.building.extensions import Extension, ExtensionBuild
from kernelkiln.records import Case, Gpu, Kernel, Record, Task


class WantedKernel(Record):
    """A `__global__` function that a launcher asked for, with the fields of its `runtime.sources.Source`."""

    function: str
    source: tuple[str, str, tuple[str, ...]]


class DryRunApi(Protocol):
    def dry_run(
        self, task: Task, required: list[Case], optional: list[Case], kernel: Kernel, gpu: Gpu, prebuilt: Path | None
    ) -> str | None: ...
    def try_settings(self, task: Task, case: Case, allowance: int) -> None: ...
    def wanted(self, for_every_sample: bool) -> list[WantedKernel]: ...
    def check_instantiations(self, task: Task) -> None: ...
    def check_launches(self) -> None: ...


class CompilerApi(Protocol):
    def cache_folder(self) -> Path: ...
    def why_missing(self, tile_for: Gpu | None = ...) -> str | None: ...
    def nvrtc_fingerprint(self) -> str: ...
    def extension_toolchain(self) -> tuple[str, str | None]: ...
    def fill_cache(self, wanted: list[WantedKernel], gpu: Gpu, cubin_folder: Path | None) -> list[str]: ...
    def write_cubins(self, wanted: list[WantedKernel], gpu: Gpu, cubin_folder: Path | None) -> str: ...
    def library_name(self, extension: Extension, gpu: Gpu) -> str: ...
    def build_extension(self, extension: Extension, gpu: Gpu) -> ExtensionBuild: ...


def new_dry_run_worker() -> DryRunApi:
    from kernelkiln.evaluator.building.dry_run import DryRunWorker

    return DryRunWorker()


def new_compiler_worker() -> CompilerApi:
    from kernelkiln.evaluator.building.compilers import CompilerWorker

    return CompilerWorker()
