"""The fork server: a process that has imported torch and never touched CUDA, and forks and confines workers.

A fork reaches its first kernel in a fraction of the time that a new process takes. Each worker is an object whose
methods are called by JSON messages.
"""

import contextlib
import functools
import gc
import importlib
import os
import pkgutil
import resource
import select
import shutil
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from pydantic import validate_call

from kernelkiln.errors import SetupError
from kernelkiln.evaluator.confinement import libc
from kernelkiln.evaluator.confinement.allowlist import devices, installed_files, link_modules
from kernelkiln.evaluator.confinement.landlock import FileAccess
from kernelkiln.evaluator.faults import Fault, code_of
from kernelkiln.evaluator.task_folder import FOLDER_VARIABLE
from kernelkiln.evaluator.workers import channel
from kernelkiln.evaluator.workers.client import Confinement, StartRequest
from kernelkiln.evaluator.workers.limits import LOG_FILE, SCRATCH, Limits, find_breaches
from kernelkiln.runtime.cache import cache_folder

PR_SET_PDEATHSIG = 1
WATCH_SECONDS = 0.2
# The path is relative, because Triton's cache records its own paths and is handed from one worker to the next.
TRITON_CACHE = {"TRITON_CACHE_DIR": "triton"}
SCRATCH_FOLDERS = ("TMPDIR", "TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "PYTORCH_KERNEL_CACHE_PATH")
COMPILE_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "PYTORCH_KERNEL_CACHE_PATH", "CUDA_CACHE_PATH")
# Files in these caches are named by a hash of their source, so a worker that cannot list them finds only its own.
BUILD_CACHES = ("cubins", "extensions", "triton")


class _Server:
    def __init__(self, control: socket.socket, installed: FileAccess) -> None:
        self._control, self._installed = control, installed
        self._children: set[int] = set()
        self._watched: dict[int, tuple[Path, Limits]] = {}
        self._breaches: dict[int, str] = {}

    def serve(self) -> None:
        next_check = 0.0
        try:
            channel.send(self._control, "ready")
            while True:
                if select.select([self._control], [], [], WATCH_SECONDS if self._watched else None)[0]:
                    request = channel.receive(self._control)
                    answer = self._end(request["end"]) if "end" in request else self._start(StartRequest(**request))
                    channel.send(self._control, answer)
                if self._watched and time.monotonic() >= next_check:
                    self._enforce_limits()
                    next_check = time.monotonic() + WATCH_SECONDS
        except (EOFError, ConnectionError):
            for pid in list(self._children):
                self._end(pid)

    def _start(self, start: StartRequest) -> int:
        _, (descriptor,), _, _ = socket.recv_fds(self._control, 1, 1)
        if (pid := os.fork()) == 0:
            self._control.close()
            _become_worker(socket.socket(fileno=descriptor), start, self._installed)
        os.close(descriptor)
        self._children.add(pid)
        if start.confinement and start.confinement.limits:
            self._watched[pid] = (start.folder, start.confinement.limits)
        return pid

    def _end(self, pid: int) -> tuple[int, str | None]:
        """Ends a worker and its descendants. A worker that had already died keeps its own exit code."""
        self._children.discard(pid)
        self._watched.pop(pid, None)
        _kill(pid)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), self._breaches.pop(pid, None)

    def _enforce_limits(self) -> None:
        for pid, breach in find_breaches(self._watched).items():
            self._breaches[pid] = breach
            del self._watched[pid]
            _kill(pid)


def main() -> None:
    # A job scheduler sends SIGTERM to every process. The caller then ends the workers, so no kernel is blamed.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    control = socket.socket(fileno=int(sys.argv[1]))
    gc.disable()  # importing torch makes little garbage, and many objects to scan
    _preload()
    installed = installed_files(project=Path(sys.argv[3])) if sys.platform == "linux" else FileAccess()
    gc.freeze()  # or each fork's first collection would copy every page of torch's objects
    gc.enable()
    _Server(control, installed).serve()
    shutil.rmtree(sys.argv[2], ignore_errors=True)  # the caller may have been killed
    os._exit(0)  # torch takes most of a second to unload


