"""A launcher's settings, and the values that tuning chose for them."""

import contextvars
import functools
import sys
from collections.abc import Mapping
from typing import Any, TypeVar

import torch

Setting = TypeVar("Setting")
Values = Mapping[str, object]
Shapes = tuple[tuple[int, ...], ...]

GLOBAL_NAME = "TUNED"


def tune(name: str, default: Setting, *alternatives: Setting) -> Setting:
    """Declares a setting under which the launcher is right at every listed value.

    Gives the one that the calling file's `TUNED` has for this call, or else the first.
    """
    tuned = sys._getframe(1).f_globals.get(GLOBAL_NAME)
    return tuned.choose(name, (default, *alternatives)) if isinstance(tuned, Tuned) else default


class Tuned:
    """`by_shape` goes by the shapes of the tensors that `forward` is given."""

    def __init__(self, everywhere: Values | None = None, by_shape: Mapping[Shapes, Values] | None = None) -> None:
        self._everywhere, self._by_shape = everywhere or {}, by_shape or {}
        self._in_call = contextvars.ContextVar[Values | None]("tuned", default=None)

    def follow(self, model_class: Any) -> None:
        """Has the class's `forward` say which shapes it was given."""
        forward = model_class.forward

        @functools.wraps(forward)
        def with_values(*arguments: object, **named: object) -> object:
            given = (*arguments, *named.values())
            shapes = tuple(value.shape for value in given if isinstance(value, torch.Tensor))
            before = self._in_call.set(self._by_shape.get(shapes, {}))
            try:
                return forward(*arguments, **named)
            finally:
                self._in_call.reset(before)

        model_class.forward = with_values

    def choose(self, name: str, listed: tuple[Setting, ...]) -> Setting:
        """A value that is not listed is passed over, since the launcher may have been edited since."""
        for values in (self._in_call.get() or {}, self._everywhere):
            if name in values and values[name] in listed:
                return listed[listed.index(values[name])]
        return listed[0]
