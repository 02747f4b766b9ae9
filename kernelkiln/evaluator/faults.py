"""Turns an exception in a worker into a fault of the kernel, the task or the machine, with a reason and a code."""

import contextlib
import re
import traceback
from collections.abc import Iterator
from pathlib import Path

from kernelkiln.errors import SetupError
from kernelkiln.evaluator.task_folder import path_in_folder, without_folder
from kernelkiln.records import LAUNCHER_FILE, Environment, FaultCode, Refused, Verdict

TASK_FILE = "task.py"
MAX_REASON_CHARACTERS = 6000

CUDA_FAULTS = {
    "illegal memory access": "A kernel used a null or stray pointer, or an index far out of bounds.",
    "misaligned address": "A vector load or store, such as a float4, met an address that its width does not divide.",
}
CONFINED_TASK = (
    "\nA task runs confined, with no network. To let it and its kernels read a file, name that in KERNELKILN_READABLE."
)
MISSING_MODULE = ". Install it; or if it is a file of yours, put it beside the task's, and have the task import it."
MISSING_FILE = (
    "\nA task has only the files in its folder whose names it spells out, and it finds them through __file__, as in "
    'Path(__file__).with_name("table.npy"). The name needs a suffix, and cannot start with a dot.'
)
# torch, the driver, cuBLAS and compilers report these in text alone.
SHORTAGES: dict[FaultCode, re.Pattern[str]] = {
    "disk_full": re.compile("No space left on device"),
    "out_of_memory": re.compile("out.?of.?memory|ALLOC_FAILED", re.IGNORECASE),
}


class MachineFault(SetupError):
    """The machine or the evaluator failed, and neither the kernel nor the task is to blame."""

    def __init__(self, reason: str, code: FaultCode | None = None) -> None:
        super().__init__(reason)
        self.reason, self.code = reason, code


class CannotBuild(SetupError):
    """This machine lacks the tools for one kernel's form."""


class MemoryTaken(SetupError):
    """Another program holds the GPU memory that a job needs, so the job may succeed later."""


class Fault(Exception):
    """The kernel, or with `bad_task` the task, is at fault."""

    def __init__(
        self, status: Refused, reason: str, code: FaultCode | None = None, error: BaseException | None = None
    ) -> None:
        """`error` is the exception behind the fault. It stays in the process that raised it."""
        if len(reason) > MAX_REASON_CHARACTERS:
            reason = reason[:MAX_REASON_CHARACTERS] + "\n[cut]"
        super().__init__(reason)
        self.status, self.reason, self.code, self.error = status, reason, code, error
        self.first_reason = reason
        """The reason as this process first had it, before `but` added the shape or other context."""

    def but(self, status: Refused | None = None, reason: str | None = None) -> "Fault":
        """Returns a copy with another status or reason, and the same code."""
        copy = Fault(status or self.status, reason or self.reason, self.code, self.error)
        copy.first_reason = self.first_reason
        return copy

    def verdict(self, environment: Environment | None = None) -> Verdict:
        return Verdict(status=self.status, reason=self.reason, code=self.code, environment=environment)


@contextlib.contextmanager
def blame(status: Refused) -> Iterator[None]:
    """Turns whatever the code inside raises into a Fault with this status, unless the machine is at fault."""
    from kernelkiln.runtime import CompileError, ToolchainError  # this loads torch, which the caller must not

    try:
        yield
    except (Fault, SetupError):
        raise
    except ToolchainError as error:
        raise MachineFault(str(error), code_of(error)) from None
    except CompileError as error:
        raise Fault("compile_error", str(error), code_of(error)) from None
    except (Exception, SystemExit) as error:
        reason = describe(error)
        if status == "bad_task":
            reason += CONFINED_TASK if isinstance(error, PermissionError) else ""
            reason += MISSING_FILE if isinstance(error, FileNotFoundError) else ""
        elif isinstance(error, SyntaxError) or type(error).__module__.startswith("triton.compiler"):
            status = "compile_error"
        raise Fault(status, reason, code_of(error), error) from None


def code_of(error: BaseException) -> FaultCode | None:
    """Returns the fault code of an exception, or of its cause. It loads torch, so call it only in a worker."""
    from kernelkiln.runtime.errors import TileCompilerError, TileDriverError

    if isinstance(error, Fault | MachineFault):
        return error.code
    cause = error.__cause__ or error
    if isinstance(cause, TileCompilerError | TileDriverError):
        return "no_tile_compiler" if isinstance(cause, TileCompilerError) else "no_tile_driver"
    return shortage_in(f"{type(error).__name__}: {error} {cause}")


def shortage_in(output: str) -> FaultCode | None:
    """Finds a shortage reported in a library's error or a program's output. Never give it a message of ours."""
    return next((code for code, pattern in SHORTAGES.items() if pattern.search(output)), None)


def describe(error: BaseException) -> str:
    """Formats an error with the user's lines that led to it, and without our frames or local paths."""
    if isinstance(error, SyntaxError) and error.filename:
        return f"{Path(error.filename).name}, line {error.lineno}: SyntaxError: {error.msg}"
    message = without_folder(str(error)).replace(f"{Path.cwd()}/", "").strip()
    if type(error).__module__.startswith("triton.compiler") and error.__cause__:
        message += f"\n{error.__cause__}"
    if message.startswith("CUDA error"):
        message = message.splitlines()[0]  # torch appends advice on debugging torch itself
        message += "".join(f". {cause}" for pattern, cause in CUDA_FAULTS.items() if pattern in message)
    if isinstance(error, ModuleNotFoundError):
        message += MISSING_MODULE
    frames = traceback.extract_tb(error.__traceback__)
    if frames and Path(frames[-1].filename).match("torch/cuda/*.py") and not message.startswith("CUDA"):
        message += " (in torch.cuda)"
    return f"{type(error).__name__}: {message}{format_user_frames(frames)}"


def format_user_frames(frames: traceback.StackSummary) -> str:
    user_files = {TASK_FILE, str(Path.cwd() / LAUNCHER_FILE)}
    return "".join(
        f"\n  at {_shown(frame.filename)}, line {frame.lineno}" + (f": {frame.line}" if frame.line else "")
        for frame in reversed(frames)
        if frame.filename in user_files or path_in_folder(frame.filename)
    )


def _shown(file: str) -> str:
    return path_in_folder(file) or Path(file).name
