"""A process that has imported torch and never touched CUDA, and forks a worker on request.

A fork reaches its first kernel in a fraction of the time that a new process takes. Each worker is an
object whose methods are called by JSON messages.
"""

import contextlib
import functools
import gc
import importlib
import os
import pkgutil
import select
import shutil
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from pydantic import validate_call

from kernelkiln.errors import SetupError
from kernelkiln.evaluator.confinement.installed import installed_files
from kernelkiln.evaluator.confinement.landlock import FileAccess
from kernelkiln.evaluator.confinement.libc import libc
from kernelkiln.evaluator.faults import Fault, code_of
from kernelkiln.evaluator.workers import channel
from kernelkiln.evaluator.workers.client import StartRequest
from kernelkiln.evaluator.workers.confining import confine
from kernelkiln.evaluator.workers.limits import LOG_FILE, SCRATCH, Limits, first_breaches

PR_SET_PDEATHSIG = 1
WATCH_SECONDS = 0.2


class _Server:
    def __init__(self, control: socket.socket, installed: FileAccess) -> None:
        self._control, self._installed = control, installed
        self._children: set[int] = set()
        self._watched: dict[int, tuple[Path, Limits]] = {}
        self._breaches: dict[int, str] = {}

    def serve(self) -> None:
        next_look = 0.0
        try:
            channel.send(self._control, "ready")
            while True:
                if select.select([self._control], [], [], WATCH_SECONDS if self._watched else None)[0]:
                    request = channel.receive(self._control)
                    answer = self._end(request["end"]) if "end" in request else self._start(StartRequest(**request))
                    channel.send(self._control, answer)
                if self._watched and time.monotonic() >= next_look:
                    self._enforce_limits()
                    next_look = time.monotonic() + WATCH_SECONDS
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
        """Ends a worker and what it started. The exit code is that of its own death, if it had one."""
        self._children.discard(pid)
        self._watched.pop(pid, None)
        _kill(pid)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), self._breaches.pop(pid, None)

    def _enforce_limits(self) -> None:
        for pid, words in first_breaches(self._watched).items():
            self._breaches[pid] = words
            del self._watched[pid]
            _kill(pid)


def main() -> None:
    # A job scheduler sends it to every process. The caller then ends the workers, and no kernel is blamed for it.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    control = socket.socket(fileno=int(sys.argv[1]))
    _preload()
    installed = installed_files(project=Path(sys.argv[3])) if sys.platform == "linux" else FileAccess()
    gc.freeze()  # or each fork's first collection would copy every page of torch's objects
    _Server(control, installed).serve()
    shutil.rmtree(sys.argv[2], ignore_errors=True)  # the caller may have been killed
    os._exit(0)  # torch takes most of a second to unload


def _preload() -> None:
    """Imports what would otherwise cost a second or more in each fork.

    torch.utils.cpp_extension must stay out: it starts CUDA, and a later fork could not use the GPU.
    """
    import torch._dynamo
    import torch._inductor.config  # noqa: F401

    import kernelkiln.evaluator.building.compilers
    import kernelkiln.evaluator.building.dry_run
    import kernelkiln.evaluator.emulation.workers
    import kernelkiln.evaluator.inspection.inspector
    import kernelkiln.evaluator.kernelbench.worker
    import kernelkiln.evaluator.tuning.worker  # noqa: F401
    from kernelkiln.runtime import ToolchainError
    from kernelkiln.runtime.toolchain import find_toolchain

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
        place = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{method}, {Path(place.filename).name} line {place.lineno}"
        return {"failure": [f"The evaluator failed ({where}): {type(error).__name__}: {error}", code_of(error)]}


if __name__ == "__main__":
    main()
