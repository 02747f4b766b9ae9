"""Typed calls to an object in another process.

A worker is started from a factory: a class, or a module-level function whose return annotation is a Protocol. The
function imports the implementation in its body, so the caller never loads torch, and mypy checks both sides against
the Protocol. The worker validates the arguments and the caller validates the result, each by its own annotations.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast, get_type_hints

Api = TypeVar("Api")


class RemoteCall(NamedTuple):
    method: str
    args: tuple[object, ...]
    kwargs: dict[str, object]
    returns: Any

    @property
    def message(self) -> dict[str, object]:
        return {"method": self.method, "args": self.args, "kwargs": self.kwargs}


def import_name(factory: Callable[..., object]) -> str:
    """Returns the name by which `pkgutil.resolve_name` finds a factory in another process."""
    return f"{factory.__module__}:{factory.__qualname__}"


def proxy(factory: Callable[[], Api], send: Callable[[RemoteCall], Any]) -> Api:
    """Returns an object with the methods of what `factory` makes. Calling one passes a RemoteCall to `send`."""
    return cast(Api, _Proxy(factory if isinstance(factory, type) else _return_type(factory), send))


class _Proxy:
    def __init__(self, interface: type, send: Callable[[RemoteCall], Any]) -> None:
        self._interface, self._send = interface, send

    def __getattr__(self, method: str) -> Callable[..., Any]:
        returns = _return_type(getattr(self._interface, method))
        return lambda *args, **kwargs: self._send(RemoteCall(method, args, kwargs, returns))


@functools.cache
def _return_type(function: Callable[..., object]) -> Any:
    return get_type_hints(function, include_extras=True)["return"]
