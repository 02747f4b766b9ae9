"""Declares a launcher's tunable settings, and gives each call the values that tuning chose."""

import contextvars
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch

Setting = TypeVar("Setting")
Values = Mapping[str, object]
Shapes = tuple[tuple[int, ...], ...]

GLOBAL_NAME = "TUNED"
_UNSET = object()


def tune(name: str, default: Setting, *alternatives: Setting) -> Setting:
    """Declares a setting under which the launcher is right at every listed value.

    Gives the value that the calling file's `TUNED` has for this call, or else `default`.
    """
    tuned = sys._getframe(1).f_globals.get(GLOBAL_NAME)
    return tuned.choose(name, (default, *alternatives)) if isinstance(tuned, Tuned) else default


class Tuned:
    """The values that tuning chose. `by_shape` is keyed by the shapes of `forward`'s tensors, `backward` likewise."""

    def __init__(
        self,
        everywhere: Values | None = None,
        by_shape: Mapping[Shapes, Values] | None = None,
        backward: Mapping[Shapes, Values] | None = None,
    ) -> None:
        self._everywhere, self._tables = everywhere or {}, {"forward": by_shape or {}, "backward": backward or {}}
        self._in_call = contextvars.ContextVar[Values | None]("tuned", default=None)

    def follow(self, model_class: Any) -> None:
        """Wraps the class's `forward` and `backward`, so that `tune` knows the shapes of the current call."""
        for name, table in self._tables.items():
            if hasattr(model_class, name):
                setattr(model_class, name, self._following(getattr(model_class, name), table))

    def choose(self, name: str, listed: tuple[Setting, ...]) -> Setting:
        """Gives a knob's tuned value only if it is still listed, since the launcher may be edited after tuning."""
        for values in (self._in_call.get(), self._everywhere):
            if values and (value := values.get(name, _UNSET)) in listed:
                return listed[listed.index(value)]
        return listed[0]

    def _following(self, method: Callable[..., object], table: Mapping[Shapes, Values]) -> Callable[..., object]:
        in_call = self._in_call

        @functools.wraps(method)
        def with_values(module: object, *arguments: object, **named: object) -> object:
            before = in_call.set(table.get(shapes_of((*arguments, *named.values()) if named else arguments), {}))
            try:
                return method(module, *arguments, **named)
            finally:
                in_call.reset(before)

        return with_values


def shapes_of(arguments: Sequence[object]) -> Shapes:
    """Gives the shapes of the tensors. A list of tensors counts by its first."""
    firsts = [value[0] if type(value) is list and value else value for value in arguments]
    return tuple([value.shape for value in firsts if isinstance(value, torch.Tensor)])
