"""Who is to blame for an exception in a worker, and how to word it."""

import contextlib
import traceback
from collections.abc import Iterator
from pathlib import Path

from kernelkiln.errors import SetupError
from kernelkiln.records import LAUNCHER_FILE, Environment, Refused, Verdict

TASK_FILE = "task.py"
MAX_REASON_CHARACTERS = 6000

CUDA_FAULTS = {
    "illegal memory access": "A kernel used a null or stray pointer, or an index far out of bounds.",
    "misaligned address": "A vector load or store, such as a float4, met an address that its width does not divide.",
}
CONFINED_TASK = (
    "\nA task runs confined, with no network. To let it and its kernels read a file, name that in KERNELKILN_READABLE."
)
NO_MEMORY = "The GPU ran out of memory for the task {}: another process holds it, or the task is too large."


class CannotBuild(SetupError):
    """This machine lacks the tools for one kernel's form."""


class MemoryTaken(SetupError):
    """Another program holds the GPU memory that a job needs, so the job may succeed later."""


class Refusal(Exception):
    """The kernel, or with `bad_task` the task, is at fault."""

    def __init__(self, status: Refused, reason: str) -> None:
        if len(reason) > MAX_REASON_CHARACTERS:
            reason = reason[:MAX_REASON_CHARACTERS] + "\n[cut]"
        super().__init__(reason)
        self.status, self.reason = status, reason

    def verdict(self, environment: Environment | None = None) -> Verdict:
        return Verdict(status=self.status, reason=self.reason, environment=environment)


@contextlib.contextmanager
def blame(status: Refused) -> Iterator[None]:
    """Turns whatever the code inside raises into a refusal, unless the machine is at fault."""
    from kernelkiln.runtime import CompileError, ToolchainError

    try:
        yield
    except (Refusal, SetupError):
        raise
    except ToolchainError as error:
        raise SetupError(str(error)) from None
    except CompileError as error:
        raise Refusal("compile_error", str(error)) from None
    except (Exception, SystemExit) as error:
        from_compiler = isinstance(error, SyntaxError) or type(error).__module__.startswith("triton.compiler")
        if status == "bad_task":
            raise Refusal(status, describe(error) + CONFINED_TASK * isinstance(error, PermissionError)) from None
        raise Refusal("compile_error" if from_compiler else status, describe(error)) from None


def describe(error: BaseException) -> str:
    """The error and the user's lines that led to it, without our frames or this machine's paths."""
    if isinstance(error, SyntaxError) and error.filename:
        return f"{Path(error.filename).name}, line {error.lineno}: SyntaxError: {error.msg}"
    message = str(error).replace(f"{Path.cwd()}/", "").strip()
    if type(error).__module__.startswith("triton.compiler") and error.__cause__:
        message += f"\n{error.__cause__}"
    if message.startswith("CUDA error"):
        message = message.splitlines()[0]  # torch appends advice on debugging torch itself
        message += "".join(f". {cause}" for sign, cause in CUDA_FAULTS.items() if sign in message)
    if isinstance(error, ModuleNotFoundError):
        message += (
            ". Install it; or if it is a file of yours, copy what is needed from it, since each file stands alone."
        )
    frames = traceback.extract_tb(error.__traceback__)
    if frames and Path(frames[-1].filename).match("torch/cuda/*.py") and not message.startswith("CUDA"):
        message += " (in torch.cuda)"
    return f"{type(error).__name__}: {message}{users_frames(frames)}"


def users_frames(frames: traceback.StackSummary) -> str:
    own = {TASK_FILE, str(Path.cwd() / LAUNCHER_FILE)}
    return "".join(
        f"\n  at {Path(frame.filename).name}, line {frame.lineno}" + (f": {frame.line}" if frame.line else "")
        for frame in reversed(frames)
        if frame.filename in own
    )
