"""The caller's side of the worker processes: starting them, calling them and ending them."""

import contextlib
import functools
import math
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Self, TypeVar, overload

from pydantic import TypeAdapter

from kernelkiln.errors import OutOfTime, SetupError
from kernelkiln.evaluator.faults import Refusal
from kernelkiln.evaluator.workers import channel
from kernelkiln.records import Refused

Result = TypeVar("Result")

LOG_FILE = "worker.log"
LOG_TAIL_BYTES = 1500
# Far above any honest step, torch.compile's tuning of a whole network included.
HARNESS_SECONDS = 1800

# Workers run a model's code, so they inherit what torch and the compilers need and no secret.
INHERITED = re.compile(
    r"PATH|HOME|USER|LOGNAME|LANG|TMPDIR|CC|CXX|CPATH|LIBRARY_PATH|CONDA_PREFIX|XDG_CACHE_HOME"
    r"|KERNELKILN_CACHE|(LC|LD|DYLD|CUDA|NVIDIA|OMP|MKL|OPENBLAS|PYTORCH|TRITON)_.*|(TORCH|PYTHON).*"
)
SECRET = re.compile(r"KEY|TOKEN|SECRET|PASSW|CREDENTIAL")

_adapter = functools.cache(TypeAdapter)


class WorkerLost(SetupError):
    """A worker died or hung. That is the machine's fault unless the caller knows better."""

    def __init__(self, how: str, timed_out: bool = False) -> None:
        super().__init__(f"A worker process {how}")
        self.how, self.timed_out = how, timed_out


def worker_environment() -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if INHERITED.fullmatch(name) and not SECRET.search(name)}
    if cache := kept.get("KERNELKILN_CACHE"):
        kept["KERNELKILN_CACHE"] = str(Path(cache).resolve())  # workers have working folders of their own
    return {
        # Inductor's pool of compile processes takes longer to start than our few kernels to compile.
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        **kept,
        "PYTHONPATH": os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path),
    }


class ForkServer:
    def __init__(self) -> None:
        if os.name != "posix":
            raise SetupError("Checking tasks and kernels needs Linux or macOS. On Windows, use WSL.")
        self.deadline = math.inf
        """Past this monotonic time, a call raises OutOfTime."""
        self._folder = Path(tempfile.mkdtemp(prefix="kernelkiln-"))
        self._control, theirs = socket.socketpair()
        self._ready = False
        with theirs, (self._folder / LOG_FILE).open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "kernelkiln.evaluator.workers.forkserver", str(theirs.fileno()), self._folder],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=worker_environment(),
                cwd=self._folder,
                start_new_session=True,  # Ctrl-C is the caller's to handle
            )

    def start(self, role: str) -> "Worker":
        """`role` is a class, as module:name."""
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                if not self._ready:
                    channel.receive(self._control, min(self.deadline, time.monotonic() + HARNESS_SECONDS))
                    self._ready = True
                channel.send(self._control, {"start": role, "folder": str(folder)})
                socket.send_fds(self._control, [b"."], [theirs.fileno()])
                return Worker(self, channel.receive(self._control), ours, folder)
            except (EOFError, OSError):
                ours.close()
                self.check_deadline()
                last_line = _log_tail(self._folder).rpartition("\n")[2]
                raise SetupError(f"The worker processes could not start. {last_line}") from None

    def end(self, pid: int) -> int | None:
        try:
            channel.send(self._control, {"end": pid})
            return int(channel.receive(self._control))
        except (EOFError, OSError, ValueError):
            return None

    def check_deadline(self) -> None:
        if time.monotonic() >= self.deadline:
            raise OutOfTime

    def close(self) -> None:
        self._control.close()  # on which the server ends its workers and leaves
        if not self._ready:
            self._process.kill()
        self._process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)


class Worker:
    def __init__(self, server: ForkServer, pid: int, connection: socket.socket, folder: Path) -> None:
        self._server, self._pid, self._connection, self._folder = server, pid, connection, folder
        self._ended = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @overload
    def call(self, method: str, returns: type[Result], seconds: float = ..., /, **arguments: object) -> Result: ...
    @overload
    def call(self, method: str, returns: Any = None, seconds: float = ..., /, **arguments: object) -> Any: ...
    def call(self, method: str, returns: Any = None, seconds: float = HARNESS_SECONDS, /, **arguments: object) -> Any:
        """Calls the worker's method. Its Refusal or SetupError is raised here."""
        self._server.check_deadline()
        try:
            channel.send(self._connection, {"method": method, "arguments": arguments})
            answer = channel.receive(self._connection, min(time.monotonic() + seconds, self._server.deadline))
            if "refusal" in answer:
                raise Refusal(*_adapter(tuple[Refused, str]).validate_python(answer["refusal"]))
            if "failure" in answer:
                raise SetupError(str(answer["failure"]))
            return _adapter(returns).validate_python(answer["value"])
        except TimeoutError:
            self._end()
            self._server.check_deadline()
            raise WorkerLost(f"did not finish within {seconds:g} s.", timed_out=True) from None
        except (EOFError, OSError):
            code = self._end()
            if code is None:
                raise SetupError("The process that starts the workers was killed.") from None
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            output = _log_tail(self._folder)
            raise WorkerLost(f"{how}." + (f" Its last output:\n{output}" if output else "")) from None
        except (ValueError, TypeError, KeyError):
            self._end()
            raise WorkerLost("sent a message that makes no sense.") from None

    def close(self) -> None:
        self._end()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _end(self) -> int | None:
        if self._ended:
            return None
        self._ended = True
        with self._connection:
            return self._server.end(self._pid)


class Suspect:
    """A worker while it runs a kernel's code: the calls share one time limit, and a death is a verdict."""

    def __init__(self, worker: Worker, seconds: float) -> None:
        self._worker, self._limit, self._left = worker, seconds, seconds

    def call(self, method: str, returns: Any = None, /, **arguments: object) -> Any:
        began = time.monotonic()
        try:
            return self._worker.call(method, returns, self._left, **arguments)
        except WorkerLost as lost:
            if lost.timed_out:
                raise Refusal("timeout", f"It did not finish within {self._limit:g} s.") from None
            raise Refusal("crashed", f"Its process {lost.how}") from None
        finally:
            self._left -= time.monotonic() - began


def _log_tail(folder: Path) -> str:
    with contextlib.suppress(OSError), (folder / LOG_FILE).open("rb") as log:
        log.seek(max(0, log.seek(0, os.SEEK_END) - LOG_TAIL_BYTES))
        return log.read().decode(errors="replace").replace(f"{folder}/", "").strip()
    return ""
