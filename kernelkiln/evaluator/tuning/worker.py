"""Loads a launcher under one setting after another in a worker, and records which knobs it declares."""

import ast
import functools
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from kernelkiln.evaluator import task_source
from kernelkiln.evaluator.backends.base import FormBackend
from kernelkiln.evaluator.candidate_worker import CandidateWorker
from kernelkiln.evaluator.tuning.launcher import Setting, ShapeKeys
from kernelkiln.evaluator.tuning.tuner import MAX_CHARACTERS, MAX_KNOBS, MAX_VALUES, Knob, is_literal
from kernelkiln.runtime import tuning


class KnobRecorder(tuning.Tuned):
    def __init__(self, setting: Setting) -> None:
        super().__init__({name: ast.literal_eval(value) for name, value in setting.items()})
        self.listed: dict[str, tuple[object, ...]] = {}
        self.outside_forward: set[str] = set()
        self.shapes: tuning.Shapes = ()
        """The shapes of the last call's tensors."""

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
        """Returns the knobs that were read under this setting, and whose values can be written into a launcher."""
        found = []
        for name, listed in self.listed.items():
            values = tuple(dict.fromkeys(map(repr, listed)))[:MAX_VALUES]
            has_plain_name = isinstance(name, str) and len(name) <= MAX_CHARACTERS
            if has_plain_name and len(values) > 1 and all(map(is_literal, values)):
                found.append(Knob(name=name, values=values, by_shape=name not in self.outside_forward))
        return found[:MAX_KNOBS]


def load_with(candidate: FormBackend, task_module: ModuleType, setting: Setting) -> KnobRecorder:
    """Loads the launcher afresh under a setting, since it may read a knob once and keep the value."""
    recorder = KnobRecorder(setting)
    candidate.load(task_module, names={tuning.GLOBAL_NAME: recorder})
    recorder.follow(candidate.model_class(task_module))
    return recorder


class TuningWorker(CandidateWorker):
    _recorder: KnobRecorder

    def load_setting(self, setting: Setting) -> None:
        assert self._loaded
        with self._running():
            task_module = task_source.load_task(self._task, self._task.shapes[0], self._hardware.device)
            self._recorder = load_with(self._loaded, task_module, setting)

    def shapes(self) -> ShapeKeys:
        """Returns the shapes by which `Tuned` knows the last call. A backward method chooses which tensors it gets."""
        return self._recorder.shapes

    def knobs(self) -> list[Knob]:
        return self._recorder.knobs()
