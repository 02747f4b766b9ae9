"""The worker that needs no GPU: it inspects a task, or builds a kernel by a dry run of its launcher."""

import traceback
from dataclasses import dataclass

import torch

from kernelkiln.evaluator import loading
from kernelkiln.evaluator.building.pretend import META, comes_from_pretence, pretend_to_have
from kernelkiln.evaluator.correctness.rules import at_shape, launches_a_kernel
from kernelkiln.evaluator.faults import Refusal, blame, users_frames
from kernelkiln.evaluator.inspection import inspect_shape
from kernelkiln.records import Gpu, Kernel, ShapeFacts, Task, TaskFacts
from kernelkiln.runtime import DeviceFacts, LaunchError, ToolchainError
from kernelkiln.runtime.arguments import convert
from kernelkiln.runtime.compiler import Source, compile_kernel
from kernelkiln.runtime.kernels import replace_backend
from kernelkiln.runtime.launch import Launch
from kernelkiln.runtime.toolchain import find_toolchain

NEEDS_VALUES = "Tasks are inspected on tensors without values, so one that reads a value in Python is not supported."


@dataclass(frozen=True)
class _Recorded:
    launch: Launch
    shape: str
    frames: str


class _Recorder:
    """A backend that only takes notes, so that the launcher and the compiler have separate time limits."""

    def __init__(self, facts: DeviceFacts) -> None:
        self.facts, self.shape = facts, ""
        self.recorded: list[_Recorded] = []

    def device_facts(self) -> DeviceFacts:
        return self.facts

    def launch(self, launch: Launch) -> None:
        self.recorded.append(_Recorded(launch, self.shape, users_frames(traceback.extract_stack())))

    def blocks_per_sm(self, source: Source, kernel: str, threads: int, shared_bytes: int) -> int:
        return 1  # only a driver knows; one is true of every kernel that can launch at all


class Builder:
    _recorder: _Recorder

    def find_compiler(self) -> str | None:
        """None, or what is wrong with it."""
        try:
            find_toolchain()
        except ToolchainError as error:
            return str(error)
        return None

    def inspect(self, task: Task, gpu: Gpu) -> TaskFacts:
        pretend_to_have(gpu)
        shapes = {}
        for shape in task.shapes:
            try:
                with at_shape(shape.name), blame("bad_task"), torch.no_grad():
                    shapes[shape.name] = inspect_shape(task, shape)
            except Refusal as refusal:
                if comes_from_pretence(refusal.reason):
                    raise Refusal("bad_task", f"{NEEDS_VALUES} {refusal.reason}") from None
                raise
        return TaskFacts(shapes=shapes)

    def dry_run(self, task: Task, facts: TaskFacts, kernel: Kernel, gpu: Gpu) -> str | None:
        """Runs the launcher at each shape. Gives the reason, if it cannot be followed without a GPU."""
        pretend_to_have(gpu)
        self._recorder = _Recorder(DeviceFacts(**gpu.model_dump()))
        replace_backend(self._recorder)
        try:
            with blame("crashed"), torch.no_grad():
                model_class = loading.load_kernel(kernel)
            for shape in task.shapes:
                self._recorder.shape = shape.name
                with at_shape(shape.name), blame("crashed"), torch.no_grad():
                    with META:
                        module = loading.load_task(task, shape)
                    self._call(loading.construct(model_class, module, META), facts.shapes[shape.name])
        except Refusal as refusal:
            if refusal.status == "crashed" and comes_from_pretence(refusal.reason):
                return refusal.reason
            raise
        return None

    def _call(self, model: torch.nn.Module, facts: ShapeFacts) -> None:
        loading.load_weights(model, {name: loading.allocate(held, META) for name, held in facts.state.items()})
        inputs = loading.arguments(facts, lambda _, tensor: loading.allocate(tensor, META))
        before = len(self._recorder.recorded)
        returned = model(*inputs)
        launches_a_kernel(sum(0 not in noted.launch.grid for noted in self._recorder.recorded[before:]))
        loading.outputs_match_the_task(returned, facts)

    def compile(self) -> None:
        """Compiles each launch that the dry run saw, and checks it against the kernel's signature."""
        facts = self._recorder.facts
        for noted in self._recorder.recorded:
            launch = noted.launch
            with blame("crashed"):
                binary = compile_kernel(launch.source, launch.kernel, facts.arch)
            with at_shape(noted.shape):
                try:
                    launch.check_limits(facts)
                    convert(launch.kernel, binary.parameters, launch.arguments)
                except LaunchError as error:
                    raise Refusal("crashed", f"LaunchError: {error}{noted.frames}") from None