def _preload() -> None:
    """Imports what would otherwise cost a second or more in each fork.

    torch.utils.cpp_extension must stay out: it starts CUDA, and a later fork could not use the GPU.
    """
    import kernelkiln.evaluator.building.compilers
    import kernelkiln.evaluator.building.dry_run
    import kernelkiln.evaluator.emulation.workers
    import kernelkiln.evaluator.inspection.inspector
    import kernelkiln.evaluator.kernelbench.worker
    import kernelkiln.evaluator.tuning.worker  # noqa: F401
    from kernelkiln.runtime import ToolchainError, torch_compat
    from kernelkiln.runtime.toolchain import find_toolchain

    torch_compat.preload_compiler()
    with contextlib.suppress(ToolchainError):  # the worker that needs it will say so
        find_toolchain()
        importlib.import_module("cuda.bindings.driver")


def _kill(pid: int) -> None:
    for kill in (os.kill, os.killpg):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)


def _become_worker(connection: socket.socket, start: StartRequest, installed: FileAccess) -> NoReturn:
    try:
        os.setsid()
        if sys.platform == "linux":
            libc().prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        with (start.folder / LOG_FILE).open("ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        os.chdir(start.folder / SCRATCH)
        if start.confinement:
            confine(start.confinement, installed, start.folder.parent)
        channel.answer_to(connection)
        worker = pkgutil.resolve_name(start.factory)()
        methods = functools.cache(lambda name: validate_call(getattr(worker, name)))
        while True:
            request = channel.receive(connection)
            channel.send(connection, _answer(methods, **request))
    except EOFError:
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _answer(methods: Callable[[str], Any], method: str, args: list[Any], kwargs: dict[str, Any]) -> dict[str, object]:
    try:
        return {"value": methods(method)(*args, **kwargs)}
    except Fault as fault:
        return {"fault": [fault.status, fault.reason, fault.code]}
    except SetupError as error:
        return {"failure": [str(error), code_of(error)]}
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{method}, {Path(frame.filename).name} line {frame.lineno}"
        return {"failure": [f"The evaluator failed ({where}): {type(error).__name__}: {error}", code_of(error)]}


def confine(confinement: Confinement, installed: FileAccess, server_folder: Path) -> None:
    """Sets a new worker's variables and limits, and enters its sandbox. The working folder must be its scratch."""
    scratch = Path.cwd()
    os.environ.update(TRITON_CACHE | dict.fromkeys(SCRATCH_FOLDERS, str(scratch)))
    tempfile.tempdir = None
    if confinement.limits:
        _limit(confinement.limits)

    link_modules(confinement.modules, links := scratch.with_name("modules"))
    for entry in sys.path:  # or Python would still find modules there that can no longer be read
        sys.path_importer_cache.pop(entry, None)
    sys.path.insert(0, str(links))
    os.environ["PYTHONPATH"] = os.pathsep.join([str(links), os.environ["PYTHONPATH"]])

    worker_files = FileAccess(
        writable=(scratch, *(_keep_compiled_graphs() if confinement.keeps_compiled_graphs else ())),
        readable=(links, _made(server_folder / "tile")),
        readable_by_name=tuple(_made(root / name) for root in (cache_folder(), server_folder) for name in BUILD_CACHES),
    )
    if name := confinement.modules.task_folder:
        os.environ[FOLDER_VARIABLE] = str(server_folder / name)
        worker_files |= FileAccess(readable=(server_folder / name,))
    sandbox = confinement.sandbox
    access = sandbox.access | confinement.modules.access | installed | devices() | worker_files
    sandbox.model_copy(update={"access": access}).enter()


def _limit(limits: Limits) -> None:
    # The server checks sizes only now and then, and one write could fill the disk before its next check.
    for limit, size in ((resource.RLIMIT_FSIZE, 2 * limits.scratch_bytes), (resource.RLIMIT_CORE, 0)):
        with contextlib.suppress(ValueError):  # the limit is already lower
            resource.setrlimit(limit, (size, size))
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def _keep_compiled_graphs() -> list[Path]:
    """Gives torch.compile a lasting cache. It is not torch's own, whose code the user's programs load unconfined."""
    if not os.access(folder := _made(cache_folder() / "torch_compile"), os.W_OK):
        return []
    os.environ.update(dict.fromkeys(COMPILE_CACHES, str(folder)))
    return [folder]


def _made(folder: Path) -> Path:
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder


if __name__ == "__main__":
    main()
