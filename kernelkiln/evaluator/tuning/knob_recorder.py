"""Gives a launcher one setting, and notes which others it declares."""

import ast
import functools
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from kernelkiln.evaluator.building.forms import LoadedKernel
from kernelkiln.evaluator.tuning.launcher import Setting
from kernelkiln.evaluator.tuning.space import MAX_CHARACTERS, MAX_KNOBS, MAX_VALUES, Knob, is_literal
from kernelkiln.runtime import tuning


class KnobRecorder(tuning.Tuned):
    def __init__(self, setting: Setting) -> None:
        super().__init__({name: ast.literal_eval(value) for name, value in setting.items()})
        self.listed: dict[str, tuple[object, ...]] = {}
        self.outside_forward: set[str] = set()
        self.shapes: tuning.Shapes = ()
        """Of the last call."""

    def _following(self, method: Callable[..., object], table: Mapping[tuning.Shapes, tuning.Values]) -> Any:
        @functools.wraps(method)
        def recorder(module: object, *arguments: object, **named: object) -> object:
            self.shapes = tuning.shapes_of((*arguments, *named.values()))
            return method(module, *arguments, **named)

        return super()._following(recorder, table)

    def choose(self, name: str, listed: tuple[tuning.Setting, ...]) -> tuning.Setting:
        self.listed.setdefault(name, listed)
        if self._in_call.get() is None:
            self.outside_forward.add(name)
        return super().choose(name, listed)

    def knobs(self) -> list[Knob]:
        """Those that were read under this setting, and whose values can be written into a launcher."""
        found = []
        for name, listed in self.listed.items():
            values = tuple(dict.fromkeys(map(repr, listed)))[:MAX_VALUES]
            if (
                isinstance(name, str)
                and len(name) <= MAX_CHARACTERS
                and len(values) > 1
                and all(map(is_literal, values))
            ):
                found.append(Knob(name=name, values=values, by_shape=name not in self.outside_forward))
        return found[:MAX_KNOBS]


def load_with(candidate: LoadedKernel, task_module: ModuleType, setting: Setting) -> KnobRecorder:
    """A fresh module, since a launcher may read a setting once and keep it."""
    recorder = KnobRecorder(setting)
    candidate.load(task_module, None, **{tuning.GLOBAL_NAME: recorder})
    recorder.follow(candidate.model_class(task_module))
    return recorder
