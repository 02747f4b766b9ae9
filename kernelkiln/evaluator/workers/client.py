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
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Generic, Self

from pydantic import TypeAdapter

from kernelkiln.errors import OutOfTime, SetupError
from kernelkiln.evaluator.confinement import protections
from kernelkiln.evaluator.confinement.allowlist import TaskModules, modules_for
from kernelkiln.evaluator.confinement.landlock import FileAccess
from kernelkiln.evaluator.confinement.sandbox import SHARED_MEMORY, Sandbox, find_support
from kernelkiln.evaluator.faults import Fault, MachineFault, shortage_in
from kernelkiln.evaluator.task_folder import TaskFolders, folder_name
from kernelkiln.evaluator.workers import channel
from kernelkiln.evaluator.workers.calls import Api, RemoteCall, import_name, proxy
from kernelkiln.evaluator.workers.limits import LOG_FILE, SCRATCH, Limits
from kernelkiln.records import FaultCode, Record, Refused, Task
from kernelkiln.tasks.neighbours import module_paths

FORK_SERVER = "kernelkiln.evaluator.workers.forkserver"
LOG_TAIL_BYTES = 1500
# The time limit on a call to a trusted worker. It is far above even torch.compile's tuning of a whole network.
HARNESS_SECONDS = 1800

# Workers run a model's code, so they inherit no secret. Of CUDA's, torch's and Triton's variables they get only those
# that say where things are and how memory is allocated. Others, such as CUDA_LAUNCH_BLOCKING, NVIDIA_TF32_OVERRIDE and
# TORCHDYNAMO_DISABLE, would change the times or the results of baselines that are then cached.
INHERITED = re.compile(
    r"PATH|HOME|USER|LOGNAME|LANG|TMPDIR|CC|CXX|CPATH|LIBRARY_PATH|CONDA_PREFIX|XDG_CACHE_HOME"
    r"|KERNELKILN_(CACHE|NVCC)|(LC|LD|DYLD|OMP|MKL|OPENBLAS)_.*|PYTHON.*"
    r"|(CUDA|NVIDIA|TRITON|TORCH|TORCHINDUCTOR)_(.*_)?(HOME|PATH|DIR|ROOT)"
    r"|(CUDA|NVIDIA)_VISIBLE_DEVICES|CUDA_DEVICE_ORDER|NVIDIA_DRIVER_CAPABILITIES"
    r"|PYTORCH_(CUDA_)?ALLOC_CONF|TORCHINDUCTOR_COMPILE_THREADS"
)
SECRET = re.compile(r"KEY|TOKEN|SECRET|PASSW|CREDENTIAL")

_adapter = functools.cache(TypeAdapter)


class Confinement(Record):
    sandbox: Sandbox
    """The fork server adds the installed files, the build caches and the worker's scratch folder."""
    modules: TaskModules
    limits: Limits | None = None
    keeps_compiled_graphs: bool = False


class StartRequest(Record):
    factory: str
    """The module:name of what makes the object whose methods the worker serves."""
    folder: Path
    confinement: Confinement | None


class WorkerLost(MachineFault):
    """A worker died, hung or broke a limit. That is the machine's fault unless the caller knows better."""

    def __init__(self, how: str, status: Refused = "crashed", code: FaultCode | None = None) -> None:
        super().__init__(f"A worker process {how}", code)
        self.how, self.status = how, status


class WorkerFailed(MachineFault):
    """A worker reported that the machine or the evaluator is at fault."""


def modules_of(task: Task | None) -> TaskModules:
    """Finds what a worker for this task may import and read. Tasks with the same result can share a worker."""
    if not task:
        return modules_for("")
    found = modules_for(
        "\n".join([task.source, *task.files.values(), *task.baselines.values()]), (*module_paths(task),)
    )
    return found.model_copy(update={"task_folder": folder_name(task)})


def worker_environment() -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if INHERITED.fullmatch(name) and not SECRET.search(name)}
    # A worker has its own working folder, so these paths must be absolute.
    if cache := kept.get("KERNELKILN_CACHE"):
        kept["KERNELKILN_CACHE"] = str(Path(cache).resolve())
    if os.sep in (nvcc := kept.get("KERNELKILN_NVCC", "")):
        kept["KERNELKILN_NVCC"] = str(Path(nvcc).expanduser().absolute())
    return {
        # A confined worker cannot connect to an MPS daemon. With none found here, CUDA uses the GPU directly.
        "CUDA_MPS_PIPE_DIRECTORY": "/nonexistent",
        **kept,
        "PYTHONPATH": os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path),
    }


