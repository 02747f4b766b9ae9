"""The trusted worker: it makes inputs, holds the reference and rules on outputs. It never runs a kernel."""

import contextlib
import pkgutil
from collections.abc import Iterator
from typing import Any

import torch

from kernelkiln.errors import SetupError
from kernelkiln.evaluator.bench import GpuBench
from kernelkiln.evaluator.correctness.reference import Reference
from kernelkiln.evaluator.correctness.rules import at_shape, leaves_input_unchanged
from kernelkiln.evaluator.exchange import Exchange, Window, exchange_bytes
from kernelkiln.evaluator.faults import Refusal, blame
from kernelkiln.records import Environment, Shape, Task, TaskFacts
from kernelkiln.runtime import DriverError, ToolchainError

NO_MEMORY = "The GPU ran out of memory for the task {}: another process holds it, or the task is too large."


class Referee:
    _bench: GpuBench
    _task: Task
    _facts: TaskFacts
    _window: Window
    _reference: Reference
    _exchange: Exchange
    _inputs: list[Any]
    _distribution: str

    def open(self, bench: str) -> Environment | None:
        torch.set_grad_enabled(False)
        hardware: GpuBench = pkgutil.resolve_name(bench)()
        self._bench = hardware
        try:
            return hardware.environment()
        except ToolchainError as error:
            raise SetupError(str(error)) from None

    def copy_gb_per_s(self) -> float:
        return self._bench.copy_gb_per_s()

    def take_task(self, task: Task, facts: TaskFacts) -> str:
        """Gives the name by which a contestant opens the shared buffer."""
        self._task, self._facts, self._inputs = task, facts, []
        try:
            name, self._window = self._bench.share(exchange_bytes(facts))
        except DriverError as error:
            if "OUT_OF_MEMORY" in str(error):
                raise SetupError(NO_MEMORY.format(task.name)) from None
            raise
        return name

    def check_task(self) -> None:
        depends = False
        for shape in self._task.shapes:
            self.take_shape(shape)
            try:
                with at_shape(shape.name), self._running_the_task():
                    self._reference.check_itself()
                    depends = depends or self._reference.depends_on_inputs()
            except Refusal as refusal:
                raise Refusal("bad_task", refusal.reason) from None
        if not depends:
            raise Refusal("bad_task", "The reference gives the same output whatever its inputs.")

    def take_shape(self, shape: Shape) -> None:
        facts = self._facts.shapes[shape.name]
        self._exchange = Exchange(facts, self._window, self._bench.device)
        with self._running_the_task():
            self._reference = Reference(self._task, shape, facts, self._bench.device)
            for name, tensor in self._reference.model.state_dict().items():
                self._exchange.state[name].copy_(tensor)

    def stage(self, distribution: str) -> None:
        """Puts fresh inputs in the shared buffer, and keeps a copy that the contestant cannot reach."""
        with self._running_the_task():
            self._inputs, self._distribution = self._reference.draw(distribution), distribution
            for shared, given in zip(self._exchange.inputs, self._inputs, strict=True):
                if isinstance(given, torch.Tensor):
                    shared.copy_(given)

    def rule(self) -> float | None:
        """The error of the outputs in the shared buffer; None where these inputs have no sound answer."""
        with self._running_the_task():
            names = (argument.name for argument in self._reference.facts.inputs)
            for name, given, shared in zip(names, self._inputs, self._exchange.inputs, strict=True):
                if isinstance(given, torch.Tensor):
                    leaves_input_unchanged(name, given, shared)
            return self._reference.rule(self._inputs, self._exchange.outputs, self._distribution)

    def has_float64(self) -> bool:
        return self._reference.has_float64

    @contextlib.contextmanager
    def _running_the_task(self) -> Iterator[None]:
        with blame("bad_task"):
            try:
                yield
            except torch.OutOfMemoryError:
                raise SetupError(NO_MEMORY.format(self._task.name)) from None
            self._bench.synchronize()  # the contestant reads next, and is timed on an idle GPU
