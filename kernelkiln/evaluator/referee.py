"""The referee: the trusted worker that draws inputs, runs the reference and checks outputs. It never runs a kernel."""

import contextlib
import pkgutil
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch

from kernelkiln.errors import SetupError
from kernelkiln.evaluator.correctness import dropout
from kernelkiln.evaluator.correctness.input_variations import OWN, Variation, variations
from kernelkiln.evaluator.correctness.output_check import OutputCheck
from kernelkiln.evaluator.correctness.redzones import bits
from kernelkiln.evaluator.correctness.reference import Reference
from kernelkiln.evaluator.faults import Fault, MachineFault, blame, code_of, describe
from kernelkiln.evaluator.gpu.hardware import GpuHardware
from kernelkiln.evaluator.gpu.shared_buffer import BufferSlicer, SharedBuffer, buffer_bytes
from kernelkiln.evaluator.timing import dropout_strength
from kernelkiln.evaluator.timing.fixed_draws import fixing
from kernelkiln.evaluator.timing.timing_plan import FixedDraws, TimingPlan
from kernelkiln.evaluator.timing.timing_planner import make_timing_plan
from kernelkiln.records import TASK_MODULE, Case, Environment, Task, TaskFacts
from kernelkiln.runtime import DriverError, ToolchainError
from kernelkiln.runtime.strides import copy_into