class ForkServer:
    """Starts the fork server's process, and asks it for workers. Threads may share one."""

    def __init__(self, limits: Limits, device: str | None = None, own_tasks: bool = False) -> None:
        """`device` is the one GPU that its workers see, as CUDA_VISIBLE_DEVICES names it.

        `own_tasks` says that its tasks come from the user's files, and so may run where they cannot be confined.
        """
        if os.name != "posix":
            raise SetupError("Checking tasks and kernels needs Linux or macOS. On Windows, use WSL.")
        self._readable, self._support, self._own_tasks = protections.named_readable(), find_support(), own_tasks
        self.deadline = math.inf
        """Past this monotonic time, a call raises OutOfTime."""
        self.folder = Path(tempfile.mkdtemp(prefix="kernelkiln-")).resolve()
        self._limits, self._lock, self._task_folders = limits, threading.Lock(), TaskFolders(self.folder)
        self._control, child_end = socket.socketpair()
        self._ready = self._closing = False
        with child_end, (self.folder / LOG_FILE).open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", FORK_SERVER, str(child_end.fileno()), self.folder, Path.cwd()],
                pass_fds=[child_end.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=worker_environment() | ({"CUDA_VISIBLE_DEVICES": device} if device else {}),
                cwd=self.folder,
                start_new_session=True,  # Ctrl-C is the caller's to handle
            )

    def start(self, factory: Callable[[], Api]) -> "Worker[Api]":
        """Starts an unconfined worker. No code of a task's or a kernel's may run in it."""
        return self._start(factory, None)

    def start_for_task(
        self, factory: Callable[[], Api], task: Task | None, keeps_compiled_graphs: bool = False
    ) -> "Worker[Api]":
        """Starts a confined worker, without resource limits, for a task's code, which may come from a run file."""
        if not self._own_tasks:
            protections.refuse_unless_allowed(self.gaps)
        access = FileAccess(writable_by_name=(SHARED_MEMORY,), readable=self._readable)
        sandbox, modules = Sandbox(means=self._support, access=access), self._modules_of(task)
        confinement = Confinement(sandbox=sandbox, modules=modules, keeps_compiled_graphs=keeps_compiled_graphs)
        return self._start(factory, confinement)

    def start_confined(
        self,
        factory: Callable[[], Api],
        task: Task | None = None,
        *,
        writable: Sequence[Path] = (),
        writable_at_first: Sequence[Path] = (),
        hosts_tool: bool = False,
    ) -> "Worker[Api]":
        """Starts a worker for a kernel's code, or a compiler that reads it. It can import what `task` imports."""
        protections.refuse_unless_allowed(self.gaps)
        sandbox = Sandbox(
            means=self._support,
            access=FileAccess(writable=tuple(writable), readable=self._readable),
            writable_at_first=tuple(writable_at_first),
            hosts_tool=hosts_tool,
        )
        return self._start(factory, Confinement(sandbox=sandbox, modules=self._modules_of(task), limits=self._limits))

    def start_for_model(
        self, factory: Callable[[], Api], modules: TaskModules, access: FileAccess, has_limits: bool
    ) -> "Worker[Api]":
        """Starts a confined worker for a whole model. It can import `modules`."""
        protections.refuse_unless_allowed(self.gaps)
        sandbox = Sandbox(means=self._support, access=access | FileAccess(readable=self._readable))
        limits = self._limits if has_limits else None
        return self._start(factory, Confinement(sandbox=sandbox, modules=modules, limits=limits))

    @functools.cached_property
    def gaps(self) -> list[str]:
        """The protections that do not hold on this machine, as a confined worker finds by trying."""
        sandbox = Sandbox(means=self._support, access=FileAccess())
        confinement = Confinement(sandbox=sandbox, modules=modules_of(None))
        with self._start(protections.ConfinementTester, confinement) as tester:
            (dummy := tester.scratch.with_name("dummy")).write_text("dummy")
            return tester.api.gaps(dummy)

    def end(self, pid: int) -> tuple[int, str | None] | None:
        """Ends a worker, and returns its exit code and any limit that it broke. None if the server is gone."""
        with self._lock:
            try:
                channel.send(self._control, {"end": pid})
                code, breach = channel.receive(self._control)
            except (EOFError, OSError, TypeError, ValueError):
                if not self._closing:  # the server died, so it cannot end the worker's processes
                    with contextlib.suppress(OSError):
                        os.killpg(pid, signal.SIGKILL)
                return None
        return code, breach

    def check_deadline(self) -> None:
        if time.monotonic() >= self.deadline:
            raise OutOfTime

    def close(self) -> None:
        self._closing = True
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)  # the server then ends its workers and exits
        if not self._ready:
            self._process.kill()
        self._process.wait()
        self._control.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _modules_of(self, task: Task | None) -> TaskModules:
        self._task_folders.of(task)
        return modules_of(task)

    def _start(self, factory: Callable[[], Api], confinement: Confinement | None) -> "Worker[Api]":
        parent_end, child_end = socket.socketpair()
        with child_end, self._lock:
            try:
                folder = Path(tempfile.mkdtemp(dir=self.folder))
                (folder / SCRATCH).mkdir()
                if not self._ready:
                    channel.receive(self._control, min(self.deadline, time.monotonic() + HARNESS_SECONDS))
                    self._ready = True
                request = StartRequest(factory=import_name(factory), folder=folder, confinement=confinement)
                channel.send(self._control, request)
                socket.send_fds(self._control, [b"."], [child_end.fileno()])
                return Worker(self, factory, channel.receive(self._control), parent_end, folder)
            except (EOFError, OSError):
                parent_end.close()
                self.check_deadline()
                last_line = _log_tail(self.folder).rpartition("\n")[2]
                raise SetupError(f"The worker processes could not start. {last_line}") from None


