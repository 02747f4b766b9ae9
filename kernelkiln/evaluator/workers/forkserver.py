"""A process that has imported torch and never touched CUDA, and forks a worker on request.

A fork reaches its first kernel in a fraction of the time that a new process takes. Each worker is an
object whose methods are called by JSON messages.
"""

import contextlib
import ctypes
import importlib
import os
import pkgutil
import shutil
import signal
import socket
import sys
import traceback
from pathlib import Path
from typing import Any, NoReturn

from pydantic import validate_call

from kernelkiln.errors import SetupError
from kernelkiln.evaluator.faults import Refusal
from kernelkiln.evaluator.workers import channel
from kernelkiln.evaluator.workers.client import LOG_FILE

# torch imports these at first use, which would cost a second or more in each fork.
# torch.utils.cpp_extension must stay out: it starts CUDA, and a later fork could not use the GPU.
PRELOADED = (
    "torch._dynamo",
    "torch._inductor.config",
    "kernelkiln.evaluator.building.builder",
    "kernelkiln.evaluator.contestant",
    "kernelkiln.evaluator.referee",
)
PR_SET_PDEATHSIG = 1


def main() -> None:
    control = socket.socket(fileno=int(sys.argv[1]))
    _preload()
    channel.send(control, "ready")
    children: set[int] = set()
    try:
        while True:
            request = channel.receive(control)
            if "end" in request:
                children.discard(request["end"])
                channel.send(control, _end(request["end"]))
                continue
            _, (descriptor,), _, _ = socket.recv_fds(control, 1, 1)
            if (pid := os.fork()) == 0:
                control.close()
                _become_worker(socket.socket(fileno=descriptor), request["start"], request["folder"])
            os.close(descriptor)
            children.add(pid)
            channel.send(control, pid)
    except (EOFError, ConnectionError):
        for pid in children:
            _end(pid)
    shutil.rmtree(sys.argv[2], ignore_errors=True)  # the caller may have been killed
    os._exit(0)  # torch takes most of a second to unload


def _preload() -> None:
    for name in PRELOADED:
        importlib.import_module(name)
    from kernelkiln.runtime import ToolchainError
    from kernelkiln.runtime.toolchain import find_toolchain

    with contextlib.suppress(ToolchainError):  # the worker that needs it will say so
        find_toolchain()
        importlib.import_module("cuda.bindings.driver")


def _end(pid: int) -> int:
    """Ends a worker and what it started. The exit code is that of its own death, if it had one."""
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _become_worker(connection: socket.socket, role: str, folder: str) -> NoReturn:
    try:
        os.setsid()
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        os.chdir(folder)
        with Path(LOG_FILE).open("ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        worker = pkgutil.resolve_name(role)()
        while True:
            request = channel.receive(connection)
            channel.send(connection, _answer(worker, request["method"], request["arguments"]))
    except EOFError:
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _answer(worker: object, method: str, arguments: dict[str, Any]) -> dict[str, object]:
    try:
        return {"value": validate_call(getattr(worker, method))(**arguments)}
    except Refusal as refusal:
        return {"refusal": [refusal.status, refusal.reason]}
    except SetupError as error:
        return {"failure": str(error)}
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{method}, {Path(place.filename).name} line {place.lineno}"
        return {"failure": f"The evaluator failed ({where}): {type(error).__name__}: {error}"}


if __name__ == "__main__":
    main()