class Referee:
    """Exchanges tensors with candidate workers through the shared buffer: inputs go in, and results come back."""

    slack: float = 1
    """A factor on the tolerance."""
    _hardware: GpuHardware
    _task: Task
    _slicer: BufferSlicer
    _case: Case | None = None
    _reference: Reference
    _module: ModuleType
    _advises_on_dropout = True
    _buffer: SharedBuffer
    _inputs: list[Any]
    _variation: Variation

    def open(self, hardware: str) -> None:
        torch.set_grad_enabled(False)
        self._hardware = pkgutil.resolve_name(hardware)()

    def environment(self) -> Environment | None:
        try:
            return self._hardware.environment()
        except ToolchainError as error:
            raise SetupError(str(error)) from None

    def copy_gb_per_s(self) -> float:
        return self._hardware.copy_gb_per_s()

    def tflop_per_s(self, precision: str) -> float:
        return self._hardware.tflop_per_s(precision)

    def memory_bytes(self) -> int:
        return self._hardware.memory_bytes()

    def count_processes(self) -> int | None:
        return self._hardware.count_processes()

    def free_bytes(self) -> int:
        return self._hardware.free_bytes()

    def wait_for_scrub(self) -> None:
        self._hardware.wait_for_scrub()

    def find_tool(self, name: str) -> str | None:
        return self._hardware.find_tool(name)

    def load_task_state(self, task: Task, facts: TaskFacts) -> str:
        """Allocates the shared buffer for a task, and returns the name by which a candidate worker opens it."""
        self._task, self._inputs, self._case = task, [], None
        try:
            name, self._slicer = self._hardware.share(buffer_bytes(facts))
        except DriverError as error:
            if code_of(error) == "out_of_memory":
                raise self._out_of_memory() from None
            raise
        return name

    def load_case(self, case: Case, kept: list[str], seed: int | None) -> None:
        """Builds the reference at a shape, and shares its weights. Those named in `kept` are not randomised."""
        self._buffer = SharedBuffer(case.facts, self._slicer, self._hardware.device)
        with self._running_task_code():
            self._buffer.fill_redzones()
            self._reference = Reference(self._task, case, self._hardware.device, kept, seed)
            self._case, self._module, self._advises_on_dropout = case, sys.modules[TASK_MODULE], True
            for name, tensor in self._reference.model.state_dict().items():
                self._buffer.state[name].copy_(tensor)

    def check_reference(self) -> bool:
        """Raises Fault for a reference that cannot be trusted. Returns whether it runs in float64."""
        with self._running_task_code():
            self._reference.check_soundness()
        return self._reference.has_float64

    def calls_for(self, variation: Variation) -> list[Variation] | None:
        with self._running_task_code():
            return self._reference.calls_for(variation)

    def depends_on_inputs(self, usable: list[Variation]) -> bool:
        with self._running_task_code():
            return self._reference.depends_on_inputs(usable)

    def check_on_cpu(self, task: Task, case: Case) -> bool:
        """Returns whether the output may depend on the inputs. Most errors are ignored: the task may need a GPU."""
        try:
            reference = Reference(task, case, torch.device("cpu"))
            reference.check_soundness()
            return reference.depends_on_inputs(variations(task, case.facts))
        except Fault:
            raise
        except IndexError as error:
            raise Fault("bad_task", describe(error)) from None
        except Exception:
            return True

    def stage_inputs(self, variation: Variation, seed: int | None = None, carries_state: bool = False) -> None:
        """Puts fresh inputs in the shared buffer, and keeps a copy that the candidate worker cannot reach.

        The module's state is reset. With `carries_state`, it is instead what the last call left, which has been
        checked.
        """
        buffer, count = self._buffer, len(self._buffer.inputs)
        with self._running_task_code():
            self._inputs = []
            self._inputs, self._variation = self._reference.draw(variation, seed), variation
            if carries_state:
                carried = [tensor.clone() for tensor in buffer.updated_state.values()]
                self._inputs[count : count + len(carried)] = carried
            targets = [*buffer.inputs, *(buffer.state[name] for name in buffer.updated_state)]
            for shared, given in zip(targets, self._inputs, strict=False):
                if isinstance(given, torch.Tensor):
                    copy_into(shared, given)
            if buffer.generator_seed is not None:
                buffer.generator_seed.fill_(self._inputs[-1])

    def make_timing_plan(self, case: Case) -> TimingPlan:
        """Traces the reference at a shape, which it loads unless it has."""
        if case != self._case:
            self.load_case(case, [], None)
        with self._running_task_code():
            return make_timing_plan(self._task, case.facts, self._module, self._hardware.device)

    def stage_timed_inputs(self, fixed: FixedDraws) -> None:
        """Stages the task's own inputs with some draws repeated."""
        with fixing(self._module, self._hardware.device, fixed):
            self.stage_inputs(OWN)

    def switch_to_eval_mode(self) -> None:
        """Turns dropout off in a reference that has just been loaded."""
        self._reference.model.eval()
        self._advises_on_dropout = False

    def check_dropout_strength(self) -> None:
        """Checks results that come from other masks than the reference's."""
        with self._running_task_code():
            self._check_inputs_unchanged()
            self._check_input_redzones()
            dropout_strength.check(self._reference, self._inputs, self._buffer.results)

    def check_outputs(self) -> float | None:
        """Checks the results in the shared buffer, and returns their error. None if the inputs have no sound answer."""
        with self._running_task_code():
            self._check_inputs_unchanged()
            self._check_input_redzones()
            check = OutputCheck(self._reference, self._inputs, self._buffer.results, self._variation, self.slack)
            try:
                return check.largest_error()
            except Fault as fault:
                raise self._with_dropout_advice(fault) from None

    def _with_dropout_advice(self, fault: Fault) -> Fault:
        facts = self._reference.facts
        if not (facts.dropouts and self._advises_on_dropout and fault.status == "incorrect" and self._variation == OWN):
            return fault
        cause = dropout.mask_fault(facts, self._buffer.results, self._reference.native(self._inputs))
        return fault.but(reason=" ".join(filter(None, (cause, fault.reason, dropout.HOW_TO_DRAW))))

    def _check_inputs_unchanged(self) -> None:
        facts = self._reference.facts
        for argument, given, shared in zip(facts.inputs, self._inputs, self._buffer.inputs, strict=False):
            if argument.tensor and argument.name not in facts.writes and not torch.equal(bits(given), bits(shared)):
                raise Fault("rejected", f"It changed its input {argument.name}, which belongs to the caller.")

    def _check_input_redzones(self) -> None:
        if name := self._buffer.input_with_damaged_redzone():
            raise Fault("incorrect", f"It wrote out of bounds, beside its input {name}.")

    def _out_of_memory(self) -> MachineFault:
        why = "another process holds it, or the task is too large"
        return MachineFault(f"The GPU ran out of memory for the task {self._task.name}: {why}.", "task_out_of_memory")

    @contextlib.contextmanager
    def _running_task_code(self) -> Iterator[None]:
        with blame("bad_task"):
            try:
                yield
            except torch.OutOfMemoryError:
                raise self._out_of_memory() from None
            self._hardware.synchronize()  # the candidate worker reads next, and is timed on an idle GPU
            self._hardware.release_cached_memory()
