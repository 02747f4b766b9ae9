"""Runs a workload file, and turns whatever goes wrong in the user's code into a fault that names its line."""

import contextlib
import inspect
import linecache
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from kernelkiln.errors import SetupError
from kernelkiln.evaluator.confinement.allowlist import library_folders
from kernelkiln.evaluator.faults import Fault, code_of

MODULE = "kernelkiln_workload"
PACKAGE = Path(__file__).parents[1]
MAX_MESSAGE_LINES, MAX_FRAMES = 6, 4
CONFINED = (
    "\nWith kernels in it, the model runs confined, with no network and none of your files. Load data outside `run`, "
    "or name what `run` reads in KERNELKILN_READABLE."
)


@contextlib.contextmanager
def blaming_workload(what: str, is_confined: bool = False) -> Iterator[None]:
    try:
        yield
    except (Fault, SetupError):
        raise
    except (Exception, SystemExit) as error:
        message = "\n".join(str(error).strip().splitlines()[:MAX_MESSAGE_LINES])
        ours = (PACKAGE, *library_folders())
        frames = (own for own in traceback.extract_tb(error.__traceback__) if Path(own.filename).is_absolute())
        users = [frame for frame in frames if not any(map(Path(frame.filename).resolve().is_relative_to, ours))]
        lines = "".join(
            f"\n  at {Path(frame.filename).name}, line {frame.lineno}" + (f": {frame.line}" if frame.line else "")
            for frame in reversed(users[-MAX_FRAMES:])
        )
        hint = CONFINED if is_confined and isinstance(error, PermissionError) else ""
        raise Fault("bad_task", f"{what}: {type(error).__name__}: {message}{lines}{hint}", code_of(error)) from None


def build_workload(file: Path, source: str) -> tuple[torch.nn.Module, Callable[..., object]]:
    """Gives the model and `run`. As a script can, the file may import its neighbours."""
    module = sys.modules[MODULE] = types.ModuleType(MODULE)
    module.__file__, sys.argv = str(file), [str(file)]
    linecache.cache[str(file)] = (len(source), None, source.splitlines(keepends=True), str(file))
    sys.path.insert(0, str(file.parent))
    with blaming_workload("It could not be imported"):
        exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    for name, usage, arguments in (("get_model", "get_model()", ()), ("run", "run(model)", (None,))):
        try:
            inspect.signature(getattr(module, name, None)).bind(*arguments)  # type: ignore[arg-type]
        except TypeError:
            raise Fault("bad_task", f"It needs a function that can be called as {usage}.") from None
    with blaming_workload("get_model() failed"):
        model = module.get_model()
    if not isinstance(model, torch.nn.Module):
        raise Fault("bad_task", f"get_model() must return an nn.Module, and it returned a {type(model).__name__}.")
    return model, module.run
