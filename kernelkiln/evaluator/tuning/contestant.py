"""The contestant that loads one launcher again and again, under other settings."""

from kernelkiln.evaluator import loading
from kernelkiln.evaluator.contestant import Contestant
from kernelkiln.evaluator.tuning.launcher import Setting
from kernelkiln.evaluator.tuning.noting import Noting, load_with
from kernelkiln.evaluator.tuning.space import Knob


class TuningContestant(Contestant):
    _noting: Noting

    def take_setting(self, setting: Setting) -> None:
        assert self._candidate
        with self._running():
            task_module = loading.load_task(self._task, self._task.shapes[0], self._bench.device)
            self._noting = load_with(self._candidate, task_module, setting)

    def shapes(self) -> list[list[int]]:
        """By which `Tuned` knows the call. A backward method chooses for itself which tensors it gets."""
        return list(map(list, self._noting.shapes))

    def knobs(self) -> list[Knob]:
        return self._noting.knobs()
