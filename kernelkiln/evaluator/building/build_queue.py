"""Builds kernels side by side, from the caller's process: a dry run of the launcher, then the compilers."""

import contextlib
import functools
import os
import platform
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from kernelkiln.errors import SetupError
from kernelkiln.evaluator.backends import backend_of
from kernelkiln.evaluator.building import cache
from kernelkiln.evaluator.building.cache import TRITON_ARCHIVE, CubinStore, key_of, plain_files, read_folder
from kernelkiln.evaluator.building.extension_builds import ExtensionBuilds, Packed
from kernelkiln.evaluator.building.extensions import Extension, ExtensionBuild
from kernelkiln.evaluator.building.interfaces import DryRunApi, WantedKernel, new_compiler_worker, new_dry_run_worker
from kernelkiln.evaluator.faults import Fault
from kernelkiln.evaluator.tuning.launcher import without_settings
from kernelkiln.evaluator.workers.client import ForkServer, WorkerLost
from kernelkiln.evaluator.workers.untrusted import BUILD_SECONDS, UntrustedWorker
from kernelkiln.records import LAUNCHER_FILE, Case, Cubins, FaultCode, Gpu, Kernel, Refused, Task, TaskFacts

# These cores are left to the referee and the candidate worker.
SPARE_CORES = 2
# The memory that one build takes: nvcc and g++ together, on torch's full headers.
BUILD_BYTES = 6 * 2**30
CUBINS, LIBRARIES = "cubins", "libraries"  # CUBINS repeats runtime.cache's, since importing that loads torch

Build = Future[str | None]
"""Raises Fault, or gives why the kernel needs a GPU before its dry run's checks can be finished."""


@dataclass
class BuildNeeds:
    """The entries of the cache that one kernel needs."""

    cubins: list[str] = field(default_factory=list)
    extensions: list[Extension] = field(default_factory=list)


@dataclass(frozen=True)
class BuildArtifacts:
    """One kernel's build as a value, for a machine that shares no disk with the one that built it."""

    toolchain: str
    refusal: tuple[Refused, str, FaultCode | None] | None
    why_unfinished: str | None
    cubins: dict[str, bytes]
    extensions: Packed
    triton: dict[str, bytes]
    tile: tuple[Cubins, ...]