class Worker(Generic[Api]):
    """A handle to one worker process. A call of an `api` method runs there, and raises its Fault or SetupError here."""

    def __init__(
        self, server: ForkServer, factory: Callable[[], Api], pid: int, connection: socket.socket, folder: Path
    ) -> None:
        self._server, self._pid, self._connection, self._folder = server, pid, connection, folder
        self.scratch, self.ended = folder / SCRATCH, False
        self.factory, self.api = factory, proxy(factory, self.send)
        self.seconds: float = HARNESS_SECONDS
        """The time limit on each call."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def send(self, call: RemoteCall) -> Any:
        return self.read(self.exchange(call.message, self.seconds), call.returns)

    def exchange(self, message: object, seconds: float) -> dict[str, Any]:
        self._server.check_deadline()
        try:
            channel.send(self._connection, message)
            return dict(channel.receive(self._connection, min(time.monotonic() + seconds, self._server.deadline)))
        except TimeoutError:
            self.end()
            self._server.check_deadline()
            raise WorkerLost(f"did not finish within {seconds:g} s.", "timeout") from None
        except (EOFError, OSError):
            raise self._exit_error() from None
        except (ValueError, TypeError, RecursionError):
            raise self._malformed() from None

    def read(self, answer: dict[str, Any], returns: Any, key: str = "value") -> Any:
        try:
            if "fault" in answer:
                raise Fault(*_adapter(tuple[Refused, str, FaultCode | None]).validate_python(answer["fault"]))
            if "failure" in answer:
                raise WorkerFailed(*_adapter(tuple[str, FaultCode | None]).validate_python(answer["failure"]))
            return _adapter(returns).validate_python(answer[key])
        except (ValueError, KeyError):
            raise self._malformed() from None

    def end(self) -> tuple[int, str | None] | None:
        """Ends the worker's processes, and leaves its files until `close`."""
        if self.ended:
            return None
        self.ended = True
        with self._connection:
            return self._server.end(self._pid)

    def close(self) -> None:
        self.end()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _exit_error(self) -> SetupError:
        if (ending := self.end()) is None:
            return SetupError("The process that starts the workers was killed.")
        code, breach = ending
        if breach:
            return WorkerLost(f"{breach}.", "rejected")
        how = f"exited with status {code}"
        if code < 0:
            how = f"was killed by {signal.Signals(-code).name if -code in set(signal.Signals) else 'a signal'}"
        output = _log_tail(self._folder)
        cause: FaultCode | None = shortage_in(output) or ("killed" if code == -signal.SIGKILL else None)
        return WorkerLost(f"{how}." + (f" Its last output:\n{output}" if output else ""), code=cause)

    def _malformed(self) -> WorkerLost:
        self.end()
        return WorkerLost("sent a malformed message.")


def _log_tail(folder: Path) -> str:
    with contextlib.suppress(OSError), (folder / LOG_FILE).open("rb") as log:
        log.seek(max(0, log.seek(0, os.SEEK_END) - LOG_TAIL_BYTES))
        return log.read().decode(errors="replace").replace(f"{folder / SCRATCH}/", "").strip()
    return ""
