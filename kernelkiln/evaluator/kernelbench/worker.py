"""The worker that runs a sample beside its reference, in one process and with none of the judge's guards."""

import contextlib
import pkgutil
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from kernelkiln.evaluator import task_source
from kernelkiln.evaluator.backends import backend_of
from kernelkiln.evaluator.building.fake_cuda import CPU
from kernelkiln.evaluator.correctness import weights
from kernelkiln.evaluator.faults import Fault, blame, code_of, describe
from kernelkiln.evaluator.gpu.hardware import GpuHardware
from kernelkiln.records import FaultCode, Kernel, Score, Shape, Task
from kernelkiln.runtime.kernels import replace_backend

SEED, TRIALS = 42, 5
TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 1e-2}
SAMPLE_WARM_UPS, BASELINE_WARM_UPS, DISCARDED_CALLS, TIMED_CALLS = 3, 5, 1, 100
SIGNIFICANT_DIGITS = 3
AS_WRITTEN = Shape(name="as written")


class Scorer:
    _hardware: GpuHardware
    _code: FaultCode | None = None

    def open(self, hardware: str, task: Task) -> None:
        self._hardware, self._precision = pkgutil.resolve_name(hardware)(), task.dtype or "float32"
        replace_backend(self._hardware.backend)
        with blame("crashed"):
            self._module = task_source.load_task(task.model_copy(update={"tf32": None}), AS_WRITTEN, CPU)
        # These are taken now, since a sample may define its own.
        self._get_inputs, self._reference_class = self._module.get_inputs, self._module.Model

    def time_reference(self) -> float | None:
        with blame("crashed"), torch.no_grad():
            inputs = self._drawn(self._get_inputs)
            reference = self._reference_class(*self._drawn(self._module.get_init_inputs))
            return self._mean_us(self._placed(reference), inputs, BASELINE_WARM_UPS)

    def score(self, kernel: Kernel, prebuilt: Path) -> Score:
        with blame("crashed"):
            arguments = self._drawn(self._module.get_init_inputs)
            reference = self._construct(self._reference_class, arguments)
            (backend := backend_of(kernel)).load_as_kernelbench(self._module, prebuilt)
            self._hardware.synchronize()
            sample_class = backend.model_class(self._module)
            try:
                sample, reference = self._placed(self._construct(sample_class, arguments)), self._placed(reference)
                if backend.launches_through_runtime:
                    with torch.no_grad():
                        weights.prepare(sample)  # the file that export writes for KernelBench does this too
            except RuntimeError as error:
                return Score(compiled=True, correct=False, reason=self._describe(error))
            if fault := self._first_fault(reference, sample):
                self._hardware.synchronize()  # after a fault that ruins CUDA, KernelBench says that it did not compile
                return Score(compiled=True, correct=False, reason=fault)
            return self._timed(sample)

    def fault_code(self) -> FaultCode | None:
        """The code of the exception that the last score's reason describes."""
        return self._code

    def _describe(self, error: Exception) -> str:
        self._code = code_of(error)
        return describe(error)

    @torch.no_grad()
    def _first_fault(self, reference: Any, sample: Any) -> str | None:
        task_source.seed(SEED, self._hardware.device)
        seeds = [int(torch.randint(0, 2**32 - 1, (1,))) for _ in range(TRIALS)]
        for trial, seed in enumerate(seeds, start=1):
            if fault := self._fault(reference, sample, seed):
                return f"In trial {trial} of {TRIALS}, {fault}"
        return None

    def _fault(self, reference: Any, sample: Any, seed: int) -> str | None:
        try:
            inputs = self._drawn(self._get_inputs, seed)
            task_source.seed(seed, self._hardware.device)
            expected = reference(*inputs)
            self._hardware.synchronize()
        except Exception as error:
            # KernelBench goes on to time the reference, fails again, and records that the sample did not compile.
            why = f"The reference fails, with every tensor cast to {self._precision}. {self._describe(error)}"
            raise Fault("crashed", why, self._code) from None
        try:
            output = sample(*inputs)
            self._hardware.synchronize()
            if isinstance(expected, tuple | list):
                return "the task has several outputs, and only one tensor can be compared."
            if not isinstance(expected, torch.Tensor):
                return f"the task returns a {type(expected).__name__}, and only one tensor can be compared."
            if expected.shape != output.shape:
                return f"its output has the shape {list(output.shape)}, and the reference's {list(expected.shape)}."
            tolerance = TOLERANCES[self._precision]
            if torch.allclose(expected, output, atol=tolerance, rtol=tolerance):
                return None
            difference = float((expected - output).abs().max())
            return f"it differs by up to {difference:.3g}, past atol = rtol = {tolerance:g}."
        except Exception as error:
            return f"it fails. {self._describe(error)}"

    def _timed(self, sample: Any) -> Score:
        right = f"Right in {TRIALS} trials."
        try:
            time_us = self._mean_us(sample, self._drawn(self._get_inputs), SAMPLE_WARM_UPS)
        except Fault:
            raise
        except Exception as error:
            self._hardware.synchronize()
            return Score(compiled=True, correct=True, reason=f"{right} It failed while timed. {self._describe(error)}")
        reason = right if time_us else f"{right} Its time is no number."
        return Score(compiled=True, correct=True, reason=reason, time_us=time_us)

    def _mean_us(self, model: Any, inputs: list[Any], warm_ups: int) -> float | None:
        for _ in range(warm_ups):
            model(*inputs)
            self._hardware.synchronize()
        times_ms = self._hardware.cold_event_times_ms(lambda: model(*inputs), DISCARDED_CALLS + TIMED_CALLS)
        with contextlib.suppress(ValueError):
            if 0 < (mean_ms := statistics.fmean(times_ms[DISCARDED_CALLS:])) < float("inf"):
                return float(f"{1e3 * mean_ms:.{SIGNIFICANT_DIGITS}g}")
        return None

    @torch.no_grad()
    def _construct(self, model_class: Any, arguments: list[Any]) -> Any:
        """Builds a module on the CPU, in training mode. Only the seed makes the two modules' weights agree."""
        task_source.seed(SEED, self._hardware.device)
        return model_class(*arguments)

    def _drawn(self, draw: Callable[[], list[Any]], seed: int = SEED) -> list[Any]:
        """Draws arguments under a seed, and casts every tensor, integer tensors too, as KernelBench does."""
        task_source.seed(seed, self._hardware.device)
        return [self._placed(value) if isinstance(value, torch.Tensor) else value for value in draw()]

    def _placed(self, held: Any) -> Any:
        return held.to(device=self._hardware.device, dtype=getattr(torch, self._precision))
