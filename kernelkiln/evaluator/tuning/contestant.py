"""The contestant that loads one launcher again and again, under other settings."""

import ast
import functools
from collections.abc import Callable, Mapping
from typing import Any

from kernelkiln.evaluator import loading
from kernelkiln.evaluator.contestant import Contestant
from kernelkiln.evaluator.tuning.launcher import Setting
from kernelkiln.evaluator.tuning.space import MAX_CHARACTERS, MAX_KNOBS, MAX_VALUES, Knob, is_literal
from kernelkiln.runtime import tuning


class _Noting(tuning.Tuned):
    def __init__(self, setting: Setting) -> None:
        super().__init__({name: ast.literal_eval(value) for name, value in setting.items()})
        self.listed: dict[str, tuple[object, ...]] = {}
        self.outside_forward: set[str] = set()
        self.shapes: tuning.Shapes = ()
        """Of the last call."""

    def _following(self, method: Callable[..., object], table: Mapping[tuning.Shapes, tuning.Values]) -> Any:
        @functools.wraps(method)
        def noting(module: object, *arguments: object, **named: object) -> object:
            self.shapes = tuning.shapes_of((*arguments, *named.values()))
            return method(module, *arguments, **named)

        return super()._following(noting, table)

    def choose(self, name: str, listed: tuple[tuning.Setting, ...]) -> tuning.Setting:
        self.listed.setdefault(name, listed)
        if self._in_call.get() is None:
            self.outside_forward.add(name)
        return super().choose(name, listed)


class TuningContestant(Contestant):
    _noting: _Noting

    def take_setting(self, setting: Setting) -> None:
        """A fresh module, since a launcher may read a setting once and keep it."""
        assert self._candidate
        self._noting = _Noting(setting)
        with self._running():
            task_module = loading.load_task(self._task, self._task.shapes[0], self._bench.device)
            self._candidate.load(task_module, None, **{tuning.GLOBAL_NAME: self._noting})
            self._noting.follow(self._candidate.model_class(task_module))

    def shapes(self) -> list[list[int]]:
        """By which `Tuned` knows the call. A backward method chooses for itself which tensors it gets."""
        return list(map(list, self._noting.shapes))

    def knobs(self) -> list[Knob]:
        """Those that were read under this setting, and whose values can be written into a launcher."""
        found = []
        for name, listed in self._noting.listed.items():
            values = tuple(dict.fromkeys(map(repr, listed)))[:MAX_VALUES]
            if (
                isinstance(name, str)
                and len(name) <= MAX_CHARACTERS
                and len(values) > 1
                and all(map(is_literal, values))
            ):
                found.append(Knob(name=name, values=values, by_shape=name not in self._noting.outside_forward))
        return found[:MAX_KNOBS]
