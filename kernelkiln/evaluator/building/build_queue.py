"""The caller's side of building: a queue of dry runs and compilations that go on side by side."""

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

from kernelkiln.evaluator.building.cache import TRITON_ARCHIVE, archive, cache_folder, key_of, plain_files, publishing
from kernelkiln.evaluator.building.cubin_store import CubinStore
from kernelkiln.evaluator.building.extension_builds import ExtensionBuilds
from kernelkiln.evaluator.building.extensions import Extension, ExtensionBuild
from kernelkiln.evaluator.building.interfaces import DryRunApi, WantedKernel, new_compiler_worker, new_dry_run_worker
from kernelkiln.evaluator.faults import Fault
from kernelkiln.evaluator.tuning.launcher import without_settings
from kernelkiln.evaluator.workers.client import ForkServer, WorkerLost
from kernelkiln.evaluator.workers.untrusted import BUILD_SECONDS, UntrustedWorker
from kernelkiln.records import Case, FaultCode, Gpu, Kernel, Task, TaskFacts

# For the referee and the contestant.
SPARE_CORES = 2
# nvcc and g++ together, on torch's full headers.
BUILD_BYTES = 6 * 2**30
CUBINS, LIBRARIES = "cubins", "libraries"


@dataclass
class BuildNeeds:
    """What one kernel needs from the cache."""

    cubins: list[str] = field(default_factory=list)
    extensions: list[Extension] = field(default_factory=list)


