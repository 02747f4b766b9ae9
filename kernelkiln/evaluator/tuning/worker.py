"""The contestant that loads one launcher again and again, under other settings."""

from kernelkiln.evaluator import loading
from kernelkiln.evaluator.candidate_worker import CandidateWorker
from kernelkiln.evaluator.tuning.knob_recorder import KnobRecorder, load_with
from kernelkiln.evaluator.tuning.launcher import Setting, ShapeKeys
from kernelkiln.evaluator.tuning.space import Knob


class TuningWorker(CandidateWorker):
    _recorder: KnobRecorder

    def take_setting(self, setting: Setting) -> None:
        assert self._loaded
        with self._running():
            task_module = loading.load_task(self._task, self._task.shapes[0], self._hardware.device)
            self._recorder = load_with(self._loaded, task_module, setting)

    def shapes(self) -> ShapeKeys:
        """By which `Tuned` knows the call. A backward method chooses for itself which tensors it gets."""
        return self._recorder.shapes

    def knobs(self) -> list[Knob]:
        return self._recorder.knobs()