class BuildQueue:
    """A thread-safe queue of builds. With `has_gpu`, a missing toolchain is the machine's fault, and raises."""

    def __init__(self, server: ForkServer, gpu: Gpu, has_gpu: bool) -> None:
        self._server, self._gpu, self._has_gpu = server, gpu, has_gpu
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        fitting = min(cores - SPARE_CORES, psutil.virtual_memory().total // BUILD_BYTES)
        self._threads = ThreadPoolExecutor(max(2, fitting))
        self._started: dict[object, Build] = {}
        self._starting = threading.RLock()
        self.cubin_store = CubinStore(server.folder / "tile")
        with server.start(new_compiler_worker) as worker:
            self.missing_nvrtc: str | None = worker.api.why_missing()
            self.cache = worker.api.cache_folder()
        self.extensions = ExtensionBuilds(server, gpu, has_gpu, self.cache)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def start(self, task: Task, facts: TaskFacts, kernel: Kernel, timeout: float) -> Build:
        """Starts a build, unless it has been started already."""
        with self._starting:
            if (key := key_of(task, kernel, timeout)) not in self._started:
                self._started[key] = self._threads.submit(self.build, task, facts, kernel, timeout, BuildNeeds())
            return self._started[key]

    def take(self, task: Task, facts: TaskFacts, kernel: Kernel, timeout: float) -> Build:
        """Starts a build if need be, and removes it from those that the queue remembers."""
        with self._starting:
            self.start(task, facts, kernel, timeout)
            return self._started.pop(key_of(task, kernel, timeout))

    def pack(self, task: Task, facts: TaskFacts, kernel: Kernel, timeout: float) -> BuildArtifacts | None:
        """Builds a kernel for another machine. Returns None if this one lacks the tools, which that one may have."""
        needs, refusal, why_unfinished = BuildNeeds(), None, None
        try:
            why_unfinished = self.build(task, facts, kernel, timeout, needs)
        except Fault as fault:
            if self.missing_tool(kernel, fault.code):
                return None
            refusal = fault.status, fault.reason, fault.code
        except SetupError:
            return None
        files = (self.cache / CUBINS / key for key in needs.cubins)
        cubins = {file.name: file.read_bytes() for file in files if file.is_file()}
        has_cubins = backend_of(kernel).stores_cubins
        triton, tile = ({}, self.cubin_store.take(kernel)) if has_cubins else (read_folder(self.folder_of(kernel)), ())
        extensions = self.extensions.pack(needs.extensions)
        return BuildArtifacts(self.toolchain, refusal, why_unfinished, cubins, extensions, triton, tile)

    def unpack(self, task: Task, kernel: Kernel, timeout: float, artifacts: BuildArtifacts) -> None:
        """Adopts another machine's build. One that cannot be used or stored is dropped, and is then built here."""
        if artifacts.toolchain != self.toolchain:
            return
        with contextlib.suppress(OSError, SetupError):
            for key, content in artifacts.cubins.items():
                cache.write_whole(self.cache / CUBINS / key, content)
            self.extensions.unpack(artifacts.extensions)
            self.cubin_store.put(artifacts.tile)
            if artifacts.triton:
                cache.publish(self.folder_of(kernel), artifacts.triton)
            build = Build()
            if artifacts.refusal:
                build.set_exception(Fault(*artifacts.refusal))
            else:
                build.set_result(artifacts.why_unfinished)
            with self._starting:
                self._started[key_of(task, kernel, timeout)] = build

    @functools.cached_property
    def toolchain(self) -> str:
        """A key that is equal on machines that can use each other's builds."""
        with self._server.start(new_compiler_worker) as worker:
            nvrtc = self.missing_nvrtc or worker.api.nvrtc_fingerprint()
        return key_of(nvrtc, self.extensions.toolchain[0], platform.machine())

    def binaries(
        self, task: Task, facts: TaskFacts, kernel: Kernel, timeout: float, check_launches: bool = False
    ) -> tuple[dict[str, bytes], str]:
        """Returns the cubins and libraries that a kernel needs, by their paths in an export, and NVRTC's version.

        With `check_launches`, raises Fault if a launch does not compile for this GPU, or exceeds its limits.
        """
        extensions: list[Extension] = []

        def note(extension: Extension) -> ExtensionBuild:
            extensions.append(extension)
            return ExtensionBuild(obstacle="The extension is built after the dry run.")

        with self._server.start_confined(new_dry_run_worker, task) as worker:
            dry_run = UntrustedWorker(worker, timeout, note)
            self._dry_run(dry_run.api, task, facts, kernel)
            self._fill_cache(wanted := dry_run.api.wanted(backend_of(kernel).stores_cubins), kernel)
            if check_launches and wanted:
                UntrustedWorker(worker, BUILD_SECONDS).api.check_launches()
        with self._server.start_confined(new_compiler_worker) as compiler:
            compiler.seconds = BUILD_SECONDS
            version = compiler.api.write_cubins(wanted=wanted, gpu=self._gpu, cubin_folder=self._cubin_folder(kernel))
            cubins = plain_files(compiler.scratch / CUBINS)
            files = {file.relative_to(compiler.scratch).as_posix(): file.read_bytes() for file in cubins}
            for extension in extensions:
                if library := self.extensions.build(extension).library:
                    name = compiler.api.library_name(extension=extension, gpu=self._gpu)
                    files[f"{LIBRARIES}/{name}"] = library.file.read_bytes()
        return files, version

    def build_settings(self, task: Task, facts: TaskFacts, kernel: Kernel, timeout: float, allowance: int) -> None:
        """Compiles what tuning is likely to try, for a machine that cannot. Nothing here counts against the kernel."""
        with contextlib.suppress(Fault), self._server.start_confined(new_dry_run_worker, task) as worker:
            dry_run = UntrustedWorker(worker, timeout)
            self._dry_run(dry_run.api, task, facts, without_settings(kernel))
            for case in (*facts.declared(task), *facts.in_range):
                dry_run.allow(timeout)
                dry_run.api.try_settings(task=task, case=case, allowance=allowance)
            self._fill_cache(dry_run.api.wanted(True), kernel)

    def missing_tool(self, kernel: Kernel, code: FaultCode | None) -> str | None:
        """Says what this machine lacks, if that is why a Tile kernel failed.

        The code comes from the kernel's process, which could lie, so a missing compiler is confirmed here.
        """
        if not backend_of(kernel).stores_cubins:
            return None
        if code == "no_tile_driver":
            return "This machine's driver cannot load CUDA Tile kernels. Upgrade it."
        return self._missing_nvcc if code == "no_tile_compiler" else None

    def folder_of(self, kernel: Kernel) -> Path:
        """The folder of a kernel's prebuilt files: Tile cubins, or a Triton cache, private since its code fills it."""
        key = key_of(self._gpu, kernel, TRITON_ARCHIVE)
        return self._cubin_folder(kernel) or cache.cache_folder(self.cache, self._server, "triton") / key

    def build(self, task: Task, facts: TaskFacts, kernel: Kernel, timeout: float, needs: BuildNeeds) -> str | None:
        """Builds in the caller's thread. `needs` is filled in, whether or not the kernel is refused."""
        skipped = []

        def build_extension(extension: Extension) -> ExtensionBuild:
            needs.extensions.append(extension)
            if (built := self.extensions.build(extension)).obstacle:
                skipped.append(f"The kernel's extension was not built here: {built.obstacle}")
            return built

        with self._server.start_confined(new_dry_run_worker, task) as worker:
            dry_run = UntrustedWorker(worker, timeout, build_extension)
            # Probes and single samples are built where they will run, unless that machine may lack the compiler.
            is_probed = self._has_gpu or backend_of(kernel).stores_cubins
            why_unfinished = self._dry_run(dry_run.api, task, facts, kernel, facts.neighbours if is_probed else ())
            dry_run.api.check_instantiations(task)
            if wanted := dry_run.api.wanted(is_probed):
                needs.cubins += self._fill_cache(wanted, kernel)
                UntrustedWorker(worker, BUILD_SECONDS).api.check_launches()
            worker.end()
            if (worker.scratch / "triton").is_dir() and not self._cubin_folder(kernel):
                with cache.publishing(self.folder_of(kernel)) as folder:
                    cache.archive(worker.scratch / "triton", folder / TRITON_ARCHIVE)
        if why_unfinished and not skipped:
            return f"{LAUNCHER_FILE} needs a GPU to be checked: it cannot run on fake CUDA tensors. {why_unfinished}"
        return skipped[0] if skipped else None

    def _dry_run(
        self, api: DryRunApi, task: Task, facts: TaskFacts, kernel: Kernel, optional: Sequence[Case] = ()
    ) -> str | None:
        required = [*facts.declared(task), *facts.samples]
        return api.dry_run(task, required, list(optional), kernel, self._gpu, self._cubin_folder(kernel))

    def _cubin_folder(self, kernel: Kernel) -> Path | None:
        return self.cubin_store.folder(kernel) if backend_of(kernel).stores_cubins else None

    @functools.cached_property
    def _missing_nvcc(self) -> str | None:
        with self._server.start_confined(new_compiler_worker) as worker:
            return worker.api.why_missing(tile_for=self._gpu)

    def _fill_cache(self, wanted: list[WantedKernel], kernel: Kernel) -> list[str]:
        cubins, folder = self.cache / CUBINS, self._cubin_folder(kernel)
        with self._server.start_confined(new_compiler_worker, writable=[cubins, *filter(None, [folder])]) as worker:
            worker.seconds = BUILD_SECONDS
            try:
                return worker.api.fill_cache(wanted=wanted, gpu=self._gpu, cubin_folder=folder)
            except WorkerLost as lost:
                raise Fault("compile_error", f"The compiler {lost.how}", lost.code) from None