class BuildQueue:
    """With `for_real` there is a GPU to run on, so a missing toolchain is the machine's fault. Safe for threads."""

    def __init__(self, server: ForkServer, gpu: Gpu, for_real: bool) -> None:
        self._server, self._gpu, self._for_real = server, gpu, for_real
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self._threads = ThreadPoolExecutor(
            max(2, min(cores - SPARE_CORES, psutil.virtual_memory().total // BUILD_BYTES))
        )
        self._started: dict[object, Future[str | None]] = {}
        self._starting = threading.RLock()
        self.shelf = CubinStore(server.folder / "tile")
        with server.start(new_compiler_worker) as worker:
            self.missing_nvrtc: str | None = worker.api.find_nvrtc()
            self.cache = worker.api.cache_folder()
        self.extensions = ExtensionBuilds(server, gpu, for_real, self.cache)
        self.extension = self.extensions.build

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def start(self, task: Task, facts: TaskFacts, kernel: Kernel, timeout: float) -> "Future[str | None]":
        """The future raises Fault, or gives why the kernel could not be checked to the end without a GPU."""
        with self._starting:
            if (key := key_of(task, kernel, timeout)) not in self._started:
                self._started[key] = self._threads.submit(self.build, task, facts, kernel, timeout, BuildNeeds())
            return self._started[key]

    def take(self, task: Task, facts: TaskFacts, kernel: Kernel, timeout: float) -> "Future[str | None]":
        """As `start`, and forgets it."""
        with self._starting:
            self.start(task, facts, kernel, timeout)
            return self._started.pop(key_of(task, kernel, timeout))

    def adopt(self, task: Task, kernel: Kernel, timeout: float, outcome: Fault | str | None) -> None:
        """Takes the outcome of another machine's build for its own."""
        future: Future[str | None] = Future()
        if isinstance(outcome, Fault):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)
        with self._starting:
            self._started[key_of(task, kernel, timeout)] = future

    @functools.cached_property
    def toolchain(self) -> str:
        """Equal on machines that can use each other's builds."""
        with self._server.start(new_compiler_worker) as worker:
            nvrtc = self.missing_nvrtc or worker.api.nvrtc_fingerprint()
        return key_of(nvrtc, self.extensions.toolchain, platform.machine())

    def binaries(self, task: Task, facts: TaskFacts, kernel: Kernel, timeout: float) -> tuple[dict[str, bytes], str]:
        """The cubins and libraries that a dry run asks for, by their paths in an export; and the version of NVRTC."""
        extensions: list[Extension] = []

        def note(extension: Extension) -> ExtensionBuild:
            extensions.append(extension)
            return ExtensionBuild(obstacle="It is built afterwards.")

        with self._server.start_confined(new_dry_run_worker, task) as worker:
            builder = UntrustedWorker(worker, timeout, note)
            self._dry_run(builder, task, facts, kernel)
            wanted = builder.api.wanted()
        self._fill_cache(wanted, kernel)
        with self._server.start_confined(new_compiler_worker) as compiler:
            shelf = self._shelf_of(kernel)
            compiler.seconds = BUILD_SECONDS
            version = compiler.api.write_cubins(wanted=wanted, gpu=self._gpu, shelf=shelf)
            cubins = plain_files(compiler.scratch / CUBINS)
            files = {file.relative_to(compiler.scratch).as_posix(): file.read_bytes() for file in cubins}
            for extension in extensions:
                if library := self.extension(extension).library:
                    name = compiler.api.library_name(extension=extension, gpu=self._gpu)
                    files[f"{LIBRARIES}/{name}"] = library.file.read_bytes()
        return files, version

    def build_settings(self, task: Task, facts: TaskFacts, kernel: Kernel, timeout: float, allowance: int) -> None:
        """Compiles what tuning is likely to try, for a machine that cannot. Nothing here counts against the kernel."""
        with contextlib.suppress(Fault), self._server.start_confined(new_dry_run_worker, task) as worker:
            builder = UntrustedWorker(worker, timeout)
            self._dry_run(builder, task, facts, without_settings(kernel))
            for case in (*facts.declared(task), *facts.in_range):
                builder.allow(timeout)
                builder.api.try_settings(task=task, case=case, allowance=allowance)
            self._fill_cache(builder.api.wanted(), kernel)

    def why_not_its_fault(self, kernel: Kernel, code: FaultCode | None) -> str | None:
        """What this machine lacks, if that is why a Tile kernel failed.

        The code comes from the kernel's process, so a missing compiler is checked here.
        """
        if kernel.language == "tile" and code == "no_tile_driver":
            return "This machine's driver cannot load CUDA Tile kernels. Upgrade it."
        return self._missing_nvcc if kernel.language == "tile" and code == "no_tile_compiler" else None

    def folder_of(self, kernel: Kernel) -> Path:
        """With its Tile cubins, or else Triton's cache. A kernel's own code fills that, so no other may use it."""
        key = key_of(self._gpu, kernel, TRITON_ARCHIVE)
        return self._shelf_of(kernel) or cache_folder(self.cache, self._server, "triton") / key

    def build(self, task: Task, facts: TaskFacts, kernel: Kernel, timeout: float, wants: BuildNeeds) -> str | None:
        """As `start`, in the caller's thread. `wants` is filled in, whether or not the kernel is refused."""
        skipped = []

        def build_extension(extension: Extension) -> ExtensionBuild:
            wants.extensions.append(extension)
            if (built := self.extension(extension)).obstacle:
                skipped.append(f"Its extension was not built here: {built.obstacle}")
            return built

        with self._server.start_confined(new_dry_run_worker, task) as worker:
            builder = UntrustedWorker(worker, timeout, build_extension)
            # The probes' shapes are built where they will run, unless that machine may lack the compiler.
            is_probed = self._for_real or kernel.language == "tile"
            unfollowed = self._dry_run(builder, task, facts, kernel, facts.neighbours if is_probed else ())
            if wanted := builder.api.wanted():
                wants.cubins += self._fill_cache(wanted, kernel)
                UntrustedWorker(worker, BUILD_SECONDS).api.check_launches()
            worker.end()
            if (worker.scratch / "triton").is_dir() and kernel.language != "tile":
                with publishing(self.folder_of(kernel)) as folder:
                    archive(worker.scratch / "triton", folder / TRITON_ARCHIVE)
        if skipped:
            return skipped[0]
        return unfollowed and f"Its launcher could not be followed to the end without a GPU. {unfollowed}"

    def _dry_run(
        self,
        builder: UntrustedWorker[DryRunApi],
        task: Task,
        facts: TaskFacts,
        kernel: Kernel,
        optional: Sequence[Case] = (),
    ) -> str | None:
        required = [*facts.declared(task), *facts.in_range]
        return builder.api.dry_run(task, required, list(optional), kernel, self._gpu, self._shelf_of(kernel))

    def _shelf_of(self, kernel: Kernel) -> Path | None:
        return self.shelf.folder(kernel) if kernel.language == "tile" else None

    @functools.cached_property
    def _missing_nvcc(self) -> str | None:
        with self._server.start_confined(new_compiler_worker) as worker:
            return worker.api.find_nvcc(self._gpu)

    def _fill_cache(self, wanted: list[WantedKernel], kernel: Kernel) -> list[str]:
        cubins, shelf = self.cache / CUBINS, self._shelf_of(kernel)
        with self._server.start_confined(new_compiler_worker, writable=[cubins, *filter(None, [shelf])]) as worker:
            worker.seconds = BUILD_SECONDS
            try:
                return worker.api.fill_cache(wanted=wanted, gpu=self._gpu, shelf=shelf)
            except WorkerLost as lost:
                raise Fault("compile_error", f"The compiler {lost.how}", lost.code) from None
