"""Takes a snapshot of a launcher's Python state, to tell whether a call changed it."""

import contextlib
import io
import pickle
import struct
import types
from typing import Any

import torch

from kernelkiln.runtime import Kernels, Tuned

# These count by their identity alone.
OPAQUE = (torch.Tensor, types.ModuleType, struct.Struct, Kernels, Tuned)


class LauncherState(pickle.Pickler):
    """All that a launcher's own code can reach: attributes, globals, closures and defaults.

    Raises an Exception if some of it cannot be pickled, such as a generator.
    """

    def __init__(self, launcher: torch.nn.Module) -> None:
        super().__init__(file := io.BytesIO())
        self._module = type(launcher).__module__
        self._held: list[object] = []
        """Keeps what counts by identity alive, so that nothing else can get its id."""
        self.dump(launcher)
        self._content = file.getvalue()

    def is_as(self, launcher: torch.nn.Module) -> bool:
        """Whether the launcher's state is still this one."""
        with contextlib.suppress(Exception):
            return LauncherState(launcher)._content == self._content
        return False

    def persistent_id(self, value: Any) -> int | None:
        if self._parts(value) is None and (isinstance(value, OPAQUE) or _is_code(value)):
            self._held.append(value)
            return id(value)
        return None

    def reducer_override(self, value: Any) -> Any:
        return NotImplemented if (parts := self._parts(value)) is None else (list, (), parts)

    def _parts(self, value: Any) -> list[object] | None:
        """Gives what a class or function of the launcher's holds, or what another's function wraps."""
        if isinstance(value, type):
            return [value.__bases__, _named(vars(value))] if value.__module__ == self._module else None
        if isinstance(value, types.FunctionType) and value.__globals__.get("__name__") == self._module:
            cells = [_content(cell) for cell in value.__closure__ or ()]
            return [value.__defaults__, value.__kwdefaults__, vars(value), cells, _named(value.__globals__)]
        return [value.__wrapped__] if _is_code(value) and hasattr(value, "__wrapped__") else None


def _is_code(value: object) -> bool:
    return isinstance(value, type | types.BuiltinFunctionType) or hasattr(type(value), "__get__")


def _named(namespace: Any) -> dict[str, object]:
    """Leaves out Python's own entries, but not special methods."""
    kept = (name for name in namespace if name[:2] != "__" or isinstance(namespace[name], types.FunctionType))
    return {name: namespace[name] for name in kept if name != "_abc_impl"}


def _content(cell: types.CellType) -> object:
    with contextlib.suppress(ValueError):  # the variable has no value yet
        return cell.cell_contents
    return None
