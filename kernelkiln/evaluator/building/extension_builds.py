"""Builds each extension once, and keeps its library in the cache."""

import contextlib
import functools
import hashlib
import shutil
import threading
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from kernelkiln.evaluator.building.cache import cache_folder, key_of, plain_files, publish, publishing, read_folder
from kernelkiln.evaluator.building.extensions import Extension, ExtensionBuild, Library
from kernelkiln.evaluator.building.interfaces import new_compiler_worker
from kernelkiln.evaluator.faults import CannotBuild, Fault, shortage_in
from kernelkiln.evaluator.workers.client import ForkServer
from kernelkiln.evaluator.workers.untrusted import BUILD_SECONDS, UntrustedWorker
from kernelkiln.records import Gpu

MAX_PROBLEM_CHARACTERS = 600
LIBRARY_FILE, SYMBOLS_FILE = "library.so", "symbols.txt"

Packed = dict[str, dict[str, bytes] | ExtensionBuild]
"""Maps each extension's key to its files, or to its failed build."""


class ExtensionBuilds:
    """A thread-safe cache of built extensions."""

    def __init__(self, server: ForkServer, gpu: Gpu, has_gpu: bool, cache: Path) -> None:
        self._server, self._gpu, self._has_gpu, self._cache = server, gpu, has_gpu, cache
        self._locks: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._failed: dict[str, ExtensionBuild] = {}

    def build(self, extension: Extension) -> ExtensionBuild:
        """Builds an extension. A failure is the kernel's only if this machine can build an empty one of its kind."""
        problem = self.toolchain[1] if extension.has_cuda else None
        if not problem:
            built = self._cached(extension)
            if not (built.error and (error := self._cached(_empty_extension(extension.has_cuda)).error)):
                return built
            problem = f"even an empty extension fails to build. {error[:MAX_PROBLEM_CHARACTERS]}"
        if self._has_gpu:
            raise CannotBuild(f"A kernel in this form cannot be built here: {problem}")
        return ExtensionBuild(obstacle=problem)

    def pack(self, extensions: Sequence[Extension]) -> Packed:
        """Returns the files or errors of extensions that have been built, for another machine."""
        keys = [self._key(extension) for extension in extensions]
        # The empty extension goes too, as the proof that an error is the kernel's own.
        keys += [self._key(_empty_extension(one.has_cuda)) for one in extensions if self._key(one) in self._failed]
        return {key: self._failed.get(key) or read_folder(self._folder(key)) for key in keys}

    def unpack(self, packed: Packed) -> None:
        for key, found in packed.items():
            if isinstance(found, ExtensionBuild):
                self._failed[key] = found
            elif found:
                publish(self._folder(key), found)

    def _key(self, extension: Extension) -> str:
        return key_of(self.toolchain[0], self._gpu.capability, extension)

    def _folder(self, key: str) -> Path:
        return cache_folder(self._cache, self._server, "extensions") / key

    def _cached(self, extension: Extension) -> ExtensionBuild:
        folder = self._folder(key := self._key(extension))
        with self._locks[key]:
            if not (_stored(folder) or key in self._failed):
                self._compile(extension, key, folder)
        return self._failed.get(key) or ExtensionBuild(library=_stored(folder))

    def _compile(self, extension: Extension, key: str, folder: Path) -> None:
        with self._server.start_confined(new_compiler_worker) as worker:
            try:
                built = UntrustedWorker(worker, BUILD_SECONDS).api.build_extension(extension=extension, gpu=self._gpu)
            except Fault as fault:
                built = ExtensionBuild(error=f"The build failed. {fault.reason}", code=fault.code)
            worker.end()
            if built.library is None or built.library.file not in plain_files(worker.scratch):
                error = built.error or "The build made no library."
                self._failed[key] = ExtensionBuild(error=error, code=built.code or shortage_in(error))
                return
            shutil.rmtree(folder, ignore_errors=True)  # any files that are there have failed their checksum
            with publishing(folder) as draft:
                shutil.copyfile(built.library.file, draft / LIBRARY_FILE)
                lines = (_checksum(draft / LIBRARY_FILE), *built.library.symbols)
                (draft / SYMBOLS_FILE).write_text("\n".join(lines), encoding="utf-8")

    @functools.cached_property
    def toolchain(self) -> tuple[str, str | None]:
        with self._server.start(new_compiler_worker) as worker:
            return worker.api.extension_toolchain()


def _empty_extension(has_cuda: bool) -> Extension:
    cuda = "__global__ void k() {}" if has_cuda else ""
    options = {"name": "empty", "cpp_sources": "void nothing() {}", "functions": ["nothing"]}
    return Extension(function="load_inline", options=options | {"cuda_sources": cuda})


def _checksum(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def _stored(folder: Path) -> Library | None:
    with contextlib.suppress(OSError, ValueError):
        checksum, *symbols = (folder / SYMBOLS_FILE).read_text(encoding="utf-8").split()
        if checksum == _checksum(folder / LIBRARY_FILE):
            return Library(file=folder / LIBRARY_FILE, symbols=tuple(symbols))
    return None
